//! Shipping policies through Debian's `docker-registry`, which each test starts on loopback.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Child, Command};

use hotberth::api::State;
use hotberth::sandbox::content_hash;
use serde_json::{Value, json};

use crate::support::{AuthorDir, Daemon, assert_contains, component, fails, succeeds, until};

/// The user `author` with the password `open-sesame`, for the registry and as `docker login` stores it.
const HTPASSWD: &str = "author:$2b$04$fwBFf57bYzdYhmwc7E6cfOtUIHSy3ZMXk3AXaCECu1hDwpF4o5J8.";
const LOGIN: &str = "YXV0aG9yOm9wZW4tc2VzYW1l";

struct Registry {
    process: Child,
    host: String,
    files: AuthorDir,
}

impl Registry {
    /// `settings` are variables that override its configuration, and name paths among `files`.
    fn start(files: AuthorDir, settings: &[(&str, &str)]) -> Self {
        let program = std::env::var_os("DOCKER_REGISTRY").unwrap_or("docker-registry".into());
        let storage = json!({ "filesystem": { "rootdirectory": files.path("storage") } });
        let config = format!("version: 0.1\nstorage: {storage}\nhttp: {{ addr: '127.0.0.1:0' }}\n");
        files.write("registry.yml", config);
        let log = File::create(files.path("registry.log")).unwrap();
        let mut command = Command::new(program);
        command.args(["serve", "registry.yml"]).current_dir(files.path(""));
        // The registry would take Podman's variable for a setting of its own.
        command.env_remove("REGISTRY_AUTH_FILE");
        command.envs(settings.iter().copied()).stdout(log.try_clone().unwrap()).stderr(log);
        let process = command.spawn().expect("this needs docker-registry; run `.ci/run registry`");
        let mut registry = Self { process, host: String::new(), files };
        until("the registry listens", || {
            let log = registry.files.read("registry.log");
            assert_eq!(registry.process.try_wait().unwrap(), None, "{log}");
            let rest = log.split_once("listening on ").map_or("", |(_, rest)| rest);
            registry.host = rest.split_once(['"', ',']).map_or("", |(host, _)| host).into();
            !registry.host.is_empty()
        });
        registry
    }

    fn open() -> Self {
        Self::start(AuthorDir::default(), &[])
    }

    /// Keeps the machine's own credentials and proxies from a command.
    fn isolate(&self, mut command: Command) -> Command {
        for name in ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"] {
            command.env_remove(name);
        }
        command.env("DOCKER_CONFIG", self.files.path("docker"));
        command.env("REGISTRY_AUTH_FILE", self.files.path("podman.json"));
        command
    }

    fn policy(&self, arguments: &str) -> Command {
        self.isolate(self.files.policy(arguments))
    }

    fn pushing(&self, policy: &str) -> Command {
        self.policy(&format!("push {policy} {}", self.reference(":1.0")))
    }

    fn reference(&self, suffix: &str) -> String {
        format!("oci://{}/site/mine{suffix}", self.host)
    }

    /// The file in which the registry keeps what a digest, or a reference with one, names.
    fn blob(&self, digest: &str) -> PathBuf {
        let (_, hash) = digest.split_once("sha256:").unwrap();
        let blobs = self.files.path("storage/docker/registry/v2/blobs/sha256");
        blobs.join(&hash[..2]).join(hash).join("data")
    }

    fn document(&self, digest: &str) -> Value {
        serde_json::from_slice(&fs::read(self.blob(digest)).unwrap()).unwrap()
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

#[test]
fn a_pushed_policy_has_the_standard_layout_and_always_the_same_digest() {
    let (registry, faulty) = (Registry::open(), component("faulty"));
    let (pinned, bytes) = (succeeds(&mut registry.pushing(&faulty)), fs::read(&faulty).unwrap());
    assert_eq!(succeeds(&mut registry.pushing(&faulty)), pinned);

    let (manifest, layer) =
        (registry.document(&pinned), format!("sha256:{}", content_hash(&bytes)));
    assert_eq!(manifest["mediaType"], "application/vnd.oci.image.manifest.v1+json");
    assert_eq!(manifest["config"]["mediaType"], "application/vnd.wasm.config.v0+json");
    let [only] = &manifest["layers"].as_array().unwrap()[..] else { panic!("{manifest}") };
    assert!(only["mediaType"] == "application/wasm" && only["digest"] == layer);
    let config = registry.document(manifest["config"]["digest"].as_str().unwrap());
    assert!(config["architecture"] == "wasm" && config["os"] == "wasip2");
    assert_eq!(config["layerDigests"], json!([layer]));
    assert_contains(&config["component"]["exports"].to_string(), "hotberth:policy/job-scheduler@");

    let inspect = format!("inspect {} --save copy.wasm", registry.reference(":1.0"));
    assert_contains(&succeeds(&mut registry.policy(&inspect)), &pinned);
    assert!(fs::read(registry.files.path("copy.wasm")).unwrap() == bytes);
    let absent = format!("inspect {}", registry.reference(":2.0"));
    fails(&mut registry.policy(&absent), "no such name or tag");
    fails(&mut registry.policy(&format!("push fifo {pinned}")), "end the reference with a tag");
}

#[test]
fn a_pulled_policy_is_simulated_shadows_runs_and_outlives_the_registry() {
    let (registry, mut daemon) = (Registry::open(), Daemon::with_virtual_gpus(1, ""));
    let pinned = succeeds(&mut registry.pushing(&component("faulty")));
    let run = |arguments: String| succeeds(&mut registry.isolate(daemon.cli(&arguments)));
    daemon.write("trace.csv", "job_id,submit_s,duration_s,gpus\na,0,1,1\n");
    assert_contains(
        &run(format!("sim --trace trace.csv --cluster 1x1 --policy {pinned}")),
        "faulty",
    );
    assert_contains(&run(format!("policy shadow {pinned}")), "The shadow is now faulty");
    assert_contains(&run(format!("policy use {pinned} --set count=3")), &pinned);

    drop(registry);
    daemon.crash();
    daemon.start();
    daemon.run("policy set eager=true");
    let job = daemon.await_state(daemon.submit("", "true"), State::Completed);
    let active = daemon.status().active;
    assert_eq!((job.runs[0].policy.as_str(), active.source), ("faulty", pinned));
    assert_eq!(active.identity.parameters["count"], "3");
}

#[test]
fn a_wrong_digest_is_refused_and_the_old_policy_stays() {
    let (registry, daemon) = (Registry::open(), Daemon::with_virtual_gpus(1, ""));
    let other = succeeds(&mut registry.pushing("backfill"));
    let pinned = succeeds(&mut registry.pushing("sjf"));
    let refused = |reference: &str, expected| {
        fails(&mut registry.isolate(daemon.cli(&format!("policy use {reference}"))), expected);
        assert_eq!((daemon.policy().as_str(), daemon.status().changes), ("fifo", 0));
    };
    // The tag exists, and must not stand in for the digest.
    refused(
        &registry.reference(&format!(":1.0@sha256:{}", "0".repeat(64))),
        "nothing with that digest",
    );

    let own_hash = registry.document(&pinned)["layers"][0]["digest"].as_str().unwrap().to_owned();
    refused(&registry.reference(&format!("@{own_hash}")), "not the component's own hash");

    let layer = registry.blob(&own_hash);
    let mut bytes = fs::read(&layer).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&layer, &bytes).unwrap();
    refused(&pinned, "the digest is wrong");
    fs::write(&layer, bytes.repeat(2)).unwrap();
    refused(&pinned, "longer than its manifest says");

    fs::copy(registry.blob(&other), registry.blob(&pinned)).unwrap();
    refused(&pinned, "the digest is wrong");
}

