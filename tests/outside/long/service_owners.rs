//! Tokens, and services' GPUs counting against their owners. The `root` stage has several users.

use std::os::unix::fs::PermissionsExt;

use hotberth::api::{Share, State};

use crate::support::{
    ANY_PORT, Daemon, Traffic, assert_contains, chat_server, emulated, fails, until,
};

#[test]
fn a_token_is_for_one_service_and_lasts_until_it_is_revoked() {
    let mut daemon = Daemon::with_virtual_gpus(2, ANY_PORT);
    daemon.serve_chat(&(emulated("batched", "") + &chat_server("chat", "one", "")));
    let [batched, chat] = ["batched", "chat"].map(|it| daemon.run(&format!("service token {it}")));
    fails(&mut daemon.cli("service token chap"), "did you mean `chat`?");
    daemon.run("service add servers.toml");
    daemon.crash();
    assert!(
        !String::from_utf8_lossy(&std::fs::read(daemon.path("state/hotberth.db-wal")).unwrap())
            .contains(&chat)
    );
    daemon.start();

    let frontend = daemon.listening_frontend();
    let statuses = |token: &str| {
        let header = format!("Authorization: Bearer {token}\r\n");
        ["GET /v2/models/batched", "GET /v1/models/chat"].map(|it| frontend.send(it, &header, "").0)
    };
    assert_eq!(statuses(&batched), [200, 403]);
    assert_eq!(statuses(&chat), [403, 200]);
    assert_eq!(statuses("hb_made_up"), [401, 401]);
    // The kernel says who this is.
    assert_eq!(statuses("a-key-that-the-client-insists-on"), [200, 200]);

    assert_eq!(daemon.run("service token chat --revoke"), "Revoked 1 token.");
    daemon.run("service remove batched");
    daemon.serve(&emulated("batched", ""));
    assert_eq!([statuses(&chat), statuses(&batched)], [[401; 2]; 2]);
}

#[test]
fn a_worker_listens_only_in_a_private_directory() {
    let daemon = Daemon::with_virtual_gpus(1, ANY_PORT);
    daemon.serve(&emulated("model", ""));
    let directories = Vec::from_iter(daemon.path("state/sockets").read_dir().unwrap().flatten());
    let [directory] = &directories[..] else { panic!("there is one worker") };
    assert_eq!(directory.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    assert!(directory.path().join("http.sock").exists());
}

#[test]
fn a_service_grows_only_within_its_owner_s_limit_and_takes_room_from_their_jobs() {
    for limit in ["max_gpus_per_user = 2", "tenants = [{ name = 'default', max_gpus = 2 }]"] {
        let config = format!("{ANY_PORT}policy = 'berth'\n{limit}");
        let daemon = Daemon::with_virtual_gpus(4, &config);
        daemon.run("policy use nexus --set epoch=1s --set headroom=1");
        let first = daemon.submit("", "gate first");
        let profile = "batch = [1]\nlatency_ms = [30]\nworker = { emulate = true, length = 2 }";
        let frontend = daemon.serve(&emulated("model", profile));
        let held = || daemon.gpus().iter().filter(|gpu| gpu.serving).count();

        Traffic::during(frontend, &[("model", 1.0)], |traffic| {
            until("it is busy", || daemon.service("model").rate > 20.0);
            traffic.flow();
            assert_eq!(held(), 1);
            daemon.open_gate("first");
            daemon.await_state(first, State::Completed);
            until("it has two GPUs", || daemon.service("model").replicas.len() == 2);

            let second = daemon.submit("", "true");
            traffic.flow();
            assert_contains(&daemon.job(second).reason.unwrap(), "services hold a part");
        });
        let shares: Vec<Share> = serde_json::from_str(&daemon.run("shares --json")).unwrap();
        assert!(shares[0].received_gpu_s > daemon.job(first).ran_for_s.as_secs_f64() + 1.0);
        daemon.await_state(2, State::Completed);
        assert!(daemon.status().ejections.is_empty());
        assert!(daemon.status().serving.unwrap().ejections.is_empty());
    }
}

#[test]
fn a_service_is_not_tried_on_a_gpu_that_its_owner_may_not_have() {
    let tenants = "tenants = [{ name = 'small', max_gpus = 1 }, { name = 'large' }]";
    let daemon = Daemon::with_virtual_gpus(2, &format!("{ANY_PORT}{tenants}"));
    daemon.submit("--tenant small", "gate never");
    daemon.write("services.toml", emulated("model", ""));
    fails(&mut daemon.cli("service add services.toml --tenant small"), "that its limit allows");
    fails(&mut daemon.cli("service add services.toml --tenant none"), "does not belong");
    daemon.run("service add services.toml --tenant large");
    let shares: Vec<Share> = serde_json::from_str(&daemon.run("shares --json")).unwrap();
    let held = Vec::from_iter(shares.iter().map(|it| (it.tenant.as_str(), it.held_gpus)));
    assert_eq!(held, [("large", 1), ("small", 1)]);
}
