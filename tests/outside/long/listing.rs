//! Long listings come in pages, and answers that nobody reads take a bounded amount of memory.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use hotberth::api::{Job, Receipt, State};
use procfs::process::Process;
use serde_json::json;

use crate::support::{Daemon, until};

/// Returns once the answer has begun, with its status line.
fn ask_without_reading(daemon: &Daemon, path: &str) -> (UnixStream, String) {
    let mut stream = UnixStream::connect(daemon.path("socket")).unwrap();
    stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: h\r\n\r\n").as_bytes()).unwrap();
    let mut status = [0; 12];
    stream.read_exact(&mut status).unwrap();
    (stream, String::from_utf8_lossy(&status).into())
}

fn submit_array(daemon: &Daemon, name: &str, size: u32, after: &[u64]) {
    let attributes: serde_json::Map<_, _> =
        (0..8).map(|key| (key.to_string(), "x".repeat(200).into())).collect();
    let body = json!({
        "command": ["true"], "directory": "/", "name": name, "array": size, "after": after,
        "hold": true, "attributes": attributes,
    });
    daemon.client.post::<Receipt>("/v1/jobs", &body).unwrap();
}

#[test]
fn every_selection_is_whole_and_in_order_across_pages() {
    let daemon = Daemon::with_virtual_gpus(1, "");
    submit_array(&daemon, "leader", 1, &[]);
    for (name, after) in [("a", &[1][..]), ("b", &[]), ("c", &[1]), ("d", &[])] {
        submit_array(&daemon, name, 500, after);
    }
    daemon.run("cancel 1");
    let (cancelled, waiting) = ([1..=501, 1_002..=1_501], [502..=1_001, 1_502..=2_001]);
    for (query, expected) in [
        ("all=true", &[1..=2_001][..]),
        ("", &waiting),
        ("state=cancelled", &cancelled),
        ("all=true&name=c", &[1_002..=1_501]),
        ("all=true&last=700", &[1_302..=2_001]),
        ("last=600", &[902..=1_001, 1_502..=2_001]),
        ("state=cancelled&last=501", &[501..=501, 1_002..=1_501]),
        ("all=true&last=9999", &[1..=2_001]),
        ("all=true&last=0", &[]),
        ("all=true&name=nothing", &[]),
    ] {
        let jobs: Vec<Job> = daemon.client.get(&format!("/v1/jobs?{query}")).unwrap();
        assert!(jobs.iter().map(|job| job.id.0).eq(expected.iter().cloned().flatten()), "{query}");
    }
}

#[test]
fn a_listing_is_made_only_as_far_as_it_is_read() {
    let daemon = Daemon::with_virtual_gpus(1, "");
    submit_array(&daemon, "queued", 5_000, &[]);
    let resident_kib =
        || Process::new(daemon.pid() as i32).unwrap().status().unwrap().vmrss.unwrap();
    let (whole, before) =
        (daemon.client.get_bytes("/v1/jobs").unwrap().len() as u64, resident_kib());
    let unread: Vec<_> = (0..40).map(|_| ask_without_reading(&daemon, "/v1/jobs")).collect();
    assert!(unread.iter().all(|(_, status)| status.ends_with("200")));
    assert_eq!(daemon.client.get::<Vec<Job>>("/v1/jobs").unwrap().len(), 5_000);
    // Whole listings would take ten times this much.
    assert!(resident_kib().saturating_sub(before) << 10 < 4 * whole);
}

#[test]
fn a_user_who_leaves_large_answers_unread_gets_no_more_of_them() {
    let daemon = Daemon::with_virtual_gpus(1, "");
    daemon.await_state(daemon.submit("", "yes | head -c 2000000"), State::Completed);
    let unread: Vec<_> = (0..70).map(|_| ask_without_reading(&daemon, "/v1/jobs/1/log")).collect();
    assert_eq!(unread.iter().filter(|(_, status)| status.ends_with("429")).count(), 6);
    assert_eq!(daemon.job(1).state, State::Completed);
    drop(unread);
    until("it is served again", || daemon.client.get_bytes("/v1/jobs/1/log").is_ok());
}
