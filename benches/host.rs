//! The daemon: launching, restarting and sampling.

use std::fs::OpenOptions;
use std::io::Read;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode};
use hotberth::api::State;
use hotberth::daemon::config::Config;
use hotberth::model::{JobId, Profile};
use hotberth::node::nvml::Driver;
use hotberth::node::sampler::{RunStart, Sampler};
use hotberth::node::wall_clock;
use nix::sys::signal::Signal;

use crate::support::{Bystander, Daemon, Stub, succeeds};
use crate::with_tail;

const STORED_JOBS: u32 = 100_000;

/// From running a submitting command until the job that it names has written to a pipe.
fn time_to_start(submit: &mut Command, directory: &Path) -> Duration {
    let path = directory.join("pipe");
    _ = nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU);
    let mut pipe = OpenOptions::new().read(true).write(true).open(path).expect("the pipe is there");
    submit.args(["sh", "-c", "echo > pipe"]).current_dir(directory).stdout(Stdio::null());
    let started = Instant::now();
    let mut client = submit.spawn().expect("the client starts");
    pipe.read_exact(&mut [0]).expect("the job writes");
    let took = started.elapsed();
    assert!(client.wait().is_ok_and(|status| status.success()));
    took
}

/// The peer is task-spooler, which keeps its queue only in memory.
pub fn launch(criterion: &mut Criterion) {
    let daemon = Daemon::with_virtual_gpus(1, "");
    let (directory, mut submitted) = (daemon.path(""), 0);
    with_tail(criterion, "launch/hotberth", || {
        let took = time_to_start(&mut daemon.cli("submit --"), &directory);
        submitted += 1;
        daemon.run(&format!("wait {submitted}"));
        took
    });

    let spooler = |flag: &str| {
        let mut command = Command::new("tsp");
        command
            .arg(flag)
            .env("TS_SOCKET", directory.join("tsp"))
            .env("TMPDIR", &directory)
            .env("TS_MAXFINISHED", "10");
        command
    };
    if spooler("-V").output().is_err() {
        return println!("launch/task-spooler: not run, because `tsp` is not installed\n");
    }
    with_tail(criterion, "launch/task-spooler", || {
        let took = time_to_start(&mut spooler("--"), &directory);
        succeeds(&mut spooler("-w"));
        took
    });
    _ = spooler("-K").output();
}

/// From starting the daemon until it answers. The peer is the same daemon with one job stored.
pub fn restart(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("restart");
    group
        .sample_size(10)
        .sampling_mode(SamplingMode::Flat)
        .measurement_time(Duration::from_secs(12));
    for jobs in [1, STORED_JOBS] {
        let mut daemon = None;
        group.bench_function(jobs.to_string(), |bencher| {
            let daemon = daemon.get_or_insert_with(|| with_history(jobs));
            let mut restart = |_| {
                daemon.crash();
                let started = Instant::now();
                daemon.start();
                started.elapsed()
            };
            bencher.iter_custom(|times| (0..times).map(&mut restart).sum());
        });
    }
}

/// The whole command, with 100,000 ended jobs stored. The peer is a command that lists next to nothing.
pub fn listing(criterion: &mut Criterion) {
    let mut daemon = None;
    for command in ["jobs", "jobs --json", "jobs --all --last 100", "gpus"] {
        with_tail(criterion, &format!("listing/{command}"), || {
            let daemon = daemon.get_or_insert_with(|| {
                let daemon = with_history(STORED_JOBS);
                daemon.submit("", "gate never");
                daemon.run("submit --array 10000 -- true");
                daemon
            });
            let started = Instant::now();
            daemon.run(command);
            started.elapsed()
        });
    }
    daemon.iter().for_each(|daemon| _ = daemon.run("drain"));
}

/// Copies of a job that really ran, a minute apart.
fn with_history(jobs: u32) -> Daemon {
    let mut daemon = Daemon::with_virtual_gpus(1, "");
    daemon.await_state(daemon.submit("", "sleep 0.2"), State::Completed);
    daemon.stop(Signal::SIGTERM);
    let earlier = |path: &str| format!("'{path}', (progress ->> '{path}') - 60 * ({jobs} - n)");
    let times = ["$.runs[0].start_s", "$.runs[0].end_s", "$.ending.at"].map(earlier).join(", ");
    let copy = format!(
        "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {jobs})
         INSERT INTO jobs SELECT n + 1, owner, submitted_us - 60000000 * ({jobs} - n), request,
             json_set(progress, '$.ending.sequence', n, {times}), n FROM numbers, jobs WHERE id = 1 AND n < {jobs};
         INSERT INTO programs SELECT id, account, program FROM jobs, programs WHERE job = 1 AND id > 1;"
    );
    rusqlite::Connection::open(daemon.path("state/hotberth.db"))
        .and_then(|database| database.execute_batch(&copy))
        .expect("the copies are made");
    daemon.start();
    assert_eq!(daemon.job(jobs.into()).state, State::Completed);
    daemon
}

/// One sample of eight busy GPUs, through the stub, which has none of a real driver's delays.
pub fn sampling(criterion: &mut Criterion) {
    let directory = tempfile::tempdir().expect("there is a temporary directory");
    let jobs = [(); 8].map(|()| Bystander::start());
    let stub = Stub::install(directory.path(), &Stub::cards(jobs.len()));
    let driver = Driver::load(&stub.0.join("libnvidia-ml.so.1")).expect("the stub loads");
    let (devices, config) = (driver.discover().expect("it has GPUs"), Config::default());
    let mut sampler = Sampler::new(Some(driver), &devices, config.warm_up);
    for (gpu, job) in jobs.iter().enumerate() {
        stub.add(&format!("list GPU-{gpu} {0} 9000\nbusy GPU-{gpu} {0} 90 50", job.pid()));
        let run = RunStart { at: wall_clock(), resumed: false, bytes_read_before: 0 };
        sampler.watch(run.at, JobId(gpu as u64), vec![gpu], run, Profile::default());
        sampler.set_supervisor(JobId(gpu as u64), job.pid());
    }
    with_tail(criterion, &format!("sampling/8 GPUs every {}", config.sample_every), || {
        let started = Instant::now();
        assert_eq!(sampler.sample(wall_clock()).1.len(), jobs.len());
        started.elapsed()
    });
}
