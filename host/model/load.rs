//! What running jobs do with the cores they have now. `wit/job-policy.wit` documents each field.

use serde::{Deserialize, Serialize};

use super::Span;

/// Unlike a profile, it is forgotten when the run ends. A missing figure is unknown, not zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Load {
    pub stint: Option<Stint>,
    pub memory_gbs: Option<f64>,
}

/// GPU utilisation since a job's start or its last resize.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stint {
    pub cpus: u32,
    pub gpu_percent: f64,
    pub sampled_for: Span,
}

impl Stint {
    /// Left out after a resize. On an H100, more cores made utilisation overshoot for 1.5 s.
    pub const SETTLING: Span = Span::from_secs(2);
}
