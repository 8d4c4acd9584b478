//! `hotberth capacity`, checked from its output alone.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{assert_contains, component, fails, hotberth, repository, succeeds};

/// Name, target, rate, and the latencies of batches of 1, 4 and 16.
const SERVICES: [(&str, f64, f64, [f64; 3]); 2] =
    [("quick", 100.0, 200.0, [10.0, 14.0, 32.0]), ("slow", 400.0, 50.0, [30.0, 48.0, 128.0])];
const SIZES: [usize; 3] = [1, 4, 16];

struct Bench(TempDir);

impl Bench {
    fn new(extra: &str) -> Self {
        let services = SERVICES.map(|(name, target, rate, latencies)| {
            format!(
                "[[services]]\nname = '{name}'\nslo_ms = {target}\nrate = {rate}\nbatch = {SIZES:?}\nlatency_ms = {latencies:?}\n{extra}\n"
            )
        });
        let directory = TempDir::new().unwrap();
        fs::write(directory.path().join("services.toml"), services.concat()).unwrap();
        Self(directory)
    }

    fn command(&self, flags: &str) -> Command {
        let mut command = hotberth(format!("capacity --services services.toml {flags}").split(' '));
        command.current_dir(self.0.path());
        command
    }

    fn json(&self, flags: &str) -> Value {
        serde_json::from_str(&succeeds(&mut self.command(&format!("{flags} --json")))).unwrap()
    }
}

fn number(report: &Value, key: &str) -> f64 {
    report[key].as_f64().unwrap()
}

#[test]
fn the_requests_bear_out_the_reported_capacity() {
    let bench = Bench::new("");
    let scales = ["nexus", "timeout-batch"].map(|policy| {
        let report = bench.json(&format!("--gpus 2 --policy {policy} --requests-out out.csv"));
        let (scale, bound) = (number(&report, "scale"), number(&report, "bound_scale"));
        assert!((bound - 2.0 / (0.99 * (200.0 * 0.002 + 50.0 * 0.008))).abs() < 1e-9);
        assert!(scale > 0.5 * bound && scale < bound, "{policy}: {scale}");
        audit(&fs::read_to_string(bench.0.path().join("out.csv")).unwrap(), scale);
        scale
    });
    assert!(scales[0] > scales[1], "{scales:?}");
}

fn audit(csv: &str, scale: f64) {
    let mut lines = csv.lines();
    assert_eq!(lines.next(), Some("service,arrival_ms,gpu,start_ms,end_ms"));
    let micros = |cell: &str| (cell.parse::<f64>().unwrap() * 1e3).round() as u64;
    let (mut batches, mut counts) = (BTreeMap::new(), [(0.0, 0.0); 2]);
    for line in lines {
        let [name, arrival, gpu, start, end] = line.split(',').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let service = SERVICES.iter().position(|service| service.0 == name).unwrap();
        counts[service].0 += 1.0;
        if !gpu.is_empty() {
            assert!(["0", "1"].contains(&gpu) && micros(arrival) <= micros(start), "{line}");
            *batches.entry((gpu, micros(start), micros(end), service)).or_insert(0) += 1;
            let is_on_time = (micros(end) - micros(arrival)) as f64 <= SERVICES[service].1 * 1e3;
            counts[service].1 += f64::from(is_on_time);
        }
    }
    let mut previous = ("", 0);
    for ((gpu, start, end, service), rows) in batches {
        assert!(gpu != previous.0 || previous.1 <= start, "GPU {gpu} overlaps at {start}");
        let step = SIZES.iter().position(|&size| rows <= size).unwrap();
        assert!((end - start) as f64 >= SERVICES[service].3[step] * 1e3);
        previous = (gpu, end);
    }
    for ((sent, on_time), (name, _, rate, _)) in counts.into_iter().zip(SERVICES) {
        let expected = rate * scale * 30.0;
        assert!((sent - expected).abs() < 4.0 * expected.sqrt(), "{name}: {sent} of {expected}");
        assert!(on_time >= 0.99 * sent, "{name}: {on_time} of {sent}");
    }
}

