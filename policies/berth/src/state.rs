//! The state that the policy keeps between rounds. It is updated as jobs change, so that a long
//! queue does not make a round slower.

use std::collections::{BTreeMap, BTreeSet};

use hotberth_sdk::{
    Backlog, Cluster, Job, JobId, JobMap, Phase, Round, Scope, ScopeId, Span, Time, records,
};

use crate::ageing::{Ageing, Band, Priority, adjusted_rank};
use crate::config::Config;
use crate::matching::Matcher;
use crate::pairs::Speeds;
use crate::rank::{Rank, Ranker};
use crate::running::{RunningJob, RunningJobs};
use crate::shares::Shares;

/// The most running jobs that are refreshed in one round, and the most waiting ones.
const REFRESHES_PER_ROUND: usize = 16;
/// A waiting job that may not be interrupted is ranked again whenever its wait has grown by half,
/// but no sooner than this.
const RERANK_AFTER: Span = Span::from_secs(60);
/// However short jobs are, no shorter wait than this is long, unless `patience` says so.
const LEAST_LONG_WAIT: Span = Span::from_secs(600);
/// Until a pair has run for this long, its utilisation says nothing about the pair.
const SETTLING: Span = Span::from_secs(60);
/// A pair in which a job is slower than this is separated once there is room.
const SLOWED: f64 = 0.9;

pub struct State {
    pub config: Config,
    pub ranker: Ranker,
    pub speeds: Speeds,
    pub shares: Shares,
    pub running: RunningJobs,
    pub waiting: JobMap<WaitingJob>,
    /// The waiting jobs of each scope, ordered by the start of their current wait.
    pub by_wait: Vec<Backlog<Time>>,
    /// The number of those jobs.
    waiting_in: Vec<usize>,
    /// The waiting jobs that could start without a free GPU: those that need none, and those that
    /// have run and so might share one.
    needing_no_free_gpu: BTreeSet<JobId>,
    pub ageing: Ageing,
    pub matcher: Matcher,
    /// The waiting jobs that will be ranked again, ordered by the time for that.
    reranks: BTreeSet<(Time, JobId)>,
    /// The island of each scope.
    islands: Vec<usize>,
    /// The number of GPUs in each scope.
    scope_gpus: Vec<usize>,
    pub stopping: BTreeSet<JobId>,
    /// The jobs that share GPUs with a partner, where one of the two is slowed down.
    pub slowed: BTreeSet<JobId>,
    /// The end of each job's lease, and its number of GPUs.
    leases: BTreeMap<JobId, (Time, u32)>,
}

pub struct WaitingJob {
    pub rank: Rank,
    adjusted_rank: Rank,
    /// The earliest time of the job's next search for room.
    pub next_search: Time,
    since: Time,
    scope: ScopeId,
    is_interruptible: bool,
    rerank_at: Time,
}

impl State {
    pub fn new(config: Config) -> Self {
        Self {
            config,
            ranker: Ranker::default(),
            speeds: Speeds::default(),
            shares: Shares::default(),
            running: RunningJobs::default(),
            waiting: JobMap::default(),
            by_wait: Vec::new(),
            waiting_in: Vec::new(),
            needing_no_free_gpu: BTreeSet::new(),
            ageing: Ageing::default(),
            matcher: Matcher::default(),
            reranks: BTreeSet::new(),
            islands: Vec::new(),
            scope_gpus: Vec::new(),
            stopping: BTreeSet::new(),
            slowed: BTreeSet::new(),
            leases: BTreeMap::new(),
        }
    }

