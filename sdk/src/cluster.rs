//! The SDK's copy of the host's state. Only the host's events change it.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    Action, Attributes, Capabilities, GpuId, Job, JobId, JobMap, Mib, NodeId, ScopeId, Span,
    StopMode, Time, records,
};

/// Everything the host has told this instance.
///
/// ```
/// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
/// let waiting = round.cluster().jobs().filter(|job| job.is_waiting());
/// assert_eq!(waiting.count(), 2);
/// # });
/// ```
#[derive(Debug, Default)]
pub struct Cluster {
    pub(crate) now: Time,
    pub(crate) rules: Rules,
    pub(crate) nodes: Vec<Node>,
    pub(crate) scopes: Vec<Scope>,
    pub(crate) tenants: BTreeMap<String, Tenant>,
    pub(crate) tenant_facts: BTreeMap<String, TenantFacts>,
    // Jobs are boxed, because they are large and the map moves its values.
    pub(crate) jobs: JobMap<Box<Job>>,
    /// The keys of `jobs`, in order.
    pub(crate) ids: BTreeSet<JobId>,
    pub(crate) placed: BTreeSet<JobId>,
    pub(crate) holders: BTreeSet<JobId>,
}

impl Cluster {
    /// The time of the present call.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert_eq!(round.cluster().now() - running.status.since, Span::from_mins(10));
    /// # });
    /// ```
    pub fn now(&self) -> Time {
        self.now
    }

