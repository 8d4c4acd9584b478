//! Lucid (Hu et al., ASPLOS 2023) lowers completion times without changes to jobs' code.
//!
//! A new job first gets a short run in the profiling [`pool`], where short jobs simply finish. Its
//! counters then give it a sharing score from the [`tree`] and an [`estimate`] of its duration. The
//! main queue is ordered by estimated GPU-seconds. The [`binder`] packs light jobs together, more
//! eagerly when the [`forecast`] load is high.

mod additive;
mod binder;
mod config;
mod estimate;
mod forecast;
mod models;
mod names;
mod pool;
mod tree;

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use binder::Binder;
use config::{Config, Packing};
use hotberth_sdk::{
    Allocation, Cluster, Description, Explanation, Job, JobId, JobMap, NoRoom, Onward, Plan,
    Policy, Queue, Round, Settings, Span, StopMode, Time, records,
};
use models::Models;
use pool::Pool;
use tree::{Counters, Score};

/// A walk of the queue leaves a scope after this many of its jobs have found no room.
const DEPTH: usize = 200;
/// A running job's counters are first read after this time, and then at doubling intervals.
const FIRST_READ: Span = Span::from_secs(3);

/// What the policy knows about an active job.
struct Assessment {
    gpus: u32,
    counters: Counters,
    was_seen_alone: bool,
    score: Score,
    /// The job's priority. The lowest goes first.
    gpu_seconds: u64,
    /// Whether the job is still to be profiled in the pool.
    is_new: bool,
    /// Whether the job was in a pair that had to be separated. It is not packed again.
    was_separated: bool,
    /// Whether the job was stopped in order to be packed.
    is_moving: bool,
}

type Assessments = JobMap<Assessment>;

/// The Lucid policy.
pub struct Lucid {
    config: Config,
    models: Models,
    known: Assessments,
    /// The running jobs whose counters are not known yet, ordered by the time of the next read.
    unprofiled: BTreeSet<(Time, JobId)>,
    pool: Pool,
    binder: Binder,
    queue: Queue<u64>,
    /// The waiting jobs that need GPUs, ordered by how many.
    by_size: BTreeSet<(u32, JobId)>,
    /// Whether the next round must walk the whole queue, because a job could start through the
    /// passing of time or a change on the pool's nodes.
    needs_full_walk: bool,
}

impl Policy for Lucid {
    fn describe() -> Description {
        config::describe()
    }

    fn new(settings: &Settings) -> Result<Self, String> {
        Ok(Self {
            config: Config::new(settings)?,
            models: Models::default(),
            known: Assessments::default(),
            unprofiled: BTreeSet::new(),
            pool: Pool::default(),
            binder: Binder::default(),
            queue: Queue::default(),
            by_size: BTreeSet::new(),
            needs_full_walk: false,
        })
    }

    fn decide(&mut self, round: &mut Round) {
        self.apply_changes(round);
        round.serve_overdue(self.config.starvation);
        self.profile_in_place(round);
        if self.pool.scale(round, &self.queue, self.models.load[1], &self.config) {
            self.queue.stir();
        }
        for moved_job in self.pool.run(round, &self.config) {
            self.known.entry(moved_job.id).and_modify(|own| own.is_new = false);
            self.queue.insert(moved_job, self.known[&moved_job.id].gpu_seconds);
        }
        let pool = &self.pool;
        self.binder.review(round, &mut self.known, &self.config, |round, job| {
            round.place_within(job, |node| !pool.has(node)).is_ok()
        });
        self.orchestrate(round);
    }

    fn explain(&self, cluster: &Cluster, job: &Job) -> Option<Explanation> {
        let own = self.known.get(&job.id)?;
        let stage = if own.is_new { "it is still to be profiled; until then " } else { "" };
        let summary =
            format!("{stage}its sharing score is {}", self.config.tree.describe(own.counters));
        let mut explanation =
            self.queue.explain(cluster, job, &summary).unwrap_or_else(|| Explanation::new(summary));
        if self.config.estimator {
            let terms = self.models.terms(job, own.counters).into_iter();
            explanation = explanation
                .term("estimated seconds", self.models.estimate_s(job, own.counters))
                .terms(terms.map(|(name, seconds)| (format!("+ {name}"), seconds)));
        }
        Some(
            explanation
                .term("priority, in GPU-seconds", own.gpu_seconds as f64)
                .term("forecast of jobs per 10 minutes", f64::from(self.models.load[0])),
        )
    }

