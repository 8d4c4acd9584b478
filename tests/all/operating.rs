//! Dependencies, arrays, holds, drains and filters.

use hotberth::api::{Job, Share, State, Why};

use crate::support::{ANY_PORT, Daemon, assert_contains, emulated, fails, succeeds, until};

fn listed(daemon: &Daemon, flags: &str) -> Vec<u64> {
    let jobs: Vec<Job> =
        serde_json::from_str(&daemon.run(&format!("jobs --json {flags}"))).unwrap();
    jobs.iter().map(|job| job.id.0).collect()
}

#[test]
fn a_job_follows_an_array_across_a_restart() {
    let mut daemon = Daemon::with_virtual_gpus(4, "");
    let script = "gate go; echo $HOTBERTH_ARRAY_SIZE > part$HOTBERTH_ARRAY_INDEX";
    let ids = succeeds(&mut daemon.submission("--array 3", script));
    assert_eq!(ids, "1\n2\n3");
    let mut submit = daemon.cli("submit --after");
    succeeds(submit.arg(ids).args(["sh", "-c", "cat part0 part1 part2 > all"]));
    assert_contains(&daemon.run("why 4"), "waiting for jobs 1, 2, 3 to complete");
    daemon.await_state(daemon.submit("", "true"), State::Completed);
    daemon.crash();
    daemon.open_gate("go");
    daemon.start();
    daemon.run("wait 4");
    assert_eq!(daemon.read("all"), "3\n3\n3\n");
    daemon.await_state(daemon.submit("--after 4", "true"), State::Completed);
    fails(&mut daemon.submission("--array 0", "true"), "from 1 to 10000");
    fails(&mut daemon.submission("--after 99", "true"), "there is no job 99");
    fails(&mut daemon.submission("--after ,", "true"), "give the id of a job");
}

#[test]
fn a_failure_cancels_all_that_follow_it() {
    let daemon = Daemon::with_virtual_gpus(1, "");
    daemon.submit("", "gate go; exit 1");
    for leader in 1..=3 {
        daemon.submit(&format!("--after {leader}"), "touch ran");
    }
    daemon.run("cancel 3");
    assert_eq!(listed(&daemon, "--state cancelled"), [3, 4]);
    daemon.open_gate("go");
    fails(&mut daemon.cli("wait 2"), "it was to follow job 1, which ended as failed");
    assert!(!daemon.path("ran").exists());
    fails(&mut daemon.submission("--after 1", "true"), "nothing can follow it");
}

#[test]
fn under_every_policy_a_job_on_hold_is_passed_and_returns_to_its_place() {
    let daemon = Daemon::with_virtual_gpus(1, "");
    for (policy, _) in hotberth::sandbox::BUNDLED {
        let ticks = if *policy == "tiresias" { "--set interval=100ms" } else { "" };
        daemon.run(&format!("policy use {policy} {ticks}"));
        let first = daemon.submit("", &format!("gate {policy}"));
        let [held, later] = [(); 2].map(|()| daemon.submit("", "true"));
        daemon.run(&format!("hold {held}"));
        daemon.run(&format!("release {held}"));
        daemon.run(&format!("hold {held}"));
        daemon.await_state(first, State::Running);
        fails(&mut daemon.cli(&format!("hold {first}")), "only a waiting job");
        daemon.open_gate(policy);
        daemon.await_state(later, State::Completed);
        assert_contains(&daemon.job(held).reason.unwrap(), "on hold by");
        daemon.run(&format!("release {held}"));
        daemon.await_state(held, State::Completed);
    }
    assert!(daemon.status().ejections.is_empty());

    daemon.run("policy use fifo");
    daemon.submit("", "gate go");
    let [held, later] = ["--hold", ""].map(|flags| daemon.submit(flags, "gate never"));
    daemon.run(&format!("release {held}"));
    daemon.open_gate("go");
    daemon.await_state(held, State::Running);
    assert_eq!(daemon.job(later).state, State::Waiting);
}

