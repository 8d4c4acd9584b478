//! The inference services that a simulation of jobs runs beside.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use serde::Serialize;

use crate::model::Span;
use crate::sandbox::{Sandbox, Setting, Source};
use crate::serving::Services;
use crate::serving::sim::{self, Shape, Trial, Workload};
use crate::sim::{Demand, Layout};

/// A day with more requests is run in less time, but an hour at least.
const REQUESTS: f64 = 4e6;
const MAX_DEVICES: u64 = 1_000;

#[derive(Args)]
#[group(id = "beside")]
pub struct Flags {
    /// Inference services, as TOML, that take GPUs and cores as their load rises and falls each day
    #[arg(long, value_name = "FILE")]
    pub services: Option<PathBuf>,
    /// Their policy
    #[arg(
        long,
        value_name = "POLICY",
        default_value = "colocation-serving",
        requires = "services"
    )]
    serving_policy: String,
    /// A parameter for that
    #[arg(long, value_name = "KEY=VALUE", requires = "services")]
    serving_set: Vec<Setting>,
}

#[derive(Clone, Serialize)]
pub struct Served {
    pub policy: String,
    pub mean_gpus: f64,
    pub mean_cores: f64,
    /// The part of the requests that was late or dropped, had services never waited for jobs.
    pub missed: f64,
    /// For how long they did.
    pub lacked_gpu_s: f64,
}

impl Flags {
    pub fn simulate(&self, sandbox: &Sandbox, layout: &Layout) -> Result<Option<(Demand, Served)>> {
        let Some(path) = &self.services else { return Ok(None) };
        let workload =
            Workload::new(&Services::read(path)?).with_context(|| path.display().to_string())?;
        let load = || {
            sandbox
                .compile(Source::find(&self.serving_policy, &[])?.read()?)?
                .configure_serving(&self.serving_set)
        };
        let policy =
            load().with_context(|| format!("cannot use policy `{}`", self.serving_policy))?;
        let all = |of: fn(&crate::model::Node) -> u64| {
            layout.nodes.iter().map(of).sum::<u64>().min(MAX_DEVICES) as u32
        };
        let day = Span::from_secs_f64(REQUESTS / workload.total_rate())
            .unwrap_or(Span::DAY)
            .clamp(Span::HOUR, Span::DAY);
        let trial = Trial {
            workload: &workload,
            gpus: all(|node| node.gpus.len() as u64),
            cores: all(|node| node.cpus.unwrap_or(0).into()),
            gpu_memory: layout
                .nodes
                .iter()
                .flat_map(|node| &node.gpus)
                .filter_map(|gpu| gpu.memory)
                .min(),
            scale: 1.0,
            duration: day,
            shape: Shape::Daily,
            recording: None,
            seed: 1,
        };
        let report = sim::simulate(trial, &policy, None)?;
        let served = Served {
            policy: policy.identity().name.clone(),
            mean_gpus: report.mean_gpus,
            mean_cores: report.mean_cores,
            missed: report.missed,
            lacked_gpu_s: 0.0,
        };
        Ok(Some((Demand::new(&report, day), served)))
    }
}
