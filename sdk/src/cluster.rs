//! The mirror of the host's state. Only the host's events change it.

use std::collections::BTreeMap;

use crate::{
    Attributes, Capabilities, GpuId, Job, JobId, Mib, NodeId, ScopeId, Span, StopMode, Time,
};

/// Everything the host has told this instance.
#[derive(Debug, Default)]
pub struct Cluster {
    pub(crate) now: Time,
    pub(crate) rules: Rules,
    pub(crate) nodes: Vec<Node>,
    pub(crate) scopes: Vec<Scope>,
    pub(crate) tenants: BTreeMap<String, Tenant>,
    // Boxed, because the map moves its values about and a job is large.
    pub(crate) jobs: BTreeMap<JobId, Box<Job>>,
}

impl Cluster {
    /// The time of the present call.
    pub fn now(&self) -> Time {
        self.now
    }

    /// What the admin requires of every plan.
    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    /// All nodes, by id.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Every id that the host has given names one.
    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id.index()]
    }

    /// All tenants, by name.
    pub fn tenants(&self) -> impl Iterator<Item = &Tenant> {
        self.tenants.values()
    }

    /// A tenant that is configured or has submitted a job.
    pub fn tenant(&self, name: &str) -> Option<&Tenant> {
        self.tenants.get(name)
    }

    /// All jobs that have not ended, in arrival order.
    pub fn jobs(&self) -> impl DoubleEndedIterator<Item = &Job> {
        self.jobs.values().map(AsRef::as_ref)
    }

    /// None if it has ended.
    pub fn job(&self, id: JobId) -> Option<&Job> {
        self.jobs.get(&id).map(AsRef::as_ref)
    }

    /// The gentlest way in which a plan may stop a job, going by its consent and its nodes. It must
    /// also have run until its `stoppable_from`.
    pub fn stop_mode(&self, job: &Job) -> Option<StopMode> {
        let can = |capability| {
            job.status
                .allocation
                .iter()
                .all(|slot| self.nodes[slot.node.index()].capabilities.contains(capability))
        };
        match job.request.interrupt? {
            StopMode::Freeze => can(Capabilities::FREEZE).then_some(StopMode::Freeze),
            StopMode::Checkpoint if can(Capabilities::CHECKPOINT) => Some(StopMode::Checkpoint),
            StopMode::Checkpoint | StopMode::Restart => {
                can(Capabilities::RESTART).then_some(StopMode::Restart)
            }
        }
    }

    /// All scopes, by id.
    pub fn scopes(&self) -> &[Scope] {
        &self.scopes
    }

    /// For each scope, a number that it shares with just those scopes that it overlaps, even by way
    /// of others. What happens on one such island makes no room on another. Only the nodes for which
    /// `counts` is true join scopes.
    pub fn islands(&self, counts: impl Fn(NodeId) -> bool) -> Vec<usize> {
        let mut islands: Vec<usize> = (0..self.scopes.len()).collect();
        let mut first_on = vec![None; self.nodes.len()];
        for (position, scope) in self.scopes.iter().enumerate() {
            for node in scope.nodes.iter().filter(|&&node| counts(node)) {
                let (theirs, ours) =
                    (islands[*first_on[node.index()].get_or_insert(position)], islands[position]);
                if theirs != ours {
                    islands
                        .iter_mut()
                        .filter(|island| **island == ours)
                        .for_each(|island| *island = theirs);
                }
            }
        }
        islands
    }

    /// Where a job may run.
    pub fn scope(&self, job: &Job) -> &Scope {
        &self.scopes[job.scope.index()]
    }

    /// Whether there is a node on which both jobs may run.
    pub fn compete(&self, job: &Job, other: &Job) -> bool {
        job.scope == other.scope || self.scope(job).overlaps(self.scope(other))
    }

    /// Limits tie together what happens on different nodes.
    pub(crate) fn has_limits(&self) -> bool {
        self.rules.max_gpus_per_user.is_some()
            || self.tenants.values().any(|tenant| tenant.max_gpus.is_some())
    }
}

/// A machine.
#[derive(Clone, Debug)]
pub struct Node {
    /// Its id.
    pub id: NodeId,
    /// For people.
    pub name: String,
    /// Its GPUs, ready or not.
    pub gpus: Vec<Gpu>,
    /// None where cores are no constraint.
    pub cpus: Option<u32>,
    /// The only tenant that may use it. Scopes already allow for this.
    pub reserved_for: Option<String>,
    /// Marks that the admin gave it.
    pub labels: Vec<String>,
    /// What it can do besides starting jobs.
    pub capabilities: Capabilities,
    /// Whatever else is known of it.
    pub attributes: Attributes,
}

/// A whole GPU or a MIG slice.
#[derive(Clone, Debug)]
pub struct Gpu {
    /// As its driver names it.
    pub model: String,
    /// What jobs can use, if known.
    pub memory: Option<Mib>,
    /// False while it is lost, drained, lent to serving or held by someone else's process.
    pub ready: bool,
}

/// Where a job may run. Jobs with the same constraints have the same scope.
#[derive(Clone, Debug)]
pub struct Scope {
    /// Its id.
    pub id: ScopeId,
    /// In ascending order.
    pub nodes: Vec<NodeId>,
    /// GPUs of those nodes that are not of the model asked for.
    pub excluded: Vec<GpuId>,
}

impl Scope {
    /// Whether they have a node in common.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.nodes.iter().any(|node| other.nodes.binary_search(node).is_ok())
    }
}

/// A group of users with a share of the cluster.
#[derive(Clone, Debug)]
pub struct Tenant {
    /// As jobs name it.
    pub name: String,
    /// Its quota is the cluster's GPUs times its weight over the sum of all weights.
    pub weight: f64,
    /// The most GPUs its jobs may hold at once.
    pub max_gpus: Option<u32>,
}

/// What the admin requires of every plan.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    /// How long a job runs before it may be stopped.
    pub min_run: Span,
    /// The most GPUs one user's jobs may hold at once.
    pub max_gpus_per_user: Option<u32>,
}
