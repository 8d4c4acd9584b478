//! `hotberth export`, and simulations with `--live`.

use hotberth::api::State;
use serde_json::{Value, json};

use crate::support::{Daemon, HOSTILE, Stub, assert_contains, component, fails, until};

fn report(daemon: &Daemon, words: &str) -> Value {
    serde_json::from_str(&daemon.run(&format!("{words} --json"))).unwrap()
}

/// On two GPUs, a wide job that blocks a narrow one under `fifo`. All three have ended.
fn with_history(config: &str) -> Daemon {
    let daemon = Daemon::with_virtual_gpus(2, config);
    daemon.submit("", "gate end; sleep 0.3");
    daemon.submit("--gpus 2", "true");
    daemon.submit("--attr size=small", "true");
    daemon.open_gate("end");
    daemon.run("wait 1 2 3");
    daemon
}

#[test]
fn the_first_row_is_what_really_happened() {
    let daemon = with_history("");
    let reports =
        report(&daemon, &format!("compare --live --policy fifo --policy {}", component("pushy")));
    let [recorded, fifo, greedy] =
        [0, 1, 2].map(|row| reports[row]["mean_wait_s"].as_f64().unwrap());
    let waits = [1, 2, 3].map(|id| daemon.job(id)).map(|job| job.runs[0].start_s - job.submitted_s);
    let mean_wait = waits.iter().map(|wait| wait.as_secs_f64()).sum::<f64>() / 3.0;
    assert!((recorded - mean_wait).abs() < 1e-6, "{recorded} {mean_wait}");
    assert!((fifo - recorded).abs() < 1e-3, "the same policy does the same: {fifo} {recorded}");
    assert!(greedy < fifo);
    assert_eq!(reports[0]["recorded"]["policies"], json!(["fifo"]));
    assert_eq!(reports[1].get("recorded"), None);

    let table = daemon.run("compare --live --html page.html");
    for expected in ["as it ran", "tiresias", "The others are simulated"] {
        assert_contains(&table, expected);
    }
    assert_contains(&daemon.read("page.html"), "what really happened on virtual GPUs");
}

#[test]
fn an_export_simulates_as_the_live_history_does() {
    let daemon =
        with_history("min_run = 5\n[[tenants]]\nname = 'default'\nweight = 2\nmax_gpus = 2");
    let told = daemon.cli("export --out trace.csv --cluster-out cluster.toml").output().unwrap();
    let told = String::from_utf8(told.stderr).unwrap();
    let command = told.trim().strip_prefix("to simulate it: hotberth ").unwrap();
    assert_contains(command, "--min-run-s 5");
    assert_contains(&daemon.read("cluster.toml"), "max_gpus = 2");
    assert_eq!(daemon.run("export"), daemon.read("trace.csv").trim_end());
    for policy in ["backfill", "astraea"] {
        let live = report(&daemon, &format!("sim --live --policy {policy}"));
        assert_eq!(report(&daemon, &command.replace("POLICY", policy)), live);
    }
}

#[test]
fn the_cluster_and_the_policy_can_be_others() {
    let daemon = with_history("");
    daemon.write("policies/mine.wasm", std::fs::read(component("pushy")).unwrap());
    let reports = report(&daemon, "compare --live --cluster 1x4 --policy mine");
    assert!(reports[0]["mean_wait_s"].as_f64() > Some(0.0));
    assert_eq!((&reports[1]["policy"], &reports[1]["mean_wait_s"]), (&json!("pushy"), &json!(0.0)));
}

#[test]
fn jobs_that_are_not_whole_are_owned_up_to() {
    let daemon = Daemon::with_virtual_gpus(1, &Daemon::preemptive());
    let victim = daemon.submit("--interrupt restart", "gate never");
    daemon.await_state(victim, State::Running);
    let urgent = daemon.submit("--urgent", "gate never");
    daemon.await_state(urgent, State::Running);
    daemon.run(&format!("cancel {urgent}"));
    daemon.await_job(victim, |job| job.runs.len() == 2);
    daemon.submit("", "true");

    let output = daemon.cli("compare --live --policy fifo --json").output().unwrap();
    let reports: Value = serde_json::from_slice(&output.stdout).unwrap();
    let counts = ["unfinished", "cancelled", "preempted", "never_ran"];
    assert_eq!(counts.map(|key| &reports[0]["recorded"][key]), [1; 4]);
    assert_eq!([&reports[0]["preemptions"], &reports[1]["finished"]], [1, 2]);
    assert_contains(&String::from_utf8_lossy(&output.stderr), "1 job that never ran: left out");
}

#[test]
fn time_on_hold_is_not_blamed_on_the_policy() {
    let daemon = Daemon::with_virtual_gpus(1, "");
    let id = daemon.submit("--hold", "true");
    daemon.run(&format!("release {id}"));
    daemon.await_state(id, State::Completed);
    assert_eq!(report(&daemon, "compare --live --policy fifo")[0]["mean_wait_s"], 0.0);
}

#[test]
fn names_stay_text_and_nothing_private_is_exported() {
    let daemon = Daemon::with_virtual_gpus(1, "");
    daemon.await_state(daemon.submit_hostile("true secret"), State::Completed);
    let text = daemon.run("export");
    let row = csv::Reader::from_reader(text.as_bytes()).into_records().next().unwrap().unwrap();
    let plain = HOSTILE.replace(['\x1b', '\n'], " ");
    assert_eq!(row.iter().filter(|&cell| cell == format!("'{plain}")).count(), 2, "{text}");
    assert!(!text.contains("secret") && !text.contains('\x1b'));
    daemon.run("compare --live --policy fifo --html page.html");
    assert_contains(&daemon.read("page.html"), ">=1+1,&quot;}\\&lt;img");
}

#[test]
fn gpus_of_several_kinds_stay_in_one_node() {
    let cards = format!("{}gpu GPU-small 1 16384 0 -", Stub::cards(1));
    let (daemon, _stub) = Daemon::with_stub(&cards, "");
    daemon.submit("--gpu-memory 40G", "gate end");
    daemon.submit("--gpu-memory 40G", "true");
    daemon.submit("--gpus 2", "true");
    daemon.open_gate("end");
    daemon.run("wait 1 2 3");
    daemon.run("export --out trace.csv --cluster-out cluster.toml");
    daemon.run("sim --trace trace.csv --cluster cluster.toml --policy fifo --runs-out runs.csv");
    let runs = daemon.read("runs.csv");
    let gpus = runs.lines().skip(1).map(|run| run.split(':').skip(1).map(|it| &it[..1]).collect());
    assert_eq!(gpus.collect::<Vec<String>>(), ["0", "0", "01"]);
}

#[test]
fn an_empty_period_is_an_error_with_a_way_out() {
    let daemon = Daemon::with_virtual_gpus(1, "");
    fails(&mut daemon.cli("export"), "no job has run yet");
    daemon.await_state(daemon.submit("", "true"), State::Completed);
    until("the job is old", || {
        !daemon.cli("export --since 1ms").output().unwrap().status.success()
    });
    fails(&mut daemon.cli("compare --live --since 1ms"), "give a longer --since");
    fails(&mut daemon.cli("compare --live --trace x.csv"), "cannot be used with");
    fails(&mut daemon.cli("compare --since 1h --policy fifo"), "--trace");
}
