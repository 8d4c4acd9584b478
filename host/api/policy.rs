//! Policies: who is active, who shadows it, and how that came about.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::{
    ChangeKind, Ejection, Fault, Identity, JobId, Parameter, Span, Time, Warning, World,
};

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Choice {
    /// A name from the list, or an absolute path.
    pub policy: String,
    #[serde(default)]
    pub parameters: BTreeMap<String, String>,
}

/// New values for some of the active policy's parameters.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ParameterChange {
    pub parameters: BTreeMap<String, String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NamedPolicy {
    #[serde(flatten)]
    pub identity: Identity,
    /// `bundled`, `native`, a path, the `oci://` reference that it was pulled from, or `external` for
    /// a scheduler that is only observed.
    pub source: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PolicyStatus {
    pub world: World,
    #[serde(flatten)]
    pub active: NamedPolicy,
    pub since_s: Time,
    /// How often the policy has changed since the daemon started.
    pub changes: u64,
    /// What a rollback goes to.
    pub previous: Option<NamedPolicy>,
    /// What takes over after an ejection, or `None` if the native policy does. It is never the
    /// active component.
    pub fallback: Option<NamedPolicy>,
    /// The latest ejections, newest first.
    pub ejections: Vec<Ejection>,
    /// What is wrong with the active policy, with at most one of each kind.
    #[serde(default)]
    pub warnings: Vec<Warning>,
    /// The last swap that was refused, unless one has succeeded since.
    pub refusal: Option<String>,
    /// The shadow. Only the job policy's status has one.
    pub shadow: Option<ShadowStatus>,
    /// The serving policy's status, once there is one. Only the job policy's status has it.
    pub serving: Option<Box<PolicyStatus>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Available {
    /// What to give to `policy use`.
    pub name: String,
    pub source: String,
    pub hash: Option<String>,
    pub active: bool,
    pub world: Option<World>,
    pub version: Option<String>,
    pub about: Option<String>,
    pub parameters: Vec<Parameter>,
    /// Why the policy cannot be used.
    pub error: Option<String>,
}

/// An entry of the policies' history.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    pub at_s: Time,
    pub world: World,
    pub kind: ChangeKind,
    /// The user who asked, or `None` if the daemon acted by itself.
    pub by: Option<String>,
    /// The policy, or `None` for a refusal and an ejection.
    pub policy: Option<Identity>,
    /// The reason for a refusal, or for a shadow's failure.
    pub reason: Option<String>,
    pub ejection: Option<Ejection>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ShadowStatus {
    #[serde(flatten)]
    pub policy: NamedPolicy,
    pub since_s: Time,
    /// Why the shadow no longer runs.
    pub end_reason: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ShadowReport {
    #[serde(flatten)]
    pub status: ShadowStatus,
    #[serde(flatten)]
    pub findings: Findings,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Findings {
    /// The moments at which either policy would start, stop, resize or throttle a job, since the
    /// active policy last changed.
    pub decisions: u64,
    /// The decisions at which both policies would do the same to the same jobs.
    pub agreed: u64,
    /// The agreed decisions at which the two chose different GPUs.
    pub placed_differently: u64,
    pub invalid_plans: u64,
    pub calls: u64,
    pub total_fuel: u64,
    pub peak_fuel: u64,
    pub total_time_s: Span,
    pub peak_time_s: Span,
    pub fault: Option<Fault>,
    /// The latest warning of each kind that it would have got.
    #[serde(default)]
    pub warnings: Vec<Warning>,
    /// Why its latest training failed.
    pub training_error: Option<String>,
    /// The latest disagreements, oldest first.
    pub disagreements: std::collections::VecDeque<Disagreement>,
}

/// The same one again and again is listed once.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Disagreement {
    pub at_s: Time,
    pub until_s: Time,
    pub times: u64,
    /// The name of the policy that was active.
    pub active: String,
    pub only_active: Vec<Move>,
    pub only_shadow: Vec<Move>,
    /// How many more moves differed than are listed.
    pub unlisted: usize,
    /// Why plans of the shadow's would have been rejected.
    pub invalid: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Move {
    pub job: JobId,
    /// `start`, `restart`, `checkpoint`, `freeze`, `resize` or `throttle`.
    pub action: String,
    /// The whole of it, such as `start job 4 on GPU 0,1`. On a cluster it names the nodes too.
    pub text: String,
    pub reason: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct JournalPlace {
    pub directory: std::path::PathBuf,
    /// Whether calls are being recorded, which is false during a gap.
    pub recording: bool,
}