#[test]
fn credentials_come_from_a_login_and_are_shown_nowhere() {
    let files = AuthorDir::default();
    files.write("htpasswd", HTPASSWD);
    let auth =
        [("REGISTRY_AUTH_HTPASSWD_REALM", "site"), ("REGISTRY_AUTH_HTPASSWD_PATH", "htpasswd")];
    let (registry, daemon) = (Registry::start(files, &auth), Daemon::with_virtual_gpus(1, ""));
    let log_in = |file, login: &str| {
        registry
            .files
            .write(file, json!({ "auths": { &registry.host: { "auth": login } } }).to_string());
    };
    fails(&mut registry.pushing("sjf"), &format!("run `docker login {}`", registry.host));
    log_in("podman.json", "YXV0aG9yOndyb25n");
    fails(&mut registry.pushing("sjf"), "refused your credentials");
    log_in("podman.json", LOGIN);
    let pinned = succeeds(&mut registry.pushing("sjf"));

    fs::remove_file(registry.files.path("podman.json")).unwrap();
    let mut using = registry.isolate(daemon.cli(&format!("policy use {pinned}")));
    fails(&mut using, "wants credentials");
    log_in("docker/config.json", LOGIN);
    let output = using.output().unwrap();
    assert_eq!(daemon.policy(), "sjf");
    let shown =
        [format!("{output:?}"), daemon.read("daemon.log"), daemon.run("policy history --json")];
    assert!(shown.iter().all(|text| !text.contains("sesame") && !text.contains(LOGIN)));
}

#[test]
fn a_certificate_must_be_trusted() {
    let files = AuthorDir::default();
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem \
                   -subj /CN=registry -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    succeeds(Command::new("openssl").args(request.split_whitespace()).current_dir(files.path("")));
    let tls = [("REGISTRY_HTTP_TLS_CERTIFICATE", "cert.pem"), ("REGISTRY_HTTP_TLS_KEY", "key.pem")];
    let registry = Registry::start(files, &tls);
    fails(&mut registry.pushing("fifo"), "invalid peer certificate");
    succeeds(registry.pushing("fifo").env("SSL_CERT_FILE", registry.files.path("cert.pem")));
}

#[test]
fn plain_http_goes_to_loopback_alone() {
    // 0.0.0.0 does not count as loopback, and yet leads to no other machine than this one.
    let elsewhere = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://0.0.0.0:{}", elsewhere.local_addr().unwrap().port());
    let registry = Registry::start(AuthorDir::default(), &[("REGISTRY_HTTP_HOST", &address)]);
    succeeds(registry.pushing("fifo").env("HTTP_PROXY", &address));
    elsewhere.set_nonblocking(true).unwrap();
    assert_eq!(elsewhere.accept().unwrap_err().kind(), ErrorKind::WouldBlock);

    let remote = registry.reference(":1.0").replace("127.0.0.1", "0.0.0.0");
    fails(&mut registry.policy(&format!("inspect {remote}")), "must speak HTTPS");
}
