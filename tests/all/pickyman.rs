//! Progress reports, stops at the end of an epoch, and the policy that uses them.

use hotberth::api::{Job, State};
use hotberth::model::{Interrupt, Mib, Profile, Reads, Request, Span};

use crate::support::{Daemon, assert_contains, earlier_run, forecast, training, until};

const EAGER: &str = "policy = 'pickyman'\nmin_run = 0\n";

fn epochs_done(job: &Job) -> Option<f64> {
    Some(job.profile.as_ref()?.progress?.latest.done)
}

/// It has only the default settings, so it lasts for the minimum run time.

#[test]
fn a_job_that_reports_is_signalled_when_its_epoch_ends_even_across_a_restart() {
    let mut daemon = Daemon::with_virtual_gpus(1, EAGER);
    let script = r#"
        [ $HOTBERTH_ATTEMPT = 2 ] && exit
        say() { echo "$1" > "$HOTBERTH_PROGRESS"; }
        trap 'echo "$at" > told; exit' TERM
        at=start; say 3/10; gate half
        at=half; say 3.5/10; gate whole
        at=whole; say 4/10; gate never"#;
    let victim = daemon.submit("--interrupt checkpoint --grace 10m", script);
    daemon.await_job(victim, |job| epochs_done(job) == Some(3.0));
    let urgent = daemon.submit("--urgent", "true");
    daemon.await_state(victim, State::Stopping);
    assert_contains(&daemon.run(&format!("why {urgent}")), "chosen: stop job 1, to start in");

    daemon.crash();
    daemon.open_gate("half");
    daemon.start();
    daemon.await_job(victim, |job| epochs_done(job) == Some(3.5));
    assert_contains(&daemon.run("show 1"), "3.5 of 10 epochs done");
    daemon.open_gate("whole");
    assert_eq!(daemon.await_line("told"), "whole");
    daemon.run("wait 1 2");
}

#[test]
fn nonsense_is_ignored_and_a_job_that_stops_reporting_is_signalled_anyway() {
    let daemon = Daemon::with_virtual_gpus(1, &format!("{EAGER}parameters.epoch_wait = '1s'"));
    let script = r#"
        [ $HOTBERTH_ATTEMPT = 2 ] && exit
        printf '2/9\nnan\n-1\n1e99\n12/3\n\377\n' > "$HOTBERTH_PROGRESS"
        yes nonsense > "$HOTBERTH_PROGRESS""#;
    let victim = daemon.submit("--interrupt checkpoint", script);
    daemon.await_job(victim, |job| epochs_done(job) == Some(2.0));
    daemon.await_state(daemon.submit("--urgent", "true"), State::Completed);
    let victim = daemon.await_state(victim, State::Completed);
    assert_eq!((victim.preemptions, epochs_done(&victim)), (1, Some(2.0)));
    let held = victim.runs[0].end_s.unwrap() - victim.runs[0].start_s;
    assert!(victim.profile.unwrap().stop_cost.unwrap() + Span::from_secs(1) <= held);
}

#[test]
fn the_host_measures_how_fast_a_process_tree_reads() {
    let daemon = Daemon::with_virtual_gpus(1, "warm_up = 0");
    let script = "until [ -e go ] || [ ! -e config.toml ]; do head -c 4000000 /dev/zero > /dev/null; sleep 0.01; done; gate end";
    let job = daemon.submit("", script);
    let reads = || daemon.job(job).profile.and_then(|profile| profile.reads);
    until("it is seen reading", || reads().is_some_and(|reads| reads.bytes_per_second > 1e6));
    daemon.open_gate("go");
    until("it is seen to have stopped", || {
        reads().is_some_and(|reads| reads.idle_for > Span(500_000))
    });
    assert!(reads().unwrap().bytes_per_second > 1e5);
}

#[test]
fn run_time_comes_from_four_earlier_runs_or_from_reading() {
    let job = |gpus, batch| {
        training(
            gpus,
            &format!("model=m samples=512000 epochs=10 dataset_bytes=15.4e9 batch={batch}"),
        )
    };
    let runs = [(32, 1, 0.052), (64, 1, 0.084), (32, 2, 0.077), (32, 4, 0.097)].map(
        |(batch, gpus, iteration_s)| {
            earlier_run(
                job(gpus, batch),
                10.0 * 512_000.0 / f64::from(batch * gpus) * iteration_s,
                None,
            )
        },
    );
    assert_eq!(
        forecast(&runs, job(8, 64), Profile::blank())["seconds of work in all"].round(),
        1_540.0
    );

    let reading = |seconds| Profile {
        bytes_read: Some(23_100_000_000),
        reads: Some(Reads {
            bytes_per_second: 1e8,
            sampled_for: Span::from_secs(seconds),
            idle_for: Span::from_secs(9),
        }),
        ..Profile::default()
    };
    let terms = forecast(&[], job(8, 64), reading(60));
    assert_eq!(
        [terms["seconds per epoch, from its reading"], terms["seconds of work left"]],
        [154.0, 1_300.0]
    );
    for (request, seconds) in
        [(job(8, 64), 59), (training(1, "epochs=x batch=-1 dataset_bytes=nan"), 60)]
    {
        assert!(!forecast(&[], request, reading(seconds)).contains_key("seconds of work left"));
    }
}

#[test]
fn costs_are_learnt_for_each_model_and_way_of_stopping() {
    let measured = |stop, resume| Profile {
        stop_cost: Some(Span::from_secs(stop)),
        resume_cost: Some(Span::from_secs(resume)),
        ..Profile::blank()
    };
    let history = [(10, 100), (20, 200)].map(|(stop, resume)| {
        earlier_run(training(1, "model=m"), 1.0, Some(measured(stop, resume)))
    });
    let costs = |attributes, interrupt, profile| {
        let request = Request {
            interrupt,
            gpu_memory: Some(Mib(10_240)),
            ..Request::clone(&training(1, attributes))
        };
        let terms = forecast(&history, request.into(), profile);
        ["stop", "resume"]
            .map(|step| (terms[&format!("seconds to {step} it")] * 10.0).round() / 10.0)
    };
    assert_eq!(costs("model=m", Interrupt::Checkpoint, Profile::blank()), [13.0, 130.0]);
    assert_eq!(costs("model=m", Interrupt::Checkpoint, measured(1, 2)), [1.0, 2.0]);
    assert_eq!(costs("model=other", Interrupt::Checkpoint, Profile::blank()), [5.0, 20.0]);
    assert_eq!(costs("checkpoint_bytes=5e9", Interrupt::Checkpoint, Profile::blank()), [8.0, 15.5]);
    assert_eq!(costs("model=m", Interrupt::Freeze, Profile::blank()), [7.5, 2.8]);
    assert_eq!(costs("model=m", Interrupt::Restart, Profile::blank()), [0.2, 20.0]);
}
