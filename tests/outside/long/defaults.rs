//! Tests that wait out a default setting, or go up to a size that cannot be set.

use hotberth::api::{Receipt, State};
use serde_json::json;

use crate::support::{Daemon, assert_contains};

#[test]
fn an_urgent_job_takes_the_only_gpu_and_its_victim_resumes() {
    let daemon = Daemon::with_virtual_gpus(1, "policy = 'pickyman'");
    let script = r#"
        [ -e "$HOTBERTH_CHECKPOINT_DIR/step" ] && exec cat "$HOTBERTH_CHECKPOINT_DIR/step"
        trap 'echo 41 > "$HOTBERTH_CHECKPOINT_DIR/step"; exit 0' TERM
        while [ -e config.toml ]; do sleep 0.5; done"#;
    let victim = daemon.submit("--interrupt checkpoint", script);
    let urgent = daemon.submit("--urgent", "true");
    let why = daemon.run(&format!("why {urgent}"));
    assert_contains(&why, "have yet to run for the minimum time");
    assert_contains(&why, "chosen: stop job 1, to start in");
    daemon.await_state(urgent, State::Completed);
    assert_eq!(daemon.await_state(victim, State::Completed).preemptions, 1);
    assert_eq!(daemon.run(&format!("logs {victim}")), "41");
}

#[test]
fn tenants_cannot_be_made_up_without_end() {
    let daemon = Daemon::with_virtual_gpus(1, "");
    let refusal = (0..=1_000).find_map(|name| {
        let body = json!({ "command": ["true"], "directory": "/", "tenant": name.to_string(), "hold": true });
        daemon.client.post::<Receipt>("/v1/jobs", &body).err()
    });
    assert_contains(&refusal.unwrap().to_string(), "there are 1000 tenants already");
}

#[test]
fn a_checkpoint_of_any_depth_can_be_forgotten() {
    let daemon = Daemon::with_virtual_gpus(1, "");
    let nest = "cd $HOTBERTH_CHECKPOINT_DIR; p=$(printf 'a/%.0s' $(seq 1000)); mkdir old
        for _ in $(seq 30); do mkdir -p new/$p && mv old new/$p && mv new old || exit 1; done";
    daemon.await_state(daemon.submit("", nest), State::Completed);
    daemon.run("forget 1");
    assert!(!daemon.path("state/checkpoints/1").exists());
}
