//! The live host for one machine.

pub mod config;
pub mod dashboard;
mod library;
pub(crate) mod machine;
mod membership;
mod metrics;
pub mod record;
mod reload;
mod routes;
mod scheduler;
pub mod serving;
mod shadow;
pub mod state_dir;
pub mod store;
mod swapper;
mod systemd;
mod watcher;

use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use config::Config;
use library::{Library, Loaded};
use machine::Machine;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};
use reload::LiveConfig;
use scheduler::{Parts, Scheduler};
use serving::{Launcher, Server};
use state_dir::StateDir;
use store::{Appointment, Store};
use swapper::Swapper;
use tokio::signal::unix::{SignalKind, signal};

use crate::journal::{Directory, Journal};
use crate::node::socket;
use crate::sandbox::{self, Sandbox, Setting, World};
use crate::text::count;

pub const DEFAULT_POLICY: &str = "backfill";

/// Returns on SIGINT or SIGTERM. `settings` go to the configured policy.
pub fn run(mut config: Config, settings: Vec<Setting>) -> Result<()> {
    config.check()?;
    prepare_process();
    let machine = Machine::discover(&config)?;
    let can_freeze = machine.can_freeze;
    config.allow_for(can_freeze);
    let socket_path = config.socket.clone().map_or_else(crate::paths::own_socket, Ok)?;
    let state = Arc::new(StateDir::open(
        &config.state_dir.clone().map_or_else(crate::paths::state_dir, Ok)?,
    )?);
    check_vacant(&socket_path)?;
    let site =
        config.listen.map(|address| dashboard::listen(address, config.public)).transpose()?;
    // The kernel may have chosen the port.
    config.listen =
        site.as_ref().map(|site| site.local_addr().map(dashboard::Address)).transpose()?;
    let options = sandbox::Options {
        cache_dir: Some(state.code_cache()),
        backstop: Some(config.policy_timeout.into()),
    };
    let library = Arc::new(Library::new(
        Sandbox::new(&options)?,
        state.clone(),
        config.policy_dir.as_deref(),
    )?);
    let (store, mut contents) = Store::open(&state.database(), || state.highest_job())?;
    let (policies, refusal) = choose_policies(&library, &config, settings, &contents.policies)?;
    let listener = listen(&socket_path)
        .with_context(|| format!("cannot listen on {}", socket_path.display()))?;

    let gpus = count(
        machine.devices.len(),
        if config.virtual_gpus.is_some() { "virtual GPU" } else { "GPU" },
    );
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let config = Arc::new(config);
    let services = std::mem::take(&mut contents.services);
    let (shadow, renewal) = (contents.shadow.take(), Arc::new(tokio::sync::Notify::new()));
    let (wish, limit) = (renewal.clone(), u64::from(config.journal_mib) << 20);
    let journal = (limit > 0)
        .then(|| Journal::start(Directory(state.journal()), limit, move || wish.notify_one()));
    let (handle, inbox) = scheduler::channel();
    let (scheduler, monitor) = Scheduler::recover(Parts {
        config: config.clone(),
        state: state.clone(),
        store,
        contents,
        machine,
        policies: policies.clone(),
        refusal,
        journal: journal.transpose()?,
        handle: handle.clone(),
        runtime: runtime.handle().clone(),
    })?;
    let config = Arc::new(LiveConfig::new(config, handle.clone(), can_freeze));
    let launcher = Launcher {
        config: config.clone(),
        state: state.clone(),
        monitor: monitor.clone(),
        nursery: Default::default(),
        gpus: scheduler.devices(),
        runtime: runtime.handle().clone(),
    };
    let server = Server::start(launcher, handle.clone(), scheduler.clock(), &policies)?;
    let (alive, scheduler_ended) = tokio::sync::oneshot::channel::<()>();
    let thread = std::thread::Builder::new().name("scheduler".into()).stack_size(8 << 20).spawn(
        move || {
            let _alive = alive;
            scheduler.run(inbox);
        },
    )?;

    let swapper = Arc::new(Swapper {
        scheduler: handle.clone(),
        server,
        library,
        state: state.clone(),
        one_at_a_time: ().into(),
    });
    let served = runtime.block_on(async {
        let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let (mut hang_up, to_reload) = (signal(SignalKind::hangup())?, config.clone());
        tokio::spawn(async move {
            while hang_up.recv().await.is_some() {
                _ = to_reload.clone().reload().await;
            }
        });
        monitor.refresh().await.context("the NVIDIA driver does not answer; check `nvidia-smi`")?;
        let policy = handle.call(|scheduler| scheduler.policy_name()).await?;
        if !services.is_empty() {
            // Jobs must be scheduled even if serving cannot go on.
            let results = [swapper.ensure_serving(config.get().serving_policy.clone()).await, swapper.server.restore(services).await];
            results.into_iter().filter_map(Result::err).for_each(|error| tracing::error!("serving is impaired: {error:#}"));
        }
        if let Some(shadow) = shadow {
            _ = swapper.restore_shadow(shadow).await.inspect_err(|error| tracing::error!("the shadow is gone: {error:#}"));
        }
        if let Some(site) = site {
            let sources = dashboard::Sources { scheduler: handle.clone(), server: swapper.server.clone(), database: state.database() };
            dashboard::start(site, config.get().public, sources)?;
        }
        let watching = watcher::watch(swapper.clone());
        tracing::info!(socket = %socket_path.display(), state = %state.root().display(), policy, "ready, with {gpus}");
        systemd::announce_readiness();
        tokio::select! {
            result = routes::serve(listener, config, swapper.clone(), monitor) => result,
            result = swapper.keep_renewing(&renewal) => result,
            result = watching => result,
            _ = scheduler_ended => Err(anyhow!("the scheduler has failed; jobs run on, and a new daemon will adopt them")),
            _ = interrupt.recv() => Ok(()),
            _ = terminate.recv() => Ok(()),
        }
    });
    _ = fs::remove_file(&socket_path);
    handle.tell(Scheduler::stop);
    _ = thread.join();
    runtime.shutdown_background();
    served.inspect(|()| {
        tracing::info!("stopped; running jobs go on, and the next daemon will adopt them")
    })
}

