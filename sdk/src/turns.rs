//! A fair queue, in which tenants take turns and the one that holds least goes first.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use crate::queue::{BEHIND, LOOK_PAST};
use crate::{Backlog, Cluster, Job, JobId, JobMap, Round, ScopeId};

/// What a tenant's running and reserved jobs hold.
///
/// ```
/// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
/// # let mut turns = Turns::default();
/// # turns.update(round, |_| true);
/// assert_eq!(turns.holding("vision"), Holding { gpus: 4, cpus: 8 });
/// # });
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Holding {
    /// The number of GPUs. A shared GPU counts for both jobs.
    pub gpus: u64,
    /// The number of cores.
    pub cpus: u64,
}

/// The outcome of a job's turn.
///
/// ```
/// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
/// let turn = |job: &Job| round.place(job).map_or(Turn::Blocked, |_| Turn::Started(0));
/// assert_eq!([turn(narrow), turn(wide)], [Turn::Started(0), Turn::Blocked]);
/// # });
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// The job's start is proposed, with this many cores.
    Started(u32),
    /// The job waits, and its tenant's next job gets a turn.
    Passed,
    /// The job waits, and so do its tenant's later jobs of the same scope.
    Blocked,
}

/// Each tenant's waiting jobs in arrival order, and what its other jobs hold.
///
/// The cost of a round depends on the jobs that changed and on the number of tenants with waiting
/// jobs, and not on the length of the queue.
///
/// ```
/// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
/// let (mut turns, mut order) = (Turns::default(), Vec::new());
/// turns.update(round, |_| true);
/// turns.walk(round, |held| held.gpus as f64, |_, job| {
///     order.push(job.request.tenant.clone());
///     Turn::Passed
/// });
/// assert_eq!(order, ["speech", "vision"]);
/// # });
/// ```
#[derive(Debug, Default)]
pub struct Turns {
    accounts: Vec<Account>,
    /// Each tenant's index in `accounts`.
    tenants: BTreeMap<String, usize>,
    queues: BTreeMap<QueueId, Backlog<()>>,
    entries: JobMap<(QueueId, Holding)>,
    /// Waiting jobs whose reason may be out of date.
    stale_reasons: Vec<JobId>,
}

/// An index into `accounts`, and a scope.
type QueueId = (usize, ScopeId);

#[derive(Debug)]
struct Account {
    tenant: String,
    holding: Holding,
}

impl Turns {
    /// Applies the round's changes to the jobs for which `belongs` is true. Call it in every round.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// let mut large = Turns::default();
    /// large.update(round, |job| job.request.gpus > 2);
    /// assert_eq!(large.oldest(), Some(wide.id));
    /// # });
    /// ```
    pub fn update(&mut self, round: &Round, belongs: impl Fn(&Job) -> bool) {
        if round.has_general_news() {
            self.queues.values_mut().for_each(|jobs| jobs.update(round));
        }
        for &id in round.changed_jobs() {
            self.forget(id);
            if let Some(job) = round.cluster().job(id).filter(|job| belongs(job)) {
                self.enter(job);
            }
        }
    }

    fn forget(&mut self, id: JobId) {
        let Some((queue_id, held)) = self.entries.remove(&id) else { return };
        let holding = &mut self.accounts[queue_id.0].holding;
        (holding.gpus, holding.cpus) = (holding.gpus - held.gpus, holding.cpus - held.cpus);
        if self.queues.get_mut(&queue_id).is_some_and(|jobs| jobs.remove((), id) && jobs.is_empty())
        {
            self.queues.remove(&queue_id);
        }
    }

    fn enter(&mut self, job: &Job) {
        let tenant = &job.request.tenant;
        let account = self.tenants.get(tenant).copied().unwrap_or_else(|| {
            self.tenants.insert(tenant.clone(), self.accounts.len());
            self.accounts.push(Account { tenant: tenant.clone(), holding: Holding::default() });
            self.accounts.len() - 1
        });
        let (queue_id, mut held) = ((account, job.scope), Holding::default());
        if job.is_waiting() {
            self.queues.entry(queue_id).or_default().insert((), job.id);
            self.stale_reasons.push(job.id);
        } else if job.holds_resources() {
            held.add(job, job.cpus());
            self.accounts[account].holding.add(job, job.cpus());
        }
        self.entries.insert(job.id, (queue_id, held));
    }

    /// The waiting job that arrived first, not counting those whose GPUs are out of service.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// # let mut turns = Turns::default();
    /// # turns.update(round, |_| true);
    /// assert_eq!(turns.oldest(), Some(narrow.id));
    /// # });
    /// ```
    pub fn oldest(&self) -> Option<JobId> {
        self.queues.values().filter_map(|jobs| Some(jobs.after(None)?.1)).min()
    }

    /// What a tenant's jobs hold, counting only the jobs that `belongs` selected.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// # let mut turns = Turns::default();
    /// # turns.update(round, |_| true);
    /// assert_eq!(turns.holding("speech").gpus, 0);
    /// # });
    /// ```
    pub fn holding(&self, tenant: &str) -> Holding {
        self.tenants.get(tenant).map(|&account| self.accounts[account].holding).unwrap_or_default()
    }

