//! The ratios by which tenants and jobs take their turns.

use std::cmp::Ordering;

use hotberth_sdk::{JobId, Time, records};

use crate::books::Account;
use crate::config::Config;

/// GPU time received over deserved. A new job's is 0.
pub fn job_ratio(job: JobId) -> f64 {
    let usage = records::job_usage(job).filter(|usage| usage.deserved > 0.0);
    usage.map_or(0.0, |usage| usage.received / usage.deserved)
}

/// A tenant's claim to the next GPUs.
pub struct Standing {
    pub holds: f64,
    quota: f64,
    /// In whole GPUs, or on a small cluster the floor would outweigh the weights.
    floor: f64,
    lease_s: f64,
    /// GPU-seconds from the start of the window until one lease from now. The quota counts whether or
    /// not there was demand, so an idle tenant builds credit.
    used: f64,
    entitled: f64,
}

impl Standing {
    pub fn of(config: &Config, account: &Account, now: Time) -> Self {
        let usage = records::tenant_usage(&account.name, now - config.window);
        let (used, entitled) = usage.map_or((0.0, 0.0), |usage| (usage.received, usage.entitled));
        let lease_s = config.lease.as_secs_f64();
        Self {
            holds: account.held_gpus(),
            quota: account.quota,
            floor: (config.floor * account.quota).floor(),
            lease_s,
            used: used + account.promised(now, config.lease),
            entitled: entitled + account.quota * lease_s,
        }
    }

    pub fn ratio(&self) -> f64 {
        self.used / self.entitled.max(f64::MIN_POSITIVE)
    }

    pub fn is_under_floor(&self) -> bool {
        self.holds < self.floor
    }

    pub fn grant(&mut self, gpus: u32) {
        self.holds += f64::from(gpus);
        self.used += f64::from(gpus) * self.lease_s;
    }

    /// The one to go first is the lesser.
    pub fn compare(&self, other: &Self) -> Ordering {
        let part_held = |standing: &Self| match standing.is_under_floor() {
            true => standing.holds / standing.quota,
            false => f64::INFINITY,
        };
        part_held(self)
            .total_cmp(&part_held(other))
            .then_with(|| self.ratio().total_cmp(&other.ratio()))
    }

    pub fn precedes(&self, other: &Self) -> bool {
        self.compare(other).is_lt()
    }
}
