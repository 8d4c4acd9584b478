//! The supervisor's loop, from the start of a job's first process until its last has gone.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use nix::unistd::Pid;
use rustix::process::{WaitOptions, WaitStatus, wait};

use super::freezer::{Change, Freezer};
use super::line::Line;
use super::output::{Copier, OUTPUT_TIME};
use super::owner_socket::OwnerSocket;
use super::progress::ProgressPipe;
use super::stop::Stop;
use super::tree::signal_all;
use super::{guest, pinning};
use crate::backends::local::node::cgroup::Controller;
use crate::backends::local::node::memory;
use crate::backends::local::node::processes::bytes_read;
use crate::backends::local::node::protocol::{Cause, Exit, Launch, Order, Report, brief};
use crate::model::Mib;

/// The most grace that processes get after the job's first one has left them behind.
const STRAGGLER_GRACE: Duration = Duration::from_secs(5);
/// A process that survives SIGKILL for this long is stuck in the kernel, and is left there.
const UNKILLABLE: Duration = Duration::from_secs(30);
/// How long systemd waits between SIGTERM and SIGKILL.
const SHUTDOWN_TIME: Duration = Duration::from_secs(90);
const ENDING_POLL: Duration = Duration::from_millis(50);

pub struct Supervisor<'a> {
    launch: &'a Launch,
    line: &'a mut Line,
    socket: &'a OwnerSocket,
    first: Pid,
    first_status: Option<WaitStatus>,
    time_limit: Option<Instant>,
    /// How much has been added to the time limit of the launch.
    extension: Duration,
    cores: Vec<usize>,
    freezer: Freezer,
    /// Freezes and thaws that wait for the freezer.
    backlog: VecDeque<Order>,
    progress: ProgressPipe,
    copier: &'a Copier,
    /// Why the log takes no output, as the daemon last heard it.
    output_blocked: Option<String>,
    /// The machine's count when the job started, if no cgroup counts for the job alone.
    oom_kills_before: Option<i64>,
    /// Since and until when a checkpoint waits for the end of an epoch.
    epoch_wait: Option<(Instant, Instant)>,
    awaited_epoch: Duration,
    ending: Option<Ending>,
    /// When we last got SIGTERM.
    terminated: Option<Instant>,
}

struct Ending {
    cause: Cause,
    stop: Stop,
}

impl<'a> Supervisor<'a> {
    pub fn new(
        launch: &'a Launch,
        (line, socket): (&'a mut Line, &'a OwnerSocket),
        first: Pid,
        progress: ProgressPipe,
        copier: &'a Copier,
    ) -> Self {
        Self {
            launch,
            line,
            socket,
            first,
            first_status: None,
            time_limit: launch.time_limit.map(|limit| Instant::now() + limit.into()),
            extension: Duration::ZERO,
            cores: launch.limits.cores.clone(),
            freezer: Freezer::new(launch.cuda_library.clone(), launch.freeze_timeout),
            backlog: VecDeque::new(),
            progress,
            copier,
            output_blocked: None,
            oom_kills_before: (!launch.cgroups.has(Controller::Memory))
                .then(memory::oom_kills)
                .flatten(),
            epoch_wait: None,
            awaited_epoch: Duration::ZERO,
            ending: None,
            terminated: None,
        }
    }

    pub fn watch(mut self, signals: &SignalFd) -> Exit {
        // Reaping comes first, so that a job that has just finished is not taken for preempted.
        while self.reap()
            && self.ending.as_ref().is_none_or(|ending| ending.stop.kill_at.elapsed() < UNKILLABLE)
        {
            self.follow_progress();
            self.line.orders().into_iter().for_each(|order| self.obey(order));
            if self.launch.needs_daemon && !self.line.is_connected() {
                self.obey(Order::Cancel {});
            }
            if self.line.accept() {
                // No daemon starts during a shutdown, so that was only `pkill hotberth`.
                self.terminated = None;
                self.line.send(&Report::Hello {
                    pid: std::process::id(),
                    frozen: self.freezer.frozen(),
                });
                self.progress.report().inspect(|report| self.line.send(report));
                self.output_blocked = None;
                if self.ending.as_ref().is_some_and(|ending| ending.cause == Cause::TimeLimit) {
                    self.line.send(&Report::OutOfTime {});
                }
            }
            self.admit_guest();
            self.follow_output();
            self.work_freezer();
            if self.running_limit().is_some_and(|limit| limit <= Instant::now()) {
                self.end(Cause::TimeLimit, self.saving_signal(), self.launch.grace.into());
                self.line.send(&Report::OutOfTime {});
            }
            self.press_ending();
            self.sleep(signals);
        }
        self.read_signals(signals);
        let unwritten_output = self.await_output().map(|reason| brief(&reason));
        self.progress.wake();
        self.epoch_wait = None;
        self.follow_progress();
        Exit {
            amid_shutdown: self.terminated.is_some_and(|at| at.elapsed() <= SHUTDOWN_TIME),
            awaited_epoch: self.awaited_epoch.into(),
            at: crate::control::clock::wall_clock(),
            largest_process: getrusage(UsageWho::RUSAGE_CHILDREN)
                .ok()
                .map(|usage| Mib::from_bytes((usage.max_rss() as u64) << 10)),
            out_of_memory: self.was_out_of_memory(),
            unwritten_output,
            cause: self.ending.map_or(Cause::OwnAccord, |ending| ending.cause),
            code: self.first_status.and_then(WaitStatus::exit_status),
            signal: self.first_status.and_then(WaitStatus::terminating_signal),
            bytes_read: bytes_read(std::process::id(), &[]),
        }
    }

