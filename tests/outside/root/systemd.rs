//! The unit file, as systemd reads it.

use std::process::Command;

use crate::support::{PROGRAM, repository};

#[test]
fn systemd_finds_no_fault_with_the_unit() {
    let unit = std::fs::read_to_string(repository("packaging/hotberth.service")).unwrap();
    let verify = |unit: &str| {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("hotberth.service");
        std::fs::write(&path, unit.replace("/usr/local/bin/hotberth", PROGRAM)).unwrap();
        let output = Command::new("systemd-analyze").arg("verify").arg(path).output().unwrap();
        // It also remarks on the machine's own units, and succeeds in spite of a bad setting.
        let remarks = String::from_utf8_lossy(&output.stderr).into_owned();
        output.status.success() && !remarks.contains("hotberth.service")
    };
    assert!(verify(&unit));
    assert!(!verify(&unit.replace("KillMode=process", "KillMode=misspelt")));
}
