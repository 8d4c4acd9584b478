//! What must hold of every bundled policy, on seeded random workloads.

use std::fmt::Write;
use std::sync::Arc;

use fastrand::Rng;
use hotberth::engine::Policy;
use hotberth::lab::sim::{
    Assumptions, Input, Layout, Schedule, SimOptions, Trace, TraceJob, simulate,
};
use hotberth::model::{Interrupt, Span, Time};
use hotberth::sandbox::BUNDLED;

use crate::support::sandbox;

fn policies() -> Vec<Arc<dyn Policy>> {
    let sandbox = sandbox();
    BUNDLED
        .iter()
        .map(|&(_, bytes)| sandbox.compile(bytes.into()).unwrap().configure(&[]).unwrap() as _)
        .collect()
}

fn layout(toml: &str) -> Layout {
    let file = tempfile::Builder::new().suffix(".toml").tempfile().unwrap();
    std::fs::write(&file, toml).unwrap();
    Layout::read(file.path()).unwrap()
}

fn trace(csv: &str) -> Vec<TraceJob> {
    Trace::parse(csv, None, Assumptions { oracle: false, interrupt: Interrupt::Checkpoint })
        .unwrap()
        .jobs
}

fn random_layout(random: &mut Rng) -> Layout {
    let mut toml = format!("tenants = [{{name = 't0', max_gpus = {}}}]\n", random.u8(2..40));
    let extras = [
        "",
        "",
        "reserved_for = 't1'",
        "labels = ['profiling']",
        "labels = ['profiling']",
        "cpus = 8",
    ];
    for group in 0..random.u8(1..5) {
        let gpus = if group == 0 { 4 } else { [0, 1, 2, 8][random.usize(..4)] };
        let (count, mib, extra) =
            (random.u8(1..3), random.u32(1..4) * 10_000, extras[random.usize(..extras.len())]);
        writeln!(toml, "[[nodes]]\nname = 'g{group}'\ncount = {count}\ngpus = {gpus}\ngpu_model = 'm{}'\ngpu_memory_mib = {mib}\n{extra}", group % 2).unwrap();
    }
    layout(&toml)
}

fn random_trace(random: &mut Rng, jobs: usize) -> Vec<TraceJob> {
    let mut csv = String::from(
        "job_id,submit_s,duration_s,gpus,tenant,user,name,cpus,gpu_memory_mib,gpu_model,estimate_s,interrupt,epoch_s,gpu_util,gmem,urgent\n",
    );
    for id in 0..jobs {
        let submit = random.usize(..jobs) * 100;
        let mut pick =
            |choices: &'static str| random.choice(choices.split(',').collect::<Vec<_>>()).unwrap();
        let cells = [
            "0,5,90,90,700,4000,30000",
            "0,1,1,1,1,2,4,8,12",
            "t0,t1,t2",
            "u0,u1,u2",
            ",train,test",
            ",,,2,12",
            ",,,15000",
            ",,,,m1",
        ];
        let more =
            [",60,5000", ",,,never,restart,freeze", ",,300", ",10,40,95", "2000,9000", "0,0,0,1"];
        let cells: Vec<_> = cells.into_iter().chain(more).map(&mut pick).collect();
        writeln!(csv, "{id},{submit},{}", cells.join(",")).unwrap();
    }
    trace(&csv)
}

#[test]
fn every_job_finishes_and_no_policy_is_ejected() {
    let policies = policies();
    for seed in 0..25 {
        let random = &mut Rng::with_seed(seed);
        let (layout, jobs, options) =
            (random_layout(random), random_trace(random, 120), SimOptions::default());
        for policy in &policies {
            let input = Input { jobs: &jobs, history: &[], layout: &layout, options: &options };
            let schedule = simulate(input, policy.clone(), |_| {})
                .unwrap_or_else(|error| panic!("seed {seed}: {error}"));
            assert_eq!(schedule.sim_jobs.len() + schedule.skipped.len(), jobs.len());
            for sim_job in &schedule.sim_jobs {
                let held =
                    sim_job.runs.iter().fold(Span::ZERO, |held, run| held + (run.end - run.start));
                assert!(
                    held >= sim_job.job.truth.duration,
                    "seed {seed}: job {} ran faster than alone",
                    sim_job.job.id
                );
            }
        }
    }
}

