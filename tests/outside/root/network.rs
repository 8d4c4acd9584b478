//! The network split, between two network namespaces that exist only for the test.

use std::process::Command;

use hotberth::api::State;

use super::namespace;
use crate::support::{Daemon, assert_contains, succeeds, until};

const NETWORK: &str = "
mkdir cgroup; mount -t cgroup2 none cgroup; mount -t tmpfs none /run
ip netns add peer
ip link add near type veth peer name far netns peer
ip address add 192.0.2.1/24 dev near; ip link set near up
ip -n peer address add 192.0.2.2/24 dev far; ip -n peer link set far up";

const SINK: &str = "
import socket
server = socket.create_server(('192.0.2.2', 9))
print(flush=True)
while True:
    with server.accept()[0] as peer:
        while peer.recv(65536):
            pass
";

/// Prints how many seconds it takes until the sink has it all.
const SOURCE: &str = "
import socket, time
with socket.create_connection(('192.0.2.2', 9)) as peer:
    start = time.monotonic()
    peer.sendall(bytes(500_000))
    peer.shutdown(socket.SHUT_WR)
    peer.recv(1)
print(time.monotonic() - start)
";

fn tc(daemon: &Daemon, object: &str) -> String {
    let mut nsenter = Command::new("nsenter");
    nsenter.args(["--net", "--target", &daemon.pid().to_string()]);
    succeeds(nsenter.args(["tc", "-statistics", object, "show", "dev", "near"]))
}

#[test]
fn a_cpu_job_gets_a_quarter_of_the_link_beside_distributed_training() {
    let config = "virtual_gpus = 1\npolicy = 'colocation'\ncgroup = 'cgroup'\nnetwork_interface = 'near'\nnetwork_mbit = 8";
    let mut daemon = Daemon::prepare(config);
    daemon.write("sink.py", SINK);
    daemon.write("source.py", SOURCE);
    namespace::start(&mut daemon, NETWORK);
    assert_contains(&daemon.run("gpus"), "limit what jobs send through near");
    let script = "ip netns exec peer python3 sink.py > listening & gate send; python3 source.py > training; gate trained";
    let training = daemon.submit("--attr distributed=true", script);
    let cpu_job = daemon.submit("--gpus 0", "gate copy; python3 source.py > copied; gate never");
    daemon.await_line("listening");
    // The class is there a moment before packets are marked for it, and the next sample comes after both.
    until("the limit is set", || tc(&daemon, "class").contains("rate 2Mbit"));
    let sampled =
        |job: &hotberth::api::Job| job.profile.as_ref().map(|profile| profile.sampled_for);
    let before = sampled(&daemon.job(cpu_job));
    daemon.await_job(cpu_job, |job| sampled(job) != before);

    daemon.open_gate("send");
    daemon.await_line("training");
    assert_contains(&tc(&daemon, "class"), "Sent 0 bytes");
    daemon.open_gate("copy");
    let seconds: f64 = daemon.await_line("copied").parse().unwrap();
    println!("4 Mbit took {seconds:.2} s, and {} s from training", daemon.await_line("training"));
    // HTB lets a last burst of up to 64 KiB go on credit.
    assert!(seconds > 1.5, "4 Mbit at 2 Mbit/s took {seconds} s");

    daemon.open_gate("trained");
    daemon.await_state(training, State::Completed);
    until("the queue is gone", || !tc(&daemon, "qdisc").contains("htb"));
}