#[test]
fn a_run_depends_only_on_its_seed() {
    let bench = Bench::new("");
    let run = |seed| bench.json(&format!("--gpus 1 --scale 2 --duration 5s --seed {seed}"));
    assert_eq!(run(1), run(1));
    assert_ne!(run(1)["requests"], run(2)["requests"]);
    for service in run(1)["services"].as_array().unwrap() {
        let ends = ["on_time", "late", "dropped"].map(|key| number(service, key));
        assert!(ends[2] > 0.0 && ends.iter().sum::<f64>() == number(service, "requests"));
    }
    assert_contains(
        &succeeds(&mut bench.command("--gpus 1 --scale 1 --duration 1s")),
        "MEAN BATCH",
    );
}

#[test]
fn gpus_follow_a_daily_curve_and_slow_loading_costs_requests() {
    let run = |load_s| {
        Bench::new(&format!("load_s = {load_s}"))
            .json("--gpus 16 --scale 4 --load daily --duration 1m")
    };
    let (quick, slow) = (run(0), run(20));
    assert!(number(&quick, "mean_gpus") < number(&quick, "peak_gpus") - 1.0);
    assert!(number(&quick, "missed") < 0.01 && number(&slow, "missed") > 0.05, "{quick} {slow}");
}

#[test]
fn a_hundred_gpus_follow_shifting_load() {
    let bench = Bench::new("");
    let services = (0..20).map(|number| {
        format!("[[services]]\nname = 's{number}'\nslo_ms = 2000\nrate = 60\nbatch = [1, 8]\nlatency_ms = [200, 400]\n")
    });
    fs::write(bench.0.path().join("services.toml"), services.collect::<String>()).unwrap();
    let report = bench.json("--gpus 100 --scale 1 --load shifting --duration 2m");
    assert!(
        number(&report, "missed") <= 0.0027 && number(&report, "replicas_loaded") > 0.0,
        "{report}"
    );
    assert!((60.0..90.0).contains(&number(&report, "mean_gpus")), "{report}");
}

#[test]
fn recorded_gaps_are_replayed_at_each_rate() {
    let bench = Bench::new("");
    fs::write(bench.0.path().join("times.csv"), "arrival_s\n0\n7\n14\n").unwrap();
    let report = bench.json("--gpus 2 --scale 1 --duration 10.001s --arrivals times.csv");
    assert_eq!((number(&report, "requests"), number(&report, "missed")), (2_500.0, 0.0));
}

#[test]
fn variants_that_are_pooled_fit_where_they_otherwise_would_not() {
    let missed = |setting: &str| {
        let mut command = hotberth("capacity --gpus 2 --scale 2.1 --duration 2s --json".split(' '));
        command.arg("--services").arg(repository("examples/services/vision.toml"));
        number(
            &serde_json::from_str(&succeeds(command.args(["--set", setting]))).unwrap(),
            "missed",
        )
    };
    assert!(missed("prefix_batching=true") < 0.005);
    assert!(missed("prefix_batching=false") > 0.01);
}

#[test]
fn mistakes_are_named() {
    let bench = Bench::new("memory_mib = 2000");
    let faulty = format!("--gpus 2 --policy {} --set fault=trap", component("faulty-serving"));
    for (flags, expected) in [
        (faulty.as_str(), "policy `faulty-serving` was ejected after"),
        (
            "--gpus 1 --policy fifo",
            "it is a job policy, and this needs a serving policy, such as nexus",
        ),
        ("--gpus 1 --policy nexsu", "did you mean `nexus`?"),
        ("--gpus 1 --set headroom=-1", "`headroom` must be from 0 to 100"),
        ("--gpus 0", "--gpus"),
        ("--gpus 1 --scale 0", "give a number above 0"),
        ("--gpus 1 --scale 1e12", "use less load"),
        ("--gpus 1 --duration 5s", "--duration must be from 20s"),
        ("--gpus 1 --gpu-memory 1G", "`quick` needs 2000 MiB"),
        ("--gpus 1 --gpu-memory 3G", "at no load are 99% of each service's requests on time"),
        ("--gpus 1 --requests-out services.toml", "would overwrite"),
    ] {
        fails(&mut bench.command(flags), expected);
    }
    let mut sim =
        hotberth("sim --policy nexus --trace trace.csv --cluster cluster.toml".split(' '));
    fails(sim.current_dir(repository("examples")), "it is a serving policy, and this needs a job");
}

#[test]
fn a_policy_that_wakes_every_microsecond_is_an_error() {
    let flags = format!("--gpus 2 --policy {} --set fault=restless", component("faulty-serving"));
    fails(&mut Bench::new("").command(&flags), "it wakes itself too often");
}
