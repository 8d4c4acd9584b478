//! What the three parts share: who is where, what is whose, and how a loan is called in.

use std::cmp::Reverse;

use hotberth_sdk::{Action, Capabilities, Cluster, Job, NodeId, Plan, Round};

use crate::config::Config;
use crate::pools::Pools;
use crate::residents::{Residents, cores_on};

pub struct Site {
    pub config: Config,
    pub residents: Residents,
    pub pools: Pools,
}

impl Site {
    pub fn new(config: Config) -> Self {
        Self { config, residents: Residents::default(), pools: Pools::default() }
    }

    pub fn update(&mut self, round: &Round) {
        self.residents.update(round);
        self.pools.update(&self.config, round);
    }

    /// The cores that CPU jobs could still take on a node without borrowing, if they are free.
    pub fn unborrowed_room(&self, node: NodeId) -> u32 {
        self.pools.cpu_job_cores(node).saturating_sub(self.residents.tally(node).cpu_job_cores)
    }

    /// The jobs on a node that can be stopped now, latest start first. It ends before one that has not
    /// had its minimum run time, since waiting for that costs less than stopping an older one.
    pub fn evictable<'a>(
        &self,
        round: &mut Round<'a>,
        node: NodeId,
        is_guest: impl Fn(&Job) -> bool,
    ) -> Vec<&'a Job> {
        let cluster = round.cluster();
        let guests = self.residents.on(cluster, node).filter(|job| {
            is_guest(job)
                && job.is_running()
                && cluster.stop_mode(job).is_some()
                && !round.has_plan_for(job.id)
        });
        let mut guests: Vec<_> = guests.collect();
        guests.sort_unstable_by_key(|job| Reverse((job.status.since, job.id)));
        if let Some(young) = guests.iter().position(|job| !job.is_past_minimum_run(round.now())) {
            round.wake_at(guests[young].status.stoppable_from);
            guests.truncate(young);
        }
        guests
    }

    /// The CPU jobs that must leave for a node's reserve to be whole again, latest start first.
    pub fn borrowers<'a>(&self, round: &mut Round<'a>, node: NodeId) -> Vec<&'a Job> {
        let held = self.residents.tally(node).cpu_job_cores;
        let mut borrowed = held.saturating_sub(self.pools.cpu_job_cores(node));
        if borrowed == 0 {
            return Vec::new();
        }
        let mut jobs = self.evictable(round, node, |job| job.request.gpus == 0 && job.cpus() > 0);
        jobs.retain(|job| {
            let borrows = borrowed > 0;
            borrowed = borrowed.saturating_sub(cores_on(job, node));
            borrows
        });
        jobs
    }

    /// The borrowers whose leaving frees this many cores; none if all of them would not.
    pub fn reclaim<'a>(
        &self,
        round: &mut Round<'a>,
        node: NodeId,
        mut cores: u32,
    ) -> Option<Vec<&'a Job>> {
        let mut leaving = Vec::new();
        let mut borrowers = None;
        while cores > 0 {
            let job =
                borrowers.get_or_insert_with(|| self.borrowers(round, node).into_iter()).next()?;
            cores = cores.saturating_sub(cores_on(job, node));
            leaving.push(job);
        }
        Some(leaving)
    }

    /// Proposes an action, after the stops that make room for it.
    pub fn propose(
        &mut self,
        round: &mut Round,
        leaving: &[&Job],
        action: Action,
        reason: impl Into<String>,
    ) {
        let (cluster, mut plan) = (round.cluster(), Plan::new(reason));
        for (job, mode) in leaving.iter().filter_map(|job| Some((job, cluster.stop_mode(job)?))) {
            plan = plan.stop(job.id, mode);
            for slot in &job.status.allocation {
                self.residents.amend(slot.node).remove(job, slot.cpus);
            }
        }
        match (cluster.job(action.job()), &action) {
            (Some(job), Action::Start(_, allocation, _)) => {
                allocation
                    .iter()
                    .for_each(|slot| self.residents.amend(slot.node).add(job, slot.cpus));
            }
            (Some(job), &Action::Resize(_, cores)) => {
                for slot in &job.status.allocation {
                    let tally = self.residents.amend(slot.node);
                    tally.remove(job, slot.cpus);
                    tally.add(job, cores);
                }
            }
            _ => {}
        }
        round.propose(plan.and(action));
    }
}

pub fn can(cluster: &Cluster, id: NodeId, capability: Capabilities) -> bool {
    cluster.node(id).capabilities.contains(capability)
}

/// Whether it talks to other nodes, even to those of another scheduler.
pub fn is_distributed(job: &Job) -> bool {
    job.status.allocation.len() > 1 || job.request.attributes.is_set("distributed")
}
