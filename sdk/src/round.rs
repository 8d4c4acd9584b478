//! One call of the policy: what has changed, and the decision that is being built.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use crate::occupancy::{Direction, Occupancy};
use crate::overdue::Waits;
use crate::{Action, Cluster, Job, JobId, JobMap, NodeId, Plan, Rejection, ScopeId, Time};

/// The reason that was last sent to the host for each waiting job.
pub(crate) type Reasons = JobMap<Cow<'static, str>>;

/// A summary of the events since the last round.
#[derive(Default)]
pub(crate) struct Changes {
    pub changed: Vec<JobId>,
    pub rejections: Vec<Rejection>,
    /// The scopes of the changed jobs.
    pub scopes: Vec<ScopeId>,
    /// Whether anything happened that is not about one job.
    pub is_general: bool,
    pub layout_changed: bool,
    pub rules_changed: bool,
    pub trained: Option<bool>,
}

impl Changes {
    pub fn note(&mut self, job: &Job) {
        self.changed.push(job.id);
        if !self.scopes.contains(&job.scope) {
            self.scopes.push(job.scope);
        }
    }

    pub fn clear(&mut self) {
        self.changed.clear();
        self.rejections.clear();
        self.scopes.clear();
        self.rules_changed = false;
        (self.is_general, self.layout_changed, self.trained) = (false, false, None);
    }
}

/// What a policy answered in one round.
///
/// ```
/// # use hotberth_sdk::{testing::*, *};
/// let decision = Bench::new(&[1]).round(|round| round.wake_at(Time(5)));
/// assert!(decision.plans.is_empty() && decision.wake_at == Some(Time(5)));
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Decision {
    /// The plans, in the order in which they were proposed.
    pub plans: Vec<Plan>,
    /// The reasons for waiting that have changed.
    pub waiting: Vec<(JobId, String)>,
    /// When the policy wants another round.
    pub wake_at: Option<Time>,
    /// The blob that the policy saved.
    pub blob: Option<Vec<u8>>,
    /// Whether the policy asked to be trained.
    pub train: bool,
    /// The jobs that the policy ended, each with the reason.
    pub ended: Vec<(JobId, String)>,
}

/// One call of the policy.
///
/// Placement takes account of the plans proposed earlier in the round. The [`Cluster`] does not: it
/// shows them in the next round, if the host accepted them.
///
/// ```
/// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
/// let allocation = round.place(narrow).unwrap();
/// round.propose(Plan::new("it fits").start(narrow.id, allocation));
/// assert!(round.free_gpus(NodeId(1)) == 2 && narrow.is_waiting());
/// # });
/// ```
pub struct Round<'a> {
    pub(crate) cluster: &'a Cluster,
    changes: &'a Changes,
    pub(crate) occupancy: &'a mut Occupancy,
    pub(crate) reasons: &'a mut Reasons,
    pub(crate) waits: &'a mut Waits,
    pub(crate) decision: Decision,
    pub(crate) planned: BTreeSet<JobId>,
    /// The starts that `hold` counts as used, but that are not proposed to the host.
    pub(crate) held: Vec<Action>,
    /// The jobs that `hold_limit` counts against their users, and whether against their tenants too.
    pub(crate) held_limits: BTreeMap<JobId, bool>,
}

impl<'a> Round<'a> {
    pub(crate) fn new(
        cluster: &'a Cluster,
        changes: &'a Changes,
        occupancy: &'a mut Occupancy,
        reasons: &'a mut Reasons,
        waits: &'a mut Waits,
    ) -> Self {
        Self {
            cluster,
            changes,
            occupancy,
            reasons,
            waits,
            decision: Decision::default(),
            planned: BTreeSet::new(),
            held: Vec::new(),
            held_limits: BTreeMap::new(),
        }
    }

    pub(crate) fn finish(mut self) -> Decision {
        while let Some((&job, _)) = self.held_limits.first_key_value() {
            self.release_limit(job);
        }

        for action in self.decision.plans.iter().flat_map(|plan| &plan.actions).chain(&self.held) {
            self.occupancy.assume(self.cluster, action, Direction::Return);
        }
        self.decision
    }

    /// The time of this call.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert_eq!(round.now(), narrow.submitted);
    /// # });
    /// ```
    pub fn now(&self) -> Time {
        self.cluster.now
    }