    /// Waits for the last output to reach the log, and says why if it has not. A job that is killed
    /// or cancelled does not wait for a full disk, since its end is what lets the daemon make room.
    fn await_output(&mut self) -> Option<String> {
        let deadline = Instant::now() + OUTPUT_TIME;
        let cause = self.ending.as_ref().map(|ending| &ending.cause);
        let mut is_killed = matches!(cause, Some(Cause::Cancelled | Cause::Failure(_)));
        while !self.copier.await_end(ENDING_POLL) && Instant::now() < deadline {
            let kills = |order: &Order| {
                matches!(order, Order::Cancel {} | Order::Restart { failure: Some(_) })
            };
            is_killed |= self.line.orders().iter().any(kills);
            if is_killed && self.copier.blocked().is_some() {
                break;
            }
        }
        self.copier.unwritten()
    }

    fn was_out_of_memory(&self) -> bool {
        if let Some(kills) = self.launch.cgroups.oom_kills() {
            return kills > 0;
        }
        // A shell passes its command's death on as 128 plus the signal.
        let killed = Signal::SIGKILL as i32;
        let was_killed = self.first_status.is_some_and(|status| {
            status.terminating_signal() == Some(killed)
                || status.exit_status() == Some(128 + killed)
        });
        was_killed && self.oom_kills_before.is_some_and(|before| memory::oom_kills() > Some(before))
    }

    /// Reaps the children that have ended. Returns whether any is left.
    fn reap(&mut self) -> bool {
        loop {
            let (pid, status) = match wait(WaitOptions::NOHANG) {
                // Only a torchrun that we have paused reports that it has stopped.
                Ok(Some((_, status))) if status.stopped() => continue,
                Ok(Some((pid, status))) => (Pid::from_raw(pid.as_raw_nonzero().get()), status),
                Ok(None) => return true,
                Err(_) => return false,
            };
            if pid == self.first && self.first_status.is_none() {
                self.first_status = Some(status);
                if self.ending.is_none() {
                    self.end(
                        Cause::OwnAccord,
                        Signal::SIGTERM,
                        STRAGGLER_GRACE.min(self.launch.grace.into()),
                    );
                }
            } else if self.ending.is_none() {
                let change = self.freezer.reaped(pid, status.exit_status() == Some(0));
                self.follow(change);
            }
        }
    }

    fn obey(&mut self, order: Order) {
        let grace = self.launch.grace.into();
        match order {
            Order::Restart { failure } => {
                let cause = failure.map_or(Cause::Preempted, |why| Cause::Failure(brief(&why)));
                self.end(cause, Signal::SIGKILL, Duration::ZERO)
            }
            Order::Checkpoint {} => self.checkpoint(),
            Order::CheckpointAfterEpoch { at_most: limit } => {
                let now = Instant::now();
                self.epoch_wait.get_or_insert((now, now + limit.into()));
            }
            Order::Cancel {} => self.end(Cause::Cancelled, Signal::SIGTERM, grace),
            Order::Freeze { .. } | Order::Thaw {} => self.backlog.push_back(order),
            // A job may have narrowed its own affinity, which is left alone while its cores stay
            // the same.
            Order::Pin { cores } if cores == self.cores => {}
            Order::Pin { cores } => {
                pinning::pin(&cores, &self.launch.cgroups);
                self.cores = cores;
            }
            Order::Extend { time_limit } => {
                let extension = (time_limit - self.launch.time_limit.unwrap_or_default()).into();
                self.extension = self.extension.max(extension);
            }
            Order::Launch(_) => {}
        }
    }

    fn admit_guest(&self) {
        let Some(client) = self.socket.accept() else { return };
        if self.ending.is_some() {
            client.refuse("it is stopping");
        } else if self.is_frozen() {
            client.refuse("it is frozen");
        } else if let Err(error) = guest::admit(self.launch, &self.cores, &client) {
            client.refuse(&format!("cannot start a process: {error}"));
        }
        // This may close the files that the client has sent, which can block for as long as it
        // likes. If no thread can be started, they are closed here.
        _ = std::thread::Builder::new().spawn(move || drop(client));
    }

    fn checkpoint(&mut self) {
        self.end(Cause::Preempted, self.saving_signal(), self.launch.grace.into());
    }

    fn saving_signal(&self) -> Signal {
        self.launch.program.signal.parse().unwrap_or(Signal::SIGTERM)
    }

