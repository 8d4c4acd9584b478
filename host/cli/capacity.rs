//! `hotberth capacity`

#[derive(clap::Args)]
pub struct Options {}

pub fn run(_: &Options) -> anyhow::Result<()> {
    anyhow::bail!("the serving simulator is not built in")
}
