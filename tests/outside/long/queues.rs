//! The bundled policies on long and awkward queues: none is ejected, none lets one owner hold the
//! others up, and their cost grows no faster than the queue.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use fastrand::Rng;
use hotberth::engine::{Call, Instance, Policy};
use hotberth::lab::sim::{Assumptions, Input, Layout, SimOptions, Trace, simulate};
use hotberth::model::{
    Decision, Event, Explanation, Fault, FaultKind, Identity, Interrupt, JobId, Span, Time,
};
use hotberth::sandbox::{BUNDLED, Setting};

use crate::support::{sandbox, variable};

const ENOUGH: &str = "the test has seen enough";

/// A policy that adds up its fuel, and ends the simulation after some calls.
struct Metered {
    policy: Arc<dyn Policy>,
    fuel: Arc<AtomicU64>,
    calls: u64,
}

struct MeteredInstance {
    instance: Box<dyn Instance>,
    fuel: Arc<AtomicU64>,
    calls_left: u64,
}

impl Policy for Metered {
    fn identity(&self) -> &Arc<Identity> {
        self.policy.identity()
    }

    fn instantiate(&self) -> Result<Box<dyn Instance>, Fault> {
        let (instance, fuel) = (self.policy.instantiate()?, self.fuel.clone());
        Ok(Box::new(MeteredInstance { instance, fuel, calls_left: self.calls }))
    }
}

impl Instance for MeteredInstance {
    fn decide(&mut self, call: Call<'_>, events: &[Event]) -> Result<Decision, Fault> {
        let calls_left = self.calls_left.checked_sub(1);
        self.calls_left = calls_left.ok_or_else(|| Fault::new(FaultKind::Stall, ENOUGH))?;
        let decision = self.instance.decide(call, events);
        self.fuel.fetch_add(self.cost().fuel, Ordering::Relaxed);
        decision
    }

    fn explain(&mut self, call: Call<'_>, job: JobId) -> Result<Option<Explanation>, Fault> {
        self.instance.explain(call, job)
    }

    fn train(&mut self, call: Call<'_>) -> Result<Option<Vec<u8>>, Fault> {
        self.instance.train(call)
    }

    fn cost(&self) -> hotberth::model::Cost {
        self.instance.cost()
    }
}

/// Returns every bundled job policy, with the settings if it has such parameters.
fn policies_with(settings: &[Setting]) -> Vec<Arc<dyn Policy>> {
    let sandbox = sandbox();
    let configure = |&(_, bytes): &(&str, &[u8])| {
        let component = sandbox.compile(bytes.into()).unwrap();
        component.configure(settings).or_else(|_| component.configure(&[])).unwrap() as _
    };
    BUNDLED.iter().map(configure).collect()
}

/// Returns every bundled job policy. Those that keep room only after weeks do so after hours.
fn policies() -> Vec<Arc<dyn Policy>> {
    policies_with(&["starvation=6h".parse().unwrap()])
}

/// A cluster and a trace, as their files would have them.
#[derive(Default)]
struct Queue {
    cluster: String,
    /// The trace without its header and its ids.
    rows: String,
    max_gpus_per_user: Option<u32>,
}

const COLUMNS: &str = "submit_s,duration_s,gpus,cpus,user,tenant,estimate_s,interrupt,urgent,gpu_memory_mib,gpu_util,gmem,memory_mib";

impl Queue {
    fn on(nodes: usize, node: &str) -> Self {
        let cluster = format!("[[nodes]]\nname = 'node'\ncount = {nodes}\n{node}\n");
        Self { cluster, ..Self::default() }
    }

    fn limited_to(self, max_gpus_per_user: Option<u32>) -> Self {
        Self { max_gpus_per_user, ..self }
    }

    /// Adds jobs, of which `row` gives the leading cells.
    fn with(mut self, count: usize, mut row: impl FnMut(usize) -> String) -> Self {
        for row in (0..count).map(&mut row) {
            let missing = COLUMNS.matches(',').count() - row.matches(',').count();
            writeln!(self.rows, "{row}{}", ",".repeat(missing)).unwrap();
        }
        self
    }