    fn train(&self, now: Time) -> Option<Vec<u8>> {
        models::train(now, &self.config)
    }
}

impl Lucid {
    fn apply_changes(&mut self, round: &mut Round) {
        let cluster = round.cluster();
        if round.layout_changed() {
            self.queue.disregard(self.pool.update_layout(cluster, &self.config));
        }
        let changed = || round.changed_jobs().iter().map(|&id| (id, cluster.job(id)));
        changed()
            .filter(|(id, _)| !self.known.contains_key(id))
            .filter_map(|(_, job)| job)
            .for_each(|job| self.models.count_arrival(job));
        self.models.update(round, &self.config);
        for &id in round.changed_jobs() {
            if let Some(own) = self.known.get(&id) {
                self.by_size.remove(&(own.gpus, id));
            }
            let waiting = cluster.job(id).filter(|job| job.is_waiting() && job.request.gpus > 0);
            self.by_size.extend(waiting.map(|job| (job.request.gpus, id)));
            match cluster.job(id) {
                Some(job) => self.assess(round, job),
                None => _ = self.known.remove(&id),
            }
        }
        let known = &self.known;
        self.pool.update(round, &self.config, |id| known[&id].is_new);
        self.queue.update_some(round, |job| {
            Some(&known[&job.id]).filter(|own| !own.is_new).map(|own| own.gpu_seconds)
        });
        self.binder.update(round, |job| !self.pool.is_running(job.id));
    }

    /// Assesses a job when it arrives, and again when its counters are known.
    fn assess(&mut self, round: &Round, job: &Job) {
        let has_run = job.is_running() || job.status.ran_for > Span::ZERO;
        let earlier = self.known.get(&job.id);
        let profile = (has_run && earlier.is_none_or(|own| !own.was_seen_alone))
            .then(|| records::profile(job.id))
            .flatten();
        let profile =
            profile.filter(|profile| !profile.warming_up && profile.gpu_utilization.is_some());
        if earlier.is_none() || profile.is_some() {
            let counters = Counters::of(&job.request, profile.as_ref());
            let seconds =
                if self.config.estimator { self.models.estimate_s(job, counters) } else { 1.0 };
            let assessment = Assessment {
                gpus: job.request.gpus,
                counters,
                was_seen_alone: profile.is_some_and(|profile| !profile.shared),
                score: self.config.tree.score(counters, &mut |_, _, _| {}),
                gpu_seconds: (seconds * f64::from(job.request.gpus)) as u64,
                is_new: earlier
                    .map_or_else(|| self.pool.takes(round, job, &self.config), |own| own.is_new),
                was_separated: earlier.is_some_and(|own| own.was_separated),
                is_moving: earlier.is_some_and(|own| own.is_moving),
            };
            self.known.insert(job.id, assessment);
        }
        let Some(own) = self.known.get_mut(&job.id) else { return };
        let is_elsewhere =
            job.is_running() && !job.status.allocation.iter().any(|slot| self.pool.has(slot.node));
        own.is_new &= job.status.preemptions == 0 && !is_elsewhere;
        if is_elsewhere && job.request.share && own.counters.gpu_percent().is_none() {
            self.unprofiled.insert((job.status.since + FIRST_READ, job.id));
        }
    }

    /// Reads the counters of jobs that run outside the pool. Counters matter only while jobs wait,
    /// so no wake-up is requested otherwise.
    fn profile_in_place(&mut self, round: &mut Round) {
        let now = round.now();
        while let Some((_, id)) = self.unprofiled.first().copied().filter(|&(due, _)| due <= now) {
            self.unprofiled.pop_first();
            let Some(job) = round.cluster().job(id).filter(|job| job.is_running()) else {
                continue;
            };
            self.assess(round, job);
            if self.unprofiled.remove(&(job.status.since + FIRST_READ, id)) {
                let waited = (now - job.status.since).0;
                self.unprofiled.insert((
                    job.status.since
                        + Span((waited / FIRST_READ.0 + 1).next_power_of_two() * FIRST_READ.0),
                    id,
                ));
            } else {
                self.queue.stir();
            }
        }
        if let Some(&(due, _)) = self.unprofiled.first().filter(|_| !self.queue.is_empty()) {
            round.wake_at(due);
        }
    }

