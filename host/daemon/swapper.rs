//! Changes the active policy. All that is slow happens here, off the scheduling thread.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use super::library::{Library, Loaded};
use super::scheduler::Handle;
use super::state_dir::StateDir;
use crate::api::PolicyStatus;
use crate::engine::Policy;
use crate::sandbox::{Setting, Source};

pub enum Swap {
    To {
        policy: String,
        settings: Vec<Setting>,
    },
    Back,
    /// If the active policy came from one of these files and differs from it, load that again.
    Reload(Vec<PathBuf>),
}

pub struct Swapper {
    pub scheduler: Handle,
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
            let result = self.attempt(swap).await;
            let refusal = result.as_ref().err().map(|error| format!("{error:#}"));
            self.scheduler
                .call(|scheduler| {
                    refusal.into_iter().for_each(|refusal| scheduler.note_refusal(refusal))
                })
                .await?;
            let (status, in_use) = self
                .scheduler
                .call(|scheduler| (scheduler.policy_status(), scheduler.stored_components()))
                .await?;
            in_use.inspect(|hashes| self.state.drop_components_except(hashes));
            result.map(|()| status)
        })
        .await?
    }

    async fn attempt(&self, swap: Swap) -> Result<()> {
        let (active, previous) = self.scheduler.call(|scheduler| scheduler.policies()).await?;
        let library = self.library.clone();
        let found = spawn_blocking(move || newcomer(&library, swap, active, previous)).await??;
        let Some(policy) = found else { return Ok(()) };

        let (name, understudy) = (policy.identity().name.clone(), policy.clone());
        let briefing = self.scheduler.call(|scheduler| scheduler.begin_swap()).await?;
        let rehearsal = spawn_blocking(move || briefing.rehearse(understudy)).await?;
        let switched =
            self.scheduler.call(move |scheduler| scheduler.finish_swap(policy, rehearsal)).await?;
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
        Swap::To { policy, settings } => library.load_named(&policy, settings).map(Some),
        Swap::Back => previous
            .context(
                "there is no earlier policy to go back to; choose one with `hotberth policy use`",
            )
            .map(Some),
        Swap::Reload(changed) => {
            let Some(active) = active else { return Ok(None) };
            let Some(path) = active.path.as_ref().filter(|path| changed.contains(path)) else {
                return Ok(None);
            };
            let loaded = library.load(&Source::File(path.clone()), active.settings.clone());
            let loaded = loaded.with_context(|| format!("cannot reload {}", path.display()))?;
            Ok(Some(loaded).filter(|loaded| loaded.identity() != active.identity()))
        }
    }
}
