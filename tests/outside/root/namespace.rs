//! Gives a daemon mounts and a network of its own, so that tests change nothing on the machine.

use std::process::Command;

use crate::support::{Daemon, PROGRAM};

/// `mounts` is a shell script, run in the daemon's directory. The daemon also inherits an open file,
/// which its jobs must not.
pub fn start(daemon: &mut Daemon, mounts: &str) {
    assert!(nix::unistd::geteuid().is_root(), "this test must be run as root");
    let script = format!("{mounts}\nexec \"$0\" daemon --config config.toml 9< config.toml");
    let mut command = Command::new("unshare");
    command.args(["--mount", "--net", "sh", "-ec", &script, PROGRAM]).current_dir(daemon.path(""));
    daemon.start_with(command);
}

/// A path as the daemon sees it.
pub fn inside(daemon: &Daemon, name: &str) -> std::path::PathBuf {
    format!("/proc/{}/root{}", daemon.pid(), daemon.path(name).display()).into()
}
