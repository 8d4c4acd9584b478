//! What a guest can call.

use std::sync::Arc;

use wasmtime::Result;

use super::limits::{self, Growth, within};
use super::wit::logging::Level;
use super::wit::records::{CurrentLoad, Measurements, PastJob, Usage};
use super::wit::{base, cluster, decisions, logging, records};
use crate::engine::{Fault, FaultKind, Records};
use crate::model::{JobId, NodeId, Time};
use crate::text::one_line;

const HISTORY_PAGE: usize = 1_000;

/// The host's side of one instance.
#[derive(Default)]
pub struct Host {
    pub policy: String,
    pub growth: Growth,
    pub call: CallState,
    pub probe: Option<Arc<super::Probe>>,
}

/// Lasts for one call.
#[derive(Default)]
pub struct CallState {
    pub now: Time,
    /// None while the policy is being set up.
    pub records: Option<Arc<Records>>,
    pub import_units: usize,
    pub log_lines: usize,
    pub log_bytes: usize,
    pub last_error: Option<String>,
}

impl Host {
    pub fn charge(&mut self, units: usize) -> Result<(), Fault> {
        let left = self.call.import_units.checked_sub(units);
        self.call.import_units = left.unwrap_or(0);
        within(left.is_some(), FaultKind::Imports, || {
            "it asked the host for too much in one call".into()
        })
    }

    pub fn write_log(&mut self, level: Level, message: &str) -> Result<(), Fault> {
        let call = &mut self.call;
        call.log_lines += 1;
        call.log_bytes += message.len();
        within(
            call.log_lines <= limits::LOG_LINES && call.log_bytes <= limits::LOG_BYTES,
            FaultKind::Log,
            || {
                format!(
                    "it flooded the log: one call may write {} lines and {} MiB",
                    limits::LOG_LINES,
                    limits::LOG_BYTES >> 20
                )
            },
        )?;
        let line = || one_line(message.trim_end(), limits::LOG_LINE_CHARS);
        if level == Level::Error {
            call.last_error = Some(line());
        }
        self.probe.iter().for_each(|probe| probe.note_line(line));
        if call.log_lines <= limits::LOG_LINES_SHOWN {
            let policy = self.policy.as_str();
            match level {
                Level::Debug => tracing::debug!(policy, "{}", line()),
                Level::Info => tracing::info!(policy, "{}", line()),
                Level::Warn | Level::Error => tracing::warn!(policy, "{}", line()),
            }
        }
        Ok(())
    }

    fn look_up<T>(&mut self, find: impl FnOnce(&Records, Time) -> Option<T>) -> Result<Option<T>> {
        self.charge(1)?;
        Ok(self.call.records.as_deref().and_then(|records| find(records, self.call.now)))
    }
}

impl base::Host for Host {}
impl cluster::Host for Host {}
impl decisions::Host for Host {}

impl logging::Host for Host {
    fn log(&mut self, level: Level, message: String) -> Result<()> {
        Ok(self.write_log(level, &message)?)
    }
}

impl records::Host for Host {
    fn job_usage(&mut self, job: u64) -> Result<Option<Usage>> {
        self.look_up(|records, now| records.ledger.job_usage(now, JobId(job)).map(Into::into))
    }

    fn tenant_usage(&mut self, tenant: String, since: u64) -> Result<Option<Usage>> {
        self.charge(tenant.len() >> 12)?;
        self.look_up(|records, now| {
            records.ledger.tenant_usage(now, &tenant, Time(since)).map(Into::into)
        })
    }

    fn profile(&mut self, job: u64) -> Result<Option<Measurements>> {
        self.look_up(|records, _| {
            records.profiles.get(&JobId(job)).map(|profile| profile.as_ref().into())
        })
    }

    fn load(&mut self, job: u64) -> Result<CurrentLoad> {
        let load = self.look_up(|records, _| records.loads.get(&JobId(job)).copied())?;
        Ok(load.unwrap_or_default().into())
    }

    fn memory_traffic(&mut self, node: u32) -> Result<Option<f64>> {
        self.look_up(|records, _| records.memory_traffic.get(&NodeId(node)).copied())
    }

    fn history(&mut self, first: u64) -> Result<Vec<PastJob>> {
        let page = self.look_up(|records, _| {
            Some(records.history(first).take(HISTORY_PAGE).map(Into::into).collect())
        })?;
        let page: Vec<PastJob> = page.unwrap_or_default();
        self.charge(page.len())?;
        Ok(page)
    }

    fn blob(&mut self) -> Result<Option<Vec<u8>>> {
        let blob =
            self.call.records.as_ref().and_then(|records| records.blobs.get(&self.policy)).cloned();
        self.charge(1 + blob.as_ref().map_or(0, |blob| blob.len() >> 12))?;
        Ok(blob.map(|blob| blob.to_vec()))
    }
}
