//! Whether a GPU can be handed out.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::nvml::Reading;
use super::processes::Process;
use crate::model::Mib;

/// Memory that no process accounts for, and that is still no leak. An H100 shows up to 21 MiB.
const SLACK: Mib = Mib(512);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "health", rename_all = "snake_case")]
pub enum Health {
    Ready,
    Lost {
        reason: String,
    },
    /// By processes that are no job's. They are never signalled.
    Foreign {
        processes: Vec<Stranger>,
    },
    /// A job has ended and its memory has not come back.
    Quarantined {
        held_mib: Option<Mib>,
    },
    /// By Kubernetes, which does not say which GPU of a node.
    Withheld,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stranger {
    pub pid: u32,
    pub memory_mib: Option<Mib>,
}

/// The jobs on a GPU.
pub struct Occupants {
    pub jobs: usize,
    /// None until every one of them has said which processes are its.
    pub pids: Option<BTreeSet<u32>>,
}

/// What must be remembered of one GPU to judge it.
#[derive(Debug, Default)]
pub struct Judge {
    /// Processes of jobs that have left the GPU, for as long as the driver still lists them.
    pub departed: BTreeSet<u32>,
    ignored: BTreeMap<u32, Mib>,
    ignored_leak: Mib,
}

impl Judge {
    pub fn assess(&mut self, reading: &Reading, occupants: &Occupants) -> Health {
        let processes = reading.processes.as_deref().unwrap_or_default();
        let listed = |pid: &u32| processes.iter().any(|process| process.pid == *pid);
        self.departed.retain(listed);
        self.ignored.retain(|pid, _| listed(pid));
        let leak = leak(reading);
        self.ignored_leak = self.ignored_leak.min(leak);

        let (mut strangers, mut lingering) = (Vec::new(), Vec::new());
        for process in processes {
            let is_ours = occupants.pids.as_ref().is_none_or(|pids| pids.contains(&process.pid));
            if let Some(memory) = self.ignored.get_mut(&process.pid) {
                *memory = process.memory.unwrap_or_default();
            } else if self.departed.contains(&process.pid) {
                lingering.push(process.memory);
            // Beside a job, a process that we cannot see is most likely that job under the host's number.
            } else if !is_ours && (occupants.jobs == 0 || Process::read(process.pid).is_some()) {
                strangers.push(Stranger { pid: process.pid, memory_mib: process.memory });
            }
        }
        if !strangers.is_empty() {
            Health::Foreign { processes: strangers }
        } else if !lingering.is_empty() {
            Health::Quarantined { held_mib: lingering.into_iter().sum() }
        } else if occupants.jobs == 0 && leak > self.ignored_leak + SLACK {
            Health::Quarantined { held_mib: Some(leak) }
        } else {
            Health::Ready
        }
    }

    /// Stops counting what holds the GPU now. Whatever comes later counts again.
    pub fn ignore(&mut self, reading: &Reading, health: &Health) {
        if let Health::Foreign { processes } = health {
            self.ignored.extend(processes.iter().map(|process| (process.pid, Mib(0))));
        }
        self.ignored.extend(self.departed.iter().map(|&pid| (pid, Mib(0))));
        self.ignored_leak = Some(leak(reading)).filter(|&leak| leak > SLACK).unwrap_or_default();
    }

    pub fn is_ignored(&self, pid: u32) -> bool {
        self.ignored.contains_key(&pid)
    }

    /// Memory that jobs cannot have although the GPU is handed out.
    pub fn ignored_memory(&self) -> Mib {
        self.ignored.values().copied().sum::<Mib>() + self.ignored_leak
    }
}

/// Zero where it cannot be known.
fn leak(reading: &Reading) -> Mib {
    let accounted: Option<Mib> =
        reading.processes.iter().flatten().map(|process| process.memory).sum();
    reading
        .used
        .zip(accounted)
        .map_or(Mib(0), |(used, accounted)| used - accounted - reading.graphics)
}

impl std::fmt::Display for Health {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let amount = |memory: &Option<Mib>| {
            memory.map_or("memory unknown".into(), |memory| memory.to_string())
        };
        match self {
            Self::Ready => f.write_str("ready"),
            Self::Lost { reason } => write!(f, "lost: {reason}"),
            Self::Foreign { processes } => {
                let each = processes.iter().map(|process| {
                    format!("process {} ({})", process.pid, amount(&process.memory_mib))
                });
                write!(f, "held by {}", each.collect::<Vec<_>>().join(", "))
            }
            Self::Withheld => f.write_str("held by another scheduler's pod, or unhealthy"),
            Self::Quarantined { held_mib } => {
                write!(f, "quarantined until its memory is released ({})", amount(held_mib))
            }
        }
    }
}
