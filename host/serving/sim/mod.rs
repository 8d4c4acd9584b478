//! Runs the serving core on a virtual clock. A policy sees only what it could see live.

mod arrivals;
mod clients;
mod recording;
mod report;
mod search;
mod workload;
mod world;

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
pub use arrivals::Shape;
pub use recording::Recording;
pub use report::{Holding, Outcome, Report, RequestLog, StageReport};
pub use search::{ON_TIME, bound_scale, find_capacity};
pub use workload::Workload;
pub use world::{World, simulated_device};

use super::Policy;
use crate::model::{Mib, Span};

/// More would take hours.
const MAX_REQUESTS: f64 = 2e9;

/// One simulation, but for its policy.
#[derive(Clone, Copy)]
pub struct Trial<'a> {
    pub workload: &'a Workload,
    pub gpus: u32,
    /// They are numbered on from the GPUs.
    pub cores: u32,
    pub gpu_memory: Option<Mib>,
    /// The multiple of the workload's rates.
    pub scale: f64,
    /// For how long requests arrive.
    pub duration: Span,
    pub shape: Shape,
    /// None for Poisson arrivals.
    pub recording: Option<&'a Recording>,
    pub seed: u64,
}

/// It fails if the policy is ejected, rather than give the fallback's figures under its name.
pub fn simulate(
    trial: Trial<'_>,
    policy: &Arc<dyn Policy>,
    log: Option<&mut RequestLog>,
) -> Result<Report> {
    run(trial, policy, log, |_| true)
}

/// Stops early when the outcomes so far are not `promising`.
fn run(
    trial: Trial<'_>,
    policy: &Arc<dyn Policy>,
    log: Option<&mut RequestLog>,
    promising: impl Fn(&[Outcome]) -> bool,
) -> Result<Report> {
    let requests = trial.workload.total_rate() * trial.scale * trial.duration.as_secs_f64();
    ensure!(
        requests <= MAX_REQUESTS,
        "that is {requests:.1e} requests, and at most {MAX_REQUESTS:e} are simulated; use less load, fewer GPUs or a shorter --duration"
    );
    let mut world = World::new(trial, policy.clone(), log)?;
    for step in 0_u64.. {
        if let Some(ejection) = world.ejections.first() {
            let (name, at, fault) = (&ejection.name, ejection.at, &ejection.fault);
            let frames: String = fault.backtrace.iter().map(|it| format!("\n  in {it}")).collect();
            bail!("policy `{name}` was ejected after {at} simulated seconds: {fault}{frames}");
        }
        if !world.step() || (step % 4_096 == 0 && !promising(world.outcomes())) {
            break;
        }
    }
    Ok(world.report())
}
