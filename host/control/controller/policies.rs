//! Changes of policy. The job policy runs here, and the serving policy is only kept on record.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Controller;
use super::slot::{ActivePolicies, PolicySlot};
use crate::api::{Change, PolicyStatus};
use crate::control::library::{Either, Loaded};
use crate::control::store::{CHANGES_KEPT, StoredPolicy};
use crate::engine::{Policy, Snapshot, TrainTask, WarmInstance};
use crate::model::{ChangeKind, Ejection, Fault, FaultKind, Identity, JobId, Time, World};

/// The kind of a change of policy, and who asked for it.
#[derive(Clone)]
pub struct Cause {
    pub kind: ChangeKind,
    pub by: Option<String>,
}

impl Cause {
    pub const START: Self = Self { kind: ChangeKind::Started, by: None };

    pub(super) fn change(self, at_s: Time, world: World) -> Change {
        Change {
            at_s,
            world,
            kind: self.kind,
            by: self.by,
            policy: None,
            reason: None,
            ejection: None,
        }
    }
}

impl Controller {
    /// Installs the first policies, with each world's active one first. `stored` and `history` come
    /// from the database.
    pub fn install_policies(
        &mut self,
        policies: &[Arc<Loaded>],
        stored: &[StoredPolicy],
        history: Vec<Change>,
    ) {
        self.history = history.into();
        for world in [World::Job, World::Serving] {
            let own: Vec<_> =
                policies.iter().filter(|policy| policy.world() == world).cloned().collect();
            let active = own.first().map(|policy| policy.identity().clone());
            let is_active = |stored: &&StoredPolicy| {
                active.as_ref().is_some_and(|active| active.hash == stored.hash)
            };
            let stored = stored.iter().find(|stored| stored.world == world).filter(is_active);
            let since = stored.map_or(self.engine.now(), |stored| stored.since);
            let own_changes = self.history.iter().rev().filter(|change| change.world == world);
            let ejections = own_changes.filter_map(|change| change.ejection.clone());
            self.slots.insert(world, PolicySlot::restore(own, since, ejections));
            active.inspect(|active| self.note_change(world, Cause::START, active));
        }
        self.storage.unsaved.policies = true;
        for loaded in policies.iter().rev() {
            if let Either::Job(policy) = &loaded.policy {
                self.engine.install(policy.clone());
            }
        }
    }

    pub fn slot(&mut self, world: World) -> &mut PolicySlot {
        self.slots.entry(world).or_default()
    }

    pub fn finish_swap(
        &mut self,
        policy: Arc<Loaded>,
        warmed: Result<WarmInstance, Fault>,
        cause: Cause,
    ) -> Result<(), Fault> {
        self.engine.finish_swap(warmed)?;
        self.note_swap(policy, self.active_policies(), cause);
        Ok(())
    }

    /// Replaces the active policy with a fresh instance of itself, unless it has been ejected
    /// meanwhile.
    pub fn finish_renewal(
        &mut self,
        policy: &Identity,
        warmed: Result<WarmInstance, Fault>,
    ) -> Result<(), Fault> {
        let gone = || Err(Fault::new(FaultKind::Trap, "it is no longer active"));
        self.engine.finish_swap(if **self.engine.identity() == *policy { warmed } else { gone() })
    }

    /// Calls back once the journal holds every call so far. Returns false if no journal is kept.
    pub fn flush_journal(&self, then: impl FnOnce(bool) + Send + 'static) -> bool {
        self.journal.as_ref().map(|journal| journal.flush(then)).is_some()
    }

    /// Returns the changes of policy, oldest first.
    pub fn changes(&self) -> &VecDeque<Change> {
        &self.history
    }

    pub(super) fn note_change(&mut self, world: World, cause: Cause, policy: &Identity) {
        self.append_history(Change {
            policy: Some(policy.clone()),
            ..cause.change(self.engine.now(), world)
        });
    }

