//! What the host remembers for policies, whichever is active.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::Ledger;
use crate::model::{JobId, Load, NodeId, PastJob, Profile};

/// How many ended jobs policies can look back on.
pub const HISTORY_KEPT: usize = 100_000;

/// Shared with instances on other threads, and copied if it must change meanwhile.
#[derive(Clone, Debug, Default)]
pub struct Records {
    pub ledger: Ledger,
    /// Of active jobs.
    pub profiles: BTreeMap<JobId, Arc<Profile>>,
    /// Of running jobs.
    pub loads: BTreeMap<JobId, Load>,
    /// In GB/s, of the nodes that have measured it.
    pub memory_traffic: BTreeMap<NodeId, f64>,
    /// By policy name.
    pub blobs: BTreeMap<String, Arc<[u8]>>,
    history: VecDeque<Arc<PastJob>>,
}

impl Records {
    /// Ended jobs from a sequence number on, oldest first.
    pub fn history(&self, first: u64) -> impl Iterator<Item = &Arc<PastJob>> {
        let start = self.history.partition_point(|past| past.sequence < first);
        self.history.range(start..)
    }

    pub fn next_sequence(&self) -> u64 {
        self.history.back().map_or(0, |last| last.sequence + 1)
    }

    /// In order of sequence number.
    pub fn remember(&mut self, past: Arc<PastJob>) {
        if self.history.len() == HISTORY_KEPT {
            self.history.pop_front();
        }
        self.history.push_back(past);
    }
}
