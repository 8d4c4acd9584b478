//! `hotberth sim`

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::Serialize;

use super::output::{self, complain, fields};
use crate::engine::Policy;
use crate::model::{Interrupt, Rules, Span};
use crate::sandbox::{self, Sandbox, Setting, Source};
use crate::sim::{self, Assumptions, Costs, Layout, Metrics, Schedule, Trace};
use crate::text::count;

const SKIPS_SHOWN: usize = 3;

#[derive(Args)]
pub struct Options {
    /// The jobs, as CSV
    #[arg(long, value_name = "FILE")]
    trace: PathBuf,
    /// The nodes and tenants, as TOML
    #[arg(long, value_name = "FILE")]
    cluster: PathBuf,
    /// A bundled name, or the path of a .wasm file
    #[arg(long)]
    policy: String,
    /// A parameter for the policy
    #[arg(long = "set", value_name = "KEY=VALUE")]
    settings: Vec<Setting>,
    /// The trace's format [default: detected]
    #[arg(long)]
    format: Option<sim::Format>,
    /// Each job declares its true duration as its estimate
    #[arg(long)]
    oracle: bool,
    /// For jobs whose trace does not say: never, restart, checkpoint or freeze
    #[arg(long, value_name = "MODE", default_value = "checkpoint")]
    interrupt: Interrupt,
    /// How long a job holds its GPUs while it saves itself
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    checkpoint_s: Span,
    /// How long a job holds its GPUs before it makes progress again
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    resume_s: Span,
    /// How long a job runs before it may be stopped
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    min_run_s: Span,
    /// Write the schedule to this CSV file
    #[arg(long, value_name = "FILE")]
    runs_out: Option<PathBuf>,
    /// Also time the decisions, which makes the output differ from run to run
    #[arg(long)]
    timing: bool,
    #[command(flatten)]
    output: output::Format,
}

fn seconds(text: &str) -> Result<Span, &'static str> {
    text.parse()
        .ok()
        .and_then(Span::from_secs_f64)
        .ok_or("give a number of seconds that is not negative")
}

#[derive(Serialize)]
struct Report {
    policy: String,
    #[serde(flatten)]
    metrics: Metrics,
    oracle: bool,
}

pub fn run(options: &Options) -> Result<()> {
    output::log_to_stderr(tracing::Level::INFO);
    if let Some(Ok(output)) = options.runs_out.as_ref().map(|path| path.canonicalize()) {
        let is_input = [&options.trace, &options.cluster]
            .iter()
            .any(|input| input.canonicalize().is_ok_and(|input| input == output));
        ensure!(!is_input, "--runs-out would overwrite {}; give another file", output.display());
    }
    let layout = Layout::read(&options.cluster)?;
    let trace = Trace::read(
        &options.trace,
        options.format,
        Assumptions { oracle: options.oracle, interrupt: options.interrupt },
    )?;
    trace.warnings.iter().for_each(|warning| complain("warning", warning));
    let sandbox =
        Sandbox::new(&sandbox::Options { cache_dir: crate::paths::code_cache(), backstop: None })?;
    let load = || {
        sandbox.compile(Source::find(&options.policy, &[])?.read()?)?.configure(&options.settings)
    };
    let policy = load().with_context(|| format!("cannot use policy `{}`", options.policy))?;

    let name = policy.identity().name.clone();
    let settings = sim::Options {
        rules: Rules { min_run: options.min_run_s, ..Rules::default() },
        costs: Costs { checkpoint: options.checkpoint_s, resume: options.resume_s },
        timing: options.timing,
    };
    let schedule = sim::simulate(&trace.jobs, &layout, policy, settings)?;
    warn_of_skips(&schedule);
    if let Some(path) = &options.runs_out {
        let written = std::fs::File::create(path)
            .map_err(Into::into)
            .and_then(|file| schedule.write_runs(file));
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }
    options.output.print(
        &Report { policy: name, metrics: schedule.metrics(), oracle: options.oracle },
        describe,
    )
}

fn warn_of_skips(Schedule { skipped, .. }: &Schedule) {
    for (job, refusal) in skipped.iter().take(SKIPS_SHOWN) {
        complain("warning", &format!("job `{}` is skipped: {refusal}", job.id));
    }
    if skipped.len() > SKIPS_SHOWN {
        complain("warning", &format!("{} skipped in all", count(skipped.len(), "job")));
    }
}

fn describe(Report { policy, metrics, oracle }: &Report) -> String {
    let time = |seconds: f64| {
        Some(format!("{seconds:.2} s ({})", Span::from_secs_f64(seconds).unwrap_or_default()))
    };
    let percent = |fraction: f64| format!("{:.1}%", fraction * 100.0);
    fields([
        (
            "simulated policy",
            Some(format!(
                "{policy}{}",
                if *oracle { ", with an oracle for durations" } else { "" }
            )),
        ),
        ("jobs", Some(format!("{} finished, {} skipped", metrics.finished, metrics.skipped))),
        ("mean completion time", time(metrics.mean_jct_s)),
        ("mean wait", time(metrics.mean_wait_s)),
        ("99.9th percentile wait", time(metrics.p999_wait_s)),
        ("mean delay", time(metrics.mean_delay_s)),
        ("makespan", time(metrics.makespan_s)),
        ("preemptions", Some(metrics.preemptions.to_string())),
        ("jobs below a fair share", Some(percent(metrics.job_sharing_loss))),
        ("tenant-days below theirs", Some(percent(metrics.tenant_unfairness))),
        ("utilisation of held GPUs", metrics.gpu_utilization.map(percent)),
        ("99th percentile decision", metrics.decide_p99_us.map(|micros| format!("{micros:.1} µs"))),
    ])
}
