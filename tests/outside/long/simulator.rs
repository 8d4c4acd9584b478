//! `hotberth sim` on traces small enough to work out by hand.

use std::fs;
use std::process::Command;
use std::sync::Arc;

use hotberth::lab::sim::{
    Demand, GroundTruth, Input, Layout, SimJob, SimOptions, TraceJob, simulate,
};
use hotberth::model::{Interrupt, Request, Span, Time};
use hotberth::sandbox::Source;
use hotberth::serving::sim::Holding;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{assert_contains, component, fails, hotberth, repository, sandbox, succeeds};

const ONE_GPU: &str = "[[nodes]]\nname = 'n'\ncount = 1\ngpus = 1\ncpus = 8\n";

struct Simulation(TempDir);

impl Simulation {
    fn of(trace: impl AsRef<[u8]>, cluster: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("trace.csv"), trace).unwrap();
        fs::write(directory.path().join("cluster.toml"), cluster).unwrap();
        Self(directory)
    }

    fn command(&self, flags: &str) -> Command {
        let mut command = hotberth(
            format!("sim --trace trace.csv --cluster cluster.toml {flags}").split_whitespace(),
        );
        command.current_dir(self.0.path());
        command
    }

    /// The metrics, and the rows of the runs file.
    fn run(&self, flags: &str) -> (Value, Vec<String>) {
        let metrics = serde_json::from_str(&succeeds(
            &mut self.command(&format!("{flags} --json --runs-out runs.csv")),
        ))
        .unwrap();
        let runs = fs::read_to_string(self.0.path().join("runs.csv")).unwrap();
        (
            metrics,
            runs.strip_prefix("job_id,start,end,gpus\n")
                .unwrap()
                .lines()
                .map(String::from)
                .collect(),
        )
    }
}

#[test]
fn waits_are_given_apart_for_urgent_jobs_and_for_jobs_without_gpus() {
    let trace = "job_id,submit_s,duration_s,gpus,cpus,urgent\n\
                 a,0,30,1,8,false\nb,10,10,1,8,true\nc,10,10,0,8,false\n";
    let (metrics, _) = Simulation::of(trace, ONE_GPU).run("--policy fifo");
    assert_eq!(metrics["urgent_mean_wait_s"], 20.0);
    let waits = |kind: &str| &metrics["wait_by_kind"][kind]["mean_s"];
    assert_eq!((waits("gpu_jobs"), waits("cpu_jobs")), (&json!(10.0), &json!(30.0)));
}

#[test]
fn the_metrics_are_as_defined() {
    let trace = "job_id,submit_s,duration_s,gpus,tenant,gpu_util\nlong,100,30,1,a,50\nshort,100,10,1,b,90\nhuge,100,1,2,b,\n";
    let simulation = Simulation::of(trace, ONE_GPU);
    let (metrics, runs) = simulation.run("--policy fifo");
    assert_eq!(runs, ["long,100,130,n-0:0", "short,130,140,n-0:0"]);
    let expected = json!({
        "policy": "fifo", "jobs": 3, "finished": 2, "skipped": 1, "mean_jct_s": 35.0, "mean_wait_s": 15.0,
        "p999_wait_s": 29.97, "mean_delay_s": 15.0, "makespan_s": 40.0, "preemptions": 0, "job_sharing_loss": 0.5,
        "tenant_unfairness": 0.5, "gpu_utilization": 0.6, "oracle": false, "gpu_allocation": 1.0, "extra_gpu_s": 0.0,
        "mean_bounded_slowdown": 2.5, "finish_time_fairness": metrics["finish_time_fairness"], "weekly_mean_wait_s": [15.0],
        "consent": {"interruptible_jobs": 0, "sharing_jobs": 2, "checkpoint_s": 10.0, "resume_s": 30.0},
        "skipped_by_reason": {"the job asks for 2 GPUs but its eligible nodes have 1 in all; ask for 1 or fewer": 1},
    });
    assert_eq!(metrics, expected);
    // `long` has 30 s of the 60 that its half of the GPU would take, and `short` 40 s of 17.5.
    let p99 = 0.5 + 0.99 * (40.0 / 17.5 - 0.5);
    assert!((metrics["finish_time_fairness"].as_f64().unwrap() - p99).abs() < 1e-9);

    assert_eq!(
        simulation.run("--policy sjf").0["mean_jct_s"],
        35.0,
        "without an oracle, no duration is known"
    );
    let (metrics, _) = simulation.run("--policy sjf --oracle --timing");
    assert_eq!((&metrics["mean_jct_s"], &metrics["oracle"]), (&json!(25.0), &json!(true)));
    assert!(metrics["decide_p99_us"].is_f64());
    let warnings = simulation.command("--policy fifo").output().unwrap().stderr;
    assert_contains(&String::from_utf8_lossy(&warnings), "1 job skipped: the job asks for 2 GPUs");
}

