//! What a client sends to queue a job, or to change one.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::model::{Interrupt, JobId, Mib, OsText, Script, Span};

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Submission {
    pub command: Vec<OsText>,
    pub directory: OsText,
    #[serde(default)]
    pub environment: Vec<OsText>,
    pub umask: Option<u32>,
    pub log: Option<OsText>,
    pub name: Option<String>,
    pub tenant: Option<String>,
    pub gpus: Option<u32>,
    /// Makes the job elastic, from `gpus` to this many.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_gpus: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority_class: Option<String>,
    #[serde(default)]
    pub cpus: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_mib: Option<Mib>,
    pub gpu_memory_mib: Option<Mib>,
    pub gpu_model: Option<String>,
    #[serde(default)]
    pub gpu_indices: bool,
    pub estimate_s: Option<Span>,
    pub time_limit_s: Option<Span>,
    #[serde(default)]
    pub urgent: bool,
    #[serde(default)]
    pub share: bool,
    pub interrupt: Option<Interrupt>,
    pub signal: Option<String>,
    pub grace_s: Option<Span>,
    #[serde(default)]
    pub attributes: BTreeMap<String, String>,
    /// Jobs that must complete first.
    #[serde(default)]
    pub after: BTreeSet<JobId>,
    /// How many jobs to make, as an array.
    pub array: Option<u32>,
    #[serde(default)]
    pub hold: bool,
    /// What the client will hand to the job's supervisor.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input: Option<crate::model::Input>,
    /// Jobs that must end first, in whatever way.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub after_any: BTreeSet<JobId>,
    /// An index for each job of the array, if they are not to count from 0.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub array_indices: BTreeSet<u32>,
    /// How many jobs of the array may run at once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub array_max_running: Option<u32>,
    /// How often the job is queued again after a failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retries: Option<u32>,
    /// A shell command to run when the job starts or ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub notify: Option<OsText>,
    /// A batch script, which runs in place of the command's first word.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub script: Option<Box<Script>>,
    /// An ended job, whose checkpoint and index in an array the new one takes over.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rerun_of: Option<JobId>,
}

impl Submission {
    /// Returns a submission that leaves out all that it may.
    pub fn new(command: Vec<OsText>, directory: OsText) -> Self {
        Self { command, directory, ..Self::default() }
    }
}

/// What is to change in a job. Whatever is left out stays.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Amendment {
    pub name: Option<String>,
    /// Without `max_gpus`, this also ends a job's being elastic.
    pub gpus: Option<u32>,
    pub max_gpus: Option<u32>,
    pub cpus: Option<u32>,
    pub memory_mib: Option<Mib>,
    pub gpu_memory_mib: Option<Mib>,
    pub gpu_model: Option<String>,
    pub estimate_s: Option<Span>,
    pub time_limit_s: Option<Span>,
    pub interrupt: Option<Interrupt>,
    pub retries: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Receipt {
    /// The id of the first job.
    pub id: JobId,
    pub ids: Vec<JobId>,
    /// For a job that runs another again, whether that one had a checkpoint to hand over.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub has_checkpoint: Option<bool>,
}
