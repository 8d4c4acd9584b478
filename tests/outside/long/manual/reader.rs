//! Someone who types the manual's commands, with a directory, a home and a daemon of their own.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use hotberth::api::{Job, State};
use hotberth::backends::local::replica_tag::ReplicaTag;
use nix::sys::signal::Signal;

use super::curl;
use crate::support::{ANY_PORT, Daemon, PROGRAM, Terminal, repository, until};

/// The machine's programs that are in the reader's `PATH`. So a new block cannot reach `sudo`,
/// `cargo` or `systemctl`, even if root runs the tests.
const TOOLS: &str =
    "awk bash cat cp cut grep gzip head ls mkdir mv sed sh sleep sort tail tr true wc";

/// A command with one of these would reach beyond the reader's directory and daemon.
const OUT_OF_BOUNDS: &str = "/etc/ /run/ /usr/ /var/ oci:// --listen --serve --socket --state-dir";

/// These start a scheduler, which as root keeps its state in the machine's directories.
const SCHEDULERS: [&str; 3] = ["daemon", "kubernetes", "slurm"];

/// Each command has a shell of its own, which takes over the variables and directory of the last.
const PRELUDE: &str = r#"
set -a -e -o pipefail
. ~/.variables
cd "$PWD"
trap 'export -p > ~/.variables' EXIT
"#;

pub struct Reader {
    pub daemon: Daemon,
    /// Whether the next command is one that a job runs.
    pub is_in_a_job: bool,
}

impl Reader {
    pub fn start() -> Self {
        // The pages ask for more cores than the test's machine may have.
        let config = format!("{ANY_PORT}cpus = 64");
        let reader = Self { daemon: Daemon::with_virtual_gpus(4, &config), is_in_a_job: false };
        for directory in ["bin", "home", "tmp", "work"] {
            fs::create_dir(reader.daemon.path(directory)).unwrap();
        }
        let tools = TOOLS.split(' ').map(|name| (name, find_program(name)));
        for (name, program) in tools.chain([("hotberth", PROGRAM.into())]) {
            symlink(program, reader.daemon.path("bin").join(name)).unwrap();
        }
        symlink(repository("examples"), reader.path("examples")).unwrap();
        reader.daemon.write("home/.variables", "");
        // The reader leaves any interactive shell at once.
        reader.daemon.write("home/.bashrc", "exit 0\n");
        reader
    }

    /// A path in the directory where the commands run.
    pub fn path(&self, name: &str) -> PathBuf {
        self.daemon.path("work").join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        self.daemon.write(&format!("work/{name}"), bytes);
    }

    pub fn write_script(&self, name: &str, script: &str) {
        self.write(name, format!("#!/bin/sh\nset -e\n{script}\n"));
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(0o755)).unwrap();
    }

    /// Puts a shell script in `PATH`, in place of a program that the tests do not require.
    pub fn stand_in(&self, program: &str, script: &str) {
        self.write_script(&format!("../bin/{program}"), script);
    }

    /// Runs a command in a terminal, checks that it succeeds, and returns what it printed.
    pub fn type_in(&mut self, command: &str) -> String {
        self.assert_in_bounds(command);
        if let Some(flags) = command.strip_prefix("hotberth daemon") {
            self.restart_daemon(flags);
            return String::new();
        }
        if command.starts_with("curl ") {
            return curl::run(&self.daemon, command);
        }
        let command = match std::mem::take(&mut self.is_in_a_job) {
            true => &format!("hotberth run -- bash -c '{}'", command.replace('\'', r"'\''")),
            false => command,
        };
        let mut terminal = Terminal::run(self.shell(command));
        let (status, printed) = (terminal.await_exit(), terminal.take_screen());
        assert!(status.success(), "`{command}` ended with {status}:\n{printed}");
        printed
    }

    /// Lets the jobs finish, and checks that none has failed.
    pub fn await_jobs(&self) {
        self.release_jobs();
        until("only servers' replicas are left", || {
            let jobs: Vec<Job> = self.daemon.client.get("/v1/jobs").unwrap();
            jobs.iter().all(|job| ReplicaTag::of(&job.request).is_some())
        });
        let jobs: Vec<Job> = serde_json::from_str(&self.daemon.run("jobs --all --json")).unwrap();
        if let Some(Job { id, reason, .. }) = jobs.iter().find(|job| job.state == State::Failed) {
            let log = self.daemon.run(&format!("logs {}", id.0));
            panic!("job {} failed, because {reason:?}:\n{log}", id.0);
        }
    }

    /// Keeps the fixtures' programs from ending.
    pub fn hold_jobs(&self) {
        self.daemon.write("home/hold", "");
    }

    pub fn release_jobs(&self) {
        if self.daemon.path("home/hold").exists() {
            fs::remove_file(self.daemon.path("home/hold")).unwrap();
        }
    }

    fn shell(&self, command: &str) -> Command {
        let mut shell = Command::new(self.daemon.path("bin/bash"));
        shell.args(["-c", &format!("{PRELUDE}{command}")]).current_dir(self.path("")).env_clear();
        shell.env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"));
        for (variable, name) in [
            ("HOME", "home"),
            ("HOTBERTH_SOCKET", "socket"),
            ("PATH", "bin"),
            ("SHELL", "bin/bash"),
            ("TMPDIR", "tmp"),
        ] {
            shell.env(variable, self.daemon.path(name));
        }
        shell
    }

    /// The page's daemon takes the place of the one that ran so far. The configuration file gives
    /// it virtual GPUs, and keeps its socket and its state private.
    fn restart_daemon(&mut self, flags: &str) {
        let flags = flags.trim_end_matches('&');
        let command = self.shell(&format!("exec hotberth daemon --config ~/../config.toml{flags}"));
        self.daemon.stop(Signal::SIGTERM);
        self.daemon.start_with(command);
    }

    fn assert_in_bounds(&self, command: &str) {
        let own = self.daemon.path("").display().to_string();
        let rest = command.replace(&own, "").replace("--listen 127.0.0.1:0", "");
        let rest = rest.strip_prefix("hotberth daemon").unwrap_or(&rest);
        let words = Vec::from_iter(rest.split_whitespace());
        let starts_a_scheduler =
            words.windows(2).any(|pair| pair[0] == "hotberth" && SCHEDULERS.contains(&pair[1]));
        assert!(
            !starts_a_scheduler && !OUT_OF_BOUNDS.split(' ').any(|piece| rest.contains(piece)),
            "`{command}` was not run, because it would reach beyond the test's directory"
        );
    }
}

fn find_program(name: &str) -> PathBuf {
    let path = env::var_os("PATH").unwrap();
    let mut places = env::split_paths(&path).map(|directory| directory.join(name));
    places.find(|place| place.is_file()).unwrap_or_else(|| panic!("this needs `{name}`"))
}
