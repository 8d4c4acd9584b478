//! `hotberth demo`

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::{assert_contains, hotberth, succeeds, until};

fn assert_nothing_left(temporary: &Path) {
    assert_eq!(temporary.read_dir().unwrap().count(), 0);
    let is_ours = |process: &procfs::process::Process| {
        process.environ().is_ok_and(|variables| {
            variables.get(std::ffi::OsStr::new("TMPDIR")).is_some_and(|value| value == temporary)
        })
    };
    until("its processes are gone", || {
        !procfs::process::all_processes().unwrap().flatten().any(|process| is_ours(&process))
    });
}

#[test]
fn it_swaps_recovers_compares_and_cleans_up() {
    let temporary = tempfile::tempdir().unwrap();
    let shown = succeeds(hotberth(["demo"]).env("TMPDIR", temporary.path()));
    for expected in [
        "sjf: shortest in line",
        "ago: it ran out of fuel",
        "MEAN COMPLETION",
        "hotberth submit --gpus 1",
    ] {
        assert_contains(&shown, expected);
    }
    assert_nothing_left(temporary.path());
}

#[test]
fn it_cleans_up_when_interrupted() {
    let temporary = tempfile::tempdir().unwrap();
    let mut demo = hotberth(["demo"])
        .env("TMPDIR", temporary.path())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(demo.stdout.take().unwrap()).lines();
    lines.find(|line| line.as_ref().unwrap().contains("$ hotberth jobs")).unwrap().unwrap();
    kill(Pid::from_raw(demo.id() as i32), Signal::SIGINT).unwrap();
    assert_eq!(demo.wait().unwrap().code(), Some(1));
    assert_nothing_left(temporary.path());
}
