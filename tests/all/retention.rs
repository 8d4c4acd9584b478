//! What ended jobs leave behind is kept for as long as it was promised, and no longer.

use hotberth::api::{Job, State};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::{Daemon, assert_contains, fails, succeeds, until};

const SAVE: &str = "echo weights > $HOTBERTH_CHECKPOINT_DIR/model; echo trained";

fn complete(daemon: &Daemon, script: &str) -> u64 {
    daemon.await_state(daemon.submit("", script), State::Completed).id.0
}

#[track_caller]
fn await_kept(daemon: &Daemon, expected: &[u64]) {
    until(&format!("only jobs {expected:?} are kept"), || {
        let kept: Vec<Job> = daemon.client.get("/v1/jobs?all=true").unwrap();
        kept.iter().map(|job| job.id.0).eq(expected.iter().copied())
    });
}

fn database_bytes(daemon: &mut Daemon) -> u64 {
    daemon.stop(Signal::SIGTERM);
    let bytes = daemon.path("state/hotberth.db").metadata().unwrap().len();
    daemon.start();
    bytes
}

#[test]
fn the_oldest_jobs_are_forgotten_but_never_one_with_a_checkpoint() {
    let mut daemon = Daemon::with_virtual_gpus(1, "keep_jobs = 2");
    let running = daemon.submit("--gpus 0", "gate go");
    let saved = complete(&daemon, SAVE);
    (0..3).for_each(|_| _ = complete(&daemon, "echo hello"));
    await_kept(&daemon, &[running, saved, 4, 5]);
    daemon.crash();
    daemon.start();
    complete(&daemon, "true");
    await_kept(&daemon, &[running, saved, 5, 6]);
    assert!(!daemon.path("state/logs/3.log").exists() && !daemon.path("state/logs/4.log").exists());
    assert_eq!(daemon.read("state/checkpoints/2/model"), "weights\n");
    assert_eq!(daemon.run("logs 2"), "trained");
    assert_contains(
        &daemon.read("daemon.log"),
        "deleted its record and log, to stay within `keep_jobs`",
    );
}

#[test]
fn jobs_that_never_ran_are_forgotten_first() {
    let daemon = Daemon::with_virtual_gpus(1, "keep_jobs = 4");
    (0..2).for_each(|_| _ = complete(&daemon, "echo hello"));
    let leader = daemon.submit("--hold", "true");
    daemon.run(&format!("submit --after {leader} --array 10 -- true"));
    daemon.run(&format!("cancel {leader}"));
    await_kept(&daemon, &[1, 2, 12, 13]);
    assert_contains(
        &daemon.read("daemon.log"),
        "deleted the records of 9 jobs that never ran: 3-11",
    );
}

#[test]
fn a_checkpoint_is_deleted_when_its_time_is_over() {
    let daemon = Daemon::with_virtual_gpus(1, "keep_checkpoints = '1h'");
    complete(&daemon, SAVE);
    assert!(daemon.path("state/checkpoints/1/model").exists());
    daemon.write("config.toml", daemon.read("config.toml").replace("'1h'", "'1s'"));
    daemon.run("reload");
    until("it is logged", || daemon.read("daemon.log").contains("older than `keep_checkpoints`"));
    assert!(!daemon.path("state/checkpoints/1").exists());
    assert_eq!(daemon.run("logs 1"), "trained");
}

#[test]
fn forgetting_a_job_deletes_its_files_and_leaves_its_use_of_gpus_on_record() {
    let daemon = Daemon::with_virtual_gpus(1, "");
    daemon.write("precious", "mine");
    let link = "ln -s $PWD $HOTBERTH_CHECKPOINT_DIR/link";
    let job = daemon.submit("", &format!("{SAVE}; {link}; echo > ready; gate go"));
    daemon.await_line("ready");
    fails(&mut daemon.cli("forget 1"), "job 1 is running; cancel it, or wait for it to end");
    daemon.open_gate("go");
    daemon.await_state(job, State::Completed);
    daemon.run("forget 1");
    assert!(
        !daemon.path("state/checkpoints/1").exists() && !daemon.path("state/logs/1.log").exists()
    );
    assert_eq!(daemon.read("precious"), "mine");
    assert_eq!(daemon.job(job).runs.len(), 1);
    assert_contains(&daemon.read("daemon.log"), "deleted its checkpoint and log, as ");
    fails(&mut daemon.cli("logs 1"), "job 1's log has been deleted");
    fails(&mut daemon.cli("forget 1 2"), "there is no job 2");
}

#[test]
fn an_array_stores_its_command_once_and_its_environment_until_its_last_job_ends() {
    let mut daemon = Daemon::with_virtual_gpus(1, "");
    let mut submit = daemon.cli("submit --hold --array 1000 -- sh -c");
    succeeds(submit.args(["echo $SECRET", &"x".repeat(25_000)]).env("SECRET", "swordfish"));
    assert!(database_bytes(&mut daemon) < 2 << 20);

    let others = Vec::from_iter((1..1_000).map(|id| id.to_string())).join(" ");
    daemon.run(&format!("cancel {others}"));
    let program: Value = daemon.client.get("/v1/jobs/1/program").unwrap();
    assert_eq!((&program["environment"], &program["command"][0]), (&json!([]), &json!("sh")));
    daemon.run("release 1000");
    daemon.await_state(1_000, State::Completed);
    assert_eq!(daemon.run("logs 1000"), "swordfish");
    daemon.stop(Signal::SIGTERM);
    let stored = std::fs::read(daemon.path("state/hotberth.db")).unwrap();
    assert!(!stored.windows(9).any(|bytes| bytes == b"swordfish"));
}

#[test]
fn large_jobs_are_bounded_by_their_bytes_and_the_database_shrinks() {
    let mut daemon = Daemon::with_virtual_gpus(1, "max_queue_mib = 4\nkeep_jobs_mib = 1");
    let body = json!({ "command": ["x".repeat(400_000)], "directory": "/", "hold": true });
    let refusal = (0..20).find_map(|_| daemon.client.post::<Value>("/v1/jobs", &body).err());
    assert_contains(&refusal.unwrap().to_string(), "have an admin raise `max_queue_mib`");
    assert!(database_bytes(&mut daemon) > 4_000_000);
    (1..=10).for_each(|id| _ = daemon.run(&format!("cancel {id}")));
    await_kept(&daemon, &[9, 10]);
    assert!(database_bytes(&mut daemon) < 1 << 20);
    daemon.client.post::<Value>("/v1/jobs", &body).unwrap();
}

#[test]
fn checkpoints_cannot_keep_the_database_growing() {
    let daemon = Daemon::with_virtual_gpus(1, "keep_jobs_mib = 1");
    let submission = || {
        let mut submit = daemon.submission("", SAVE);
        submit.args(vec!["x".repeat(100_000); 4]);
        submit
    };
    until("a submission is refused", || {
        let output = submission().output().unwrap();
        daemon
            .cli("wait")
            .args(String::from_utf8_lossy(&output.stdout).split_whitespace())
            .output()
            .unwrap();
        String::from_utf8_lossy(&output.stderr)
            .contains("delete some of those with `hotberth forget`")
    });
    daemon.run("forget 1 2 3");
    succeeds(&mut submission());
}