#[test]
fn stops_and_resumptions_hold_the_gpu_for_their_time() {
    let policy =
        format!("--policy {} --checkpoint-s 5 --resume-s 7 --min-run-s 20", component("pushy"));
    let runs = |columns: &str, cells: &str, flags: &str| {
        let trace = format!(
            "job_id,submit_s,duration_s,gpus,urgent{columns}\nv,0,100,1,0{cells}\nu,10,1,1,1\n"
        );
        let (_, runs) = Simulation::of(trace, ONE_GPU).run(&format!("{policy} {flags}"));
        runs.join(" ").replace(",n-0:0", "")
    };
    const MAY: &str = "--interrupt checkpoint";
    assert_eq!(runs("", "", MAY), "v,0,25 v,26,113 u,25,26");
    assert_eq!(runs("", "", "--interrupt restart"), "v,0,20 v,21,121 u,20,21");
    assert_eq!(runs(",interrupt", ",none", MAY), runs(",interrupt", ",never", MAY));
    assert_eq!(runs(",interrupt", ",never", MAY), "v,0,100 u,100,101");
    assert_eq!(runs(",epoch_s,checkpoint_s,resume_s", ",30,2,3", MAY), "v,0,32 v,33,106 u,32,33");
    assert_eq!(runs(",epoch_s", ",100", MAY), "v,0,100 u,100,101");
    assert_eq!(runs(",cpus,best_cpus", ",2,4", MAY), "v,0,25 v,26,213 u,25,26");
}

#[test]
fn a_pair_runs_at_its_measured_or_modelled_speed_and_recovers_when_one_ends() {
    let trace = "job_id,submit_s,duration_s,gpus,gpu_util,gpu_memory_mib,model\na,0,110,1,80,10,big\nb,10,25,1,100,10,small\n";
    let simulation = Simulation::of(trace, &format!("{ONE_GPU}gpu_memory_mib = 100"));
    let pairs = "model1,speed1,model2,speed2\nsmall,0.25,big,1.4\n";
    fs::write(simulation.0.path().join("pairs.csv"), pairs).unwrap();
    let run =
        |flags| simulation.run(&format!("--policy {} --set mode=pack {flags}", component("pushy")));
    let (metrics, runs) = run("");
    assert_eq!(runs, ["a,0,135,n-0:0", "b,10,60,n-0:0"]);
    assert!(
        (metrics["gpu_utilization"].as_f64().unwrap() - (0.8 * 110.0 + 25.0) / 135.0).abs() < 1e-9
    );
    assert_eq!(run("--unmeasured-pairs full").1, ["a,0,110,n-0:0", "b,10,35,n-0:0"]);
    assert_eq!(run("--pair-speeds pairs.csv").1, ["a,0,110,n-0:0", "b,10,110,n-0:0"]);
}