    /// Simulates some calls of a policy. Returns their fuel and, if every job has ended, when each
    /// first started.
    fn run(&self, policy: &Arc<dyn Policy>, calls: u64) -> Result<(u64, Vec<Time>), String> {
        let rows = self.rows.lines().enumerate().map(|(id, row)| format!("{id},{row}\n"));
        let csv = format!("job_id,{COLUMNS}\n{}", rows.collect::<String>());
        let assumptions = Assumptions { oracle: false, interrupt: Interrupt::Never };
        let jobs = Trace::parse(&csv, None, assumptions).unwrap().jobs;
        let (layout, mut options) = (Layout::parse(&self.cluster).unwrap(), SimOptions::default());
        options.rules.max_gpus_per_user = self.max_gpus_per_user;
        let metered = Arc::new(Metered { policy: policy.clone(), fuel: Arc::default(), calls });
        let input = Input { jobs: &jobs, history: &[], layout: &layout, options: &options };
        let mut starts = Vec::new();
        match simulate(input, metered.clone(), |_| {}) {
            Ok(schedule) => {
                starts.resize(jobs.len(), Time(0));
                for it in &schedule.sim_jobs {
                    starts[it.job.id.parse::<usize>().unwrap()] = it.runs[0].start;
                }
            }
            Err(error) if error.to_string().contains(ENOUGH) => {}
            Err(error) => return Err(error.to_string()),
        }
        Ok((metered.fuel.load(Ordering::Relaxed), starts))
    }
}

/// Fails with every complaint that `check` has about any policy.
#[track_caller]
fn every_policy(
    policies: &[Arc<dyn Policy>],
    check: impl Fn(&Arc<dyn Policy>) -> Result<(), String>,
) {
    let complaints = policies
        .iter()
        .filter_map(|policy| Some(format!("{}: {}", policy.identity().name, check(policy).err()?)));
    assert_eq!(complaints.collect::<Vec<_>>(), [""; 0]);
}

fn assert_none_is_ejected(queue: &Queue) {
    every_policy(&policies(), |policy| queue.run(policy, 20).map(drop));
}

#[test]
fn thousands_of_running_jobs_without_gpus_eject_no_policy() {
    assert_none_is_ejected(
        &Queue::on(1, "gpus = 8\ncpus = 64")
            .with(6_000, |_| "0,1000,0".into())
            .with(2, |job| format!("{},500,{}", 10 + 10 * job, [1, 8][job]))
            .with(60, |_| "30,100,1".into()),
    );
}

#[test]
fn a_thousand_tenants_eject_no_policy() {
    let random = &mut Rng::with_seed(2);
    assert_none_is_ejected(&Queue::on(1, "gpus = 8\ncpus = 128").with(12_000, |job| {
        let (gpus, cpus) = ([0, 1, 1, 2, 4, 8][random.usize(..6)], random.u8(1..=16));
        format!(
            "{},{},{gpus},{cpus},,t{},,checkpoint",
            job / 6_000 * 100,
            random.u32(100..5_000),
            job % 1_000
        )
    }));
}

#[test]
fn jobs_on_hundreds_of_nodes_eject_no_policy() {
    assert_none_is_ejected(
        &Queue::on(250, "gpus = 8")
            .with(2_000, |job| format!("0,{},1,,,t0,,checkpoint", 90_000 + job))
            .with(20, |job| format!("2000,500,1600,,,t{},60,checkpoint,{}", job % 10, job % 2))
            .with(100, |_| "2001,100,1,,,t1,,checkpoint".into()),
    );
}

