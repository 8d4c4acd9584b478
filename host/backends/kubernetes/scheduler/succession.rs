//! Captures the jobs, accounts and policy for the next leader, and restores the last one's.
//!
//! A restored job is a group without pods. Its pods join it at the first review, and from then on it
//! is like any other: adopted if they are bound, queued if they are not, and ended if they have gone.

use std::sync::Arc;

use anyhow::Result;

use super::Scheduler;
use super::groups::Group;
use super::running::REPLACEMENT_TIME;
use super::state::{State, phase, record_mut};
use crate::backends::kubernetes::handover::{ActiveJob, PolicyChoice, Saved, SavedRecord};
use crate::control::controller::Controller;
use crate::control::library::Loaded;
use crate::control::record::{Ending, Record};
use crate::model::{JobId, Outcome, Phase, Span, Time, World};

const CHANGES_SAVED: usize = 100;

impl Scheduler {
    /// Returns something that changes whenever a job begins or ends, or the policy changes.
    pub fn version(&self, control: &Controller) -> (JobId, u64, Option<Time>) {
        let ended = control.engine.records().next_sequence();
        (self.state.groups.last_id(), ended, control.changes().back().map(|change| change.at_s))
    }

    /// Returns `None` until the pods have been reviewed.
    pub fn capture(
        &self,
        control: &mut Controller,
        (configured, loaded): (PolicyChoice, Arc<Loaded>),
    ) -> Result<Option<Saved>> {
        if !self.state.has_reviewed {
            return Ok(None);
        }
        let (policy, _) = control.slot(World::Job).policies();
        let chosen =
            policy.filter(|it| it.identity() != loaded.identity()).map(|it| PolicyChoice {
                name: it
                    .path
                    .as_ref()
                    .map_or(it.identity().name.clone(), |it| it.display().to_string()),
                settings: it.settings.clone(),
            });
        let mut ended = Vec::new();
        control.storage.ended.visit(JobId(0)..=JobId(u64::MAX), false, |record| {
            ended.push(record);
            true
        })?;
        ended.sort_by_key(|record| record.progress.ending.map(|ending| ending.sequence));
        let (now, records, changes) =
            (control.engine.now(), control.engine.records(), control.changes());
        let active = control.jobs.iter().filter(|record| self.state.groups.contains(record.id));
        Ok(Some(Saved {
            at: now,
            last_id: self.state.groups.last_id(),
            configured,
            chosen,
            changes: changes
                .iter()
                .skip(changes.len().saturating_sub(CHANGES_SAVED))
                .map(|change| change.clone().into())
                .collect(),
            accounts: records.ledger.save(now),
            blobs: records
                .blobs
                .iter()
                .map(|(name, blob)| (name.clone(), hex::encode(blob)))
                .collect(),
            active: active.map(|record| capture_job(&self.state, control, record)).collect(),
            ended: ended.into_iter().map(SavedRecord::from).collect(),
        }))
    }

    /// `policies` begins with the one to make active.
    pub fn restore(&mut self, control: &mut Controller, saved: Saved, policies: &[Arc<Loaded>]) {
        let Saved { at, last_id, changes, accounts, blobs, active, ended, .. } = saved;
        control.engine.restore_accounts(&accounts);
        let blobs = blobs
            .into_iter()
            .filter_map(|(name, it)| Some((name, Arc::<[u8]>::from(hex::decode(it).ok()?))));
        control.engine.records_mut().blobs.extend(blobs);
        ended.into_iter().for_each(|record| remember(control, record.into()));
        self.state.groups.skip_ids_until(last_id);
        self.state.saved_at = at.min(control.engine.now());
        let count = crate::model::text::count(active.len(), "job");
        active.into_iter().for_each(|job| restore_job(&mut self.state, control, job));
        // A policy reads its blob and the history when it starts, so even the same one starts anew.
        control.install_policies(policies, &[], changes.into_iter().map(Into::into).collect());
        tracing::info!(policy = control.engine.identity().name, "{count} taken over");
    }
}

fn capture_job(state: &State, control: &Controller, record: &Record) -> ActiveJob {
    let (id, now) = (record.id, control.engine.now());
    let group = state.groups.get(id);
    let is_evicted = phase(control, id) == Some(Phase::Stopping);
    let awaited_until = if is_evicted { now + REPLACEMENT_TIME } else { group.awaited_until };
    // Whole seconds take far less room.
    let round = |(held, deserved): (Span, f64)| {
        (Span::from_secs(held.as_secs_f64() as u64), deserved.round())
    };
    ActiveJob {
        record: record.clone().into(),
        lineage: group.lineage.clone(),
        pods: group.pods.clone(),
        size: group.size,
        succeeded: group.succeeded,
        is_declared: group.is_declared,
        awaited_until: (awaited_until > now).then_some(awaited_until),
        balance: control.engine.records().ledger.balance(now, id).map(round),
    }
}

fn restore_job(state: &mut State, control: &mut Controller, job: ActiveJob) {
    let ActiveJob { record, lineage, pods, size, succeeded, is_declared, awaited_until, balance } =
        job;
    let mut record = Record::from(record);
    let id = record.id;
    (record.progress.stopping, record.progress.remark) = (None, None);
    control.jobs.insert(record);
    if let Some(balance) = balance {
        control.engine.records_mut().ledger.carry_over(id, balance);
    }
    state.groups.restore(id, Group { succeeded, is_declared, ..Group::new(lineage, size) });
    state.remembered.extend(pods.into_iter().map(|uid| (uid, id)));
    if let Some(until) = awaited_until {
        state.groups.get_mut(id).awaited_until = until;
        state.groups.later.insert((until, id));
        state.groups.expect_pods(id, true);
    }
}

/// Ends a restored job whose pods have gone, and which the engine has never had.
pub fn end_unseen(state: &mut State, control: &mut Controller, id: JobId, outcome: Outcome) {
    let (at, sequence) = (control.engine.now(), control.engine.records().next_sequence());
    record_mut(control, id).progress.ending = Some(Ending { at, outcome, sequence });
    control.jobs.remove(id).into_iter().for_each(|record| remember(control, record));
    state.remove_group(control, id);
}

/// Adds an ended job to the history that policies read, and to the one that clients list.
fn remember(control: &mut Controller, record: Record) {
    let (id, Some(past)) = (record.id, record.past()) else { return };
    control.engine.records_mut().remember(Arc::new(past));
    control.jobs.insert(record);
    control.jobs.flush([id]);
}
