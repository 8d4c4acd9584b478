//! The scheduling thread. It owns the engine and the database, and everything else asks it.
//!
//! A change is stored before it is acted on. So after a crash the database may know of a launch or
//! a stop that did not happen, which can be made up for, but never the other way round.

mod arrivals;
mod effects;
mod launch;
mod lending;
mod news;
mod office;
mod overview;
mod parking;
mod pinning;
mod policies;
mod recovery;
mod requests;
mod shadowing;
mod tenants;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::Result;
pub use arrivals::{Batch, SubmitError};
pub use lending::{Asset, Offer, Offers, Pressure, Ticket};
pub use office::Seating;
pub use overview::{Glance, Overview};
pub use policies::Cause;
pub use recovery::Parts;
pub use shadowing::NO_SHADOW;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

use super::config::Config;
use super::metrics::Metrics;
use super::record::Record;
use super::state_dir::StateDir;
use super::store::{Changes, Store, Weighing};
use crate::api::{Change, Drain};
use crate::engine::Engine;
use crate::journal::Journal;
use crate::model::{JobId, Span, Time};
use crate::node::attempt::{self, Files, Wish};
use crate::node::cgroup::Cgroup;
use crate::node::device::Device;
use crate::node::sampler::GpuState;
use crate::node::wall_clock;
use crate::sandbox::World;

/// How many requests may share one decision and one write.
const BATCH: usize = 256;
const RETRY: Span = Span::from_secs(1);

/// Returns what to do once its consequences are stored.
type Task = Box<dyn FnOnce(&mut Scheduler) -> Box<dyn FnOnce() + Send> + Send>;

#[derive(Clone)]
pub struct Handle(mpsc::Sender<Task>);
pub struct Inbox(mpsc::Receiver<Task>);

#[derive(Debug, thiserror::Error)]
#[error("it is shutting down")]
pub struct ShuttingDown;

pub fn channel() -> (Handle, Inbox) {
    let (handle, inbox) = mpsc::channel();
    (Handle(handle), Inbox(inbox))
}

impl Handle {
    /// Answers after the policy has acted on whatever the call changed.
    pub async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Scheduler) -> T + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        _ = self.0.send(Box::new(move |scheduler| {
            let value = call(scheduler);
            Box::new(move || _ = reply.send(value))
        }));
        answer.await.map_err(|_| ShuttingDown.into())
    }

    pub fn tell(&self, call: impl FnOnce(&mut Scheduler) + Send + 'static) {
        _ = self.0.send(Box::new(move |scheduler| {
            call(scheduler);
            Box::new(|| ())
        }));
    }
}

/// The wall clock at the start, advanced by a clock that never jumps.
#[derive(Clone, Copy)]
pub struct Clock(Time, Instant);

impl Clock {
    fn starting_no_earlier_than(time: Time) -> Self {
        Self(wall_clock().max(time), Instant::now())
    }

    pub fn now(self) -> Time {
        self.0 + Span::from(self.1.elapsed())
    }
}

/// What the database does not know yet.
#[derive(Default)]
struct Unsaved {
    arrivals: Vec<arrivals::Arrival>,
    jobs: BTreeSet<JobId>,
    policies: bool,
    history: Vec<Change>,
    blobs: BTreeSet<String>,
    weights: Vec<Weighing>,
    /// Why the last write failed.
    failure: Option<String>,
}

/// Something to do once the database knows of it.
enum Deed {
    Launch(JobId),
    Thaw(JobId),
    /// These two go by the job's record as it is by then.
    Pin(JobId),
    Throttle(JobId),
    Wish(JobId, Wish),
    Remove(Files),
}

pub struct Scheduler {
    engine: Engine,
    clock: Clock,
    config: Arc<Config>,
    state: Arc<StateDir>,
    store: Store,
    /// Active jobs, and ended ones until they are stored.
    jobs: BTreeMap<JobId, Record>,
    last_id: JobId,
    unsaved: Unsaved,
    deeds: Vec<Deed>,
    /// Launches that the host could not make, with when to try again.
    postponed: BTreeMap<JobId, Time>,
    waiters: BTreeMap<JobId, Vec<oneshot::Sender<()>>>,
    offices: BTreeMap<World, office::Office>,
    /// Of the policies.
    history: VecDeque<Change>,
    shadow: Option<shadowing::Shadowing>,
    journal: Option<Journal>,
    metrics: Metrics,
    /// The jobs that wait for each to complete.
    followers: BTreeMap<JobId, Vec<JobId>>,
    /// By UUID, or [`parking::NODE`].
    drains: BTreeMap<String, Drain>,
    lending: lending::Lending,
    gpus: Vec<(Device, GpuState)>,
    /// To the attempts that are being followed.
    lines: BTreeMap<JobId, UnboundedSender<Wish>>,
    context: attempt::Context,
    handle: Handle,
    runtime: tokio::runtime::Handle,
    cgroup: Option<Cgroup>,
    has_cpusets: bool,
    /// Those that jobs and serving can be given.
    cores: Vec<usize>,
    /// The jobs that hold some.
    pinned: BTreeSet<JobId>,
    /// Who was last given each rendezvous port.
    ports: BTreeMap<u16, JobId>,
    boot_id: String,
    profiles_saved: Time,
    stopped: bool,
}

