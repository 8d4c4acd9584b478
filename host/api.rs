//! The JSON that the daemon and its clients exchange. `docs/api.md` lists the routes.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::engine::{Ejection, Identity};
use crate::model::{
    Capabilities, Explanation, Interrupt, JobId, Mib, Outcome, Profile, Request, Span, Throttle,
    Time,
};
use crate::node::device::Kind;
use crate::node::health::Health;
use crate::node::protocol::OsText;
use crate::sandbox::{Parameter, World};
use crate::serving::{DeviceClass, ReplicaState};

#[derive(Debug, Serialize, Deserialize)]
pub struct Problem {
    pub error: String,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Submission {
    pub command: Vec<OsText>,
    pub directory: OsText,
    #[serde(default)]
    pub environment: Vec<OsText>,
    pub umask: Option<u32>,
    pub log: Option<OsText>,
    pub name: Option<String>,
    pub tenant: Option<String>,
    pub gpus: Option<u32>,
    #[serde(default)]
    pub cpus: u32,
    pub gpu_memory_mib: Option<Mib>,
    pub gpu_model: Option<String>,
    #[serde(default)]
    pub gpu_indices: bool,
    pub estimate_s: Option<Span>,
    pub time_limit_s: Option<Span>,
    #[serde(default)]
    pub urgent: bool,
    #[serde(default)]
    pub share: bool,
    pub interrupt: Option<Interrupt>,
    pub signal: Option<String>,
    pub grace_s: Option<Span>,
    #[serde(default)]
    pub attributes: BTreeMap<String, String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Receipt {
    pub id: JobId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
        f.write_str(&format!("{self:?}").to_lowercase())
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
    pub request: Request,
    /// Why it waits, was started, or failed.
    pub reason: Option<String>,
    pub frozen: bool,
    /// The indices of the GPUs it holds now.
    pub devices: Vec<usize>,
    /// The cores to which it is pinned now, as the kernel numbers them.
    #[serde(default)]
    pub cores: Vec<usize>,
    /// None while its traffic is not limited.
    pub throttle: Option<Throttle>,
    pub submitted_s: Time,
    pub ended_s: Option<Time>,
    pub ran_for_s: Span,
    pub runs: Vec<Run>,
    pub profile: Option<Profile>,
}

/// A stretch during which a job held its resources.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    pub start_s: Time,
    pub end_s: Option<Time>,
    pub gpu_uuids: Vec<String>,
    /// Of the policy that started it.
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
}

/// What the machine has besides GPUs, and what it can do.
#[derive(Debug, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    /// How many cores jobs can reserve, without those that serving has.
    pub cpus: Option<u32>,
    pub capabilities: Capabilities,
    /// Whether jobs are confined to their cores, which affinity alone lets them leave.
    pub cpusets: bool,
    pub mem_bw_gbs: Option<f64>,
    pub memory_traffic_gbs: Option<f64>,
    pub network_interface: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Gpu {
    pub index: usize,
    pub uuid: String,
    pub kind: Kind,
    #[serde(rename = "virtual")]
    pub is_virtual: bool,
    pub model: String,
    pub memory_mib: Option<Mib>,
    pub used_mib: Option<Mib>,
    pub gpu_percent: Option<u32>,
    #[serde(flatten)]
    pub health: Health,
    pub jobs: Vec<JobId>,
    /// Whether inference services have it, or wait for it.
    pub serving: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Choice {
    /// A name from the list, or an absolute path.
    pub policy: String,
    #[serde(default)]
    pub parameters: BTreeMap<String, String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Office {
    #[serde(flatten)]
    pub identity: Identity,
    /// `bundled`, `native`, or a path.
    pub source: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PolicyStatus {
    pub world: World,
    #[serde(flatten)]
    pub active: Office,
    pub since_s: Time,
    /// How often the policy has changed since the daemon started.
    pub changes: u64,
    /// What takes over after an ejection or a rollback.
    pub previous: Option<Office>,
    /// The latest, newest first.
    pub ejections: Vec<Ejection>,
    /// The last swap that was refused, unless one has succeeded since.
    pub refusal: Option<String>,
    /// In the job policy's: the serving policy's, once there is one.
    pub serving: Option<Box<PolicyStatus>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Available {
    /// What to give to `policy use`.
    pub name: String,
    pub source: String,
    pub hash: Option<String>,
    pub active: bool,
    pub world: Option<World>,
    pub version: Option<String>,
    pub about: Option<String>,
    pub parameters: Vec<Parameter>,
    /// Why it cannot be used.
    pub error: Option<String>,
}

/// A tenant's standing. GPU-seconds are those of the window that was asked for.
#[derive(Debug, Serialize, Deserialize)]
pub struct Share {
    pub tenant: String,
    /// 0 for one that is not configured and has no jobs left.
    pub weight: f64,
    pub quota_gpus: f64,
    pub max_gpus: Option<u32>,
    pub held_gpus: u64,
    pub waiting_gpus: u64,
    pub received_gpu_s: f64,
    /// The lesser of its demand and its quota, over time.
    pub deserved_gpu_s: f64,
    pub quota_gpu_s: f64,
    /// Received over deserved; none if it deserved nothing.
    pub fairness: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Reloaded {
    pub file: String,
    /// Keys that have changed in the file, and are not in force.
    pub needs_restart: Vec<String>,
}

/// A file of services, with where and in what environment its workers run.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ServiceFile {
    pub text: String,
    pub directory: OsText,
    #[serde(default)]
    pub environment: Vec<OsText>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Names {
    pub names: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Serving {
    /// The frontend's, once it listens.
    pub url: Option<String>,
    /// What the policy says of its latest plan.
    pub plan: String,
    pub services: Vec<Service>,
}

/// A service or a query. Its counts are since it was added, or since the daemon started.
#[derive(Debug, Serialize, Deserialize)]
pub struct Service {
    pub name: String,
    pub stages: Vec<String>,
    pub slo_ms: f64,
    pub ready: bool,
    pub emulated: bool,
    /// Rows per second, over about the last ten.
    pub rate: f64,
    pub queued: usize,
    #[serde(flatten)]
    pub tally: Tally,
    /// Rows, in the first model that it goes through.
    pub mean_batch: Option<f64>,
    pub replicas: Vec<Replica>,
    /// Why a worker was lost, unless a batch has run since.
    pub failure: Option<String>,
}

/// What became of requests.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    pub on_time: u64,
    pub late: u64,
    pub dropped: u64,
    pub invalid: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Replica {
    pub model: String,
    pub device: String,
    pub class: DeviceClass,
    pub state: ReplicaState,
}

/// A model's batch latencies on one kind of device.
#[derive(Debug, Serialize, Deserialize)]
pub struct Measured {
    pub name: String,
    pub device: String,
    pub emulated: bool,
    /// Whether the device was serving meanwhile.
    pub beside_traffic: bool,
    /// The size of each dimension that may vary.
    pub length: usize,
    pub load_s: Span,
    pub memory_mib: Option<Mib>,
    pub steps: Vec<Step>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Step {
    pub batch: u32,
    pub latency_ms: f64,
}
