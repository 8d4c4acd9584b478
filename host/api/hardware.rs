//! Nodes, GPUs and their drains.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::model::text::date;
use crate::model::{Attributes, Capabilities, GpuKind, Health, JobId, Mib, Time};

/// Why no job starts on a GPU, or on the node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Drain {
    pub by: String,
    pub since_s: Time,
    pub reason: Option<String>,
    /// When it begins, if it has yet to. Until then, jobs that end in time may start.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub at_s: Option<Time>,
    /// Whether it stops the jobs that consent to that.
    #[serde(default)]
    pub preempt: bool,
}

impl Drain {
    pub fn is_in_force(&self) -> bool {
        self.at_s.is_none()
    }
}

impl fmt::Display for Drain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.at_s {
            Some(at) => write!(f, "to be drained at {} by {}", date(at), self.by)?,
            None => write!(f, "drained by {}", self.by)?,
        }
        self.reason.iter().try_for_each(|reason| write!(f, ": {reason}"))
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Maintenance {
    /// The whole node if there are none.
    pub gpus: Vec<usize>,
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub at_s: Option<Time>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub preempt: bool,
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
    /// How much host RAM jobs can reserve.
    pub memory_mib: Option<Mib>,
    /// Whether the kernel enforces `--memory`. Otherwise the daemon does, at each sample.
    #[serde(default)]
    pub memory_cgroups: bool,
    /// Whether each job can open only its own GPUs.
    #[serde(default)]
    pub fenced: bool,
    pub unfenced_because: Option<String>,
    pub mem_bw_gbs: Option<f64>,
    pub memory_traffic_gbs: Option<f64>,
    pub network_interface: Option<String>,
    pub drained: Option<Drain>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<String>,
    #[serde(default, skip_serializing_if = "Attributes::is_empty")]
    pub attributes: Attributes,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Gpu {
    pub index: usize,
    pub uuid: String,
    pub kind: GpuKind,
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
    /// The drain of this GPU, or of its node.
    pub drained: Option<Drain>,
    #[serde(flatten)]
    pub facts: GpuFacts,
}

/// A GPU's neighbours, and what the admin says of it.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuFacts {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub numa_node: Option<u32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nvlink_peers: Vec<u32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<String>,
    #[serde(skip_serializing_if = "Attributes::is_empty")]
    pub attributes: Attributes,
}

impl From<&crate::model::Gpu> for GpuFacts {
    fn from(gpu: &crate::model::Gpu) -> Self {
        let crate::model::Gpu { numa_node, nvlink_peers, labels, attributes, .. } = gpu.clone();
        Self { numa_node, nvlink_peers, labels, attributes }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum GpuState {
    Free,
    Busy,
    Serving,
    Draining,
    Drained,
    Foreign,
    Quarantined,
    Lost,
    Faulty,
    Prohibited,
}

impl GpuState {
    pub const ALL: [Self; 10] = [
        Self::Free,
        Self::Busy,
        Self::Serving,
        Self::Draining,
        Self::Drained,
        Self::Foreign,
        Self::Quarantined,
        Self::Lost,
        Self::Faulty,
        Self::Prohibited,
    ];
}

impl fmt::Display for GpuState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl Gpu {
    pub fn state(&self) -> GpuState {
        let is_drained = self.drained.as_ref().is_some_and(Drain::is_in_force);
        match (&self.health, self.jobs.is_empty()) {
            (Health::Ready, true) if is_drained => GpuState::Drained,
            (Health::Ready, false) if is_drained => GpuState::Draining,
            (Health::Ready, true) if self.serving => GpuState::Serving,
            (Health::Ready, true) => GpuState::Free,
            (Health::Ready, false) => GpuState::Busy,
            (Health::Lost { .. }, _) => GpuState::Lost,
            (Health::Faulty { .. }, _) => GpuState::Faulty,
            (Health::Prohibited, _) => GpuState::Prohibited,
            (Health::Foreign { .. } | Health::Withheld, _) => GpuState::Foreign,
            (Health::Quarantined { .. }, _) => GpuState::Quarantined,
        }
    }
}
