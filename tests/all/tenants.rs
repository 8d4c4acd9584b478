//! Tenants under the daemon: their members, their shares, and the policy that keeps to those.

use hotberth::api::{Share, State};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::{Daemon, assert_contains, fails, until};

fn shares(daemon: &Daemon) -> Vec<Share> {
    serde_json::from_str(&daemon.run("shares --json")).unwrap()
}

fn quotas(daemon: &Daemon) -> Vec<String> {
    shares(daemon).iter().map(|share| format!("{}={}", share.tenant, share.quota_gpus)).collect()
}

#[test]
fn under_astraea_gpu_time_follows_the_weights_through_a_swap_and_a_restart() {
    let config = "min_run = 0\ntenants = [{name = 'a', weight = 1}, {name = 'b', weight = 3}]";
    let mut daemon = Daemon::with_virtual_gpus(2, config);
    // Compiled now, so that the swap below is quick.
    daemon.run("policy use astraea");
    daemon.run("policy use fifo");
    for tenant in ["a", "a", "b", "b"] {
        daemon.submit(&format!("--tenant {tenant} --interrupt checkpoint"), "gate never");
    }
    let received = |daemon: &Daemon| {
        shares(daemon).iter().map(|share| share.received_gpu_s).collect::<Vec<_>>()
    };
    // Under fifo the first tenant has it all, and astraea must make up for that.
    until("one tenant is ahead", || received(&daemon)[0] > 2.0);
    daemon.run("policy use astraea --set lease=250ms");
    let head_start = received(&daemon)[0];
    until("the other has had some", || received(&daemon)[1] > 2.0);
    daemon.crash();
    daemon.start();
    until("enough leases have passed", || {
        received(&daemon)[1] > (3.0 * head_start).max(20.0) + 4.0
    });

    let [a, b] = received(&daemon)[..] else { panic!("there are two tenants") };
    assert!((b / a / 3.0 - 1.0).abs() < 0.1, "{a} and {b}");
    assert_contains(&daemon.run("why 2"), "tenant's ratio of use to quota");
    assert!(daemon.status().ejections.is_empty());
}

#[test]
fn shares_are_kept_under_any_policy() {
    let daemon = Daemon::with_virtual_gpus(4, "tenants = [{name = 'a'}, {name = 'b', weight = 3}]");
    daemon.await_state(daemon.submit("--tenant a --gpus 4", "gate never"), State::Running);
    daemon.submit("--tenant b --gpus 2", "true");
    let [a, b] = &shares(&daemon)[..] else { panic!("there are two tenants") };
    assert_eq!((a.quota_gpus, a.held_gpus, a.fairness.map(f64::round)), (1.0, 4, Some(4.0)));
    assert_eq!((b.quota_gpus, b.waiting_gpus, b.fairness), (3.0, 2, Some(0.0)));
    assert_contains(&daemon.run("shares"), "FAIRNESS");
    fails(&mut daemon.cli("shares --window 32d"), "from 0 to 31d");
}

#[test]
fn a_reload_changes_tenants_and_a_bad_file_changes_nothing() {
    let daemon =
        Daemon::with_virtual_gpus(4, "tenants = [{name = 'a', members = ['*']}, {name = 'b'}]");
    let original = daemon.read("config.toml");
    let rewrite = |tail: &str| {
        daemon.write("config.toml", format!("{}{tail}", original.split("tenants").next().unwrap()))
    };
    let running = daemon.submit("", "gate go");
    assert_eq!(daemon.await_state(running, State::Running).request.tenant, "a");
    fails(&mut daemon.submission("--tenant c", "true"), "give --tenant as one of: a, b");

    rewrite("tenants = [{name = 'c', weight = -1}]");
    fails(&mut daemon.cli("reload"), "`weight` must be above 0");
    assert_eq!(quotas(&daemon), ["a=2", "b=2"]);

    // A tenant that is gone keeps a quota for as long as it has jobs. Not even an admin may pose as another.
    rewrite("cpus = 1\ntenants = [{name = 'c', weight = 2}, {name = 'd', members = ['nobody']}]");
    assert_contains(&daemon.run("reload"), "except for cpus, which only a start reads");
    assert_eq!(quotas(&daemon), ["a=1", "c=2", "d=1"]);
    fails(&mut daemon.submission("--tenant d", "true"), "does not belong to a tenant `d`");
    daemon.open_gate("go");
    daemon.await_state(running, State::Completed);

    rewrite("tenants = [{name = 'c'}]");
    kill(Pid::from_raw(daemon.pid() as i32), Signal::SIGHUP).unwrap();
    until("it has reloaded", || quotas(&daemon) == ["a=0", "c=4"]);
    daemon.await_state(daemon.submit("--tenant c --gpus 4", "true"), State::Completed);
}

#[test]
fn what_a_tenant_deserved_is_not_rewritten_by_a_restart_with_other_weights() {
    let mut daemon =
        Daemon::with_virtual_gpus(4, "tenants = [{name = 'a'}, {name = 'b', weight = 3}]");
    daemon.await_state(daemon.submit("--tenant a --gpus 4", "true"), State::Completed);
    daemon.stop(Signal::SIGTERM);
    daemon
        .write("config.toml", daemon.read("config.toml").replace(", {name = 'b', weight = 3}", ""));
    daemon.start();
    let [a] = &shares(&daemon)[..] else { panic!("one tenant is left") };
    assert_eq!(a.quota_gpus, 4.0);
    assert!((a.received_gpu_s / a.deserved_gpu_s - 4.0).abs() < 0.5, "{a:?}");
}
