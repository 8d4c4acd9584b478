//! Changes the active policy of either world. All slow steps happen here, off the scheduling and
//! serving threads.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures_util::FutureExt;
use tokio::sync::{Mutex, Notify};
use tokio::task::spawn_blocking;

use super::controller::{Cause, Controller};
use super::failure::RequestError;
use super::library::{Either, Library, Loaded};
use super::mailbox::Handle;
use super::state_dir::StateDir;
use super::store::StoredPolicy;
use crate::api::{Choice, PolicyStatus};
use crate::model::{ChangeKind, Fault, World};
use crate::sandbox::{Setting, Source};
use crate::{api, serving};

/// The pause between renewals, so that a policy whose journal fills at once is not restarted all
/// the time.
const RENEWAL_PAUSE: Duration = Duration::from_secs(2);

/// A policy that an admin has chosen.
pub struct Candidate {
    pub choice: Choice,
    /// The component, if the client has pulled it from a registry. The choice then only names it.
    pub pulled: Option<Arc<[u8]>>,
}

impl From<Choice> for Candidate {
    fn from(choice: Choice) -> Self {
        Self { choice, pulled: None }
    }
}

pub enum Swap {
    /// Makes a policy active, in whichever world it is for.
    To(Candidate),
    /// Changes some of the active policy's parameters.
    Set(World, BTreeMap<String, String>),
    Back(World),
    /// Loads the active policy again, if it came from one of these files and the file has changed.
    Reload(World, Vec<PathBuf>),
    /// Replaces the shadow, or ends it.
    Shadow(Option<Candidate>),
    Promote,
}

impl Swap {
    fn kind(&self) -> ChangeKind {
        match self {
            Self::To(_) | Self::Set(..) => ChangeKind::Used,
            Self::Back(_) => ChangeKind::RolledBack,
            Self::Reload(..) => ChangeKind::Reloaded,
            Self::Shadow(Some(_)) => ChangeKind::Shadowed,
            Self::Shadow(None) => ChangeKind::Unshadowed,
            Self::Promote => ChangeKind::Promoted,
        }
    }
}

/// Live serving, as far as swaps and the dashboard know it.
pub trait ServingPlane: Send + Sync {
    fn begin_swap(&self) -> serving::PoolSnapshot;

    fn finish_swap(
        &self,
        policy: Arc<Loaded>,
        warmed: Result<serving::WarmServingInstance, Fault>,
        cause: Cause,
    ) -> Result<(), Fault>;

    /// What anyone may know of the services.
    fn public_status(&self) -> api::Serving;
}

pub struct Swapper {
    pub controller: Handle<Controller>,
    /// Live serving, or `None` where no model can be served.
    pub serving: Option<Arc<dyn ServingPlane>>,
    pub library: Arc<Library>,
    pub state: Arc<StateDir>,
    pub one_at_a_time: Mutex<()>,
}

impl Swapper {
    /// Carries a swap out. On success the new policy makes the next decision, and on failure
    /// nothing has changed.
    pub async fn swap(self: Arc<Self>, swap: Swap, by: Option<String>) -> Result<PolicyStatus> {
        // The swap has a task of its own, so that a client who hangs up cannot leave it half done.
        tokio::spawn(async move {
            let _turn = self.one_at_a_time.lock().await;
            let mut world = match swap {
                Swap::To(_) | Swap::Shadow(_) | Swap::Promote => World::Job,
                Swap::Set(world, _) | Swap::Back(world) | Swap::Reload(world, _) => world,
            };
            let is_about_shadow = matches!(swap, Swap::Shadow(_));
            let cause = Cause { kind: swap.kind(), by: by.clone() };
            let result = self.attempt(swap, &mut world, cause).await;
            let is_news = |error: &&anyhow::Error| {
                !is_about_shadow && !matches!(error.downcast_ref(), Some(RequestError::NoShadow))
            };
            let refusal = result.as_ref().err().filter(is_news).map(|error| format!("{error:#}"));
            let note = move |controller: &mut Controller| {
                refusal.into_iter().for_each(|it| controller.note_refusal(world, it, by.clone()))
            };
            self.controller.call(note).await?;
            let ask = move |it: &mut Controller| (it.policy_status(world), it.stored_components());
            let (status, in_use) = self.controller.call(ask).await?;
            in_use.inspect(|hashes| self.state.drop_components_except(hashes));
            result.and(status)
        })
        .await?
    }

    /// Gives serving the configured policy, unless it has had one.
    pub async fn ensure_serving(self: &Arc<Self>, policy: String) -> Result<()> {
        if self.controller.call(|it| it.policy_status(World::Serving)).await?.is_ok() {
            return Ok(());
        }
        let library = self.library.clone();
        let loaded =
            spawn_blocking(move || library.load_named(&policy, Vec::new(), Some(World::Serving)));
        let _turn = self.one_at_a_time.lock().await;
        let loaded =
            loaded.await?.context("check `serving_policy` in the daemon's configuration")?;
        self.install(loaded, Cause::START).await
    }

    pub async fn restore_shadow(&self, stored: StoredPolicy) -> Result<()> {
        let (library, _turn) = (self.library.clone(), self.one_at_a_time.lock().await);
        let loaded = spawn_blocking(move || library.reload(&stored)).await??;
        self.controller.call(|it| it.begin_shadow(loaded, None)).await?
    }