    /// What all jobs hold, counting only the jobs that `belongs` selected.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// # let mut turns = Turns::default();
    /// # turns.update(round, |_| true);
    /// assert_eq!(turns.total().gpus, 4);
    /// # });
    /// ```
    pub fn total(&self) -> Holding {
        self.accounts.iter().fold(Holding::default(), |sum, Account { holding, .. }| Holding {
            gpus: sum.gpus + holding.gpus,
            cpus: sum.cpus + holding.cpus,
        })
    }

    /// The number of the same tenant's jobs that wait ahead of a job, or `None` if the job does not
    /// wait here.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// # let mut turns = Turns::default();
    /// # turns.update(round, |_| true);
    /// assert_eq!(turns.ahead_of(wide.id), Some(0));
    /// # });
    /// ```
    pub fn ahead_of(&self, job: JobId) -> Option<usize> {
        let jobs = self.queues.get(&self.entries.get(&job)?.0)?;
        let ids = || jobs.iter().map(|(_, id)| id);
        ids().any(|id| id == job).then(|| ids().filter(|&id| id < job).count())
    }

    /// Gives turns to the tenant with the lowest `share` for its weight, ties going to the older job.
    ///
    /// `visit` should start each job or say why it waits. Jobs that the walk does not reach get the
    /// reason that they are queued behind others. Jobs at a limit, or whose GPUs are out of service,
    /// are skipped as in [`Queue::walk`](crate::Queue::walk).
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// # let mut turns = Turns::default();
    /// # turns.update(round, |_| true);
    /// turns.walk(round, |held| held.gpus as f64, |round, job| {
    ///     let Ok(allocation) = round.place(job) else { return Turn::Blocked };
    ///     round.propose(Plan::new("its tenant holds least").start(job.id, allocation));
    ///     Turn::Started(job.request.cpus)
    /// });
    /// assert!(round.has_plan_for(narrow.id));
    /// # });
    /// ```
    pub fn walk<'a>(
        &mut self,
        round: &mut Round<'a>,
        share: impl Fn(Holding) -> f64,
        mut visit: impl FnMut(&mut Round<'a>, &'a Job) -> Turn,
    ) {
        if self.queues.is_empty() {
            return self.stale_reasons.clear();
        }
        let (cluster, Self { accounts, queues, .. }) = (round.cluster(), &mut *self);
        let mut grown: BTreeMap<usize, Holding> = BTreeMap::new();
        let rank = |grown: &BTreeMap<usize, Holding>, account: usize| {
            let Account { tenant, holding } = &accounts[account];
            rank(cluster, tenant, share(*grown.get(&account).unwrap_or(holding)))
        };
        let heads = queues.iter().filter_map(|(&queue_id, jobs)| {
            Some(Reverse((rank(&grown, queue_id.0), jobs.after(None)?.1, queue_id, 0)))
        });
        let (mut heads, mut visited) = (heads.collect::<BinaryHeap<_>>(), Vec::new());
        while let Some(Reverse((ranked, id, queue_id, mut passed))) = heads.pop() {
            let Some((job, jobs)) = cluster.job(id).zip(queues.get_mut(&queue_id)) else {
                continue;
            };
            // The rank is stale if one of the tenant's jobs in another scope has started since.
            if ranked != rank(&grown, queue_id.0) {
                heads.push(Reverse((rank(&grown, queue_id.0), id, queue_id, passed)));
                continue;
            }
            let turn = visit(round, job);
            let is_set_aside = jobs.review(round, (), job);
            visited.push((id, is_set_aside));
            match turn {
                Turn::Started(cpus) => {
                    grown.entry(queue_id.0).or_insert(accounts[queue_id.0].holding).add(job, cpus)
                }
                Turn::Passed if is_set_aside => {}
                Turn::Passed if passed < LOOK_PAST => passed += 1,
                Turn::Passed | Turn::Blocked => continue,
            }
            let next = jobs.after(Some(((), id)));
            heads.extend(
                next.map(|(_, next)| Reverse((rank(&grown, queue_id.0), next, queue_id, passed))),
            );
        }

        visited.sort_unstable();
        for id in self.stale_reasons.drain(..) {
            if visited.binary_search_by_key(&id, |&(id, _)| id).is_err()
                && cluster.job(id).is_some_and(Job::is_waiting)
            {
                round.note(id, BEHIND);
            }
        }
        let others = visited.into_iter().filter(|&(_, is_set_aside)| !is_set_aside);
        self.stale_reasons.extend(others.map(|(id, _)| id));
    }
}

impl Holding {
    fn add(&mut self, job: &Job, cpus: u32) {
        self.gpus += u64::from(job.request.gpus);
        self.cpus += u64::from(cpus);
    }
}

/// Returns a weighted share as a sortable integer. Non-negative floats have the same order as their
/// bits.
fn rank(cluster: &Cluster, tenant: &str, share: f64) -> u64 {
    (share / cluster.tenant(tenant).map_or(1.0, |tenant| tenant.weight)).max(0.0).to_bits()
}
