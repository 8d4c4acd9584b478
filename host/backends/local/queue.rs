//! Decides which waiting jobs the policy sees.
//!
//! A job is *parked* while it is on hold, follows others, waits for a turn in its array, or may not
//! start at all; it then earns no share. It is *hidden* while the [gate](super::gate) has no room for it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use super::array_limits::ArrayLimits;
use super::drains::PlannedDrains;
use super::gate::{Applicant, Demand, Gate, Shortage};
use super::gpus::Devices;
use crate::api::{ARRAY_TURN, Drain, State};
use crate::control::controller::Controller;
use crate::control::record::{Hold, Progress, Record};
use crate::engine::Pause;
use crate::model::text::count;
use crate::model::{Job, JobId, Outcome};

/// How many of the jobs that one follows are named in its reason.
const AWAITED_NAMED: usize = 5;

pub struct Queue {
    pub gate: Gate,
    pub node_drain: Option<Drain>,
    pub planned_drains: PlannedDrains,
    /// The users whose jobs have eaten the disk's reserve, each with the job that was named for it.
    pub disk_overruns: BTreeMap<u32, JobId>,
    /// For each job, the jobs that wait for it to end.
    followers: BTreeMap<JobId, Vec<JobId>>,
    array_limits: ArrayLimits,
    devices: Devices,
}

impl Queue {
    pub fn new(gate: Gate, devices: Devices, node_drain: Option<Drain>) -> Self {
        Self {
            gate,
            node_drain,
            planned_drains: PlannedDrains::new(devices.clone()),
            disk_overruns: BTreeMap::new(),
            followers: BTreeMap::new(),
            array_limits: ArrayLimits::default(),
            devices,
        }
    }

    /// Takes a new job, and shows it to the policy unless something keeps it back.
    pub fn add(&mut self, control: &mut Controller, mut record: Record) {
        let (id, is_parked) = (record.id, self.parking_reason(&record).is_some());
        record.progress.absences.extend(is_parked.then_some((record.submitted, None)));
        self.add_follower(&record);
        self.review_turn(&record);
        control.jobs.insert(record);
        if !is_parked && !self.hide_until_it_has_a_slot(control, id) {
            self.show(control, id);
        }
    }

    /// Takes note of what a stored job waits for.
    pub fn restore(&mut self, record: &Record) {
        self.add_follower(record);
        self.array_limits.restore(record);
    }

    /// Forgets a job that has ended, or is refused after all.
    pub fn forget(&mut self, id: JobId) {
        self.gate.forget(id);
        self.array_limits.give_up(id);
    }

    fn add_follower(&mut self, record: &Record) {
        for &leader in &record.progress.awaited {
            self.followers.entry(leader).or_default().push(record.id);
        }
    }

    /// Why a waiting job is kept from the policy.
    pub fn obstacle(&self, record: &Record) -> Option<String> {
        self.parking_reason(record).or_else(|| self.gate_reason(record))
    }

    /// Takes a job that holds nothing out of the policy's queue, or puts it back, as it should be
    /// now.
    pub fn review(&mut self, control: &mut Controller, id: JobId) {
        let Some(record) = control.jobs.active(id).filter(|record| record.open_run().is_none())
        else {
            return;
        };
        let was_parked = record.is_parked();
        self.review_turn(record);
        if self.parking_reason(record).is_some() {
            let now = control.engine.now();
            if control.engine.withdraw(id) | self.gate.remove(id)
                && let Some(record) = control.jobs.edit(id)
            {
                record.progress.absences.push((now, None));
            }
        } else if self.hide_until_it_has_a_slot(control, id) {
            end_absence(control, id);
        } else if was_parked {
            self.show(control, id);
        }
    }

    /// A job that could not use a turn in its array leaves it to the next, unless it is frozen.
    fn review_turn(&mut self, record: &Record) {
        let Progress { hold, awaited, attempt, .. } = &record.progress;
        match attempt.is_some() || (hold.is_none() && awaited.is_empty()) {
            true => self.array_limits.ask(record),
            false => self.array_limits.give_up(record.id),
        }
    }

