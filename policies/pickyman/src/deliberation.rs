//! Makes room for urgent jobs at the least cost.

use std::collections::BTreeMap;

use hotberth_sdk::{Action, Allocation, Cluster, Job, JobId, NodeId, Plan, Round, Span, Time};

use crate::config::Config;
use crate::database::Database;
use crate::forecast::{Forecast, OVERDUE_S};
use crate::minutes::{Minutes, describe};
use crate::search::{Choice, Need, Offer, search};

/// An epoch may run this much over its forecast before the job is signalled anyway.
const EPOCH_SLACK: (f64, f64) = (1.5, 10.0);

/// What is known, in one round, of the jobs that hold GPUs.
pub struct Deliberation<'a, 'c> {
    config: &'c Config,
    cluster: &'a Cluster,
    /// How often each job had been preempted when this instance first saw it.
    stops_before: &'c BTreeMap<JobId, u32>,
    pub holders: BTreeMap<JobId, (&'a Job, Forecast)>,
}

impl<'a, 'c> Deliberation<'a, 'c> {
    pub fn new(
        config: &'c Config,
        database: &Database,
        stops_before: &'c BTreeMap<JobId, u32>,
        cluster: &'a Cluster,
    ) -> Self {
        let holders = cluster.placed_jobs().filter(|job| job.is_running() || job.is_stopping());
        let holders =
            holders.map(|job| (job.id, (job, Forecast::of(config, database, cluster, job))));
        Self { config, cluster, stops_before, holders: holders.collect() }
    }

    pub fn may_preempt(&self, job: &Job) -> bool {
        job.is_running()
            && !job.request.urgent
            && job.status.preemptions - self.stops_before.get(&job.id).unwrap_or(&0)
                < self.config.max_preemptions
            && self.cluster.stop_mode(job).is_some()
    }

    pub fn stop(&self, job: JobId) -> Option<Action> {
        let forecast = &self.holders.get(&job)?.1;
        Some(match forecast.signal_s(0.0) {
            Some(wait_s) => {
                let limit = Span::from_secs_f64(EPOCH_SLACK.0 * wait_s + EPOCH_SLACK.1);
                Action::CheckpointAfterEpoch(job, limit.min(self.config.epoch_wait))
            }
            None => Action::Stop(job, forecast.stop?.mode),
        })
    }

    /// Returns false if there is no telling when or where the job could start. `promised` is when it
    /// was first expected to: once that is overdue, no job is believed to be about to finish.
    pub fn make_room(
        &self,
        round: &mut Round<'a>,
        job: &Job,
        leaving: &mut Vec<&'a Job>,
        promised: &mut Option<Time>,
        minutes: &mut Minutes,
    ) -> bool {
        let (now, overdue) = (self.cluster.now(), Span::from_secs_f64(OVERDUE_S));
        let believes = promised.is_none_or(|start| now < start + overdue);
        let choices = round.lingering(leaving, |round| self.weigh(round, job, leaving, believes));
        let Some(choice) = choices.first() else { return false };
        let gone = self.jobs(&choice.offers);
        let placed = round.lingering(leaving, |round| {
            round.without(&gone, |round| place_near(round, job, &gone))
        });
        let Some(allocation) = placed else { return false };

        let victims = choice.victims().map(|id| self.holders[&id].0);
        let (ripe, unripe): (Vec<_>, Vec<_>) =
            victims.partition(|victim| victim.is_past_minimum_run(now));
        leaving.extend(&ripe);
        let mut plan = Plan::new(format!("for urgent job {}: {}", job.id, describe(choice)));
        plan.actions.extend(ripe.iter().filter_map(|victim| self.stop(victim.id)));
        let is_settled = gone.iter().all(|other| leaving.iter().any(|left| left.id == other.id));
        minutes.note(round, job.id, &choices, is_settled);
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
            match unripe.is_empty() {
                true => "waiting for jobs to finish costs less than stopping any",
                false => "the jobs that it will preempt have yet to run for the minimum time",
            },
        );
        unripe.iter().for_each(|victim| round.wake_at(victim.status.stoppable_from));
        let start = *promised.get_or_insert(now + Span::from_secs_f64(choice.start_s));
        round.wake_at(if believes { start.min(now) + overdue } else { now + overdue });
        true
    }

    /// The best first. A job that one node can hold is tried on each, and another on all together.
    fn weigh(
        &self,
        round: &mut Round<'a>,
        job: &Job,
        leaving: &[&Job],
        believes: bool,
    ) -> Vec<Choice> {
        let nodes = round.usable_nodes(job);
        let mut on_node: BTreeMap<NodeId, Vec<Offer>> =
            nodes.iter().map(|&node| (node, Vec::new())).collect();
        let mut anywhere = Vec::new();
        for (holder, forecast) in self.holders.values() {
            let offers = self.offers(
                holder,
                forecast,
                leaving.iter().any(|left| left.id == holder.id),
                believes,
            );
            for slot in &holder.status.allocation {
                on_node.entry(slot.node).and_modify(|own| own.extend(offers.iter().flatten()));
            }
            if holder.status.allocation.iter().any(|slot| on_node.contains_key(&slot.node)) {
                anywhere.extend(offers.iter().flatten());
            }
        }

        let need =
            |free_gpus| Need { gpus: job.request.gpus, free_gpus, urgency: self.config.urgency };
        let mut choices = Vec::new();
        for (&node, offers) in &on_node {
            search(offers, need(round.free_gpus(node)), &mut choices, |taken| {
                let placed = round
                    .without(&self.jobs(taken), |round| round.place_on(job, |open| open == node));
                placed.is_ok().then(|| taken.to_vec())
            });
        }
        if choices.is_empty() {
            let free = nodes.iter().map(|&node| round.free_gpus(node)).sum();
            search(&anywhere, need(free), &mut choices, |taken| {
                let allocation = round.without(&self.jobs(taken), |round| round.place(job)).ok()?;
                Some(
                    taken
                        .iter()
                        .copied()
                        .filter(|offer| self.holders[&offer.job].0.is_near(&allocation))
                        .collect(),
                )
            });
        }
        choices.sort_by(Choice::compare);
        choices
    }

    /// To be stopped, and to leave by itself.
    fn offers(
        &self,
        holder: &Job,
        forecast: &Forecast,
        is_leaving: bool,
        believes: bool,
    ) -> [Option<Offer>; 2] {
        let now = self.cluster.now();
        let offer =
            |free_s, waste_s| Offer { job: holder.id, gpus: holder.request.gpus, free_s, waste_s };
        if is_leaving {
            return [None, Some(offer(forecast.free_s(0.0).unwrap_or(0.0), None))];
        }
        let free_s = forecast.free_s((holder.status.stoppable_from - now).as_secs_f64());
        let stop = free_s.zip(forecast.stop).filter(|_| self.may_preempt(holder));
        [
            stop.map(|(free_s, stop)| offer(free_s, Some(stop.waste_s()))),
            forecast.remaining_s().filter(|_| believes).map(|left_s| offer(left_s, None)),
        ]
    }

    fn jobs(&self, offers: &[Offer]) -> Vec<&'a Job> {
        offers.iter().map(|offer| self.holders[&offer.job].0).collect()
    }
}

/// A victim with several nodes frees them all, and those that were weighed are preferred.
fn place_near(round: &Round, job: &Job, gone: &[&Job]) -> Option<Allocation> {
    let is_shared = |node| {
        gone.iter().all(|other| other.status.allocation.iter().any(|slot| slot.node == node))
    };
    round.place_on(job, is_shared).or_else(|_| round.place(job)).ok()
}