impl Scheduler {
    pub fn run(mut self, Inbox(inbox): Inbox) {
        while !self.stopped {
            let retry = self.unsaved.failure.as_ref().map(|_| self.engine.now() + RETRY);
            let wake = self
                .engine
                .next_wake()
                .into_iter()
                .chain(retry)
                .chain(self.lending.next_look)
                .chain(self.postponed.values().copied())
                .min();
            let first = match inbox
                .recv_timeout(wake.map_or(Duration::MAX, |wake| (wake - self.clock.now()).into()))
            {
                Err(RecvTimeoutError::Disconnected) => break,
                received => received.ok(),
            };
            self.engine.advance(self.clock.now());
            let mut replies = Vec::new();
            for task in first.into_iter().chain(inbox.try_iter()).take(BATCH) {
                replies.push(task(&mut self));
                self.follow_effects();
            }
            self.settle();
            replies.into_iter().for_each(|reply| reply());
        }
        let (flushed, done) = mpsc::channel();
        self.flush_journal(move |_| _ = flushed.send(()));
        _ = done.recv_timeout(RETRY.into());
        self.store.close();
    }

    pub fn clock(&self) -> Clock {
        self.clock
    }

    pub fn devices(&self) -> Vec<Device> {
        self.gpus.iter().map(|(device, _)| device.clone()).collect()
    }

    /// Jobs run on, and the next daemon adopts them.
    pub fn stop(&mut self) {
        self.stopped = true;
        self.unsaved.jobs.extend(self.lines.keys());
    }

    fn settle(&mut self) {
        let (calls, mut took) = (self.metrics.policy_calls(), Duration::ZERO);
        if !self.stopped {
            self.review_lending();
            let started = Instant::now();
            self.engine.schedule();
            took = started.elapsed();
            self.review_lending();
        }
        self.follow_effects();
        if self.metrics.policy_calls() > calls {
            self.metrics.note_decision(took);
        }
        self.review_pins();
        let (saved, now) = (self.save().is_ok(), self.engine.now());
        self.deeds.extend(
            self.postponed.extract_if(.., |_, due| *due <= now).map(|(job, _)| Deed::Launch(job)),
        );
        for deed in std::mem::take(&mut self.deeds) {
            // Cancelling may be the very way to free a full disk.
            let is_urgent =
                matches!(deed, Deed::Wish(job, Wish::Cancel) if self.lines.contains_key(&job));
            if saved || is_urgent { self.perform(deed) } else { self.deeds.push(deed) }
        }
    }

    /// What cannot be written now is kept and tried again, except for submissions, which are refused.
    fn save(&mut self) -> Result<(), String> {
        let Unsaved { arrivals, jobs, policies, history, blobs, weights, failure } = &self.unsaved;
        if arrivals.is_empty()
            && jobs.is_empty()
            && !policies
            && history.is_empty()
            && blobs.is_empty()
            && weights.is_empty()
        {
            return Ok(());
        }
        let records = self.engine.records();
        let new = arrivals.iter().flat_map(|arrival| {
            let records = arrival.ids.iter().filter_map(|id| self.jobs.get(id));
            records.map(|record| (record, &arrival.account, &arrival.program))
        });
        let changes = Changes {
            new_jobs: new.collect(),
            jobs: jobs.iter().filter_map(|id| self.jobs.get(id)).collect(),
            policies: policies.then(|| self.appointments()),
            history,
            weights,
            blobs: blobs
                .iter()
                .filter_map(|name| Some((name.as_str(), records.blobs.get(name)?.as_ref())))
                .collect(),
            oldest_kept: records.next_sequence().saturating_sub(self.config.keep_jobs.into()),
        };
        let forgotten = match self.store.write(&changes) {
            Ok(forgotten) => forgotten,
            Err(error) => {
                let problem =
                    format!("cannot write to {}: {error}", self.state.database().display());
                if !arrivals.is_empty() {
                    for arrival in std::mem::take(&mut self.unsaved.arrivals) {
                        self.turn_away(arrival, &error.to_string());
                    }
                    return self.save();
                }
                if failure.is_none() {
                    tracing::error!("{problem}; no job starts until that works again");
                }
                return Err(self.unsaved.failure.insert(problem).clone());
            }
        };
        if failure.is_some() {
            tracing::info!("the database can be written again");
        }
        let saved = std::mem::take(&mut self.unsaved);
        saved.arrivals.into_iter().for_each(|arrival| self.accept(arrival));
        for id in saved.jobs {
            if self.jobs.get(&id).is_some_and(|record| record.progress.ending.is_some()) {
                self.jobs.remove(&id);
            }
        }
        if !forgotten.is_empty() {
            let state = self.state.clone();
            self.runtime
                .spawn_blocking(move || forgotten.into_iter().for_each(|job| state.clear(job)));
        }
        Ok(())
    }

    /// For changing it.
    fn record(&mut self, id: JobId) -> Option<&mut Record> {
        let record = self.jobs.get_mut(&id)?;
        self.unsaved.jobs.insert(id);
        Some(record)
    }
}
