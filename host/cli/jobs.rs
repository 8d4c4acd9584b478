//! `hotberth jobs`

use anyhow::Result;
use clap::Args;
use nix::unistd::{getegid, geteuid};

use super::Connection;
use super::output::{Format, list, or_dash};
use crate::api::{Job, Selection, State};
use crate::model::{Profile, Span};
use crate::node::account::Account;
use crate::text::{one_line, table};

#[derive(Args)]
pub struct Options {
    /// Include jobs that have ended
    #[arg(short, long)]
    all: bool,
    /// Only jobs in this state
    #[arg(long)]
    state: Option<State>,
    /// Only this user's
    #[arg(long)]
    user: Option<String>,
    /// Only your own
    #[arg(long, conflicts_with = "user")]
    mine: bool,
    /// Only this tenant's
    #[arg(long)]
    tenant: Option<String>,
    /// Only those whose name contains this
    #[arg(long, value_name = "TEXT")]
    name: Option<String>,
    /// Only so many, of the latest
    #[arg(long, value_name = "N")]
    last: Option<usize>,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    format: Format,
}

pub fn run(options: &Options) -> Result<()> {
    let own_name = || Account::look_up(geteuid().as_raw(), getegid().as_raw()).name;
    let Options { all, state, last, .. } = *options;
    let (tenant, name) = (options.tenant.clone(), options.name.clone());
    let selection = Selection {
        all,
        state,
        user: options.user.clone().or(options.mine.then(own_name)),
        tenant,
        name,
        last,
    };
    let query = serde_urlencoded::to_string(&selection)?;
    let jobs: Vec<Job> = options.connection.client()?.get(&format!("/v1/jobs?{query}"))?;
    let is_filtered = query.contains('&');
    options.format.print(&jobs, |jobs| match (jobs.is_empty(), selection.includes_ended()) {
        (true, true) if is_filtered => "No job matches.".into(),
        (true, false) if is_filtered => "No job matches that has yet to end.".into(),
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
            one_line(&job.request.name, 30)
                + &job.array.map(|place| format!("[{}]", place.index)).unwrap_or_default(),
            job.request.user.clone(),
            match job {
                Job { hold: Some(_), .. } => "on hold".into(),
                Job { frozen: true, .. } => "frozen".into(),
                _ => job.state.to_string(),
            },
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
