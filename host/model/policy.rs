//! What a policy is, and the ways in which one can fail.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Time;

/// What a policy schedules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum World {
    Job,
    Serving,
}

impl fmt::Display for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Job => "job",
            Self::Serving => "serving",
        })
    }
}

/// Identifies a component together with its parameters.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub name: String,
    pub version: String,
    /// The SHA-256 of the component.
    pub hash: String,
    /// Every parameter, defaults included.
    pub parameters: BTreeMap<String, String>,
    pub parameters_hash: String,
}

/// A declared parameter, in the form that is shown to people.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Parameter {
    pub name: String,
    pub about: String,
    pub default: String,
    /// What may be written, in words.
    pub accepts: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FaultKind {
    Trap,
    Fuel,
    Deadline,
    Stack,
    Memory,
    Output,
    Log,
    Imports,
    InvalidPlans,
    Stall,
    /// It went far over a budget for its use over time.
    Budget,
}

/// Why a policy cannot go on.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{reason}")]
pub struct Fault {
    pub kind: FaultKind,
    pub reason: String,
    /// The guest's frames, innermost first.
    pub backtrace: Vec<String>,
}

impl Fault {
    pub fn new(kind: FaultKind, reason: impl Into<String>) -> Self {
        Self { kind, reason: reason.into(), backtrace: Vec::new() }
    }
}

/// The record of a policy that was removed because it failed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ejection {
    #[serde(rename = "at_s")]
    pub at: Time,
    pub name: String,
    pub hash: String,
    #[serde(flatten)]
    pub fault: Fault,
    /// The name of the policy that took over.
    pub successor: String,
}

/// What an entry of the policies' history is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    /// The policy was installed when the daemon started, or first served a model.
    Started,
    Used,
    RolledBack,
    /// The policy's file changed.
    Reloaded,
    Promoted,
    Shadowed,
    Unshadowed,
    Refused,
    Ejected,
}
