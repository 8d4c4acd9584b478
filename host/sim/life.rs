//! The ground truth of one job: how far it has got, and what it does next.

use std::sync::Arc;

use super::{TraceJob, Truth};
use crate::model::{Epochs, Job, Milestone, Outcome, Profile, Span, StopMode, Time};

/// From a job's start to the daemon's first sample after its warm-up, by default.
pub const SAMPLED_AFTER: Span = Span::from_secs(23);

/// How long GPUs are held without progress, for jobs whose trace does not say.
#[derive(Clone, Copy, Debug)]
pub struct Costs {
    pub checkpoint: Span,
    pub resume: Span,
}

impl Default for Costs {
    fn default() -> Self {
        Self { checkpoint: Span::from_secs(10), resume: Span::from_secs(30) }
    }
}

/// A stretch during which a job holds its resources.
#[derive(Clone, Debug)]
pub struct Run {
    pub start: Time,
    pub end: Time,
    /// The job as it was launched, for its allocation.
    pub job: Arc<Job>,
}

/// How a run ends.
#[derive(Clone, Copy, Debug)]
pub enum Turn {
    End(Outcome),
    Pause(StopMode),
}

/// The present run. Work is measured in time at full speed.
#[derive(Debug)]
struct Work {
    /// As of `from`, which is later than now while it resumes.
    done: Span,
    from: Time,
    /// Its speed alone, with the cores it has, and the part of that which its partners leave it.
    own_speed: f64,
    left_by_partners: f64,
    /// It works until `goal`, holds its GPUs for `lingers` more, and then takes its `turn`.
    goal: Span,
    lingers: Span,
    turn: Turn,
    /// How many of its GPUs have another job on them, and since when.
    shared: (usize, Time),
    sample_due: Option<Time>,
    /// When it is back at work, until the host has seen that.
    resumed: Option<Time>,
    /// The number of epochs that it reports next. A run begins with a report.
    to_report: u64,
}

/// One job, from its submission on.
#[derive(Debug)]
pub struct Life<'a> {
    pub job: &'a TraceJob,
    pub runs: Vec<Run>,
    /// All the work it did, including what restarts lost.
    pub worked: Span,
    pub shared_gpu_seconds: f64,
    /// The work that a restart would not lose.
    saved: Span,
    work: Option<Box<Work>>,
}

impl Work {
    fn speed(&self) -> f64 {
        self.own_speed * self.left_by_partners
    }

    fn progress(&self, now: Time) -> Span {
        if now >= self.halts() {
            self.goal
        } else {
            self.goal.min(self.done + Span(((now - self.from).0 as f64 * self.speed()) as u64))
        }
    }

    fn reaches(&self, work: Span) -> Time {
        self.from + Span(((work - self.done).0 as f64 / self.speed()).ceil() as u64)
    }

    fn halts(&self) -> Time {
        self.reaches(self.goal)
    }

    fn next_report(&self, epoch: Option<Span>) -> Option<Time> {
        let end = Span(epoch?.0.saturating_mul(self.to_report));
        (end <= self.goal).then(|| self.reaches(end))
    }
}

impl<'a> Life<'a> {
    pub(super) fn new(job: &'a TraceJob) -> Self {
        Self {
            job,
            runs: Vec::new(),
            worked: Span::ZERO,
            shared_gpu_seconds: 0.0,
            saved: Span::ZERO,
            work: None,
        }
    }

    /// When the present run will end, unless something changes.
    pub(super) fn due(&self) -> Option<Time> {
        self.work.as_ref().map(|work| work.halts() + work.lingers)
    }

    pub(super) fn launch(&mut self, now: Time, job: &Arc<Job>, costs: Costs) {
        let truth = &self.job.truth;
        let cpus: f64 = job.status.allocation.iter().map(|slot| f64::from(slot.cpus)).sum();
        let resuming =
            if self.saved > Span::ZERO { truth.resume.unwrap_or(costs.resume) } else { Span::ZERO };
        self.runs.reserve_exact(self.runs.len().max(1));
        self.runs.push(Run { start: now, end: now, job: job.clone() });
        self.work = Some(Box::new(Work {
            done: self.saved,
            from: now + resuming,
            // A job that reserves no cores is not held back by them.
            own_speed: truth
                .best_cpus
                .filter(|_| cpus > 0.0)
                .map_or(1.0, |best| (cpus / best).min(1.0)),
            left_by_partners: 1.0,
            goal: truth.duration,
            lingers: Span::ZERO,
            turn: Turn::End(Outcome::Completed),
            shared: (0, now),
            sample_due: None,
            resumed: (self.saved > Span::ZERO).then_some(now + resuming),
            to_report: truth.epoch.map_or(0, |epoch| self.saved.0 / epoch.0),
        }));
    }

