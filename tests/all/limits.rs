//! Past each limit of `docs/limits.md` there is a clear refusal, or what is on disk stops growing.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use hotberth::api::client::Client;
use hotberth::api::{BODY_BYTES, Receipt, State};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::{Value, json};

use crate::support::{Daemon, assert_contains, fails, hotberth, until};

fn submit(daemon: &Daemon, fields: Value) -> anyhow::Result<Receipt> {
    let mut body = json!({ "command": ["true"], "directory": "/" });
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    daemon.client.post("/v1/jobs", &body)
}

/// The daemon may hang up before all of it is written.
fn raw_answer(daemon: &Daemon, head: &str, body: &[u8]) -> String {
    let mut stream = UnixStream::connect(daemon.path("socket")).unwrap();
    let head =
        format!("{head} HTTP/1.1\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len());
    _ = stream.write_all(&[head.as_bytes(), body].concat());
    let mut answer = Vec::new();
    _ = stream.read_to_end(&mut answer);
    String::from_utf8(answer).unwrap()
}

#[test]
fn the_queue_has_room_for_so_many_jobs_across_restarts_and_reloads() {
    let mut daemon = Daemon::with_virtual_gpus(1, "max_jobs = 4\nmax_jobs_per_user = 3\n");
    daemon.run("submit --hold --array 2 -- true");
    let full = "you have 2 jobs waiting or running, and 2 more would exceed 3";
    fails(&mut daemon.cli("submit --array 2 -- true"), full);
    daemon.await_state(daemon.submit("", "true"), State::Completed);
    daemon.submit("--hold", "true");
    daemon.crash();
    daemon.start();
    fails(&mut daemon.cli("submit -- true"), "have an admin raise `max_jobs_per_user`");

    daemon.write("config.toml", daemon.read("config.toml").replace("user = 3", "user = 9"));
    daemon.run("reload");
    daemon.submit("--hold", "true");
    let body = br#"{"command": ["true"], "directory": "/"}"#;
    let answer = raw_answer(&daemon, "POST /v1/jobs", body);
    assert!(answer.starts_with("HTTP/1.1 429") && answer.contains("`max_jobs`"), "{answer}");
    daemon.run("cancel 1");
    daemon.await_state(daemon.submit("", "true"), State::Completed);
}

#[test]
fn a_submission_that_is_too_large_is_told_the_limit() {
    let daemon = Daemon::with_virtual_gpus(1, "");
    let attributes: serde_json::Map<_, _> =
        (0..33).map(|key| (key.to_string(), "x".into())).collect();
    for (fields, expected) in [
        (json!({ "name": "x".repeat(201) }), "from 1 to 200 characters"),
        (json!({ "attributes": attributes }), "32 at most"),
        (json!({ "array": 10_001 }), "from 1 to 10000 jobs"),
        (json!({ "after": Vec::from_iter(1..=10_001) }), "may follow 10000 others"),
        (json!({ "array": 9_000, "command": ["x".repeat(1 << 20)] }), "may have 255 jobs"),
        (json!({ "command": ["x".repeat(BODY_BYTES)] }), "the limit of 4 MiB"),
        (json!({ "grace_s": "30" }), "needs a unit, as in 30s or 30m"),
    ] {
        assert_contains(&submit(&daemon, fields).unwrap_err().to_string(), expected);
    }
    let answer = raw_answer(&daemon, "POST /v1/jobs", &vec![b' '; BODY_BYTES + 1]);
    assert!(answer.starts_with("HTTP/1.1 413") && answer.contains("4 MiB"), "{answer}");
}

#[test]
fn a_user_with_too_many_connections_is_told_so_until_some_are_closed() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most.min(1 << 16), most).unwrap();
    let daemon = Daemon::with_virtual_gpus(1, "");
    let mut idle = Vec::new();
    until("all places are taken", || {
        let more = 2_048_usize.saturating_sub(idle.len()).max(1);
        idle.extend((0..more).map(|_| UnixStream::connect(daemon.path("socket")).unwrap()));
        let answer = Client::new(&daemon.path("socket")).unwrap().get_bytes("/v1/gpus");
        answer.is_err_and(|error| error.to_string().contains("you have 2048 connections open"))
    });
    // A client that has asked before still has its connection.
    daemon.client.get_bytes("/v1/gpus").unwrap();
    drop(idle);
    until("it answers again", || daemon.cli("gpus").output().unwrap().status.success());
}

#[test]
fn a_component_that_compiles_too_slowly_is_refused() {
    let daemon = Daemon::with_virtual_gpus(1, "compile_timeout = '10ms'");
    // A custom section makes it new to the cache.
    let novelty = [&[0, 10, 1, b'x'][..], &fastrand::u64(..).to_le_bytes()].concat();
    daemon.write("slow.wasm", [hotberth::sandbox::BUNDLED[1].1, &novelty].concat());
    for _ in 0..2 {
        fails(&mut daemon.cli("policy use slow.wasm"), "did not compile within 0.01s");
    }
    daemon.run("policy use sjf");
}

