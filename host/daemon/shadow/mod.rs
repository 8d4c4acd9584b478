//! Runs a shadow on a thread of its own. The scheduler never waits for it.

mod findings;

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::scheduler::Clock;
use crate::api::Findings;
use crate::engine::{Fault, Glimpse, Likeness, Policy, Shadow};
use crate::model::Span;

/// By how many decisions a shadow may lag.
pub const MAX_LAG: usize = 16_384;
const NICENESS: i32 = 10;
/// One that wakes itself at once, again and again, is not to take a core.
const LEAST_SLEEP: Span = Span(50_000);

/// Not for the scheduling thread to lock.
#[derive(Clone, Default)]
pub struct Notebook(Arc<Mutex<Findings>>);

impl Notebook {
    pub fn open(&self) -> MutexGuard<'_, Findings> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The thread ends when the sender is dropped, or with a fault.
pub fn spawn(
    policy: Arc<dyn Policy>,
    present: Likeness,
    clock: Clock,
    notebook: Notebook,
    on_fault: impl FnOnce(Fault) + Send + 'static,
) -> std::io::Result<SyncSender<Box<Glimpse>>> {
    let (feed, glimpses) = mpsc::sync_channel(MAX_LAG);
    std::thread::Builder::new().name("shadow".into()).stack_size(8 << 20).spawn(move || {
        // On Linux this is the calling thread's alone.
        _ = rustix::process::nice(NICENESS);
        let result = Shadow::begin(policy, present)
            .and_then(|shadow| follow(shadow, &glimpses, clock, &notebook));
        if let Err(fault) = result {
            notebook.open().fault = Some(fault.clone());
            on_fault(fault);
        }
    })?;
    Ok(feed)
}

fn follow(
    mut shadow: Shadow,
    glimpses: &Receiver<Box<Glimpse>>,
    clock: Clock,
    notebook: &Notebook,
) -> Result<(), Fault> {
    let mut glimpse: Option<Box<Glimpse>> = None;
    loop {
        let now =
            glimpse.as_ref().map_or(shadow.next_wake().unwrap_or_default(), |glimpse| glimpse.now);
        glimpse.iter_mut().for_each(|glimpse| shadow.see(glimpse));
        let started = Instant::now();
        let proposal = shadow.decide(now)?;
        let (took, applied) =
            (started.elapsed().into(), glimpse.as_ref().map_or(&[][..], |it| &it.applied));
        proposal.iter().for_each(|proposal| notebook.open().count_call(proposal, took));
        let proposal = proposal.unwrap_or_default();
        notebook.open().compare(shadow.now(), shadow.beside(), applied, &proposal);
        if proposal.wants_training {
            let failure = shadow.train().err();
            notebook.open().training_error = failure.map(|fault| fault.reason);
        }
        let sleep = |wake| Duration::from(LEAST_SLEEP.max(wake - clock.now()));
        glimpse = match glimpses.recv_timeout(shadow.next_wake().map_or(Duration::MAX, sleep)) {
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
            received => received.ok(),
        };
    }
}