    pub fn update(&mut self, round: &Round) {
        let (cluster, now) = (round.cluster(), round.now());
        if round.layout_changed() {
            self.ranker.update_layout(cluster);
            self.by_wait.resize(cluster.scopes().len(), Backlog::default());
            self.waiting_in.resize(cluster.scopes().len(), 0);
            self.islands = cluster.islands(|_| true);
            self.matcher.update_layout(cluster, &self.islands, &mut self.ranker.throughputs);
            let gpus =
                |scope: &Scope| scope.nodes.iter().map(|&it| cluster.node(it).gpus.len()).sum();
            self.scope_gpus = cluster.scopes().iter().map(gpus).collect();
        }
        if round.has_general_news() {
            self.by_wait.iter_mut().for_each(|jobs| jobs.update(round));
        }
        self.ageing.update(round);
        self.ranker.catch_up();
        self.shares.begin(round);
        round.changed_jobs().iter().for_each(|&id| self.forget(id));
        for job in round.changed_jobs().iter().filter_map(|&id| cluster.job(id)) {
            self.enter(cluster, job);
        }
        for _ in 0..REFRESHES_PER_ROUND {
            let Some(job) = self.running.due(now).and_then(|id| cluster.job(id)) else {
                break;
            };
            self.refresh_job(cluster, job);
        }
        self.leases.retain(|_, (end, _)| *end > now);
        self.shares.refresh(&self.config, now);
    }

