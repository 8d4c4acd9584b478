//! A program that runs until it is dropped.

use std::fs::{self, OpenOptions};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const LINES_SHOWN: usize = 30;

pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    /// The kernel kills it when this thread ends, even if the tests are killed.
    pub fn start(program: impl AsRef<Path>, arguments: &str, directory: &Path, log: &str) -> Self {
        let log = directory.join(format!("{log}.log"));
        let file = || {
            OpenOptions::new()
                .create(true)
                .append(true)
                .open(&log)
                .expect("the directory is writable")
        };
        let mut command = Command::new("setpriv");
        command
            .args(["--pdeathsig", "KILL"])
            .arg(program.as_ref())
            .args(arguments.split_whitespace());
        let child = command.current_dir(directory).stdout(file()).stderr(file()).spawn();
        Self { child: child.expect("setpriv is installed"), log }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).expect("the process is ours");
    }

    pub fn exit(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("the process is ours")
    }

    #[track_caller]
    pub fn assert_alive(&mut self) {
        assert_eq!(self.exit(), None, "the writer of {} has ended", self.log.display());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> =
                log.lines().map(|line| &line[..line.floor_char_boundary(300)]).collect();
            let last = &lines[lines.len().saturating_sub(LINES_SHOWN)..];
            eprintln!("---- {}\n{}", self.log.display(), last.join("\n"));
        }
    }
}
