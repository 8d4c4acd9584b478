//! After PickyMan (Chen et al., IPCCC 2022): urgent jobs preempt, and the victims are those that cost
//! least to stop and resume. Only the paper's abstract is public, so every formula here is our own.
//!
//! Urgent and normal jobs are each served in order of arrival. Only urgent jobs preempt, and only
//! normal ones are preempted.

mod baseline;
mod config;
mod database;
mod fit;
mod forecast;
mod option_log;
mod search;
mod selector;

use std::collections::{BTreeMap, BTreeSet};

use config::{Config, Victims};
use database::Database;
use forecast::Forecast;
use hotberth_sdk::{
    Cluster, Description, Explanation, Job, JobId, JobMap, NoRoom, Onward, Plan, Policy, Queue,
    Round, Settings, Time,
};
use option_log::OptionLog;
use selector::VictimSelector;

/// The most urgent jobs that search for victims in one round. The others search in the next.
const SEARCHES: usize = 4;
/// Each urgent job is placed around all stopping ones. Once that has come to this many in a round,
/// the others are left to the main queue.
const STOPPING_VISITED: usize = 20_000;

/// The PickyMan policy.
pub struct PickyMan {
    config: Config,
    database: Database,
    /// The waiting jobs: urgent ones first, then those that were preempted, then the rest.
    queue: Queue<(bool, bool, Time)>,
    /// The waiting urgent jobs, in order of arrival.
    urgent: Queue<()>,
    /// The first predicted start of each of those.
    expected_starts: BTreeMap<JobId, Option<Time>>,
    /// Each job's preemptions before this instance saw it. They do not count towards
    /// `max_preemptions`.
    stops_before: JobMap<u32>,
    stopping: BTreeSet<JobId>,
    option_log: OptionLog,
}

impl Policy for PickyMan {
    fn describe() -> Description {
        Config::declare(hotberth_sdk::description!())
    }

    fn new(settings: &Settings) -> Result<Self, String> {
        Ok(Self {
            config: Config::read(settings)?,
            database: Database::default(),
            queue: Queue::default(),
            urgent: Queue::default(),
            expected_starts: BTreeMap::new(),
            stops_before: JobMap::default(),
            stopping: BTreeSet::new(),
            option_log: OptionLog::default(),
        })
    }

    fn decide(&mut self, round: &mut Round) {
        let cluster = round.cluster();
        self.queue
            .update(round, |job| (!job.request.urgent, job.status.preemptions == 0, job.submitted));
        self.urgent.update_some(round, |job| job.request.urgent.then_some(()));
        if !self.urgent.is_empty() {
            // The room held for urgent jobs changes as time passes, so the whole queue is walked
            // again.
            self.queue.stir();
        }
        round.changed_jobs().iter().for_each(|&id| self.apply_change(id, cluster.job(id)));
        self.database.update(round);
        self.option_log.open();

        let mut leaving: Vec<&Job> =
            self.stopping.iter().filter_map(|&id| cluster.job(id)).collect();
        self.serve_urgent(round, &mut leaving);
        // A stopping job's GPUs are not offered, because it may take an epoch to leave and another
        // job may end sooner.
        round.lingering(&leaving, |round| self.queue.start_strictly(round, "first in line"));
    }

    fn explain(&self, cluster: &Cluster, job: &Job) -> Option<Explanation> {
        let evaluated = self.option_log.of(job.id);
        let summary = match (job.request.urgent, evaluated.is_empty()) {
            (true, false) => "these ways to make room for it were weighed, in GPU-seconds lost",
            (true, true) => "urgent jobs go first, in order of arrival",
            (false, _) => "normal jobs go in order of arrival, and make way for urgent ones",
        };
        let explanation =
            self.queue.explain(cluster, job, summary).unwrap_or_else(|| Explanation::new(summary));
        let forecast = Forecast::of(&self.config, &self.database, cluster, job);
        Some(explanation.terms(evaluated).terms(forecast.terms()))
    }
}

impl PickyMan {
    fn apply_change(&mut self, id: JobId, job: Option<&Job>) {
        match job {
            Some(job) => _ = self.stops_before.entry(id).or_insert(job.status.preemptions),
            None => _ = self.stops_before.remove(&id),
        }
        if !job.is_some_and(Job::is_waiting) {
            self.expected_starts.remove(&id);
        }
        _ = if job.is_some_and(Job::is_stopping) {
            self.stopping.insert(id)
        } else {
            self.stopping.remove(&id)
        };
    }

    /// Starts urgent jobs or makes room for them. Adds the jobs that it stops to `leaving`.
    fn serve_urgent<'a>(&mut self, round: &mut Round<'a>, leaving: &mut Vec<&'a Job>) {
        let (cluster, mut selector) = (round.cluster(), None);
        let (mut stuck, mut searches, mut stopping_visited) = (Vec::<&Job>::new(), 0, 0);
        self.urgent.stir();
        self.urgent.walk(round, |round, job| {
            let is_spent = searches == SEARCHES || stopping_visited > STOPPING_VISITED;
            if is_spent || stuck.iter().any(|ahead| cluster.compete(ahead, job)) {
                return Onward::SkipScope;
            }
            stopping_visited += leaving.len();
            match round.lingering(leaving, |round| round.place(job)) {
                Ok(allocation) => {
                    round.propose(Plan::new("it is urgent").start(job.id, allocation));
                    return Onward::Next;
                }
                Err(NoRoom::Busy) => searches += 1,
                Err(no_room) => {
                    round.note(job.id, no_room.reason());
                    return Onward::Next;
                }
            }
            let selector = selector.get_or_insert_with(|| {
                VictimSelector::new(&self.config, &self.database, &self.stops_before, cluster)
            });
            let is_provided_for = match self.config.victims {
                Victims::Cheapest => {
                    let expected_start = self.expected_starts.entry(job.id).or_default();
                    selector.make_room(round, job, leaving, expected_start, &mut self.option_log)
                }
                Victims::Baseline(order) => {
                    baseline::make_room(round, selector, order, job, leaving)
                }
                Victims::None => false,
            };
            stuck.extend((!is_provided_for).then_some(job));
            Onward::Next
        });
    }
}

hotberth_sdk::export_policy!(PickyMan);

#[cfg(test)]
mod tests {
    use hotberth_sdk::testing::{Bench, gpus};
    use hotberth_sdk::{Request, Span, StopMode};

    use super::*;

    #[test]
    fn the_only_victim_on_a_large_cluster_is_found_wherever_it_is() {
        for place in [0, 70, 140, 199] {
            let mut bench = Bench::new(&[1; 200]);
            let interrupt = |node| (node == place).then_some(StopMode::Checkpoint);
            let run = |node| bench.run(Request { interrupt: interrupt(node), ..gpus(1) });
            let running: Vec<JobId> = (0..200).map(run).collect();
            bench.pass(Span::from_hours(1));
            bench.submit(Request { urgent: true, ..gpus(1) });
            let mut policy = PickyMan::new(&PickyMan::describe().defaults()).unwrap();
            assert_eq!(bench.decide(&mut policy).stopped(), [running[place]]);
        }
    }
}
