//! What `sim`, `compare` and `tune` have in common.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::Serialize;

use super::beside::{self, Served};
use super::output::{self, complain};
use super::workload::{self, Workload};
use crate::engine::Policy;
use crate::model::{Rules, Span};
use crate::sandbox::{self, Component, Sandbox, Setting, Source};
use crate::sim::{self, Costs, Input, Metrics, PairSpeeds, Schedule, Unmeasured};
use crate::text::count;

const SKIPS_SHOWN: usize = 5;

#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    workload: workload::Flags,
    /// How long a job holds its GPUs while it saves itself
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    checkpoint_s: Span,
    /// How long a job holds its GPUs before it makes progress again
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    resume_s: Span,
    /// How long a job runs before it may be stopped
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    min_run_s: Span,
    /// Measured speeds of pairs that share a GPU, as CSV
    #[arg(long, value_name = "FILE")]
    pair_speeds: Option<PathBuf>,
    /// How fast other pairs run
    #[arg(long, value_name = "HOW", default_value = "model")]
    unmeasured_pairs: Unmeasured,
    #[command(flatten)]
    beside: beside::Flags,
    /// Also time the decisions, which makes the output differ from run to run
    #[arg(long)]
    timing: bool,
}

fn seconds(text: &str) -> Result<Span, &'static str> {
    text.parse()
        .ok()
        .and_then(Span::from_secs_f64)
        .ok_or("give a number of seconds that is not negative")
}

/// Everything for a simulation but the policy. Threads can share it.
pub struct Experiment {
    pub workload: Workload,
    pub oracle: bool,
    options: sim::Options,
    served: Option<Served>,
    sandbox: Sandbox,
}

/// What `sim --json` prints.
#[derive(Serialize)]
pub struct Report {
    pub policy: String,
    #[serde(flatten)]
    pub metrics: Metrics,
    pub skipped_by_reason: BTreeMap<String, usize>,
    pub oracle: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub services: Option<Served>,
}

impl Flags {
    /// `outputs` are the files that the command will write, which must not be among its inputs.
    pub fn load<'a>(&self, outputs: impl IntoIterator<Item = &'a Path>) -> Result<Experiment> {
        output::log_to_stderr(tracing::Level::INFO);
        for output in outputs.into_iter().flat_map(Path::canonicalize) {
            let mut inputs = self
                .workload
                .files()
                .chain(self.pair_speeds.as_deref())
                .chain(self.beside.services.as_deref())
                .flat_map(Path::canonicalize);
            ensure!(
                !inputs.any(|input| input == output),
                "that would overwrite {}; give another file",
                output.display()
            );
        }
        let pairs =
            self.pair_speeds.as_deref().map(PairSpeeds::read).transpose()?.unwrap_or_default();
        let workload = self.workload.load()?;
        let sandbox = Sandbox::new(&sandbox::Options {
            cache_dir: crate::paths::code_cache(),
            backstop: None,
        })?;
        let (services, served) = self.beside.simulate(&sandbox, &workload.layout)?.unzip();
        Ok(Experiment {
            workload,
            oracle: self.workload.oracle,
            options: sim::Options {
                rules: Rules { min_run: self.min_run_s, ..Rules::default() },
                costs: Costs { checkpoint: self.checkpoint_s, resume: self.resume_s },
                pairs: pairs.or_else(self.unmeasured_pairs),
                services,
                timing: self.timing,
            },
            served,
            sandbox,
        })
    }
}

impl Experiment {
    pub fn input(&self) -> Input<'_> {
        let Workload { layout, trace, history } = &self.workload;
        Input { jobs: &trace.jobs, history: &history.jobs, layout, options: &self.options }
    }

    /// From a bundled name or a path.
    pub fn component(&self, policy: &str) -> Result<Component> {
        let compile = || self.sandbox.compile(Source::find(policy, &[])?.read()?);
        compile().with_context(|| format!("cannot use policy `{policy}`"))
    }

    pub fn policy(&self, policy: &str, settings: &[Setting]) -> Result<Arc<dyn Policy>> {
        Ok(self
            .component(policy)?
            .configure(settings)
            .with_context(|| format!("cannot use policy `{policy}`"))?)
    }

    /// Counts the rows that the trace's reader skipped as well as the jobs that fit no node.
    pub fn report(&self, policy: String, schedule: &Schedule) -> Report {
        let mut skipped_by_reason = self.workload.trace.skipped.clone();
        let (mut metrics, unread) = (schedule.metrics(), skipped_by_reason.values().sum::<usize>());
        (metrics.jobs, metrics.skipped) = (metrics.jobs + unread, metrics.skipped + unread);
        for (_, refusal) in &schedule.skipped {
            *skipped_by_reason.entry(refusal.to_string()).or_default() += 1;
        }
        let lacked_gpu_s = schedule.services_lacked_gpu_s;
        let services = self.served.clone().map(|served| Served { lacked_gpu_s, ..served });
        Report { policy, metrics, skipped_by_reason, oracle: self.oracle, services }
    }
}

impl Report {
    pub fn warn_of_skips(&self) {
        let mut reasons: Vec<_> = self.skipped_by_reason.iter().collect();
        reasons.sort_by_key(|&(_, &jobs)| std::cmp::Reverse(jobs));
        for (reason, &jobs) in reasons.iter().copied().take(SKIPS_SHOWN) {
            complain("warning", &format!("{} skipped: {reason}", count(jobs, "job")));
        }
        if reasons.len() > SKIPS_SHOWN {
            complain(
                "warning",
                &format!(
                    "{} skipped in all; --json has every reason",
                    count(self.metrics.skipped, "job")
                ),
            );
        }
    }
}
