//! A candidate that hears the live events, and the history of changes.

use hotberth::api::{Change, Job, ShadowReport, State};
use hotberth::model::{ChangeKind, FaultKind};

use crate::support::{Daemon, assert_contains, component, fails, until};

fn report(daemon: &Daemon) -> ShadowReport {
    serde_json::from_str(&daemon.run("policy shadow --json")).unwrap()
}

fn shadow_with(daemon: &Daemon, fault: &str) {
    daemon.run(&format!("policy shadow {} --set fault={fault}", component("faulty")));
}

/// Runs five jobs on two GPUs, and returns the order in which they started and where.
fn schedule(daemon: &Daemon) -> Vec<(u64, Vec<String>)> {
    let first = daemon.submit("--name trigger", "gate a");
    for (flags, script) in
        [("--gpus 2", "true"), ("", "gate b"), ("", "gate c"), ("--gpus 2", "true")]
    {
        daemon.submit(flags, script);
    }
    for (gate, job) in [("a", first), ("b", first + 2), ("c", first + 3)] {
        daemon.open_gate(gate);
        daemon.await_state(job, State::Completed);
    }
    daemon.await_state(first + 4, State::Completed);
    let mut jobs: Vec<Job> = daemon.client.get("/v1/jobs?all=true").unwrap();
    jobs.sort_by_key(|job| job.runs[0].start_s);
    assert!(jobs.iter().flat_map(|job| &job.runs).all(|run| run.policy == "fifo"));
    jobs.iter()
        .flat_map(|job| job.runs.iter().map(|run| (job.id.0, run.gpu_uuids.clone())))
        .collect()
}

#[test]
fn the_schedule_is_the_same_whatever_the_shadow_does() {
    let alone = schedule(&Daemon::with_virtual_gpus(2, ""));
    for fault in ["loop", "never-schedule", "double-book", "none"] {
        let mut daemon = Daemon::with_virtual_gpus(2, "");
        shadow_with(&daemon, fault);
        assert_eq!(schedule(&daemon), alone, "{fault}");
        until(&format!("the shadow's `{fault}` is reported"), || {
            let ShadowReport { status, findings } = report(&daemon);
            let fault_kind = findings.fault.map(|fault| fault.kind);
            match fault {
                "loop" => {
                    status.end_reason.is_some()
                        && matches!(fault_kind, Some(FaultKind::Fuel | FaultKind::Deadline))
                }
                "never-schedule" => findings
                    .disagreements
                    .front()
                    .is_some_and(|first| first.only_active[0].job.0 == 1),
                "double-book" => findings.invalid_plans > 0,
                _ => {
                    (findings.decisions, findings.agreed, findings.placed_differently) == (4, 4, 0)
                        && findings.peak_fuel > 0
                }
            }
        });
        assert!(daemon.status().ejections.is_empty());
        if fault == "loop" {
            fails(&mut daemon.cli("policy promote"), "the shadow has ended");
            daemon.crash();
            daemon.start();
            fails(&mut daemon.cli("policy promote"), "there is no shadow");
            assert_contains(&daemon.run("policy history"), "it would have been ejected");
        }
    }
}

#[test]
fn a_disagreement_is_listed_once_and_promotion_acts_on_it() {
    let mut daemon = Daemon::with_virtual_gpus(2, "");
    fails(&mut daemon.cli("policy shadow"), "there is no shadow");
    fails(&mut daemon.cli("policy shadow nexus"), "serving");
    daemon.run("policy shadow backfill");
    daemon.crash();
    daemon.start();
    daemon.submit("", "gate never");
    daemon.submit("--gpus 2", "true");
    let small = daemon.submit("--estimate 1s", "true");
    daemon.submit("--gpus 2", "true");
    until("it has said so twice", || {
        report(&daemon).findings.disagreements.back().is_some_and(|it| it.times == 2)
    });
    let findings = report(&daemon).findings;
    assert_eq!((findings.disagreements.len(), findings.agreed), (1, 1));
    assert_contains(&daemon.run("policy shadow"), "start job 3 on GPU 1");
    assert_contains(&daemon.run("policy status"), "shadow  ");
    assert_eq!(daemon.job(small).state, State::Waiting);

    assert_contains(&daemon.run("policy promote"), "The policy is now backfill");
    daemon.await_state(small, State::Completed);
    assert!(daemon.status().shadow.is_none());
}

#[test]
fn a_policy_that_acts_on_a_timer_agrees_with_itself() {
    let daemon = Daemon::with_virtual_gpus(1, "");
    ["use", "shadow"]
        .iter()
        .for_each(|verb| _ = daemon.run(&format!("policy {verb} tiresias --set interval=1s")));
    (0..4).for_each(|_| _ = daemon.await_state(daemon.submit("", "true"), State::Completed));
    until("it has seen them all", || report(&daemon).findings.decisions >= 4);
    let findings = report(&daemon).findings;
    assert_eq!((findings.decisions, findings.agreed), (4, 4), "{findings:?}");
}

#[test]
fn a_shadow_has_a_blob_of_its_own() {
    let daemon = Daemon::with_virtual_gpus(1, "");
    daemon.run(&format!("policy shadow {}", component("pushy")));
    daemon.await_state(daemon.submit("", "true"), State::Completed);
    until("it has saved", || report(&daemon).findings.agreed == 1);
    daemon.run("policy promote");
    let never = daemon.submit("--hold", "true");
    daemon.run("drain 0");
    daemon.run(&format!("release {never}"));
    let why = daemon.run(&format!("why {never}"));
    assert!(why.contains("past jobs") && !why.contains("last started"), "{why}");
}

#[test]
fn history_says_who_changed_what_and_outlives_the_daemon() {
    let mut daemon = Daemon::with_virtual_gpus(1, "");
    for command in
        ["use sjf", "rollback", "shadow sjf", "shadow --stop", "shadow backfill", "promote"]
    {
        daemon.run(&format!("policy {command}"));
    }
    fails(&mut daemon.cli("policy use \x1b[2Jnothing"), "cannot use policy");
    daemon.run(&format!("policy use {} --set fault=trap", component("faulty")));
    daemon.await_state(daemon.submit("--name trigger", "true"), State::Completed);
    daemon.crash();
    daemon.start();

    use ChangeKind::*;
    let changes: Vec<Change> = serde_json::from_str(&daemon.run("policy history --json")).unwrap();
    let kinds: Vec<_> = changes.iter().map(|change| change.kind).collect();
    assert_eq!(
        kinds,
        [
            Started, Used, RolledBack, Shadowed, Unshadowed, Shadowed, Promoted, Refused, Used,
            Ejected, Started
        ]
    );
    let user = daemon.job(1).request.user.clone();
    assert!(
        changes
            .iter()
            .all(|it| it.by.as_ref()
                == Some(&user).filter(|_| ![Started, Ejected].contains(&it.kind)))
    );
    let shown = daemon.run("policy history");
    assert_contains(&shown, "the queue has a job named trigger");
    assert_contains(&shown, "backfill took over");
    assert!(shown.contains("fault=trap") && !shown.contains('\x1b'));
}
