//! The policy's office: who holds it, and what has gone wrong there.

use std::sync::Arc;

use super::Scheduler;
use crate::api::{self, PolicyStatus};
use crate::daemon::library::Loaded;
use crate::daemon::store::{Appointment, EJECTIONS_KEPT};
use crate::engine::{Briefing, Ejection, Fault, Identity, Lesson, Policy, Understudy};
use crate::model::Time;

#[derive(Default)]
pub(super) struct Office {
    /// The engine knows its policies only as traits. Newest first.
    pub loaded: Vec<Arc<Loaded>>,
    pub since: Time,
    pub changes: u64,
    /// Newest first.
    pub ejections: Vec<Ejection>,
    pub refusal: Option<String>,
}

impl Scheduler {
    /// The active one, and the one behind it.
    pub fn policies(&self) -> (Option<Arc<Loaded>>, Option<Arc<Loaded>>) {
        let find = |policy: &Arc<dyn Policy>| {
            self.office.loaded.iter().find(|loaded| loaded.identity() == policy.identity()).cloned()
        };
        (self.engine.active_policy().and_then(find), self.engine.previous_policy().and_then(find))
    }

    pub fn begin_swap(&mut self) -> Briefing {
        self.engine.begin_swap()
    }

    pub fn finish_swap(
        &mut self,
        policy: Arc<Loaded>,
        rehearsal: Result<Understudy, Fault>,
    ) -> Result<(), Fault> {
        self.engine.finish_swap(rehearsal)?;
        let Identity { name, hash, parameters, .. } = policy.identity().as_ref();
        tracing::info!(policy = name, hash, ?parameters, "the policy is active");
        self.office.loaded.insert(0, policy);
        self.office.refusal = None;
        self.note_change();
        Ok(())
    }

    /// A failure ejects nothing: the policy goes on with what it knew.
    pub(super) fn train(&self, lesson: Lesson) {
        let handle = self.handle.clone();
        self.runtime.spawn_blocking(move || {
            let learnt = lesson.run();
            match &learnt.blob {
                Ok(_) => tracing::info!(policy = learnt.policy, "the policy has trained"),
                Err(fault) => tracing::warn!(policy = learnt.policy, "training failed: {fault}"),
            }
            handle.tell(|scheduler| scheduler.engine.trained(learnt));
        });
    }

    pub fn note_refusal(&mut self, refusal: String) {
        tracing::warn!("{}", crate::text::one_line(&refusal, 2_000));
        self.office.refusal = Some(refusal);
    }

    pub(super) fn note_ejection(&mut self, ejection: Ejection) {
        tracing::error!(
            policy = ejection.name,
            successor = ejection.successor,
            "ejected: {}",
            ejection.fault
        );
        self.office.ejections.insert(0, ejection.clone());
        self.office.ejections.truncate(EJECTIONS_KEPT);
        self.unsaved.ejections.push(ejection);
        self.note_change();
    }

    fn note_change(&mut self) {
        self.office.loaded = self.chain().collect();
        self.office.since = self.engine.now();
        self.office.changes += 1;
        self.unsaved.policies = true;
    }

    fn chain(&self) -> impl Iterator<Item = Arc<Loaded>> + use<> {
        let (active, previous) = self.policies();
        active.into_iter().chain(previous)
    }

    pub(super) fn appointments(&self) -> Vec<Appointment> {
        let appointment = |policy: Arc<Loaded>| Appointment {
            hash: policy.identity().hash.clone(),
            path: policy.path.clone(),
            settings: policy.settings.clone(),
            since: self.office.since,
        };
        self.chain().map(appointment).collect()
    }

    /// The hashes that the database names, if it is up to date.
    pub fn stored_components(&self) -> Option<Vec<String>> {
        (!self.unsaved.policies)
            .then(|| self.chain().map(|policy| policy.identity().hash.clone()).collect())
    }

    pub fn policy_status(&self) -> PolicyStatus {
        let describe = |policy: Arc<Loaded>| api::Office {
            identity: Identity::clone(policy.identity()),
            source: policy
                .path
                .as_ref()
                .map_or("bundled".into(), |path| path.display().to_string()),
        };
        let native = || api::Office {
            identity: Identity::clone(self.engine.identity()),
            source: "native".into(),
        };
        let (active, previous) = self.policies();
        PolicyStatus {
            active: active.map_or_else(native, describe),
            since_s: self.office.since,
            changes: self.office.changes,
            previous: previous.map(describe),
            ejections: self.office.ejections.clone(),
            refusal: self.office.refusal.clone(),
        }
    }
}
