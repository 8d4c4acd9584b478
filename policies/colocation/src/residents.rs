//! Which jobs are on each node.

use std::collections::{BTreeMap, BTreeSet};

use hotberth_sdk::{Cluster, Job, JobId, NodeId, Round};

#[derive(Default)]
pub struct Residents {
    nodes: Vec<(Vec<JobId>, Tally)>,
    places: BTreeMap<JobId, Vec<NodeId>>,
    /// The nodes on which something has changed in this round.
    touched: BTreeSet<NodeId>,
    /// Those whose tallies allow for plans, which the host may yet reject.
    amended: BTreeSet<NodeId>,
}

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub trainers: u32,
    /// Held by jobs without GPUs.
    pub cpu_job_cores: u32,
}

impl Residents {
    pub fn update(&mut self, round: &Round) {
        let cluster = round.cluster();
        self.touched = std::mem::take(&mut self.amended);
        if round.layout_changed() {
            self.nodes.resize_with(cluster.nodes().len(), Default::default);
            self.touched.extend(cluster.nodes().iter().map(|node| node.id));
        }
        for &id in round.changed_jobs() {
            for node in self.places.remove(&id).into_iter().flatten() {
                self.nodes[node.index()].0.retain(|&other| other != id);
                self.touched.insert(node);
            }
            let Some(job) = cluster.job(id).filter(|job| job.holds_resources()) else { continue };
            let nodes: Vec<NodeId> = job.status.allocation.iter().map(|slot| slot.node).collect();
            nodes.iter().for_each(|node| self.nodes[node.index()].0.push(id));
            self.touched.extend(&nodes);
            self.places.insert(id, nodes);
        }
        for &node in &self.touched {
            let mut tally = Tally::default();
            self.on(cluster, node).for_each(|job| tally.add(job, cores_on(job, node)));
            self.nodes[node.index()].1 = tally;
        }
    }

    /// Running and reserved jobs, as the host last reported them.
    pub fn on<'a>(&self, cluster: &'a Cluster, node: NodeId) -> impl Iterator<Item = &'a Job> {
        self.nodes[node.index()].0.iter().filter_map(|&id| cluster.job(id))
    }

    /// The running jobs without GPUs that are on this node alone.
    pub fn cpu_jobs<'a>(
        &self,
        cluster: &'a Cluster,
        node: NodeId,
    ) -> impl Iterator<Item = &'a Job> {
        self.on(cluster, node).filter(|job| {
            job.request.gpus == 0 && job.is_running() && job.status.allocation.len() == 1
        })
    }

    /// With this round's plans.
    pub fn tally(&self, node: NodeId) -> Tally {
        self.nodes[node.index()].1
    }

    /// For noting what a plan does.
    pub fn amend(&mut self, node: NodeId) -> &mut Tally {
        self.touch(node);
        self.amended.insert(node);
        &mut self.nodes[node.index()].1
    }

    pub fn touch(&mut self, node: NodeId) {
        self.touched.insert(node);
    }

    pub fn touched(&self) -> Vec<NodeId> {
        self.touched.iter().copied().collect()
    }
}

impl Tally {
    pub fn add(&mut self, job: &Job, cores: u32) {
        match job.request.gpus {
            0 => self.cpu_job_cores = self.cpu_job_cores.saturating_add(cores),
            _ => self.trainers += 1,
        }
    }

    pub fn remove(&mut self, job: &Job, cores: u32) {
        match job.request.gpus {
            0 => self.cpu_job_cores = self.cpu_job_cores.saturating_sub(cores),
            _ => self.trainers = self.trainers.saturating_sub(1),
        }
    }
}

pub fn cores_on(job: &Job, node: NodeId) -> u32 {
    job.status.allocation.iter().find(|slot| slot.node == node).map_or(0, |slot| slot.cpus)
}
