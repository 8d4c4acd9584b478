//! Starts each queue with its default settings and eight slots. It ends when its `Submit` is dropped.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use hotberth::api::Receipt;

use super::{SLOTS, Submit};
use crate::host::{as_shipped, submission};
use crate::support::{repository, succeeds, until};
use crate::{Server, quietly};

pub fn hotberth() -> Submit {
    let daemon = as_shipped(SLOTS);
    Box::new(move |script| quietly(daemon.cli("submit -- sh -c").arg(script)))
}

pub fn hotberth_api() -> Submit {
    let daemon = as_shipped(SLOTS);
    Box::new(move |script| {
        daemon.client.post::<Receipt>("/v1/jobs", &submission(script)).expect("it is accepted");
    })
}

struct Spooler<F: Fn() -> Command>(F);

impl<F: Fn() -> Command> Drop for Spooler<F> {
    fn drop(&mut self) {
        _ = self.0().arg("-K").output();
    }
}

pub fn task_spooler(installed: &Path, own: &Path) -> Submit {
    let (program, own) = (installed.join("usr/bin/tsp"), own.to_owned());
    let spooler = Spooler(move || {
        let mut command = Command::new(&program);
        command.env("TS_SOCKET", own.join("tsp")).env("TMPDIR", &own);
        command
    });
    quietly(spooler.0().arg("-S").arg(SLOTS.to_string()));
    Box::new(move |script| quietly(spooler.0().args(["sh", "-c", script])))
}

pub fn hyperqueue(installed: &Path, own: &Path) -> Submit {
    let mut python = Command::new(installed.join("hyperqueue/bin/python"));
    python.arg(repository("benches/peers/hyperqueue_peer.py"));
    python.arg(own.join("hyperqueue")).arg(SLOTS.to_string()).current_dir(own);
    let mut server = Server::start(python.stdin(Stdio::piped()).stdout(Stdio::piped()));
    let mut answers = BufReader::new(server.0.stdout.take().expect("it is piped")).lines();
    let mut submit = move |script: &str| {
        let mut scripts = server.0.stdin.as_ref().expect("it is piped");
        scripts.write_all(format!("{script}\n").as_bytes()).expect("it listens");
        answers.next().expect("it answers").expect("with text");
    };
    submit("true");
    Box::new(submit)
}

pub fn pueue(installed: &Path, own: &Path) -> Submit {
    let (bin, config, state) = (installed.join("bin"), own.join("pueue.yml"), own.join("pueue"));
    let shared = serde_json::json!({ "pueue_directory": state, "runtime_directory": own });
    fs::write(&config, format!("shared: {shared}\n")).expect("the directory is ours");
    let command = move |name: &str| {
        let mut command = Command::new(bin.join(name));
        command.arg("--config").arg(&config);
        command
    };
    let server = Server::start(command("pueued").stdout(Stdio::null()));
    until("pueue answers", || {
        command("pueue").arg("status").output().is_ok_and(|output| output.status.success())
    });
    succeeds(command("pueue").arg("parallel").arg(SLOTS.to_string()));
    Box::new(move |script| {
        let _alive = &server;
        quietly(command("pueue").args(["add", "--", script]))
    })
}
