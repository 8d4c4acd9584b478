//! Keeps waiting jobs from the policy: those on hold, those that follow others, and all while the node
//! is drained.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};

use super::Scheduler;
use crate::api::{Drain, Hold, State};
use crate::daemon::record::Progress;
use crate::model::{JobId, Outcome};

/// Stands for the whole machine among the UUIDs of drained GPUs.
pub const NODE: &str = "node";
const AWAITED_NAMED: usize = 5;

impl Scheduler {
    /// None if a job that waits is the policy's to start.
    pub(super) fn parking_reason(&self, id: JobId, progress: &Progress) -> Option<String> {
        if let Some(Hold { by, .. }) = &progress.hold {
            return Some(format!("on hold by {by}, until `hotberth release {id}`"));
        }
        if !progress.awaited.is_empty() {
            let named: Vec<_> =
                progress.awaited.iter().take(AWAITED_NAMED).map(JobId::to_string).collect();
            let more = if progress.awaited.len() > named.len() { " and more" } else { "" };
            let noun = if named.len() > 1 { "jobs" } else { "job" };
            return Some(format!("waiting for {noun} {}{more} to complete", named.join(", ")));
        }
        self.drains.get(NODE).map(|drain| format!("the node is {drain}"))
    }

    /// Takes a job that holds nothing out of the queue, or puts it back, as it should be now.
    pub(super) fn review_parking(&mut self, id: JobId) {
        let Some(record) = self.jobs.get(&id).filter(|record| record.progress.ending.is_none())
        else {
            return;
        };
        if self.parking_reason(id, &record.progress).is_none() {
            return self.unpark(id);
        }
        let now = self.helm.engine.now();
        if self.helm.engine.withdraw(id) {
            self.record(id)
                .into_iter()
                .for_each(|record| record.progress.absences.push((now, None)));
        }
    }

    pub(super) fn unpark(&mut self, id: JobId) {
        let now = self.helm.engine.now();
        let Some(record) = self.jobs.get(&id).filter(|record| record.is_parked()) else { return };
        self.helm.engine.enqueue(
            id,
            record.submitted,
            record.request.clone(),
            self.status_of(record),
        );
        record
            .progress
            .profile
            .iter()
            .for_each(|profile| self.helm.engine.observe(id, profile.clone()));
        let absence = self.record(id).and_then(|record| record.progress.absences.last_mut());
        absence.into_iter().for_each(|(_, until)| *until = Some(now));
    }

    /// Those among them that have yet to complete. Fails if one never will.
    pub(super) fn outstanding(&self, after: &BTreeSet<JobId>) -> Result<BTreeSet<JobId>> {
        let mut awaited = BTreeSet::new();
        for &id in after {
            let state = match self.jobs.get(&id) {
                Some(record) => record.state(),
                None => self
                    .store
                    .job(id)?
                    .with_context(|| {
                        format!("there is no job {id} to follow; `hotberth jobs --all` lists them")
                    })?
                    .state(),
            };
            match state {
                State::Completed => {}
                State::Failed | State::Cancelled => bail!(
                    "job {id} has ended as {state}, so nothing can follow it; leave it out of --after"
                ),
                State::Waiting | State::Running | State::Stopping => _ = awaited.insert(id),
            }
        }
        Ok(awaited)
    }

    pub(super) fn enlist_follower(&mut self, id: JobId) {
        let awaited = self.jobs.get(&id).into_iter().flat_map(|record| &record.progress.awaited);
        awaited.for_each(|&leader| self.followers.entry(leader).or_default().push(id));
    }

    /// They share its fate, unless it completed.
    pub(super) fn tell_followers(&mut self, leader: JobId, outcome: Outcome) {
        for id in self.followers.remove(&leader).unwrap_or_default() {
            let Some(record) = self.jobs.get_mut(&id).filter(|record| record.is_parked()) else {
                continue;
            };
            if outcome == Outcome::Completed {
                record.progress.awaited.remove(&leader);
                self.review_parking(id);
            } else {
                record.progress.let_down_by = Some((leader, outcome));
                self.unpark(id);
                self.helm.engine.cancel(id);
            }
        }
    }

    /// `hold` is who asks, and `is_on` whether they want it held or released.
    pub fn hold(&mut self, id: JobId, hold: Hold, is_on: bool) -> Result<()> {
        let record = self.jobs.get(&id).filter(|record| record.progress.ending.is_none());
        let record = record.with_context(|| format!("job {id} has ended"))?;
        if let Some(Hold { by, by_admin: true }) = &record.progress.hold {
            ensure!(
                hold.by_admin || *by == hold.by,
                "job {id} was put on hold by {by}, and only an admin can change that"
            );
        }
        let state = record.state();
        ensure!(
            !is_on || state == State::Waiting,
            "job {id} is {state}, and only a waiting job can be put on hold"
        );
        self.record(id)
            .into_iter()
            .for_each(|record| record.progress.hold = is_on.then(|| hold.clone()));
        self.review_parking(id);
        self.save().map_err(|problem| {
            anyhow::anyhow!("it is done, but a crash of the daemon could undo it: {problem}")
        })
    }

    /// Without GPUs it is for the node. If that is not drained, to resume it is to resume every GPU.
    pub fn drain(&mut self, gpus: &[usize], drain: Option<Drain>) -> Result<()> {
        let uuid = |&index: &usize| {
            let gpu = self
                .gpus
                .get(index)
                .with_context(|| format!("there is no GPU {index}; `hotberth gpus` lists them"))?;
            Ok(gpu.0.uuid.clone())
        };
        let (targets, mut drains) =
            (gpus.iter().map(uuid).collect::<Result<Vec<_>>>()?, self.drains.clone());
        match (drain, targets.is_empty()) {
            (Some(drain), true) => _ = drains.insert(NODE.into(), drain),
            (Some(drain), false) => {
                drains.extend(targets.into_iter().map(|uuid| (uuid, drain.clone())))
            }
            (None, true) if drains.contains_key(NODE) => _ = drains.remove(NODE),
            (None, true) => drains.clear(),
            (None, false) if drains.contains_key(NODE) => {
                bail!("the whole node is drained; run `hotberth resume` without GPUs")
            }
            (None, false) => drains.retain(|uuid, _| !targets.contains(uuid)),
        }
        self.store.set_drains(&drains).context(
            "the change cannot be stored; check the disk of the daemon's state directory",
        )?;
        self.drains = drains;
        (0..self.gpus.len()).for_each(|index| self.announce_gpu(index));
        self.jobs
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.review_parking(id));
        Ok(())
    }

    pub(super) fn drain_of(&self, gpu: usize) -> Option<&Drain> {
        self.drains.get(&self.gpus[gpu].0.uuid).or(self.drains.get(NODE))
    }
}