    /// Shows the policy the new request of a waiting job, which keeps its time of submission.
    pub fn queue_anew(&mut self, control: &mut Controller, id: JobId) {
        let was_queued = control.engine.withdraw(id) | self.gate.remove(id);
        if was_queued && !self.hide_until_it_has_a_slot(control, id) {
            self.show(control, id);
        } else if !was_queued {
            // The new request may end in time for a planned drain.
            self.review(control, id);
        }
    }

    pub fn review_all(&mut self, control: &mut Controller) {
        control.jobs.ids().into_iter().for_each(|id| self.review(control, id));
    }

    /// Gives a job to the engine whatever has kept it out, so that it can be ended there.
    pub fn force_into_engine(&mut self, control: &mut Controller, id: JobId) {
        if self.gate.remove(id) || control.jobs.active(id).is_some_and(Record::is_parked) {
            self.show(control, id);
        }
    }

    /// `hold` is who asks, and `is_on` whether they want the job held or released.
    pub fn hold(
        &mut self,
        control: &mut Controller,
        id: JobId,
        hold: Hold,
        is_on: bool,
    ) -> Result<()> {
        let record = control.jobs.edit(id).filter(|record| record.progress.ending.is_none());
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
        record.progress.hold = is_on.then_some(hold);
        self.review(control, id);
        Ok(())
    }

    /// The job's followers may start, except that those that needed it to complete may be cancelled.
    pub fn end(&mut self, control: &mut Controller, leader: JobId, outcome: Outcome) {
        self.forget(leader);
        for id in self.followers.remove(&leader).unwrap_or_default() {
            let Some(record) = control.jobs.edit_lazily(id).filter(|record| record.is_parked())
            else {
                continue;
            };
            if outcome == Outcome::Completed || !record.progress.after.contains(&leader) {
                record.progress.awaited.remove(&leader);
                self.review(control, id);
            } else {
                record.progress.let_down_by = Some((leader, outcome));
                self.force_into_engine(control, id);
                control.engine.cancel(id);
            }
        }
    }

    /// Call it whenever a job's attempt, its cores or its being frozen has changed.
    pub fn note_demand(&mut self, control: &Controller, id: JobId) {
        let record = control.jobs.active(id).filter(|record| record.progress.attempt.is_some());
        let holder = record.map(|record| {
            let job = applicant(record, record.cpus());
            Applicant {
                demand: if job.is_frozen { job.demand.while_frozen() } else { job.demand },
                ..job
            }
        });
        self.gate.set_holder(id, holder);
    }

    /// Whether there is room for a job that the policy has started. If not, the start is undone.
    pub fn admit_start(&mut self, control: &mut Controller, job: &Job) -> bool {
        let Some(record) = control.jobs.get(job.id) else { return false };
        let applicant = applicant(record, job.status.cpus());
        let Some(shortage) = self.gate.shortage(&applicant, &[]) else {
            self.gate.remove(job.id);
            return true;
        };
        control.engine.paused(job.id, Pause { preempted: false, frozen: applicant.is_frozen });
        control.engine.withdraw(job.id);
        self.gate.hide(applicant, shortage);
        false
    }

    /// Hides a job that would have no room even once its victims have gone, and returns those
    /// victims.
    pub fn refuse_reservation(&mut self, control: &mut Controller, id: JobId) -> Vec<JobId> {
        let Some((job, record)) = control.engine.job(id).zip(control.jobs.get(id)) else {
            return Vec::new();
        };
        let (applicant, victims) =
            (applicant(record, job.status.cpus()), Vec::from_iter(control.engine.awaited_by(id)));
        let leaving = victims.iter().filter_map(|&victim| {
            let record = control.jobs.get(victim)?;
            let demand = Demand::of(&record.request, record.cpus());
            let is_freezing = record.progress.stopping == Some(crate::model::StopMode::Freeze);
            Some((victim, if is_freezing { demand - demand.while_frozen() } else { demand }))
        });
        match self.gate.shortage(&applicant, &Vec::from_iter(leaving)) {
            Some(shortage) if !victims.is_empty() && control.engine.withdraw(id) => {
                self.gate.hide(applicant, shortage);
                victims
            }
            _ => Vec::new(),
        }
    }

    /// Shows the policy the jobs whose turn has come, and the hidden ones for which there is room now.
    pub fn open_gate(&mut self, control: &mut Controller) {
        self.array_limits.grant().into_iter().for_each(|id| self.review(control, id));
        self.gate.release().into_iter().for_each(|id| self.show(control, id));
    }

