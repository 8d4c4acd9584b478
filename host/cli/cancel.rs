//! `hotberth cancel`

use anyhow::{Result, ensure};
use clap::Args;

use super::Connection;
use super::output::Format;
use crate::api::Job;
use crate::client::Unreachable;
use crate::model::JobId;

#[derive(Args)]
pub struct Options {
    #[arg(required = true, value_name = "ID")]
    ids: Vec<JobId>,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    format: Format,
}

/// One job that cannot be cancelled does not spare the others.
pub fn run(options: &Options) -> Result<()> {
    let client = options.connection.client()?;
    let (mut jobs, mut failures) = (Vec::<Job>::new(), Vec::new());
    // Latest first, or the room that one leaves would start the next just before its own cancellation.
    let mut ids = options.ids.clone();
    ids.sort_by_key(|&id| std::cmp::Reverse(id));
    for id in ids {
        match client.post(&format!("/v1/jobs/{id}/cancel"), &()) {
            Ok(job) => jobs.insert(0, job),
            Err(error) if error.is::<Unreachable>() => return Err(error),
            Err(error) => failures.insert(0, error.to_string()),
        }
    }
    options.format.print(&jobs, |_| String::new())?;
    ensure!(failures.is_empty(), failures.join("\n       "));
    Ok(())
}
