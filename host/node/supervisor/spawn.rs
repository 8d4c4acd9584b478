//! Starts a job's first process, as its owner.

use std::ffi::{CString, OsStr};
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::prctl;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{self, AccessFlags, Gid, Pid, Uid};

use crate::node::account::Account;
use crate::node::protocol::Launch;

pub fn spawn(launch: &Launch) -> Result<Pid> {
    let mut log = open_log(launch)?;
    start(launch, &log).inspect_err(|error| _ = writeln!(log, "hotberth: {error:#}"))
}

fn open_log(launch: &Launch) -> Result<File> {
    let mut options = OpenOptions::new();
    // A pipe with no reader would block us for ever.
    options.append(true).create(true).custom_flags((OFlag::O_NONBLOCK | OFlag::O_NOCTTY).bits());
    let (path, opened) = match &launch.program.log {
        None => (launch.log.as_path(), options.mode(0o600).open(&launch.log)),
        Some(path) => {
            umask(Mode::from_bits_truncate(launch.program.umask));
            (path.as_path(), as_owner(launch.account.as_ref(), || options.open(path.as_path())))
        }
    };
    let log = opened.with_context(|| format!("cannot open the log {}", path.display()))?;
    fcntl(&log, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
    Ok(log)
}

fn start(launch: &Launch, log: &File) -> Result<Pid> {
    let Launch { program, account, .. } = launch;
    let directory = program.directory.as_path();
    let enterable = || {
        unistd::eaccess(directory, AccessFlags::X_OK)?;
        fs::metadata(directory)
    };
    let found = as_owner(account.as_ref(), enterable)
        .with_context(|| format!("cannot enter the directory {}", directory.display()))?;
    ensure!(found.is_dir(), "{} is not a directory", directory.display());
    make_checkpoint_directory(launch)
        .with_context(|| format!("cannot make {}", launch.checkpoints.display()))?;

    let (name, arguments) = program.command.split_first().context("the command is empty")?;
    let mut command = Command::new(name.as_os_str());
    command.args(arguments.iter().map(|argument| argument.as_os_str())).env_clear();
    for variable in &program.environment {
        let mut parts =
            variable.as_os_str().as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
        command.envs(parts.next().zip(parts.next()));
    }
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?);

    let cgroup = launch.cgroup.as_ref().map(|cgroup| {
        cgroup.create().with_context(|| format!("cannot make the cgroup {}", cgroup.0.display()))
    });
    let preparation = Preparation {
        cgroup: cgroup.transpose()?,
        account: account.clone(),
        directory: CString::new(directory.as_os_str().as_bytes())?,
        umask: Mode::from_bits_truncate(program.umask),
    };
    #[allow(unsafe_code, reason = "runs between fork and exec")]
    // SAFETY: the supervisor has one thread, so no lock can be held at the fork.
    unsafe {
        command.pre_exec(move || preparation.apply())
    };
    let child =
        command.spawn().with_context(|| format!("cannot run `{}`", name.as_os_str().display()))?;
    Ok(Pid::from_raw(child.id() as i32))
}

fn make_checkpoint_directory(launch: &Launch) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(&launch.checkpoints) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => launch.account.iter().try_for_each(|owner| {
            std::os::unix::fs::lchown(&launch.checkpoints, Some(owner.uid), Some(owner.gid))
        }),
    }
}

struct Preparation {
    cgroup: Option<File>,
    account: Option<Account>,
    directory: CString,
    umask: Mode,
}

impl Preparation {
    fn apply(&self) -> io::Result<()> {
        self.cgroup.iter().try_for_each(|mut members| members.write_all(b"0"))?;
        unistd::setsid()?;
        if let Some(account) = &self.account {
            unistd::setgroups(&groups(account))?;
            unistd::setgid(Gid::from_raw(account.gid))?;
            unistd::setuid(Uid::from_raw(account.uid))?;
        }
        // After the change of user, which would clear it.
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        unistd::chdir(self.directory.as_c_str())?;
        umask(self.umask);
        // A daemon started in the background inherits ignored signals, and would pass them on.
        for inherited in Signal::iterator() {
            #[allow(unsafe_code, reason = "sets a signal's disposition")]
            // SAFETY: the default disposition runs no code of ours.
            let _ = unsafe { signal(inherited, SigHandler::SigDfl) };
        }
        Ok(SigSet::empty().thread_set_mask()?)
    }
}

fn groups(account: &Account) -> Vec<Gid> {
    account.groups.iter().copied().map(Gid::from_raw).collect()
}

/// Has the kernel check a path as it would for the owner, whatever links it leads through.
fn as_owner<T>(account: Option<&Account>, act: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let Some(account) = account else { return act() };
    let (uid, gid, own_groups) = (unistd::geteuid(), unistd::getegid(), unistd::getgroups()?);
    let became = unistd::setgroups(&groups(account))
        .and_then(|()| unistd::setegid(Gid::from_raw(account.gid)))
        .and_then(|()| unistd::seteuid(Uid::from_raw(account.uid)));
    let result = became.map_err(io::Error::from).and_then(|()| act());
    unistd::seteuid(uid)?;
    unistd::setegid(gid)?;
    unistd::setgroups(&own_groups)?;
    result
}
