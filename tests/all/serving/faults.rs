//! Workers and policies that fail, or are swapped, under load.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::{
    ANY_PORT, Daemon, Traffic, assert_contains, component, emulated, fails, until,
};

#[test]
fn a_killed_worker_is_replaced_and_its_requests_are_run_again() {
    let daemon = Daemon::with_virtual_gpus(1, ANY_PORT);
    Traffic::during(daemon.serve(&emulated("model", "")), &[("model", 1.0)], |traffic| {
        for _ in 0..2 {
            let [worker] = daemon.workers()[..] else { panic!("there is one worker") };
            kill(Pid::from_raw(worker as i32), Signal::SIGKILL).unwrap();
            until("another has started", || daemon.workers().iter().any(|&other| other != worker));
            traffic.flow();
        }
    });
    assert_contains(&daemon.read("daemon.log"), "a replica is lost");
}

#[test]
fn a_worker_is_replaced_while_another_model_is_tried_on_its_gpu() {
    let daemon = Daemon::with_virtual_gpus(1, ANY_PORT);
    let frontend = daemon.serve(&emulated("model", ""));
    let [worker] = daemon.workers()[..] else { panic!("there is one worker") };
    let script = "touch tried; until [ -e go ]; do sleep 0.05; done";
    daemon.write(
        "slow.toml",
        emulated("slow", &format!("worker = {{ command = ['sh', '-c', '{script}'] }}")),
    );
    std::thread::scope(|scope| {
        scope.spawn(|| fails(&mut daemon.cli("service add slow.toml"), "exited with code 0"));
        until("it is being tried", || daemon.path("tried").exists());
        kill(Pid::from_raw(worker as i32), Signal::SIGKILL).unwrap();
        let answer = frontend.infer("model", &[1.0]);
        daemon.write("go", "");
        assert_eq!(answer, Ok(vec![2.0]));
    });
}

#[test]
fn no_request_is_lost_to_a_swap_or_an_ejection() {
    let mut daemon = Daemon::with_virtual_gpus(1, ANY_PORT);
    let serving = |daemon: &Daemon| daemon.status().serving.unwrap();
    Traffic::during(daemon.serve(&emulated("model", "")), &[("model", 1.0)], |traffic| {
        assert_contains(
            &daemon.run("policy use timeout-batch --set delay=0.001"),
            "The serving policy is now timeout-batch",
        );
        traffic.flow();
        daemon.run("policy rollback --serving");
        assert_eq!(serving(&daemon).active.identity.name, "nexus");
        traffic.flow();

        let faulty = format!("policy use {} --set fault=", component("faulty-serving"));
        fails(&mut daemon.cli(&format!("{faulty}trap-in-plan")), "it trapped");
        daemon.run(&format!("{faulty}loop"));
        until("it is ejected", || !serving(&daemon).ejections.is_empty());
    });
    daemon.run("policy use timeout-batch");
    daemon.crash();
    daemon.start();
    let status = serving(&daemon);
    let names = [status.active, status.previous.unwrap()].map(|policy| policy.identity.name);
    assert_eq!(
        (names, status.ejections[0].successor.as_str()),
        (["timeout-batch".into(), "nexus".into()], "nexus")
    );
    assert_eq!((daemon.policy().as_str(), daemon.status().ejections.len()), ("fifo", 0));
}

#[test]
fn a_service_that_cannot_work_is_refused_and_leaves_nothing_behind() {
    let daemon = Daemon::with_virtual_gpus(1, ANY_PORT);
    let measured = format!(
        "[[services]]\nname = 'm'\nslo_ms = 50\nworker.command = ['{}', 'emulate', '{{port}}', '[[64, 0.04]]']",
        crate::support::PROGRAM
    );
    for (file, expected) in [
        (emulated("m", "slo_ms = 15"), "the smallest that can is 20 ms"),
        (measured, "a target of 50 ms cannot be met"),
        (
            emulated("m", "worker = { command = ['sh', '-c', 'echo no such model; exit 3'] }"),
            "exited with code 3, and last wrote: no such model",
        ),
        (
            emulated("m", "worker = { command = ['sleep', '100'], start_timeout = '200ms' }"),
            "raise `start_timeout`",
        ),
        (
            emulated("m", "worker = { command = ['no-such-program'] }"),
            "cannot run `no-such-program`",
        ),
        (emulated("m", "worker = { onxx = 'x' }"), "unknown field `onxx`"),
        (emulated("m", "worker = {}"), "exactly one of"),
        (emulated("m", "memory_mib = 999999"), "more than any of its devices has"),
    ] {
        daemon.write("bad.toml", emulated("good", "") + &file);
        fails(&mut daemon.cli("service add bad.toml"), expected);
    }
    assert_contains(&daemon.run("service logs m"), "no such model");
    assert!(daemon.serving().services.is_empty() && daemon.workers().is_empty());
    until("the GPU is back", || !daemon.gpus()[0].serving);
}