/// Returns a few groups of similar jobs, each of which is large or awkward in some way.
fn awkward_queue(random: &mut Rng, jobs: usize) -> Queue {
    fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
        choices[random.usize(..choices.len())]
    }
    let (nodes, width) = pick(random, &[(1, 8), (1, 128), (12, 8), (100, 1), (250, 8), (600, 4)]);
    let cores = pick(random, &["", "cpus = 16", "cpus = 128\nmem_bw_gbs = 100"]);
    let node = format!("gpus = {width}\ngpu_memory_mib = 80000\nmemory_mib = 100000\n{cores}");
    let mut queue =
        Queue::on(nodes, &node).limited_to(pick(random, &[None, None, Some(2), Some(64)]));
    let tenants = pick(random, &[1, 5, 1_000]);
    for tenant in 0..pick(random, &[0, 0, 0, 3, 200]).min(tenants) {
        writeln!(
            queue.cluster,
            "[[nodes]]\nname = 'own{tenant}'\n{node}\nreserved_for = 't{tenant}'"
        )
        .unwrap();
    }
    queue.cluster += pick(
        random,
        &[
            "",
            "",
            "[[nodes]]\nname = 'small'\ngpus = 8\ngpu_memory_mib = 100\nlabels = ['profiling']\n",
        ],
    );
    queue.cluster += pick(random, &["", "", "[[tenants]]\nname = 't0'\nmax_gpus = 16\n"]);

    let (all, mut submit) = (nodes * width, 0);
    queue = queue.with(1, |_| "0,5,1".into());
    for _ in 0..random.u8(2..=5) {
        let count = pick(random, &[30, 300, jobs / 2, jobs]);
        let sizes = pick(
            random,
            &[
                [0; 3],
                [1; 3],
                [1; 3],
                [0, 1, 8],
                [2, 4, 8],
                [1, all / 8, all / 2],
                [all * 4 / 5; 3],
            ],
        );
        let (cpus, users) = (pick(random, &[0, 0, 1, 16]), pick(random, &[1, 50, 5_000]));
        let interrupt =
            pick(random, &["never", "never", "checkpoint", "checkpoint", "restart", "freeze"]);
        let (urgent, declares, shares) = (random.u8(..4) / 3, random.bool(), random.bool());
        let (longest, falling_memory) = (pick(random, &[600, 3_000_000]), random.u8(..4) == 0);
        let reserves_ram = random.u8(..4) == 0;
        queue = queue.with(count, |job| {
            let (duration, gpus) = (random.u32(longest / 2..longest), pick(random, &sizes));
            let cell = |is_given: bool, number: usize| {
                if is_given { number.to_string() } else { String::new() }
            };
            format!(
                "{submit},{duration},{gpus},{},u{},t{},{},{interrupt},{urgent},{},{},2000,{}",
                random.u8(cpus.min(1)..=cpus),
                job % users,
                job % tenants,
                cell(declares, duration as usize),
                cell(falling_memory && gpus > 0, 80_000 - job % 70_000),
                cell(shares, random.usize(5..100)),
                cell(reserves_ram, random.usize(1_000..30_000)),
            )
        });
        submit += pick(random, &[0, 1, 100, 1_000, 300_000]);
    }
    queue
}

#[test]
fn a_search_for_awkward_queues_ejects_no_policy() {
    let (policies, first) = (policies(), variable("HOTBERTH_QUEUES_FROM", 0));
    let jobs = variable("HOTBERTH_QUEUE_JOBS", 1_500) as usize;
    let queues: Vec<_> = (first..first + variable("HOTBERTH_QUEUES", 8))
        .map(|seed| (seed, awkward_queue(&mut Rng::with_seed(seed), jobs)))
        .collect();
    every_policy(&policies, |policy| {
        let ejections = queues.iter().filter_map(|(seed, queue)| {
            Some(format!("seed {seed}: {}", queue.run(policy, 30).err()?))
        });
        ejections.reduce(|all, next| format!("{all}; {next}")).map_or(Ok(()), Err)
    });
}

#[test]
fn nobody_waits_behind_an_owner_who_is_at_a_limit() {
    let policies = policies();
    let by_tenant = Queue::on(1, "gpus = 8\n[[tenants]]\nname = 'many'\nmax_gpus = 2");
    for (queue, tenant) in
        [(Queue::on(1, "gpus = 8").limited_to(Some(2)), "many"), (by_tenant, "few")]
    {
        let queue = queue
            .with(300, |job| format!("0,{},1,,ann,many", 600 + job))
            .with(2, |job| format!("{},60,1,,bob,{tenant}", [120, 60_000][job]));
        every_policy(&policies, |policy| match queue.run(policy, u64::MAX)?.1[300..] {
            [early, late] if early <= seconds(180) && late <= seconds(60_060) => Ok(()),
            ref starts => Err(format!("the other owner's jobs started at {starts:?}")),
        });
    }
}

