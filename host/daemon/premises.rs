//! What a live scheduler sets up around its scheduling thread, on one machine and on Kubernetes alike.

use std::fs::{self, DirBuilder, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;

use anyhow::{Context, Result, bail, ensure};
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, oneshot};

use super::config::Config;
use super::library::{Library, Trust};
use super::reload::LiveConfig;
use super::state_dir::StateDir;
use super::swapper::Swapper;
use super::{dashboard, watcher};
use crate::journal::{Directory, Journal};
use crate::node::socket;
use crate::sandbox::{self, Sandbox};

pub struct Premises {
    pub state: Arc<StateDir>,
    pub library: Arc<Library>,
    pub socket: PathBuf,
    site: Option<TcpListener>,
    /// Tells that the journal needs a new segment.
    renewal: Arc<Notify>,
}

impl Premises {
    /// Notes in the configuration which port the dashboard got.
    pub fn open(config: &mut Config, state_dir: &Path, trust: Trust) -> Result<Self> {
        let socket = config.socket.clone().map_or_else(crate::paths::own_socket, Ok)?;
        let state = Arc::new(StateDir::open(state_dir)?);
        check_vacant(&socket)?;
        let site =
            config.listen.map(|address| dashboard::listen(address, config.public)).transpose()?;
        config.listen =
            site.as_ref().map(|site| site.local_addr().map(dashboard::Address)).transpose()?;
        let sandbox = Sandbox::new(&sandbox::Options {
            cache_dir: Some(state.code_cache()),
            backstop: Some(config.policy_timeout.into()),
        })?;
        let library = Library::new(sandbox, state.clone(), config.policy_dir.as_deref(), trust)?;
        Ok(Self { state, library: Arc::new(library), socket, site, renewal: Arc::default() })
    }

    pub fn listen(&self) -> Result<UnixListener> {
        listen(&self.socket).with_context(|| format!("cannot listen on {}", self.socket.display()))
    }

    pub fn start_journal(&self, config: &Config) -> Result<Option<Journal>> {
        let (wish, limit) = (self.renewal.clone(), u64::from(config.journal_mib) << 20);
        let directory = Directory(self.state.journal());
        let start = || Journal::start(directory, limit, move || wish.notify_one());
        Ok((limit > 0).then(start).transpose()?)
    }

    /// If it was asked for.
    pub fn start_dashboard(&mut self, config: &Config, sources: dashboard::Sources) -> Result<()> {
        self.site.take().map_or(Ok(()), |site| dashboard::start(site, config.public, sources))
    }

    /// Follows the policy directory from now on, and the journal's wishes. It ends only by failing.
    pub fn tend_policies(&self, swapper: Arc<Swapper>) -> impl Future<Output = Result<()>> {
        let watching = watcher::watch(swapper.clone());
        async move {
            tokio::select! {
                result = swapper.keep_renewing(&self.renewal) => result,
                result = watching => result,
            }
        }
    }
}

pub fn runtime() -> Result<Runtime> {
    Ok(tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?)
}

/// With a receiver that tells when the thread has ended, in whatever way.
pub fn spawn_scheduler(
    run: impl FnOnce() + Send + 'static,
) -> Result<(JoinHandle<()>, oneshot::Receiver<()>)> {
    let (alive, ended) = oneshot::channel();
    let builder = std::thread::Builder::new().name("scheduler".into()).stack_size(8 << 20);
    let thread = builder.spawn(move || {
        let _alive = alive;
        run();
    })?;
    Ok((thread, ended))
}

/// From now on SIGHUP reloads the configuration. The future ends with SIGINT or SIGTERM.
pub fn heed_signals(config: Arc<LiveConfig>) -> Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hang_up = signal(SignalKind::hangup())?;
    tokio::spawn(async move {
        while hang_up.recv().await.is_some() {
            _ = config.clone().reload().await;
        }
    });
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// Gives the daemon before us a second to be gone. It may be shutting down, or have died just as it
/// forked, in which case its lock and socket last until the child has become a supervisor.
pub(super) fn await_predecessor(is_gone: impl Fn() -> bool) {
    for _ in (0..100).take_while(|_| !is_gone()) {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
}

fn check_vacant(path: &Path) -> Result<()> {
    let Ok(metadata) = fs::symlink_metadata(path) else { return Ok(()) };
    ensure!(
        metadata.file_type().is_socket(),
        "{} exists and is not a socket; give another --socket",
        path.display()
    );
    await_predecessor(|| socket::connect(path).is_err());
    match socket::connect(path) {
        Err(error) if socket::is_deserted(&error) => Ok(fs::remove_file(path)?),
        _ => bail!(
            "another daemon is listening on {}; stop it, or give another --socket",
            path.display()
        ),
    }
}

/// The permissions are a courtesy: each request is checked against who the kernel says has sent it.
fn listen(path: &Path) -> Result<UnixListener> {
    let (directory_mode, mode) =
        if nix::unistd::geteuid().is_root() { (0o755, 0o666) } else { (0o700, 0o600) };
    path.parent().into_iter().try_for_each(|parent| {
        DirBuilder::new().recursive(true).mode(directory_mode).create(parent)
    })?;
    let listener = socket::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}
