//! The ground truth: how simulated jobs really run when the engine says they should.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use super::{Layout, TraceJob};
use crate::engine::{Effect, Engine, Pause, Refusal};
use crate::model::{Job, JobId, Outcome, Rules, Span, StopMode, Time};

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

/// One job, from its submission on.
#[derive(Debug)]
pub struct Life<'a> {
    pub job: &'a TraceJob,
    pub runs: Vec<Run>,
    /// All the work it did, at full speed, including what restarts lost.
    pub worked: Span,
    /// The work that a restart would not lose.
    saved: Span,
    /// The present run's speed, and when it was done resuming.
    pace: (f64, Time),
    next: Option<(Time, Turn)>,
}

#[derive(Clone, Copy, Debug)]
enum Turn {
    End(Outcome),
    Pause { frozen: bool },
}

pub struct World<'a> {
    pub engine: Engine,
    /// By job id, which counts from 1.
    pub lives: Vec<Life<'a>>,
    costs: Costs,
    /// An entry that no longer matches its job's `next` is stale.
    timers: BinaryHeap<Reverse<(Time, JobId)>>,
    effects: Vec<Effect>,
}

impl<'a> World<'a> {
    pub fn new(start: Time, layout: &Layout, rules: Rules, costs: Costs) -> Self {
        let engine = Engine::new(start, rules, layout.nodes.clone(), layout.tenants.clone());
        Self { engine, lives: Vec::new(), costs, timers: BinaryHeap::new(), effects: Vec::new() }
    }

    pub fn life(&self, id: JobId) -> &Life<'a> {
        &self.lives[id.0 as usize - 1]
    }

    pub fn submit(&mut self, job: &'a TraceJob) -> Result<JobId, Refusal> {
        let id = JobId(self.lives.len() as u64 + 1);
        self.engine.submit(id, job.request.clone())?;
        self.lives.push(Life {
            job,
            runs: Vec::new(),
            worked: Span::ZERO,
            saved: Span::ZERO,
            pace: (1.0, Time(0)),
            next: None,
        });
        Ok(id)
    }

    /// When a job next ends or finishes stopping.
    pub fn next_turn(&mut self) -> Option<Time> {
        while let Some(&Reverse((time, id))) = self.timers.peek() {
            if self.life(id).next.is_some_and(|(due, _)| due == time) {
                return Some(time);
            }
            self.timers.pop();
        }
        None
    }

    /// Moves to a time no later than the next turn, and reports the turns due then.
    pub fn advance(&mut self, now: Time) {
        self.engine.advance(now);
        while self.next_turn().is_some_and(|time| time <= now) {
            let Some(Reverse((_, id))) = self.timers.pop() else { break };
            match self.lives[id.0 as usize - 1].next.take() {
                Some((_, Turn::End(outcome))) => self.engine.end(id, outcome),
                Some((_, Turn::Pause { frozen })) => {
                    self.engine.paused(id, Pause { preempted: true, frozen })
                }
                None => {}
            }
        }
    }

    /// Ends a running job at once, as a crash on one of its nodes would.
    pub fn crash(&mut self, id: JobId) {
        self.set_timer(id, self.engine.now(), Turn::End(Outcome::Failed));
    }

    /// Carries out the engine's effects so far, and returns them.
    pub fn obey(&mut self) -> &[Effect] {
        let mut effects = std::mem::take(&mut self.effects);
        effects.clear();
        self.engine.drain_effects(&mut effects);
        for effect in &effects {
            match effect {
                Effect::Launch { job, .. } => self.launch(job),
                Effect::Stop { job, mode, .. } => self.stop(*job, *mode),
                Effect::Kill(job) => self.crash(*job),
                _ => {}
            }
        }
        self.effects = effects;
        &self.effects
    }

    fn launch(&mut self, job: &Arc<Job>) {
        let now = self.engine.now();
        let life = &mut self.lives[job.id.0 as usize - 1];
        let truth = &life.job.truth;
        let cpus: f64 = job.status.allocation.iter().map(|slot| f64::from(slot.cpus)).sum();
        // A job that reserves no cores is not held back by them.
        let speed =
            truth.best_cpus.filter(|_| cpus > 0.0).map_or(1.0, |best| (cpus / best).min(1.0));
        let resuming = if life.saved > Span::ZERO {
            truth.resume.unwrap_or(self.costs.resume)
        } else {
            Span::ZERO
        };
        life.pace = (speed, now + resuming);
        life.runs.push(Run { start: now, end: now, job: job.clone() });
        life.worked += truth.duration - life.saved;
        let end = life.reaches(truth.duration);
        self.set_timer(job.id, end, Turn::End(Outcome::Completed));
    }

    fn stop(&mut self, id: JobId, mode: StopMode) {
        let now = self.engine.now();
        let life = &mut self.lives[id.0 as usize - 1];
        let truth = &life.job.truth;
        let mut done = life.progress(now);
        let mut halts = now;
        if let Some(epoch) = truth.epoch.filter(|_| mode == StopMode::Checkpoint) {
            done = Span(done.0.next_multiple_of(epoch.0));
            halts = if done > life.saved { life.reaches(done).max(now) } else { now };
        }
        if done >= truth.duration {
            return;
        }
        life.worked = life.worked - (truth.duration - done);
        if mode != StopMode::Restart {
            life.saved = done;
            halts = halts + truth.checkpoint.unwrap_or(self.costs.checkpoint);
        }
        self.set_timer(id, halts, Turn::Pause { frozen: mode == StopMode::Freeze });
    }

    fn set_timer(&mut self, id: JobId, time: Time, turn: Turn) {
        let life = &mut self.lives[id.0 as usize - 1];
        life.next = Some((time, turn));
        life.runs.last_mut().into_iter().for_each(|run| run.end = time);
        self.timers.push(Reverse((time, id)));
    }
}

impl Life<'_> {
    fn progress(&self, now: Time) -> Span {
        let (speed, from) = self.pace;
        self.saved + Span(((now - from).0 as f64 * speed) as u64)
    }

    fn reaches(&self, progress: Span) -> Time {
        let (speed, from) = self.pace;
        from + Span(((progress - self.saved).0 as f64 / speed).ceil() as u64)
    }
}