    /// The cluster as the host last reported it.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert_eq!(round.cluster().jobs().count(), 3);
    /// # });
    /// ```
    pub fn cluster(&self) -> &'a Cluster {
        self.cluster
    }

    /// The jobs that arrived, changed or ended since the previous round, in ascending order.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// let ended = round.changed_jobs().iter().filter(|&&id| round.cluster().job(id).is_none());
    /// assert_eq!(ended.count(), 0);
    /// # });
    /// ```
    pub fn changed_jobs(&self) -> &'a [JobId] {
        &self.changes.changed
    }

    /// The previous round's plans that the host rejected.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// for rejection in round.rejections() {
    ///     log(Level::Warn, &rejection.detail);
    /// }
    /// # });
    /// ```
    pub fn rejections(&self) -> &'a [Rejection] {
        &self.changes.rejections
    }

    /// Proposes a plan.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// round.propose(Plan::new("it fits").start(narrow.id, round.place(narrow).unwrap()));
    /// assert_eq!(round.free_gpus(NodeId(1)), 2);
    /// # });
    /// ```
    pub fn propose(&mut self, plan: Plan) {
        self.assume(&plan.actions, Direction::Take);
        self.planned.extend(plan.actions.iter().map(Action::job));
        self.decision.plans.push(plan);
    }

    /// Whether a plan of this round names the job.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// round.propose(Plan::new("its time is up").stop(running.id, StopMode::Checkpoint));
    /// assert!(round.has_plan_for(running.id));
    /// # });
    /// ```
    pub fn has_plan_for(&self, job: JobId) -> bool {
        self.planned.contains(&job)
    }

    /// Whether the round has a plan for the job, [holds](Self::hold) room for it, or has
    /// [deferred](Self::defer) it.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// round.hold(narrow.id, round.place(narrow).unwrap());
    /// assert!(round.provides_for(narrow.id) && !round.has_plan_for(narrow.id));
    /// # });
    /// ```
    pub fn provides_for(&self, job: JobId) -> bool {
        self.has_plan_for(job)
            || self.occupancy.deferred.contains(&job)
            || self.held.iter().any(|start| start.job() == job)
    }

    /// Says why a job waits. Repeating a reason is cheap: only changes reach the host. A job that the
    /// round has [deferred](Self::defer) keeps the reason for that.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// round.note(wide.id, "wide jobs run at night");
    /// # });
    /// ```
    pub fn note(&mut self, job: JobId, reason: impl Into<Cow<'static, str>>) {
        let reason = reason.into();
        // Comparing text is slow in the sandbox, and mostly it is the very same constant.
        let is_known =
            |known: &Cow<str>| std::ptr::eq::<str>(&**known, &*reason) || *known == reason;
        if !self.reasons.get(&job).is_some_and(is_known) && !self.occupancy.deferred.contains(&job)
        {
            self.decision.waiting.push((job, reason.to_string()));
            self.reasons.insert(job, reason);
        }
    }

    /// Asks for a round no later than this. Ask in every round for as long as it is needed.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// round.wake_at(running.status.since + Span::from_mins(15));
    /// # });
    /// ```
    pub fn wake_at(&mut self, time: Time) {
        self.decision.wake_at =
            Some(self.decision.wake_at.map_or(time, |earlier| earlier.min(time)));
    }

    /// Stores bytes that later instances can read with [`records::blob`](crate::records::blob).
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// round.save(wide.id.0.to_le_bytes().into());
    /// # });
    /// ```
    pub fn save(&mut self, blob: Vec<u8>) {
        self.decision.blob = Some(blob);
    }

    /// Asks for a call of [`Policy::train`](crate::Policy::train). Ask in every round until
    /// [`trained`](Self::trained) says that it has happened.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// if records::blob().is_none() {
    ///     round.ask_to_train();
    /// }
    /// # });
    /// ```
    pub fn ask_to_train(&mut self) {
        self.decision.train = true;
    }

    /// Whether the training that has just ended replaced the blob, or `None` if no training has
    /// ended.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// let new_model = round.trained().filter(|&replaced| replaced).and_then(|_| records::blob());
    /// assert_eq!(new_model, None);
    /// # });
    /// ```
    pub fn trained(&self) -> Option<bool> {
        self.changes.trained
    }

    /// Whether a node or a scope is new or has changed.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert!(round.layout_changed(), "as always in an instance's first round");
    /// # });
    /// ```
    pub fn layout_changed(&self) -> bool {
        self.changes.layout_changed
    }

    /// Whether anything happened that is not about one job: to rules, tenants, nodes or earlier plans.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// let is_only_woken = !round.has_general_news() && round.changed_jobs().is_empty();
    /// assert!(!is_only_woken);
    /// # });
    /// ```
    pub fn has_general_news(&self) -> bool {
        self.changes.is_general
    }

    /// The number of a node's ready GPUs that no job holds and no plan of this round uses.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert_eq!([0, 1].map(|node| round.free_gpus(NodeId(node))), [0, 4]);
    /// # });
    /// ```
    pub fn free_gpus(&self, node: NodeId) -> u32 {
        self.occupancy.nodes[node.index()].free
    }

    /// Whether no job holds any of a node's GPUs, and no plan of this round uses one.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert!(round.is_idle(NodeId(1)) && !round.is_idle(NodeId(0)));
    /// # });
    /// ```
    pub fn is_idle(&self, node: NodeId) -> bool {
        self.occupancy.nodes[node.index()].claims.iter().all(|&claims| claims <= 0)
    }

    /// Returns the scopes of the changed jobs, or `None` if the changes could affect a job in any
    /// scope.
    pub(crate) fn changed_scopes(&self) -> Option<&'a [ScopeId]> {
        (!self.changes.is_general && !self.occupancy.is_limited).then_some(&self.changes.scopes)
    }

    pub(crate) fn rules_changed(&self) -> bool {
        self.changes.rules_changed
    }

    pub(crate) fn plans(&self) -> &[Plan] {
        &self.decision.plans
    }

    /// Whether a plan of this round could have made room.
    pub(crate) fn has_freed(&self) -> bool {
        let mut actions = self.decision.plans.iter().flat_map(|plan| &plan.actions);
        actions.any(|action| action.moves_a_claim() && !matches!(action, Action::Start(..)))
    }

    pub(crate) fn assume(&mut self, actions: &[Action], direction: Direction) {
        for action in actions {
            self.occupancy.assume(self.cluster, action, direction);
        }
    }
}
