//! One small process per job, which outlives the daemon, owns the job's whole process tree and
//! records its exit.
//!
//! It is a subreaper: a process that daemonises becomes its child, so when it has no child left the
//! job is truly over.

mod fork;
mod freezer;
mod guest;
mod input;
mod launchers;
mod line;
mod named_logs;
mod output;
mod owner;
mod owner_socket;
mod pinning;
mod pipes;
mod progress;
mod spawn;
mod stop;
mod tree;
mod watch;

use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixListener;
use std::time::Duration;

use anyhow::{Context, Result};
pub use guest::enter;
use input::HandedInput;
use line::Line;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::setsid;
use output::{Copier, OUTPUT_TIME};
use owner_socket::OwnerSocket;
use spawn::Spawned;
use watch::Supervisor;

use super::handover::Reply;
use super::protocol::{self, Cause, Exit, Launch, RECORD_BYTES, Report, brief};

/// How long a daemon usually takes to store an exit.
const STORING_TIME: Duration = Duration::from_millis(50);
/// How long output that found the disk full is kept after the job's end, in case room is made.
const LATE_OUTPUT_TIME: Duration = Duration::from_secs(600);

/// The daemon has already connected to the listener, and every signal is blocked.
pub fn run(listener: UnixListener) -> Result<()> {
    let (mut line, mut launch) = Line::open(listener)?;
    setsid()?;
    prctl::set_name(c"hotberth-job")?;
    prctl::set_child_subreaper(true)?;
    let signals = SignalFd::with_flags(
        &SigSet::from_iter([Signal::SIGCHLD, Signal::SIGIO, Signal::SIGTERM]),
        SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC,
    )?;
    line.send(&Report::Hello { pid: std::process::id(), frozen: None });

    // The socket comes first, so that a record without one means a supervisor of 0.1.0.
    let socket = OwnerSocket::bind(&launch);
    let record = create_record(&launch);
    let (mut input, mut copier) = (None, None);
    let exit = match (&record, &socket) {
        (Ok(_), Ok(socket)) => match input::await_input(&mut launch, &mut line, socket) {
            Ok(handed) => {
                input = handed;
                supervise(&launch, (&mut line, socket), input.as_ref(), &signals, &mut copier)
            }
            Err(cause) => Exit::new(cause),
        },
        (Err(error), _) | (_, Err(error)) => hindrance(error),
    };
    launch.cgroups.destroy();
    let written = record.and_then(|record| {
        record.write_all_at(&protocol::line(&exit)?, 0)?;
        Ok(record)
    });
    line.send(&Report::Exited(exit));
    let patience = if line.is_connected() { STORING_TIME } else { Duration::ZERO };
    // The client hears of the end last, so that any supervisor that it then finds is a new one.
    drop((line, socket, input));
    let secured = written.and_then(|record| secure(&record, patience));
    if let Some(copier) = copier.filter(|copier| copier.blocked().is_some()) {
        copier.await_end(LATE_OUTPUT_TIME);
    }
    secured
}

/// Starts the job, and returns when it is over. `copier` gets the thread that writes its log.
fn supervise(
    launch: &Launch,
    (line, socket): (&mut Line, &OwnerSocket),
    input: Option<&HandedInput>,
    signals: &SignalFd,
    copier: &mut Option<Copier>,
) -> Exit {
    let file = input.map(|input| input.file.as_fd());
    match spawn::prepare(launch).map(|prepared| spawn::spawn(launch, prepared, file)) {
        Ok(Ok(Spawned { first: Ok(first), copier: started, progress })) => {
            // If the client has gone, the job finds the end of its input.
            _ = input.map(|input| input.client.send(&Reply::Started {}));
            Supervisor::new(launch, (line, socket), first, progress, copier.insert(started))
                .watch(signals)
        }
        Ok(Ok(Spawned { first: Err(error), copier, .. })) => {
            copier.await_end(OUTPUT_TIME);
            Exit::failure(brief(&format!("{error:#}")))
        }
        Ok(Err(error)) => Exit::failure(brief(&format!("{error:#}"))),
        Err(error) => hindrance(&error),
    }
}

fn hindrance(error: &anyhow::Error) -> Exit {
    Exit::new(Cause::Hindrance(brief(&format!("{error:#}"))))
}

/// The record matters only if no daemon stores the report. One that has done so deletes it, and the
/// disk is spared.
fn secure(record: &File, patience: Duration) -> Result<()> {
    std::thread::sleep(patience);
    if record.metadata()?.nlink() > 0 {
        record.sync_data()?;
    }
    Ok(())
}

/// Tells the daemon that there will be no supervisor, through no fault of the job's.
pub fn decline(listener: UnixListener, error: &std::io::Error) {
    if let Ok((mut line, _)) = Line::open(listener) {
        line.send(&Report::Exited(Exit::without_supervisor(error)));
    }
}

/// Creates the record file, whose existence tells a later daemon that the job may have run.
fn create_record(launch: &Launch) -> Result<File> {
    let created = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&launch.record);
    let filled =
        created.and_then(|mut record| record.write_all(&[b' '; RECORD_BYTES]).map(|()| record));
    filled
        .inspect_err(|_| _ = fs::remove_file(&launch.record))
        .with_context(|| format!("cannot write {}", launch.record.display()))
}
