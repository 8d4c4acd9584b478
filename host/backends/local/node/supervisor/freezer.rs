//! Freezes and thaws a job through a helper process, without ever waiting for it.

use std::io::Read;
use std::path::PathBuf;
use std::process::Child;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::tree::signal_all;
use crate::backends::local::node::cuda;
use crate::backends::local::node::processes::own_descendants;
use crate::model::{Mib, Span};

/// What came of an order.
pub enum Change {
    Frozen(Mib),
    /// The job runs on as before.
    Refused(String),
    /// The job runs again, after standing still for this long.
    Thawed(Duration),
    /// The job's GPU state is gone for good.
    Lost(String),
}

enum Task {
    Freeze(Mib),
    Undo { because: String },
    Thaw { frozen_at: Instant },
}

struct Helper {
    process: Child,
    task: Task,
    /// When the helper is killed for taking too long, or `None` once it has been.
    deadline: Option<Instant>,
}

pub struct Freezer {
    library: PathBuf,
    timeout: Span,
    helper: Option<Helper>,
    frozen: Option<(Mib, Instant)>,
}

impl Freezer {
    pub fn new(library: PathBuf, timeout: Span) -> Self {
        Self { library, timeout, helper: None, frozen: None }
    }

    pub fn frozen(&self) -> Option<Mib> {
        self.frozen.map(|(memory, _)| memory)
    }

    pub fn is_busy(&self) -> bool {
        self.helper.is_some()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.helper.as_ref()?.deadline
    }

    pub fn freeze(&mut self, memory: Mib) -> Option<Change> {
        if let Some(memory) = self.frozen() {
            return Some(Change::Frozen(memory));
        }
        if let Some(process) = own_descendants().iter().find(|process| process.stopped) {
            return Some(Change::Refused(format!(
                "its process {} is stopped, and the driver would wait for it without end",
                process.pid
            )));
        }
        self.begin(Task::Freeze(memory)).err().map(Change::Refused)
    }

    pub fn thaw(&mut self) -> Option<Change> {
        let (_, frozen_at) = self.frozen.take()?;
        // The driver's calls block on a stopped process.
        signal_all(Signal::SIGCONT);
        self.begin(Task::Thaw { frozen_at }).err().map(Change::Lost)
    }

    pub fn enforce_deadline(&mut self) {
        if let Some(helper) = &mut self.helper
            && helper.deadline.take_if(|deadline| *deadline <= Instant::now()).is_some()
        {
            // The kill fails only if the helper has ended already.
            _ = helper.process.kill();
        }
    }

    /// Takes note of a child that has ended, in case it was the helper.
    pub fn reaped(&mut self, pid: Pid, succeeded: bool) -> Option<Change> {
        let mut helper =
            self.helper.take_if(|helper| helper.process.id() == pid.as_raw() as u32)?;
        let mut said = String::new();
        // The exit status still tells of a failure if the message cannot be read.
        _ = helper.process.stderr.take().map(|mut stderr| stderr.read_to_string(&mut said));
        let problem = match (helper.deadline, said.trim().trim_start_matches("error: ")) {
            (None, _) => format!("the CUDA driver did not answer within {}", self.timeout),
            (_, "") => "the process that calls the CUDA driver was killed".into(),
            (_, said) => said.to_owned(),
        };
        match (helper.task, succeeded) {
            (Task::Freeze(memory), true) => {
                // Twice, for a process that was forked during the first round.
                (0..2).for_each(|_| signal_all(Signal::SIGSTOP));
                self.frozen = Some((memory, Instant::now()));
                Some(Change::Frozen(memory))
            }
            (Task::Freeze(_), false) => {
                signal_all(Signal::SIGCONT);
                self.begin(Task::Undo { because: problem }).err().map(Change::Lost)
            }
            (Task::Undo { because }, true) => Some(Change::Refused(because)),
            (Task::Undo { because }, false) => Some(Change::Lost(format!(
                "freezing it failed ({because}) and could not be undone: {problem}"
            ))),
            (Task::Thaw { frozen_at }, true) => Some(Change::Thawed(frozen_at.elapsed())),
            // On a real card a failed restore fails again for ever.
            (Task::Thaw { .. }, false) => {
                Some(Change::Lost(format!("it could not be thawed: {problem}")))
            }
        }
    }

    fn begin(&mut self, task: Task) -> Result<(), String> {
        let operation = if matches!(task, Task::Freeze(_)) { "freeze" } else { "thaw" };
        let pids = own_descendants().into_iter().map(|process| process.pid);
        let process = cuda::helper(&self.library, operation, pids)
            .spawn()
            .map_err(|error| format!("cannot start a process to {operation} it: {error}"))?;
        self.helper =
            Some(Helper { process, task, deadline: Some(Instant::now() + self.timeout.into()) });
        Ok(())
    }
}
