//! Checks what `hotberth slurm` needs.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{Diagnostics, configuration, daemon};
use crate::api::paths::client_socket;
use crate::backends::slurm::{Finding, SlurmConfig, examine};
use crate::control::config::Config;

pub fn run_checks(file: Option<&Path>, socket: Option<PathBuf>) -> Result<Diagnostics> {
    let mut diagnostics = Diagnostics::default();
    let (config, own): (Config, SlurmConfig) = match file.map(Config::read).transpose() {
        Ok(read) => read.unwrap_or_default(),
        Err(error) => {
            diagnostics.problem("configuration", format!("{error:#}"));
            return Ok(diagnostics);
        }
    };
    diagnostics.record("policies", configuration::policies(&config));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let findings = match runtime.block_on(examine(&own)) {
        Ok((_, findings)) => findings,
        Err(error) => vec![("Slurm", Finding::Problem(format!("{error:#}")))],
    };
    for (check, finding) in findings {
        match finding {
            Finding::Fine(message) => diagnostics.ok(check, message),
            Finding::Warning(message) => diagnostics.warning(check, message),
            Finding::Problem(message) => diagnostics.problem(check, message),
        }
    }
    let running = daemon::ask(socket.or(config.socket.clone()).unwrap_or_else(client_socket));
    // One that runs has shown that it can use its state directory, which may be another user's.
    match daemon::check_answer(running, &mut diagnostics) {
        Some(running) => running.check_policies(&mut diagnostics),
        None => _ = configuration::state_dir(&config, &mut diagnostics),
    }
    Ok(diagnostics)
}