    /// Chooses the packing mode, which is the paper's dynamic strategy. A job that finds no room is
    /// packed whatever the forecast.
    fn packing(&self, has_room: bool) -> Packing {
        let [jobs, _] = self.models.load;
        self.config.packing.unwrap_or(match has_room {
            true if jobs <= self.config.quiet_jobs => Packing::Off,
            true if jobs <= self.config.busy_jobs => Packing::Apathetic,
            _ => Packing::Default,
        })
    }

    fn orchestrate(&mut self, round: &mut Round) {
        let mut queue = std::mem::take(&mut self.queue);
        if std::mem::take(&mut self.needs_full_walk) {
            queue.stir();
        }
        let (mut left_waiting, mut first_blocked) = (vec![0; round.cluster().scopes().len()], None);
        queue.walk(round, |round, job| {
            let (alone, mut onward) = (self.place_alone(round, job), Onward::Next);
            let mode = self.packing(alone.is_ok() && !self.known[&job.id].is_moving);
            match (self.binder.find_partner(round, job, &self.known, mode), alone) {
                (Some((partner, allocation)), _) => round.propose(
                    Plan::new(format!("packed with job {partner}")).start(job.id, allocation),
                ),
                (None, Ok(allocation)) => round.propose(
                    Plan::new("the least GPU time of those that fit").start(job.id, allocation),
                ),
                (None, Err(NoRoom::Busy))
                    if self.pool.profile_wide_job(round, job, &self.config) => {}
                (None, Err(no_room)) => {
                    round.note(job.id, no_room.reason());
                    first_blocked = first_blocked.or((no_room == NoRoom::Busy).then_some(job));
                    left_waiting[job.scope.index()] += usize::from(no_room == NoRoom::Busy);
                    if no_room == NoRoom::Busy {
                        onward = self.after_blocked(round, job);
                    }
                }
            }
            if left_waiting[job.scope.index()] < DEPTH { onward } else { Onward::SkipScope }
        });
        self.queue = queue;

        if let Some(job) = first_blocked.filter(|_| !self.pool.exists()) {
            self.needs_full_walk = true;
            let moved = self.binder.make_room(round, job, &self.known, self.packing(false));
            moved
                .into_iter()
                .for_each(|id| _ = self.known.entry(id).and_modify(|own| own.is_moving = true));
        }
    }

    /// Says which of the jobs behind one that found no room could not start either.
    fn after_blocked(&self, round: &Round, job: &Job) -> Onward {
        let (least, own) = (self.by_size.first().map_or(1, |&(gpus, _)| gpus), job.request.gpus);
        // Jobs without GPUs come first, and a pool can lend its nodes to a job that has no room.
        if self.known[&job.id].gpu_seconds == 0 || self.pool.exists() {
            Onward::Next
        } else if self.has_no_room(round, job, least..=u32::MAX) {
            Onward::SkipScope
        } else if self.has_no_room(round, job, own..=own) {
            Onward::SkipSize
        } else {
            Onward::Next
        }
    }

    /// Returns whether the job's scope has neither GPUs nor a partner for any of these sizes.
    fn has_no_room(&self, round: &Round, job: &Job, sizes: RangeInclusive<u32>) -> bool {
        let (mut nodes, least) = (round.cluster().scope(job).nodes.iter(), *sizes.start());
        // A job that is wider than any node needs at least one whose GPUs are all free.
        let is_no_use = |node| {
            let free = round.free_gpus(node);
            free == 0
                || (free < least
                    && round.cluster().node(node).gpus.len() >= least as usize
                    && !round.is_idle(node))
        };
        !self.binder.has_joinable(sizes) && nodes.all(|&node| is_no_use(node))
    }

    /// Places a job on GPUs of its own outside the pool, unless it could never run without the
    /// pool's nodes.
    fn place_alone(&mut self, round: &Round, job: &Job) -> Result<Allocation, NoRoom> {
        match round.place_within(job, |node| !self.pool.has(node)) {
            Err(NoRoom::OutOfService) => {
                self.needs_full_walk = true;
                round.place(job)
            }
            placed => placed,
        }
    }
}

/// Returns the mode in which to stop a job that will resume elsewhere. Freezing is no use, since a
/// frozen job cannot move.
fn moving_mode(cluster: &Cluster, job: &Job) -> Option<StopMode> {
    cluster.stop_mode(job).filter(|&mode| mode != StopMode::Freeze)
}

hotberth_sdk::export_policy!(Lucid);
