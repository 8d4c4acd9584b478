//! The metrics, as Prometheus's own tool reads them.

use std::fs::File;
use std::process::Command;

use hotberth::api::State;

use crate::support::{ANY_PORT, Daemon, LISTEN, assert_contains, emulated};

fn is_accepted(daemon: &Daemon, metrics: &str) -> bool {
    let promtool = std::env::var_os("PROMTOOL").expect("set PROMTOOL to the path of promtool");
    daemon.write("metrics.txt", metrics);
    let text = File::open(daemon.path("metrics.txt")).unwrap();
    Command::new(promtool).args(["check", "metrics"]).stdin(text).status().unwrap().success()
}

#[test]
fn promtool_accepts_them_at_the_start_and_at_work() {
    let tenant = r#"tenants = [{ name = "a\"}\\ \n\u001b[2J" }]"#;
    let daemon = Daemon::with_virtual_gpus(2, &format!("{LISTEN}{ANY_PORT}{tenant}"));
    assert!(is_accepted(&daemon, &daemon.site().get("/metrics")));

    daemon.serve(&emulated("echo", "")).infer("echo", &[1.0]).unwrap();
    daemon.await_state(daemon.submit("", "true"), State::Completed);
    daemon.run("policy shadow sjf");
    let metrics = daemon.site().get("/metrics");
    for expected in ["outcome=\"on_time\"} 1", "role=\"shadow\"", r#"{tenant="a\"}\\   [2J"}"#] {
        assert_contains(&metrics, expected);
    }
    assert!(is_accepted(&daemon, &metrics));
    assert!(!is_accepted(&daemon, &metrics.replace("\\\"", "\"")), "the check can fail");
}
