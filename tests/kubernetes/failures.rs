//! The scheduler or the API server is lost.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::rig::{Cluster, Scheduler, gang, node, nodes, pod, pods};
use crate::support::{assert_contains, fails, hotberth, until};

const GANG: usize = 150;
const SINGLES: usize = 60;
const BRIEF_LEASE: &str = "--lease-duration 4s";

/// A cluster with a backlog, whose first job is a gang.
fn with_backlog() -> Cluster {
    let cluster = Cluster::start();
    cluster.create_all(nodes(100));
    cluster.create_all(gang("gang", GANG, 4));
    cluster.create_all(pods("single", SINGLES, 2));
    cluster
}

#[track_caller]
fn assert_half_bound(cluster: &Cluster) {
    let bound = cluster.bound("gang").len();
    assert!(
        (1..GANG).contains(&bound),
        "the blow came too late to prove anything: {bound} are bound"
    );
}

#[track_caller]
fn assert_all_are_bound(cluster: &Cluster, scheduler: &Scheduler) {
    cluster.await_bound("", GANG + SINGLES);
    assert!(cluster.pods("").iter().all(|pod| pod["metadata"]["deletionTimestamp"].is_null()));
    cluster.assert_no_node_is_oversubscribed();
    scheduler.assert_policy_is_blameless();
}

#[test]
fn the_successor_of_a_killed_scheduler_completes_its_gang_even_if_their_places_are_taken() {
    let cluster = with_backlog();
    let mut doomed = None;
    cluster.time_bindings(1, || doomed = Some(Scheduler::start(&cluster, "", BRIEF_LEASE)));
    drop(doomed);
    assert_half_bound(&cluster);
    // The gang was to have the first 75 nodes, in whichever order they were listed.
    let taken =
        cluster.pods("").into_iter().map(|pod| pod["spec"]["nodeName"].clone()).collect::<Vec<_>>();
    let mut idle: Vec<_> = (0..100)
        .map(|number| format!("node-{number}"))
        .filter(|node| !taken.contains(&json!(node)))
        .collect();
    idle.sort();
    let squatter = |node: &String| {
        pod(&format!("on-{node}"), 8).foreign().spec("nodeName", node.as_str()).within("other")
    };
    cluster.add_namespace("other");
    cluster.create(idle[10..15].iter().map(squatter));

    let successor = Scheduler::start(&cluster, "", BRIEF_LEASE);
    assert_all_are_bound(&cluster, &successor);
    assert_contains(&successor.process.log(), "standing by");
}

#[test]
fn a_scheduler_outlives_its_api_server_and_sees_what_it_missed() {
    let mut cluster = with_backlog();
    let mut started = None;
    cluster.time_bindings(1, || started = Some(Scheduler::start(&cluster, "", BRIEF_LEASE)));
    cluster.kill_api_server();
    let mut scheduler = started.unwrap();
    scheduler.await_log("no pod is bound until the pods can be listed again");
    scheduler.process.signal(Signal::SIGSTOP);
    cluster.restart_api_server();
    assert_half_bound(&cluster);
    cluster.remove("single-0");
    cluster.create([pod("newcomer", 2)]);
    scheduler.process.signal(Signal::SIGCONT);
    assert_all_are_bound(&cluster, &scheduler);
    scheduler.await_job("single-0", |job| job.state.has_ended());
}

#[test]
fn only_the_holder_of_the_lease_binds() {
    let cluster = Cluster::start();
    cluster.create([node("only", 2), pod("first", 1)]);
    let mut first = Scheduler::start(&cluster, "", BRIEF_LEASE);
    cluster.await_node("first");
    let mut second = Scheduler::start(&cluster, "", "--lease-duration 40s --policy sjf");
    second.await_log("standing by");

    // One that was stuck must not act on what it knew.
    first.process.signal(Signal::SIGSTOP);
    cluster.create([pod("second", 1), pod("third", 1)]);
    cluster.await_event("second", "Scheduled", "under sjf");
    first.process.signal(Signal::SIGCONT);
    until("the first ends", || first.process.exit().is_some());
    assert_contains(&first.process.log(), "has taken over the lease");
    cluster.await_pending("third", "job");

    second.process.signal(Signal::SIGTERM);
    until("the second ends well", || second.process.exit().is_some_and(|exit| exit.success()));
    let lease = cluster.get("/apis/coordination.k8s.io/v1/namespaces/hotberth/leases/hotberth");
    assert_eq!(lease["spec"]["holderIdentity"], json!(null));
    cluster.assert_no_node_is_oversubscribed();

    let start = |flags: &str| {
        let mut command =
            hotberth(format!("kubernetes --socket own.sock {flags}").split_whitespace());
        command.current_dir(cluster.path(""));
        command
    };
    cluster.write("local.toml", "virtual_gpus = 4");
    fails(
        &mut start("--kubeconfig hotberth.json --config local.toml"),
        "only for a single machine",
    );
    fails(&mut start("--kubeconfig missing.json"), "cannot use missing.json as a kubeconfig");
    cluster
        .request(
            "DELETE",
            "/apis/rbac.authorization.k8s.io/v1/namespaces/hotberth/rolebindings/hotberth",
            &json!(null),
        )
        .unwrap();
    let may = || {
        cluster.kubectl("auth can-i get leases/hotberth -n hotberth --as system:serviceaccount:hotberth:hotberth").output().unwrap().status.success()
    };
    cluster.until("the rights are gone", || !may());
    fails(&mut start("--kubeconfig hotberth.json"), "the roles in the manifests");
}
