//! The back end for one machine: its GPUs, and its jobs' processes.

mod admission;
mod adoption;
mod amending;
mod array_limits;
mod attempts;
mod backend;
pub mod config;
mod drains;
mod environment;
mod exits;
mod gate;
mod gpus;
pub(crate) mod isolation;
mod launching;
mod lending;
mod listening;
pub(crate) mod machine;
pub mod node;
mod notifications;
mod observations;
mod pinning;
mod queue;
mod recovery;
pub mod replica_tag;
mod retention;
mod routes;
mod slurm_variables;
mod tally;
mod verdict;
mod workers;

use std::sync::Arc;

use anyhow::{Context, Result};
use config::LocalConfig;
use machine::Machine;
use node::disk::Ballast;
use routes::LocalServices;
use sd_notify::NotifyState;
use workers::Launcher;

use crate::control::config::Config;
use crate::control::library::Trust;
use crate::control::process;
use crate::control::recovery::choose_policies;
use crate::control::setup::Setup;
use crate::control::store::Store;
use crate::model::World;
use crate::model::text::count;
use crate::sandbox::Setting;
use crate::serving::live::Server;

/// Runs the daemon, and returns on SIGINT or SIGTERM. `settings` go to the configured policy.
pub fn run(config: Config, own: LocalConfig, settings: Vec<Setting>) -> Result<()> {
    config.check(&own)?;
    process::prepare();
    let machine = Machine::discover(&own)?;
    let gpus = count(
        machine.devices.len(),
        if own.virtual_gpus.is_some() { "virtual GPU" } else { "GPU" },
    );
    let state_dir = config.state_dir.clone().map_or_else(crate::api::paths::state_dir, Ok)?;
    let mut setup = Setup::open((config, own), &state_dir, Trust::Permissions, machine.can_freeze)?;
    let (config, state, handle) = (setup.config.clone(), setup.state.clone(), setup.handle.clone());
    let own = setup.backend_config.clone();
    let ballast =
        Ballast::find(state.root()).context("cannot examine the state directory's disk")?;
    let (store, mut contents) = Store::open(&state.database(), || state.highest_job())?;
    let (policies, refusal) =
        choose_policies(&setup.library, &config.get(), settings, &contents.policies)?;

    let runtime = process::runtime()?;
    let mut plane =
        recovery::recover(&mut setup, runtime.handle(), machine, (store, ballast), &mut contents)?;
    plane.control.install_policies(&policies, &contents.policies, contents.history);
    plane.control.slot(World::Job).refusal = refusal;
    let (monitor, retention) =
        (plane.backend.attempts.context.monitor.clone(), plane.backend.retention.clone());
    let controller = handle.to(|plane| &mut plane.control);
    let launcher = Launcher {
        config: own.clone(),
        state: state.clone(),
        monitor: monitor.clone(),
        fork_server: Default::default(),
        lending: handle.to(|plane| &mut plane.backend.gpus.lending),
        gpus: plane.backend.gpus.devices.0.to_vec(),
        runtime: runtime.handle().clone(),
        port_filters: workers::port_filters(&plane.backend.attempts.isolation),
    };
    let server = Server::start(
        Arc::new(launcher),
        (controller, config.clone()),
        own.get().serve.0,
        plane.control.clock,
        &policies,
    )?;
    let mut running = setup.start(plane, Some(server.clone()))?;

    let served = runtime.block_on(async {
        let told_to_stop = process::handle_signals(config.clone())?;
        let (common, swapper) = (running.services.clone(), running.services.swapper.clone());
        monitor.refresh().await.context("the NVIDIA driver does not answer; check `nvidia-smi`")?;
        // Jobs must be scheduled even if serving or the shadow cannot go on.
        let local = Arc::new(LocalServices { common: common.clone(), config: own, plane: handle, server, monitor, retention, last_submitter: Default::default() });
        if let Err(error) = local.restore_services(contents.services).await {
            tracing::error!("serving is impaired: {error:#}");
        }
        if let Some(shadow) = contents.shadow
            && let Err(error) = swapper.restore_shadow(shadow).await
        {
            tracing::error!("the shadow is gone: {error:#}");
        }
        let policy = common.controller.call(|control| control.engine.identity().name.clone()).await?;
        tracing::info!(socket = %running.socket.display(), state = %state.root().display(), policy, "ready, with {gpus}");
        if let Err(error) = sd_notify::notify(&[NotifyState::Ready]) {
            tracing::warn!("cannot tell systemd that the daemon is ready: {error}");
        }
        running.serve(local.router(), told_to_stop).await
    });
    runtime.block_on(running.stop());
    runtime.shutdown_background();
    served.inspect(|()| {
        tracing::info!("stopped; running jobs go on, and the next daemon will adopt them")
    })
}