    fn follow_output(&mut self) {
        let reason = self.copier.blocked();
        if reason != self.output_blocked {
            self.output_blocked.clone_from(&reason);
            self.line.send(&Report::OutputBlocked { reason });
        }
    }

    fn follow_progress(&mut self) {
        let epoch_ended = self.progress.read();
        epoch_ended.and(self.progress.report()).inspect(|report| self.line.send(report));
        let is_over =
            |&mut (_, until): &mut _| epoch_ended == Some(true) || Instant::now() >= until;
        if let Some((since, _)) = self.epoch_wait.take_if(is_over) {
            self.awaited_epoch += since.elapsed();
            self.checkpoint();
        }
    }

    fn work_freezer(&mut self) {
        while self.ending.is_none() && !self.freezer.is_busy() {
            let change = match self.backlog.pop_front() {
                Some(Order::Freeze { memory }) => match self.allow_memory(memory) {
                    Ok(()) => self.freezer.freeze(memory),
                    Err(error) => {
                        Some(Change::Refused(format!("its memory limit cannot be raised: {error}")))
                    }
                },
                Some(_) => self.freezer.thaw(),
                None => return,
            };
            self.follow(change);
        }
        if self.ending.is_none() {
            self.freezer.enforce_deadline();
        }
    }

    /// Freezing moves GPU memory into the job's own RAM, which must not count against its limit.
    fn allow_memory(&self, more: Mib) -> std::io::Result<()> {
        let Launch { cgroups, limits, .. } = self.launch;
        limits.memory.map_or(Ok(()), |limit| cgroups.limit_memory(limit + more))
    }

    /// Takes that allowance back, unless the kernel would have to kill the job for it.
    fn restore_memory_limit(&self) {
        if self.launch.cgroups.memory_in_use() < self.launch.limits.memory {
            self.allow_memory(Mib(0)).ok();
        }
    }

    fn follow(&mut self, change: Option<Change>) {
        match change {
            Some(Change::Frozen(memory)) => self.line.send(&Report::Frozen { memory }),
            Some(Change::Refused(reason)) => {
                self.restore_memory_limit();
                self.line.send(&Report::FreezeFailed { reason });
            }
            Some(Change::Thawed(stood_still)) => {
                self.restore_memory_limit();
                self.time_limit = self.time_limit.map(|limit| limit + stood_still)
            }
            Some(Change::Lost(reason)) => {
                self.end(Cause::Failure(brief(&reason)), Signal::SIGKILL, Duration::ZERO)
            }
            None => {}
        }
    }

    /// The time limit, while its clock runs.
    fn running_limit(&self) -> Option<Instant> {
        let limit = self.time_limit.map(|limit| limit + self.extension);
        limit.filter(|_| self.ending.is_none() && !self.is_frozen())
    }

    fn is_frozen(&self) -> bool {
        self.freezer.is_busy() || self.freezer.frozen().is_some()
    }

    /// The first cause stands, and a later one can only bring the end nearer.
    fn end(&mut self, cause: Cause, signal: Signal, grace: Duration) {
        // A frozen job cannot tidy up.
        let kill_at = Instant::now() + if self.is_frozen() { Duration::ZERO } else { grace };
        let Ending { stop, .. } =
            self.ending.get_or_insert(Ending { cause, stop: Stop::new(signal, kill_at) });
        stop.kill_at = stop.kill_at.min(kill_at);
    }

    fn press_ending(&mut self) {
        let Some(Ending { stop, .. }) = &mut self.ending else { return };
        if Instant::now() < stop.kill_at {
            return stop.advance(self.first_status.is_none().then_some(self.first));
        }
        self.launch.cgroups.kill();
        signal_all(Signal::SIGKILL);
    }

    fn sleep(&mut self, signals: &SignalFd) {
        let wake = match self.ending {
            Some(_) => Some(Instant::now() + ENDING_POLL),
            None => self.running_limit().or(self.freezer.deadline()),
        };
        let others = [self.epoch_wait.map(|(_, until)| until), self.progress.resting_until()];
        let pause =
            others.into_iter().flatten().chain(wake).min().map(|wake| {
                wake.saturating_duration_since(Instant::now()) + Duration::from_millis(1)
            });
        let timeout = pause.map_or(PollTimeout::NONE, |pause| {
            PollTimeout::try_from(pause).unwrap_or(PollTimeout::MAX)
        });
        let optional = [self.progress.descriptor(), self.socket.descriptor()].into_iter().flatten();
        let descriptors = self.line.descriptors().chain([signals.as_fd()]).chain(optional);
        // An interrupted poll only begins the next round early.
        _ = poll(
            &mut descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect::<Vec<_>>(),
            timeout,
        );
        self.read_signals(signals);
    }

    fn read_signals(&mut self, signals: &SignalFd) {
        while let Ok(Some(signal)) = signals.read_signal() {
            if signal.ssi_signo == Signal::SIGTERM as u32 {
                self.terminated = Some(Instant::now());
            }
        }
    }
}
