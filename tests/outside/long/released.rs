//! The two promises of `docs/compatibility.md`, against what each release has left in `tests/released`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use hotberth::api::{Job, State, Usage};
use hotberth::backends::local::node::protocol::{Order, Report};
use hotberth::model::{Mib, Span};
use serde_json::{Value, json};

use crate::support::{Daemon, assert_contains, fails, hotberth, repository, succeeds, until};

fn releases() -> Vec<PathBuf> {
    let entries = repository("tests/released").read_dir().unwrap().map(|it| it.unwrap().path());
    let releases: Vec<_> = entries.filter(|path| path.join("state").is_dir()).collect();
    assert!(!releases.is_empty());
    releases
}

/// Not started yet. Its jobs become this user's, so that they can run.
fn daemon_on_a_copy_of(release: &Path) -> Daemon {
    let daemon = Daemon::prepare(
        &fs::read_to_string(release.join("config.toml")).unwrap().replace("sample_every", "#"),
    );
    let mut copy = Command::new("cp");
    succeeds(
        copy.args(["-R", "--no-preserve=mode", "state", "service.toml", "trace.csv"])
            .arg(daemon.path(""))
            .current_dir(release),
    );
    let own = "UPDATE programs SET account = json_set(account, '$.uid', ?1)";
    database(&daemon).execute(own, [nix::unistd::geteuid().as_raw()]).unwrap();
    daemon
}

fn database(daemon: &Daemon) -> rusqlite::Connection {
    rusqlite::Connection::open(daemon.path("state/hotberth.db")).unwrap()
}

fn read_answers(file: &Path) -> BTreeMap<String, Value> {
    serde_json::from_slice(&fs::read(file).unwrap()).unwrap()
}

/// A route, or a command.
fn ask(daemon: &Daemon, question: &str) -> Value {
    match question.starts_with('/') {
        true => daemon.client.get(question).unwrap(),
        false => serde_json::from_str(&daemon.run(&format!("{question} --json"))).unwrap(),
    }
}

/// An answer may gain fields and rows. Unless `is_exact`, its values may differ too, but not their types.
fn assert_covers(now: &Value, then: &Value, is_exact: bool, place: &str) {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            for (key, then) in then {
                let now = now.get(key).unwrap_or_else(|| panic!("{place}.{key} has gone"));
                // A reason is text for people.
                assert_covers(now, then, is_exact && key != "reason", &format!("{place}.{key}"));
            }
        }
        (Value::Array(now), Value::Array(then)) => {
            assert!(!is_exact || now.len() == then.len(), "{place} has another length");
            now.iter().zip(then).for_each(|(now, then)| assert_covers(now, then, is_exact, place));
        }
        _ if is_exact => assert_eq!(now, then, "{place}"),
        (Value::Null, _) | (_, Value::Null) => {}
        _ => assert_eq!(std::mem::discriminant(now), std::mem::discriminant(then), "{place}"),
    }
}

