//! Starts, feeds and stops the shadow.

use std::sync::Arc;
use std::sync::mpsc::{SyncSender, TrySendError};

use anyhow::{Context, Result, bail};

use super::{Cause, Scheduler};
use crate::api::ShadowStatus;
use crate::daemon::library::{Either, Loaded};
use crate::daemon::shadow::{self, MAX_LAG, Notebook};
use crate::daemon::store::Appointment;
use crate::engine::{Fault, Glimpse};
use crate::model::Time;
use crate::sandbox::World;

pub const NO_SHADOW: &str = "there is no shadow; start one with `hotberth policy shadow POLICY`";

pub(super) struct Shadowing {
    policy: Arc<Loaded>,
    since: Time,
    notebook: Notebook,
    /// Or why it has ended.
    feed: Result<SyncSender<Box<Glimpse>>, String>,
}

impl Scheduler {
    /// In place of any other. Without a cause, it is the one from before a restart.
    pub fn begin_shadow(&mut self, loaded: Arc<Loaded>, cause: Option<Cause>) -> Result<()> {
        let Either::Job(policy) = loaded.policy.clone() else {
            bail!("only a job policy can be a shadow")
        };
        let (handle, own, notebook) = (self.handle.clone(), loaded.clone(), Notebook::default());
        let on_fault = move |fault: Fault| {
            handle.tell(move |scheduler| {
                if scheduler.shadow.as_ref().is_some_and(|shadow| Arc::ptr_eq(&shadow.policy, &own))
                {
                    scheduler.starve_shadow(format!("it would have been ejected: {fault}"));
                }
            })
        };
        let feed = shadow::spawn(
            policy,
            self.engine.begin_shadow(),
            self.clock,
            notebook.clone(),
            on_fault,
        );
        cause.into_iter().for_each(|cause| self.note_change(World::Job, cause, loaded.identity()));
        let feed = feed.map_err(|error| format!("its thread cannot be started: {error}"));
        self.shadow = Some(Shadowing { policy: loaded, since: self.engine.now(), notebook, feed });
        self.unsaved.policies = true;
        Ok(())
    }

    /// Without a cause, it has been promoted.
    pub fn end_shadow(&mut self, cause: Option<Cause>) -> Result<()> {
        let shadow = self.shadow.take().context(NO_SHADOW)?;
        cause
            .into_iter()
            .for_each(|cause| self.note_change(World::Job, cause, shadow.policy.identity()));
        self.engine.end_shadow();
        self.unsaved.policies = true;
        Ok(())
    }

    pub(super) fn feed_shadow(&mut self, glimpse: Box<Glimpse>) {
        let feed = self.shadow.as_ref().and_then(|shadow| shadow.feed.as_ref().ok());
        if let Some(Err(TrySendError::Full(_))) = feed.map(|feed| feed.try_send(glimpse)) {
            self.starve_shadow(format!("it fell {MAX_LAG} decisions behind"));
        }
    }

    /// Its findings stay.
    fn starve_shadow(&mut self, reason: String) {
        if let Some(shadow) = &mut self.shadow {
            tracing::warn!(
                policy = shadow.policy.identity().name,
                "the shadow has ended: {reason}"
            );
            shadow.feed = Err(reason);
        }
        self.engine.end_shadow();
    }

    /// Fails unless it could be promoted.
    pub fn candidate(&self) -> Result<Arc<Loaded>> {
        let shadow = self.shadow.as_ref().context(NO_SHADOW)?;
        if let Err(reason) = &shadow.feed {
            bail!(
                "the shadow has ended, since {reason}; to use it all the same, run `hotberth policy use`"
            );
        }
        Ok(shadow.policy.clone())
    }

    pub fn shadow(&self) -> Option<(ShadowStatus, Notebook)> {
        let Shadowing { policy, since, notebook, feed } = self.shadow.as_ref()?;
        let status = ShadowStatus {
            office: policy.office(),
            since_s: *since,
            ended: feed.as_ref().err().cloned(),
        };
        Some((status, notebook.clone()))
    }

    pub(super) fn shadow_appointment(&self) -> Option<Appointment> {
        let shadow = self.shadow.as_ref()?;
        Some(Appointment { is_shadow: true, ..shadow.policy.appointment(shadow.since) })
    }
}