    /// Ranks some waiting jobs again, since jobs like them may have ended. Returns those whose rank
    /// has changed.
    pub fn rerank<'a>(&mut self, cluster: &'a Cluster) -> Vec<(&'a Job, Rank)> {
        let due = self.reranks.iter().take_while(|&&(due, _)| due <= cluster.now());
        let due: Vec<_> =
            due.take(REFRESHES_PER_ROUND).filter_map(|&(_, id)| cluster.job(id)).collect();
        let mut changed = Vec::new();
        for job in due {
            let rank = self.ranker.rank(cluster, job);
            let Some(known) = self.waiting.get_mut(&job.id) else { continue };
            if rank.is_near(known.rank) {
                self.reranks.remove(&(known.rerank_at, job.id));
                known.rerank_at = next_rerank(cluster, job);
                self.reranks.insert((known.rerank_at, job.id));
            } else {
                self.forget(job.id);
                self.wait(cluster, job, rank);
                changed.push((job, rank));
            }
        }
        changed
    }

    /// Returns the wait that counts as long where jobs may not be interrupted. It is shorter on a
    /// cluster of short jobs, whose users would never have waited for days in order of arrival.
    pub fn long_wait(&self) -> Span {
        let usual = (self.ranker.durations.of_typical_holder() / 4).max(LEAST_LONG_WAIT);
        usual.min(self.config.patience / 4).max(Span::from_secs(1))
    }

    pub fn priority(&self, job: JobId, now: Time) -> Option<Priority> {
        let job = self.waiting.get(&job)?;
        Some(Priority::new(job.adjusted_rank, now - job.since, self.long_wait()))
    }

    pub fn island(&self, job: &Job) -> usize {
        self.islands[job.scope.index()]
    }

    /// Returns whether another job waits in the same scope.
    pub fn has_competitors(&self, job: &Job) -> bool {
        self.waiting_in[job.scope.index()] > 1
    }

    /// Returns whether another job of the same island has been waiting since before this instant.
    pub fn others_wait(&self, round: &Round, job: &Job) -> bool {
        let has_other = |waiting: &Backlog<Time>| {
            let oldest = std::iter::successors(waiting.after(None), |&it| waiting.after(Some(it)));
            oldest.take(2).any(|(since, id)| id != job.id && since < round.now())
        };
        let mut scopes = self.by_wait.iter().zip(&self.islands);
        scopes.any(|(waiting, &island)| island == self.island(job) && has_other(waiting))
    }

    /// Returns whether no job of this one's scope can start until another ends.
    pub fn is_full(&self, round: &Round, job: &Job) -> bool {
        self.needing_no_free_gpu.is_empty()
            && !self.running.any_may_stop()
            && round.cluster().scope(job).nodes.iter().all(|&node| round.free_gpus(node) == 0)
    }

    pub fn leased_gpus(&self) -> f64 {
        self.leases.values().map(|&(_, gpus)| f64::from(gpus)).sum()
    }

    fn forget(&mut self, id: JobId) {
        self.shares.forget(id);
        self.running.remove(id);
        self.stopping.remove(&id);
        self.slowed.remove(&id);
        self.leases.remove(&id);
        if let Some(job) = self.waiting.remove(&id) {
            self.by_wait[job.scope.index()].remove(job.since, id);
            self.waiting_in[job.scope.index()] -= 1;
            self.needing_no_free_gpu.remove(&id);
            self.ageing.remove(
                Band::new(job.scope, job.adjusted_rank),
                job.since,
                id,
                job.is_interruptible,
            );
            self.reranks.remove(&(job.rerank_at, id));
        }
    }

    fn wait(&mut self, cluster: &Cluster, job: &Job, rank: Rank) {
        let (id, scope, since) = (job.id, job.scope, job.status.since);
        let (is_interruptible, rerank_at) =
            (job.request.interrupt.is_some(), next_rerank(cluster, job));
        let part = self.ranker.width(job) / self.scope_gpus[scope.index()].max(1) as f64;
        let adjusted_rank = adjusted_rank(rank, part);
        self.shares.wait(job, rank);
        self.by_wait[scope.index()].insert(since, id);
        self.waiting_in[scope.index()] += 1;
        if job.request.gpus == 0 || job.status.preemptions > 0 {
            self.needing_no_free_gpu.insert(id);
        }
        if !job.request.urgent {
            self.ageing.insert(Band::new(scope, adjusted_rank), since, id, is_interruptible);
            self.reranks.extend((!is_interruptible).then_some((rerank_at, id)));
        }
        let next_search = since;
        self.waiting.insert(
            id,
            WaitingJob {
                rank,
                adjusted_rank,
                next_search,
                since,
                scope,
                is_interruptible,
                rerank_at,
            },
        );
    }

    fn enter(&mut self, cluster: &Cluster, job: &Job) {
        let Job { id, ref status, .. } = *job;
        match status.phase {
            Phase::Waiting => self.wait(cluster, job, self.ranker.rank(cluster, job)),
            Phase::Stopping => _ = self.stopping.insert(id),
            Phase::Reserved | Phase::Running => {
                self.shares.hold(job);
                self.leases.extend(status.lease_until.map(|end| (id, (end, job.gpus()))));
                if job.is_running() && cluster.is_holder(job) {
                    self.refresh_job(cluster, job);
                }
            }
        }
    }

    /// Recomputes a running job's rank, and records its speed beside its partners.
    fn refresh_job(&mut self, cluster: &Cluster, job: &Job) {
        let profile = records::profile(job.id).unwrap_or_default();
        let account = self.shares.open(&job.request.tenant);
        let running_job = RunningJob::new(cluster, job, &profile, &self.ranker, account);
        self.running.insert(cluster, job, running_job);
        self.slowed.remove(&job.id);

        let Some(own) = running_job.sharing_profile else { return };
        let partners = self.running.partners(job.id, &job.status.allocation);
        let speed = |&other: &_| self.speeds.beside(own, other);
        let partner_profiles = partners.iter().filter_map(|partner| partner.sharing_profile);
        let Some(worst) = partner_profiles.min_by(|a, b| speed(a).total_cmp(&speed(b))) else {
            return;
        };
        let mut job_and_partners = partners.iter().filter_map(|it| cluster.job(it.id)).chain([job]);
        if job_and_partners.all(|it| cluster.now() - it.status.since >= SETTLING) {
            self.speeds.observe(own, worst, &profile);
        }
        if self.speeds.beside(own, worst).min(self.speeds.beside(worst, own)) < SLOWED {
            self.slowed.insert(job.id);
        }
    }
}

fn next_rerank(cluster: &Cluster, job: &Job) -> Time {
    cluster.now() + ((cluster.now() - job.status.since) / 2).max(RERANK_AFTER)
}
