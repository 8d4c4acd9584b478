//! The serving policies on published A100 profiles, and on recorded arrivals.

use serde_json::Value;

use crate::support::{hotberth, shared, succeeds};

fn simulate(scenario: &str, flags: &str) -> Value {
    let mut command = hotberth(format!("capacity --json {flags}").split(' '));
    command.arg("--services").arg(shared(&format!("data/serving/scenarios/{scenario}.toml")));
    serde_json::from_str(&succeeds(command.current_dir(shared("data/serving")))).unwrap()
}

/// The part of its requests that the worst service had on time.
fn worst(report: &Value) -> f64 {
    let on_time = |it: &Value| it["on_time"].as_f64().unwrap() / it["requests"].as_f64().unwrap();
    report["services"].as_array().unwrap().iter().map(on_time).fold(1.0, f64::min)
}

/// `needed` is the published count of GPUs with every request on time.
fn nexus_holds_92_percent(scenario: &str, gpus: u32, needed: f64) {
    let bound = f64::from(gpus) / (0.99 * needed);
    let report = simulate(scenario, &format!("--gpus {gpus} --scale {}", 0.92 * bound));
    assert!((report["bound_scale"].as_f64().unwrap() / bound - 1.0).abs() < 0.001, "{report}");
    assert!(worst(&report) >= 0.99, "{report}");
}

#[test]
fn the_tuned_baseline_falls_short_of_that_on_8_gpus() {
    let policy = "--policy timeout-batch --set batch_time=0.3 --set delay=0.45 --set headroom=100";
    let on_time = |scale| worst(&simulate("a100-4", &format!("--gpus 8 --scale {scale} {policy}")));
    assert!(on_time(1.1) >= 0.99 && on_time(1.158) < 0.99);
}

#[test]
fn nexus_holds_92_percent_of_the_bound_on_8_gpus() {
    nexus_holds_92_percent("a100-4", 8, 6.43);
}

#[test]
fn nexus_holds_92_percent_of_the_bound_on_16_gpus() {
    nexus_holds_92_percent("a100-5", 16, 14.74);
}

#[test]
fn nexus_holds_92_percent_of_the_bound_on_24_gpus() {
    nexus_holds_92_percent("a100-6", 24, 21.84);
}

#[test]
fn recorded_arrivals_keep_the_rates_and_are_served() {
    let recording = "azure-llm-2023/AzureLLMInferenceTrace_conv.csv";
    let report = simulate("a100-1", &format!("--gpus 2 --scale 1 --arrivals {recording}"));
    let rate = report["requests"].as_f64().unwrap() / report["duration_s"].as_f64().unwrap();
    assert!((rate / 2_692.0 - 1.0).abs() < 0.05, "{rate}");
    assert!(worst(&report) >= 0.99, "{report}");
}
