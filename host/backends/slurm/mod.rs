//! The back end for Slurm, which hotberth steers with reservations that expire, or only observes.

pub mod client;
mod config;
mod driver;
mod names;
mod preflight;
mod scheduler;
mod selection;

use anyhow::{Result, bail, ensure};
pub use config::SlurmConfig;
use driver::{Driver, Poller};
use names::DriverId;
pub use preflight::{Finding, examine};
pub use scheduler::tenants::Tenants;
use scheduler::{SLURM, Scheduler};
use sd_notify::NotifyState;
pub use selection::Selection;
use tokio::sync::watch;

use crate::control::config::Config;
use crate::control::controller::{Cause, Controller};
use crate::control::library::{Library, Trust};
use crate::control::plane::ControlPlane;
use crate::control::recovery::{choose_policies, restore_engine};
use crate::control::setup::{Running, Setup};
use crate::control::storage::Storage;
use crate::control::store::{Contents, Store, StoredPolicy};
use crate::control::{DEFAULT_POLICY, dcgm, process};
use crate::model::text::is_plain_name;
use crate::model::{ChangeKind, World};
use crate::sandbox::Setting;

/// Returns on SIGINT or SIGTERM, with the cluster handed back. `settings` go to the configured policy.
pub fn run(config: Config, own: SlurmConfig, settings: Vec<Setting>) -> Result<()> {
    config.check(&own)?;
    process::prepare();
    let runtime = process::runtime()?;
    let (site, findings) = runtime.block_on(examine(&own))?;
    for (_, finding) in findings {
        match finding {
            Finding::Fine(text) => tracing::info!("{text}"),
            Finding::Warning(text) => tracing::warn!("{text}"),
            Finding::Problem(text) => bail!(text),
        }
    }
    let state_dir = config.state_dir.clone().map_or_else(crate::api::paths::state_dir, Ok)?;
    let mut setup = Setup::<Scheduler>::open((config, own), &state_dir, Trust::Permissions, false)?;
    let (own, cluster) = (setup.backend_config.clone(), &site.settings.cluster);
    // Every user may ask, unless that would show them what Slurm does not.
    setup.is_shared = !site.settings.hides_jobs && (setup.is_shared || !own.get().observe);

    // Job ids mean nothing outside their cluster, so each cluster has a database of its own.
    ensure!(is_plain_name(cluster), "the cluster's name, `{cluster}`, cannot be part of a file's");
    let database = setup.state.root().join(format!("slurm-{cluster}.db"));
    let (store, mut contents) = Store::open(&database, || None)?;
    let active = contents.jobs.iter().filter(|record| record.progress.ending.is_none());
    let active = active.map(|record| record.id).collect();
    let (id, mut poller) = (DriverId::of(setup.state.root()), Poller::new(site, active));
    let first = runtime.block_on(poller.poll())?;
    driver::check_alone(&id, &own.get(), &first)?;

    let (mut backend, nodes) = Scheduler::new(id.clone(), own.clone(), &first, &contents.jobs);
    let engine = restore_engine(&setup.config.get(), nodes, &contents);
    let mut control =
        setup.controller(engine, Storage::in_database(store, database), runtime.handle())?;
    let stored = std::mem::take(&mut contents.jobs).into_iter();
    stored.filter(|record| record.progress.ending.is_none()).for_each(|it| control.jobs.insert(it));
    control.catch_up();
    backend.take(&mut control, &first, &Default::default(), false);
    control.follow_effects(&mut backend);
    drop(first);
    let shadow = match own.get().observe {
        true => begin_observing(&mut control, &setup.library, contents, settings).map(|()| None)?,
        false => begin_steering(&mut control, &setup.library, contents, settings)?,
    };

    if let Some(prometheus) = &own.get().prometheus {
        runtime.spawn(dcgm::follow(prometheus, setup.handle.clone(), Scheduler::holders)?);
    }
    let driver = Driver { id, config: own, poller, plane: setup.handle.clone() };
    let mut running = setup.start(ControlPlane { control, backend }, None)?;
    let served = runtime.block_on(serve(&mut running, driver, shadow));
    runtime.block_on(running.stop());
    runtime.shutdown_background();
    served.inspect(|()| tracing::info!("stopped; Slurm schedules by itself"))
}

/// Makes the configured policy Slurm's shadow, or else the one that was last in use.
fn begin_observing(
    control: &mut Controller,
    library: &Library,
    contents: Contents,
    settings: Vec<Setting>,
) -> Result<()> {
    let configured = control.config.policy.as_deref();
    let stored = contents.shadow.iter().chain(&contents.policies).next();
    let stored = stored.filter(|_| configured.is_none() && settings.is_empty());
    let policy = match stored.and_then(|stored| library.reload(stored).ok()) {
        Some(policy) => policy,
        None => {
            library.load_named(configured.unwrap_or(DEFAULT_POLICY), settings, Some(World::Job))?
        }
    };
    tracing::info!(
        "observing; `hotberth policy shadow` says where {} would differ from Slurm",
        policy.identity().name
    );
    control.observe_scheduler(SLURM, contents.history);
    control.begin_shadow(policy, Some(Cause { kind: ChangeKind::Shadowed, by: None }))
}

/// Returns the shadow to restore.
fn begin_steering(
    control: &mut Controller,
    library: &Library,
    contents: Contents,
    settings: Vec<Setting>,
) -> Result<Option<StoredPolicy>> {
    let (policies, refusal) =
        choose_policies(library, &control.config, settings, &contents.policies)?;
    control.install_policies(&policies, &contents.policies, contents.history);
    control.slot(World::Job).refusal = refusal;
    tracing::info!(policy = control.engine.identity().name, "steering");
    // A shadow that is stored alone was Slurm's.
    Ok(contents.shadow.filter(|_| !contents.policies.is_empty()))
}

async fn serve(running: &mut Running, driver: Driver, shadow: Option<StoredPolicy>) -> Result<()> {
    let told_to_stop = process::handle_signals(running.services.config.clone())?;
    if let Some(shadow) = shadow
        && let Err(error) = running.services.swapper.restore_shadow(shadow).await
    {
        tracing::error!("the shadow is gone: {error:#}");
    }
    let (stop, stopped) = watch::channel(false);
    let mut driver = std::pin::pin!(driver.run(stopped));
    tracing::info!(socket = %running.socket.display(), "ready");
    if let Err(error) = sd_notify::notify(&[NotifyState::Ready]) {
        tracing::warn!("cannot tell systemd that hotberth is ready: {error}");
    }
    let served = tokio::select! {
        served = running.serve(axum::Router::new(), told_to_stop) => served,
        driven = &mut driver => return driven,
    };
    stop.send_replace(true);
    served.and(driver.await)
}