#[test]
fn a_simulation_that_would_never_end_says_so() {
    let endless = Simulation::of(
        "job_id,submit_s,duration_s,gpus,cpus,best_cpus\nslow,0,1e9,1,1,1e12\n",
        ONE_GPU,
    );
    fails(
        &mut endless.command("--policy fifo"),
        "over 500 years; check the duration and `best_cpus` of job `slow`",
    );
    let rivals = Simulation::of("job_id,submit_s,duration_s,gpus\na,0,100,1\nb,0,100,1\n", ONE_GPU);
    let flags = format!(
        "--policy {} --set mode=flip --interrupt checkpoint --resume-s 90",
        component("pushy")
    );
    fails(&mut rivals.command(&flags), "and it gets nowhere");
}

#[test]
fn files_from_windows_read_like_any_other() {
    let text = "job_id;submit_s;duration_s;gpus\r\ncafé;0;1,5;1\r\n";
    let utf16: Vec<u8> =
        format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin: Vec<u8> = text.chars().map(|c| c as u8).collect();
    for trace in [format!("\u{feff}{text}").into_bytes(), utf16, latin] {
        let cluster = format!("\u{feff}{}", ONE_GPU.replace('\n', "\r\n"));
        assert_eq!(Simulation::of(trace, &cluster).run("--policy fifo").1, ["café,0,1.5,n-0:0"]);
    }
}

#[test]
fn an_id_cannot_become_a_spreadsheet_formula() {
    let (_, runs) =
        Simulation::of("job_id,submit_s,duration_s,gpus\n=1+1,0,0,0\n-7,0,1,0\n", ONE_GPU)
            .run("--policy fifo");
    assert_eq!(runs, ["'=1+1,0,0,", "-7,0,1,"]);
}

#[test]
fn it_fails_rather_than_report_the_fallbacks_figures() {
    let simulation =
        Simulation::of("job_id,submit_s,duration_s,gpus,name\n1,5,1,1,trigger\n", ONE_GPU);
    let faulty = |fault| {
        simulation.command(&format!("--policy {} --set fault={fault}", component("faulty")))
    };
    fails(&mut faulty("loop"), "policy `faulty` was ejected at 5 s: it ran out of fuel");
    fails(&mut faulty("never-schedule"), "ejected at 65 s: it stalled");
    let long = Simulation::of("job_id,submit_s,duration_s,gpus,name\n1,5,100,1,trigger\n", ONE_GPU);
    fails(
        &mut long.command(&format!("--policy {} --set fault=trap-in-train", component("faulty"))),
        "failed in training at 65 s",
    );
}

#[test]
fn bad_input_is_named_and_nothing_is_overwritten() {
    let trace = "job_id,submit_s,duration_s,gpus\n1,0,1,1\n";
    let clusters = [
        ("", "missing field `nodes`"),
        ("[[nodes]]\nname = 'n'\ngpu = 1", "line 3"),
        ("[[nodes]]\nname = 'n'\ngpus = -1", "expected u32"),
        ("[[nodes]]\nname = 'n'\ncount = 4000000000\ngpus = 1", "there must be from 1 to 100000"),
        ("[[nodes]]\nname = 'a b'\ngpus = 1", "without spaces or colons"),
        (
            "nodes = [{name = 'n', gpus = 1}, {name = 'n', gpus = 2}]",
            "two [[nodes]] tables are named `n`",
        ),
        ("[[nodes]]\nname = 'n'\ngpus = 0", "no job of the trace can run on this cluster"),
    ];
    for (cluster, expected) in clusters {
        fails(&mut Simulation::of(trace, cluster).command("--policy fifo"), expected);
    }
    fails(
        &mut Simulation::of(format!("{trace}2,0,soon,1"), ONE_GPU).command("--policy fifo"),
        "trace.csv: line 3: `duration_s` must be",
    );
    fails(
        &mut Simulation::of(trace, ONE_GPU).command("--policy fifo --format venus"),
        "no column `submit_time`",
    );
    fails(
        &mut Simulation::of(trace, ONE_GPU).command("--policy fifo --runs-out ./trace.csv"),
        "would overwrite",
    );
}

