//! Enforces fairness by comparing what each tenant holds with what it deserves.

use std::collections::BTreeMap;

use hotberth_sdk::{Backlog, Cluster, Job, JobId, JobMap, Round, Span, Time, records};

use crate::config::Config;
use crate::rank::Rank;

/// How long a tenant's ratio is cached.
const RATIO_TTL: Span = Span::from_secs(60);
/// Up to this ratio, a tenant has received no more than it deserved, allowing for rounding.
const FAIR_RATIO: f64 = 1.001;
/// Above this ratio, a tenant has received more than it deserved. The gap keeps two tenants from
/// taking GPUs back and forth.
const SURPLUS_RATIO: f64 = 1.05;

/// An index into [`Shares::accounts`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AccountId(usize);

#[derive(Default)]
pub struct Shares {
    accounts: Vec<Account>,
    ids: BTreeMap<String, AccountId>,
    entries: JobMap<(AccountId, Entry)>,
    stale_from: Time,
    /// The number of GPUs in the cluster.
    pub gpus: f64,
}

#[derive(Default)]
pub struct Account {
    name: String,
    /// The tenant's quota, in GPUs.
    pub quota: f64,
    pub held: f64,
    /// The GPUs that this round's plans add to `held`.
    planned: f64,
    /// The GPU time received within the window, divided by what was deserved.
    pub ratio: f64,
    pub waiting: Backlog<Rank>,
}

#[derive(Clone, Copy)]
enum Entry {
    Waiting(Rank),
    Holding { gpus: u32 },
}

impl Shares {
    pub fn begin(&mut self, round: &Round) {
        if round.has_general_news() {
            self.update_quotas(round.cluster());
            self.accounts.iter_mut().for_each(|account| account.waiting.update(round));
        }
        self.accounts.iter_mut().for_each(|account| account.planned = 0.0);
    }

    fn update_quotas(&mut self, cluster: &Cluster) {
        self.gpus = cluster.nodes().iter().map(|node| node.gpus.len() as f64).sum();
        for (tenant, quota) in cluster.quotas() {
            let id = self.open(&tenant.name);
            self.accounts[id.0].quota = quota;
        }
    }

    pub fn open(&mut self, tenant: &str) -> AccountId {
        self.ids.get(tenant).copied().unwrap_or_else(|| {
            let id = AccountId(self.accounts.len());
            self.accounts.push(Account { name: tenant.into(), ratio: 1.0, ..Account::default() });
            self.ids.insert(tenant.into(), id);
            id
        })
    }

    pub fn id(&self, job: &Job) -> Option<AccountId> {
        self.ids.get(&job.request.tenant).copied()
    }

    pub fn forget(&mut self, job: JobId) {
        match self.entries.remove(&job) {
            Some((id, Entry::Waiting(rank))) => _ = self.accounts[id.0].waiting.remove(rank, job),
            Some((id, Entry::Holding { gpus })) => self.accounts[id.0].held -= f64::from(gpus),
            None => {}
        }
    }

    pub fn wait(&mut self, job: &Job, rank: Rank) {
        if job.request.gpus > 0 {
            let id = self.open(&job.request.tenant);
            self.accounts[id.0].waiting.insert(rank, job.id);
            self.entries.insert(job.id, (id, Entry::Waiting(rank)));
        }
    }

    /// Takes note of how a waiting job's turn ended. Returns whether the job was set aside.
    pub fn review(&mut self, round: &Round, job: &Job) -> bool {
        let Some(&(id, Entry::Waiting(rank))) = self.entries.get(&job.id) else { return false };
        self.accounts[id.0].waiting.review(round, rank, job)
    }

    pub fn hold(&mut self, job: &Job) {
        let (id, gpus) = (self.open(&job.request.tenant), job.gpus());
        self.accounts[id.0].held += f64::from(gpus);
        self.entries.insert(job.id, (id, Entry::Holding { gpus }));
    }

    /// Records a start that was proposed in this round, or a stop if `gpus` is negative.
    pub fn plan(&mut self, job: &Job, gpus: f64) {
        let id = self.open(&job.request.tenant);
        self.accounts[id.0].planned += gpus;
    }

    pub fn refresh(&mut self, config: &Config, now: Time) {
        if now < self.stale_from {
            return;
        }
        self.stale_from = now + RATIO_TTL;
        for account in self.accounts.iter_mut().filter(|it| it.held > 0.0 || !it.waiting.is_empty())
        {
            let usage = records::tenant_usage(&account.name, now - config.window);
            let usage = usage.filter(|usage| usage.deserved > 0.0);
            account.ratio = usage.map_or(1.0, |usage| usage.received / usage.deserved);
        }
    }

    /// Returns the tenants that are owed GPUs and have jobs waiting, lowest ratio first.
    pub fn owed_tenants(&self) -> Vec<AccountId> {
        let all = (0..self.accounts.len()).map(AccountId);
        let mut owed: Vec<_> =
            all.filter(|&id| !self[id].waiting.is_empty() && self[id].is_owed()).collect();
        owed.sort_by(|&a, &b| self[a].ratio.total_cmp(&self[b].ratio));
        owed
    }
}

impl std::ops::Index<AccountId> for Shares {
    type Output = Account;

    fn index(&self, id: AccountId) -> &Account {
        &self.accounts[id.0]
    }
}

impl Account {
    pub fn is_owed(&self) -> bool {
        self.held + self.planned < self.quota && self.ratio <= FAIR_RATIO
    }

    /// Returns whether the tenant would still get its share with this many fewer GPUs.
    pub fn can_spare(&self, gpus: u32) -> bool {
        self.held + self.planned - f64::from(gpus) >= self.quota || self.ratio > SURPLUS_RATIO
    }
}
