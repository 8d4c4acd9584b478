//! Indolent packing: puts two jobs on the same GPUs only where neither should mind.

use std::collections::{BTreeMap, BTreeSet};

use hotberth_sdk::{Allocation, Job, JobId, Plan, Round, Span, Time, records};

use crate::config::{Config, Packing};
use crate::{Assessment, Assessments};

/// A partner with less than this left to run is not worth joining.
const NEARLY_DONE: Span = Span::from_secs(120);
/// How long a pair runs before it is judged, and between judgements after that.
const TRIAL: Span = Span::from_secs(90);
const REVIEW: Span = Span::from_secs(1_800);
/// How many running jobs are considered for moving.
const MOVERS: usize = 64;

#[derive(Default)]
pub struct Binder {
    /// Running jobs that may be joined, by width and then in the order in which they started.
    hosts: BTreeSet<(u32, Time, JobId)>,
    /// With the first of their GPUs.
    keys: BTreeMap<JobId, ((u32, Time, JobId), Place)>,
    by_place: BTreeSet<(Place, JobId)>,
    /// The later job of each pair, by when the pair is next judged.
    reviews: BTreeSet<(Time, JobId)>,
}

type Place = (hotberth_sdk::NodeId, u32);

impl Binder {
    /// `is_host` says which running jobs it may deal with.
    pub fn update(&mut self, round: &Round, is_host: impl Fn(&Job) -> bool) {
        for &id in round.changed_jobs() {
            let known = self.keys.remove(&id);
            if let Some((key, place)) = known {
                self.hosts.remove(&key);
                self.by_place.remove(&(place, id));
            }
            let Some(job) = round
                .cluster()
                .job(id)
                .filter(|job| job.is_running() && job.request.share && is_host(job))
            else {
                continue;
            };
            let [slot] = &job.status.allocation[..] else { continue };
            let Some(&first) = slot.gpus.iter().min() else { continue };
            let (key, place) = ((job.request.gpus, job.status.since, id), (slot.node, first));
            self.hosts.insert(key);
            self.by_place.insert((place, id));
            self.keys.insert(id, (key, place));
            if known.is_none() && self.partner(id).is_some() {
                self.reviews.insert((round.now() + TRIAL, id));
            }
        }
    }

    fn partner(&self, id: JobId) -> Option<JobId> {
        let &(_, place) = self.keys.get(&id)?;
        self.by_place
            .range((place, JobId(0))..=(place, JobId(u64::MAX)))
            .map(|&(_, other)| other)
            .find(|&other| other != id)
    }

    /// The first job, in order of starting, that this one may join.
    pub fn find_partner(
        &self,
        round: &Round,
        job: &Job,
        known: &Assessments,
        mode: Packing,
    ) -> Option<(JobId, Allocation)> {
        let own = known
            .get(&job.id)
            .filter(|own| mode != Packing::Off && job.request.share && !own.is_unsociable)?;
        let (cluster, gpus) = (round.cluster(), job.request.gpus);
        let nodes = &cluster.scope(job).nodes;
        self.hosts.range((gpus, Time(0), JobId(0))..=(gpus, Time::NEVER, JobId(u64::MAX))).find_map(
            |&(_, _, id)| {
                let other =
                    known.get(&id).filter(|other| id != job.id && suits(own, other, mode))?;
                let host = cluster
                    .job(id)
                    .filter(|host| nodes.binary_search(&host.status.allocation[0].node).is_ok())?;
                let declared_end =
                    host.request.declared_time().map(|time| host.status.since + time);
                let is_nearly_done = declared_end
                    .is_some_and(|end| end >= round.now() && end - round.now() < NEARLY_DONE);
                (!is_nearly_done && !other.is_unsociable && !round.has_plan_for(id))
                    .then(|| Some((id, round.place_beside(job, host)?)))?
            },
        )
    }

    /// Separates the pairs that have turned out badly, where one of the two has somewhere to go.
    pub fn review(
        &mut self,
        round: &mut Round,
        known: &mut Assessments,
        config: &Config,
        has_room: impl Fn(&Round, &Job) -> bool,
    ) {
        let (cluster, now) = (round.cluster(), round.now());
        while let Some((_, id)) = self.reviews.first().copied().filter(|&(due, _)| due <= now) {
            self.reviews.pop_first();
            let Some(pair) = self.partner(id).map(|partner| [id, partner]) else { continue };
            let suffers = |id: &JobId| {
                let alone = known
                    .get(id)
                    .filter(|own| own.was_seen_alone)
                    .and_then(|own| own.counters.gpu_percent());
                let recent =
                    records::profile(*id).and_then(|profile| profile.recent_gpu_utilization);
                alone
                    .zip(recent)
                    .is_some_and(|(alone, recent)| recent < alone * config.separate_below)
            };
            let movable = pair.iter().filter_map(|&id| cluster.job(id)).filter(|job| {
                job.is_past_minimum_run(now) && !pair.iter().any(|&id| round.has_plan_for(id))
            });
            let mut movable =
                movable.filter_map(|job| Some((job, crate::moving_mode(cluster, job)?)));
            match movable.find(|&(job, _)| pair.iter().any(suffers) && has_room(round, job)) {
                Some((job, mode)) => {
                    known.entry(job.id).and_modify(|own| own.is_unsociable = true);
                    round.propose(
                        Plan::new("it and its partner slow each other down").stop(job.id, mode),
                    );
                }
                None => _ = self.reviews.insert((now + REVIEW, id)),
            }
        }
        self.reviews.first().into_iter().for_each(|&(due, _)| round.wake_at(due));
    }

    /// With no pool, a job's score is known only once it has a GPU of its own. This stops one such
    /// job that could share with another, to make room for `waiting`, and returns it.
    pub fn make_room(
        &self,
        round: &mut Round,
        waiting: &Job,
        known: &Assessments,
        mode: Packing,
    ) -> Option<JobId> {
        let (cluster, now) = (round.cluster(), round.now());
        let singles =
            self.hosts.iter().rev().map(|&(_, _, id)| id).filter(|&id| self.partner(id).is_none());
        let mut lightest_first: Vec<JobId> = singles.take(MOVERS).collect();
        lightest_first.sort_by_key(|id| known.get(id).map(|own| own.score));
        for id in lightest_first {
            let Some(job) = cluster
                .job(id)
                .filter(|job| job.status.preemptions == 0 && !round.has_plan_for(id))
            else {
                continue;
            };
            let Some(stop) = crate::moving_mode(cluster, job) else { continue };
            let plan = Plan::new("a light job moves in with another, to make room").stop(id, stop);
            if self.find_partner(round, job, known, mode).is_some()
                && let Ok(allocation) = round.place_after(waiting, &plan.actions)
            {
                if job.is_past_minimum_run(now) {
                    round.propose(plan.start(waiting.id, allocation));
                    return Some(id);
                }
                round.wake_at(job.status.stoppable_from);
            }
        }
        None
    }
}

/// A long job must not settle beside a short one, whose GPUs would soon have been free.
fn suits(own: &Assessment, other: &Assessment, mode: Packing) -> bool {
    own.score as u8 + other.score as u8 <= mode as u8 && own.gpu_seconds <= 2 * other.gpu_seconds
}
