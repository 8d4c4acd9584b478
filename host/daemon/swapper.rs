//! Changes the active policy of either world. All that is slow happens here, off their own threads.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use super::library::{Either, Library, Loaded};
use super::scheduler::Handle;
use super::serving::Server;
use super::state_dir::StateDir;
use crate::api::PolicyStatus;
use crate::sandbox::{Setting, Source, World};

pub enum Swap {
    /// In whichever world it is for.
    To {
        policy: String,
        settings: Vec<Setting>,
    },
    Back(World),
    /// If the active policy came from one of these files and differs from it, load that again.
    Reload(World, Vec<PathBuf>),
}

pub struct Swapper {
    pub scheduler: Handle,
    pub server: Arc<Server>,
    pub library: Arc<Library>,
    pub state: Arc<StateDir>,
    pub one_at_a_time: Mutex<()>,
}

impl Swapper {
    /// Once it returns, the next decision is the newcomer's. If it fails, nothing has changed.
    pub async fn swap(self: Arc<Self>, swap: Swap) -> Result<PolicyStatus> {
        // A task of its own, so that a client who hangs up cannot leave a swap half done.
        tokio::spawn(async move {
            let _turn = self.one_at_a_time.lock().await;
            let mut world = match swap {
                Swap::To { .. } => World::Job,
                Swap::Back(world) | Swap::Reload(world, _) => world,
            };
            let result = self.attempt(swap, &mut world).await;
            let refusal = result.as_ref().err().map(|error| format!("{error:#}"));
            let note = move |scheduler: &mut super::Scheduler| {
                refusal.into_iter().for_each(|it| scheduler.note_refusal(world, it))
            };
            self.scheduler.call(note).await?;
            let (status, in_use) = self
                .scheduler
                .call(move |scheduler| {
                    (scheduler.policy_status(world), scheduler.stored_components())
                })
                .await?;
            in_use.inspect(|hashes| self.state.drop_components_except(hashes));
            result.and(status)
        })
        .await?
    }

    /// Gives serving the configured policy, unless it has had one.
    pub async fn ensure_serving(self: &Arc<Self>, policy: String) -> Result<()> {
        if self.scheduler.call(|scheduler| scheduler.policy_status(World::Serving)).await?.is_ok() {
            return Ok(());
        }
        let library = self.library.clone();
        let loaded =
            spawn_blocking(move || library.load_named(&policy, Vec::new(), Some(World::Serving)));
        let _turn = self.one_at_a_time.lock().await;
        self.install(loaded.await?.context("check `serving_policy` in the daemon's configuration")?)
            .await
    }

    /// `world` becomes the newcomer's.
    async fn attempt(&self, swap: Swap, world: &mut World) -> Result<()> {
        let (asked, library) = (*world, self.library.clone());
        let (active, previous) =
            self.scheduler.call(move |scheduler| scheduler.office(asked).policies()).await?;
        let found = spawn_blocking(move || newcomer(&library, swap, active, previous)).await??;
        let Some(policy) = found else { return Ok(()) };
        *world = policy.world();
        self.install(policy).await
    }

    async fn install(&self, loaded: Arc<Loaded>) -> Result<()> {
        let name = loaded.identity().name.clone();
        let switched = match loaded.policy.clone() {
            Either::Job(policy) => {
                let briefing = self.scheduler.call(|scheduler| scheduler.begin_swap()).await?;
                let rehearsal = spawn_blocking(move || briefing.rehearse(policy)).await?;
                self.scheduler
                    .call(move |scheduler| scheduler.finish_swap(loaded, rehearsal))
                    .await?
            }
            Either::Serving(policy) => {
                let briefing = self.server.begin_swap();
                let rehearsal = spawn_blocking(move || briefing.rehearse(policy)).await?;
                self.server.finish_swap(loaded, rehearsal)
            }
        };
        switched
            .map_err(|fault| anyhow!("cannot use policy `{name}`: on the present queue {fault}"))
    }
}

/// None if there is nothing to do.
fn newcomer(
    library: &Library,
    swap: Swap,
    active: Option<Arc<Loaded>>,
    previous: Option<Arc<Loaded>>,
) -> Result<Option<Arc<Loaded>>> {
    match swap {
        Swap::To { policy, settings } => library.load_named(&policy, settings, None).map(Some),
        Swap::Back(_) => previous
            .context(
                "there is no earlier policy to go back to; choose one with `hotberth policy use`",
            )
            .map(Some),
        Swap::Reload(world, changed) => {
            let Some(active) = active else { return Ok(None) };
            let Some(path) = active.path.as_ref().filter(|path| changed.contains(path)) else {
                return Ok(None);
            };
            let loaded =
                library.load(&Source::File(path.clone()), active.settings.clone(), Some(world));
            let loaded = loaded.with_context(|| format!("cannot reload {}", path.display()))?;
            Ok(Some(loaded).filter(|loaded| loaded.identity() != active.identity()))
        }
    }
}
