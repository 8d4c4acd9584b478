//! What clients ask about jobs and GPUs. Whether they may has been settled before.

use std::sync::Arc;

use anyhow::Context;
use tokio::sync::oneshot;

use super::{Asset, Scheduler};
use crate::api::{self, State};
use crate::daemon::record::{Progress, Record};
use crate::daemon::serving::definition::Definition;
use crate::engine::{Briefing, Policy, Refusal};
use crate::model::{JobId, NodeId, Request};
use crate::node::account::Account;
use crate::node::device::{Device, Kind};
use crate::node::protocol::Program;
use crate::node::sampler::GpuState;

#[derive(Debug, thiserror::Error)]
pub enum SubmitError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(
        "the job was not accepted, because it cannot be stored ({0}); check the disk of the daemon's state directory"
    )]
    NotStored(anyhow::Error),
}

impl Scheduler {
    /// The job is durable when this returns.
    pub fn submit(
        &mut self,
        account: &Account,
        request: Request,
        program: &Program,
    ) -> Result<JobId, SubmitError> {
        self.engine.admit(&request)?;
        let (submitted, request) = (self.engine.now(), Arc::new(request));
        let id = self
            .store
            .insert(submitted, account, &request, program)
            .map_err(SubmitError::NotStored)?;
        tracing::info!(job = %id, user = account.name, gpus = request.gpus, "submitted");
        self.jobs.insert(
            id,
            Record {
                id,
                owner: account.uid,
                submitted,
                request: request.clone(),
                progress: Progress::default(),
            },
        );
        self.engine.submit(id, request)?;
        Ok(id)
    }

    /// Fails if the cancellation has taken effect but a crash would undo it.
    pub fn cancel(&mut self, job: JobId) -> Result<(), String> {
        self.engine.cancel(job);
        self.follow_effects();
        self.save()
    }

    /// Durable when this returns.
    pub fn store_services(
        &mut self,
        added: &[Definition],
        removed: &[String],
    ) -> anyhow::Result<()> {
        self.store
            .change_services(added, removed)
            .context("the change cannot be stored; check the disk of the daemon's state directory")
    }

    /// None if the job is not active.
    pub fn await_end(&mut self, job: JobId) -> Option<oneshot::Receiver<()>> {
        self.engine.job(job)?;
        let (waiter, ended) = oneshot::channel();
        let waiters = self.waiters.entry(job).or_default();
        waiters.retain(|waiter| !waiter.is_closed());
        waiters.push(waiter);
        Some(ended)
    }

    /// With its owner. None if only the database has it, or nobody.
    pub fn job(&self, id: JobId) -> Option<(u32, api::Job)> {
        self.jobs.get(&id).map(|record| (record.owner, self.view(record)))
    }

    /// Every job that is active, or has ended and is not yet stored so.
    pub fn jobs(&self) -> Vec<api::Job> {
        self.jobs.values().map(|record| self.view(record)).collect()
    }

    fn view(&self, record: &Record) -> api::Job {
        let mut view = record.view(self.engine.now());
        match view.state {
            State::Waiting => {
                let reasons = [self.engine.waiting_reason(record.id), view.reason.as_deref()];
                view.reason = Some(reasons.into_iter().flatten().collect::<Vec<_>>().join("; "))
                    .filter(|reason| !reason.is_empty());
            }
            State::Running
                if !self.lines.contains_key(&record.id) && self.unsaved.failure.is_some() =>
            {
                view.reason = self
                    .unsaved
                    .failure
                    .as_ref()
                    .map(|failure| format!("its launch waits: {failure}"));
            }
            _ => {}
        }
        view.devices = record.open_run().map(|_| self.gpus_of(record)).unwrap_or_default();
        view
    }

    /// What it takes to have the active policy explain itself elsewhere.
    pub fn hearing(&self) -> Option<(Arc<dyn Policy>, Briefing)> {
        self.engine.active_policy().map(|policy| (policy.clone(), self.engine.briefing()))
    }

    pub fn node(&self) -> api::Node {
        let node = self.engine.cluster().node(NodeId(0));
        api::Node {
            name: node.name.clone(),
            cpus: node.cpus,
            capabilities: node.capabilities,
            cpusets: self.has_cpusets,
            mem_bw_gbs: self.config.mem_bw_gbs,
            memory_traffic_gbs: self.engine.records().memory_traffic.get(&node.id).copied(),
            network_interface: self.config.network_interface.clone(),
        }
    }

    pub fn gpus(&self) -> Vec<api::Gpu> {
        let describe = |(index, (device, state)): (usize, &(Device, GpuState))| {
            let holds_it = |record: &&Record| {
                record.open_run().is_some_and(|run| run.gpu_uuids.contains(&device.uuid))
            };
            api::Gpu {
                index,
                uuid: device.uuid.clone(),
                kind: device.kind,
                is_virtual: device.kind == Kind::Virtual,
                model: device.model.clone(),
                memory_mib: device.memory,
                used_mib: state.used,
                gpu_percent: state.percent,
                health: state.health.clone(),
                serving: self.lending.is_claimed(Asset::Gpu(index)),
                jobs: self
                    .lines
                    .keys()
                    .filter_map(|id| self.jobs.get(id))
                    .filter(holds_it)
                    .map(|record| record.id)
                    .collect(),
            }
        };
        self.gpus.iter().enumerate().map(describe).collect()
    }
}
