//! The flags that say what to simulate.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;

use super::output::complain;
use crate::model::Interrupt;
use crate::sim::{Assumptions, Format, Layout, Trace};

#[derive(Args)]
#[group(id = "workload")]
pub struct Flags {
    /// The jobs, as CSV
    #[arg(long, value_name = "FILE")]
    trace: PathBuf,
    /// The nodes and tenants, as TOML
    #[arg(long, value_name = "FILE")]
    cluster: PathBuf,
    /// The trace's format [default: detected]
    #[arg(long)]
    format: Option<Format>,
    /// A trace of jobs that finished before the run, for policies that learn
    #[arg(long, value_name = "FILE")]
    history: Option<PathBuf>,
    /// Each job declares its true duration as its estimate
    #[arg(long)]
    pub oracle: bool,
    /// For jobs whose trace does not say: never, restart, checkpoint or freeze
    #[arg(long, value_name = "MODE", default_value = "checkpoint")]
    interrupt: Interrupt,
}

pub struct Workload {
    pub layout: Layout,
    pub trace: Trace,
    pub history: Trace,
}

impl Flags {
    /// The files that it reads.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        [&self.trace, &self.cluster].into_iter().chain(&self.history).map(PathBuf::as_path)
    }

    pub fn load(&self) -> Result<Workload> {
        let read = |path: &Path| {
            let trace = Trace::read(
                path,
                self.format,
                Assumptions { oracle: self.oracle, interrupt: self.interrupt },
            )?;
            trace.warnings.iter().for_each(|warning| complain("warning", warning));
            anyhow::Ok(trace)
        };
        Ok(Workload {
            layout: Layout::read(&self.cluster)?,
            trace: read(&self.trace)?,
            history: self.history.as_deref().map(read).transpose()?.unwrap_or_default(),
        })
    }
}
