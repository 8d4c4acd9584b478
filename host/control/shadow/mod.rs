//! Runs a shadow on a thread of its own. The scheduler never waits for it.

mod findings;

use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::clock::Clock;
use crate::api::Findings;
use crate::engine::{Policy, Shadow, ShadowBatch, ShadowState};
use crate::model::{Fault, Plan, Span, Time};

/// A shadow that falls more than this many decisions behind is ended.
pub const MAX_LAG: usize = 16_384;
const NICENESS: i32 = 10;
/// The shortest sleep, so that a shadow that keeps asking to be woken cannot take a whole core.
const LEAST_SLEEP: Span = Span(50_000);

/// A shadow's findings. The scheduling thread must not lock them, since it would then wait for the
/// shadow.
#[derive(Clone, Default)]
pub struct ShadowLog(Arc<Mutex<Findings>>);

impl ShadowLog {
    pub fn open(&self) -> MutexGuard<'_, Findings> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Sends batches to a shadow. Dropping it ends the shadow, even if batches are still queued.
pub struct Feed {
    pub batches: SyncSender<Box<ShadowBatch>>,
    _is_wanted: Arc<()>,
}

/// What the shadow's thread works with.
pub struct ShadowWorker {
    pub clock: Clock,
    pub log: ShadowLog,
    /// Asks the engine for a batch, when the shadow's timer is due.
    pub wake: Box<dyn Fn() + Send>,
}

pub fn spawn(
    policy: Arc<dyn Policy>,
    state: ShadowState,
    worker: ShadowWorker,
    on_fault: impl FnOnce(Fault) + Send + 'static,
) -> std::io::Result<Feed> {
    let ((batches, inbox), _is_wanted) = (mpsc::sync_channel(MAX_LAG), Arc::new(()));
    let wanted = Arc::downgrade(&_is_wanted);
    crate::sandbox::parallel::policy_thread("shadow").spawn(move || {
        // On Linux, this lowers the priority of the calling thread only.
        if let Err(error) = rustix::process::nice(NICENESS) {
            tracing::debug!("the shadow keeps its priority: {error}");
        }
        let result = Shadow::begin(policy, state).and_then(|mut shadow| {
            worker.decide(&mut shadow, Time(0), &[])?;
            while let Some(mut batch) =
                worker.next(&shadow, &inbox).filter(|_| wanted.strong_count() > 0)
            {
                let active = shadow.active().clone();
                shadow.catch_up(&mut batch);
                if *shadow.active() != active {
                    worker.log.open().restart_comparison();
                }
                worker.decide(&mut shadow, batch.now, &batch.applied)?;
            }
            Ok::<_, Fault>(())
        });
        if let Err(fault) = result {
            worker.log.open().fault = Some(fault.clone());
            on_fault(fault);
        }
    })?;
    Ok(Feed { batches, _is_wanted })
}

impl ShadowWorker {
    fn next(
        &self,
        shadow: &Shadow,
        inbox: &Receiver<Box<ShadowBatch>>,
    ) -> Option<Box<ShadowBatch>> {
        let sleep = |wake| Duration::from(LEAST_SLEEP.max(wake - self.clock.now()));
        let early = inbox.recv_timeout(shadow.next_wake().map_or(Duration::MAX, sleep));
        early.inspect_err(|_| (self.wake)()).or_else(|_| inbox.recv()).ok()
    }

    fn decide(&self, shadow: &mut Shadow, now: Time, applied: &[Plan]) -> Result<(), Fault> {
        let started = Instant::now();
        let proposal = shadow.decide(now)?;
        let took = started.elapsed().into();
        proposal.iter().for_each(|proposal| self.log.open().count_call(proposal, took));
        let proposal = proposal.unwrap_or_default();
        self.log.open().compare(shadow, applied, &proposal);
        for warning in proposal.warnings {
            let kept = &mut self.log.open().warnings;
            kept.retain(|older| older.kind != warning.kind);
            kept.push(warning);
        }
        if proposal.wants_training {
            let failure = shadow.train().err();
            self.log.open().training_error = failure.map(|fault| fault.reason);
        }
        Ok(())
    }
}
