//! Adding and removing services, and their devices coming from jobs and going back.

use hotberth::api::{Measured, State};
use hotberth::model::{DeviceClass, Span};

use crate::support::{
    ANY_PORT, Daemon, Traffic, assert_contains, emulated, fails, process_state, until,
};

#[test]
fn services_outlast_the_daemon_and_their_workers_do_not() {
    let mut daemon = Daemon::with_virtual_gpus(1, ANY_PORT);
    let query = "[[queries]]\nname = 'both'\nslo_ms = 30000\nstages = [{ service = 'a' }, { service = 'b' }]";
    daemon.serve(
        &(emulated("a", "")
            + &emulated("b", "worker = { emulate = true, devices = ['cpu'] }")
            + query),
    );
    let is_pinned = |&pid: &u32| {
        let status = procfs::process::Process::new(pid as i32).and_then(|process| process.status());
        let cores = status.ok().and_then(|status| status.cpus_allowed_list);
        matches!(cores.as_deref(), Some([(first, last)]) if first == last)
    };
    until("a worker has a core of its own", || daemon.workers().iter().any(is_pinned));
    let workers = daemon.workers();

    daemon.crash();
    until("the workers have gone", || workers.iter().all(|&pid| process_state(pid).is_none()));
    daemon.start();
    assert_eq!(daemon.frontend().infer("both", &[1.0]), Ok(vec![3.0]));

    fails(&mut daemon.cli("service remove a"), "`both` uses `a`; remove both together");
    fails(&mut daemon.cli("service remove c"), "there is no service `c`");
    assert_eq!(daemon.run("service remove a both"), "Removed a, both.");
    until("only one worker is left", || daemon.workers().len() == 1 && !daemon.gpus()[0].serving);
    daemon.crash();
    daemon.start();
    assert_eq!(
        daemon.serving().services.iter().map(|service| &service.name).collect::<Vec<_>>(),
        ["b"]
    );
}

#[test]
fn serving_takes_the_gpu_of_a_job_that_may_be_stopped_and_gives_it_back() {
    let daemon = Daemon::with_virtual_gpus(2, &format!("{ANY_PORT}min_run = 0"));
    let [flexible, fixed] =
        ["--interrupt restart", ""].map(|flags| daemon.submit(flags, "gate go"));
    daemon.await_state(fixed, State::Running);
    daemon.serve(&emulated("model", ""));
    assert_eq!(
        [flexible, fixed].map(|job| daemon.job(job).state),
        [State::Waiting, State::Running]
    );
    assert_eq!(daemon.job(flexible).preemptions, 1);
    assert_contains(&daemon.run("gpus"), "serving");

    daemon.run("service remove model");
    daemon.await_state(flexible, State::Running);
}

#[test]
fn serving_grows_with_its_load_and_shrinks_again() {
    let daemon = Daemon::with_virtual_gpus(3, &format!("{ANY_PORT}serving_gpus = 2"));
    daemon.run("policy use nexus --set epoch=3s --set headroom=1");
    let frontend = daemon.serve(&emulated(
        "model",
        "batch = [1]\nlatency_ms = [30]\nworker = { emulate = true, length = 2 }",
    ));
    let held = || daemon.gpus().iter().filter(|gpu| gpu.serving).count();
    Traffic::during(frontend, &[("model", 1.0)], |_| until("it has two GPUs", || held() == 2));
    let job = daemon.submit("--gpus 2", "true");
    daemon.await_state(job, State::Completed);
    assert_eq!(held(), 1);
}

#[test]
fn profiling_measures_through_the_worker_and_adds_nothing() {
    let daemon = Daemon::with_virtual_gpus(1, ANY_PORT);
    daemon.write("one.toml", emulated("one", "batch = [2, 4]\nlatency_ms = [20, 60]"));
    let measured: Vec<Measured> =
        serde_json::from_str(&daemon.run("service profile one.toml --json")).unwrap();
    let steps: Vec<_> = measured[0]
        .steps
        .iter()
        .map(|step| (step.batch, step.latency_ms >= if step.batch <= 2 { 20.0 } else { 60.0 }))
        .collect();
    assert_eq!(steps, [(1, true), (2, true), (3, true), (4, true)]);
    assert!(daemon.serving().services.is_empty());

    daemon.run("service add one.toml");
    assert_contains(
        &daemon.run("service profile one"),
        "emulated, beside other traffic\nbatch = [1, 2, 3, 4]",
    );
}

#[test]
fn a_quiet_service_moves_to_a_core_and_back_without_a_failed_request() {
    let daemon = Daemon::with_virtual_gpus(1, &format!("{ANY_PORT}min_run = 0\nserving_cpus = 1"));
    daemon.run("policy use colocation-serving --set calm=1s");
    // A window is 10 s, so 16 requests in that time fill a batch.
    let worker = "slo_ms = 20000\nworker = { emulate = true, devices = ['gpu', 'cpu'], cpu_slowdown = 2, length = 2 }";
    let frontend = daemon.serve(&emulated("model", worker));
    let is_only_on =
        |class| matches!(&daemon.service("model").replicas[..], [only] if only.class == class);
    until("it is on a core", || is_only_on(DeviceClass::Cpu));
    assert_eq!(frontend.infer("model", &[1.0, 2.0]), Ok(vec![2.0, 3.0]));
    let job = daemon.submit("--interrupt restart", "gate never");
    daemon.await_state(job, State::Running);

    Traffic::during(frontend, &[("model", 1.0)], |_| {
        until("it is on the GPU", || is_only_on(DeviceClass::Gpu))
    });
    assert_eq!((daemon.job(job).state, daemon.service("model").tally.dropped), (State::Waiting, 0));
}

#[test]
fn a_quiet_service_keeps_its_gpu_while_jobs_wait_for_cores_and_another_is_idle() {
    let daemon = Daemon::with_virtual_gpus(2, &format!("{ANY_PORT}cpus = 2\nserving_cpus = 1"));
    daemon.run("policy use colocation-serving --set calm=500ms");
    let worker = "slo_ms = 20000\nworker = { emulate = true, devices = ['gpu', 'cpu'] }";
    daemon.submit("--gpus 0 --cpus 1", "gate never");
    let waiting = daemon.submit("--gpus 0 --cpus 2", "true");
    daemon.serve(&emulated("model", worker));
    let is_only_on =
        |class| matches!(&daemon.service("model").replicas[..], [only] if only.class == class);
    let calm_long_over = daemon.job(1).ran_for_s + Span::from_secs(4);
    daemon.await_job(1, |job| job.ran_for_s > calm_long_over);
    assert!(is_only_on(DeviceClass::Gpu));
    daemon.run(&format!("cancel {waiting}"));
    until("it is on a core", || is_only_on(DeviceClass::Cpu));
}
