//! Starts, feeds and stops the shadow.

use std::sync::Arc;
use std::sync::mpsc::TrySendError;

use anyhow::{Context, Result, bail};

use super::{Cause, Controller};
use crate::api::{Change, ShadowStatus};
use crate::control::failure::RequestError;
use crate::control::library::{Either, Loaded};
use crate::control::shadow::{self, Feed, MAX_LAG, ShadowLog, ShadowWorker};
use crate::control::store::StoredPolicy;
use crate::engine::ShadowBatch;
use crate::model::{ChangeKind, Fault, Identity, Time, World};

pub(super) struct Shadowing {
    policy: Arc<Loaded>,
    since: Time,
    log: ShadowLog,
    /// The shadow's feed, or the reason why the shadow has ended.
    feed: Result<Feed, String>,
}

impl Controller {
    /// Starts a shadow in place of any other. `cause` is `None` for one that is restored after a
    /// restart.
    pub fn begin_shadow(&mut self, loaded: Arc<Loaded>, cause: Option<Cause>) -> Result<()> {
        let Either::Job(policy) = loaded.policy.clone() else {
            bail!("only a job policy can be a shadow")
        };
        let (handle, own, log) = (self.handle.clone(), loaded.clone(), ShadowLog::default());
        let on_fault = move |fault: Fault| {
            handle.tell(move |controller| {
                let shadow = controller.shadow.as_ref();
                if shadow.is_some_and(|shadow| Arc::ptr_eq(&shadow.policy, &own)) {
                    controller.abandon_shadow(format!("it would have been ejected: {fault}"));
                }
            })
        };
        let handle = self.handle.clone();
        let wake = Box::new(move || handle.tell(|controller| controller.engine.wake_shadow()));
        let worker = ShadowWorker { clock: self.clock, log: log.clone(), wake };
        let feed = shadow::spawn(policy, self.engine.begin_shadow(), worker, on_fault);
        cause.into_iter().for_each(|cause| self.note_change(World::Job, cause, loaded.identity()));
        let feed = feed.map_err(|error| format!("its thread cannot be started: {error}"));
        self.shadow = Some(Shadowing { policy: loaded, since: self.engine.now(), log, feed });
        self.storage.unsaved.policies = true;
        Ok(())
    }

    /// Ends the shadow. `cause` is `None` if it has been promoted.
    pub fn end_shadow(&mut self, cause: Option<Cause>) -> Result<()> {
        let shadow = self.shadow.take().context(RequestError::NoShadow)?;
        cause
            .into_iter()
            .for_each(|cause| self.note_change(World::Job, cause, shadow.policy.identity()));
        self.engine.end_shadow();
        self.storage.unsaved.policies = true;
        Ok(())
    }

    pub(super) fn feed_shadow(&mut self, batch: Box<ShadowBatch>) {
        let feed = self.shadow.as_ref().and_then(|shadow| shadow.feed.as_ref().ok());
        if let Some(Err(TrySendError::Full(_))) = feed.map(|feed| feed.batches.try_send(batch)) {
            self.abandon_shadow(format!("it fell {MAX_LAG} decisions behind"));
        }
    }

    /// Ends a shadow that has failed. Its findings stay until the daemon stops.
    fn abandon_shadow(&mut self, reason: String) {
        let Some(shadow) = self.shadow.as_mut().filter(|shadow| shadow.feed.is_ok()) else {
            return;
        };
        let policy = Identity::clone(shadow.policy.identity());
        tracing::warn!(policy = policy.name, "the shadow has ended: {reason}");
        shadow.feed = Err(reason.clone());
        let change =
            Cause { kind: ChangeKind::Unshadowed, by: None }.change(self.engine.now(), World::Job);
        self.append_history(Change { policy: Some(policy), reason: Some(reason), ..change });
        self.engine.end_shadow();
        self.storage.unsaved.policies = true;
    }

    /// Returns the shadow's policy, or an error if it cannot be promoted.
    pub fn candidate(&self) -> Result<Arc<Loaded>> {
        let shadow = self.shadow.as_ref().context(RequestError::NoShadow)?;
        if let Err(reason) = &shadow.feed {
            bail!(
                "the shadow has ended, since {reason}; to use it all the same, run `hotberth policy use`"
            );
        }
        Ok(shadow.policy.clone())
    }

    pub fn shadow(&self) -> Option<(ShadowStatus, ShadowLog)> {
        let Shadowing { policy, since, log, feed } = self.shadow.as_ref()?;
        let status = ShadowStatus {
            policy: policy.named(),
            since_s: *since,
            end_reason: feed.as_ref().err().cloned(),
        };
        Some((status, log.clone()))
    }

    pub(super) fn stored_shadow(&self) -> Option<StoredPolicy> {
        let shadow = self.shadow.as_ref().filter(|shadow| shadow.feed.is_ok())?;
        Some(StoredPolicy { is_shadow: true, ..shadow.policy.stored(shadow.since) })
    }
}
