//! The engine and the sandbox: a decision, a swap, and a month of a real cluster.

use std::collections::VecDeque;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode};
use hotberth::engine::{Effect, Engine, Pause, Policy};
use hotberth::model::{Interrupt, JobId, Outcome, Request, Rules, Span, Time};
use hotberth::sandbox::{BUNDLED, Options, Sandbox};
use hotberth::sim::{Layout, TraceJob, sample_trace};
use nix::sys::resource::{UsageWho, getrusage};

use crate::support::{hotberth, shared, succeeds};
use crate::with_tail;

const WAITING: usize = 2_048;

/// 128 GPUs, all busy, and a long queue.
pub struct Cluster {
    engine: Engine,
    running: VecDeque<JobId>,
    random: fastrand::Rng,
    submitted: u64,
    /// Whether jobs may be stopped, and a fifth are urgent.
    preemptive: bool,
}

impl Cluster {
    pub fn new(policy: Option<Arc<dyn Policy>>) -> Self {
        let mut engine =
            Engine::new(Time(0), Rules::default(), Layout::uniform(16, 8).nodes, Vec::new());
        policy.into_iter().for_each(|policy| engine.install(policy));
        let preemptive = ["astraea", "pickyman"].contains(&engine.identity().name.as_str());
        let mut cluster = Self {
            engine,
            running: VecDeque::new(),
            random: fastrand::Rng::with_seed(1),
            submitted: 0,
            preemptive,
        };
        (0..2).for_each(|_| _ = cluster.turn());
        cluster
    }

    /// One job ends and the queue is topped up. Returns how long it takes to decide what follows.
    pub fn turn(&mut self) -> Duration {
        // Leases and minimum run times must run out now and then.
        self.engine
            .advance(self.engine.now() + Span::from_secs(if self.preemptive { 60 } else { 1 }));
        self.running
            .pop_front()
            .into_iter()
            .for_each(|job| self.engine.end(job, Outcome::Completed));
        while self.engine.cluster().jobs.len() < WAITING + self.running.len() {
            self.submitted += 1;
            let estimate = Some(Span::from_secs(self.random.u64(1..86_400)));
            let request = Request {
                gpus: [1, 1, 2, 4][self.random.usize(..4)],
                estimate,
                tenant: format!("t{}", self.random.u8(..8)),
                urgent: self.preemptive && self.random.u8(..5) == 0,
                interrupt: if self.preemptive { Interrupt::Checkpoint } else { Interrupt::Never },
                ..Request::default()
            };
            self.engine.submit(JobId(self.submitted), Arc::new(request)).expect("it fits");
        }
        let started = Instant::now();
        self.engine.schedule();
        let took = started.elapsed();
        let mut effects = Vec::new();
        self.engine.drain_effects(&mut effects);
        for effect in effects {
            match effect {
                Effect::Launch { job, .. } => self.running.push_back(job.id),
                Effect::Stop { job, .. } => {
                    self.running.retain(|&other| other != job);
                    self.engine.paused(job, Pause { preempted: true, frozen: false });
                }
                Effect::Ejected(ejection) => panic!("{ejection:?}"),
                _ => {}
            }
        }
        took
    }
}

/// As the daemon runs them, with the wall-clock backstop.
fn policies() -> Vec<Arc<dyn Policy>> {
    let sandbox =
        Sandbox::new(&Options { cache_dir: None, backstop: Some(Duration::from_secs(5)) })
            .expect("it starts");
    let load = |&(_, bytes): &(&str, &[u8])| {
        sandbox.compile(bytes.into()).and_then(|component| component.configure(&[]))
    };
    // Between its ticks, `tiresias` decides nothing.
    BUNDLED
        .iter()
        .filter(|(name, _)| *name != "tiresias")
        .map(|bundled| load(bundled).expect("it is bundled") as _)
        .collect()
}

/// The native fallback is the peer: it needs no sandbox, and walks the whole queue.
pub fn decision(criterion: &mut Criterion) {
    for policy in policies().into_iter().map(Some).chain([None]) {
        let mut cluster = Cluster::new(policy);
        with_tail(criterion, &format!("decision/{}", cluster.engine.identity().name), || {
            cluster.turn()
        });
    }
}

/// The pause is the part of a swap that happens on the scheduling thread.
pub fn swap(criterion: &mut Criterion) {
    let mut policies = policies().into_iter().cycle();
    let mut cluster = Cluster::new(policies.next());
    let mut swap = || {
        let started = Instant::now();
        let briefing = cluster.engine.begin_swap();
        let briefed = started.elapsed();
        let rehearsal = briefing.rehearse(policies.next().expect("they go round"));
        let rehearsed = started.elapsed() - briefed;
        cluster.turn();
        let resumed = Instant::now();
        cluster.engine.finish_swap(rehearsal).expect("the policy is sound");
        (briefed + resumed.elapsed(), rehearsed)
    };
    with_tail(criterion, "swap/pause", || swap().0);
    with_tail(criterion, "swap/warm-up", || swap().1);
}

