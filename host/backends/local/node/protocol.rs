//! What the daemon and a supervisor say to each other, one JSON value per line.
//!
//! A supervisor outlives upgrades of the daemon, so these types may only gain optional parts. That
//! is why each message has braces.

use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::cgroup::Cgroups;
use super::fence::Fence;
use crate::control::account::Account;
use crate::model::{Mib, Milestone, Program, Span, Time};

#[derive(Debug, Serialize, Deserialize)]
pub struct Launch {
    pub program: Program,
    /// The job's owner, or `None` to run as the daemon's user.
    pub account: Option<Account>,
    pub log: PathBuf,
    /// How much the log may take on disk.
    pub log_limit: Mib,
    pub checkpoints: PathBuf,
    /// Where to make the pipe for its reports.
    pub progress: PathBuf,
    /// Made before the job starts, and filled with its [`Exit`].
    pub record: PathBuf,
    /// Where to listen to [the job's owner](super::handover), or `None` for a worker.
    pub owner_socket: Option<PathBuf>,
    pub cgroups: Cgroups,
    pub limits: Limits,
    /// Whether the attempt is cancelled once the daemon has gone, as a worker's is.
    pub needs_daemon: bool,
    pub time_limit: Option<Span>,
    pub grace: Span,
    pub cuda_library: PathBuf,
    pub freeze_timeout: Span,
}

/// The part of the machine that a job may use.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Limits {
    /// The cores to which it is pinned; with none, it may use any.
    pub cores: Vec<usize>,
    /// The job's claim on CPU time against other jobs, in cores. `None` gives it the daemon's
    /// priority.
    pub cpu_weight: Option<u32>,
    pub memory: Option<Mib>,
    pub protected_memory: Mib,
    pub oom_score_adj: i32,
    pub fence: Option<Fence>,
    /// A port on which only the daemon may reach it.
    pub private_port: Option<u16>,
}

/// Giving an order again is harmless.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    /// Starts the job. This is the first order, and comes only once.
    Launch(Box<Launch>),
    /// Kills the job at once.
    Restart {
        /// Why the job fails instead of running again. The exit repeats it, since a full disk may
        /// keep the daemon from storing it.
        #[serde(default)]
        failure: Option<String>,
    },
    Checkpoint {},
    CheckpointAfterEpoch {
        at_most: Span,
    },
    Cancel {},
    Freeze {
        /// The GPU memory that thawing will need.
        memory: Mib,
    },
    Thaw {},
    Pin {
        cores: Vec<usize>,
    },
    /// Raises the time limit, which still counts from the start.
    Extend {
        time_limit: Span,
    },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Report {
    /// Opens every connection.
    Hello {
        pid: u32,
        frozen: Option<Mib>,
    },
    Progress {
        milestone: Milestone,
        ago: Span,
    },
    Frozen {
        memory: Mib,
    },
    /// The job runs on.
    FreezeFailed {
        reason: String,
    },
    /// Why its log takes no output, or none once it does again.
    OutputBlocked {
        reason: Option<String>,
    },
    /// The job has been signalled for its time limit.
    OutOfTime {},
    /// Sent as well as recorded, in case the disk fails.
    Exited(Exit),
}

/// Every process of the job is gone.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exit {
    pub at: Time,
    pub cause: Cause,
    pub code: Option<i32>,
    pub signal: Option<i32>,
    pub bytes_read: Option<u64>,
    /// The supervisor got SIGTERM just before, as every process does when the machine shuts down.
    #[serde(default)]
    pub amid_shutdown: bool,
    /// The time from the order to stop until the signal.
    #[serde(default)]
    pub awaited_epoch: Span,
    /// The most RAM that any one of its processes held.
    #[serde(default)]
    pub largest_process: Option<Mib>,
    /// Whether the kernel killed one of its processes for want of memory.
    #[serde(default)]
    pub out_of_memory: bool,
    /// Why part of its output is not in its log.
    #[serde(default)]
    pub unwritten_output: Option<String>,
}

/// The exit code does not tell: a job that is told to stop may well exit with 0.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    OwnAccord,
    Preempted,
    Cancelled,
    TimeLimit,
    /// The job could not start, or could not go on.
    Failure(String),
    /// The job has not started, for want of something on the host that any other job would lack
    /// too.
    Hindrance(String),
}

impl Exit {
    /// Makes the exit of a job of whose processes nothing is known.
    pub fn new(cause: Cause) -> Self {
        Self {
            at: crate::control::clock::wall_clock(),
            cause,
            code: None,
            signal: None,
            bytes_read: None,
            amid_shutdown: false,
            awaited_epoch: Span::ZERO,
            largest_process: None,
            out_of_memory: false,
            unwritten_output: None,
        }
    }

    /// Whether the machine's shutdown may have ended the job, which then has not finished.
    pub fn may_be_shutdown(&self) -> bool {
        self.amid_shutdown && self.cause == Cause::OwnAccord
    }

    pub fn without_supervisor(error: &io::Error) -> Self {
        Self::new(Cause::Hindrance(format!("cannot start its supervisor: {error}")))
    }

    pub fn failure(reason: String) -> Self {
        Self::new(Cause::Failure(reason))
    }
}

pub fn line(message: &impl Serialize) -> std::io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}

/// The size of the file for an [`Exit`]. It is taken up front, so that a job that fills the disk can
/// still have its exit recorded.
pub const RECORD_BYTES: usize = 4_096;

/// Shortens a reason, so that an exit with two of them fits in its record.
pub fn brief(reason: &str) -> String {
    crate::model::text::one_line(reason, RECORD_BYTES / 10)
}
