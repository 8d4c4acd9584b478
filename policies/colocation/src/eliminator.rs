//! The contention eliminator: restrains CPU jobs that take the memory bandwidth which training needs.
//!
//! A restraint is a throttle, or fewer cores than were asked for. Both show in the cluster, so a fresh
//! instance lifts what an earlier one imposed.

use std::collections::BTreeMap;

use hotberth_sdk::{Action, Capabilities, Cluster, Job, NodeId, Round, Throttle, Time, records};

use crate::allocator::{Allocator, Stage};
use crate::site::{Site, can};
use crate::traffic::capacity;

/// The least that Intel's bandwidth allocation can be set to.
const LEAST_PERCENT: u8 = 10;
const NO_LIMIT: u8 = 100;
/// Restraining a job that takes less of the bandwidth would help nobody.
const NEGLIGIBLE: f64 = 0.02;
/// Quiet checks in a row before a step is undone.
const QUIET_CHECKS: u32 = 3;

/// Where traffic is not measured: the part of its steady utilisation under which a job is disturbed.
const DISTURBED: f64 = 0.9;
/// There, utilisation takes this many checks to show what a step did.
const LAG_CHECKS: u32 = 3;
/// And nothing tells whether undoing one is safe, so that is tried seldom.
const BLIND_QUIET_CHECKS: u32 = 30;

#[derive(Default)]
pub struct Eliminator {
    /// The nodes on which training and CPU jobs meet.
    watched: BTreeMap<NodeId, Watch>,
    due: Option<Time>,
}

struct Watch {
    node: NodeId,
    /// In GB/s, where traffic is measured.
    capacity: Option<f64>,
    quiet_checks: u32,
    checks_to_skip: u32,
}

impl Eliminator {
    pub fn run(&mut self, round: &mut Round, site: &mut Site, allocator: &mut Allocator) {
        let (cluster, now) = (round.cluster(), round.now());
        for node in site.residents.touched() {
            let capacity = capacity(cluster, node);
            let is_watched = site.config.eliminator
                && site.residents.tally(node).trainers > 0
                && site.residents.cpu_jobs(cluster, node).next().is_some()
                && (capacity.is_some()
                    || steady_levels(cluster, site, allocator, node).next().is_some());
            if is_watched {
                let watch = Watch { node, capacity, quiet_checks: 0, checks_to_skip: 0 };
                self.watched.entry(node).or_insert(watch).capacity = capacity;
            } else {
                self.watched.remove(&node);
                release_all(round, site, node);
            }
        }
        if self.due.take_if(|due| *due <= now).is_some() {
            self.watched.values_mut().for_each(|watch| watch.check(round, site, allocator));
        }
        if !self.watched.is_empty() {
            round.wake_at(*self.due.get_or_insert(now + site.config.check));
        }
    }
}

impl Watch {
    fn check(&mut self, round: &mut Round, site: &mut Site, allocator: &mut Allocator) {
        let (cluster, config) = (round.cluster(), &site.config);
        if let Some(left) = self.checks_to_skip.checked_sub(1) {
            self.checks_to_skip = left;
            return;
        }
        let pressure =
            self.capacity.and_then(|all| Some(records::memory_traffic(self.node)? / all));
        let (is_contended, is_quiet, patience) = match pressure {
            Some(pressure) => (pressure >= config.contended, pressure < config.calm, QUIET_CHECKS),
            None => {
                let is_disturbed =
                    steady_levels(cluster, site, allocator, self.node).any(|(job, steady)| {
                        let recent = records::profile(job.id)
                            .and_then(|profile| profile.recent_gpu_utilization);
                        recent.is_some_and(|recent| recent < DISTURBED * steady)
                    });
                (is_disturbed, !is_disturbed, BLIND_QUIET_CHECKS)
            }
        };
        self.quiet_checks = if is_quiet { self.quiet_checks + 1 } else { 0 };
        if is_contended {
            if self.restrain_heaviest(round, site, pressure) {
                site.residents.on(cluster, self.node).for_each(|job| allocator.spoil(job.id));
                self.checks_to_skip = if pressure.is_some() { 0 } else { LAG_CHECKS };
            }
        } else if self.quiet_checks >= patience {
            self.quiet_checks = 0;
            self.ease_one(round, site, pressure);
        }
    }