/// The whole command on the synthetic workload, in which `fifo` does no probing and no checking.
fn colocation(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("colocation");
    group
        .sample_size(10)
        .sampling_mode(SamplingMode::Flat)
        .measurement_time(Duration::from_secs(10));
    for policy in ["colocation", "fifo"] {
        group.bench_function(policy, |bencher| {
            let directory = tempfile::tempdir().expect("there is a temporary directory");
            let mut python = Command::new("python3");
            succeeds(
                python.arg(shared("workloads.py")).args(["colocation", "1"]).arg(directory.path()),
            );
            let mut sim =
                hotberth("sim --trace trace.csv --cluster cluster.toml --policy".split(' '));
            sim.arg(policy).current_dir(&directory);
            bencher.iter(|| succeeds(&mut sim));
        });
    }
}

/// The whole command, from reading the trace to printing. The peer only checks the schedule.
pub fn venus(criterion: &mut Criterion) {
    let runs = tempfile::NamedTempFile::new().expect("there is a temporary directory");
    let inputs =
        || [shared("data/venus-sept/jobs.csv"), shared("data/venus-sept/partitioned.toml")];
    let sim = |flags: &str| {
        let ([trace, cluster], mut command) =
            (inputs(), hotberth(format!("sim --json --policy {flags}").split(' ')));
        command.arg("--trace").arg(trace).arg("--cluster").arg(cluster);
        command
    };
    let mut group = criterion.benchmark_group("venus");
    group
        .sample_size(20)
        .sampling_mode(SamplingMode::Flat)
        .measurement_time(Duration::from_secs(15));
    let mut has_run = false;
    for (name, flags) in [("fifo", "fifo"), ("sjf", "sjf --oracle")] {
        group.bench_function(name, |bencher| {
            bencher.iter(|| has_run = !succeeds(&mut sim(flags)).is_empty())
        });
    }
    if has_run {
        println!("venus: peak memory {:.0} MB\n", largest_child_mb());
    }
    group.sample_size(10).measurement_time(Duration::from_secs(40)).bench_function(
        "lucid",
        |bencher| {
            let mut lucid = hotberth("sim --policy lucid --unmeasured-pairs full".split(' '));
            let files = [
                ("--trace", "venus-sept/jobs.csv"),
                ("--cluster", "venus-sept/lucid.toml"),
                ("--history", "venus-history/jobs.csv"),
                ("--pair-speeds", "lucid-colocation/colocate_info.csv"),
            ];
            files
                .into_iter()
                .for_each(|(flag, file)| _ = lucid.arg(flag).arg(shared("data").join(file)));
            bencher.iter(|| succeeds(&mut lucid));
        },
    );
    for policy in ["astraea", "pickyman"] {
        group.bench_function(policy, |bencher| {
            let mut sim = hotberth(["sim", "--policy", policy, "--trace"]);
            sim.arg(&inputs()[0]).arg("--cluster").arg(shared("data/venus-sept/tight.toml"));
            bencher.iter(|| succeeds(&mut sim));
        });
    }
    group.measurement_time(Duration::from_secs(15)).bench_function("audit.py", |bencher| {
        succeeds(sim("fifo").arg("--runs-out").arg(runs.path()));
        bencher.iter(|| {
            succeeds(
                Command::new("python3").arg(shared("audit.py")).args(inputs()).arg(runs.path()),
            )
        });
    });
}

/// Many wake-ups, and then many jobs: one run of each size, since the largest takes half a minute.
/// Each process is larger than all before it.
pub fn scale(criterion: &mut Criterion) {
    colocation(criterion);
    let mut is_wanted = false;
    criterion.bench_function("scale/making 1000 jobs", |bencher| {
        bencher.iter(|| is_wanted = !sample_trace(1_000, 1).is_empty())
    });
    for jobs in [250_000, 500_000, 1_000_000].into_iter().filter(|_| is_wanted) {
        let rows =
            sample_trace(jobs, 1).into_iter().map(|TraceJob { id, submit, request, truth }| {
                format!(
                    "{id},{submit},{},{},{}\n",
                    truth.duration.as_secs_f64(),
                    request.gpus,
                    request.estimate.unwrap_or_default().as_secs_f64()
                )
            });
        let trace = tempfile::NamedTempFile::new().expect("there is a temporary directory");
        std::fs::write(
            &trace,
            format!("job_id,submit_s,duration_s,gpus,estimate_s\n{}", rows.collect::<String>()),
        )
        .expect("it is writable");
        for policy in ["fifo", "backfill"] {
            let started = Instant::now();
            succeeds(
                hotberth(["sim", "--cluster", "5x8", "--policy", policy, "--trace"])
                    .arg(trace.path()),
            );
            println!(
                "scale/{policy}: {jobs} jobs in {:.1?}, peak memory {:.0} MB",
                started.elapsed(),
                largest_child_mb()
            );
        }
    }
}

fn largest_child_mb() -> f64 {
    getrusage(UsageWho::RUSAGE_CHILDREN).expect("the kernel counts").max_rss() as f64 * 1_024.0
        / 1e6
}
