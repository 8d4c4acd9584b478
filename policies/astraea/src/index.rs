//! Indexes each tenant's waiting jobs and leases. The index is updated as jobs change, so that a
//! long queue does not make a round slower.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::successors;

use hotberth_sdk::{Backlog, Cluster, Job, JobId, JobMap, Phase, Round, Span, StopMode, Time};

use crate::config::Config;
use crate::priority::job_ratio;

const BEHIND: &str = "waiting for its turn at GPUs that are free, or whose lease has ended";

pub struct JobIndex {
    lease: Span,
    /// The wait after which a job leads its tenant's. One for which GPUs may be kept does so too.
    starvation: Span,
    pub accounts: Vec<Account>,
    positions: BTreeMap<String, usize>,
    entries: JobMap<Entry>,
    /// The leases that have not expired, ordered by their end.
    leases: BTreeSet<(Time, JobId)>,
    /// The waiting jobs that are not starved yet, ordered by the start of their wait.
    unstarved: BTreeSet<(Time, JobId)>,
    /// The number of waiting jobs.
    pub waiting: usize,
    /// The number of running jobs that may not be interrupted.
    uninterruptible: i64,
}

#[derive(Default)]
pub struct Account {
    pub name: String,
    /// The tenant's quota, in GPUs.
    pub quota: f64,
    /// The jobs that have waited for `starvation`, ordered by the start of their current wait.
    pub starved: Backlog<Time>,
    /// The other waiting jobs that have never run. `returning` has those that have.
    pub newcomers: Backlog<()>,
    returning: Backlog<()>,
    /// All waiting jobs that have never run, ordered by their GPUs.
    never_run: BTreeSet<(i64, JobId)>,
    /// Running jobs whose lease has ended.
    pub expired: BTreeSet<JobId>,
    pub expired_gpus: i64,
    /// The GPUs of jobs that are starting or may not be interrupted, which have no lease.
    unleased_gpus: i64,
    leased_gpus: i64,
    /// The sum of the lease end times, counted once for each leased GPU.
    lease_ends: i128,
}

#[derive(Clone, Copy)]
struct Entry {
    account: usize,
    gpus: i64,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    Waiting {
        since: Time,
        has_run: bool,
        is_starved: bool,
    },
    Leased(Time),
    Expired,
    /// The host has reserved the job's allocation, but the job does not run yet.
    Starting,
    /// The job is running and may not be interrupted.
    Uninterruptible,
}

impl JobIndex {
    pub fn new(config: &Config) -> Self {
        Self {
            lease: config.lease,
            starvation: config.starvation.min(config.reserve_after),
            accounts: Vec::new(),
            positions: BTreeMap::new(),
            entries: JobMap::default(),
            leases: BTreeSet::new(),
            unstarved: BTreeSet::new(),
            waiting: 0,
            uninterruptible: 0,
        }
    }

    /// Applies the round's changes. Returns whether a new selection could differ from the last one.
    pub fn update(&mut self, round: &mut Round) -> bool {
        let (cluster, mut has_changed) = (round.cluster(), round.has_general_news());
        if has_changed {
            self.update_quotas(cluster);
            for account in &mut self.accounts {
                account.starved.update(round);
                account.newcomers.update(round);
                account.returning.update(round);
            }
        }
        for &id in round.changed_jobs() {
            let job = cluster.job(id);
            has_changed |= job.is_none_or(Job::is_waiting);
            let entry =
                job.filter(|job| job.request.gpus > 0).and_then(|job| self.entry(cluster, job));
            if let Some(Entry { state: State::Waiting { .. }, .. }) = entry {
                round.note(id, BEHIND);
            }
            self.put(id, entry);
        }
        while let Some(&(_, id)) = self.leases.first().filter(|(end, _)| *end <= cluster.now()) {
            self.put(id, Some(Entry { state: State::Expired, ..self.entries[&id] }));
            has_changed = true;
        }
        while let Some(&(since, id)) = self.unstarved.first()
            && cluster.now() - since >= self.starvation
        {
            self.put(id, cluster.job(id).and_then(|job| self.entry(cluster, job)));
        }
        has_changed
    }

