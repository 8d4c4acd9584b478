//! Slurm on one node with eight stand-in GPUs, set to schedule as soon and as often as it can.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use nix::sys::stat::{Mode, SFlag, makedev, mknod};

use super::{SLOTS, Submit};
use crate::support::{succeeds, until};
use crate::{Server, quietly};

const TUNING: &str = "batch_sched_delay=0,sched_min_interval=0,sched_interval=1,\
                      default_queue_depth=1000,bf_interval=1";

pub fn start(installed: &Path, own: &Path) -> Submit {
    let (installed, home) = (installed.to_owned(), own.join("slurm"));
    configure(&home).expect("the directory is ours");
    let command = move |name: &str| {
        let mut command = Command::new(installed.join("bin").join(name));
        command.env("SLURM_CONF", home.join("slurm.conf")).current_dir(&home);
        command
    };
    let serve = |name, arguments: &[&str]| {
        Server::start(command(name).args(arguments).stdout(Stdio::null()).stderr(Stdio::null()))
    };
    let munge = |file: &str| own.join("slurm").join(file).display().to_string();
    succeeds(command("mungekey").args(["--create", "--keyfile", &munge("key")]));
    let files = ["socket", "key-file", "pid-file", "seed-file"]
        .map(|flag| format!("--{flag}={}", munge(flag.trim_end_matches("-file"))));
    let flags: Vec<&str> = files.iter().map(String::as_str).collect();
    let munged = serve("munged", &[&["--foreground", "--force"], &flags[..]].concat());
    until("munge listens", || Path::new(&munge("socket")).exists());
    let servers = [serve("slurmd", &["-D"]), serve("slurmctld", &["-D"]), munged];
    until("Slurm's node is idle", || {
        let states = command("sinfo").args(["--noheader", "--format=%T"]).output();
        states.is_ok_and(|states| states.stdout == b"idle\n")
    });
    Box::new(move |script| {
        let _alive = &servers;
        quietly(command("sbatch").args(["--gpus=1", "--output=/dev/null", "--wrap", script]))
    })
}

fn configure(home: &Path) -> std::io::Result<()> {
    fs::create_dir(home)?;
    for gpu in 0..SLOTS {
        // Slurm wants a device for each, and these are the null device.
        mknod(&home.join(format!("gpu{gpu}")), SFlag::S_IFCHR, Mode::S_IRWXU, makedev(1, 3))?;
    }
    let at = home.display();
    fs::write(home.join("gres.conf"), format!("Name=gpu File={at}/gpu[0-{}]\n", SLOTS - 1))?;
    let settings = [
        "ClusterName=peer\nSlurmctldHost=localhost\nSlurmUser=root\nMailProg=/bin/true".into(),
        format!(
            "AuthInfo=socket={at}/socket\nStateSaveLocation={at}/state\nSlurmdSpoolDir={at}/spool"
        ),
        format!("SlurmctldPidFile={at}/slurmctld.pid\nSlurmdPidFile={at}/slurmd.pid"),
        "ProctrackType=proctrack/linuxproc\nSelectType=select/cons_tres\nGresTypes=gpu".into(),
        format!("SelectTypeParameters=CR_Core\nSchedulerParameters={TUNING}"),
        format!(
            "SlurmdParameters=config_overrides\nNodeName=localhost CPUs={SLOTS} Gres=gpu:{SLOTS}"
        ),
        "PartitionName=all Nodes=ALL Default=YES\n".into(),
    ];
    fs::write(home.join("slurm.conf"), settings.join("\n"))
}