#[test]
fn a_job_is_interrupted_only_if_its_trace_or_the_flag_says_that_it_may() {
    let trace =
        "job_id,submit_s,duration_s,gpus,urgent,interrupt\nlong,0,900,1,0,MODE\nrush,100,10,1,1,\n";
    for (mode, flag, preemptions) in [
        ("", "", 0),
        ("restart", "", 1),
        ("", "--interrupt checkpoint", 1),
        ("never", "--interrupt checkpoint", 0),
    ] {
        let (metrics, _) = Simulation::of(trace.replace("MODE", mode), ONE_GPU)
            .run(&format!("--policy pickyman {flag}"));
        assert_eq!(metrics["preemptions"], preemptions, "{mode} {flag}");
    }
}

#[test]
fn a_slurm_log_s_job_spreads_over_as_many_nodes_as_it_had() {
    let log = "JobID|Submit|Elapsed|AllocTRES\n1|1700000000|00:10|node=2,gres/gpu=2\n\
        2|1700000000|00:10|node=1,gres/gpu=2\n";
    let gpus = |nodes: u32| {
        let cluster = format!("[[nodes]]\nname = 'n'\ncount = {nodes}\ngpus = 4");
        let (_, runs) = Simulation::of(log, &cluster).run("--policy fifo");
        Vec::from_iter(runs.iter().map(|run| run.rsplit(',').next().unwrap().to_owned()))
    };
    assert_eq!(gpus(2), ["n-0:3 n-1:3", "n-0:0 n-0:1"]);
    assert_eq!(gpus(1), ["n-0:0 n-0:1", "n-0:2 n-0:3"]);
}

#[test]
fn a_slurm_log_s_partitions_gpu_types_and_memory_bind_where_the_cluster_has_them() {
    let log = "JobID|Submit|Elapsed|Partition|ReqTRES|AllocTRES\n\
        1|1700000000|00:10|long|cpu=1|gres/gpu=1,mem=60G\n2|1700000000|00:10|long|cpu=1|gres/gpu=1,mem=60G\n\
        3|1700000000|00:10|all|gres/gpu:a100=1|gres/gpu=1\n4|1700000000|00:10|gone|cpu=1|gres/gpu=1\n";
    let cluster = "[[nodes]]\nname = 'new'\ngpus = 4\ngpu_model = 'A100'\nlabels = ['partition=all']\n\
        [[nodes]]\nname = 'old'\ngpus = 4\ngpu_model = 'V100'\nmemory_mib = 102400\nlabels = ['partition=all', 'partition=long']\n";
    let (metrics, runs) = Simulation::of(log, cluster).run("--policy backfill");
    let expected = [
        "1,1700000000,1700000010,old-0:0",
        "2,1700000010,1700000020,old-0:0",
        "3,1700000000,1700000010,new-0:0",
    ];
    assert_eq!(runs, expected);
    assert_eq!(metrics["skipped_by_reason"], json!({"no node has the label `partition=gone`": 1}));

    let (metrics, _) =
        Simulation::of(log, "[[nodes]]\nname = 'n'\ngpus = 4").run("--policy backfill");
    assert_eq!((&metrics["finished"], &metrics["makespan_s"]), (&json!(4), &json!(10.0)));
}

#[test]
fn speeds_follow_the_slowest_model_the_count_and_the_spread() {
    let speeds = "workload,gpu_model,gpus,spread,rate\nw,fast,1,0,10\nw,fast,5,0,30\nw,fast,4,1,5\nw,slow,1,0,2\nw,slow,4,1,1\n";
    let group = |model: &str, count, gpus| {
        format!(
            "[[nodes]]\nname = '{model}'\ncount = {count}\ngpus = {gpus}\ngpu_model = '{model}'\n"
        )
    };
    let simulation = |gpus: u32, cluster: &str| {
        let simulation = Simulation::of(
            format!("job_id,submit_s,duration_s,gpus,workload\nj,0,100,{gpus},w"),
            cluster,
        );
        fs::write(simulation.0.path().join("speeds.csv"), speeds).unwrap();
        simulation
    };
    for (gpus, cluster, seconds) in [
        (3, group("fast", 1, 4), 100.0),
        (1, group("slow", 1, 4), 500.0),
        (4, group("fast", 2, 2), 500.0),
        (4, group("fast", 1, 2) + &group("slow", 1, 2), 2_500.0),
    ] {
        let (metrics, _) = simulation(gpus, &cluster).run("--policy fifo --speeds speeds.csv");
        assert!(
            (metrics["mean_jct_s"].as_f64().unwrap() - seconds).abs() < 1e-3,
            "{cluster}: {metrics}"
        );
    }
    fails(
        &mut simulation(1, &group("other", 1, 1)).command("--policy fifo --speeds speeds.csv"),
        "no rate for `w` on `other`",
    );
}

