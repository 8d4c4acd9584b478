//! A shadow is a policy that gets the same events as the active one, and whose plans are only
//! validated.
//!
//! It runs on another thread with its own copy of the state, so that the engine never waits for it.

use std::sync::Arc;

use super::instance::PolicyInstance;
use super::plans::carry_out;
use super::reservations::Reservations;
use super::shadow_feed::{ShadowBatch, accepted};
use super::state::State;
use super::validator::not_applied;
use super::{Call, Cluster, LedgerEntry, Policy, RecordSource, Records, TrainTask};
use crate::model::{Event, Fault, Identity, Job, Plan, Rejection, Time, Warning};

/// A shadow's own copy of the engine's state.
pub struct ShadowState {
    pub(super) now: Time,
    pub(super) active: Arc<Identity>,
    pub(super) cluster: Cluster,
    pub(super) records: Arc<Records>,
}

pub struct Shadow {
    pub(super) present: ShadowState,
    instance: PolicyInstance,
}

/// What a shadow would have done.
#[derive(Default)]
pub struct Proposal {
    pub valid: Vec<Plan>,
    pub invalid: Vec<Arc<Rejection>>,
    pub fuel: u64,
    pub wants_training: bool,
    pub warnings: Vec<Warning>,
}

impl Shadow {
    pub fn begin(policy: Arc<dyn Policy>, mut present: ShadowState) -> Result<Self, Fault> {
        // No event reports changes to node resources, so a copy of them would go stale.
        present.cluster.occupancy.resources = None;
        let instance = PolicyInstance::new(policy, &present.cluster.snapshot(), false)?;
        Ok(Self { instance, present })
    }

    pub fn now(&self) -> Time {
        self.present.now
    }

    pub fn active(&self) -> &Arc<Identity> {
        &self.present.active
    }

    pub fn cluster(&self) -> &Cluster {
        &self.present.cluster
    }

    /// Returns the name of the active policy.
    pub fn active_name(&self) -> &str {
        &self.present.active.name
    }

    pub fn next_wake(&self) -> Option<Time> {
        self.instance.next_wake()
    }

    pub fn catch_up(&mut self, batch: &mut ShadowBatch) {
        let ShadowState { active, cluster, records, .. } = &mut self.present;
        *active = batch.active.clone();
        let records = Arc::make_mut(records);
        for (time, event) in batch.events.drain(..) {
            book(records, cluster, time, &event);
            cluster.apply(&event);
            self.instance.push(event);
        }
        batch.ended.drain(..).for_each(|past| records.remember(past));
        std::mem::swap(&mut records.profiles, &mut batch.profiles);
        std::mem::swap(&mut records.loads, &mut batch.loads);
        std::mem::swap(&mut records.memory_traffic, &mut batch.memory_traffic);
    }

    /// Calls the policy, unless nothing has happened since its last call. The next call tells it
    /// that no plan was applied.
    pub fn decide(&mut self, now: Time) -> Result<Option<Proposal>, Fault> {
        let ShadowState { now: latest, cluster, records, .. } = &mut self.present;
        *latest = now.max(*latest);
        self.instance.credit(*latest, cluster.nodes.len() + cluster.jobs.len());
        if !self.instance.must_be_called(*latest) {
            return Ok(None);
        }
        let decision = {
            let source: Arc<dyn RecordSource> = records.clone();
            self.instance.decide(Call::about(cluster, *latest, &source), |_| false)?
        };
        let identity = self.instance.policy.identity().clone();
        if let Some(blob) = decision.blob {
            Arc::make_mut(records).blobs.insert(identity.name.clone(), blob.into());
        }
        let mut invalid = Vec::new();
        if !decision.plans.is_empty() {
            // The plans are tried on a copy, which is then thrown away.
            let (mut copy, plans) = (State::new(*latest, cluster.clone()), decision.plans.clone());
            invalid = carry_out(&mut copy, &mut Reservations::default(), &identity, plans);
        }
        let mut reasons = invalid.iter().peekable();
        for (plan, position) in decision.plans.iter().zip(0..) {
            let reason = reasons.next_if(|rejection| rejection.plan == position).cloned();
            let rejection = reason
                .unwrap_or_else(|| not_applied(position, plan, "the policy is only a shadow"));
            self.instance.push(Event::PlanRejected(rejection));
        }
        self.instance.skip_credit();
        Ok(Some(Proposal {
            valid: accepted(decision.plans, &invalid),
            invalid,
            fuel: self.instance.fuel_used(),
            wants_training: self.instance.begins_training(decision.train),
            warnings: std::mem::take(&mut self.instance.accounts.warnings),
        }))
    }

    /// Trains the policy. Only the shadow sees the new blob, which is not stored.
    pub fn train(&mut self) -> Result<(), Fault> {
        let ShadowState { now, records, .. } = &mut self.present;
        let result = TrainTask::new(self.instance.policy.clone(), *now, records.clone()).run();
        let blob = result.blob.clone().unwrap_or_default();
        self.instance.push(Event::Trained(blob.is_some()));
        Arc::make_mut(records).blobs.extend(blob.map(|blob| (result.policy, blob.into())));
        result.blob.map(drop)
    }
}

/// Repeats the ledger entry that the engine made along with an event. It must be called before the
/// event is applied to the cluster.
fn book(records: &mut Records, cluster: &Cluster, time: Time, event: &Event) {
    let holds = |job: &Arc<Job>| job.status.held_since.is_some();
    let (id, entry) = match event {
        Event::RulesChanged(rules) => {
            records.may_end_jobs = rules.may_end_jobs;
            return;
        }
        Event::TenantChanged(tenant) => {
            records.ledger.set_weight(time, &tenant.name, tenant.weight);
            return;
        }
        Event::NodeChanged(node) => {
            if let Some(gpus) = cluster.gpus_after(node) {
                records.ledger.set_gpus(time, gpus);
            }
            return;
        }
        Event::JobAdded(job) if holds(job) => {
            records.ledger.record(time, job.id, LedgerEntry::Join(&job.request));
            (job.id, LedgerEntry::Hold(job.gpus()))
        }
        Event::JobAdded(job) => (job.id, LedgerEntry::Join(&job.request)),
        Event::JobChanged(job) if cluster.jobs.get(&job.id).is_some_and(holds) != holds(job) => {
            (job.id, if holds(job) { LedgerEntry::Hold(job.gpus()) } else { LedgerEntry::Release })
        }
        Event::JobEnded(id, _) => (*id, LedgerEntry::Leave),
        Event::JobWithdrawn(id) => (*id, LedgerEntry::Withdraw),
        _ => return,
    };
    records.ledger.record(time, id, entry);
}
