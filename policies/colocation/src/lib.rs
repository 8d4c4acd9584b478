//! SODA (Zhao et al., IEEE TC 2023): training and CPU jobs on the same nodes.
//!
//! The [`allocator`] finds the cores that each training job needs, the [`arrays`] keep cores and
//! nodes for those who need them and lend them out meanwhile, and the [`eliminator`] keeps CPU jobs
//! from taking the bandwidth of training.

mod allocator;
mod arrays;
mod config;
mod eliminator;
mod history;
mod network;
mod placement;
mod pools;
mod residents;
mod site;
mod traffic;

use allocator::Allocator;
use arrays::{Array, Arrays};
use config::Config;
use eliminator::Eliminator;
use hotberth_sdk::{Cluster, Description, Explanation, Job, Policy, Round, Settings, records};
use site::Site;

/// See the module's description.
pub struct Colocation {
    site: Site,
    allocator: Allocator,
    arrays: Arrays,
    eliminator: Eliminator,
}

impl Policy for Colocation {
    fn describe() -> Description {
        Config::declare(hotberth_sdk::description!())
    }

    fn new(settings: &Settings) -> Result<Self, String> {
        Ok(Self {
            site: Site::new(Config::read(settings)?),
            allocator: Allocator::default(),
            arrays: Arrays::default(),
            eliminator: Eliminator::default(),
        })
    }

    fn decide(&mut self, round: &mut Round) {
        let Self { site, allocator, arrays, eliminator } = self;
        site.update(round);
        if site.config.allocator {
            allocator.run(round, site);
        }
        arrays.run(round, site, allocator);
        eliminator.run(round, site, allocator);
        network::split(round, site);
    }

    fn explain(&self, cluster: &Cluster, job: &Job) -> Option<Explanation> {
        Some(if job.is_waiting() {
            self.explain_wait(job)
        } else {
            self.explain_cores(cluster, job)
        })
    }
}

impl Colocation {
    fn explain_wait(&self, job: &Job) -> Explanation {
        let (config, array) = (&self.site.config, Array::of(&self.site.config, job));
        let turns = self.arrays.turns(array);
        let held = turns.holding(&job.request.tenant);
        let summary = match array {
            _ if !config.arrays => "jobs start in the order they were submitted",
            Array::Cpu => "of the CPU jobs, those of the tenant that holds fewest cores go first",
            Array::Small => {
                "of the small jobs, those of the tenant that holds fewest GPUs go first"
            }
            Array::Large => {
                "of the large jobs, those of the tenant that holds fewest GPUs go first"
            }
        };
        let cores = self.allocator.first_cores(config, job);
        Explanation::new(summary)
            .term("tenant's GPUs in this array", held.gpus as f64)
            .term("tenant's cores in this array", held.cpus as f64)
            .term("tenant's jobs ahead", turns.ahead_of(job.id).unwrap_or(0) as f64)
            .term("cores to start with", f64::from(cores.unwrap_or(job.request.cpus)))
    }

    fn explain_cores(&self, cluster: &Cluster, job: &Job) -> Explanation {
        let summary = match job.request.gpus {
            0 => "it may be restrained for training on its node, and stopped if it borrows cores",
            _ if self.allocator.stage(job.id).is_some() => {
                "it gets the fewest cores that keep its GPUs busy"
            }
            _ => "it keeps the cores that it has",
        };
        let (load, node) =
            (records::load(job.id), job.status.allocation.first().map(|slot| slot.node));
        Explanation::new(summary)
            .term("cores asked for", f64::from(job.request.cpus))
            .term("cores held", f64::from(job.cpus()))
            .term("GPU utilisation with those", load.stint.map(|stint| stint.gpu_utilization))
            .term("memory traffic in GB/s", load.memory_traffic)
            .term(
                "part of its node's bandwidth in use",
                node.and_then(|node| traffic::pressure(cluster, node)),
            )
    }
}

hotberth_sdk::export_policy!(Colocation);
