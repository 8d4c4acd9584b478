//! What a policy answers.

use crate::{Allocation, JobId, Span, StopMode, Throttle, Time, Violation};

/// Actions that the host accepts or rejects together.
///
/// ```
/// # use hotberth_sdk::{JobId, Plan, StopMode};
/// # let (victim, urgent, allocation) = (JobId(1), JobId(2), vec![]);
/// let plan = Plan::new("makes room for an urgent job")
///     .stop(victim, StopMode::Checkpoint)
///     .start(urgent, allocation);
/// assert_eq!(plan.actions.len(), 2);
/// ```
#[derive(Clone, Debug)]
pub struct Plan {
    /// Each names another job, and sees the ones before it.
    pub actions: Vec<Action>,
    /// For people.
    pub reason: String,
}

impl Plan {
    /// A plan with no actions yet.
    pub fn new(reason: impl Into<String>) -> Self {
        Self { actions: Vec::new(), reason: reason.into() }
    }

    /// Adds an action.
    pub fn and(mut self, action: Action) -> Self {
        self.actions.push(action);
        self
    }

    /// Adds a start without a lease.
    pub fn start(self, job: JobId, allocation: Allocation) -> Self {
        self.and(Action::Start(job, allocation, None))
    }

    /// Adds a stop.
    pub fn stop(self, job: JobId, mode: StopMode) -> Self {
        self.and(Action::Stop(job, mode))
    }
}

/// One step of a plan.
#[derive(Clone, Debug)]
pub enum Action {
    /// Starts, resumes or thaws a waiting job, optionally with the end of a lease.
    Start(JobId, Allocation, Option<Time>),
    /// Stops a running job and returns it to the queue.
    Stop(JobId, StopMode),
    /// Stops a job by checkpoint when it next reports the end of an epoch, or after this long.
    CheckpointAfterEpoch(JobId, Span),
    /// Moves the end of a running job's lease.
    Renew(JobId, Time),
    /// Changes the cores that a running job holds on each of its nodes.
    Resize(JobId, u32),
    /// Changes the limits on a running job's traffic.
    Throttle(JobId, Throttle),
}

impl Action {
    /// The job that it is about.
    pub fn job(&self) -> JobId {
        match *self {
            Self::Start(job, ..)
            | Self::Stop(job, _)
            | Self::CheckpointAfterEpoch(job, _)
            | Self::Renew(job, _)
            | Self::Resize(job, _)
            | Self::Throttle(job, _) => job,
        }
    }

    /// Whether it changes what its job claims.
    pub(crate) fn moves_a_claim(&self) -> bool {
        !matches!(self, Self::Renew(..) | Self::Throttle(..))
    }
}

/// A plan of the previous round that changed nothing.
#[derive(Clone, Debug)]
pub struct Rejection {
    /// Its position among that round's plans.
    pub plan: usize,
    /// The rule it broke.
    pub violation: Violation,
    /// The job of the action at fault.
    pub job: Option<JobId>,
    /// For people.
    pub detail: String,
}

/// The numbers behind a job's place in the queue.
#[derive(Clone, Debug)]
pub struct Explanation {
    /// One sentence.
    pub summary: String,
    /// In the order in which they are shown.
    pub terms: Vec<(String, f64)>,
}

impl Explanation {
    /// An explanation with no numbers yet.
    pub fn new(summary: impl Into<String>) -> Self {
        Self { summary: summary.into(), terms: Vec::new() }
    }

    /// Adds a named number, unless that is `None`.
    pub fn term(mut self, name: impl Into<String>, value: impl Into<Option<f64>>) -> Self {
        self.terms.extend(value.into().map(|value| (name.into(), value)));
        self
    }

    /// Adds several.
    pub fn terms<N: Into<String>>(self, terms: impl IntoIterator<Item = (N, f64)>) -> Self {
        terms.into_iter().fold(self, |all, (name, value)| all.term(name, value))
    }
}
