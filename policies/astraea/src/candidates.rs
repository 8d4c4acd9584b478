//! The order in which one tenant's jobs compete for GPUs.

use hotberth_sdk::{JobId, Time};

use crate::index::Account;

/// A position among a tenant's jobs: starved jobs come first, then those that have never run, then
/// the rest by ratio.
pub enum Candidates {
    Starved(Option<(Time, JobId)>),
    Newcomers(Option<((), JobId)>),
    /// The jobs that are left, the last one first.
    Listed(Vec<JobId>),
}

impl Default for Candidates {
    fn default() -> Self {
        Self::Starved(None)
    }
}

impl Candidates {
    /// Returns the next job. Ratios are fetched from the host only if the caller reads that far.
    pub fn next(
        &mut self,
        account: &Account,
        is_at_limit: &impl Fn(JobId) -> bool,
    ) -> Option<JobId> {
        match self {
            Self::Starved(last) => match account.starved.after(*last) {
                Some(next) => return Some(last.insert(next).1),
                None => *self = Self::Newcomers(None),
            },
            Self::Newcomers(last) => match account.newcomers.after(*last) {
                Some(next) => return Some(last.insert(next).1),
                None => *self = Self::Listed(account.worth_trying(is_at_limit)),
            },
            Self::Listed(left) => return left.pop(),
        }
        self.next(account, is_at_limit)
    }
}
