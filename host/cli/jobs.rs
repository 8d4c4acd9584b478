//! `hotberth jobs`

use anyhow::Result;
use clap::Args;

use super::Connection;
use super::output::{Format, list, or_dash};
use crate::api::Job;
use crate::model::{Profile, Span};
use crate::text::{one_line, table};

#[derive(Args)]
pub struct Options {
    /// Include jobs that have ended
    #[arg(short, long)]
    all: bool,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    format: Format,
}

pub fn run(options: &Options) -> Result<()> {
    let jobs: Vec<Job> =
        options.connection.client()?.get(&format!("/v1/jobs?all={}", options.all))?;
    options.format.print(&jobs, |jobs| match (jobs.is_empty(), options.all) {
        (true, true) => "There are no jobs. Queue one with `hotberth submit -- COMMAND`.".into(),
        (true, false) => {
            "No job is waiting or running. `hotberth jobs --all` lists those that have ended."
                .into()
        }
        (false, _) => listing(jobs),
    })
}

pub fn listing(jobs: &[Job]) -> String {
    let rows = jobs.iter().map(|job| {
        [
            job.id.to_string(),
            one_line(&job.request.name, 30),
            job.request.user.clone(),
            if job.frozen { "frozen".into() } else { job.state.to_string() },
            match job.devices.is_empty() {
                true => job.request.gpus.to_string(),
                false => format!("{} (#{})", job.request.gpus, list(&job.devices)),
            },
            or_dash(Some(job.ran_for_s).filter(|&ran| ran > Span::ZERO)),
            or_dash(job.profile.as_ref().and_then(usage)),
            job.reason.clone().unwrap_or_default(),
        ]
    });
    table(["ID", "NAME", "USER", "STATE", "GPUS", "RAN", "USE", "REASON"], rows)
}

/// A tilde marks figures taken while the job warmed up or shared its GPU.
fn usage(profile: &Profile) -> Option<String> {
    let figures = [
        profile.gpu_percent.map(|percent| format!("{percent:.0}% GPU")),
        profile.gpu_memory.map(|memory| memory.to_string()),
        profile.cpu_cores.map(|cores| format!("{cores:.1} cores")),
    ];
    let figures = figures.into_iter().flatten().collect::<Vec<_>>().join(", ");
    (!figures.is_empty()).then(|| {
        format!("{}{figures}", if profile.warming_up || profile.shared { "~" } else { "" })
    })
}
