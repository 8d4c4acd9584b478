//! What the pages assume that their reader has: programs, traces and earlier jobs.

use std::fs;

use flate2::Compression;
use flate2::read::GzEncoder;
use hotberth::api::State;

use super::page::Page;
use super::reader::Reader;
use crate::support::{component, emulated, repository, until};

type Setup = fn(&mut Reader);

/// Each is done just before the page's first command that has this piece of text.
#[rustfmt::skip]
const SETUPS: &[(&str, &str, Setup)] = &[
    ("README.md", "hotberth jobs", a_small_job_waits_under_fifo),
    ("docs/astraea.md", "why 17", job_17_waits),
    ("docs/berth.md", "why 17", job_17_waits),
    ("docs/coming-from-slurm.md", "jupyter lab", |reader| reader.hold_jobs()),
    ("docs/coming-from-slurm.md", "attach $id", the_last_job_runs),
    ("docs/coming-from-slurm.md", "wait --array", |reader| reader.release_jobs()),
    ("docs/comparing.md", "compare --live", some_jobs_have_run),
    ("docs/forecasts.md", "why 12", job_12_is_third_in_line),
    ("docs/interactive.md", "attach 17", job_17_runs),
    ("docs/jobs.md", "$HOTBERTH_PROGRESS", |reader| reader.is_in_a_job = true),
    ("docs/language-models.md", "smollm.toml", llama_server),
    ("docs/lucid.md", "fit-tree", measured_pairs),
    ("docs/operating.md", "hotberth replay", a_policy_named_mine_was_ejected),
    ("docs/operating.md", "reboot", |reader| reader.stand_in("reboot", "")),
    ("docs/results.md", "generate mixed", |reader| reader.write("gavel-speeds/speeds.csv", SPEEDS)),
    ("docs/serving.md", "minilm.toml", |reader| reader.write("minilm.toml", emulated("minilm", ""))),
    ("docs/traces.md", "jobs.txt", |reader| reader.write("jobs.txt", SACCT)),
    ("docs/traces.md", "log.swf.gz", |reader| reader.write("log.swf.gz", gzip("1 0 -1 60 4\n"))),
    ("docs/traces.md", "export.csv", |reader| reader.write("export.csv", OTHER_CSV)),
];

/// Words that a reader would replace, and what replaces them. `~` is the test's directory.
const PLACEHOLDERS: &[(&str, &str)] = &[
    ("CLUSTER.toml", "partitioned.toml"),
    ("--policy POLICY", "--policy backfill"),
    // The full workloads take an unoptimised build too long.
    ("--seed 7 --out", "--seed 7 --jobs 50 --out"),
    ("h100.toml --gpus 4", "h100.toml --gpus 4 --scale 0.05"),
    ("--scale 3 --load daily", "--scale 0.1 --load daily --duration 1m"),
    // No job can have more RAM than the machine has.
    ("--memory 16G", "--memory 100M"),
    ("--memory 32G", "--memory 100M"),
    // This stands for a build whose fault has been mended.
    ("replay --policy mine/mine.wasm", "replay --policy mine/mine.wasm --set fault=none"),
    ("--listen 9400", "--listen 127.0.0.1:0"),
    ("--listen 127.0.0.1:9400", "--listen 127.0.0.1:0"),
    ("2026-03-02 09:00", "2126-03-02 09:00"),
    ("/home/me", "~/work"),
    ("PATH=/usr/bin", "PATH=~/bin"),
    ("/run/hotberth/hotberth.sock", "~/socket"),
    ("/var/lib/hotberth", "~/state"),
];

