//! Adding a file again, which updates its services while they answer.

use std::sync::atomic::{AtomicBool, Ordering};

use hotberth::api::State;

use crate::support::{ANY_PORT, Daemon, Frontend, Traffic, chat_server, emulated, fails, until};

/// Fails unless every request to `m` that is sent while `meanwhile` runs is answered whole.
fn with_chats(frontend: Frontend, meanwhile: impl FnOnce() + Send) {
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    assert!(frontend.chat("m", "hello").is_whole());
                }
            });
        }
        let result = scope.spawn(meanwhile).join();
        is_over.store(true, Ordering::Relaxed);
        result.unwrap();
    });
}

#[test]
fn a_server_is_updated_without_a_dropped_request_with_or_without_a_spare_gpu() {
    for (gpus, replicas) in [(1, 1), (2, 2), (3, 2)] {
        let daemon = Daemon::with_virtual_gpus(gpus, ANY_PORT);
        let file = |version| chat_server("m", version, &format!("min_replicas = {replicas}"));
        let frontend = daemon.serve_chat(&file("one"));
        let old = daemon.await_replicas("m", replicas);
        with_chats(frontend, || {
            daemon.serve_chat(&file("two"));
            old.iter().for_each(|&job| _ = daemon.await_state(job, State::Cancelled));
            daemon.await_replicas("m", replicas);
        });
        assert_eq!(frontend.chat("m", "hello").first_event().0, "two");
    }
}

#[test]
fn an_old_replica_finishes_its_requests_after_an_update() {
    let daemon = Daemon::with_virtual_gpus(2, ANY_PORT);
    let frontend = daemon.serve_chat(&chat_server("m", "one", ""));
    let mut chat = frontend.chat("m", "hold");
    assert_eq!(chat.first_event().0, "one");
    daemon.serve_chat(&chat_server("m", "two", ""));
    assert_eq!(frontend.chat("m", "hello").first_event().0, "two");
    daemon.open_gate("go");
    assert!(chat.is_whole());
    daemon.await_replicas("m", 1);
}

#[test]
fn an_update_that_fails_leaves_the_server_as_it_was() {
    for gpus in [1, 2] {
        let daemon = Daemon::with_virtual_gpus(gpus, ANY_PORT);
        let frontend = daemon.serve_chat(&chat_server("m", "one", ""));
        daemon.write("broken.toml", chat_server("m", "binary", ""));
        with_chats(frontend, || {
            fails(&mut daemon.cli("service add broken.toml"), "not speak HTTP")
        });
        assert_eq!(frontend.chat("m", "hello").first_event().0, "one");
        daemon.write("other.toml", emulated("m", ""));
        fails(&mut daemon.cli("service add other.toml"), "as another kind of service");
    }
}

#[test]
fn an_old_replica_keeps_a_gpu_that_another_job_would_take() {
    let daemon = Daemon::with_virtual_gpus(1, ANY_PORT);
    let file = |version| chat_server("m", version, "urgent = false");
    let frontend = daemon.serve_chat(&file("one"));
    let training = daemon.submit("", "gate never");
    daemon.serve_chat(&file("two"));
    assert_eq!(frontend.chat("m", "hello").first_event().0, "one");
    daemon.run(&format!("cancel {training}"));
    until("the new one answers", || frontend.chat("m", "hello").first_event().0 == "two");
}

#[test]
fn batched_services_are_updated_without_a_dropped_request() {
    let mut daemon = Daemon::with_virtual_gpus(2, ANY_PORT);
    let query = "[[queries]]\nname = 'both'\nslo_ms = 60000\nstages = [{ service = 'a' }, { service = 'b' }]";
    let frontend = daemon.serve(&[emulated("a", ""), emulated("b", ""), query.into()].concat());
    let old = daemon.workers();
    Traffic::during(frontend, &[("a", 1.0), ("both", 2.0)], |traffic| {
        daemon.write("broken.toml", emulated("a", "worker = { command = ['false'] }"));
        fails(&mut daemon.cli("service add broken.toml"), "exited with code 1");
        daemon.serve(&emulated("a", "slo_ms = 40000"));
        traffic.flow();
        daemon.serve(&emulated("b", "slo_ms = 50000"));
    });
    until("the old workers have gone", || daemon.workers().iter().all(|pid| !old.contains(pid)));
    let tally = daemon.service("a").tally;
    assert!(tally.on_time > 20 && tally.dropped == 0, "{tally:?}");

    daemon.crash();
    daemon.start();
    assert_eq!(daemon.frontend().infer("both", &[1.0]), Ok(vec![3.0]));
    assert_eq!(["a", "b"].map(|name| daemon.service(name).slo_ms), [40_000.0, 50_000.0]);
}

#[test]
fn an_updated_model_is_loaded_before_it_takes_over() {
    let daemon = Daemon::with_virtual_gpus(2, ANY_PORT);
    let script = format!(
        "echo >> starts; exec {} emulate {{socket}} \"[[16, 0.001]]\"",
        crate::support::PROGRAM
    );
    let file = emulated("model", &format!("worker = {{ command = ['sh', '-c', '{script}'] }}"));
    let frontend = daemon.serve(&file);
    daemon.write("services.toml", &file);
    daemon.run("service add services.toml");
    assert_eq!(frontend.infer("model", &[1.0]), Ok(vec![2.0]));
    // Each `add` starts one worker to try the model and one to serve it, and none after the switch.
    assert_eq!(daemon.read("starts").len(), 4);
}