#[test]
fn a_hold_outlives_the_daemon_and_earns_its_tenant_nothing() {
    let mut daemon = Daemon::with_virtual_gpus(1, "stall_after = '10ms'");
    let held = daemon.submit("--hold --tenant idle", "true");
    daemon.await_state(daemon.submit("", "sleep 0.1"), State::Completed);
    daemon.crash();
    daemon.start();
    assert_contains(&daemon.run("jobs"), "on hold");
    daemon.run(&format!("release {held}"));
    let job = daemon.await_state(held, State::Completed);
    daemon.crash();
    daemon.start();
    let shares: Vec<Share> = serde_json::from_str(&daemon.run("shares --json")).unwrap();
    let idle = shares.iter().find(|share| share.tenant == "idle").unwrap();
    assert!(idle.deserved_gpu_s <= job.ran_for_s.as_secs_f64() + 0.01, "{idle:?}");
    assert!(daemon.status().ejections.is_empty());
}

#[test]
fn a_hold_does_not_make_a_job_look_new() {
    let mut daemon = Daemon::with_virtual_gpus(1, &Daemon::preemptive());
    daemon.await_state(daemon.submit("--interrupt restart", "gate never"), State::Running);
    daemon.await_state(daemon.submit("--urgent", "gate never"), State::Running);
    let deserved = |daemon: &Daemon| {
        let why: Why = daemon.client.get("/v1/jobs/1/why").unwrap();
        why.explanation
            .unwrap()
            .terms
            .iter()
            .find(|term| term.name == "job deserved")
            .unwrap()
            .value
    };
    until("it has deserved much", || deserved(&daemon) > Some(1.0));
    daemon.run("hold 1");
    daemon.crash();
    daemon.start();
    daemon.run("release 1");
    assert!(deserved(&daemon) > Some(1.0));
}

#[test]
fn a_drained_gpu_takes_no_job_until_it_is_resumed() {
    let mut daemon = Daemon::with_virtual_gpus(2, "");
    let running = daemon.submit("", "gate go");
    let shown = daemon.run("drain 0 --reason fan\x1b[2J");
    assert!(
        shown.contains("draining") && shown.contains(": fan") && !shown.contains('\x1b'),
        "{shown}"
    );
    fails(&mut daemon.cli("drain 1 7"), "there is no GPU 7");
    let mut waiting =
        daemon.cli("drain 0 --wait").stdout(std::process::Stdio::null()).spawn().unwrap();
    daemon.open_gate("go");
    assert!(waiting.wait().unwrap().success());
    assert_eq!(daemon.job(running).state, State::Completed);

    daemon.run("drain");
    daemon.crash();
    daemon.start();
    assert_contains(&daemon.run("resume"), "GPU 0 is drained");
    assert_eq!(daemon.await_state(daemon.submit("", "gate never"), State::Running).devices, [1]);
    let next = daemon.submit("", "true");
    assert_eq!(daemon.job(next).state, State::Waiting);
    daemon.run("resume 0");
    daemon.await_state(next, State::Completed);
}

#[test]
fn a_drained_node_starts_nothing_and_its_services_leave() {
    let daemon = Daemon::with_virtual_gpus(1, &format!("{ANY_PORT}stall_after = '10ms'"));
    let frontend = daemon.serve(&emulated("model", ""));
    let before = daemon.submit("", "true");
    daemon.run("drain --wait --reason upgrade");
    until("its worker has gone", || daemon.workers().is_empty());
    let after = daemon.submit("--gpus 0", "true");
    for job in [before, after] {
        assert_contains(&daemon.run(&format!("why {job}")), "the node is drained by");
    }
    fails(&mut daemon.cli("resume 0"), "the whole node is drained");
    daemon.run("resume");
    daemon.await_state(after, State::Completed);
    until("it serves again", || frontend.infer("model", &[1.0]).is_ok());
}

#[test]
fn jobs_are_filtered() {
    let daemon = Daemon::with_virtual_gpus(1, "");
    daemon.await_state(daemon.submit("--name a&b=c --tenant x", "true"), State::Completed);
    daemon.await_state(daemon.submit("--name other", "false"), State::Failed);
    daemon.submit("--name a&b --tenant x", "gate never");
    daemon.submit("", "true");
    for (flags, expected) in [
        ("", &[3, 4][..]),
        ("--all --name a&b", &[1, 3]),
        ("--tenant x", &[3]),
        ("--state failed", &[2]),
        ("--state waiting --mine", &[4]),
        ("--all --last 3", &[2, 3, 4]),
        ("--all --user nobody-at-all", &[]),
    ] {
        assert_eq!(listed(&daemon, flags), expected, "{flags}");
    }
    assert_eq!(daemon.run("jobs --all --name zzz"), "No job matches.");
}
