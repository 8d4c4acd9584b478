//! All that the SDK keeps for a job policy between calls.

use crate::occupancy::{Direction, Occupancy};
use crate::round::{Decision, News, Reasons};
use crate::{Cluster, Job, JobId, Node, Round, Rules, Scope, Status, Tenant};

#[derive(Default)]
pub(crate) struct Mirror {
    pub cluster: Cluster,
    pub occupancy: Occupancy,
    reasons: Reasons,
    /// Since the last round.
    pub news: News,
}

impl Mirror {
    pub fn round(&mut self, decide: impl FnOnce(&mut Round)) -> Decision {
        let Self { cluster, occupancy, reasons, news } = self;
        news.changed.sort_unstable();
        news.changed.dedup();
        if news.is_general {
            occupancy.review_limits(cluster);
        }
        let mut round = Round::new(cluster, news, occupancy, reasons);
        decide(&mut round);
        let decision = round.finish();
        news.clear();
        decision
    }

    pub fn set_rules(&mut self, rules: Rules) {
        (self.cluster.rules, self.news.is_general) = (rules, true);
    }

    pub fn set_tenant(&mut self, tenant: Tenant) {
        self.cluster.tenants.insert(tenant.name.clone(), tenant);
        self.news.is_general = true;
    }

    pub fn set_node(&mut self, node: Node) {
        self.occupancy.node_changed(&node);
        put(&mut self.cluster.nodes, node.id.index(), node);
        (self.news.is_general, self.news.layout_changed) = (true, true);
    }

    pub fn set_scope(&mut self, scope: Scope) {
        put(&mut self.cluster.scopes, scope.id.index(), scope);
        (self.news.is_general, self.news.layout_changed) = (true, true);
    }

    pub fn add_job(&mut self, job: Box<Job>) {
        self.occupancy.book(&self.cluster.nodes, &job, job.claim(), Direction::Take);
        self.news.note(&job);
        self.cluster.placed.extend((!job.is_waiting()).then_some(job.id));
        self.cluster.jobs.insert(job.id, job);
    }

    pub fn change_job(&mut self, id: JobId, status: Status) {
        let Cluster { nodes, jobs, placed, .. } = &mut self.cluster;
        let Some(job) = jobs.get_mut(&id) else { return };
        self.occupancy.book(nodes, job, job.claim(), Direction::Return);
        job.status = status;
        self.occupancy.book(nodes, job, job.claim(), Direction::Take);
        if job.is_waiting() {
            placed.remove(&id);
        } else {
            placed.insert(id);
            self.reasons.remove(&id);
        }
        self.news.note(job);
    }

    pub fn end_job(&mut self, id: JobId) {
        let Some(job) = self.cluster.jobs.remove(&id) else { return };
        self.occupancy.book(&self.cluster.nodes, &job, job.claim(), Direction::Return);
        self.cluster.placed.remove(&id);
        self.reasons.remove(&id);
        self.news.note(&job);
    }
}

/// Replaces a row, or adds the next one: the host announces ids in order.
fn put<T>(table: &mut Vec<T>, index: usize, row: T) {
    match table.get_mut(index) {
        Some(old) => *old = row,
        None => table.push(row),
    }
}