#[test]
fn an_owners_narrow_jobs_do_not_starve_its_wide_one() {
    let policies = policies();
    let by_tenant = Queue::on(1, "gpus = 8\n[[tenants]]\nname = 'all'\nmax_gpus = 4");
    for queue in [Queue::on(1, "gpus = 8").limited_to(Some(4)), by_tenant] {
        let queue = queue
            .with(1, |_| "100,600,4,,ann,all".into())
            .with(200, |job| format!("{},3600,1,,ann,all", job * 1_800));
        every_policy(&policies, |policy| match queue.run(policy, u64::MAX)?.1[0] {
            start if start <= seconds(26 * 3_600) => Ok(()),
            start => Err(format!("the wide job started at {start}")),
        });
    }
}

#[test]
fn lucid_finds_a_job_that_fits_behind_hundreds_that_do_not() {
    let policies = policies();
    let lucid = policies.iter().find(|policy| policy.identity().name == "lucid").unwrap();
    let queue = Queue::on(1, "gpus = 3")
        .with(1, |_| "0,9000,2".into())
        .with(300, |job| format!("{},60,2,,,,60", 1 + job))
        .with(1, |_| "400,5000,1,,,,5000".into())
        .with(1, |_| "500,60,2,,,,60".into());
    // One round sets 200 jobs aside, so it takes two to get past 300.
    assert_eq!(queue.run(lucid, u64::MAX).unwrap().1[301], seconds(500));
}

fn seconds(seconds: u64) -> Time {
    Time(0) + Span::from_secs(seconds)
}

/// Checks that ten times the jobs cost every policy at most 15 times the fuel.
fn assert_scales(queue: impl Fn(usize) -> Queue) {
    let jobs = variable("HOTBERTH_QUEUE_JOBS", 3_000) as usize;
    let (few, many) = (queue(jobs / 10), queue(jobs));
    every_policy(&policies_with(&[]), |policy| {
        let (few, many) = (few.run(policy, u64::MAX)?.0, many.run(policy, u64::MAX)?.0);
        (many <= 15 * few).then_some(()).ok_or(format!("its fuel grew from {few} to {many}"))
    });
}

fn sweep(jobs: usize) -> Queue {
    let random = &mut Rng::with_seed(1);
    Queue::on(1, "gpus = 8").with(jobs, |_| format!("0,{},1", random.u32(60..1_200)))
}

fn mixed(jobs: usize) -> Queue {
    let random = &mut Rng::with_seed(1);
    Queue::on(2, "gpus = 8").with(jobs, |job| {
        let (duration, owner) = (random.u32(60..1_200), random.u8(..5));
        let (gpus, urgent) = ([1, 1, 1, 2, 4][random.usize(..5)], random.u8(..10) / 9);
        format!(
            "{},{duration},{gpus},,u{owner},t{owner},{},checkpoint,{urgent}",
            job / 100,
            2 * duration
        )
    })
}

#[test]
fn a_sweep_costs_in_proportion_to_its_length() {
    assert_scales(sweep);
}

#[test]
fn a_sweep_under_a_limit_costs_in_proportion_to_its_length() {
    assert_scales(|jobs| sweep(jobs).limited_to(Some(2)));
}

#[test]
fn mixed_jobs_cost_in_proportion_to_their_number() {
    assert_scales(mixed);
}

#[test]
fn mixed_jobs_under_a_limit_cost_in_proportion_to_their_number() {
    assert_scales(|jobs| mixed(jobs).limited_to(Some(4)));
}

#[test]
fn running_jobs_without_gpus_cost_in_proportion_to_their_number() {
    assert_scales(|jobs| {
        Queue::on(1, "gpus = 8\ncpus = 64")
            .with(jobs, |job| format!("0,{},0", 100 + job))
            .with(3, |job| format!("{job},{jobs},{}", [1, 8, 1][job]))
    });
}
