//! One call of the policy: what changed, and the answer being put together.

use std::borrow::Cow;
use std::collections::BTreeMap;

use crate::occupancy::{Direction, Occupancy};
use crate::placement::Placement;
use crate::{
    Action, Allocation, Cluster, Job, JobId, NoRoom, NodeId, Plan, Rejection, ScopeId, Time,
};

/// The reason that the host holds for each waiting job.
pub(crate) type Reasons = BTreeMap<JobId, Cow<'static, str>>;

/// What the events of one call amount to, besides the changes to the mirror.
#[derive(Default)]
pub(crate) struct News {
    pub changed: Vec<JobId>,
    pub rejections: Vec<Rejection>,
    /// Those of the changed jobs.
    pub scopes: Vec<ScopeId>,
    /// Whether anything happened that is not about one job.
    pub is_general: bool,
}

impl News {
    pub fn note(&mut self, job: &Job) {
        self.changed.push(job.id);
        if !self.scopes.contains(&job.scope) {
            self.scopes.push(job.scope);
        }
    }

    pub fn emptied(mut self) -> Self {
        self.changed.clear();
        self.rejections.clear();
        self.scopes.clear();
        Self { is_general: false, ..self }
    }
}

#[derive(Default)]
pub(crate) struct Answer {
    pub plans: Vec<Plan>,
    pub waiting: Vec<(JobId, String)>,
    pub wake_at: Option<Time>,
    pub blob: Option<Vec<u8>>,
}

/// One call of the policy.
///
/// Placement allows for the plans proposed earlier in the round. The [`Cluster`] does not: it shows
/// them in the next round, if the host accepted them.
pub struct Round<'a> {
    cluster: &'a Cluster,
    news: &'a News,
    occupancy: &'a mut Occupancy,
    reasons: &'a mut Reasons,
    answer: Answer,
}

impl<'a> Round<'a> {
    pub(crate) fn new(
        cluster: &'a Cluster,
        news: &'a News,
        occupancy: &'a mut Occupancy,
        reasons: &'a mut Reasons,
    ) -> Self {
        Self { cluster, news, occupancy, reasons, answer: Answer::default() }
    }

    pub(crate) fn finish(self) -> Answer {
        for action in self.answer.plans.iter().flat_map(|plan| &plan.actions) {
            self.occupancy.suppose(self.cluster, action, Direction::Return);
        }
        self.answer
    }

    /// The time of this call.
    pub fn now(&self) -> Time {
        self.cluster.now
    }

    /// The cluster as the host last reported it.
    pub fn cluster(&self) -> &'a Cluster {
        self.cluster
    }

    /// The jobs that arrived, changed or ended since the previous round, in ascending order.
    pub fn changed_jobs(&self) -> &'a [JobId] {
        &self.news.changed
    }

    /// The previous round's plans that changed nothing.
    pub fn rejections(&self) -> &'a [Rejection] {
        &self.news.rejections
    }

    /// Finds GPUs of its own for a job, within its scope and its owner's limits.
    ///
    /// A job that one node could hold is never split, and gets the node with the fewest free GPUs
    /// that suffice. A larger one gets whole nodes, and the rest from the emptiest node left. Ties
    /// go to the lowest node and GPU. A frozen job gets the GPU it was frozen on.
    pub fn place(&self, job: &Job) -> Result<Allocation, NoRoom> {
        self.place_on(job, |_| true)
    }

    /// Like [`place`](Self::place), on the nodes for which `open` is true.
    pub fn place_on(&self, job: &Job, open: impl Fn(NodeId) -> bool) -> Result<Allocation, NoRoom> {
        Placement::new(self.cluster, self.occupancy, job).find(open)
    }

    /// Like [`place`](Self::place), supposing that some actions came first.
    pub fn place_after(&mut self, job: &Job, actions: &[Action]) -> Result<Allocation, NoRoom> {
        self.suppose(actions, Direction::Take);
        let placed = self.place(job);
        self.suppose(actions, Direction::Return);
        placed
    }

    /// Proposes a plan.
    pub fn propose(&mut self, plan: Plan) {
        self.suppose(&plan.actions, Direction::Take);
        self.answer.plans.push(plan);
    }

    /// Says why a job waits. Repeating a reason is cheap: only changes reach the host.
    pub fn note(&mut self, job: JobId, reason: impl Into<Cow<'static, str>>) {
        let reason = reason.into();
        // Comparing text is slow in the sandbox, and mostly it is the very same constant.
        let is_known =
            |known: &Cow<str>| std::ptr::eq::<str>(&**known, &*reason) || *known == reason;
        if !self.reasons.get(&job).is_some_and(is_known) {
            self.answer.waiting.push((job, reason.to_string()));
            self.reasons.insert(job, reason);
        }
    }

    /// Asks for a round no later than this. Ask in every round for as long as it is needed.
    pub fn wake_at(&mut self, time: Time) {
        self.answer.wake_at = Some(self.answer.wake_at.map_or(time, |earlier| earlier.min(time)));
    }

    /// Stores bytes that later instances can read with [`records::blob`](crate::records::blob).
    pub fn save(&mut self, blob: Vec<u8>) {
        self.answer.blob = Some(blob);
    }

    pub(crate) fn has_plans(&self) -> bool {
        !self.answer.plans.is_empty()
    }

    /// Visits the scopes in which jobs might now be placed otherwise than in the previous round.
    pub(crate) fn for_each_stirred_scope(&self, mut visit: impl FnMut(ScopeId)) {
        let islands = &self.cluster.islands;
        let everywhere = self.news.is_general || self.occupancy.is_limited;
        for (island, scope) in islands.iter().zip(0..) {
            if everywhere
                || self.news.scopes.iter().any(|changed| islands[changed.index()] == *island)
            {
                visit(ScopeId(scope));
            }
        }
    }

    fn suppose(&mut self, actions: &[Action], direction: Direction) {
        for action in actions {
            self.occupancy.suppose(self.cluster, action, direction);
        }
    }
}
