//! Copies a job's output from a pipe to its log.
//!
//! The job never holds the file itself, so it can neither empty it, as `> /dev/stderr` would, nor
//! write past the limit. A thread does the copying, so that a log that blocks, such as one on a
//! dead file server, holds up the job's output but not its time limit.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, FcntlArg, OFlag, fallocate, fcntl};
use nix::libc;
use nix::sys::signal::{Signal, kill};
use nix::sys::stat::{Mode, umask};
use nix::unistd::Pid;

use super::owner::as_owner;
use crate::backends::local::node::protocol::Launch;
use crate::control::account::Account;

/// How long the end of a job waits for its last output to reach the log.
pub const OUTPUT_TIME: Duration = Duration::from_secs(10);
/// All that a pipe holds, so that a read never splits a line in a log that several jobs share.
const CHUNK_BYTES: usize = 64 << 10;
/// Holes are made in these units, so that no part of a file system's block is left as zeros.
const MIB: u64 = 1 << 20;
/// Allows for the last block of the file, and for the blocks that describe it.
const SLACK_BYTES: u64 = 64 << 10;
/// The pause between writes to a full disk.
const RETRY: Duration = Duration::from_millis(100);
/// Replaces the log where files cannot have holes.
const BEGUN_ANEW: &[u8] =
    b"hotberth: this log was begun anew to stay within the daemon's `max_log_mib`\n";

pub struct Log {
    file: File,
    /// The log's limit, or `None` for a file of the owner's choosing.
    limit_bytes: Option<u64>,
    /// The user whose quota the writes count against, if that is not the daemon's.
    writer: Option<u32>,
}

impl Log {
    /// Opens the daemon's own file for the job.
    pub fn open_default(launch: &Launch) -> io::Result<Self> {
        let limit_bytes = Some(launch.log_limit.bytes());
        Ok(Self { file: open(&launch.log, 0o600)?, limit_bytes, writer: None })
    }

    /// Opens the file that `--log` names, with its owner's rights.
    pub fn open_named(launch: &Launch) -> Result<Self> {
        let path = launch.program.log.as_ref().context("it has no log")?.as_path();
        umask(Mode::from_bits_truncate(launch.program.umask));
        let file = as_owner(launch.account.as_ref(), || open(path, 0o666))
            .flatten()
            .with_context(|| format!("cannot open the log {}", path.display()))?;
        Ok(Self { file, limit_bytes: None, writer: launch.account.as_ref().map(|owner| owner.uid) })
    }