    /// The part of the bandwidth that a job takes.
    fn weight(&self, job: &Job) -> Option<f64> {
        Some(records::load(job.id).memory_traffic? / self.capacity?)
    }

    /// Halves a job's traffic, or else its cores. Where traffic is unknown, cores stand for it.
    fn restrain_heaviest(&self, round: &mut Round, site: &mut Site, pressure: Option<f64>) -> bool {
        let cluster = round.cluster();
        let jobs =
            site.residents.cpu_jobs(cluster, self.node).filter(|job| !round.has_plan_for(job.id));
        let steps = jobs.filter_map(|job| {
            let (weight, throttle) = (self.weight(job), job.status.throttle);
            let action = if can(cluster, self.node, Capabilities::THROTTLE_MEMORY) {
                let percent =
                    weight.map_or(NO_LIMIT, |weight| (100.0 * weight) as u8).min(throttle.memory);
                let memory = (percent / 2).max(LEAST_PERCENT);
                (memory < percent)
                    .then_some(Action::Throttle(job.id, Throttle { memory, ..throttle }))
            } else {
                let can_shrink = can(cluster, self.node, Capabilities::RESIZE) && job.cpus() > 1;
                can_shrink.then_some(Action::Resize(job.id, job.cpus() / 2))
            };
            let stand_in = f64::from(job.cpus().max(1)) * f64::from(throttle.memory);
            let weight = if pressure.is_some() {
                weight.filter(|&part| part >= NEGLIGIBLE)?
            } else {
                stand_in
            };
            Some((weight, action?))
        });
        let Some((_, action)) = steps.max_by(|a, b| a.0.total_cmp(&b.0)) else { return false };
        let reason = match pressure {
            Some(pressure) => {
                format!("{:.0} % of its node's memory bandwidth is in use", 100.0 * pressure)
            }
            None => "training on its node has slowed down".into(),
        };
        site.propose(round, &[], action, reason);
        true
    }

    /// Undoes one step, which at worst doubles a job's traffic.
    fn ease_one(&self, round: &mut Round, site: &mut Site, pressure: Option<f64>) {
        let action = site.residents.cpu_jobs(round.cluster(), self.node).find_map(|job| {
            let action = eased(round, site, job, self.node, 2)?;
            let predicted = pressure.map(|now| now + self.weight(job).unwrap_or(f64::INFINITY));
            (predicted < Some(site.config.contended)).then_some(action)
        });
        if let Some(action) = action {
            site.propose(round, &[], action, "its node has memory bandwidth to spare");
        }
    }
}

fn release_all(round: &mut Round, site: &mut Site, node: NodeId) {
    for job in site.residents.cpu_jobs(round.cluster(), node).collect::<Vec<_>>() {
        if let Some(action) = eased(round, site, job, node, u32::MAX) {
            site.propose(round, &[], action, "it is in no training's way");
        }
    }
}

/// Gives a restrained job some times what it has, up to what it asked for and without borrowing.
fn eased(round: &Round, site: &Site, job: &Job, node: NodeId, times: u32) -> Option<Action> {
    let (throttle, held) = (job.status.throttle, job.cpus());
    if (throttle.memory == NO_LIMIT && held >= job.request.cpus) || round.has_plan_for(job.id) {
        return None;
    }
    if throttle.memory < NO_LIMIT {
        let memory = u32::from(throttle.memory).saturating_mul(times).min(NO_LIMIT.into()) as u8;
        return Some(Action::Throttle(job.id, Throttle { memory, ..throttle }));
    }
    let room = round.offer(job, node).free_cpus.min(site.unborrowed_room(node));
    let cores = held.saturating_mul(times).min(job.request.cpus).min(held.saturating_add(room));
    (cores > held).then_some(Action::Resize(job.id, cores))
}

/// The jobs on a node that the allocator is done with, and the utilisation that they had then.
fn steady_levels<'a>(
    cluster: &'a Cluster,
    site: &Site,
    allocator: &Allocator,
    node: NodeId,
) -> impl Iterator<Item = (&'a Job, f64)> {
    site.residents.on(cluster, node).filter_map(|job| match allocator.stage(job.id)? {
        Stage::Settled { utilization } => Some((job, utilization)),
        Stage::Unseen | Stage::Searching(_) => None,
    })
}