#[test]
fn the_example_in_the_manual_runs() {
    let flags = "sim --trace examples/trace.csv --cluster examples/cluster.toml --policy sjf";
    assert_contains(
        &succeeds(hotberth(flags.split(' ')).current_dir(repository("."))),
        "12 finished, 0 skipped",
    );
}

#[test]
fn services_take_what_they_need_from_the_jobs() {
    let simulation = Simulation::of("job_id,submit_s,duration_s,gpus\nj,0,3600,1", ONE_GPU);
    let service = "[[services]]\nname = 's'\nslo_ms = 2000\nrate = 0.01\nbatch = [20]\nlatency_ms = [100]\n\
                   cpu_batch = [20]\ncpu_latency_ms = [500]";
    fs::write(simulation.0.path().join("services.toml"), service).unwrap();
    let flags = "--policy fifo --services services.toml";
    let (metrics, _) = simulation.run(flags);
    assert!((300.0..400.0).contains(&metrics["mean_wait_s"].as_f64().unwrap()), "{metrics}");
    assert!(metrics["services"]["mean_cores"].as_f64() > Some(0.9), "{metrics}");
    fails(
        &mut simulation.command(&format!("{flags} --serving-set cores=false")),
        "the services leave too little",
    );
}

#[test]
fn each_day_services_stop_the_latest_job_or_wait_for_one_that_must_finish() {
    let hour = |hours: u64| Time(hours * Span::HOUR.0);
    let holdings = [(0, 0, 4), (6, 1, 0), (18, 0, 4)]
        .map(|(at, gpus, cores)| (hour(at), Holding { gpus, cores }));
    let options =
        SimOptions { services: Some(Demand::new(&holdings, Span::DAY)), ..SimOptions::default() };
    let mut layout = Layout::uniform(1, 2);
    layout.nodes[0].cpus = Some(8);
    let play = |interrupt, wishes: [(u32, u32); 2]| {
        let jobs = wishes.map(|(gpus, cpus)| TraceJob {
            id: String::new(),
            submit: Time(0),
            request: Arc::new(Request { gpus, cpus, interrupt, ..Request::default() }),
            truth: GroundTruth { duration: Span(20 * Span::HOUR.0), ..GroundTruth::default() },
        });
        let fifo = sandbox().compile(Source::find("fifo", &[]).unwrap().read().unwrap()).unwrap();
        let input = Input { jobs: &jobs, history: &[], layout: &layout, options: &options };
        let schedule = simulate(input, fifo.configure(&[]).unwrap(), |_| {}).unwrap();
        let starts = |sim_job: &SimJob| {
            sim_job.runs.iter().map(|run| run.start.0 / Span::HOUR.0).collect::<Vec<_>>()
        };
        (schedule.sim_jobs.iter().map(starts).collect::<Vec<_>>(), schedule.services_lacked_gpu_s)
    };
    assert_eq!(play(Interrupt::Checkpoint, [(1, 0); 2]), (vec![vec![0], vec![0, 18]], 10.0));
    assert_eq!(play(Interrupt::Never, [(1, 0); 2]), (vec![vec![0], vec![0]], 12.0 * 3_600.0));
    assert_eq!(play(Interrupt::Checkpoint, [(0, 4); 2]), (vec![vec![0], vec![6, 20]], 0.0));
}
