//! Changing the policy, and what each makes of pods.

use hotberth::api::State;
use hotberth::sandbox::BUNDLED;
use serde_json::json;

use crate::rig::{Cluster, Scheduler, gang, node, pod};
use crate::support::{assert_contains, fails, repository};

#[test]
fn a_swap_changes_the_order_of_pending_pods() {
    let cluster = Cluster::start();
    cluster.create([node("only", 1)]);
    let estimates = [("first", "9h"), ("long", "3h"), ("middling", "2h"), ("short", "1h")];
    cluster.create(estimates.map(|(name, estimate)| pod(name, 1).wish("estimate", estimate)));
    let scheduler = Scheduler::start(&cluster, "", "--policy fifo");
    cluster.await_node("first");
    let why = || scheduler.run(&format!("why {}", scheduler.await_job("short", |_| true).id));
    assert_contains(&why(), "Under fifo");

    scheduler.run("policy shadow sjf");
    fails(&mut scheduler.cli("policy use nexus"), "choose a job policy");
    scheduler.run("policy promote");
    assert_contains(&why(), "Under sjf");
    cluster.set_phase("first", "Succeeded");
    assert_eq!(cluster.await_bound("", 2), ["first", "short"]);

    scheduler.run("policy rollback");
    cluster.set_phase("short", "Failed");
    assert_eq!(cluster.await_bound("", 3), ["first", "short", "long"]);
    scheduler.await_job("short", |job| job.state == State::Failed);
    scheduler.assert_policy_is_blameless();
    assert_contains(&scheduler.run("replay"), "Every decision is equal");
}

/// Each gets gangs that fit no node evenly, and pods that only the host knows to be too large together.
#[test]
fn every_bundled_policy_copes_and_so_does_the_fallback() {
    let cluster = Cluster::start();
    cluster.create([node("a", 8), node("b", 8), node("c", 8), node("d", 4)]);
    cluster.create([pod("theirs", 1).foreign().spec("nodeName", "b").request("cpu", "500m")]);
    let runaway = repository("host/bundled/runaway.wasm");
    let mut scheduler = Scheduler::start(&cluster, "", &format!("--policy {}", runaway.display()));
    let run = |policy: &str| {
        let team = format!("{policy}-gang");
        let singles = ["x", "y", "z"]
            .map(|name| pod(&format!("{policy}-{name}"), 1).request("memory", "300Gi"));
        let members = gang(&team, 4, 3).map(|pod| pod.request("cpu", "2500m"));
        cluster.create(
            members.chain(singles).chain([pod(&format!("{policy}-cpu"), 0).request("cpu", "3")]),
        );
        let bound = cluster.await_bound(&format!("{policy}-"), 8);
        cluster.assert_no_node_is_oversubscribed();
        bound.iter().for_each(|pod| cluster.remove(pod));
    };
    run("native");
    scheduler.await_log("ejected");
    assert_eq!(scheduler.await_job("native-gang", |_| true).runs[0].policy, "native-fifo");

    for (policy, _) in BUNDLED {
        // Or else it would wait a minute.
        let settings = if *policy == "tiresias" { "--set interval=1s" } else { "" };
        scheduler.run(&format!("policy use {policy} {settings}"));
        run(policy);
        assert_eq!(
            scheduler.await_job(&format!("{policy}-gang"), |_| true).runs[0].policy,
            *policy
        );
    }
    let status: serde_json::Value = scheduler.client.get("/v1/policy").unwrap();
    assert_eq!(status["ejections"].as_array().map(Vec::len), Some(1), "{}", json!(status));
    assert!(!scheduler.process.log().contains("a plan was rejected"));
}
