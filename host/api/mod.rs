//! The JSON that the daemon and its clients exchange. `docs/api.md` lists the routes.

mod about;
pub mod client;
mod forecast;
mod hardware;
mod jobs;
pub(crate) mod paths;
mod policy;
mod serving;
pub(crate) mod socket;
mod submission;
mod usage;

pub use about::*;
pub use forecast::*;
pub use hardware::*;
pub use jobs::*;
pub use policy::*;
use serde::{Deserialize, Serialize};
pub use serving::*;
pub use submission::*;
pub use usage::*;

/// Twice what Linux lets a command and its environment have by default.
pub const BODY_BYTES: usize = 4 << 20;
pub const MAX_ARRAY: u32 = 10_000;
/// The header that says where in a log the bytes of an answer begin.
pub const LOG_OFFSET: &str = "hotberth-offset";

/// The message for a request whose body is over the limit.
pub fn too_large() -> String {
    format!(
        "the request is larger than the limit of {} MiB; put its bulk in a file",
        BODY_BYTES >> 20
    )
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Problem {
    pub error: String,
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