fn prepare_process() {
    // What is private says so itself, and users must get to the socket and their checkpoints.
    umask(Mode::from_bits_truncate(0o022));
    // Each running job and each waiting client takes a descriptor or two.
    if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
        _ = setrlimit(Resource::RLIMIT_NOFILE, most.min(1 << 20), most);
    }
}

/// The stored policies if they still load, since an admin chose them later than any flag.
fn choose_policies(
    library: &Library,
    config: &Config,
    settings: Vec<Setting>,
    stored: &[Appointment],
) -> Result<(Vec<Arc<Loaded>>, Option<String>)> {
    let mut refusal = None;
    let reloaded = stored.iter().filter_map(|appointment| {
        let note = |error: &anyhow::Error| {
            refusal = Some(format!("cannot use the stored policy {}: {error:#}", appointment.hash))
        };
        library.reload(appointment).inspect_err(note).ok()
    });
    let policies: Vec<_> = reloaded.collect();
    refusal.iter().for_each(|refusal| tracing::error!("{refusal}"));
    let is_asked_for = config.policy.is_some() || !settings.is_empty();
    let name = config.policy.as_deref().unwrap_or(DEFAULT_POLICY);
    let configured = || library.load_named(name, settings, Some(World::Job));
    let Some(active) = policies.iter().find(|policy| policy.world() == World::Job) else {
        return Ok(([vec![configured()?], policies].concat(), refusal));
    };
    if let Some(path) = &active.path
        && fs::read(path).is_ok_and(|bytes| sandbox::content_hash(&bytes) != active.identity().hash)
    {
        tracing::warn!(
            "{} differs from the active policy; to load it, run `hotberth policy use {0}`",
            path.display()
        );
    }
    if is_asked_for
        && !configured().is_ok_and(|configured| configured.identity() == active.identity())
    {
        let active = &active.identity().name;
        tracing::warn!(
            "`{active}` stays active, as it was when the daemon stopped; for the configured policy, run `hotberth policy use {name}`"
        );
    }
    Ok((policies, refusal))
}

/// Gives the daemon before us a second to be gone. It may be shutting down, or have died just as it
/// forked, in which case its lock and socket last until the child has become a supervisor.
fn await_predecessor(is_gone: impl Fn() -> bool) {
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
