//! What a policy may ask the host during a call.

use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Serialize};

use super::Records;
use crate::model::{JobId, Load, NodeId, PastJob, Profile, Time, Usage};

const HISTORY_PAGE: usize = 1_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Question {
    JobUsage(JobId),
    TenantUsage(String, Time),
    Profile(JobId),
    Load(JobId),
    MemoryTraffic(NodeId),
    /// From a sequence number on.
    History(u64),
    /// Of the policy with this name.
    Blob(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    Usage(Usage),
    Profile(Arc<Profile>),
    Load(Load),
    MemoryTraffic(f64),
    History(Vec<Arc<PastJob>>),
    Blob(Arc<[u8]>),
}

pub type Lookup = (Question, Option<Answer>);

/// The records, or a journal of what they once said.
pub trait Archive: Send + Sync {
    fn answer(&self, now: Time, question: Question) -> Option<Answer>;
}

impl Archive for Records {
    fn answer(&self, now: Time, question: Question) -> Option<Answer> {
        match question {
            Question::JobUsage(job) => self.ledger.job_usage(now, job).map(Answer::Usage),
            Question::TenantUsage(tenant, since) => {
                self.ledger.tenant_usage(now, &tenant, since).map(Answer::Usage)
            }
            Question::Profile(job) => self.profiles.get(&job).cloned().map(Answer::Profile),
            Question::Load(job) => self.loads.get(&job).copied().map(Answer::Load),
            Question::MemoryTraffic(node) => {
                self.memory_traffic.get(&node).copied().map(Answer::MemoryTraffic)
            }
            Question::History(first) => {
                Some(Answer::History(self.history(first).take(HISTORY_PAGE).cloned().collect()))
            }
            Question::Blob(policy) => self.blobs.get(&policy).cloned().map(Answer::Blob),
        }
    }
}

/// Notes what another archive is asked, and what it answers.
pub(super) struct Tap {
    archive: Arc<dyn Archive>,
    lookups: Mutex<Vec<Lookup>>,
}

impl Tap {
    pub fn on(archive: &Arc<dyn Archive>) -> Arc<Self> {
        Arc::new(Self { archive: archive.clone(), lookups: Mutex::default() })
    }

    pub fn take(&self) -> Vec<Lookup> {
        std::mem::take(&mut self.lookups.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Archive for Tap {
    fn answer(&self, now: Time, question: Question) -> Option<Answer> {
        let answer = self.archive.answer(now, question.clone());
        self.lookups
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push((question, answer.clone()));
        answer
    }
}
