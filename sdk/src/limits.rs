//! Keeps part of an owner's GPU limit for a waiting job, so that narrower jobs cannot starve it.

use crate::{Job, JobId, NoRoom, Round};

impl Round<'_> {
    /// Counts a waiting job against its owner's limits for the rest of the round, so that the
    /// owner's later jobs cannot use up what it needs. The host is not told, so repeat this in
    /// every round.
    ///
    /// A job whose user is at the limit does not count against its tenant, whose other users it
    /// would hold up for nothing. A job that could never start counts against nobody.
    ///
    /// ```
    /// # use hotberth_sdk::{testing::*, *};
    /// let mut bench = Bench::new(&[8]);
    /// bench.set_rules(Rules { max_gpus_per_user: Some(4), ..Rules::default() });
    /// bench.run(gpus(1));
    /// let [wide, narrow] = [4, 1].map(|width| bench.submit(gpus(width)));
    /// bench.round(|round| {
    ///     round.hold_limit(round.cluster().job(wide).unwrap());
    ///     assert!(round.is_over_limit(round.cluster().job(narrow).unwrap()));
    /// });
    /// ```
    pub fn hold_limit(&mut self, job: &Job) {
        let is_held = self.held_limits.contains_key(&job.id);
        if !self.occupancy.is_limited || is_held || self.occupancy.is_overdrawn(self.cluster, job) {
            return;
        }
        let tenants = self.cluster.tenant(&job.request.tenant).and_then(|tenant| tenant.max_gpus);
        let mut limits = tenants.into_iter().chain(self.cluster.rules.max_gpus_per_user);
        if limits.any(|limit| job.request.gpus > limit)
            || self.ignoring_limits(|round| round.place(job)) == Err(NoRoom::OutOfService)
        {
            return;
        }
        let with_tenant = !self.occupancy.user_exceeds(self.cluster, job, job.request.gpus);
        self.occupancy.charge(job, job.request.gpus.into(), with_tenant);
        self.held_limits.insert(job.id, with_tenant);
    }

    /// Whether a job's owner is over a limit already, counting what is [held](Self::hold_limit), so
    /// that none of its jobs can get a GPU.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert!(!round.is_overdrawn(wide));
    /// # });
    /// ```
    pub fn is_overdrawn(&self, job: &Job) -> bool {
        self.occupancy.is_limited && self.occupancy.is_overdrawn(self.cluster, job)
    }

    /// Undoes [`hold_limit`](Self::hold_limit), which must be done before the job is placed.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// round.hold_limit(narrow);
    /// round.release_limit(narrow.id);
    /// assert!(round.place(narrow).is_ok());
    /// # });
    /// ```
    pub fn release_limit(&mut self, job: JobId) {
        if let Some((with_tenant, job)) = self.held_limits.remove(&job).zip(self.cluster.job(job)) {
            self.occupancy.charge(job, -i64::from(job.request.gpus), with_tenant);
        }
    }

    /// Says why a job cannot start, and [holds its part of the limit](Self::hold_limit) if its
    /// owner is at one. Later jobs may pass it, but not its owner's.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// if let Err(no_room) = round.place(wide) {
    ///     round.pass_over(wide, no_room);
    /// }
    /// # });
    /// ```
    pub fn pass_over(&mut self, job: &Job, no_room: NoRoom) {
        self.note(job.id, no_room.reason());
        if no_room == NoRoom::OverLimit {
            self.hold_limit(job);
        }
    }

    pub(crate) fn ignoring_limits<T>(&mut self, look: impl FnOnce(&mut Self) -> T) -> T {
        let is_limited = std::mem::take(&mut self.occupancy.is_limited);
        let seen = look(self);
        self.occupancy.is_limited = is_limited;
        seen
    }

    /// Returns why a job waits, if no other owner's job would help it by ending, and the policy
    /// has given that as its reason.
    pub(crate) fn lasting_obstacle(&self, job: &Job) -> Option<NoRoom> {
        let reason = self.reasons.get(&job.id)?;
        let obstacles = [NoRoom::OverLimit, NoRoom::OutOfService];
        let given = obstacles.into_iter().find(|obstacle| reason == obstacle.reason())?;
        (!self.provides_for(job.id) && self.place(job) == Err(given)).then_some(given)
    }
}