    pub(super) fn append_history(&mut self, change: Change) {
        self.metrics.note_change(&change);
        if self.history.len() >= CHANGES_KEPT {
            self.history.pop_front();
        }
        self.history.push_back(change.clone());
        self.storage.unsaved.history.push(change);
    }

    pub(super) fn active_policies(&self) -> ActivePolicies {
        let previous = self.engine.previous_policy().map(|policy| policy.identity().clone());
        ActivePolicies { active: self.engine.identity().clone(), previous }
    }

    /// Trains off this thread. A failure ejects nothing, and the policy goes on with what it knew.
    pub(super) fn train(&self, task: TrainTask) {
        let handle = self.handle.clone();
        self.runtime.spawn_blocking(move || {
            let result = task.run();
            match &result.blob {
                Ok(_) => tracing::info!(policy = result.policy, "the policy has trained"),
                Err(fault) => tracing::warn!(policy = result.policy, "training failed: {fault}"),
            }
            handle.tell(|controller| controller.engine.trained(result));
        });
    }

    pub fn note_swap(
        &mut self,
        policy: Arc<Loaded>,
        active_policies: ActivePolicies,
        cause: Cause,
    ) {
        let now = self.engine.now();
        self.note_change(policy.world(), cause, policy.identity());
        self.slot(policy.world()).note_swap(now, policy, active_policies);
        // A shadow learns of the swap from its next batch, and then counts its agreement afresh.
        self.engine.wake_shadow();
        self.storage.unsaved.policies = true;
    }

    pub fn note_refusal(&mut self, world: World, refusal: String, by: Option<String>) {
        let line = crate::model::text::one_line(&refusal, 2_000);
        tracing::warn!("{line}");
        let change = Cause { kind: ChangeKind::Refused, by }.change(self.engine.now(), world);
        self.append_history(Change { reason: Some(line), ..change });
        self.slot(world).refusal = Some(refusal);
    }

    pub fn note_ejection(
        &mut self,
        world: World,
        ejection: Ejection,
        active_policies: ActivePolicies,
    ) {
        let change = Cause { kind: ChangeKind::Ejected, by: None }.change(ejection.at, world);
        self.append_history(Change { ejection: Some(ejection.clone()), ..change });
        self.slot(world).note_ejection(ejection, active_policies);
        self.storage.unsaved.policies = true;
    }

    pub fn stored_policies(&self) -> Vec<StoredPolicy> {
        self.slots
            .values()
            .flat_map(PolicySlot::stored_policies)
            .chain(self.stored_shadow())
            .collect()
    }

    /// Returns the hashes of the components that the database names, or `None` if a change is
    /// unsaved.
    pub fn stored_components(&self) -> Option<Vec<String>> {
        (!self.storage.unsaved.policies)
            .then(|| self.stored_policies().into_iter().map(|it| it.hash).collect())
    }

    /// Returns a world's status. The job world's status includes the serving world's, once there is
    /// one.
    pub fn policy_status(&self, world: World) -> anyhow::Result<PolicyStatus> {
        let now = self.engine.now();
        let status = |world| self.slots.get(&world)?.status(world, now);
        let serving = status(World::Serving).filter(|_| world == World::Job).map(Box::new);
        let mut own =
            status(world).ok_or_else(|| anyhow::anyhow!("there is no {world} policy yet"))?;
        if world == World::Job {
            own.warnings.extend(self.engine.unexplained_wait(now));
        }
        let shadow = self.shadow().filter(|_| world == World::Job).map(|(status, _)| status);
        Ok(PolicyStatus { serving, shadow, ..own })
    }

    /// Returns what another thread needs to have the active policy explain a job. While another
    /// scheduler decides, the shadow explains.
    pub fn explainer(&self, about: JobId) -> Option<(Arc<dyn Policy>, Snapshot)> {
        self.engine.job(about)?;
        let policy = self.engine.active_policy().cloned().or_else(|| self.observer());
        policy.map(|policy| (policy, self.engine.snapshot()))
    }
}