    /// Returns when the host will have seen the change, if the trace gives anything to see.
    pub(super) fn set_company(
        &mut self,
        now: Time,
        shared_gpus: usize,
        speed: f64,
    ) -> Option<Time> {
        let work = self.work.as_mut()?;
        let (before, since) = std::mem::replace(&mut work.shared, (shared_gpus, now));
        self.shared_gpu_seconds += before as f64 * (now - since).as_secs_f64();
        if now < work.halts() && speed != work.left_by_partners {
            (work.done, work.from, work.left_by_partners) =
                (work.progress(now), work.from.max(now), speed);
        }
        work.sample_due = self.job.truth.profile(1.0).map(|_| work.from.max(now) + SAMPLED_AFTER);
        work.sample_due
    }

    /// Carries on from the profile so far. As on a real host, a sample taken alone outranks shared ones.
    pub(super) fn sample(&mut self, at: Time, known: Option<&Profile>) -> Option<Profile> {
        let work = self.work.as_mut().filter(|work| work.sample_due == Some(at))?;
        let seen = Profile { shared: work.shared.0 > 0, ..self.job.truth.profile(work.speed())? };
        Some(
            match known
                .filter(|known| seen.shared && !known.shared && known.sampled_for > Span::ZERO)
            {
                Some(alone) => Profile { recent_gpu_percent: seen.gpu_percent, ..alone.clone() },
                None => Profile {
                    stop_cost: known.and_then(|known| known.stop_cost),
                    resume_cost: known.and_then(|known| known.resume_cost),
                    progress: known.and_then(|known| known.progress),
                    ..seen
                },
            },
        )
    }

    /// When it is next back at work, or reports the end of an epoch.
    pub(super) fn next_news(&self) -> Option<Time> {
        let work = self.work.as_ref()?;
        work.resumed.into_iter().chain(work.next_report(self.job.truth.epoch)).min()
    }

    /// Adds to its profile what has happened by now. It does not say how many epochs are to come.
    pub(super) fn tell_news(&mut self, now: Time, profile: &mut Profile) {
        let (Some(work), Some(run)) = (&mut self.work, self.runs.last()) else { return };
        if let Some(resumed) = work.resumed.take_if(|resumed| *resumed <= now) {
            profile.resume_cost = Some(resumed - run.start);
        }
        let Some(epoch) = self.job.truth.epoch else { return };
        // Nobody has looked in between, and two reports are enough to time an epoch.
        work.to_report = work.to_report.max((work.progress(now).0 / epoch.0).saturating_sub(1));
        while let Some(at) = work.next_report(Some(epoch)).filter(|&at| at <= now) {
            let milestone = Milestone { done: work.to_report as f64, total: None };
            work.to_report += 1;
            profile.progress = Some(Epochs::after(profile.progress, milestone, at, run.start));
        }
    }

    /// A job with epochs can save itself only at the end of one, whenever it is signalled. If that is
    /// the end of its work, it just completes.
    pub(super) fn stop(&mut self, now: Time, mode: StopMode, costs: Costs) {
        let (Some(work), truth) = (&mut self.work, &self.job.truth) else { return };
        let done = work.progress(now);
        let goal = truth
            .epoch
            .filter(|_| mode == StopMode::Checkpoint)
            .map_or(done, |epoch| Span(done.0.next_multiple_of(epoch.0)));
        if goal < truth.duration {
            (work.done, work.from) = (done, if goal > done { work.from.max(now) } else { now });
            (work.goal, work.turn) = (goal, Turn::Pause(mode));
            work.resumed.take_if(|resumed| *resumed > work.from);
            work.lingers = if mode == StopMode::Restart {
                Span::ZERO
            } else {
                truth.checkpoint.unwrap_or(costs.checkpoint)
            };
        }
    }

    pub(super) fn crash(&mut self, now: Time) {
        if let Some(work) = &mut self.work {
            let done = work.progress(now);
            (work.done, work.goal, work.from, work.lingers, work.turn) =
                (done, done, now, Span::ZERO, Turn::End(Outcome::Failed));
        }
    }

    /// Closes the present run. Also returns how long it held its GPUs after its last work.
    pub(super) fn take_turn(&mut self, now: Time) -> Option<(Turn, Span)> {
        self.set_company(now, 0, 1.0);
        let work = self.work.take()?;
        self.runs.last_mut()?.end = now;
        self.worked += work.goal - self.saved;
        if matches!(work.turn, Turn::Pause(StopMode::Checkpoint | StopMode::Freeze)) {
            self.saved = work.goal;
        }
        Some((work.turn, work.lingers))
    }
}

impl Truth {
    /// What sampling it would show at some speed. None if the trace gives no counters.
    pub(super) fn profile(&self, speed: f64) -> Option<Profile> {
        let gpu_percent = self.gpu_percent.map(|percent| percent * speed);
        (gpu_percent.is_some() || self.gpu_memory.is_some()).then(|| Profile {
            gpu_percent,
            recent_gpu_percent: gpu_percent,
            memory_bandwidth_percent: self.memory_percent.map(|percent| percent * speed),
            gpu_memory: self.gpu_memory,
            sampled_for: Span::from_secs(3),
            ..Profile::default()
        })
    }
}
