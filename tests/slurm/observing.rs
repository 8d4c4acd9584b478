//! Observing, as a user with no privileges.

use hotberth::api::{PolicyStatus, ShadowReport, Share, State};
use serde_json::Value;

use crate::rig::{Cluster, until};
use crate::support::{Prometheus, assert_contains, fails};

fn observe(cluster: &Cluster) {
    let running = cluster.submit_lasting("alice", "-N2 --gres=gpu:4");
    cluster.await_start(&running);
    cluster.launch("watcher", "--observe --policy sjf");
    let job = cluster.await_job("watcher", &running, |job| job.state == State::Running);
    assert_eq!((job.runs[0].gpu_uuids.len(), &*job.request.tenant), (8, "vision"));
    assert_eq!(job.request.vouched["partition"], "gpu");

    let long = cluster.submit_lasting("bob", "-N2 --gres=gpu:4 -t 60 -J $'a|b\\n9|forged'");
    let short = cluster.submit("bob", "-N2 --gres=gpu:4 -t 1", "exit 3");
    let array = cluster.submit("alice", &format!("--array=0-1 -d afterok:{long}"), "true");
    cluster.await_reason("watcher", &format!("{array}_1"), "depends on afterok");
    assert_contains(&cluster.run("watcher", &format!("hotberth why {array}_1")), "is waiting");
    assert_eq!(cluster.await_job("watcher", &long, |_| true).request.name, "a|b 9|forged");
    assert_contains(&cluster.run("watcher", &format!("hotberth why {short}")), "Under sjf");
    assert_contains(&cluster.run("watcher", &format!("hotberth why {short}")), "only observes");

    // Slurm starts the older job, where the policy would start the shorter one.
    cluster.finish(&running);
    until("the shadow differs", || {
        let report: ShadowReport = cluster.ask("watcher", "policy shadow");
        report.findings.disagreements.iter().any(|it| {
            it.only_active.iter().any(|own| own.text.starts_with(&format!("start job {long} on n")))
                && it.only_shadow.iter().any(|own| own.job.to_string() == short)
        })
    });
    cluster.finish(&long);
    let failed = cluster.await_job("watcher", &short, |job| job.state == State::Failed);
    assert_eq!((failed.exit_code, &*failed.runs[0].policy), (Some(3), "slurm"));

    let shares: Vec<Share> = cluster.ask("watcher", "shares");
    let vision = shares.iter().find(|share| share.tenant == "vision").unwrap();
    assert!(vision.weight == 1.5 && vision.received_gpu_s > 0.0, "{vision:?}");
    assert_eq!(
        cluster.ask::<PolicyStatus>("watcher", "policy status").active.identity.name,
        "slurm"
    );
    fails(&mut cluster.command("watcher", "hotberth policy use fifo"), "only observes");
    compare(cluster);
    let log = cluster.read("slurmctld.log");
    assert!(!log.contains("eservation hotberth") && !log.contains("update_job"), "{log}");
}

/// The first row must have the waits that Slurm's own accounting shows.
fn compare(cluster: &Cluster) {
    cluster.await_empty_queue();
    // Slurm 22.05 may record a job's end seconds before the rest, such as its partition.
    let sacct = "SLURM_TIME_FORMAT=%s sacct -aXnP -r gpu -S now-1hour -s CD,F -E now -o Submit,Eligible,Start";
    until("the five jobs are accounted for", || cluster.run("watcher", sacct).lines().count() == 5);
    let wait = |line: &str| {
        let times = Vec::from_iter(line.split('|').filter_map(|it| it.parse::<f64>().ok()));
        times.last_chunk().map(|[joined, start]| (start - joined).max(0.0))
    };
    let waits: f64 = cluster.run("watcher", sacct).lines().filter_map(wait).sum();
    let rows: Vec<Value> = cluster.ask("watcher", "compare --slurm --since 2d --policy sjf");
    assert_eq!(
        Vec::from_iter(rows.iter().map(|row| &row["policy"])),
        ["as it ran", "sjf", "multifactor"]
    );
    assert!(rows.iter().all(|row| row["finished"] == 5), "{rows:?}");
    assert_eq!(rows[0]["mean_wait_s"], waits / 5.0);
}

#[test]
fn any_user_sees_the_cluster_and_what_a_policy_would_do() {
    let cluster = Cluster::start();
    fails(&mut cluster.command("watcher", "hotberth slurm"), "is no operator");
    let diagnosis = cluster.run("hotberth", "hotberth doctor --slurm");
    for part in ["may steer", "no daemon is listening", "can be used"] {
        assert_contains(&diagnosis, part);
    }
    observe(&cluster);
}

#[test]
fn slurm_22_05_can_be_observed_and_not_steered() {
    let cluster = Cluster::of("OLD_SLURM_ROOT");
    fails(&mut cluster.command("hotberth", "hotberth slurm"), "steering needs 24.11");
    observe(&cluster);
}

#[test]
fn private_data_is_pointed_out_and_kept_private() {
    let cluster = Cluster::start();
    cluster.run("root", "echo PrivateData=jobs >>/etc/slurm/slurm.conf; scontrol reconfigure");
    until("it is in force", || {
        cluster.succeeds("root", "scontrol show config | grep 'PrivateData.*jobs'")
    });
    cluster.launch("watcher", "--observe");
    assert_contains(&cluster.read("watcher.log"), "PrivateData hides other users' jobs");
    cluster.signal("watcher", "TERM");
    cluster.await_exit("watcher");
    cluster.steer("");
    fails(&mut cluster.command("alice", "hotberth jobs"), "cannot reach");
}

#[test]
fn each_task_of_an_array_is_profiled_under_its_own_id() {
    let cluster = Cluster::start();
    let prometheus = Prometheus::start(&cluster.first);
    let write_id = "echo -n $SLURM_JOB_ID >/shared/raw-$SLURM_ARRAY_TASK_ID; sleep 600";
    let array = cluster.submit("alice", "--gres=gpu:1 --array=0-1", write_id);
    let raw_ids = || [0, 1].map(|task| cluster.read(&format!("raw-{task}")));
    until("both tasks run", || raw_ids().iter().all(|id| !id.is_empty()));
    let [first, second] = raw_ids().map(|id| format!(r#"hpc_job="{id}""#));
    prometheus.export(&[(&first, 30.0, 2_000.0), (&second, 90.0, 4_000.0)], None);
    cluster.write("config.toml", Prometheus::CONFIG);
    cluster.launch("watcher", "--observe --config /shared/config.toml");
    for (task, percent) in [(0, 30.0), (1, 90.0)] {
        cluster.await_job("watcher", &format!("{array}_{task}"), |job| {
            job.profile.as_ref().and_then(|it| it.gpu_percent).map(f64::round) == Some(percent)
        });
    }
}