#[test]
fn a_log_loses_its_middle_while_its_job_runs_and_old_logs_make_room() {
    let daemon = Daemon::with_virtual_gpus(1, "max_log_mib = 8\nkeep_logs_mib = 8");
    let chatter = |mib: u32| format!("echo first; yes | head -c {}; echo last", mib << 20);
    let loud = daemon.submit("", &format!("{}; echo > written; gate go", chatter(20)));
    daemon.await_line("written");
    let on_disk = || fs::metadata(daemon.path("state/logs/1.log")).unwrap().blocks() * 512;
    until("all of it is written", || daemon.run(&format!("logs {loud}")).ends_with("last"));
    assert!(on_disk() <= 8 << 20);
    let shown = daemon.cli(&format!("logs {loud}")).output().unwrap();
    assert!(shown.stdout.starts_with(b"first\n") && shown.stdout.ends_with(b"y\nlast\n"));
    assert!((5 << 20..=8 << 20).contains(&shown.stdout.len()) && !shown.stdout.contains(&0));
    assert_contains(&String::from_utf8_lossy(&shown.stderr), "MiB are left out here");

    daemon.open_gate("go");
    let later = daemon.submit("", &chatter(4));
    until("the older has made room", || on_disk() < 1 << 16);
    assert_contains(&daemon.run(&format!("logs {loud}")), "`keep_logs_mib`");
    assert!(daemon.run(&format!("logs {later}")).ends_with("last"));
}

#[test]
fn after_a_restart_logs_still_make_room_in_the_order_in_which_their_jobs_ended() {
    let mut daemon = Daemon::with_virtual_gpus(2, "keep_logs_mib = 8");
    let chatter = "yes | head -c 3000000";
    let long = daemon.submit("", &format!("gate go; {chatter}"));
    daemon.await_state(daemon.submit("", chatter), State::Completed);
    daemon.open_gate("go");
    daemon.await_state(long, State::Completed);
    daemon.crash();
    daemon.start();
    daemon.submit("", chatter);
    let is_whole = |id| daemon.read(&format!("state/logs/{id}.log")).starts_with('y');
    until("one has made room", || !is_whole(1) || !is_whole(2));
    assert!(is_whole(long));
}

#[test]
fn weights_from_before_the_oldest_job_are_forgotten_but_for_the_last() {
    let daemon = Daemon::with_virtual_gpus(1, "[[tenants]]\nname = 'lab'\nweight = 1");
    let reweigh = |from: u32| {
        let [old, new] = [from, from + 1].map(|weight| format!("weight = {weight}"));
        daemon.write("config.toml", daemon.read("config.toml").replace(&old, &new));
        daemon.run("reload");
    };
    (1..4).for_each(reweigh);
    daemon.submit("--tenant lab", "true");
    reweigh(4);
    let database = rusqlite::Connection::open(daemon.path("state/hotberth.db")).unwrap();
    let select = "SELECT group_concat(weighing ->> 'weight') FROM weights";
    assert_eq!(database.query_row(select, [], |row| row.get::<_, String>(0)).unwrap(), "4.0,5.0");
}

#[test]
fn a_file_or_a_cluster_that_is_too_large_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let path = |name| directory.path().join(name);
    File::create(path("huge.csv")).unwrap().set_len((1 << 30) + 1).unwrap();
    fs::write(path("trace.csv"), "job_id,submit_s,duration_s,gpus\na,0,1,1").unwrap();
    fs::write(path("huge.toml"), "#".repeat((32 << 20) + 1)).unwrap();
    let service = |name| format!("[[services]]\nname = 's{name}'\n");
    fs::write(path("many.toml"), (0..10_001).map(service).collect::<String>()).unwrap();
    for (arguments, expected) in [
        ("sim --policy fifo --trace huge.csv --cluster 1x1", "more than 1024 MiB"),
        ("sim --policy fifo --trace trace.csv --cluster 100000x11", "1000000 GPUs at most"),
        ("sim --policy fifo --trace trace.csv --cluster 1x129", "at most 128 GPUs each"),
        ("daemon --config huge.toml --state-dir state --socket socket", "more than 32 MiB"),
        ("daemon --virtual-gpus 1025 --state-dir state --socket socket", "1024 virtual GPUs"),
        ("capacity --policy nexus --gpus 1 --services many.toml", "more than 10000 services"),
    ] {
        fails(hotberth(arguments.split(' ')).current_dir(&directory), expected);
    }
}
