//! Where a pod may not go, and pods that cannot go anywhere.

use serde_json::json;

use crate::rig::{Cluster, Scheduler, node, pod};
use crate::support::{assert_contains, fails};

#[test]
fn a_pod_goes_where_it_may_or_is_told_why_it_cannot() {
    let cluster = Cluster::start();
    let scheduler = Scheduler::start(&cluster, "", "");
    honours_the_nodes(&cluster);
    refuses_what_it_does_not_implement(&cluster);
    keeps_a_mistake_to_its_own_pod(&cluster, &scheduler);
    follows_nodes_that_come_and_go(&cluster, &scheduler);
    cluster.assert_no_node_is_oversubscribed();
    scheduler.assert_policy_is_blameless();
    fails(&mut scheduler.cli("submit -- true"), "done with kubectl");
    fails(&mut scheduler.cli("drain"), "done with kubectl");
}

fn honours_the_nodes(cluster: &Cluster) {
    let mut ailing = node("ailing", 8);
    ailing.0["status"]["conditions"][0]["status"] = "Unknown".into();
    let taints = json!([{ "key": "team", "value": "vision", "effect": "NoSchedule" }]);
    let shut = [
        ailing,
        node("cordoned", 8).spec("unschedulable", true),
        node("tainted", 8).spec("taints", taints),
    ];
    cluster.create(shut.map(|node| node.label("zone", "shut")));
    cluster.create([node("east", 8).label("zone", "east"), node("west", 8).label("zone", "west")]);

    let within = |name, zone| pod(name, 1).spec("nodeSelector", json!({ "zone": zone }));
    let terms = json!([{ "matchExpressions": [{ "key": "zone", "operator": "NotIn", "values": ["west", "shut"] }] }]);
    let required =
        json!({ "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": terms } });
    cluster.create([
        within("shut-out", "shut"),
        within("western", "west"),
        pod("eastern", 1).spec("affinity", json!({ "nodeAffinity": required })),
        within("tolerant", "shut")
            .spec("tolerations", json!([{ "key": "team", "value": "vision" }])),
    ]);
    for (pod, node) in [("western", "west"), ("eastern", "east"), ("tolerant", "tainted")] {
        assert_eq!(cluster.await_node(pod), node);
    }
    cluster.await_pending(
        "shut-out",
        "(1 cordoned, 1 not ready, 2 outside its node selector, 1 tainted)",
    );
    cluster.change_node("cordoned", &json!({ "spec": { "unschedulable": false } }));
    assert_eq!(cluster.await_node("shut-out"), "cordoned");
}

fn refuses_what_it_does_not_implement(cluster: &Cluster) {
    let term =
        json!({ "topologyKey": "zone", "labelSelector": { "matchLabels": { "app": "shy" } } });
    let required = json!({ "requiredDuringSchedulingIgnoredDuringExecution": [term] });
    let spread =
        json!([{ "maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule" }]);
    let claim = json!([{ "name": "data", "persistentVolumeClaim": { "claimName": "data" } }]);
    let apart = json!({ "podAntiAffinity": required });
    cluster.create([
        pod("repeller", 0).foreign().spec("nodeName", "east").spec("affinity", apart.clone()),
        pod("repelled", 1).label("app", "shy"),
        pod("apart", 1).spec("affinity", apart),
        pod("near", 1).spec("affinity", json!({ "podAffinity": required })),
        pod("spread", 1).spec("topologySpreadConstraints", spread),
        pod("claimant", 1).spec("volumes", claim),
        pod("port", 1).container("ports", json!([{ "containerPort": 80, "hostPort": 80 }])),
        pod("gated", 1).spec("schedulingGates", json!([{ "name": "example.com/quota" }])),
    ]);
    for (pod, reason) in [
        ("repelled", "a running pod's required anti-affinity selects this one"),
        ("apart", "does not implement required pod anti-affinity"),
        ("near", "does not implement required pod affinity"),
        ("spread", "does not implement required topology spread"),
        ("claimant", "does not implement volumes that are claimed"),
        ("port", "does not implement host ports"),
    ] {
        cluster.await_pending(pod, reason);
    }
    assert_eq!(cluster.pod("gated")["status"]["conditions"][0]["reason"], "SchedulingGated");
    cluster.change_pod("gated", &json!({ "spec": { "schedulingGates": null } }));
    cluster.await_node("gated");
    cluster.remove("repeller");
    cluster.await_node("repelled");
}

fn keeps_a_mistake_to_its_own_pod(cluster: &Cluster, scheduler: &Scheduler) {
    cluster.create([
        pod("malformed", 1).wish("estimate", "\u{1b}[2Jsoon"),
        pod("pushy", 1).wish("urgent", true),
        pod("thief", 1).label("hotberth/tenant", "other"),
        pod("vast", 1).request("memory", "1e30"),
        pod("innocent", 1).label("attr.hotberth/model", "resnet").wish("estimate", "5m"),
    ]);
    cluster.await_node("innocent");
    let request = scheduler.await_job("innocent", |_| true).request;
    assert_eq!(
        (request.summary(), &*request.attributes["model"]),
        ("1 GPU, about 5m".into(), "resnet")
    );
    cluster.await_pending("malformed", "`hotberth/estimate`: ` [2Jsoon` is not a length of time");
    cluster.await_pending("pushy", "namespace `default` may not have urgent pods");
    cluster.await_pending("thief", "does not belong to tenant `other`");
    cluster.await_pending("vast", "short of memory");

    cluster.change_pod(
        "malformed",
        &json!({ "metadata": { "annotations": { "hotberth/estimate": "1h" } } }),
    );
    cluster.await_node("malformed");
    cluster.write("config.toml", "urgent_users = ['default']");
    scheduler.run("reload");
    cluster.await_node("pushy");

    cluster.add_namespace("speech");
    cluster.create([pod("elsewhere", 1).within("speech")]);
    assert_eq!(
        scheduler.await_job("elsewhere", |job| !job.runs.is_empty()).request.tenant,
        "speech"
    );
}

fn follows_nodes_that_come_and_go(cluster: &Cluster, scheduler: &Scheduler) {
    cluster.create([pod("wide", 16)]);
    let job = scheduler.await_job("wide", |job| job.reason.is_some());
    assert_contains(&scheduler.run(&format!("why {}", job.id)), "3 short of nvidia.com/gpu");
    cluster.create([node("large", 16)]);
    assert_eq!(cluster.await_node("wide"), "large");

    cluster.request("DELETE", "/api/v1/nodes/large", &json!(null)).unwrap();
    cluster.create([pod("wider", 16)]);
    cluster.await_pending(
        "wider",
        "no node can take it (1 not ready, 3 short of nvidia.com/gpu, 1 tainted)",
    );
    cluster.remove("wide");
    scheduler.await_job("wide", |job| job.state.has_ended());
    cluster.create([node("larger", 32)]);
    assert_eq!(cluster.await_node("wider"), "larger");
}