    /// Waits for room on a full disk. The job then waits too, once its pipe is full.
    fn append(&mut self, mut bytes: &[u8], shared: &Shared) -> io::Result<()> {
        while !bytes.is_empty() {
            match self.make_room(bytes.len() as u64).and_then(|()| self.file.write(bytes)) {
                Ok(written) => bytes = &bytes[written..],
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::StorageFull | ErrorKind::QuotaExceeded
                    ) =>
                {
                    shared.set_blocked(Some(error.to_string()));
                    std::thread::sleep(RETRY);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Frees the middle of a log that would outgrow its limit, and leaves its first MiB and the
    /// latest half of the limit. A hole leaves every reader's offset valid.
    fn make_room(&mut self, more_bytes: u64) -> io::Result<()> {
        let Some(limit) = self.limit_bytes else { return Ok(()) };
        let found = self.file.metadata()?;
        if found.len().min(found.blocks() * 512 + SLACK_BYTES) + more_bytes <= limit {
            return Ok(());
        }
        let kept_from = (found.len() - limit / 2) / MIB * MIB;
        let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        match fallocate(&self.file, mode, MIB as _, (kept_from - MIB) as _) {
            Err(Errno::EOPNOTSUPP) => {
                self.file.set_len(0)?;
                self.file.write_all(BEGUN_ANEW)
            }
            punched => Ok(punched?),
        }
    }
}

pub fn open(path: &Path, mode: u32) -> io::Result<File> {
    // Opening a named pipe that has no reader would block for ever.
    let flags = OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
    let mut options = OpenOptions::new();
    let log = options.append(true).create(true).mode(mode).custom_flags(flags.bits()).open(path)?;
    fcntl(&log, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
    Ok(log)
}

/// Makes the pipe. It is the owner's, or the job could not open it as `/dev/stdout`.
pub fn pipe(owner: Option<&Account>) -> io::Result<(PipeReader, PipeWriter)> {
    let (reader, writer) = io::pipe()?;
    std::os::unix::fs::fchown(&writer, owner.map(|owner| owner.uid), None)?;
    Ok((reader, writer))
}

#[derive(Default)]
struct State {
    /// Why the thread waits for the disk.
    blocked: Option<String>,
    /// Why some output had to be dropped.
    dropped: Option<String>,
    is_writing: bool,
    is_finished: bool,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    finished: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A change wakes the supervisor's main thread, which tells the daemon.
    fn set_blocked(&self, reason: Option<String>) {
        if std::mem::replace(&mut self.lock().blocked, reason.clone()) != reason {
            kill(Pid::this(), Signal::SIGIO).ok();
        }
    }
}

/// A handle to the copying thread.
pub struct Copier(Arc<Shared>);

impl Copier {
    pub fn start(pipe: PipeReader, log: Log) -> io::Result<Self> {
        let shared = Arc::new(Shared::default());
        let own = shared.clone();
        std::thread::Builder::new().name("hotberth-log".into()).spawn(move || {
            if let Err(error) = copy(pipe, log, &own) {
                own.lock().dropped = Some(error.to_string());
            }
            own.lock().is_finished = true;
            own.finished.notify_all();
            // What an ended thread has read could not be told from what the job has read.
            loop {
                std::thread::park();
            }
        })?;
        Ok(Self(shared))
    }

    pub fn blocked(&self) -> Option<String> {
        self.0.lock().blocked.clone()
    }

    /// Waits for the end of the pipe to reach the log, and returns whether it has. The end does
    /// not come if the job has passed the pipe to a process outside it.
    pub fn await_end(&self, patience: Duration) -> bool {
        let waited =
            self.0.finished.wait_timeout_while(self.0.lock(), patience, |state| !state.is_finished);
        waited.unwrap_or_else(PoisonError::into_inner).0.is_finished
    }

    /// Says why some output is not in the log.
    pub fn unwritten(&self) -> Option<String> {
        let state = self.0.lock();
        let stuck = || state.is_writing.then(|| "the log does not take it".to_owned());
        state.dropped.clone().or_else(|| state.blocked.clone()).or_else(stuck)
    }
}

fn copy(mut pipe: PipeReader, mut log: Log, shared: &Shared) -> io::Result<()> {
    // A flood of output must not take CPU time from the daemon. This affects only this thread.
    rustix::process::nice(super::spawn::JOB_NICENESS)?;
    log.writer.map_or(Ok(()), set_thread_euid)?;
    let mut chunk = vec![0; CHUNK_BYTES];
    loop {
        let length = pipe.read(&mut chunk)?;
        if length == 0 {
            return Ok(());
        }
        shared.lock().is_writing = true;
        let appended = log.append(&chunk[..length], shared);
        shared.set_blocked(None);
        let mut state = shared.lock();
        state.is_writing = false;
        // The job runs on without its log, since its other results may still be good.
        if let Err(error) = appended {
            state.dropped = Some(error.to_string());
        }
    }
}

/// Root's writes would ignore the owner's quota. The C library's call would change every thread.
fn set_thread_euid(uid: u32) -> io::Result<()> {
    let unchanged = libc::uid_t::MAX;
    #[allow(unsafe_code, reason = "a system call that no dependency wraps")]
    // SAFETY: the call takes three numbers, and touches no memory.
    let result = unsafe { libc::syscall(libc::SYS_setresuid, unchanged, uid, unchanged) };
    Ok(Errno::result(result).map(drop)?)
}
