//! Plain data that every other module shares.

mod accounts;
mod amounts;
pub mod attributes;
mod calendar;
mod call;
mod cluster;
mod event;
mod file_pattern;
mod health;
mod ids;
pub(crate) mod input;
mod job;
mod load;
mod memory;
mod plan;
mod policy;
mod profile;
mod program;
mod progress;
pub(crate) mod series;
mod serving;
mod tenant;
pub(crate) mod text;
mod time;
mod warning;

pub use accounts::SavedLedger;
pub use amounts::Amounts;
pub use attributes::Attributes;
pub use calendar::Calendar;
pub use call::{CallRecord, Lookup, Query, QueryResult};
pub use cluster::{Capabilities, Gpu, Node, Rules, Scope};
pub use event::Event;
pub use file_pattern::Placeholders;
pub use health::{ForeignProcess, GpuKind, Health};
pub use ids::{GpuId, JobId, NodeId, ScopeId};
pub use job::{
    Allocation, DEFAULT_GRACE, DEFAULT_TENANT, Interrupt, Job, Outcome, PastJob, Phase,
    PriorityClass, Request, Slot, Status, StopMode, Throttle, gpus_in,
};
pub use load::{Load, Stint};
pub use memory::Mib;
pub use plan::{Action, Decision, Explanation, Plan, Rejection, Term, Violation};
pub use policy::{ChangeKind, Ejection, Fault, FaultKind, Identity, Parameter, World};
pub use profile::{Profile, Reads, Usage};
pub use program::{Input, OsText, Program, Script, variables};
pub use progress::{Epochs, Milestone, Speed};
pub use serving::{DeviceClass, ReplicaState};
pub use tenant::Tenant;
pub use time::{Span, Time};
pub use warning::{Cost, Warning, WarningKind};
