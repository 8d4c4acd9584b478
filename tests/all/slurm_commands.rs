//! The look-alikes of Slurm's commands, called as workflow tools call them.

use hotberth::api::State;
use hotberth::model::Span;

use crate::support::{Daemon, assert_contains, fails, succeeds};

#[track_caller]
fn shell(daemon: &Daemon, line: &str) -> String {
    succeeds(&mut daemon.slurm_shell(line))
}

#[test]
fn the_links_are_made_again_but_replace_nothing_else() {
    let daemon = Daemon::prepare("");
    assert_contains(&daemon.run("slurm-commands bin"), "export PATH=");
    daemon.run("slurm-commands bin");
    assert_eq!(daemon.path("bin").read_dir().unwrap().count(), 7);
    daemon.write("squeue", "the real one");
    fails(&mut daemon.cli("slurm-commands ."), "squeue exists, and is not hotberth's");
    assert_eq!(daemon.read("squeue"), "the real one");
    assert!(!daemon.path("sacct").exists());
    for name in ["sacct", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun"] {
        assert_contains(&shell(&daemon, &format!("{name} --help")), &format!("Usage: {name}"));
    }
}

#[test]
fn sbatch_takes_a_script_in_any_way_and_its_flags_come_first() {
    let daemon = Daemon::with_virtual_gpus(4, "");
    daemon.write_batch_script("fit.sh", &["--gres=gpu:4 -t 1 -J own -N 2"], "echo $1");
    let said =
        shell(&daemon, "SBATCH_TIMELIMIT=60 SBATCH_JOB_NAME=x sbatch -N1 -G2 -J given fit.sh -a");
    assert_eq!(said, "Submitted batch job 1");
    let request = daemon.await_state(1, State::Completed).request;
    assert_eq!(
        (request.gpus, request.name.as_str(), request.time_limit),
        (2, "given", Some(Span::HOUR))
    );
    assert_eq!(daemon.read("slurm-1.out"), "-a\n");
    assert_eq!(shell(&daemon, "printf '#!/bin/sh\\necho piped' | sbatch --parsable --wait"), "2");
    assert_eq!(daemon.read("slurm-2.out"), "piped\n");
    assert_eq!(shell(&daemon, "sbatch -Q -W --wrap='exit 5'; echo $?"), "5");
    fails(&mut daemon.slurm_shell("sbatch --wrap=true fit.sh"), "not both");
    fails(&mut daemon.slurm_shell("sbatch absent.sh"), "cannot use the script absent.sh");
}

#[test]
fn jobs_are_listed_and_cancelled_by_slurms_ids_and_states() {
    let daemon = Daemon::with_virtual_gpus(1, "");
    daemon.write_batch_script("fit.sh", &["-G 1 -J fit -a 3-5"], "gate go");
    shell(&daemon, "sbatch fit.sh; sbatch -d afterok:1 -J 'a|b' --wrap=true");
    assert_eq!(Vec::from_iter(daemon.job(4).after.iter().map(|id| id.0)), [1, 2, 3]);
    let queue = shell(&daemon, "squeue --noheader -o '%i %t %r|%j' -t all --me");
    assert_eq!(
        queue,
        "1_3 R None|fit\n1_4 PD Resources|fit\n1_5 PD Resources|fit\n4 PD Dependency|a b"
    );
    assert_eq!(
        shell(&daemon, "squeue -j 1_4 -o '%.5i|%3j|%T'"),
        "JOBID|NAM|STATE\n  1_4|fit|PENDING"
    );
    assert_eq!(shell(&daemon, "squeue -h --name fi"), "");
    assert_contains(&shell(&daemon, "squeue"), "NODELIST(REASON)");
    assert_eq!(shell(&daemon, "sinfo -o %P"), "PARTITION\nhotberth*");

    fails(&mut daemon.slurm_shell("scancel 1 --signal USR1"), "nothing was cancelled");
    fails(&mut daemon.slurm_shell("scancel"), "give the id of a job");
    fails(&mut daemon.slurm_shell("scancel 99"), "there is no job 99");
    shell(&daemon, "scancel 1_4");
    daemon.open_gate("go");
    daemon.run("wait 1 3");
    daemon.await_state(daemon.submit("--time 0.1s", "gate never"), State::Failed);
    shell(&daemon, "scancel 1");
    assert_eq!(
        shell(&daemon, "sacct -o JobID,State --parsable2 -j 1 -j 4,5 -j 99"),
        "JobID|State\n1_3|COMPLETED\n1_4|CANCELLED\n1_5|COMPLETED\n4|CANCELLED\n5|TIMEOUT"
    );
    let window = "sacct -X -P --clusters all -n --format=JobIdRaw --name fit -s CD --endtime now";
    assert_eq!(shell(&daemon, &format!("{window} --starttime 2020-01-01T09:00")), "1_3\n1_5");
    assert_eq!(shell(&daemon, &format!("{window} --starttime now-2days")), "1_3\n1_5");
    assert_eq!(shell(&daemon, &format!("{window} --starttime 2200-01-01")), "");
    assert_eq!(shell(&daemon, "sacct -j 5.0 --format=Reason --noheader"), "");
    for (line, cause) in [
        ("sacct -o Statee", "did you mean `State`"),
        ("squeue -o %Z", "the fields here are"),
        ("squeue -t SUSPENDED", "no job is ever SUSPENDED"),
        ("scontrol show config", "config"),
    ] {
        fails(&mut daemon.slurm_shell(line), cause);
    }
}

#[test]
fn a_requeued_job_keeps_its_id_and_its_log_and_spares_the_rest_of_its_array() {
    let daemon = Daemon::with_virtual_gpus(2, "");
    let body = r#"echo "run $SLURM_RESTART_COUNT"; echo > ready$SLURM_JOB_ID
        [ $SLURM_JOB_ID$SLURM_RESTART_COUNT = 1 ] && { gate ready2; scontrol requeue $SLURM_JOB_ID; gate never; }
        gate go"#;
    daemon.write_batch_script("fit.sh", &["-G 1 -a 0-1"], body);
    shell(&daemon, "sbatch fit.sh");
    daemon.await_job(1, |job| job.runs.len() == 2);
    assert_eq!(daemon.job(2).runs.len(), 1);
    shell(&daemon, "scontrol requeue 1_1");
    daemon.await_job(2, |job| job.runs.len() == 2);
    daemon.open_gate("go");
    daemon.run("wait 1 2");
    assert_eq!([daemon.read("slurm-1_0.out"), daemon.read("slurm-1_1.out")], ["run \nrun 1\n"; 2]);
    fails(&mut daemon.slurm_shell("scontrol requeue 1_0"), "`hotberth rerun 1`");
}

#[test]
fn a_job_that_waits_for_its_arrays_limit_has_slurms_reason() {
    let daemon = Daemon::with_virtual_gpus(2, "");
    daemon.write_batch_script("fit.sh", &["-G 1 -a 0-1%1"], "gate go");
    shell(&daemon, "sbatch fit.sh");
    daemon.await_state(1, State::Running);
    assert_eq!(shell(&daemon, "squeue -h -o '%i %r'"), "1_0 None\n1_1 JobArrayTaskLimit");
}
