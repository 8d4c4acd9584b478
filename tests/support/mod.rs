//! What the tests and benchmarks share.

mod author_dir;
mod chat;
mod daemon;
mod flaws;
mod forecast;
mod frontend;
mod pretend;
mod prometheus;
mod site;
mod stub;
mod terminal;
mod traffic;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::{Duration, Instant};

pub use author_dir::AuthorDir;
pub use chat::{Chat, chat_server};
pub use daemon::Daemon;
pub use flaws::check_catches;
pub use forecast::{earlier_run, forecast, training};
pub use frontend::{ANY_PORT, Frontend, emulated};
use hotberth::sandbox::{Options, Sandbox};
pub use pretend::PretendCluster;
pub use prometheus::Prometheus;
pub use site::{HOSTILE, LISTEN, Site};
pub use stub::Stub;
pub use terminal::Terminal;
pub use traffic::Traffic;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_hotberth");

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The path of a policy that exists for tests.
pub fn component(name: &str) -> String {
    repository(&format!("tests/components/{name}.wasm")).display().to_string()
}

/// Public data that is not ours to commit.
pub fn shared(path: &str) -> PathBuf {
    let path = repository("../shared").join(path);
    assert!(path.exists(), "this needs {}, which is not part of the repository", path.display());
    path
}

/// Reads one of the files of measurements from an H100.
pub fn h100_rows(name: &str) -> impl Iterator<Item = BTreeMap<String, String>> + use<> {
    let path = repository("examples/h100").join(name);
    let rows = csv::Reader::from_path(path).expect("it is readable").into_deserialize();
    rows.map(|row| row.expect("it is CSV"))
}

/// A number from the environment, with which a test can be made to run for longer.
pub fn variable(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect("it is a whole number"))
}

/// Spares each test the compiling of the same few components.
pub fn code_cache() -> PathBuf {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("hotberth/code");
    std::fs::create_dir_all(&directory).expect("the target directory is writable");
    directory
}

pub fn sandbox() -> Sandbox {
    Sandbox::new(&Options { cache_dir: Some(code_cache()), backstop: None })
        .expect("the sandbox starts")
}

pub fn hotberth(arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
    let mut command = Command::new(PROGRAM);
    command
        .args(arguments)
        .env_remove("HOTBERTH_SOCKET")
        .env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"));
    command
}

/// Returns what it printed.
#[track_caller]
pub fn succeeds(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().expect("the command starts");
    assert!(
        status.success(),
        "{:?} failed: {}",
        command.get_args(),
        String::from_utf8_lossy(&stderr)
    );
    String::from_utf8_lossy(&stdout).trim_end().into()
}

/// Checks that it fails with an error, not a panic, that holds some text.
#[track_caller]
pub fn fails(command: &mut Command, expected: &str) {
    let output = command.output().expect("the command starts");
    assert!(
        matches!(output.status.code(), Some(1 | 2)),
        "{:?} gave {output:?}",
        command.get_args()
    );
    assert_contains(&String::from_utf8_lossy(&output.stderr), expected);
}

#[track_caller]
pub fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "expected `{expected}` in:\n{text}");
}

/// Waits for a condition, far longer than it should take.
#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(90), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// As `ps` shows it; none once the process has ended.
pub fn process_state(pid: u32) -> Option<char> {
    let stat = procfs::process::Process::new(pid as i32).and_then(|process| process.stat());
    stat.ok().map(|stat| stat.state).filter(|&state| state != 'Z')
}

/// A process of the test's own, which does nothing until it is dropped.
pub struct Bystander(std::process::Child);

impl Bystander {
    pub fn start() -> Self {
        Self(Command::new("cat").stdin(std::process::Stdio::piped()).spawn().expect("cat starts"))
    }

    /// The kernel knows it by this name, as if that were its program's.
    pub fn named(name: &str) -> Self {
        let mut shell = Command::new("sh");
        shell.args(["-c", "printf \"$0\" > /proc/$$/comm; read line", name]);
        let process = Self(shell.stdin(std::process::Stdio::piped()).spawn().expect("sh starts"));
        let path = format!("/proc/{}/comm", process.pid());
        until("it has its name", || {
            std::fs::read_to_string(&path).is_ok_and(|short| name.starts_with(short.trim_end()))
        });
        process
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }
}

impl Drop for Bystander {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
