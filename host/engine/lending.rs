//! Takes cores and GPUs away from jobs, for work that no job policy schedules.

use std::sync::{Arc, LazyLock};

use super::{Engine, Identity, fallback};
use crate::model::{Action, Event, Job, JobId, NodeId, Phase, Plan, Slot, Time};

static HOST: LazyLock<Arc<Identity>> = LazyLock::new(|| {
    Arc::new(Identity { name: "host".into(), ..Identity::clone(&fallback::IDENTITY) })
});

impl Engine {
    /// Policies see a node with that many cores fewer. Jobs that hold them run on.
    pub fn lend_cores(&mut self, id: NodeId, count: u32) {
        let before = self.cluster.lent_cores.insert(id, count).unwrap_or(0);
        if before != count {
            let node = &mut self.cluster.nodes[id.index()];
            Arc::make_mut(node).cpus = node.cpus.map(|left| (left + before).saturating_sub(count));
            let event = Event::NodeChanged(node.clone());
            self.emit(event);
            self.withdraw_reservations(|job, _| {
                count > before
                    && job.status.allocation.iter().any(|slot| slot.node == id && slot.cpus > 0)
            });
        }
    }

    /// From when the host could stop a job, if ever.
    pub fn evictable_from(&self, job: &Job) -> Option<Time> {
        let mode = job.request.interrupt.mode().filter(|_| job.status.phase == Phase::Running)?;
        let can_stop = |slot: &Slot| self.cluster.node(slot.node).capabilities.can_stop(mode);
        job.status.allocation.iter().all(can_stop).then_some(job.status.stoppable_from)
    }

    /// Stops a job in the host's own name, under the same rules as for any plan. If it is too soon for
    /// that, returns when to try again.
    pub fn evict(&mut self, id: JobId) -> Option<Time> {
        let job = self.job(id)?;
        let (from, mode) = (self.evictable_from(job)?, job.request.interrupt.mode()?);
        if from > self.now {
            return Some(from);
        }
        let reason = "an inference service needs its place".into();
        self.carry_out(&HOST, vec![Plan { actions: vec![Action::Stop(id, mode)], reason }]);
        None
    }
}
