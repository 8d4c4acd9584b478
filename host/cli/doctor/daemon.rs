//! Checks a running daemon through its API.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};

use super::Diagnostics;
use crate::api::client::{Client, Unreachable};
use crate::api::{self, Cluster, PolicyStatus};
use crate::backends::local::config::LocalConfig;
use crate::control::config::Config;
use crate::model::text::count;
use crate::model::{Health, Span, Time};

const ANSWER_TIME: Duration = Duration::from_secs(10);
/// Older ejections have presumably been dealt with.
const RECENT: Span = Span::DAY;

pub struct DaemonStatus {
    pub about: api::Daemon,
    cluster: Cluster,
    policy: PolicyStatus,
}

impl DaemonStatus {
    pub fn is_own(&self) -> bool {
        self.about.uid == nix::unistd::geteuid().as_raw()
    }

    pub fn check_policies(&self, diagnostics: &mut Diagnostics) {
        for status in [&self.policy].into_iter().chain(self.policy.serving.as_deref()) {
            active_policy(status, self.cluster.now_s, diagnostics);
        }
    }

    /// Overrides `config` with the daemon's command-line flags, as far as its API reveals them.
    pub fn add_flags_to(&self, config: &mut Config, local: &mut LocalConfig) {
        let gpus = &self.cluster.gpus;
        config.state_dir = Some(self.about.state_dir.as_path().into());
        local.virtual_gpus = gpus.iter().all(|gpu| gpu.is_virtual).then_some(gpus.len() as u32);
    }
}

pub fn ask(socket: PathBuf) -> Result<DaemonStatus> {
    let ask = move || {
        let client = Client::new(&socket)?;
        Ok(DaemonStatus {
            about: client.get("/v1/daemon")?,
            cluster: client.get("/v1/cluster")?,
            policy: client.get("/v1/policy")?,
        })
    };
    let (answer, answered) = std::sync::mpsc::channel();
    // Sending fails only once the time limit has passed and nobody listens.
    std::thread::spawn(move || _ = answer.send(ask()));
    let silent = "it does not answer; read its log and restart it, which running jobs survive";
    answered.recv_timeout(ANSWER_TIME).ok().context(silent)?
}

/// Checks the daemon of one machine.
pub fn run_checks(running: Result<DaemonStatus>, diagnostics: &mut Diagnostics) {
    let Some(running) = check_answer(running, diagnostics) else { return };
    unit(running.about.pid, diagnostics);
    gpus(&running.cluster.gpus, diagnostics);
    if let api::Nodes::One(node) = &running.cluster.nodes {
        let why = node.unfenced_because.as_deref().unwrap_or("this daemon is too old; restart it");
        super::machine::fence(Some(why).filter(|_| !node.fenced), diagnostics);
    }
    running.check_policies(diagnostics);
}

/// Says whether a daemon of any back end runs, and returns its status if so.
pub fn check_answer(
    running: Result<DaemonStatus>,
    diagnostics: &mut Diagnostics,
) -> Option<DaemonStatus> {
    let running = match running {
        Ok(running) => running,
        // A missing daemon is only a warning, since users check a machine before the first start.
        Err(error) if matches!(error.downcast_ref(), Some(Unreachable::Absent(_))) => {
            diagnostics.warning("daemon", error.to_string());
            return None;
        }
        Err(error) => {
            diagnostics.problem("daemon", format!("{error:#}"));
            return None;
        }
    };
    let api::Daemon { version, pid, dashboard_url, .. } = &running.about;
    match env!("CARGO_PKG_VERSION") {
        own if own == version => {
            diagnostics.ok("daemon", format!("{version} runs as process {pid}"))
        }
        own => diagnostics.warning(
            "daemon",
            format!("it is {version} and this program is {own}; restart it, which jobs survive"),
        ),
    }
    dashboard_url.iter().for_each(|url| diagnostics.ok("dashboard", url));
    Some(running)
}

fn gpus(gpus: &[api::Gpu], diagnostics: &mut Diagnostics) {
    let ready = gpus.iter().filter(|gpu| gpu.health == Health::Ready).count();
    let kind = if gpus.iter().any(|gpu| gpu.is_virtual) { "virtual GPU" } else { "GPU" };
    if ready > 0 {
        diagnostics.ok("GPUs", format!("{ready} of {} in good health", count(gpus.len(), kind)));
    }
    for api::Gpu { index, health, uuid, .. } in gpus {
        match health {
            Health::Ready => {}
            Health::Lost { .. } => diagnostics.problem(
                "GPUs",
                format!("GPU {index} is {health}; check `nvidia-smi` and `dmesg`"),
            ),
            Health::Faulty { .. } => diagnostics.problem(
                "GPUs",
                format!(
                    "GPU {index} is {health}; check `dmesg`, then reset it while the daemon is stopped, \
                     or run `hotberth gpus --ignore {index}`"
                ),
            ),
            Health::Prohibited => diagnostics.warning(
                "GPUs",
                format!("GPU {index} is {health}; run `nvidia-smi -i {uuid} -c DEFAULT` to use it"),
            ),
            _ => diagnostics.warning(
                "GPUs",
                format!("GPU {index} is {health}; wait, or run `hotberth gpus --ignore {index}`"),
            ),
        }
    }
}

