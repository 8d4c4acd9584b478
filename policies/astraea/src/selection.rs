//! The two-phase selection, which picks a tenant and then one of its jobs until no GPUs remain.
//!
//! The paper divides GPU counts first and places jobs afterwards. Here a selected job is placed at
//! once, on free GPUs or on those of the lowest-priority jobs with expired leases. So no job is
//! stopped for one that then cannot be placed.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use hotberth_sdk::{Action, Allocation, Cluster, Job, JobId, NoRoom, Plan, Round, Time};

use crate::candidates::Candidates;
use crate::config::Config;
use crate::index::JobIndex;
use crate::priority::{TenantPriority, job_ratio};

/// The number of a tenant's new jobs that are tried behind a job that does not fit.
const LOOK_PAST: usize = 16;

/// The most searches for victims that may fail in one round. Each goes through all expired leases.
const FAILED_SEARCHES: usize = 64;

struct Selection<'a, 'i> {
    cluster: &'a Cluster,
    config: &'i Config,
    index: &'i mut JobIndex,
    contenders: Vec<Contender<'a>>,
    /// The GPUs that are free or on an expired lease, and that this selection has not given out.
    gpus_left: i64,
    still_waiting: usize,
    /// The number of jobs with expired leases that this round has not decided on.
    expired_left: usize,
    /// The jobs with expired leases, lowest priority first. The list is computed on first use.
    victims: Option<Victims<'a>>,
    /// The jobs that this round has already started, renewed, stopped or reserved.
    decided: BTreeSet<JobId>,
    /// Limits the checks that are too slow to make for every waiting job.
    tries_left: usize,
    failures_left: usize,
    renewals: Vec<Action>,
    /// The submission time of the oldest job that lacks only cores.
    short_of_cores: Option<Time>,
}

/// The jobs that may be preempted, in order. The list is scanned for each selected job, and `ranks`
/// is used only to remove a job.
struct Victims<'a> {
    ranked: Vec<Option<&'a Job>>,
    ranks: BTreeMap<JobId, usize>,
}

impl<'a> Victims<'a> {
    fn new(ranked: impl Iterator<Item = &'a Job>) -> Self {
        let ranked: Vec<_> = ranked.map(Some).collect();
        Self { ranks: ranked.iter().flatten().map(|job| job.id).zip(0..).collect(), ranked }
    }

    fn remove_job(&mut self, id: JobId) {
        self.ranks.get(&id).into_iter().for_each(|&rank| self.ranked[rank] = None);
    }

    fn remaining(&self) -> impl Iterator<Item = &'a Job> {
        self.ranked.iter().flatten().copied()
    }
}

struct Contender<'a> {
    /// The tenant's position in the index.
    account: usize,
    priority: TenantPriority,
    candidates: Candidates,
    is_blocked: bool,
    /// A user whose limit is kept for a starved job, so that their later jobs need no turn.
    overdrawn_user: Option<&'a str>,
}

/// Runs a selection. Returns the submission time of the oldest job that lacks only cores.
pub fn run(config: &Config, index: &mut JobIndex, round: &mut Round) -> Option<Time> {
    Selection::new(config, index, round).run(round)
}

impl<'a, 'i> Selection<'a, 'i> {
    fn new(config: &'i Config, index: &'i mut JobIndex, round: &Round<'a>) -> Self {
        let cluster = round.cluster();
        let free: u32 = cluster.nodes().iter().map(|node| round.free_gpus(node.id)).sum();
        let accounts = || index.accounts.iter().enumerate().filter(|(_, it)| it.has_candidates());
        let contenders = accounts().map(|(position, account)| Contender {
            account: position,
            priority: TenantPriority::of(config, account, cluster.now()),
            candidates: Candidates::default(),
            is_blocked: false,
            overdrawn_user: None,
        });
        Self {
            cluster,
            config,
            contenders: contenders.collect(),
            gpus_left: i64::from(free) + accounts().map(|(_, it)| it.expired_gpus).sum::<i64>(),
            still_waiting: index.waiting,
            expired_left: accounts().map(|(_, it)| it.expired.len()).sum(),
            index,
            victims: None,
            decided: BTreeSet::new(),
            tries_left: LOOK_PAST,
            failures_left: FAILED_SEARCHES,
            renewals: Vec::new(),
            short_of_cores: None,
        }
    }

    fn run(mut self, round: &mut Round) -> Option<Time> {
        self.reserve(round);
        let tenants = self.contenders.iter().enumerate();
        let mut turns: BinaryHeap<_> =
            tenants.map(|(turn, it)| Reverse((it.priority.key(), turn))).collect();
        while self.gpus_left > 0
            && self.still_waiting > 0
            && self.has_anything_to_give(round)
            && let Some(Reverse((_, turn))) = turns.pop()
        {
            if let Some(job) = self.next_candidate(round, turn) {
                self.consider(round, turn, job);
                turns.push(Reverse((self.contenders[turn].priority.key(), turn)));
            }
        }
        if !self.renewals.is_empty() {
            round.propose(Plan {
                actions: self.renewals,
                reason: "still the most deserving".into(),
            });
        }
        self.short_of_cores
    }

