//! The multi-array scheduler: three queues, in each of which the tenant that holds least goes first.

use hotberth_sdk::{Action, Embargo, Holding, Job, NoRoom, Offer, Round, Turn, Turns};

use crate::allocator::Allocator;
use crate::config::Config;
use crate::placement::{self, Choice};
use crate::site::Site;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Array {
    Cpu,
    Small,
    Large,
}

impl Array {
    /// Without arrays, all jobs are in the one for small jobs.
    pub fn of(config: &Config, job: &Job) -> Self {
        match job.request.gpus {
            0 if config.arrays => Self::Cpu,
            gpus if config.arrays && gpus >= config.large => Self::Large,
            _ => Self::Small,
        }
    }
}

/// Indexed by [`Array`].
#[derive(Default)]
pub struct Arrays([Turns; 3]);

/// What waiting GPU jobs keep from the arrays that come after theirs.
#[derive(Default)]
struct Claims {
    nodes: Embargo,
    /// Where they lack only cores, which CPU jobs may then not borrow, and at last not take at all.
    loans: Embargo,
    cores: Embargo,
}

impl Arrays {
    pub fn turns(&self, array: Array) -> &Turns {
        &self.0[array as usize]
    }

    pub fn run(&mut self, round: &mut Round, site: &mut Site, allocator: &Allocator) {
        for array in [Array::Cpu, Array::Small, Array::Large] {
            self.0[array as usize].update(round, |job| Array::of(&site.config, job) == array);
        }
        let [large, small] =
            [Array::Large, Array::Small].map(|array| self.turns(array).total().gpus);
        site.pools.count_demand(round.now(), large, small);

        let (mut claims, mut order) = (Claims::default(), [Array::Large, Array::Small]);
        order.sort_by_key(|&array| self.turns(array).oldest());
        for array in order {
            let (mut embargo, is_fair) = (claims.nodes.clone(), site.config.arrays);
            let share = |held: Holding| if is_fair { held.gpus as f64 } else { 0.0 };
            self.0[array as usize].walk(round, share, |round, job| {
                let choice = match job.request.gpus {
                    0 => placement::for_cpu_job(round, site, job, &embargo, &claims.loans),
                    _ => {
                        let cores = allocator.first_cores(&site.config, job);
                        placement::for_training(round, site, job, cores, &embargo)
                    }
                };
                if matches!(choice, Err(NoRoom::Busy)) {
                    claims.add(round, site, job, array);
                }
                follow(round, site, job, choice, &mut embargo)
            });
        }
        let Claims { loans, cores: mut embargo, .. } = claims;
        self.0[Array::Cpu as usize].walk(
            round,
            |held| held.cpus as f64,
            |round, job| {
                let choice = placement::for_cpu_job(round, site, job, &embargo, &loans);
                follow(round, site, job, choice, &mut embargo)
            },
        );
    }
}

impl Claims {
    fn add(&mut self, round: &Round, site: &Site, job: &Job, array: Array) {
        let nodes = round.usable_nodes(job);
        let offers = || nodes.iter().map(|&node| round.offer(job, node));
        let (gpus, cpus) = (job.request.gpus, job.request.cpus);
        // Draining more nodes than it needs would idle them for as long as their longest jobs run.
        let nearest = offers()
            .filter(|offer| offer.ready_gpus >= gpus && offer.all_cpus >= cpus)
            .max_by_key(|offer| (offer.free_gpus.min(gpus), offer.free_cpus));
        let is_overdue = round.now() - job.status.since >= site.config.patience;
        for Offer { node, ready_gpus, free_gpus, .. } in offers() {
            let is_drained = is_overdue && nearest.is_none_or(|nearest| nearest.node == node);
            if is_drained || site.pools.is_for_large_jobs(node) == (array == Array::Large) {
                self.nodes.close(node);
            }
            if free_gpus >= gpus.min(ready_gpus) {
                self.loans.close(node);
                if is_drained {
                    self.cores.close(node);
                }
            }
        }
    }
}

fn follow(
    round: &mut Round,
    site: &mut Site,
    job: &Job,
    choice: Result<Choice, NoRoom>,
    embargo: &mut Embargo,
) -> Turn {
    match choice {
        Ok(Choice { allocation, leaving, reason }) => {
            let cores = allocation.iter().fold(0, |sum, slot| slot.cpus.saturating_add(sum));
            site.propose(round, &leaving, Action::Start(job.id, allocation, None), reason);
            Turn::Started(cores)
        }
        Err(NoRoom::Busy) if placement::needs_a_loan(round, site, job, embargo) => embargo.block(
            round,
            job,
            "the free room is another array's; with --interrupt it could borrow that",
        ),
        Err(no_room) => embargo.wait(round, job, no_room),
    }
}