#[test]
fn released_components_load_and_decide_alike() {
    for release in releases() {
        assert_contains(
            &succeeds(hotberth(["policy", "test"]).arg(release.join("scenarios"))),
            "6 passed",
        );
        let replayed = succeeds(hotberth(["replay", "--json"]).arg(release.join("state")));
        assert_contains(&replayed, r#""name": "berth""#);
    }
}

#[test]
fn a_released_state_directory_opens_whole_and_answers_as_it_did() {
    for release in releases() {
        let mut daemon = daemon_on_a_copy_of(&release);
        daemon.start();
        let answers = read_answers(&release.join("answers.json"));
        let ask = |question: &str| ask(&daemon, question);
        for (question, then) in &answers {
            assert_covers(
                &ask(question),
                then,
                ["jobs --all", "show 1"].contains(&question.as_str()),
                question,
            );
        }
        let stored = [
            (
                "policy status",
                &["/hash", "/parameters", "/previous", "/shadow/hash", "/serving/hash"][..],
            ),
            ("policy history", &["/0", "/1", "/2", "/3", "/4"]),
            ("gpus", &["/1/drained"]),
            ("service list", &["/services/0/name"]),
        ];
        for (question, parts) in stored {
            for part in parts {
                let (now, then) = (ask(question), answers[question].pointer(part).unwrap());
                assert_covers(now.pointer(part).unwrap(), then, true, &format!("{question}{part}"));
            }
        }

        assert_eq!((daemon.run("logs 1").as_str(), daemon.job(4).exit_code), ("hello", Some(7)));
        daemon.run("release 5");
        daemon.await_state(7, State::Completed);
        assert_eq!((daemon.run("logs 5").as_str(), daemon.submit("", "true")), ("released", 9));
    }
}

#[test]
fn the_usage_of_released_jobs_is_known_and_outlives_them() {
    for release in releases() {
        let mut daemon = daemon_on_a_copy_of(&release);
        daemon.start();
        let jobs = || daemon.client.get::<Vec<Job>>("/v1/jobs?all=true").unwrap();
        let (stored, answers) = (jobs(), read_answers(&release.join("answers.json")));
        let runs = answers["jobs --all"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|job| job["runs"].as_array().unwrap());
        let gpu_s = |run: &Value| {
            let seconds = run["end_s"].as_f64().unwrap() - run["start_s"].as_f64().unwrap();
            seconds * run["gpu_uuids"].as_array().unwrap().len() as f64
        };
        let expected: f64 = runs.map(gpu_s).sum();
        let check = || {
            let rows: Vec<Usage> = daemon.client.get("/v1/usage").unwrap();
            let found: f64 = rows.iter().map(|row| row.gpu_hours * 3_600.0).sum();
            assert!(expected > 0.0 && (found - expected).abs() < 1e-4, "{found} for {expected}");
        };
        check();
        daemon.write("config.toml", format!("keep_jobs = 1\n{}", daemon.read("config.toml")));
        daemon.run("reload");
        until("records are deleted", || jobs().len() + 1 < stored.len());
        check();
    }
}

#[test]
fn released_metrics_and_fields_remain() {
    for release in releases() {
        let mut daemon = daemon_on_a_copy_of(&release);
        daemon.start();
        let page = daemon.site().get("/metrics");
        for series in fs::read_to_string(release.join("metrics.txt")).unwrap().lines() {
            let (name, labels) = series.split_once(' ').unwrap_or((series, ""));
            let is_it = |line: &str| {
                line.split([' ', '{']).next() == Some(name)
                    && labels.split_whitespace().all(|label| line.contains(&format!("{label}=")))
            };
            assert!(page.lines().any(is_it), "`{series}` has gone");
        }
        for (question, then) in read_answers(&release.join("outlines.json")) {
            assert_covers(&ask(&daemon, &question), &then, false, &question);
        }
    }
}

#[test]
fn released_commands_and_flags_remain() {
    for release in releases() {
        for line in fs::read_to_string(release.join("commands.txt")).unwrap().lines() {
            let (command, flags) = line.split_once(':').unwrap();
            let usage = succeeds(hotberth(command.split_whitespace()).arg("--help"));
            let offered: Vec<_> = usage.split([' ', ',', '\n']).collect();
            for flag in flags.split_whitespace() {
                assert!(offered.contains(&flag), "`hotberth {command} {flag}` has gone");
            }
        }
    }
}

/// A supervisor outlives an upgrade. These are the messages of 0.1.0.
#[test]
fn released_supervisors_understand_and_are_understood() {
    for (order, then) in [
        (Order::Restart { failure: None }, json!({ "restart": {} })),
        (Order::Checkpoint {}, json!({ "checkpoint": {} })),
        (
            Order::CheckpointAfterEpoch { at_most: Span::HOUR },
            json!({ "checkpoint_after_epoch": { "at_most": 3600.0 } }),
        ),
        (Order::Cancel {}, json!({ "cancel": {} })),
        (Order::Freeze { memory: Mib(5) }, json!({ "freeze": { "memory": 5 } })),
        (Order::Thaw {}, json!({ "thaw": {} })),
        (Order::Pin { cores: vec![1] }, json!({ "pin": { "cores": [1] } })),
    ] {
        assert_covers(&json!(order), &then, true, "an order");
    }
    let exit = |cause| json!({ "exited": { "at": 1.5, "cause": cause, "code": 7, "signal": 9, "bytes_read": 3, "amid_shutdown": true, "awaited_epoch": 2.0 } });
    let causes = ["own_accord", "preempted", "cancelled", "time_limit"].map(Value::from);
    let reports = [
        json!({ "hello": { "pid": 9, "frozen": 5 } }),
        json!({ "progress": { "milestone": { "done": 1.0, "total": 2.0 }, "ago": 0.5 } }),
        json!({ "frozen": { "memory": 5 } }),
        json!({ "freeze_failed": { "reason": "why" } }),
        exit(json!({ "failure": "why" })),
        exit(json!({ "hindrance": "why" })),
    ];
    for then in reports.into_iter().chain(causes.map(exit)) {
        let report: Report = serde_json::from_value(then.clone()).unwrap();
        assert_covers(&json!(report), &then, true, "a report");
    }
}

#[test]
fn what_a_later_release_has_stored_is_refused_untouched() {
    let daemon = daemon_on_a_copy_of(&releases()[0]);
    let checksums = || {
        let mut list = Command::new("sh");
        let script = "find . -type f ! -name lock ! -name '*-shm' -size +0 | sort | xargs cksum";
        succeeds(list.args(["-c", script]).current_dir(daemon.path("state")))
    };
    let segment = daemon.path("state/journal/00000001.calls");
    let earlier = fs::read(&segment).unwrap();
    fs::write(&segment, "hotberth journal 9\nwho knows what").unwrap();
    let before = checksums();
    fails(&mut daemon.daemon_command(), "it has format 9, and this hotberth reads format");
    assert_eq!(checksums(), before);

    fs::write(&segment, earlier).unwrap();
    database(&daemon).pragma_update(None, "user_version", 99).unwrap();
    let before = checksums();
    fails(&mut daemon.daemon_command(), "it has format 99, and this hotberth reads format");
    assert_eq!(checksums(), before);
}

#[test]
fn a_checkpoint_from_before_an_upgrade_is_kept_for_the_whole_time_from_the_upgrade() {
    let mut daemon = daemon_on_a_copy_of(&repository("tests/released/0.1.0"));
    let long_ago = "UPDATE jobs SET progress = json_set(progress, '$.ending.at', 1e9) WHERE id = 1";
    assert_eq!(database(&daemon).execute(long_ago, []).unwrap(), 1);
    fs::create_dir_all(daemon.path("state/checkpoints/1")).unwrap();
    daemon.write("state/checkpoints/1/model", "weights");
    daemon.write("config.toml", format!("keep_checkpoints = '2s'\n{}", daemon.read("config.toml")));
    daemon.start();
    daemon.stop(nix::sys::signal::Signal::SIGTERM);
    assert_contains(&daemon.read("daemon.log"), "migrated the database from format 1 to format 2");

    // With the upgrade an hour ahead, only a job that ends after it can lose its checkpoint.
    database(&daemon).execute("UPDATE migrations SET at_us = at_us + 3600000000", []).unwrap();
    daemon.start();
    let later = daemon.submit("--gpus 0", "touch $HOTBERTH_CHECKPOINT_DIR/model");
    daemon.await_state(later, State::Completed);
    until("the later one has expired", || {
        !daemon.path(&format!("state/checkpoints/{later}")).exists()
    });
    assert_eq!(daemon.read("state/checkpoints/1/model"), "weights");
}
