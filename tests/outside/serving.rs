//! Real models under ONNX Runtime and llama.cpp, called by Triton's, KServe's and OpenAI's clients.

use std::process::Command;

use hotberth::api::State;

use crate::support::{ANY_PORT, Daemon, assert_contains, emulated, fails, repository, succeeds};

fn python(daemon: &Daemon, script: &str) -> Command {
    let python = std::env::var_os("SERVING_PYTHON")
        .expect("set SERVING_PYTHON to a Python that has onnxruntime");
    let mut command = Command::new(python);
    command.arg(repository("tests/outside/serving").join(script)).current_dir(daemon.path(""));
    command
}

#[test]
fn tritonclient_gets_what_onnxruntime_gives() {
    let daemon = Daemon::with_virtual_gpus(0, &format!("{ANY_PORT}serving_cpus = 1"));
    succeeds(&mut python(&daemon, "prepare.py"));
    let frontend = daemon.serve(&daemon.read("services.toml"));
    assert_eq!(
        succeeds(python(&daemon, "client.py").arg(frontend.0.to_string())),
        "432 answers agree"
    );
    assert!(daemon.service("mean").mean_batch > Some(2.0));
}

#[test]
fn a_worker_that_cannot_use_its_gpu_fails_and_does_not_fall_back() {
    let daemon = Daemon::with_virtual_gpus(1, ANY_PORT);
    succeeds(&mut python(&daemon, "prepare.py"));
    fails(&mut daemon.cli("service add services.toml"), "ONNX Runtime cannot use the GPU");
}

#[test]
fn kserve_s_client_is_answered() {
    let daemon = Daemon::with_virtual_gpus(1, ANY_PORT);
    let url = format!("http://{}", daemon.serve(&emulated("model", "")).0);
    let mut client = python(&daemon, "kserve_client.py");
    client.args([url, daemon.run("service token model")]);
    assert_eq!(succeeds(&mut client), "[[11.0, 12.0], [13.0, 14.0]]\n[[11.0, 12.0], [13.0, 14.0]]");
}

/// Serves SmolLM2 under the default policy, on one virtual GPU. `more` are further lines of its table.
fn llama(more: &str) -> Daemon {
    let server = std::env::var("LLAMA_SERVER").expect("set LLAMA_SERVER to llama.cpp's server");
    let daemon = Daemon::with_virtual_gpus(1, &format!("{ANY_PORT}policy = 'berth'\nmin_run = 0"));
    succeeds(&mut python(&daemon, "smollm.py"));
    let command = format!(
        "{server} --model smollm.gguf --alias {{name}} --host {{socket}} --ctx-size 1024 --parallel 1 --threads 1 --embeddings --pooling mean"
    );
    let command = Vec::from_iter(command.split(' '));
    daemon.write(
        "llama.toml",
        format!("[[servers]]\nname = 'smollm'\ncommand = {command:?}\n{more}"),
    );
    daemon.run("service add llama.toml");
    daemon
}

fn openai(daemon: &Daemon, task: &str) -> Command {
    let mut client = python(daemon, "openai_client.py");
    client.args([daemon.serving().url.unwrap(), daemon.run("service token smollm"), task.into()]);
    client
}

#[test]
fn llama_cpp_scales_from_zero_by_preempting_training_which_then_resumes() {
    let daemon = llama("idle_timeout = '5s'");
    daemon.await_replicas("smollm", 0);
    let script = r#"
        state="$HOTBERTH_CHECKPOINT_DIR/step"; step=0
        if [ -e "$state" ]; then step=$(cat "$state"); echo "$step" > resumed; fi
        trap 'echo "$step" | tee saved > "$state"; exit' TERM
        while [ -e config.toml ]; do step=$((step + 1)); echo > training; sleep 0.1; done"#;
    let training = daemon.submit("--interrupt checkpoint", script);
    daemon.await_line("training");

    assert_contains(&succeeds(&mut openai(&daemon, "ask")), "Paris");
    assert_eq!(daemon.await_line("resumed"), daemon.await_line("saved"));
    assert_eq!(daemon.await_state(training, State::Running).preemptions, 1);
    daemon.await_replicas("smollm", 0);
}

#[test]
fn killing_llama_cpp_fails_only_the_request_that_it_had_begun_to_answer() {
    let daemon = llama("");
    let [replica] = daemon.workers()[..] else { panic!("there is one replica") };
    assert_eq!(
        succeeds(openai(&daemon, "kill").arg(replica.to_string())),
        "the first was cut off, and 5 others were answered"
    );
}