    /// The admin's rules, which every plan must follow.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert_eq!(round.cluster().rules().max_gpus_per_user, None);
    /// # });
    /// ```
    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    /// All nodes, by id.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// let gpus: usize = round.cluster().nodes().iter().map(|node| node.gpus.len()).sum();
    /// assert_eq!(gpus, 8);
    /// # });
    /// ```
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Returns a node. Any id that came from the host is valid.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert_eq!(round.cluster().node(running.status.allocation[0].node).name, "node-0");
    /// # });
    /// ```
    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id.index()]
    }

    /// All tenants, by name.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert!(round.cluster().tenants().map(|tenant| &tenant.name).eq(["speech", "vision"]));
    /// # });
    /// ```
    pub fn tenants(&self) -> impl Iterator<Item = &Tenant> {
        self.tenants.values()
    }

    /// A tenant that is configured or has submitted a job.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert_eq!(round.cluster().tenant(&narrow.request.tenant).unwrap().weight, 1.0);
    /// # });
    /// ```
    pub fn tenant(&self, name: &str) -> Option<&Tenant> {
        self.tenants.get(name)
    }

    /// What the admin says of a tenant besides its weight and its limit.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// let facts = round.cluster().tenant_facts(&narrow.request.tenant).unwrap();
    /// assert!(facts.parent.is_none() && facts.labels.is_empty());
    /// # });
    /// ```
    pub fn tenant_facts(&self, name: &str) -> Option<&TenantFacts> {
        self.tenant_facts.get(name)
    }

    /// A tenant's name, and then those of its parent and so on to the top of the tree.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert!(!round.cluster().lineage("speech").any(|tenant| tenant == "physics"));
    /// # });
    /// ```
    pub fn lineage<'a>(&'a self, tenant: &'a str) -> impl Iterator<Item = &'a str> {
        std::iter::successors(Some(tenant), |&name| self.tenant_facts(name)?.parent.as_deref())
            .take(self.tenants.len().max(1))
    }

    /// Each tenant with its quota: all GPUs, divided in proportion to the weights.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert_eq!(round.cluster().quotas().map(|(_, gpus)| gpus).sum::<f64>(), 8.0);
    /// # });
    /// ```
    pub fn quotas(&self) -> impl Iterator<Item = (&Tenant, f64)> {
        let gpus: usize = self.nodes.iter().map(|node| node.gpus.len()).sum();
        let weights = self.tenants().map(|it| it.weight).sum::<f64>().max(f64::MIN_POSITIVE);
        self.tenants().map(move |tenant| (tenant, gpus as f64 * tenant.weight / weights))
    }

    /// All jobs that have not ended, in arrival order.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert!(round.cluster().jobs().map(|job| job.id).eq([running.id, narrow.id, wide.id]));
    /// # });
    /// ```
    pub fn jobs(&self) -> impl DoubleEndedIterator<Item = &Job> {
        self.ids.iter().filter_map(|&id| self.job(id))
    }

    /// The jobs that are reserved, running or stopping, in arrival order. A long queue does not
    /// slow this down.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, ..]| {
    /// assert!(round.cluster().placed_jobs().map(|job| job.id).eq([running.id]));
    /// # });
    /// ```
    pub fn placed_jobs(&self) -> impl DoubleEndedIterator<Item = &Job> {
        self.placed.iter().filter_map(|&id| self.job(id))
    }

    /// The [placed jobs](Self::placed_jobs) that could be in another's way, in arrival order. Any
    /// number of others can run at once, so a search for room should go through these.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, ..]| {
    /// assert!(round.cluster().holders().map(|job| job.id).eq([running.id]));
    /// # });
    /// ```
    pub fn holders(&self) -> impl DoubleEndedIterator<Item = &Job> {
        self.holders.iter().filter_map(|&id| self.job(id))
    }

    /// Whether a job's allocation has anything of which there is only so much, such as a GPU.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert!(round.cluster().is_holder(running) && !round.cluster().is_holder(wide));
    /// # });
    /// ```
    pub fn is_holder(&self, job: &Job) -> bool {
        job.status.allocation.iter().any(|slot| {
            let node = self.node(slot.node);
            !slot.gpus.is_empty()
                || (slot.cpus > 0 && node.cpus.is_some())
                || (job.request.memory.is_some() && node.memory.is_some())
        })
    }

    pub(crate) fn index_holder(&mut self, id: JobId) {
        match self.job(id).is_some_and(|job| self.is_holder(job)) {
            true => self.holders.insert(id),
            false => self.holders.remove(&id),
        };
    }

    /// Returns a job, or `None` if it has ended.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert!(round.cluster().job(wide.id).is_some_and(Job::is_waiting));
    /// # });
    /// ```
    pub fn job(&self, id: JobId) -> Option<&Job> {
        self.jobs.get(&id).map(AsRef::as_ref)
    }

    /// Returns the gentlest mode in which a job may be stopped, given its consent and its nodes'
    /// capabilities. The job must also have run until its `stoppable_from`.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert_eq!(round.cluster().stop_mode(running), Some(StopMode::Checkpoint));
    /// # });
    /// ```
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

    /// Returns an action that stops a job in its [`stop_mode`](Self::stop_mode). A job that reports
    /// epochs may only be able to save between them, so it gets two epochs' time to finish the
    /// current one.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// let stop = round.cluster().gentle_stop(running);
    /// assert!(matches!(stop, Some(Action::CheckpointAfterEpoch(..))), "it reports epochs");
    /// # });
    /// ```
    pub fn gentle_stop(&self, job: &Job) -> Option<Action> {
        let mode = self.stop_mode(job)?;
        let progress = records::profile(job.id).and_then(|profile| profile.progress);
        Some(match progress.filter(|_| mode == StopMode::Checkpoint) {
            Some(progress) => {
                let limit = progress.epoch_time.map_or(Span::FOREVER, |time| time * 2);
                Action::CheckpointAfterEpoch(job.id, limit)
            }
            None => Action::Stop(job.id, mode),
        })
    }

    /// All scopes, by id.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// let jobs_per_scope = vec![0; round.cluster().scopes().len()];
    /// assert_eq!(jobs_per_scope[narrow.scope.index()], 0);
    /// # });
    /// ```
    pub fn scopes(&self) -> &[Scope] {
        &self.scopes
    }

    /// Groups the scopes into islands, the connected components of scopes that share nodes, and
    /// returns each scope's island number. A change on one island frees no room on another. Only
    /// the nodes for which `counts` is true connect scopes.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// let islands = round.cluster().islands(|_| true);
    /// assert_eq!(islands[narrow.scope.index()], islands[wide.scope.index()]);
    /// # });
    /// ```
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

    /// Returns the scope in which a job may run.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert_eq!(round.cluster().scope(narrow).nodes, [NodeId(0), NodeId(1)]);
    /// # });
    /// ```
    pub fn scope(&self, job: &Job) -> &Scope {
        &self.scopes[job.scope.index()]
    }

    /// Whether there is a node on which both jobs may run.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert!(round.cluster().compete(narrow, wide));
    /// # });
    /// ```
    pub fn compete(&self, job: &Job, other: &Job) -> bool {
        job.scope == other.scope || self.scope(job).overlaps(self.scope(other))
    }

    /// Returns whether any user or tenant has a GPU limit. With one, a change on any node can let a
    /// job start on another.
    pub(crate) fn has_limits(&self) -> bool {
        self.rules.max_gpus_per_user.is_some()
            || self.tenants.values().any(|tenant| tenant.max_gpus.is_some())
    }
}

