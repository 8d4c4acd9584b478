//! What one leader leaves for the next. Later releases must read this, so fields may only be added.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::sync::Arc;

use anyhow::{Result, bail};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde::{Deserialize, Serialize};

use crate::backends::kubernetes::objects::{Lineage, Uid};
use crate::control::record::{Progress, Record};
use crate::control::store::StoredChange;
use crate::model::{JobId, Request, SavedLedger, Span, Time};
use crate::sandbox::Setting;

/// A ConfigMap holds 1 MiB.
const MAX_BYTES: usize = 1_000_000;
/// About what a job takes once it is compressed.
const JOB_BYTES: usize = 100;

#[derive(Serialize, Deserialize)]
pub struct Saved {
    pub at: Time,
    /// No job has had a higher id.
    pub last_id: JobId,
    /// The policy that was configured, and the one that was active if that was another.
    pub configured: PolicyChoice,
    pub chosen: Option<PolicyChoice>,
    /// The latest changes of policy, oldest first.
    pub changes: Vec<StoredChange>,
    pub accounts: SavedLedger,
    /// Each policy's blob, in hexadecimal.
    pub blobs: BTreeMap<String, String>,
    /// The jobs, in order of id and in the order in which they ended.
    pub active: Vec<ActiveJob>,
    pub ended: Vec<SavedRecord>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct PolicyChoice {
    /// The policy's name, path or reference.
    pub name: String,
    pub settings: Vec<Setting>,
}

#[derive(Serialize, Deserialize)]
pub struct ActiveJob {
    pub record: SavedRecord,
    pub lineage: Lineage,
    pub pods: Vec<Uid>,
    pub size: u32,
    pub succeeded: u32,
    pub is_declared: bool,
    /// Until when it waits for new pods, if it has been evicted.
    pub awaited_until: Option<Time>,
    /// How long it has held its GPUs, and the GPU-seconds that it has deserved.
    pub balance: Option<(Span, f64)>,
}

#[derive(Serialize, Deserialize)]
pub struct SavedRecord {
    id: JobId,
    submitted: Time,
    request: Arc<Request>,
    progress: Progress,
}

impl From<Record> for SavedRecord {
    fn from(Record { id, submitted, request, progress, .. }: Record) -> Self {
        Self { id, submitted, request, progress }
    }
}

impl From<SavedRecord> for Record {
    fn from(SavedRecord { id, submitted, request, progress }: SavedRecord) -> Self {
        Self { id, owner: 0, submitted, request, progress }
    }
}

impl Saved {
    /// Returns gzipped JSON, and what had to be left out for that to fit.
    pub fn encode(mut self) -> Result<(Vec<u8>, Vec<&'static str>)> {
        let mut left_out = Vec::new();
        loop {
            let mut encoder = GzEncoder::new(Vec::new(), Compression::new(3));
            encoder.write_all(&serde_json::to_vec(&self)?)?;
            let bytes = encoder.finish()?;
            if bytes.len() <= MAX_BYTES {
                return Ok((bytes, left_out));
            }
            match self.shrink() {
                Some(part) if left_out.contains(&part) => {}
                Some(part) => left_out.push(part),
                None => bail!("the accounts alone are too large for a ConfigMap"),
            }
        }
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let mut text = Vec::new();
        GzDecoder::new(bytes).read_to_end(&mut text)?;
        Ok(serde_json::from_slice(&text)?)
    }

    /// Drops what is least missed, and names it.
    fn shrink(&mut self) -> Option<&'static str> {
        let outweighs_jobs =
            |bytes| self.ended.is_empty() && bytes >= self.active.len() * JOB_BYTES;
        let largest = self.blobs.iter().max_by_key(|(_, blob)| blob.len());
        match largest.map(|(name, blob)| (name.clone(), blob.len() / 2)) {
            Some((name, bytes)) if bytes > MAX_BYTES / 2 || outweighs_jobs(bytes) => {
                self.blobs.remove(&name);
                Some("a policy's blob")
            }
            _ if !self.ended.is_empty() => {
                self.ended.clear();
                Some("the ended jobs")
            }
            _ if !self.active.is_empty() => {
                self.active.truncate(self.active.len() / 2);
                Some("the youngest jobs")
            }
            _ => None,
        }
    }
}