fn active_policy(status: &PolicyStatus, now: Time, diagnostics: &mut Diagnostics) {
    let (name, world) = (&status.active.identity.name, status.world);
    match status.active.source.as_str() {
        "native" => diagnostics.problem(
            "policy",
            format!("only the built-in fallback is left as {world} policy; choose one with `hotberth policy use`"),
        ),
        _ => diagnostics.ok("policy", format!("`{name}` is the {world} policy")),
    }
    if let Some(ejection) = status.ejections.first().filter(|it| now - it.at < RECENT) {
        let (name, ago, fault) = (&ejection.name, now - ejection.at, &ejection.fault);
        let message =
            format!("`{name}` was ejected {ago} ago: {fault}\nsee `hotberth policy status`");
        diagnostics.warning("policy", message);
    }
    for warning in &status.warnings {
        diagnostics.warning("policy", format!("`{name}` has a warning: {}", warning.message));
    }
    if let Some(refusal) = &status.refusal {
        diagnostics.warning("policy", format!("the last swap was refused: {refusal}"));
    }
}

/// Checks the daemon's unit, because with systemd's defaults a restart would kill every job.
fn unit(pid: u32, diagnostics: &mut Diagnostics) {
    let cgroups = std::fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
    let Some((manager, unit)) = service_in(&cgroups) else { return };
    let properties = "--property=MainPID,KillMode,Delegate";
    let shown = Command::new("systemctl").args([manager, "show", properties, "--", unit]).output();
    let shown = String::from_utf8(shown.map(|it| it.stdout).unwrap_or_default());
    check_unit(unit, pid, &shown.unwrap_or_default(), diagnostics);
}

fn service_in(cgroups: &str) -> Option<(&'static str, &str)> {
    let mut steps = cgroups.lines().last()?.rsplit('/').filter(|step| step.ends_with(".service"));
    let unit = steps.next()?;
    Some((if steps.next().is_some() { "--user" } else { "--system" }, unit))
}

fn check_unit(unit: &str, pid: u32, properties: &str, diagnostics: &mut Diagnostics) {
    let has = |property: &str| properties.lines().any(|line| line == property);
    // If the daemon is not the main process, it was only started from a shell within the service.
    if !has(&format!("MainPID={pid}")) {
        return;
    }
    let remedy = |setting| format!("set `{setting}` with `systemctl edit {unit}`");
    match has("KillMode=process") {
        true => diagnostics.ok("systemd", format!("jobs survive a restart of {unit}")),
        false => diagnostics.problem(
            "systemd",
            format!("a restart would kill every job; {}", remedy("KillMode=process")),
        ),
    }
    if !has("Delegate=yes") {
        let message = format!("jobs' cgroups are not the daemon's own; {}", remedy("Delegate=yes"));
        diagnostics.warning("systemd", message);
    }
}

#[cfg(test)]
mod tests {
    use super::super::Severity;
    use super::*;

    #[test]
    fn the_innermost_service_is_the_unit() {
        let user = "0::/user.slice/user-7.slice/user@7.service/app.slice/h.service\n";
        assert_eq!(service_in(user), Some(("--user", "h.service")));
        assert_eq!(service_in("0::/system.slice/h.service/main"), Some(("--system", "h.service")));
        assert_eq!(service_in("0::/user.slice/user-7.slice/session-1.scope"), None);
    }

    #[test]
    fn a_unit_that_would_kill_jobs_is_a_problem() {
        let counts = |properties| {
            let mut diagnostics = Diagnostics::default();
            check_unit("h.service", 7, properties, &mut diagnostics);
            [Severity::Ok, Severity::Warning, Severity::Problem]
                .map(|verdict| diagnostics.count(verdict))
        };
        assert_eq!(counts("MainPID=7\nKillMode=process\nDelegate=yes\n"), [1, 0, 0]);
        assert_eq!(counts("MainPID=7\nKillMode=control-group\nDelegate=no\n"), [0, 1, 1]);
        assert_eq!(counts("MainPID=70\nKillMode=control-group\nDelegate=no\n"), [0, 0, 0]);
    }
}