    fn next_candidate(&mut self, round: &Round, turn: usize) -> Option<&'a Job> {
        let Contender { account, candidates, overdrawn_user, .. } = &mut self.contenders[turn];
        let account = &self.index.accounts[*account];
        let is_overdrawn = |job: &Job| *overdrawn_user == Some(&job.request.user);
        let is_at_limit = |id| {
            self.cluster.job(id).is_some_and(|job| is_overdrawn(job) || round.is_over_limit(job))
        };
        // A job that is not yet known to wait for the limit needs one turn, to be set aside.
        let is_futile = |job: &Job| is_overdrawn(job) && account.waits_for_limit(job.id);
        let ids = std::iter::from_fn(|| candidates.next(account, &is_at_limit));
        ids.filter_map(|id| self.cluster.job(id)).find(|job| !is_futile(job))
    }

    /// Returns whether any GPU is free or may be taken. `gpus_left` also counts those that are kept
    /// for a job.
    fn has_anything_to_give(&self, round: &Round) -> bool {
        self.expired_left > 0
            || self.cluster.nodes().iter().any(|node| round.free_gpus(node.id) > 0)
    }

    fn consider(&mut self, round: &mut Round, turn: usize, job: &'a Job) {
        if self.decided.contains(&job.id) {
            return self.index.review(round, job);
        }
        if job.is_running() {
            self.renewals.push(Action::Renew(job.id, self.lease_end()));
            self.mark_decided([job.id]);
            return self.charge(turn, job);
        }
        match self.find_room(round, job) {
            Ok((preempted, allocation)) => {
                let ratio = self.contenders[turn].priority.ratio();
                let reason =
                    format!("the turn of job {}, whose tenant's ratio is {ratio:.2}", job.id);
                self.start(round, job, &preempted, allocation, reason);
                self.charge(turn, job);
            }
            Err(NoRoom::Busy) => {
                if lacks_only_cores(round, job) {
                    self.short_of_cores =
                        self.short_of_cores.into_iter().chain([job.submitted]).min();
                }
                if !self.is_blocked_for_good(round, job) {
                    self.block(turn, job.id);
                }
                if self.cluster.now() - job.status.since >= self.config.starvation {
                    round.hold_limit(job);
                }
            }
            Err(no_room) if self.cluster.now() - job.status.since >= self.config.starvation => {
                round.pass_over(job, no_room);
                let tenant = &mut self.contenders[turn];
                let account = &self.index.accounts[tenant.account];
                if account.expired.is_empty() && round.is_overdrawn(job) {
                    tenant.overdrawn_user = Some(&job.request.user);
                }
                // A job that is set aside for this reason already needs no review.
                if no_room == NoRoom::OverLimit && account.starved.waits_for_limit(job.id) {
                    return;
                }
            }
            Err(no_room) => round.note(job.id, no_room.reason()),
        }
        self.index.review(round, job);
    }

    /// Returns whether the job would not fit even if every interruptible job stopped. Holding other
    /// jobs back would not help it then.
    fn is_blocked_for_good(&mut self, round: &mut Round, job: &Job) -> bool {
        if !self.index.has_uninterruptible() || self.tries_left == 0 {
            return false;
        }
        self.tries_left -= 1;
        let movable = self
            .cluster
            .holders()
            .filter(|other| other.is_running() && !round.has_plan_for(other.id));
        let movable: Vec<&Job> =
            movable.filter(|other| self.cluster.stop_mode(other).is_some()).collect();
        round.without(&movable, |round| round.place(job) == Err(NoRoom::Busy))
    }

    /// Stops starting and renewing the tenant's later jobs, so that they cannot starve the blocked
    /// one. Jobs that have never run may still pass, since most are short and each can pass only
    /// once.
    fn block(&mut self, turn: usize, blocked: JobId) {
        let tenant = &mut self.contenders[turn];
        if !std::mem::replace(&mut tenant.is_blocked, true) {
            let count = if self.config.newcomers_pass { LOOK_PAST } else { 0 };
            let mut newest = self.index.accounts[tenant.account].newest(count + 1, self.gpus_left);
            newest.retain(|&id| id != blocked);
            tenant.candidates =
                Candidates::Listed(newest.split_off(newest.len().saturating_sub(count)));
        }
    }

    fn charge(&mut self, turn: usize, job: &Job) {
        self.contenders[turn].priority.grant(job.request.gpus);
        self.gpus_left -= i64::from(job.request.gpus);
    }

    fn find_room(
        &mut self,
        round: &mut Round,
        job: &Job,
    ) -> Result<(Vec<&'a Job>, Allocation), NoRoom> {
        let no_room = match round.place(job) {
            Ok(allocation) => return Ok((Vec::new(), allocation)),
            Err(no_room) => no_room,
        };
        if no_room == NoRoom::OutOfService
            || self.expired_left == 0
            || i64::from(job.request.gpus) > self.gpus_left
            || self.failures_left == 0
        {
            return Err(no_room);
        }
        // An owner at its GPU limit can still swap one job for another, but trying every job would
        // be slow.
        if no_room == NoRoom::OverLimit {
            let is_own = |other: &Job| {
                other.request.tenant == job.request.tenant || other.request.user == job.request.user
            };
            if self.tries_left == 0 || !self.victims().remaining().any(is_own) {
                return Err(no_room);
            }
            self.tries_left -= 1;
        }
        let room = round.make_room(job, self.victims().remaining());
        self.failures_left -= usize::from(room.is_none());
        room.ok_or(no_room)
    }

    fn victims(&mut self) -> &Victims<'a> {
        let victims = self.victims.take().unwrap_or_else(|| self.rank_victims());
        self.victims.insert(victims)
    }

    fn rank_victims(&self) -> Victims<'a> {
        let expired = self.contenders.iter().flat_map(|tenant| {
            let remaining = self.index.accounts[tenant.account]
                .expired
                .iter()
                .filter(|id| !self.decided.contains(id));
            remaining.map(move |&id| (tenant.priority.key(), job_ratio(id), id))
        });
        let mut expired: Vec<_> = expired.collect();
        expired
            .sort_unstable_by(|a, b| b.0.cmp(&a.0).then(b.1.total_cmp(&a.1)).then(b.2.cmp(&a.2)));
        Victims::new(expired.into_iter().filter_map(|(.., id)| self.cluster.job(id)))
    }

    fn start(
        &mut self,
        round: &mut Round,
        job: &Job,
        preempted: &[&Job],
        allocation: Allocation,
        reason: String,
    ) {
        let stops = preempted.iter().filter_map(|victim| self.cluster.gentle_stop(victim));
        let start = Action::Start(job.id, allocation, Some(self.lease_end()));
        round.propose(Plan { actions: stops.chain([start]).collect(), reason });
        self.mark_decided(preempted.iter().map(|victim| victim.id).chain([job.id]));
        self.still_waiting -= 1;
    }

    /// Reserves GPUs for the job that has waited longest, if it has waited for `reserve_after`.
    /// Staggered leases might otherwise never free enough GPUs at once for a large job. It gets the
    /// GPUs whose leases end first.
    fn reserve(&mut self, round: &mut Round) {
        let (cluster, now) = (self.cluster, self.cluster.now());
        let Some((turn, job)) = self.longest_waiting(round) else { return };
        let index = &*self.index;
        let mut holders: Vec<&Job> =
            cluster.holders().filter(|job| job.holds_resources()).collect();
        holders
            .sort_by_cached_key(|holder| index.lease_end(cluster, holder).unwrap_or(Time::NEVER));
        let Some((leaving, allocation)) = round.make_room(job, holders.into_iter()) else { return };
        if leaving
            .iter()
            .all(|holder| index.lease_end(cluster, holder).is_some_and(|end| end <= now))
        {
            self.start(
                round,
                job,
                &leaving,
                allocation,
                format!("job {} has waited longest", job.id),
            );
            self.charge(turn, job);
        } else {
            round.hold(job.id, allocation);
            round.note(job.id, "GPUs are kept for it as their leases end");
            self.mark_decided(leaving.iter().map(|holder| holder.id).chain([job.id]));
        }
    }

    /// Returns the longest waiting job that could run, with its tenant's turn, if it has waited for
    /// `reserve_after`.
    fn longest_waiting(&mut self, round: &mut Round) -> Option<(usize, &'a Job)> {
        let (now, limit) = (self.cluster.now(), self.config.reserve_after);
        let next_due = |index: &JobIndex, turn: usize, last| {
            let next = index.accounts[self.contenders[turn].account].starved.after(last);
            next.filter(|&(since, _)| now - since >= limit).map(|next| Reverse((next, turn)))
        };
        let turns = 0..self.contenders.len();
        let mut oldest: BinaryHeap<_> =
            turns.filter_map(|turn| next_due(self.index, turn, None)).collect();
        while let Some(Reverse(((since, id), turn))) = oldest.pop() {
            let job = self.cluster.job(id)?;
            match round.place(job) {
                Ok(_) | Err(NoRoom::Busy) => return Some((turn, job)),
                Err(no_room) => round.note(id, no_room.reason()),
            }
            self.index.review(round, job);
            oldest.extend(next_due(self.index, turn, Some((since, id))));
        }
        None
    }

    fn mark_decided(&mut self, jobs: impl IntoIterator<Item = JobId>) {
        for id in jobs {
            self.expired_left -= usize::from(self.decided.insert(id) && self.index.is_expired(id));
            self.victims.iter_mut().for_each(|victims| victims.remove_job(id));
        }
    }

    fn lease_end(&self) -> Time {
        self.cluster.now() + self.config.lease
    }
}

fn lacks_only_cores(round: &Round, job: &Job) -> bool {
    job.request.cpus > 0 && {
        let mut without_cores = job.clone();
        without_cores.request.cpus = 0;
        round.place(&without_cores).is_ok()
    }
}
