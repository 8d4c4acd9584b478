//! Chooses the victims that make room for an urgent job at the least cost.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use hotberth_sdk::{
    Action, Allocation, Cluster, Job, JobId, JobMap, NodeId, Plan, Round, Span, Time,
};

use crate::baseline::hash;
use crate::config::Config;
use crate::database::Database;
use crate::forecast::{Forecast, OVERDUE_S};
use crate::option_log::{OptionLog, describe};
use crate::search::{Choice, Need, Release, search};

/// A job is signalled anyway once its epoch has taken this multiple of the forecast, plus these
/// seconds.
const EPOCH_SLACK: (f64, f64) = (1.5, 10.0);

/// After this many nodes, the search ends as soon as it has found any choice.
const NODES_EVALUATED: usize = 64;

/// One round's view of the jobs that hold GPUs.
pub struct VictimSelector<'a, 'c> {
    config: &'c Config,
    database: &'c Database,
    cluster: &'a Cluster,
    /// How often each job had been preempted when this instance first saw it.
    stops_before: &'c JobMap<u32>,
    /// The running and stopping jobs, ordered by id.
    pub holders: Vec<&'a Job>,
    /// The same jobs, ordered by node.
    by_node: Vec<(NodeId, &'a Job)>,
    /// Caches the forecasts that have been needed so far.
    forecasts: RefCell<BTreeMap<JobId, Forecast>>,
}

impl<'a, 'c> VictimSelector<'a, 'c> {
    pub fn new(
        config: &'c Config,
        database: &'c Database,
        stops_before: &'c JobMap<u32>,
        cluster: &'a Cluster,
    ) -> Self {
        let holders = cluster.holders().filter(|job| job.is_running() || job.is_stopping());
        let holders: Vec<&Job> = holders.collect();
        let places =
            |&job: &&'a Job| job.status.allocation.iter().map(move |slot| (slot.node, job));
        let mut by_node: Vec<_> = holders.iter().flat_map(places).collect();
        by_node.sort_by_key(|&(node, _)| node);
        let forecasts = RefCell::default();
        Self { config, database, cluster, stops_before, holders, by_node, forecasts }
    }

    pub fn forecast(&self, holder: &Job) -> Forecast {
        let make = || Forecast::of(self.config, self.database, self.cluster, holder);
        *self.forecasts.borrow_mut().entry(holder.id).or_insert_with(make)
    }

    pub fn may_preempt(&self, job: &Job) -> bool {
        job.is_running()
            && !job.request.urgent
            && job.status.preemptions - self.stops_before.get(&job.id).unwrap_or(&0)
                < self.config.max_preemptions
            && self.cluster.stop_mode(job).is_some()
    }

    pub fn stop(&self, victim: &Job) -> Option<Action> {
        let (job, forecast) = (victim.id, self.forecast(victim));
        Some(match forecast.signal_s(0.0) {
            Some(wait_s) => {
                let limit = Span::from_secs_f64(EPOCH_SLACK.0 * wait_s + EPOCH_SLACK.1);
                Action::CheckpointAfterEpoch(job, limit.min(self.config.epoch_wait))
            }
            None => Action::Stop(job, forecast.stop?.mode),
        })
    }

    /// Stops victims or holds room for an urgent job. Returns false if it cannot tell when or where
    /// the job could start. `expected_start` is the job's first predicted start. Once that is
    /// overdue, forecasts that jobs are about to finish are ignored.
    pub fn make_room(
        &self,
        round: &mut Round<'a>,
        job: &Job,
        leaving: &mut Vec<&'a Job>,
        expected_start: &mut Option<Time>,
        option_log: &mut OptionLog,
    ) -> bool {
        let (now, overdue) = (self.cluster.now(), Span::from_secs_f64(OVERDUE_S));
        let trusts_forecasts = expected_start.is_none_or(|start| now < start + overdue);
        let choices =
            round.lingering(leaving, |round| self.evaluate(round, job, leaving, trusts_forecasts));
        let Some(choice) = choices.first() else { return false };
        let gone = self.jobs(&choice.releases);
        let placed = round.lingering(leaving, |round| {
            round.without(&gone, |round| place_near(round, job, &gone))
        });
        let Some(allocation) = placed else { return false };

        let victims = choice.victims().filter_map(|id| self.cluster.job(id));
        let (stoppable, too_young): (Vec<_>, Vec<_>) =
            victims.partition(|victim| victim.is_past_minimum_run(now));
        leaving.extend(&stoppable);
        let mut plan = Plan::new(format!("for urgent job {}: {}", job.id, describe(choice)));
        plan.actions.extend(stoppable.iter().filter_map(|victim| self.stop(victim)));
        let is_settled = ids(&gone).is_subset(&ids(leaving));
        option_log.note(round, job.id, &choices, is_settled);
        if is_settled {
            round.propose(plan.start(job.id, allocation));
            return true;
        }
        if !plan.actions.is_empty() {
            round.propose(plan);
        }
        round.hold(job.id, allocation);
        round.note(
            job.id,
            match too_young.is_empty() {
                true => "waiting for jobs to finish costs less than stopping any",
                false => "the jobs that it will preempt have yet to run for the minimum time",
            },
        );
        too_young.iter().for_each(|victim| round.wake_at(victim.status.stoppable_from));
        let start = *expected_start.get_or_insert(now + Span::from_secs_f64(choice.start_s));
        round.wake_at(if trusts_forecasts { start.min(now) + overdue } else { now + overdue });
        true
    }