    /// Takes note of how a waiting job's turn ended, so that later selections can skip it.
    pub fn review(&mut self, round: &Round, job: &Job) {
        let Some(&Entry { account, state, .. }) = self.entries.get(&job.id) else { return };
        let account = &mut self.accounts[account];
        match state {
            State::Waiting { since, is_starved: true, .. } => {
                _ = account.starved.review(round, since, job)
            }
            State::Waiting { has_run: false, .. } => _ = account.newcomers.review(round, (), job),
            State::Waiting { has_run: true, .. } => _ = account.returning.review(round, (), job),
            _ => {}
        }
    }

    pub fn account(&self, tenant: &str) -> Option<&Account> {
        self.positions.get(tenant).map(|&position| &self.accounts[position])
    }

    pub fn is_expired(&self, job: JobId) -> bool {
        self.entries.get(&job).is_some_and(|entry| matches!(entry.state, State::Expired))
    }

    pub fn is_contested(&self) -> bool {
        self.waiting > 0
    }

    pub fn has_uninterruptible(&self) -> bool {
        self.uninterruptible > 0
    }

    pub fn next_lease_end(&self) -> Option<Time> {
        self.leases.first().map(|&(end, _)| end)
    }

    /// Returns the time from which a job may be preempted, or `None` if it never may.
    pub fn lease_end(&self, cluster: &Cluster, job: &Job) -> Option<Time> {
        let (status, mode) = (&job.status, cluster.stop_mode(job).filter(|_| job.is_running())?);
        let end =
            status.lease_until.unwrap_or(status.since + self.lease).max(status.stoppable_from);
        // A job that restarts from scratch could never finish unless each lease is longer than the
        // last.
        let doubled_run =
            if mode == StopMode::Restart { status.ran_for.0.saturating_mul(2) } else { 0 };
        Some(end.max(status.since + Span(doubled_run)))
    }

    fn update_quotas(&mut self, cluster: &Cluster) {
        for (tenant, quota) in cluster.quotas() {
            let position =
                *self.positions.entry(tenant.name.clone()).or_insert(self.accounts.len());
            if position == self.accounts.len() {
                self.accounts.push(Account { name: tenant.name.clone(), ..Account::default() });
            }
            self.accounts[position].quota = quota;
        }
    }

    fn entry(&self, cluster: &Cluster, job: &Job) -> Option<Entry> {
        let state = match job.status.phase {
            Phase::Waiting => State::Waiting {
                since: job.status.since,
                has_run: job.status.ran_for > Span::ZERO,
                is_starved: cluster.now() - job.status.since >= self.starvation,
            },
            Phase::Stopping => return None,
            Phase::Reserved => State::Starting,
            Phase::Running => {
                self.lease_end(cluster, job).map_or(State::Uninterruptible, State::Leased)
            }
        };
        let known = self.entries.get(&job.id).map(|entry| entry.account);
        let account = known.or_else(|| self.positions.get(&job.request.tenant).copied())?;
        Some(Entry { account, gpus: job.request.gpus.into(), state })
    }

    fn put(&mut self, id: JobId, entry: Option<Entry>) {
        let old = match entry {
            Some(entry) => self.entries.insert(id, entry),
            None => self.entries.remove(&id),
        };
        old.into_iter().for_each(|old| self.adjust_account(id, old, false));
        entry.into_iter().for_each(|new| self.adjust_account(id, new, true));
    }

    fn adjust_account(&mut self, id: JobId, Entry { account, gpus, state }: Entry, is_in: bool) {
        fn set<T: Ord>(members: &mut BTreeSet<T>, member: T, is_in: bool) {
            _ = if is_in { members.insert(member) } else { members.remove(&member) };
        }
        fn queue<K: Ord + Copy>(jobs: &mut Backlog<K>, key: K, id: JobId, is_in: bool) {
            if is_in { jobs.insert(key, id) } else { _ = jobs.remove(key, id) }
        }
        let (account, gpus) = (&mut self.accounts[account], if is_in { gpus } else { -gpus });
        match state {
            State::Waiting { since, has_run, is_starved } => {
                self.waiting = if is_in { self.waiting + 1 } else { self.waiting - 1 };
                match (is_starved, has_run) {
                    (true, _) => queue(&mut account.starved, since, id, is_in),
                    (false, false) => queue(&mut account.newcomers, (), id, is_in),
                    (false, true) => queue(&mut account.returning, (), id, is_in),
                }
                if !is_starved {
                    set(&mut self.unstarved, (since, id), is_in);
                }
                if !has_run {
                    set(&mut account.never_run, (gpus.abs(), id), is_in);
                }
            }
            State::Leased(end) => {
                set(&mut self.leases, (end, id), is_in);
                account.leased_gpus += gpus;
                account.lease_ends += i128::from(gpus) * i128::from(end.0);
            }
            State::Expired => {
                set(&mut account.expired, id, is_in);
                account.expired_gpus += gpus;
            }
            State::Starting => account.unleased_gpus += gpus,
            State::Uninterruptible => {
                account.unleased_gpus += gpus;
                self.uninterruptible += gpus.signum();
            }
        }
    }
}

