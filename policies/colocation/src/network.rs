//! The other half of the contention eliminator: beside distributed training, CPU jobs split a fixed
//! part of the network between them.

use hotberth_sdk::{Action, Capabilities, Round, Throttle};

use crate::site::{Site, can, is_distributed};

pub fn split(round: &mut Round, site: &mut Site) {
    let cluster = round.cluster();
    for node in site.residents.touched() {
        if !can(cluster, node, Capabilities::THROTTLE_NETWORK) {
            continue;
        }
        let is_needed = site.config.eliminator
            && site.config.network_percent < 100
            && site
                .residents
                .on(cluster, node)
                .any(|job| job.request.gpus > 0 && is_distributed(job));
        let jobs: Vec<_> = site.residents.cpu_jobs(cluster, node).collect();
        let (network, reason) = if is_needed {
            let each = usize::from(site.config.network_percent) / jobs.len().max(1);
            (each.max(1) as u8, "distributed training on its node needs the network")
        } else {
            (100, "no training on its node needs the network")
        };
        for job in jobs {
            // A job that has another plan will touch its node again.
            if job.status.throttle.network != network && !round.has_plan_for(job.id) {
                let throttle = Throttle { network, ..job.status.throttle };
                site.propose(round, &[], Action::Throttle(job.id, throttle), reason);
            }
        }
    }
}