    /// Starts the job policy afresh whenever the journal needs a new segment.
    pub async fn keep_renewing(&self, wanted: &Notify) -> Result<()> {
        loop {
            wanted.notified().await;
            self.renew().await?;
            tokio::time::sleep(RENEWAL_PAUSE).await;
            // A request that came meanwhile was for the old instance, or will be repeated.
            _ = wanted.notified().now_or_never();
        }
    }

    async fn renew(&self) -> Result<()> {
        let _turn = self.one_at_a_time.lock().await;
        let (active, _) = self.controller.call(|it| it.slot(World::Job).policies()).await?;
        let Some(Either::Job(policy)) = active.map(|active| active.policy.clone()) else {
            return Ok(());
        };
        let identity = policy.identity().clone();
        let snapshot = self.controller.call(|it| it.engine.begin_swap()).await?;
        let warmed = spawn_blocking(move || snapshot.warm_up(policy)).await?;
        let renewed = self.controller.call(move |it| it.finish_renewal(&identity, warmed)).await?;
        if let Err(fault) = renewed {
            tracing::warn!("the policy cannot be started afresh for the journal: {fault}");
        }
        Ok(())
    }

    /// Tries a swap, and sets `world` to that of the new policy.
    async fn attempt(&self, swap: Swap, world: &mut World, cause: Cause) -> Result<()> {
        if matches!(swap, Swap::To(_) | Swap::Back(_) | Swap::Promote) {
            self.controller.call(|it| it.check_policy_may_decide()).await??;
        }
        let (asked, library) = (*world, self.library.clone());
        let (active, previous) = self.controller.call(move |it| it.slot(asked).policies()).await?;
        let newcomer = match swap {
            Swap::To(choice) => spawn_blocking(move || load(&library, choice, None)).await??,
            Swap::Set(_, parameters) => {
                let active = active.context(RequestError::NoParameters)?;
                spawn_blocking(move || library.reconfigure(&active, settings(parameters))).await??
            }
            Swap::Back(_) => previous.context(RequestError::NoEarlierPolicy)?,
            Swap::Reload(_, changed) => {
                match spawn_blocking(move || reload(&library, active, &changed)).await?? {
                    Some(reloaded) => reloaded,
                    None => return Ok(()),
                }
            }
            Swap::Shadow(Some(choice)) => {
                let loaded =
                    spawn_blocking(move || load(&library, choice, Some(World::Job))).await??;
                return self.controller.call(|it| it.begin_shadow(loaded, Some(cause))).await?;
            }
            Swap::Shadow(None) => {
                return self.controller.call(|it| it.end_shadow(Some(cause))).await?;
            }
            Swap::Promote => {
                self.install(self.controller.call(|it| it.candidate()).await??, cause).await?;
                return self.controller.call(|it| it.end_shadow(None)).await?;
            }
        };
        *world = newcomer.world();
        self.install(newcomer, cause).await
    }

    async fn install(&self, loaded: Arc<Loaded>, cause: Cause) -> Result<()> {
        let name = loaded.identity().name.clone();
        let switched = match loaded.policy.clone() {
            Either::Job(policy) => {
                let snapshot = self.controller.call(|it| it.engine.begin_swap()).await?;
                let warmed = spawn_blocking(move || snapshot.warm_up(policy)).await?;
                self.controller.call(move |it| it.finish_swap(loaded, warmed, cause)).await?
            }
            Either::Serving(policy) => {
                let server = self.serving.clone().with_context(|| format!("`{name}` is a serving policy, and no models are served here; choose a job policy"))?;
                let snapshot = server.begin_swap();
                let warmed = spawn_blocking(move || snapshot.warm_up(policy)).await?;
                server.finish_swap(loaded, warmed, cause)
            }
        };
        switched
            .map_err(|fault| anyhow!("cannot use policy `{name}`: on the present queue {fault}"))
    }
}

fn load(library: &Library, candidate: Candidate, world: Option<World>) -> Result<Arc<Loaded>> {
    let Candidate { choice: Choice { policy, parameters }, pulled } = candidate;
    match pulled {
        Some(bytes) => library.load_pulled(&policy, bytes, settings(parameters), world),
        None => library.load_named(&policy, settings(parameters), world),
    }
}

fn settings(parameters: BTreeMap<String, String>) -> Vec<Setting> {
    parameters.into_iter().map(|(name, value)| Setting { name, value }).collect()
}

/// Loads a changed file again. Returns `None` if there is nothing to do.
fn reload(
    library: &Library,
    active: Option<Arc<Loaded>>,
    changed: &[PathBuf],
) -> Result<Option<Arc<Loaded>>> {
    let Some(active) = active else { return Ok(None) };
    let Some(path) = active.path.as_ref().filter(|path| changed.contains(path)) else {
        return Ok(None);
    };
    let loaded =
        library.load(&Source::File(path.clone()), active.settings.clone(), Some(active.world()));
    let loaded = loaded.with_context(|| format!("cannot reload {}", path.display()))?;
    Ok(Some(loaded).filter(|loaded| loaded.identity() != active.identity()))
}
