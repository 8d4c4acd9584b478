//! `hotberth reload`

use anyhow::Result;
use clap::Args;

use super::Connection;
use super::output::Format;
use crate::api::Reloaded;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    format: Format,
}

pub fn run(options: &Options) -> Result<()> {
    let reloaded = options.connection.client()?.post("/v1/config/reload", &())?;
    options.format.print(&reloaded, |Reloaded { file, needs_restart }| match &needs_restart[..] {
        [] => format!("Reloaded {file}."),
        keys => {
            format!("Reloaded {file}, except for {}, which only a start reads.", keys.join(", "))
        }
    })
}
