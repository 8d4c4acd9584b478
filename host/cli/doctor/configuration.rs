//! Checks that the users, files and addresses in the configuration exist and can be used.

use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::{AccessFlags, Group, User, access, geteuid};

use super::Diagnostics;
use crate::api::paths::{self, check_trusted};
use crate::backends::local::config::LocalConfig;
use crate::cli::loading;
use crate::control::config::Config;
use crate::control::{DEFAULT_POLICY, dashboard};
use crate::model::Mib;
use crate::sandbox::Setting;

/// Checkpoints have no size limit, and a full disk stops all launches.
const LITTLE_SPACE: Mib = Mib(1 << 10);

pub fn run_checks(
    config: &Config,
    local: &LocalConfig,
    is_running: bool,
    diagnostics: &mut Diagnostics,
) {
    let file = config.file.as_ref().map(|file| format!("{} is valid", file.path.display()));
    diagnostics
        .ok("configuration", file.unwrap_or("there is no file, so the defaults hold".into()));
    for name in unknown_accounts(config) {
        diagnostics.warning(
            "configuration",
            format!("`{name}` is not known here; correct it, and write a group as `@group`"),
        );
    }
    diagnostics.record("policies", policies(config));
    if let Some(existing) = state_dir(config, diagnostics) {
        checkpoints(&existing, diagnostics);
    }
    if !is_running {
        diagnostics.record("socket", socket(config));
        if let Some(address) = config.listen {
            let free = dashboard::listen(address, config.public);
            diagnostics.record("dashboard", free.map(|_| format!("{} is free", address.url())));
        }
        serving_address(local.serve.0, diagnostics);
    }
}

fn unknown_accounts(config: &Config) -> impl Iterator<Item = &String> {
    let members = config.tenants.iter().flat_map(|tenant| tenant.members.iter().flatten());
    let is_known = |name: &str| match name.strip_prefix('@') {
        Some(group) => Group::from_name(group).is_ok_and(|found| found.is_some()),
        None if name == "*" || name.parse::<u32>().is_ok() => true,
        None => User::from_name(name).is_ok_and(|found| found.is_some()),
    };
    config.admins.iter().chain(&config.urgent_users).chain(members).filter(move |it| !is_known(it))
}

pub fn policies(config: &Config) -> Result<String> {
    let mut files = Vec::new();
    if let Some(directory) = &config.policy_dir {
        check_trusted(directory).context("cannot use the policy directory")?;
        let entries = std::fs::read_dir(directory)
            .with_context(|| format!("cannot list the policy directory {}", directory.display()))?;
        files.extend(entries.flatten().map(|entry| entry.path()));
        files.retain(|file| file.extension().is_some_and(|extension| extension == "wasm"));
        files.iter().try_for_each(|file| check_trusted(file))?;
    }
    let name = config.policy.as_deref().unwrap_or(DEFAULT_POLICY);
    let settings = Setting::from_table(&config.parameters);
    loading::load(&loading::sandbox()?, name, &files, |it| it.configure(&settings))?;
    Ok(format!("`{name}`, the one to begin with, loads"))
}

/// Returns the state directory or its nearest existing ancestor, if it can be used.
pub fn state_dir(config: &Config, diagnostics: &mut Diagnostics) -> Option<PathBuf> {
    let find = || {
        let path = config.state_dir.clone().map_or_else(paths::state_dir, Ok)?;
        let existing = writable(&path, "state_dir")?;
        if path.exists() {
            check_trusted(&path)?;
        }
        let disk = nix::sys::statvfs::statvfs(&existing)?;
        let free = Mib::from_bytes(disk.blocks_available() * disk.fragment_size());
        anyhow::Ok((path, existing, free))
    };
    let (path, existing, free) =
        find().inspect_err(|error| diagnostics.problem("state", format!("{error:#}"))).ok()?;
    let shown = path.display();
    match free < LITTLE_SPACE {
        true => diagnostics.warning(
            "state",
            format!("{shown} has only {free} free; make room, or lower `keep_jobs`"),
        ),
        false => {
            diagnostics.ok("state", format!("{shown} can be used, with {} GiB free", free.0 >> 10))
        }
    }
    Some(existing)
}

fn checkpoints(existing: &Path, diagnostics: &mut Diagnostics) {
    let is_closed = |step: &&Path| step.metadata().is_ok_and(|found| found.mode() & 0o001 == 0);
    if let Some(closed) = existing.ancestors().find(is_closed).filter(|_| geteuid().is_root()) {
        diagnostics.warning(
            "state",
            format!(
                "other users' jobs cannot reach their checkpoints; run `chmod o+x {}`",
                closed.display()
            ),
        );
    }
}

fn socket(config: &Config) -> Result<String> {
    let path = config.socket.clone().map_or_else(paths::own_socket, Ok)?;
    writable(path.parent().unwrap_or(&path), "socket")?;
    Ok(format!("{} can be made", path.display()))
}

/// Checks that `path` can be written, and returns it or its nearest existing ancestor.
fn writable(path: &Path, key: &str) -> Result<PathBuf> {
    let path = std::env::current_dir().unwrap_or_default().join(path);
    let existing = path.ancestors().find(|step| step.exists()).unwrap_or(&path);
    ensure!(existing.is_dir(), "{} is not a directory; set another `{key}`", existing.display());
    access(existing, AccessFlags::W_OK | AccessFlags::X_OK).with_context(|| {
        format!("cannot write to {}; `chown` it, or set another `{key}`", existing.display())
    })?;
    Ok(existing.into())
}

fn serving_address(address: SocketAddr, diagnostics: &mut Diagnostics) {
    if let Err(error) = TcpListener::bind(address) {
        let message = format!("no service could be added on {address} ({error}); set `serve`");
        diagnostics.warning("serving", message);
    }
}