/// Every start and every end before some time, with where it was.
fn decisions_before(schedule: &Schedule, time: Time) -> Vec<String> {
    let runs =
        schedule.sim_jobs.iter().flat_map(|sim_job| &sim_job.runs).filter(|run| run.start < time);
    runs.map(|run| {
        format!(
            "{} {} {} {:?}",
            run.job.id,
            run.start,
            run.end.min(time),
            run.job.status.allocation
        )
    })
    .collect()
}

#[test]
fn no_policy_sees_ahead() {
    let layout = layout(
        "nodes = [{name = 'main', count = 3, gpus = 8, gpu_memory_mib = 24000}, {name = 'pool', gpus = 4, labels = ['profiling']}]",
    );
    let random = &mut Rng::with_seed(1);
    let (history, mut jobs, options) =
        (random_trace(random, 200), random_trace(random, 300), SimOptions::default());
    // A job whose last epoch has begun is not stopped, which would give its end away to the test.
    jobs.iter_mut().for_each(|job| job.truth.epoch = None);
    let moment = Time(0) + Span::from_secs(20_050);
    for policy in policies() {
        let run = |jobs| {
            simulate(
                Input { jobs, history: &history, layout: &layout, options: &options },
                policy.clone(),
                |_| {},
            )
            .unwrap()
        };
        let original = run(&jobs);
        let unfinished: Vec<_> = original
            .sim_jobs
            .iter()
            .filter(|sim_job| sim_job.runs.last().unwrap().end > moment)
            .collect();
        assert!(unfinished.iter().any(|sim_job| sim_job.runs[0].start < moment));

        let mut altered = jobs.clone();
        for job in altered
            .iter_mut()
            .filter(|job| unfinished.iter().any(|sim_job| sim_job.job.id == job.id))
        {
            job.truth.duration += Span::from_secs(random.u64(1..50_000));
        }
        let (other, name) = (run(&altered), &policy.identity().name);
        assert!(decisions_before(&original, moment) == decisions_before(&other, moment), "{name}");
        assert!(
            decisions_before(&original, Time(u64::MAX)) != decisions_before(&other, Time(u64::MAX)),
            "{name}"
        );
    }
}

#[test]
fn one_ending_may_release_thousands_of_jobs() {
    let layout = layout(
        "nodes = [{name = 'small', count = 150, gpus = 8, gpu_memory_mib = 16}, {name = 'large', count = 150, gpus = 8, gpu_memory_mib = 80}]",
    );
    let small: String = (1..=1_200).map(|id| format!("{id},100,10,1,40,never\n")).collect();
    let jobs = trace(&format!(
        "job_id,submit_s,duration_s,gpus,gpu_memory_mib,interrupt\n0,0,500,2400,,never\n{small}"
    ));
    let options = SimOptions::default();
    for policy in policies() {
        let schedule = simulate(
            Input { jobs: &jobs, history: &[], layout: &layout, options: &options },
            policy,
            |_| {},
        );
        assert!(schedule.unwrap().metrics().makespan_s < 700.0);
    }
}

#[test]
fn under_backfill_an_endless_stream_of_small_jobs_delays_a_large_one_only_so_long() {
    let backfill = sandbox()
        .compile(BUNDLED[2].1.into())
        .unwrap()
        .configure(&["patience=30m".parse().unwrap()])
        .unwrap();
    // Undeclared, honest, and far too low.
    for estimate in ["", "300", "1"] {
        let stream: String =
            (1..2_000).map(|id| format!("{id},{},300,1,{estimate}\n", id * 50)).collect();
        let jobs = trace(&format!(
            "job_id,submit_s,duration_s,gpus,estimate_s\nlarge,1000,100,8,\n{stream}"
        ));
        let input = Input {
            jobs: &jobs,
            history: &[],
            layout: &Layout::uniform(1, 8),
            options: &SimOptions::default(),
        };
        let wait = |schedule: Schedule| {
            schedule
                .sim_jobs
                .iter()
                .find(|sim_job| sim_job.job.id == "large")
                .map(|sim_job| sim_job.runs[0].start - sim_job.job.submit)
        };
        let waited = simulate(input, backfill.clone(), |_| {}).map(wait).unwrap().unwrap();
        assert!(
            waited <= Span::from_secs(if estimate.is_empty() { 300 } else { 1_800 + 300 }),
            "{estimate}: {waited}"
        );
    }
}
