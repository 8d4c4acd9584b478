//! `policy check` passes the bundled policies, and catches each kind of faulty one.

use std::fs;

use hotberth::lab::conformance::Suite;
use hotberth::lab::scenario::{Loader, Scenario};
use hotberth::model::World;
use hotberth::sandbox::{BUNDLED, BUNDLED_SERVING};

use crate::support::{AuthorDir, assert_contains, check_catches, component, sandbox};

fn all_pass(policies: &[(&str, &[u8])]) {
    let workdir = AuthorDir::default();
    for (name, _) in policies {
        let output = workdir.policy(&format!("check {name}")).output().unwrap();
        assert_contains(&String::from_utf8_lossy(&output.stdout), &format!("`{name}` passes"));
        assert!(output.status.success());
    }
    assert_eq!(workdir.path("").read_dir().unwrap().count(), 0);
}

#[test]
fn every_bundled_job_policy_passes() {
    all_pass(BUNDLED);
}

#[test]
fn every_bundled_serving_policy_passes() {
    all_pass(BUNDLED_SERVING);
}

macro_rules! faults {
    ($($test:ident: $policy:literal $fault:literal => $flaw:literal $expected:literal,)*) => {$(
        #[test]
        fn $test() {
            check_catches($policy, $fault, $flaw, $expected);
        }
    )*};
}

faults! {
    a_panic_after_a_cancellation: "faulty" "trust-old-ids" => "crash" "faulty/src/subtle.rs:",
    a_start_on_a_lost_gpu: "faulty" "ignore-lost-gpus" => "rejected-plan" "is not ready",
    jobs_forgotten_in_a_restart: "faulty" "forget-on-restart" => "stall" "nothing ran for 1m",
    a_wide_job_passed_for_ever: "faulty" "never-reserve" => "starvation" "`wide` has waited 30d",
    a_job_restarted_for_ever: "faulty" "thrash" => "restarts" "10 times",
    jobs_in_a_hash_set: "faulty" "hash-order" => "non-determinism" "ordered collections",
    jobs_that_are_never_forgotten: "faulty" "leak" => "memory" "after 4000",
    a_quadratic_round: "faulty" "quadratic" => "fuel" "units of fuel",
    a_flood_of_log_lines: "faulty" "chatter" => "log" "floods the log",
    training_without_end: "faulty" "train-always" => "training" "trains too often",
    a_job_left_beside_free_gpus: "faulty" "overlook" => "unexplained-wait" "no reason given",
    a_panic_in_dispatch: "faulty-serving" "trap" => "crash" "the time has come",
    a_request_named_twice: "faulty-serving" "request-twice" => "rejected-plan" "twice",
    no_batch_at_all: "faulty-serving" "never-dispatch" => "stall" "no batch ran",
    a_service_without_a_replica: "faulty-serving" "place-one" => "starvation" "is idle",
    devices_in_a_hash_set: "faulty-serving" "hash-order" => "non-determinism" "ordered collections",
    requests_that_are_never_forgotten: "faulty-serving" "leak" => "memory" "requests and",
    a_quadratic_dispatch: "faulty-serving" "quadratic" => "fuel" "fuel",
    a_replica_moved_for_ever: "faulty-serving" "flap" => "restarts" "keep unloading replicas",
}

#[test]
fn one_workload_has_a_history_that_is_too_long_to_read_in_each_call() {
    let parameters = toml::Table::from_iter([("fault".into(), "reread-history".into())]);
    let workloads = Suite { seed: 0, runs: 0, parameters, allow: Vec::new() }.workloads(World::Job);
    let long = workloads.into_iter().find(|it| it.history.is_some()).unwrap();
    let loader = Loader::new(sandbox());
    let policy = loader.load(&component("faulty"), "".as_ref()).unwrap();
    let finding = |scenario: &Scenario| scenario.play_under(&policy, &loader).unwrap().finding;
    assert_contains(&finding(&long).unwrap().detail, "asked the host for too much");
    assert!(finding(&Scenario { history: None, ..long }).is_none());
}

#[test]
fn a_flaw_can_be_allowed_and_a_saved_scenario_is_never_overwritten() {
    let (workdir, check) = (AuthorDir::default(), "check sjf --set starvation=100d --runs 0");
    workdir.write("check-starvation.toml", "mine");
    for _ in 0..2 {
        assert_contains(&workdir.refused(check), "hotberth policy test check-starvation-2.toml");
    }
    assert_eq!(workdir.read("check-starvation.toml"), "mine");
    assert_eq!(fs::read_dir(workdir.path("")).unwrap().count(), 2);
    assert_contains(&workdir.run(&format!("{check} --allow starvation")), "allowed");

    workdir.edit("check-starvation-2.toml", "100d", "14d");
    workdir.run("test --update check-starvation-2.toml");
    assert_contains(&workdir.read("check-starvation-2.snap"), "it has waited for too long");
}

#[test]
fn a_seed_gives_the_same_workloads_and_each_is_read_back_as_it_was_written() {
    let written = |seed, world| {
        let suite = Suite { seed, runs: 20, parameters: toml::Table::new(), allow: Vec::new() };
        suite.workloads(world).iter().map(|it| it.to_toml().unwrap()).collect::<Vec<_>>()
    };
    for world in [World::Job, World::Serving] {
        assert!(written(1, world) == written(1, world) && written(1, world) != written(2, world));
        for text in written(1, world) {
            assert_eq!(Scenario::parse(&text).unwrap().to_toml().unwrap(), text);
        }
    }
}
