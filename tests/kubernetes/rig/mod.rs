//! A cluster to test on, and to measure on.

mod api;
mod cluster;
mod objects;
mod process;
mod scheduler;

pub use cluster::Cluster;
pub use objects::{Object, gang, node, nodes, pod, pods};
pub use process::Process;
pub use scheduler::Scheduler;
