//! Waits for `hotberth run` to hand over a job's standard input, or its terminal.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};

use super::line::Line;
use super::owner_socket::OwnerSocket;
use crate::backends::local::node::handover::{Channel, Purpose};
use crate::backends::local::node::protocol::{Cause, Launch, Order, Report, brief};
use crate::model::Input;

/// How long the job's GPUs stand idle for a client. It may be waiting for a daemon to restart.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long a client that has connected may take to say what it wants.
const CLIENT_TIME: Duration = Duration::from_secs(1);
const POLL_MS: u16 = 1_000;

/// This is kept until the exit has been reported, since closing a user's file can block.
pub struct HandedInput {
    pub file: OwnedFd,
    pub client: Channel,
}

/// Returns `None` if the job is to start without input, and fails with the cause if it is not to
/// start at all.
pub fn await_input(
    launch: &mut Launch,
    line: &mut Line,
    socket: &OwnerSocket,
) -> Result<Option<HandedInput>, Cause> {
    let Some(input) = launch.program.input else { return Ok(None) };
    let deadline = Instant::now() + PATIENCE;
    while Instant::now() < deadline {
        line.orders().into_iter().try_for_each(|order| obey(order, launch, line))?;
        if line.accept() {
            line.send(&Report::Hello { pid: std::process::id(), frozen: None });
        }
        if let Some(handed) = socket.accept().and_then(receive) {
            return Ok(Some(handed));
        }
        let descriptors = line.descriptors().chain(socket.descriptor());
        let mut polled = Vec::from_iter(descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
        // An interrupted poll only begins the next round early.
        _ = poll(&mut polled, POLL_MS);
    }
    match input {
        Input::Keyboard => Ok(None),
        Input::Data | Input::Terminal => Err(Cause::Failure(
            "the `hotberth run` that was to give it its input has gone, or is stopped".into(),
        )),
    }
}

fn receive(client: Channel) -> Option<HandedInput> {
    client.0.set_read_timeout(Some(CLIENT_TIME)).ok()?;
    let Some(mut files) = client.receive_files(Purpose::Input).ok()? else {
        client.refuse("it has not started yet");
        return None;
    };
    Some(HandedInput { file: files.pop()?, client })
}

/// The job has no process yet, so it needs no grace.
fn obey(order: Order, launch: &mut Launch, line: &mut Line) -> Result<(), Cause> {
    match order {
        Order::Cancel {} => return Err(Cause::Cancelled),
        Order::Restart { failure: Some(why) } => return Err(Cause::Failure(brief(&why))),
        Order::Restart { .. } | Order::Checkpoint {} | Order::CheckpointAfterEpoch { .. } => {
            return Err(Cause::Preempted);
        }
        Order::Freeze { .. } => {
            line.send(&Report::FreezeFailed { reason: "it is waiting for its input".into() })
        }
        Order::Pin { cores } => launch.limits.cores = cores,
        Order::Extend { time_limit } => launch.time_limit = Some(time_limit),
        Order::Thaw {} | Order::Launch(_) => {}
    }
    Ok(())
}