impl Account {
    pub fn has_candidates(&self) -> bool {
        !(self.starved.is_empty()
            && self.newcomers.is_empty()
            && self.returning.is_empty()
            && self.expired.is_empty())
    }

    pub fn waits_for_limit(&self, job: JobId) -> bool {
        self.starved.waits_for_limit(job)
            || self.newcomers.waits_for_limit(job)
            || self.returning.waits_for_limit(job)
    }

    /// Returns the GPUs that the tenant holds, without those whose lease has expired.
    pub fn held_gpus(&self) -> f64 {
        (self.unleased_gpus + self.leased_gpus) as f64
    }

    /// Returns the GPU-seconds that the tenant was granted and has yet to use, up to one lease
    /// ahead.
    pub fn committed_gpu_s(&self, now: Time, lease: Span) -> f64 {
        let leased = self.lease_ends - i128::from(self.leased_gpus) * i128::from(now.0);
        let at_most = self.leased_gpus as f64 * lease.as_secs_f64();
        at_most.min(leased as f64 / 1e6) + self.unleased_gpus as f64 * lease.as_secs_f64()
    }

    /// Returns the jobs that have run and are worth a try, highest ratio first. While their owners are
    /// at a limit and have no job to swap out, one of each size stands for the rest.
    pub fn worth_trying(&self, is_at_limit: impl Fn(JobId) -> bool) -> Vec<JobId> {
        let next = |last| self.returning.after(last);
        let met = successors(next(None), |&last| next(Some(last)));
        let at_limit: Option<Vec<_>> = met.map(|(_, id)| is_at_limit(id).then_some(id)).collect();
        match at_limit.filter(|_| self.expired.is_empty()) {
            Some(jobs) => jobs,
            None => self.by_ratio().rev().collect(),
        }
    }

    /// Returns the jobs that have run and are not starved, lowest ratio first.
    fn by_ratio(&self) -> impl DoubleEndedIterator<Item = JobId> {
        let ids = self.returning.iter().map(|(_, id)| id).chain(self.expired.iter().copied());
        let mut jobs: Vec<_> = ids.map(|id| (job_ratio(id), id)).collect();
        jobs.sort_unstable_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
        jobs.into_iter().map(|(_, id)| id)
    }

    /// Returns the `count` newest jobs that have never run and need at most `gpus`, the newest last.
    pub fn newest(&self, count: usize, gpus: i64) -> Vec<JobId> {
        let (mut newest, mut below) = (Vec::new(), gpus + 1);
        while let Some(&(size, _)) = self.never_run.range(..(below, JobId(0))).next_back() {
            let of_size = self.never_run.range((size, JobId(0))..(below, JobId(0)));
            newest.extend(of_size.rev().take(count).map(|&(_, id)| id));
            below = size;
        }
        newest.sort_unstable();
        newest.split_off(newest.len().saturating_sub(count))
    }

    /// Returns how many of the tenant's jobs compete ahead of one, or `None` if it does not compete.
    pub fn jobs_ahead_of(&self, job: JobId) -> Option<usize> {
        let (mut starved, mut newcomers): (Vec<_>, Vec<_>) =
            (self.starved.iter().collect(), self.newcomers.iter().map(|(_, id)| id).collect());
        starved.sort_unstable();
        newcomers.sort_unstable();
        let waiting = starved.into_iter().map(|(_, id)| id).chain(newcomers);
        waiting.chain(self.by_ratio()).position(|id| id == job)
    }
}
