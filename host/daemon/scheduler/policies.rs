//! Changes of policy. The job policy runs here, and the serving policy is only kept on record.

use std::sync::Arc;

use super::Scheduler;
use super::office::{Office, Seating};
use crate::api::PolicyStatus;
use crate::daemon::library::Loaded;
use crate::daemon::store::Appointment;
use crate::engine::{Briefing, Ejection, Fault, Lesson, Understudy};
use crate::sandbox::World;

impl Scheduler {
    pub fn office(&mut self, world: World) -> &mut Office {
        self.offices.entry(world).or_default()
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
        self.note_swap(policy, self.seating());
        Ok(())
    }

    pub(super) fn seating(&self) -> Seating {
        let previous = self.engine.previous_policy().map(|policy| policy.identity().clone());
        Seating { active: self.engine.identity().clone(), previous }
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

    pub fn note_swap(&mut self, policy: Arc<Loaded>, seating: Seating) {
        let now = self.engine.now();
        self.office(policy.world()).note_swap(now, policy, seating);
        self.unsaved.policies = true;
    }

    pub fn note_refusal(&mut self, world: World, refusal: String) {
        tracing::warn!("{}", crate::text::one_line(&refusal, 2_000));
        self.office(world).refusal = Some(refusal);
    }

    pub fn note_ejection(&mut self, world: World, ejection: Ejection, seating: Seating) {
        self.unsaved.ejections.push((world, ejection.clone()));
        self.office(world).note_ejection(ejection, seating);
        self.unsaved.policies = true;
    }

    pub(super) fn appointments(&self) -> Vec<Appointment> {
        self.offices.values().flat_map(Office::appointments).collect()
    }

    /// The hashes that the database names, if it is up to date.
    pub fn stored_components(&self) -> Option<Vec<String>> {
        (!self.unsaved.policies)
            .then(|| self.appointments().into_iter().map(|it| it.hash).collect())
    }

    /// The job policy's includes the serving policy's, once there is one.
    pub fn policy_status(&self, world: World) -> anyhow::Result<PolicyStatus> {
        let status = |world| self.offices.get(&world)?.status(world);
        let serving = status(World::Serving).filter(|_| world == World::Job).map(Box::new);
        let own = status(world).ok_or_else(|| anyhow::anyhow!("there is no {world} policy yet"))?;
        Ok(PolicyStatus { serving, ..own })
    }

    pub fn policy_name(&self) -> String {
        self.engine.identity().name.clone()
    }
}
