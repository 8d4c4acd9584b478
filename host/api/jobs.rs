//! What the daemon says of jobs, and how a client selects them.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::ExpectedStart;
use crate::model::{
    Explanation, JobId, Mib, OsText, Outcome, Profile, Request, Span, Throttle, Time,
};

/// How the reason begins for a job that waits because its array may run only so many at once.
pub const ARRAY_TURN: &str = "waiting for its turn: its array runs";

/// Where a job's supervisor listens to its owner.
#[derive(Debug, Serialize, Deserialize)]
pub struct Attachment {
    /// `None` while the job has no supervisor.
    pub socket: Option<OsText>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Waiting,
    Running,
    Stopping,
    Completed,
    Failed,
    Cancelled,
}

impl State {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Completed | Self::Failed | Self::Cancelled)
    }
}

impl From<Outcome> for State {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Completed => Self::Completed,
            Outcome::Failed => Self::Failed,
            Outcome::Cancelled => Self::Cancelled,
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What anyone may know of a job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    pub state: State,
    /// 128 plus the signal, if one killed it.
    pub exit_code: Option<i32>,
    pub preemptions: u32,
    #[serde(flatten)]
    pub request: Arc<Request>,
    /// Why the job waits, was started, or failed.
    pub reason: Option<String>,
    pub frozen: bool,
    pub hold: Option<Hold>,
    /// The jobs that must complete before it starts.
    pub after: BTreeSet<JobId>,
    /// The jobs that must end before it starts, in whatever way.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub after_any: BTreeSet<JobId>,
    pub array: Option<ArrayPlace>,
    /// How often it may be queued again after a failure, and how often it has been.
    #[serde(default)]
    pub retries: u32,
    #[serde(default)]
    pub retried: u32,
    /// Whether it failed by reaching its time limit.
    #[serde(default)]
    pub timed_out: bool,
    /// The ended job that this one runs again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rerun_of: Option<JobId>,
    /// The indices of the GPUs it holds now.
    pub devices: Vec<usize>,
    /// The cores to which it is pinned now, as the kernel numbers them.
    #[serde(default)]
    pub cores: Vec<usize>,
    /// The most host RAM that it was seen to use.
    pub peak_memory_mib: Option<Mib>,
    /// The limit on the job's traffic, if there is one.
    pub throttle: Option<Throttle>,
    pub submitted_s: Time,
    /// Later than its submission if it was kept from the policy before its first run, as by a hold.
    pub eligible_s: Time,
    pub ended_s: Option<Time>,
    pub ran_for_s: Span,
    pub runs: Vec<Run>,
    pub profile: Option<Arc<Profile>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hold {
    pub by: String,
    /// Whether only an admin may release it.
    pub by_admin: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ArrayPlace {
    /// The job's index in its array, which counts from 0 unless the submission gave indices.
    pub index: u32,
    pub size: u32,
    /// The array's first job, whose id also names the array.
    pub first: Option<JobId>,
    pub max_running: Option<u32>,
}

/// Which jobs to list.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Selection {
    /// Includes those that have ended.
    pub all: bool,
    pub state: Option<State>,
    pub user: Option<String>,
    pub tenant: Option<String>,
    /// A part of the name.
    pub name: Option<String>,
    /// Only so many, of the latest.
    pub last: Option<usize>,
    /// Only this job, and the rest of the array that it is the first of.
    pub array: Option<JobId>,
}

impl Selection {
    pub fn includes_ended(&self) -> bool {
        self.state.map_or(self.all, State::has_ended)
    }

    pub fn admits(&self, state: State, request: &Request) -> bool {
        self.state.map_or(self.all || !state.has_ended(), |wanted| wanted == state)
            && self.user.as_ref().is_none_or(|user| *user == request.user)
            && self.tenant.as_ref().is_none_or(|tenant| *tenant == request.tenant)
            && self.name.as_ref().is_none_or(|part| request.name.contains(part))
    }
}

/// A stretch during which a job held its resources.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    pub start_s: Time,
    pub end_s: Option<Time>,
    pub gpu_uuids: Vec<String>,
    /// The name of the policy that started the run.
    pub policy: String,
    pub policy_hash: String,
    pub parameters_hash: String,
    pub reason: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Why {
    pub id: JobId,
    pub state: State,
    pub reason: Option<String>,
    pub policy: String,
    pub explanation: Option<Explanation>,
    /// Why the policy gave no explanation, if it tried and failed.
    pub explanation_error: Option<String>,
    #[serde(flatten)]
    pub start: ExpectedStart,
}
