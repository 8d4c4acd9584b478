//! What an admin sets up once: `doctor`, completions, the service manager and the log.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use hotberth::api::State;
use serde_json::Value;

use crate::support::{Daemon, Stub, assert_contains, component, hotberth, succeeds, until};

/// Whether it succeeded, and each finding as `verdict check: message`.
fn doctor(daemon: &Daemon, flags: &str) -> (bool, String) {
    let mut command = daemon.cli(&format!("doctor --json {flags}"));
    let output = command.env("LD_LIBRARY_PATH", daemon.path("driver")).output().unwrap();
    let findings: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    let lines = findings.iter().map(|finding| {
        let [verdict, check, message] =
            ["verdict", "check", "message"].map(|key| finding[key].as_str().unwrap());
        format!("{verdict} {check}: {message}\n")
    });
    (output.status.success(), lines.collect())
}

#[test]
fn doctor_passes_a_sound_machine_before_and_after_the_start() {
    let mut daemon = Daemon::prepare("admins = ['root', '@root', 'no-such-user']");
    Stub::install(&daemon.path("driver"), &Stub::cards(2));
    let (passed, findings) = doctor(&daemon, "--config config.toml");
    assert!(passed, "{findings}");
    for expected in ["ok driver: it answers, with 2 ×", "ok freezing", "warning daemon: no daemon"]
    {
        assert_contains(&findings, expected);
    }
    assert_eq!(findings.matches("is not known here").count(), 1, "{findings}");
    assert_eq!(std::fs::read_dir(daemon.path("state")).unwrap().count(), 1, "it changes nothing");

    daemon.start();
    let (passed, findings) = doctor(&daemon, "");
    assert!(passed, "{findings}");
    for expected in ["config.toml is valid", "2 of 2 GPUs", "`fifo` is the job policy"] {
        assert_contains(&findings, expected);
    }
}

#[test]
fn doctor_says_what_to_fix() {
    let cases = [
        ("nvml_library = './absent.so'", "--virtual-gpus 4"),
        ("virtual_gpu = 1", "unknown field `virtual_gpu`"),
        ("virtual_gpus = 1\npolicy = 'fiof'", "did you mean `fifo`?"),
        ("virtual_gpus = 1\n[parameters]\nspeed = 1", "cannot use policy `fifo`"),
        ("virtual_gpus = 1\nlisten = '0.0.0.0:0'", "give --public"),
        ("virtual_gpus = 1\ncgroup = 'state'", "unset `cgroup`"),
        ("virtual_gpus = 1\nnetwork_interface = 'absent0'", "`ip link` lists them"),
    ];
    for (config, way_out) in cases {
        let (passed, findings) = doctor(&Daemon::prepare(config), "--config config.toml");
        assert!(!passed, "{findings}");
        assert_contains(&findings, way_out);
    }
    let daemon = Daemon::prepare("virtual_gpus = 1");
    for name in ["state", "policies"] {
        std::fs::set_permissions(daemon.path(name), PermissionsExt::from_mode(0o777)).unwrap();
    }
    let (passed, findings) = doctor(&daemon, "--config config.toml");
    assert!(!passed && findings.matches("chmod go-w").count() == 2, "{findings}");
}

#[test]
fn doctor_reports_what_a_running_daemon_has_met_with() {
    let (daemon, stub) = Daemon::with_stub(&Stub::cards(2), "");
    daemon.run(&format!("policy use {} --set fault=trap", component("faulty")));
    daemon.await_state(daemon.submit("--name trigger", "true"), State::Completed);
    stub.add("fail GPU-1 * 15");
    until("the GPU is lost", || daemon.run("gpus").contains("lost"));
    let (passed, findings) = doctor(&daemon, "");
    assert!(!passed);
    assert_contains(&findings, "problem GPUs: GPU 1 is lost");
    assert_contains(&findings, "warning policy: `faulty` was ejected");
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = succeeds(&mut hotberth(["completions", "bash"]));
    let complete = |words: &str| {
        let ask = "COMP_WORDS=(hotberth \"$@\"); COMP_CWORD=$#
            _hotberth hotberth \"${COMP_WORDS[-1]}\" \"${COMP_WORDS[-2]}\"; echo \"${COMPREPLY[*]}\"";
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("{script}\n{ask}")).unwrap();
        succeeds(Command::new("bash").arg(file.path()).args(words.split(' ')))
    };
    assert_eq!(complete("su"), "submit", "and not `supervise`");
    assert_eq!(complete("policy roll"), "rollback");
    assert_eq!(complete("daemon --log-format j"), "json");
    for shell in ["zsh", "fish", "elvish", "powershell"] {
        assert_contains(&succeeds(&mut hotberth(["completions", shell])), "virtual-gpus");
    }
}

#[test]
fn the_service_manager_is_told_when_the_daemon_is_ready() {
    let mut daemon = Daemon::prepare("virtual_gpus = 1");
    let manager = UnixDatagram::bind(daemon.path("manager")).unwrap();
    let mut command = daemon.daemon_command();
    command.env("NOTIFY_SOCKET", daemon.path("manager"));
    daemon.start_with(command);
    manager.set_nonblocking(true).unwrap();
    let mut message = [0; 7];
    until("it has said so", || manager.recv(&mut message).is_ok());
    assert_eq!(&message, b"READY=1");
}

#[test]
fn every_line_of_a_json_log_is_json() {
    let daemon = Daemon::with_virtual_gpus(1, "log_format = 'json'");
    daemon.await_state(daemon.submit_hostile("exit 3"), State::Failed);
    let second = daemon.daemon_command().output().unwrap();
    assert!(!second.status.success());

    let log = daemon.read("daemon.log") + &String::from_utf8(second.stderr).unwrap();
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let submitted = lines.iter().find(|line| line["message"] == "submitted").unwrap();
    assert_eq!([&submitted["level"], &submitted["job"]], ["INFO", "1"]);
    assert!(submitted["timestamp"].is_string());
    assert_contains(lines.last().unwrap()["message"].as_str().unwrap(), "another daemon");
}

#[test]
fn a_name_cannot_forge_a_line_of_the_text_log() {
    let tenant = r#"tenants = [{ name = "a\u001b[2J\rb\nforged", interrupt = "freeze" }]"#;
    let log = Daemon::with_virtual_gpus(1, tenant).read("daemon.log");
    assert_contains(&log, "b\n    forged");
    assert!(!log.contains(['\x1b', '\r']), "{log:?}");
}

/// A comment on a group of flags would replace it.
#[test]
fn each_commands_help_begins_with_its_summary() {
    let overview = succeeds(&mut hotberth(["--help"]));
    let listed = overview.lines().skip_while(|line| *line != "Commands:").skip(1);
    let listed = listed.take_while(|line| !line.trim_start().starts_with("help "));
    let commands: Vec<_> =
        listed.filter_map(|line| line.strip_prefix("  ")?.split_once(' ')).collect();
    assert!(commands.len() > 20, "{overview}");
    for (name, summary) in commands.into_iter().filter(|(name, _)| !name.is_empty()) {
        let first_words = &summary.trim_start()[..9];
        assert!(succeeds(&mut hotberth([name, "-h"])).starts_with(first_words), "{name}");
    }
}

#[test]
#[cfg(not(feature = "kubernetes"))]
fn a_build_without_kubernetes_says_how_to_get_it() {
    let mut command = crate::support::hotberth(["kubernetes", "--kubeconfig", "missing"]);
    crate::support::fails(&mut command, "--features kubernetes");
}