    /// Hides a waiting job that needs a slot and has not been given one. Returns whether it is
    /// hidden.
    fn hide_until_it_has_a_slot(&mut self, control: &mut Controller, id: JobId) -> bool {
        let job = control.jobs.get(id).map(|record| applicant(record, record.request.cpus));
        let is_new_to_the_gate = self.gate.why_hidden(id).is_none() && !self.gate.is_released(id);
        if let Some(job) = job.filter(|job| job.demand.needs_slot() && is_new_to_the_gate) {
            control.engine.withdraw(id);
            self.gate.hide(job, Shortage::Slot);
        }
        self.gate.why_hidden(id).is_some()
    }

    /// Gives the engine a waiting job that it does not have.
    fn show(&mut self, control: &mut Controller, id: JobId) {
        let Some(record) = control.jobs.get(id) else { return };
        let status = self.devices.status_of(control, record);
        control.engine.enqueue(id, record.submitted, record.request.clone(), status);
        if let Some(profile) = &record.progress.profile {
            control.engine.observe(id, profile.clone());
        }
        end_absence(control, id);
        self.planned_drains.confine(control, id);
    }

    pub fn parking_reason(&self, record: &Record) -> Option<String> {
        let Record { id, owner, progress, .. } = record;
        if let Some(Hold { by, .. }) = &progress.hold {
            return Some(format!("on hold by {by}, until `hotberth release {id}`"));
        }
        if !progress.awaited.is_empty() {
            let named: Vec<_> =
                progress.awaited.iter().take(AWAITED_NAMED).map(JobId::to_string).collect();
            let more = if progress.awaited.len() > named.len() { " and more" } else { "" };
            let noun = if named.len() > 1 { "jobs" } else { "job" };
            let verb = if progress.after_any.is_empty() { "complete" } else { "end" };
            return Some(format!("waiting for {noun} {}{more} to {verb}", named.join(", ")));
        }
        if let Some(most) = self.array_limits.awaited_limit(record) {
            return Some(format!("{ARRAY_TURN} {most} at a time"));
        }
        if let Some(job) = self.disk_overruns.get(owner) {
            return Some(format!(
                "waiting for room on the daemon's disk, whose reserve its owner's jobs have eaten; \
                 `hotberth forget {job}` deletes the latest one's files"
            ));
        }
        let drained = self.node_drain.as_ref().map(|drain| format!("the node is {drain}"));
        drained.or_else(|| self.planned_drains.obstacle(record))
    }

    fn gate_reason(&self, record: &Record) -> Option<String> {
        let capacity = self.gate.capacity();
        let lacks_memory =
            record.request.memory > Some(self.gate.free_memory()) && !record.progress.frozen;
        Some(match self.gate.why_hidden(record.id).or(lacks_memory.then_some(Shortage::Memory))? {
            Shortage::Slot => format!(
                "waiting for its turn: at most {} with no GPU and no reserved core may run at once \
                 (`max_jobs_without_gpus`)",
                count(capacity.slots, "job")
            ),
            Shortage::Memory => format!(
                "waiting for {} of host RAM; {} of {} is not reserved, and older jobs come first",
                record.request.memory.unwrap_or_default(),
                self.gate.free_memory(),
                capacity.memory
            ),
            Shortage::Cores => {
                "waiting for cores: reserved cores are exclusive, and the jobs that \
                                reserve none need one to share"
                    .into()
            }
        })
    }
}

/// `cores` is how many the job reserves.
fn applicant(record: &Record, cores: u32) -> Applicant {
    Applicant {
        id: record.id,
        owner: record.owner,
        is_urgent: record.request.urgent,
        is_frozen: record.progress.frozen,
        has_gpus: record.request.gpus > 0,
        demand: Demand::of(&record.request, cores),
    }
}

fn end_absence(control: &mut Controller, id: JobId) {
    let now = control.engine.now();
    if control.jobs.get(id).is_some_and(Record::is_parked)
        && let Some((_, until)) =
            control.jobs.edit(id).and_then(|it| it.progress.absences.last_mut())
    {
        *until = Some(now);
    }
}
