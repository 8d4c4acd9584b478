//! A job's facts, written as Slurm writes them.

use crate::api::{ARRAY_TURN, Job, State};
use crate::backends::local::node::short_host_name;
use crate::cli::output::date;
use crate::model::{Span, Time};

/// Tools take any state that they do not know for the end of a job, so there are only these.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SlurmState {
    Pending,
    Running,
    Completed,
    Failed,
    Cancelled,
    Timeout,
}

impl SlurmState {
    const ALL: [Self; 6] = [
        Self::Pending,
        Self::Running,
        Self::Completed,
        Self::Failed,
        Self::Cancelled,
        Self::Timeout,
    ];

    pub fn of(job: &Job) -> Self {
        match job.state {
            State::Waiting => Self::Pending,
            State::Running | State::Stopping => Self::Running,
            State::Completed => Self::Completed,
            State::Failed if job.timed_out => Self::Timeout,
            State::Failed => Self::Failed,
            State::Cancelled => Self::Cancelled,
        }
    }

    /// Returns the long name and the short one.
    pub fn names(self) -> [&'static str; 2] {
        match self {
            Self::Pending => ["PENDING", "PD"],
            Self::Running => ["RUNNING", "R"],
            Self::Completed => ["COMPLETED", "CD"],
            Self::Failed => ["FAILED", "F"],
            Self::Cancelled => ["CANCELLED", "CA"],
            Self::Timeout => ["TIMEOUT", "TO"],
        }
    }

    /// Reads names in any case, and `all`.
    pub fn parse_all(names: &[String]) -> anyhow::Result<Vec<Self>> {
        let mut states = Vec::new();
        for name in names.iter().map(|name| name.to_uppercase()) {
            let is_meant = |state: &Self| name == "ALL" || state.names().contains(&name.as_str());
            anyhow::ensure!(
                Self::ALL.iter().any(is_meant),
                "no job is ever {name} here; the states are {}",
                Self::ALL.map(|state| state.names()[0]).join(", ")
            );
            states.extend(Self::ALL.into_iter().filter(is_meant));
        }
        Ok(states)
    }
}

/// Returns `ARRAY_INDEX` for a job in an array.
pub fn id(job: &Job) -> String {
    match job.array.and_then(|place| Some((place.first?, place.index))) {
        Some((first, index)) => format!("{first}_{index}"),
        None => job.id.to_string(),
    }
}

/// Returns the machine's name, once the job has been given a place on it.
pub fn node(job: &Job) -> Option<String> {
    (job.state != State::Waiting && !job.runs.is_empty()).then(short_host_name)
}

/// Returns one of Slurm's words for why a job waits. `hotberth why` has the whole reason.
pub fn waiting_reason(job: &Job) -> &'static str {
    let has_dependencies = !(job.after.is_empty() && job.after_any.is_empty());
    let is_yet_to_be_queued = job.runs.is_empty() && job.eligible_s == job.submitted_s;
    match &job.hold {
        _ if job.state != State::Waiting => "None",
        Some(hold) if hold.by_admin => "JobHeldAdmin",
        Some(_) => "JobHeldUser",
        None if job.reason.as_ref().is_some_and(|it| it.starts_with(ARRAY_TURN)) => {
            "JobArrayTaskLimit"
        }
        None if has_dependencies && is_yet_to_be_queued => "Dependency",
        None => "Resources",
    }
}

pub fn start(job: &Job) -> Option<Time> {
    job.runs.last().filter(|_| job.state != State::Waiting).map(|run| run.start_s)
}

/// Formats a time such as `2026-03-01T14:05:09`.
pub fn moment(time: Time) -> String {
    date(time).replace(' ', "T")
}

/// Formats a length such as `1-02:03:04` or `00:00:09`.
pub fn length(span: Span) -> String {
    let seconds = span.as_secs_f64() as u64;
    let clock = format!("{:02}:{:02}:{:02}", seconds / 3_600 % 24, seconds / 60 % 60, seconds % 60);
    match seconds / 86_400 {
        0 => clock,
        days => format!("{days}-{clock}"),
    }
}

pub fn time_limit(job: &Job) -> String {
    job.request.time_limit.map_or("UNLIMITED".into(), length)
}
