//! The CUDA driver's checkpoint calls, which move a process's GPU memory to host RAM and back.
//!
//! They can block for ever, so they are made only by `hotberth cuda`, a process that can be killed.

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use libloading::Library;

use super::processes::Process;

pub const LIBRARY: &str = "libcuda.so.1";

const LOCK: &str = "cuCheckpointProcessLock";
const CHECKPOINT: &str = "cuCheckpointProcessCheckpoint";
const RESTORE: &str = "cuCheckpointProcessRestore";
const UNLOCK: &str = "cuCheckpointProcessUnlock";
const GET_STATE: &str = "cuCheckpointProcessGetState";

const NOT_INITIALIZED: c_int = 3;
const RUNNING: u32 = 0;
const LOCKED: u32 = 1;
const CHECKPOINTED: u32 = 2;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Operation {
    /// Succeeds if the driver has the calls
    Probe,
    Freeze,
    /// Also undoes a freeze that stopped halfway
    Thaw,
}

/// The process that does [`run`].
pub fn helper(library: &Path, operation: &str, pids: impl IntoIterator<Item = u32>) -> Command {
    let mut command = super::own_program();
    command
        .args(["cuda", operation])
        .arg(library)
        .args(pids.into_iter().map(|pid| pid.to_string()));
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
    command
}

/// Each step starts from the state that the driver reports, so none is repeated or out of order.
pub fn run(library: &Path, operation: Operation, pids: &[u32]) -> Result<()> {
    let cuda = Cuda::load(library)?;
    let steps: &[(u32, &str)] = match operation {
        Operation::Probe => &[],
        Operation::Freeze => &[(RUNNING, LOCK), (LOCKED, CHECKPOINT)],
        Operation::Thaw => &[(CHECKPOINTED, RESTORE), (LOCKED, UNLOCK)],
    };
    for &(from, function) in steps {
        for &pid in pids {
            if cuda.call(GET_STATE, pid)? == Some(from) {
                cuda.call(function, pid)?;
            }
        }
    }
    Ok(())
}

type Function = unsafe extern "C" fn(pid: c_int, block: *mut c_void) -> c_int;

struct Cuda(Library);

/// Every call takes a pointer to at most this much, with what it does not use set to zero.
#[repr(C, align(8))]
struct Block([u32; 16]);

#[allow(unsafe_code, reason = "calls into the CUDA driver")]
impl Cuda {
    fn load(library: &Path) -> Result<Self> {
        // SAFETY: the library is the system's CUDA driver or the one that the admin named, and this
        // process exists only to call it.
        let cuda = Self(
            unsafe { Library::new(library) }
                .with_context(|| format!("cannot load {}", library.display()))?,
        );
        for name in [LOCK, CHECKPOINT, RESTORE, UNLOCK, GET_STATE] {
            cuda.function(name)?;
        }
        Ok(cuda)
    }

    fn function(&self, name: &str) -> Result<libloading::Symbol<'_, Function>> {
        // SAFETY: cuda.h declares each of these as taking an int and a pointer, and returning an int.
        unsafe { self.0.get(name.as_bytes()) }
            .with_context(|| format!("the CUDA driver has no {name}"))
    }

    /// Returns the block's first word, or none for a process that is gone or does not use CUDA.
    fn call(&self, name: &str, pid: u32) -> Result<Option<u32>> {
        let mut block = Block([0; 16]);
        // SAFETY: the block is as large and as aligned as any of the calls' arguments, and outlives the call.
        let code = unsafe { self.function(name)?(pid as c_int, (&raw mut block).cast()) };
        match code {
            0 => Ok(Some(block.0[0])),
            NOT_INITIALIZED => Ok(None),
            _ if Process::read(pid).is_none_or(|process| process.exited) => Ok(None),
            _ => {
                bail!("{name} failed for process {pid} with CUDA error {code} ({})", meaning(code))
            }
        }
    }
}

fn meaning(code: c_int) -> &'static str {
    match code {
        1 => "invalid value",
        2 => "out of memory",
        304 => "operating system",
        401 => "illegal state",
        801 => "not supported",
        _ => "see cuda.h",
    }
}