/// These are all shell scripts. `python` runs a file as one, so the tests need no Python.
const STAND_INS: &[(&str, &str)] = &[
    ("deepspeed", r#"[ "$2" -gt 0 ]; shift 2; exec python "$@""#),
    ("jupyter", r#"[ "$1" = server ] || exec python train.py"#),
    ("mail", "cat"),
    ("nvidia-smi", ""),
    ("python", r#"exec sh "$@""#),
    ("torchrun", r#"[ "${1#--nproc-per-node=}" -gt 0 ]; [ -f "$2" ]"#),
];

const TRAIN: &str = r#"while [ -e "$HOME/hold" ]; do sleep 0.03; done; echo trained"#;

const SACCT: &str = "\
JobID|User|Account|Partition|Submit|Start|End|Elapsed|Timelimit|State|AllocTRES
1|ada|vision|gpu|2025-01-02T09:00:00|2025-01-02T09:00:00|2025-01-02T10:00:00|01:00:00|02:00:00|COMPLETED|cpu=4,gres/gpu=2,node=1
";
const SPEEDS: &str = "workload,gpu_model,gpus,rate\na,V100,1,1\n";
const OTHER_CSV: &str = "Queued at,runtime,cards\n0,3600,2\n60,600,1\n";

pub fn setups(page: &Page) -> Vec<(&'static str, Setup)> {
    let own = SETUPS.iter().filter(|(name, ..)| *name == page.name);
    own.map(|&(_, piece, set_up)| (piece, set_up)).collect()
}

pub fn fill_in(reader: &Reader, command: &str) -> String {
    let directory = reader.daemon.path("").display().to_string();
    PLACEHOLDERS.iter().fold(command.into(), |command, (placeholder, value)| {
        command.replace(placeholder, &value.replace("~/", &directory))
    })
}

/// Writes what any page may assume, and the files that this page shows.
pub fn write_common_files(reader: &Reader, page: &Page) {
    for (program, script) in STAND_INS {
        reader.stand_in(program, script);
    }
    for name in ["train.py", "evaluate.py", "summarise.py", "preprocess"] {
        reader.write_script(name, TRAIN);
    }
    reader.write("score.py", "read id && echo scored $id");
    reader.write("ids.txt", "7\n");
    reader.write("train.sbatch", "#!/bin/bash\n#SBATCH --gres=gpu:1\nsrun python train.py\n");
    for name in ["mine.wasm", "mine/mine.wasm"] {
        reader.write(name, fs::read(component("faulty")).unwrap());
    }
    write_public_data(reader);
    // A block of TOML is a file if it begins with the file's name, in a comment.
    for block in page.blocks.iter().filter(|block| block.language == "toml") {
        let comment = block.text.lines().next().and_then(|line| line.strip_prefix("# "));
        if let Some(name) = comment.filter(|name| name.ends_with(".toml")) {
            reader.write(name, &block.text);
        }
    }
}

/// The example trace and cluster take the place of the public ones, which stage `data` simulates.
fn write_public_data(reader: &Reader) {
    let trace = fs::read(repository("examples/trace.csv")).unwrap();
    for name in [
        "alibaba-openb-2023/openb_pod_list_default.csv",
        "philly/philly.csv",
        "venus-history/jobs.csv",
        "venus-sept/jobs.csv",
    ] {
        reader.write(name, &trace);
    }
    let cluster = fs::read(repository("examples/cluster.toml")).unwrap();
    for name in ["lucid", "partitioned", "tight"] {
        reader.write(&format!("venus-sept/{name}.toml"), &cluster);
    }
    reader.write("lucid-colocation/colocate_info.csv", "model1,speed1,model2,speed2\na,1,a,1\n");
    reader.write("kth/jobs.csv.gz", gzip("job_id,submit_s,duration_s,gpus\n1,0,600,1\n"));
}

fn gzip(text: &str) -> Vec<u8> {
    let mut packed = Vec::new();
    std::io::copy(&mut GzEncoder::new(text.as_bytes(), Compression::fast()), &mut packed).unwrap();
    packed
}

fn measured_pairs(reader: &mut Reader) {
    reader.write("solo.csv", "model,gpu_util,gmem_util,gmem\na,10,5,1000\nb,90,50,9000\n");
    reader.write("pairs.csv", "model1,speed1,model2,speed2\na,1,a,1\na,0.9,b,0.9\nb,0.5,b,0.5\n");
}

fn llama_server(reader: &mut Reader) {
    reader.daemon.install_chat_server();
    let find_socket = r#"while [ "$1" != --host ]; do shift; done"#;
    reader.stand_in("llama-server", &format!("{find_socket}\nexec ../chat_server \"$2\" 1"));
}

/// Has the next job get this id.
fn skip_to_job(reader: &mut Reader, id: u64) {
    let last = reader.daemon.submit("--hold", "true");
    reader.type_in(&format!("hotberth submit --hold --array {} -- true", id - last - 1));
    reader.type_in(&format!("hotberth cancel {{{last}..{}}}", id - 1));
}

fn the_last_job_runs(reader: &mut Reader) {
    let jobs: Vec<hotberth::api::Job> = reader.daemon.client.get("/v1/jobs").unwrap();
    reader.daemon.await_state(jobs.iter().map(|job| job.id.0).max().unwrap(), State::Running);
}

fn job_17_runs(reader: &mut Reader) {
    skip_to_job(reader, 17);
    reader.hold_jobs();
    reader.type_in("hotberth submit -- python train.py");
    reader.daemon.await_state(17, State::Running);
}

/// Submits jobs that each take the whole machine, until the last has this id.
fn queue_up_to(reader: &mut Reader, id: u64, jobs: u64) {
    skip_to_job(reader, id + 1 - jobs);
    reader.hold_jobs();
    for _ in 0..jobs {
        reader.type_in("hotberth submit --gpus 4 --time 1h -- python train.py");
    }
    reader.daemon.await_state(id + 1 - jobs, State::Running);
}

fn job_17_waits(reader: &mut Reader) {
    queue_up_to(reader, 17, 2);
}

fn job_12_is_third_in_line(reader: &mut Reader) {
    queue_up_to(reader, 12, 4);
    until("the job has a forecast", || reader.daemon.run("why 12").contains("expected to start"));
}

fn a_small_job_waits_under_fifo(reader: &mut Reader) {
    reader.daemon.run("policy use fifo");
    reader.hold_jobs();
    for job in ["train --gpus 3 --time 8h", "big --gpus 4 --time 8h", "eval --gpus 1 --time 10m"] {
        reader.type_in(&format!("hotberth submit --name {job} -- python train.py"));
    }
}

fn some_jobs_have_run(reader: &mut Reader) {
    for _ in 0..4 {
        reader.type_in("hotberth run -- python train.py");
    }
}

/// Leaves a journal of 12 segments or more.
fn a_policy_named_mine_was_ejected(reader: &mut Reader) {
    let daemon = &reader.daemon;
    daemon.run("policy use work/mine/mine.wasm --set fault=trap");
    daemon.await_state(daemon.submit("--name trigger", "true"), State::Completed);
    for policy in ["fifo", "sjf"].iter().cycle().take(9) {
        daemon.run(&format!("policy use {policy}"));
    }
    daemon.await_state(daemon.submit("", "true"), State::Completed);
    until("the journal has the segment", || {
        daemon.cli("replay --segment 12").output().unwrap().status.success()
    });
}

#[test]
fn each_fixture_is_for_a_command_that_is_shown() {
    let shows = |page: &Page, piece| page.shell_blocks().any(|block| block.text.contains(piece));
    for (name, piece, _) in SETUPS {
        assert!(shows(&Page::read(name), piece), "{name} no longer shows `{piece}`");
    }
    let pages = Page::all();
    for (placeholder, _) in PLACEHOLDERS {
        let is_shown = pages.iter().any(|page| shows(page, placeholder));
        assert!(is_shown, "no page shows `{placeholder}`");
    }
}
