//! Stopping real jobs by restart and by checkpoint.

use hotberth::api::State;
use hotberth::model::Span;

use crate::support::{Daemon, Stub, assert_contains, component, until};

#[test]
fn a_job_gets_its_own_signal_and_its_checkpoint_back_and_exit_0_is_no_completion() {
    let (daemon, _) = Daemon::with_stub(&Stub::cards(1), &Daemon::preemptive());
    let script = r#"
        cuda 100; echo "busy GPU-0 $$ 50 5" >> driver/script
        [ -e "$HOTBERTH_CHECKPOINT_DIR/step" ] && { cat "$HOTBERTH_CHECKPOINT_DIR/step"; gate done; exit; }
        trap 'echo > told; gate saved; echo 41 > "$HOTBERTH_CHECKPOINT_DIR/step"; exit 0' USR1
        echo "$TORCH_ELASTIC_SHUTDOWN_TIMEOUT $PET_SIGNALS_TO_HANDLE" > ready; gate never"#;
    let victim = daemon.submit("--interrupt checkpoint --signal USR1 --grace 10m", script);
    assert_eq!(daemon.await_line("ready"), "600 SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1");
    let urgent = daemon.submit("--urgent", "gate finish");
    daemon.await_line("told");
    assert_eq!(
        [daemon.job(victim).state, daemon.job(urgent).state],
        [State::Stopping, State::Waiting]
    );
    assert_contains(&daemon.run(&format!("why {urgent}")), "its place is reserved");

    // Under fifo the victim would go first, but the reservation is the host's.
    daemon.run("policy use fifo");
    daemon.open_gate("saved");
    daemon.await_state(urgent, State::Running);
    let waiting = daemon.job(victim);
    assert_eq!((waiting.state, waiting.preemptions, waiting.exit_code), (State::Waiting, 1, None));
    assert!(waiting.profile.unwrap().stop_cost > Some(Span::ZERO));

    daemon.open_gate("finish");
    daemon.await_job(victim, |job| {
        job.profile.as_ref().is_some_and(|profile| profile.resume_cost.is_some())
    });
    daemon.open_gate("done");
    daemon.await_state(victim, State::Completed);
    assert_eq!(daemon.run(&format!("logs {victim}")), "41");
}

#[test]
fn a_job_that_outstays_its_grace_or_may_be_restarted_is_killed() {
    for (flags, signals) in
        [("--interrupt checkpoint --grace 1s", "TERM\n"), ("--interrupt restart --grace 10m", "")]
    {
        let daemon = Daemon::with_virtual_gpus(1, &Daemon::preemptive());
        let victim = daemon.submit(flags, "[ $HOTBERTH_ATTEMPT = 2 ] && exit; trap 'echo TERM >> signals' TERM; echo > ready; gate never");
        daemon.await_line("ready");
        daemon.await_state(daemon.submit("--urgent", "true"), State::Completed);
        assert_eq!(daemon.await_state(victim, State::Completed).preemptions, 1);
        assert_eq!(daemon.read("signals"), signals);
    }
}

#[test]
fn a_trainer_under_a_shell_that_dies_of_the_signal_is_told_too() {
    let daemon = Daemon::with_virtual_gpus(1, &Daemon::preemptive());
    let script =
        "[ -e saved ] && exit; (trap 'echo > saved; exit' TERM; echo > ready; gate never); true";
    let victim = daemon.submit("--interrupt checkpoint --grace 10m", script);
    daemon.await_line("ready");
    daemon.await_state(daemon.submit("--urgent", "[ -e saved ]"), State::Completed);
    daemon.await_state(victim, State::Completed);
}

#[test]
fn the_minimum_run_bounds_a_policy_that_reverses_itself() {
    let daemon = Daemon::with_virtual_gpus(
        1,
        &format!("min_run = '300ms'\npolicy = '{}'\nparameters.mode = 'flip'", component("pushy")),
    );
    let jobs = [(); 2].map(|()| daemon.submit("--interrupt restart", "gate go"));
    until("both were evicted twice", || jobs.iter().all(|&job| daemon.job(job).preemptions >= 2));
    let mut runs: Vec<_> = jobs
        .into_iter()
        .flat_map(|job| daemon.job(job).runs.into_iter().take(2).map(move |run| (run, job)))
        .collect();
    runs.sort_by_key(|(run, _)| run.start_s);
    assert_eq!(runs.iter().map(|&(_, job)| job).collect::<Vec<_>>(), [jobs, jobs].concat());
    assert!(runs.iter().all(|(run, _)| run.end_s.unwrap() - run.start_s >= Span(300_000)));
}

#[test]
fn a_victim_gets_no_signal_if_the_rest_of_the_plan_is_invalid() {
    let daemon = Daemon::with_virtual_gpus(
        1,
        &format!("{}parameters.mode = 'misplace'", Daemon::preemptive()),
    );
    let victim =
        daemon.submit("--interrupt checkpoint", "trap 'exit 9' TERM; echo > ready; gate go");
    daemon.await_line("ready");
    let urgent = daemon.submit("--urgent", "true");
    assert_contains(&daemon.job(urgent).reason.unwrap(), "there is no node 99");
    daemon.open_gate("go");
    assert_eq!(daemon.await_state(victim, State::Completed).preemptions, 0);
}
