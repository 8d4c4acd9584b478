//! The SDK's copy of the host's state for a job policy, which it keeps between calls.

use crate::occupancy::{Direction, Occupancy};
use crate::overdue::Waits;
use crate::round::{Changes, Decision, Reasons};
use crate::{Cluster, Job, JobId, Node, Round, Rules, Scope, Status, Tenant, TenantFacts};

#[derive(Default)]
pub(crate) struct Mirror {
    pub cluster: Cluster,
    pub occupancy: Occupancy,
    reasons: Reasons,
    waits: Waits,
    /// The changes since the last round.
    pub changes: Changes,
}

impl Mirror {
    pub fn round(&mut self, decide: impl FnOnce(&mut Round)) -> Decision {
        let Self { cluster, occupancy, reasons, waits, changes } = self;
        // A job that is no longer deferred must reach the queues, although no event names it.
        if !occupancy.deferred.is_empty() {
            let deferred = std::mem::take(&mut occupancy.deferred).into_iter();
            deferred.filter_map(|id| cluster.job(id)).for_each(|job| changes.note(job));
        }
        changes.changed.sort_unstable();
        changes.changed.dedup();
        if changes.is_general {
            occupancy.review_limits(cluster);
        }
        let mut round = Round::new(cluster, changes, occupancy, reasons, waits);
        round.update_waits();
        decide(&mut round);
        let decision = round.finish();
        changes.clear();
        decision
    }

    pub fn set_rules(&mut self, rules: Rules) {
        (self.cluster.rules, self.changes.is_general) = (rules, true);
        self.changes.rules_changed = true;
    }

    pub fn set_tenant(&mut self, tenant: Tenant, facts: TenantFacts) {
        self.cluster.tenant_facts.insert(tenant.name.clone(), facts);
        self.cluster.tenants.insert(tenant.name.clone(), tenant);
        self.changes.is_general = true;
    }

    pub fn set_node(&mut self, node: Node) {
        self.occupancy.node_changed(&node);
        let counted = |node: &Node| (node.cpus.is_some(), node.memory.is_some());
        let old = self.cluster.nodes.get(node.id.index());
        let counts_anew = old.is_some_and(|old| counted(old) != counted(&node));
        put(&mut self.cluster.nodes, node.id.index(), node);
        if counts_anew {
            self.cluster.placed.clone().into_iter().for_each(|id| self.cluster.index_holder(id));
        }
        (self.changes.is_general, self.changes.layout_changed) = (true, true);
    }

    pub fn set_scope(&mut self, scope: Scope) {
        put(&mut self.cluster.scopes, scope.id.index(), scope);
        (self.changes.is_general, self.changes.layout_changed) = (true, true);
    }

    pub fn add_job(&mut self, job: Box<Job>) {
        self.occupancy.adjust(&self.cluster.nodes, &job, job.claim(), Direction::Take);
        self.changes.note(&job);
        self.cluster.placed.extend((!job.is_waiting()).then_some(job.id));
        let (id, is_placed) = (job.id, !job.is_waiting());
        self.cluster.jobs.insert(id, job);
        self.cluster.ids.insert(id);
        if is_placed {
            self.cluster.index_holder(id);
        }
    }

    pub fn change_job(&mut self, id: JobId, status: Status) {
        let Cluster { nodes, jobs, placed, .. } = &mut self.cluster;
        let Some(job) = jobs.get_mut(&id) else { return };
        self.occupancy.adjust(nodes, job, job.claim(), Direction::Return);
        job.status = status;
        self.occupancy.adjust(nodes, job, job.claim(), Direction::Take);
        if job.is_waiting() {
            placed.remove(&id);
        } else {
            placed.insert(id);
            self.reasons.remove(&id);
        }
        self.changes.note(job);
        self.cluster.index_holder(id);
    }

    pub fn end_job(&mut self, id: JobId) {
        let Some(job) = self.cluster.jobs.remove(&id) else { return };
        self.occupancy.adjust(&self.cluster.nodes, &job, job.claim(), Direction::Return);
        self.cluster.ids.remove(&id);
        self.cluster.placed.remove(&id);
        self.cluster.holders.remove(&id);
        self.reasons.remove(&id);
        self.changes.note(&job);
    }
}

/// Replaces a row, or appends it. Appending is enough because the host announces ids in order.
fn put<T>(table: &mut Vec<T>, index: usize, row: T) {
    match table.get_mut(index) {
        Some(old) => *old = row,
        None => table.push(row),
    }
}
