//! The JSON that is stored besides jobs' records. Later releases must read it, so fields may only be
//! added. The API has types of its own, which can change without a migration.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::api::{Change, Drain};
use crate::model::{ChangeKind, Ejection, Identity, Time, World};
use crate::sandbox::Setting;

/// How to load a policy again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredPolicy {
    pub world: World,
    pub hash: String,
    /// The policy's file or `oci://` reference, or `None` for a bundled one.
    pub path: Option<PathBuf>,
    pub settings: Vec<Setting>,
    pub since: Time,
    pub is_shadow: bool,
}

/// A change in a tenant's weight.
#[derive(Serialize, Deserialize)]
pub struct WeightChange {
    pub at: Time,
    pub tenant: String,
    pub weight: f64,
}

/// An entry of the policies' history.
#[derive(Serialize, Deserialize)]
pub struct StoredChange {
    at_s: Time,
    world: World,
    kind: ChangeKind,
    by: Option<String>,
    policy: Option<Identity>,
    reason: Option<String>,
    ejection: Option<Ejection>,
}

impl From<Change> for StoredChange {
    fn from(Change { at_s, world, kind, by, policy, reason, ejection }: Change) -> Self {
        Self { at_s, world, kind, by, policy, reason, ejection }
    }
}

impl From<StoredChange> for Change {
    fn from(stored: StoredChange) -> Self {
        let StoredChange { at_s, world, kind, by, policy, reason, ejection } = stored;
        Self { at_s, world, kind, by, policy, reason, ejection }
    }
}

/// A drain of a GPU, or of the node.
#[derive(Serialize, Deserialize)]
pub struct StoredDrain {
    by: String,
    since_s: Time,
    reason: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    at_s: Option<Time>,
    #[serde(default)]
    preempt: bool,
}

impl From<Drain> for StoredDrain {
    fn from(Drain { by, since_s, reason, at_s, preempt }: Drain) -> Self {
        Self { by, since_s, reason, at_s, preempt }
    }
}

impl From<StoredDrain> for Drain {
    fn from(StoredDrain { by, since_s, reason, at_s, preempt }: StoredDrain) -> Self {
        Self { by, since_s, reason, at_s, preempt }
    }
}
