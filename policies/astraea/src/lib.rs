//! ASTRAEA (Ye et al., IEEE TPDS 2022): the tenant that has had least of its quota goes first, and
//! of its jobs the one that has had least of its share.
//!
//! A job holds its GPUs on a lease, after which it competes for them again. All accounts of GPU time
//! are the host's, so a fresh instance is as fair as an old one.

mod books;
mod config;
mod selection;
mod standing;

use books::Books;
use config::Config;
use hotberth_sdk::{
    Cluster, Description, Explanation, Job, NoRoom, Onward, Plan, Policy, Queue, Round, Settings,
    Time, records,
};
use selection::Selection;
use standing::Standing;

/// See the module's description.
pub struct Astraea {
    config: Config,
    books: Books,
    /// These have no share, and start in order as cores come free.
    without_gpus: Queue<Time>,
}

impl Policy for Astraea {
    fn describe() -> Description {
        Config::declare(hotberth_sdk::description!())
    }

    fn new(settings: &Settings) -> Result<Self, String> {
        let config = Config::read(settings)?;
        Ok(Self { books: Books::new(config.lease), config, without_gpus: Queue::default() })
    }

    fn decide(&mut self, round: &mut Round) {
        self.without_gpus
            .update_some(round, |job| (job.request.gpus == 0).then_some(job.submitted));
        if self.books.update(round) {
            let selection = self
                .books
                .is_contested()
                .then(|| Selection::new(&self.config, &self.books, round.cluster(), round));
            let short_of_cores = selection.and_then(|selection| selection.run(round));
            self.start_without_gpus(round, short_of_cores);
        }
        // A lease that nobody contests is left to lapse, so that the next arrival need not wait for it.
        if let Some(end) = self.books.next_lease_end().filter(|_| self.books.is_contested()) {
            round.wake_at(self.config.tick_after(end));
        }
    }

    fn explain(&self, cluster: &Cluster, job: &Job) -> Option<Explanation> {
        let Some(usage) = records::job_usage(job.id) else {
            return self.without_gpus.explain(cluster, job, "jobs without GPUs start in order");
        };
        let (now, account) = (cluster.now(), self.books.account(&job.request.tenant)?);
        let standing = Standing::of(&self.config, account, now);
        let rivals = self.books.accounts.iter().filter(|other| other.has_candidates());
        let tenants_ahead =
            rivals.filter(|other| Standing::of(&self.config, other, now).precedes(&standing));
        let jobs_ahead = account.line(&self.config, cluster).position(|other| other.id == job.id);
        let summary = match &standing {
            _ if job.is_running() && cluster.stop_mode(job).is_none() => {
                "it may not be interrupted, so it keeps its GPUs and its tenant pays for them"
            }
            _ if job.is_waiting() && now - job.status.since >= self.config.starvation => {
                "it has waited for so long that it leads its tenant's jobs"
            }
            standing if standing.is_under_floor() => {
                "its tenant holds less than its floor, and goes first"
            }
            _ => {
                "the tenant with the lowest ratio goes first, and of its jobs the one with the lowest"
            }
        };
        let lease_end = self.books.next_lease_end().filter(|_| job.is_waiting());
        let explanation = Explanation::new(summary)
            .term("tenant's ratio of use to quota", standing.ratio())
            .term("tenant's quota in GPUs", account.quota)
            .term("tenant's GPUs on lease", standing.holds)
            .term("tenants ahead", tenants_ahead.count() as f64)
            .term("job's ratio of received to deserved", standing::job_ratio(job.id))
            .term("job's GPU-seconds received", usage.received)
            .term("job's GPU-seconds deserved", usage.deserved)
            .term("tenant's jobs ahead", jobs_ahead.map(|jobs| jobs as f64))
            .term(
                "seconds until the next lease ends",
                lease_end.map(|end| (end - now).as_secs_f64()),
            );
        Some(explanation)
    }
}

impl Astraea {
    /// In order, and none ahead of an older job that has its GPUs and lacks only cores.
    fn start_without_gpus(&mut self, round: &mut Round, short_of_cores: Option<Time>) {
        self.without_gpus.stir();
        self.without_gpus.walk(round, |round, job| {
            let may_go = short_of_cores.is_none_or(|older| job.submitted < older);
            match if may_go { round.place(job) } else { Err(NoRoom::Busy) } {
                Ok(allocation) => {
                    round.propose(Plan::new("needs no GPU").start(job.id, allocation))
                }
                Err(NoRoom::Busy) => {
                    round.note(job.id, NoRoom::Busy.reason());
                    return Onward::SkipScope;
                }
                Err(passed_over) => round.note(job.id, passed_over.reason()),
            }
            Onward::Next
        });
    }
}

hotberth_sdk::export_policy!(Astraea);