    /// Returns the ways to make room for a job, best first. Each node is tried alone, and all nodes
    /// together if no single one will do.
    fn evaluate(
        &self,
        round: &mut Round<'a>,
        job: &Job,
        leaving: &[&Job],
        trusts_forecasts: bool,
    ) -> Vec<Choice> {
        let leaving_ids = ids(leaving);
        let releases = |holder: &Job| {
            let is_leaving = leaving_ids.contains(&holder.id);
            self.releases(holder, is_leaving, trusts_forecasts).into_iter().flatten()
        };
        let need =
            |free_gpus| Need { gpus: job.request.gpus, free_gpus, urgency: self.config.urgency };
        let (nodes, mut choices) = (round.usable_nodes(job), Vec::new());
        for (evaluated, node) in most_promising(round, job, &nodes, leaving).into_iter().enumerate()
        {
            if evaluated >= NODES_EVALUATED && !choices.is_empty() {
                break;
            }
            let own: Vec<Release> = self.holders_on(node).flat_map(releases).collect();
            search(&own, need(round.free_gpus(node)), &mut choices, |taken| {
                let placed = round
                    .without(&self.jobs(taken), |round| round.place_on(job, |open| open == node));
                placed.is_ok().then(|| taken.to_vec())
            });
        }
        if choices.is_empty() {
            let is_in_the_way = |holder: &&Job| {
                holder.status.allocation.iter().any(|slot| nodes.binary_search(&slot.node).is_ok())
            };
            let anywhere: Vec<Release> =
                self.holders.iter().copied().filter(is_in_the_way).flat_map(releases).collect();
            let free = nodes.iter().map(|&node| round.free_gpus(node)).sum();
            search(&anywhere, need(free), &mut choices, |taken| {
                let allocation = round.without(&self.jobs(taken), |round| round.place(job)).ok()?;
                let nodes: BTreeSet<NodeId> = allocation.iter().map(|slot| slot.node).collect();
                let is_near = |release: &Release| {
                    let slots =
                        self.cluster.job(release.job).map_or(&[][..], |it| &it.status.allocation);
                    slots.iter().any(|slot| nodes.contains(&slot.node))
                };
                Some(taken.iter().copied().filter(is_near).collect())
            });
        }
        choices.sort_by(Choice::compare);
        choices
    }

    fn holders_on(&self, node: NodeId) -> impl Iterator<Item = &'a Job> {
        let first = self.by_node.partition_point(|&(own, _)| own < node);
        self.by_node[first..].iter().map_while(move |&(own, job)| (own == node).then_some(job))
    }

    /// Returns the two ways in which a job could release its GPUs: by being stopped, and by
    /// finishing.
    fn releases(
        &self,
        holder: &Job,
        is_leaving: bool,
        trusts_forecasts: bool,
    ) -> [Option<Release>; 2] {
        let (now, forecast) = (self.cluster.now(), self.forecast(holder));
        let release = |free_s, waste_s| Release {
            job: holder.id,
            gpus: holder.request.gpus,
            free_s,
            waste_s,
        };
        if is_leaving {
            return [None, Some(release(forecast.free_s(0.0).unwrap_or(0.0), None))];
        }
        let free_s = forecast.free_s((holder.status.stoppable_from - now).as_secs_f64());
        let stop = free_s.zip(forecast.stop).filter(|_| self.may_preempt(holder));
        [
            stop.map(|(free_s, stop)| release(free_s, Some(stop.waste_s()))),
            forecast.remaining_s().filter(|_| trusts_forecasts).map(|left_s| release(left_s, None)),
        ]
    }

    fn jobs(&self, releases: &[Release]) -> Vec<&'a Job> {
        releases.iter().filter_map(|release| self.cluster.job(release.job)).collect()
    }
}

fn ids(jobs: &[&Job]) -> BTreeSet<JobId> {
    jobs.iter().map(|job| job.id).collect()
}

/// Orders a large cluster's nodes for the search, with those that have or will soon have free GPUs
/// first. Each job starts at its own fixed offset, so that preemptions are spread out and its
/// choice is stable across rounds.
fn most_promising(round: &Round, job: &Job, nodes: &[NodeId], leaving: &[&Job]) -> Vec<NodeId> {
    let mut nodes = nodes.to_vec();
    if nodes.len() > NODES_EVALUATED {
        let slots = leaving.iter().flat_map(|left| &left.status.allocation);
        let emptying: BTreeSet<NodeId> = slots.map(|slot| slot.node).collect();
        let first = hash(job.id.0) % nodes.len() as u64;
        nodes.rotate_left(first as usize);
        let (open, full): (Vec<_>, Vec<_>) =
            nodes.iter().partition(|&node| round.free_gpus(*node) > 0 || emptying.contains(node));
        nodes = [open, full].concat();
    }
    nodes
}

/// Places a job where its victims were. A victim frees all its nodes, so the nodes that all the
/// victims share are preferred.
fn place_near(round: &Round, job: &Job, gone: &[&Job]) -> Option<Allocation> {
    let is_shared = |node| {
        gone.iter().all(|other| other.status.allocation.iter().any(|slot| slot.node == node))
    };
    round.place_on(job, is_shared).or_else(|_| round.place(job)).ok()
}