/// A machine.
///
/// ```
/// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
/// let node: &Node = round.cluster().node(NodeId(0));
/// assert!(node.cpus == Some(16) && node.capabilities.contains(Capabilities::FREEZE));
/// # });
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Node {
    /// The node's id.
    pub id: NodeId,
    /// A name for display.
    pub name: String,
    /// The node's GPUs, ready or not.
    pub gpus: Vec<Gpu>,
    /// The number of cores, or `None` if the node does not limit them.
    pub cpus: Option<u32>,
    /// The host RAM that jobs can reserve, or `None` if the node does not limit it.
    pub memory: Option<Mib>,
    /// The only tenant that may use it. Scopes already allow for this.
    pub reserved_for: Option<String>,
    /// The labels that the admin gave the node.
    pub labels: Vec<String>,
    /// What the node can do besides starting jobs.
    pub capabilities: Capabilities,
    /// Facts that have no field of their own.
    pub attributes: Attributes,
}

impl Node {
    /// The node's rack, from a label such as `rack=a3`.
    ///
    /// ```
    /// # use hotberth_sdk::{testing::*, *};
    /// let mut bench = Bench::new(&[4]);
    /// bench.change_node(NodeId(0), |node| node.labels.push("rack=a3".into()));
    /// assert_eq!(bench.cluster().node(NodeId(0)).rack(), Some("a3"));
    /// ```
    pub fn rack(&self) -> Option<&str> {
        self.labels.iter().find_map(|label| label.strip_prefix("rack="))
    }
}

/// A whole GPU or a MIG slice.
///
/// ```
/// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
/// let is_large = |gpu: &Gpu| gpu.ready && gpu.memory >= Some(Mib(32_000));
/// assert!(round.cluster().node(NodeId(0)).gpus.iter().all(is_large));
/// # });
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Gpu {
    /// The model, as the driver names it.
    pub model: String,
    /// The memory that jobs can use, if known.
    pub memory: Option<Mib>,
    /// False while it is lost, drained, lent to serving or held by someone else's process.
    pub ready: bool,
    /// The GPUs of a node that have the same number here are next to the same cores and RAM.
    pub numa_node: Option<u32>,
    /// The indices of the node's GPUs that this one reaches over NVLink.
    pub nvlink_peers: Vec<u32>,
    /// The labels that the admin gave the GPU.
    pub labels: Vec<String>,
    /// The attributes that the admin gave the GPU.
    pub attributes: Attributes,
}

/// Where a job may run. Jobs with the same constraints have the same scope.
///
/// ```
/// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
/// let Scope { nodes, excluded, .. } = round.cluster().scope(wide);
/// assert!(nodes.len() == 2 && excluded.is_empty());
/// # });
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Scope {
    /// The scope's id.
    pub id: ScopeId,
    /// The scope's nodes, in ascending order.
    pub nodes: Vec<NodeId>,
    /// The GPUs of those nodes that the scope's jobs may not use, in ascending order.
    pub excluded: Vec<GpuId>,
}

impl Scope {
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.nodes.iter().any(|node| other.nodes.binary_search(node).is_ok())
    }
}

/// A group of users with a share of the cluster.
///
/// ```
/// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
/// let weights: f64 = round.cluster().tenants().map(|tenant| tenant.weight).sum();
/// let quota = |tenant: &Tenant| 8.0 * tenant.weight / weights;
/// assert_eq!(round.cluster().tenant("vision").map(quota), Some(4.0));
/// # });
/// ```
#[derive(Clone, Debug)]
pub struct Tenant {
    /// The name that jobs give as their tenant.
    pub name: String,
    /// The tenant's quota is the cluster's GPUs times this weight, divided by the sum of all
    /// weights. In a tree of tenants, a parent's weight is already divided among its children.
    pub weight: f64,
    /// The most GPUs its jobs may hold at once.
    pub max_gpus: Option<u32>,
}

/// What the admin says of a tenant besides its weight and its limit.
///
/// ```
/// # use hotberth_sdk::*;
/// let facts = TenantFacts { labels: vec!["teaching".into()], ..TenantFacts::default() };
/// assert!(facts.parent.is_none());
/// ```
#[derive(Clone, Debug, Default)]
pub struct TenantFacts {
    /// The tenant above it in the tree.
    pub parent: Option<String>,
    /// Its weight among the tenants that have the same parent.
    pub shares: f64,
    /// The labels that the admin gave the tenant.
    pub labels: Vec<String>,
    /// The attributes that the admin gave the tenant.
    pub attributes: Attributes,
}

/// The admin's rules, which every plan must follow.
///
/// ```
/// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
/// let Rules { min_run, .. } = *round.cluster().rules();
/// assert_eq!(running.status.since + min_run, running.status.stoppable_from);
/// # });
/// ```
#[derive(Clone, Debug, Default)]
pub struct Rules {
    /// How long a job runs before it may be stopped.
    pub min_run: Span,
    /// The most GPUs one user's jobs may hold at once.
    pub max_gpus_per_user: Option<u32>,
}
