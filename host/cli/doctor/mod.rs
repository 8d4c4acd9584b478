//! `hotberth doctor`. It only looks, so it can run beside a daemon.

mod configuration;
mod daemon;
mod machine;
mod slurm;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use serde::Serialize;

use super::ClientFlags;
use crate::backends::local::config::LocalConfig;
use crate::control::config::Config;
use crate::model::text::{count, one_line};

/// The configuration file that the systemd unit uses.
const SYSTEM_CONFIG: &str = "/etc/hotberth.toml";

#[derive(Args)]
pub struct Options {
    /// The configuration to check [default: the running daemon's, or for root /etc/hotberth.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Check what `hotberth slurm` needs, in place of this machine; run it as the user who will run that
    #[arg(long)]
    slurm: bool,
    #[command(flatten)]
    flags: ClientFlags,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Severity {
    Ok,
    /// Something is wrong, but jobs can still run.
    Warning,
    Problem,
}

#[derive(Serialize)]
struct Diagnostic {
    check: &'static str,
    verdict: Severity,
    /// For a warning or a problem, the message also says how to fix it.
    message: String,
}

#[derive(Default, Serialize)]
struct Diagnostics(Vec<Diagnostic>);

impl Diagnostics {
    fn ok(&mut self, check: &'static str, message: impl Into<String>) {
        self.0.push(Diagnostic { check, verdict: Severity::Ok, message: message.into() });
    }

    fn warning(&mut self, check: &'static str, message: impl Into<String>) {
        self.0.push(Diagnostic { check, verdict: Severity::Warning, message: message.into() });
    }

    fn problem(&mut self, check: &'static str, message: impl Into<String>) {
        self.0.push(Diagnostic { check, verdict: Severity::Problem, message: message.into() });
    }

    fn record(&mut self, check: &'static str, outcome: Result<String>) {
        match outcome {
            Ok(message) => self.ok(check, message),
            Err(error) => self.problem(check, format!("{error:#}")),
        }
    }

    fn count(&self, verdict: Severity) -> usize {
        self.0.iter().filter(|diagnostic| diagnostic.verdict == verdict).count()
    }
}

pub fn run(options: &Options) -> Result<()> {
    let diagnostics = match options.slurm {
        true => {
            slurm::run_checks(options.config.as_deref(), options.flags.connection.socket.clone())?
        }
        false => check_this_machine(options),
    };
    options.flags.print(&diagnostics, describe)?;
    let problems = diagnostics.count(Severity::Problem);
    ensure!(problems == 0, "found {} to fix", count(problems, "problem"));
    Ok(())
}

fn check_this_machine(options: &Options) -> Diagnostics {
    let mut diagnostics = Diagnostics::default();
    let given = options.config.as_deref().map(Config::read::<LocalConfig>);
    let configured = given.iter().flatten().find_map(|(config, _)| config.socket.clone());
    let socket = options.flags.connection.socket.clone().or(configured);
    let running = daemon::ask(socket.clone().unwrap_or_else(crate::api::paths::client_socket));

    // Another user's daemon has rights that this process lacks, and files that it cannot see.
    let own = running.as_ref().ok().filter(|daemon| daemon.is_own());
    if given.is_some() || running.is_err() || own.is_some() {
        let file = match own {
            Some(daemon) => daemon.about.config_file.as_ref().map(|file| file.as_path()),
            None => Some(Path::new(SYSTEM_CONFIG))
                .filter(|file| nix::unistd::geteuid().is_root() && file.exists()),
        };
        match given.or_else(|| file.map(Config::read)).unwrap_or_else(|| Ok(Default::default())) {
            Ok((config, mut local)) => {
                let mut config = Config { socket: socket.or(config.socket), ..config };
                own.filter(|_| options.config.is_none())
                    .inspect(|it| it.add_flags_to(&mut config, &mut local));
                configuration::run_checks(&config, &local, running.is_ok(), &mut diagnostics);
                machine::run_checks(&local, running.is_ok(), &mut diagnostics);
            }
            Err(error) => diagnostics.problem("configuration", format!("{error:#}")),
        }
    }
    daemon::run_checks(running, &mut diagnostics);
    diagnostics
}

fn describe(Diagnostics(diagnostics): &Diagnostics) -> String {
    let width = diagnostics.iter().map(|diagnostic| diagnostic.check.len()).max().unwrap_or(0);
    let lines = diagnostics.iter().flat_map(|Diagnostic { check, verdict, message }| {
        let verdict = match verdict {
            Severity::Ok => "ok",
            Severity::Warning => "warning",
            Severity::Problem => "PROBLEM",
        };
        let margins = [(verdict, *check)].into_iter().chain(std::iter::repeat(("", "")));
        margins.zip(message.lines()).map(move |((verdict, check), line)| {
            format!("{verdict:7}  {check:width$}  {}", one_line(line, 1_000))
        })
    });
    lines.collect::<Vec<_>>().join("\n")
}
