//! Every public trace simulates. September of Venus has tests of its own.

use std::ffi::OsStr;

use serde_json::{Value, json};

use crate::support::{hotberth, shared, succeeds};

/// Checks that each job of the file either finishes or is skipped for one of these reasons.
fn simulates(trace: &str, cluster: impl AsRef<OsStr>, jobs: u64, skipped: Value) {
    let mut sim = hotberth("sim --policy fifo --json --trace".split(' '));
    sim.arg(shared(&format!("data/{trace}"))).arg("--cluster").arg(cluster);
    let report: Value = serde_json::from_str(&succeeds(&mut sim)).unwrap();
    let count = |key: &str| report[key].as_u64().unwrap();
    assert_eq!([count("jobs"), count("finished") + count("skipped")], [jobs; 2]);
    assert_eq!(report["skipped_by_reason"], skipped);
}

#[test]
fn the_history_of_venus() {
    simulates("venus-history/jobs.csv", "135x8", 40_012, json!({}));
}

#[test]
fn philly() {
    simulates("philly/philly.csv", "108x8", 82_247, json!({}));
}

#[test]
fn openb_on_its_own_nodes() {
    simulates(
        "alibaba-openb-2023/openb_pod_list_default.csv",
        shared("data/alibaba-openb-2023/openb_node_list_all_node.csv"),
        8_152,
        json!({"it never started": 897}),
    );
}

#[test]
fn nasa_in_the_standard_workload_format() {
    simulates("swf/NASA-iPSC-1993-3.1-cln.swf.gz", "128x0x1", 18_239, json!({}));
}

#[test]
fn slurm_as_xdmod_exports_it() {
    simulates("sacct-xdmod/phillips.log", "32x2x16", 4_285, json!({"it never started": 239}));
}
