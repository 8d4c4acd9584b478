//! Prevents starvation, for policies whose own order could pass a job over for ever.

use crate::queue::LOOK_PAST;
use crate::{Backlog, Job, JobId, JobMap, NoRoom, Plan, Round, Span, Time};

/// The waiting jobs, ordered by the start of their current wait. They are indexed only once some
/// job is old enough to be overdue.
#[derive(Default)]
pub(crate) struct Waits {
    is_indexed: bool,
    backlog: Backlog<Time>,
    since: JobMap<Time>,
}

impl Waits {
    fn put(&mut self, id: JobId, job: Option<&Job>) {
        if let Some(since) = self.since.remove(&id) {
            self.backlog.remove(since, id);
        }
        if let Some(job) = job.filter(|job| job.is_waiting()) {
            self.since.insert(id, job.status.since);
            self.backlog.insert(job.status.since, id);
        }
    }
}

impl Round<'_> {
    /// Starts the jobs that have waited for `limit` or longer, oldest first, and keeps room for the
    /// first that does not fit. One whose owner is at a limit [keeps its part](Self::hold_limit) of
    /// that instead. Call this before any other placement. A [`Queue`](crate::Queue) passes over
    /// the jobs that it has provided for. This asks for no wake-up, so a job becomes overdue in the
    /// first round after `limit`.
    ///
    /// ```
    /// # use hotberth_sdk::{testing::*, *};
    /// let mut bench = Bench::new(&[2]);
    /// bench.run(gpus(1));
    /// bench.submit(gpus(2));
    /// bench.pass(Span::DAY);
    /// bench.round(|round| {
    ///     round.serve_overdue(Span::DAY);
    ///     assert_eq!(round.free_gpus(NodeId(0)), 0);
    /// });
    /// ```
    pub fn serve_overdue(&mut self, limit: Span) {
        let (cluster, now) = (self.cluster, self.now());
        if !self.waits.is_indexed {
            if cluster.jobs().next().is_none_or(|oldest| now - oldest.submitted < limit) {
                return;
            }
            self.waits.is_indexed = true;
            cluster.jobs().for_each(|job| self.waits.put(job.id, Some(job)));
        }
        let mut backlog = std::mem::take(&mut self.waits.backlog);
        let (mut last, mut started) = (None, 0);
        while let Some((since, id)) = backlog.after(last) {
            let is_due = now - since >= limit && started < LOOK_PAST;
            let Some(job) = cluster.job(id).filter(|_| is_due) else { break };
            match self.place(job) {
                Ok(allocation) => {
                    self.propose(Plan::new("it has waited for too long").start(id, allocation));
                    started += 1;
                }
                Err(NoRoom::Busy) => {
                    self.keep_room(job);
                    break;
                }
                Err(no_room) => self.pass_over(job, no_room),
            }
            backlog.review(self, since, job);
            last = Some((since, id));
        }
        self.waits.backlog = backlog;
    }

    pub(crate) fn update_waits(&mut self) {
        if self.waits.is_indexed {
            let mut waits = std::mem::take(self.waits);
            waits.backlog.update(self);
            self.changed_jobs().iter().for_each(|&id| waits.put(id, self.cluster.job(id)));
            *self.waits = waits;
        }
    }

    /// Holds room where jobs have been running longest, so that newer jobs cannot keep moving the
    /// reservation.
    fn keep_room(&mut self, job: &Job) {
        let mut holders: Vec<_> =
            self.cluster.holders().filter(|it| it.holds_resources()).collect();
        holders.sort_by_key(|holder| holder.status.since);
        if let Some((_, allocation)) = self.place_eventually(job, holders.into_iter()) {
            self.hold(job.id, allocation);
            self.note(job.id, "it has waited for too long, so room is kept for it");
        }
    }
}
