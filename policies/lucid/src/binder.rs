//! The paper's binder, which does "indolent packing": it puts two jobs on the same GPUs only if
//! neither should slow down much.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use hotberth_sdk::{Allocation, Job, JobId, Plan, Round, Span, Time, records};

use crate::config::{Config, Packing};
use crate::{Assessment, Assessments};

/// A partner with less than this left to run is not worth joining.
const NEARLY_DONE: Span = Span::from_secs(120);
/// How long a pair runs before its first review. `REVIEW` is the time between later reviews.
const FIRST_REVIEW: Span = Span::from_secs(90);
const REVIEW: Span = Span::from_secs(1_800);
/// The number of running jobs that are considered for moving.
const MOVERS: usize = 64;

#[derive(Default)]
pub struct Binder {
    /// The running jobs that may get a partner, ordered by GPUs and then by start time.
    joinable: BTreeSet<(u32, Time, JobId)>,
    /// Each job's key in `joinable`, and its first GPU.
    keys: BTreeMap<JobId, ((u32, Time, JobId), FirstGpu)>,
    by_gpu: BTreeSet<(FirstGpu, JobId)>,
    /// The later job of each pair, ordered by the time of the pair's next review.
    reviews: BTreeSet<(Time, JobId)>,
}

type FirstGpu = (hotberth_sdk::NodeId, u32);

impl Binder {
    /// Applies the round's changes. `may_pack` selects the running jobs that may get a partner.
    pub fn update(&mut self, round: &Round, may_pack: impl Fn(&Job) -> bool) {
        for &id in round.changed_jobs() {
            let known = self.keys.remove(&id);
            if let Some((key, place)) = known {
                self.joinable.remove(&key);
                self.by_gpu.remove(&(place, id));
            }
            let Some(job) = round
                .cluster()
                .job(id)
                .filter(|job| job.is_running() && job.request.share && may_pack(job))
            else {
                continue;
            };
            let [slot] = &job.status.allocation[..] else { continue };
            let Some(&first) = slot.gpus.iter().min() else { continue };
            let (key, place) = ((job.request.gpus, job.status.since, id), (slot.node, first));
            self.joinable.insert(key);
            self.by_gpu.insert((place, id));
            self.keys.insert(id, (key, place));
            if known.is_none() && self.partner(id).is_some() {
                self.reviews.insert((round.now() + FIRST_REVIEW, id));
            }
        }
    }

    /// Returns whether a job with any of these numbers of GPUs may get a partner.
    pub fn has_joinable(&self, sizes: RangeInclusive<u32>) -> bool {
        let first = self.joinable.range((*sizes.start(), Time(0), JobId(0))..).next();
        first.is_some_and(|(gpus, ..)| sizes.contains(gpus))
    }

    fn partner(&self, id: JobId) -> Option<JobId> {
        let &(_, place) = self.keys.get(&id)?;
        self.by_gpu
            .range((place, JobId(0))..=(place, JobId(u64::MAX)))
            .map(|&(_, other)| other)
            .find(|&other| other != id)
    }

    /// Returns the earliest started job whose GPUs this job may share, and the allocation there.
    pub fn find_partner(
        &self,
        round: &Round,
        job: &Job,
        known: &Assessments,
        mode: Packing,
    ) -> Option<(JobId, Allocation)> {
        let own = known
            .get(&job.id)
            .filter(|own| mode != Packing::Off && job.request.share && !own.was_separated)?;
        let (cluster, gpus) = (round.cluster(), job.request.gpus);
        let nodes = &cluster.scope(job).nodes;
        self.joinable
            .range((gpus, Time(0), JobId(0))..=(gpus, Time::NEVER, JobId(u64::MAX)))
            .find_map(|&(_, _, id)| {
                let other =
                    known.get(&id).filter(|other| id != job.id && suits(own, other, mode))?;
                let partner_job = cluster.job(id).filter(|partner_job| {
                    nodes.binary_search(&partner_job.status.allocation[0].node).is_ok()
                })?;
                let declared_end =
                    partner_job.request.declared_time().map(|time| partner_job.status.since + time);
                let is_nearly_done = declared_end
                    .is_some_and(|end| end >= round.now() && end - round.now() < NEARLY_DONE);
                (!is_nearly_done && !other.was_separated && !round.has_plan_for(id))
                    .then(|| Some((id, round.place_beside(job, partner_job)?)))?
            })
    }

    /// Separates the pairs in which a job has slowed down, if one of the two has somewhere to go.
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
            let is_slowed = |id: &JobId| {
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
            match movable.find(|&(job, _)| pair.iter().any(is_slowed) && has_room(round, job)) {
                Some((job, mode)) => {
                    known.entry(job.id).and_modify(|own| own.was_separated = true);
                    round.propose(
                        Plan::new("it and its partner slow each other down").stop(job.id, mode),
                    );
                }
                None => _ = self.reviews.insert((now + REVIEW, id)),
            }
        }
        self.reviews.first().into_iter().for_each(|&(due, _)| round.wake_at(due));
    }

    /// Makes room for `waiting` by stopping a job that could share with another, and returns that
    /// job. This is needed without a profiling pool, where a job's score is known only once it has
    /// a GPU of its own.
    pub fn make_room(
        &self,
        round: &mut Round,
        waiting: &Job,
        known: &Assessments,
        mode: Packing,
    ) -> Option<JobId> {
        let (cluster, now) = (round.cluster(), round.now());
        let singles = self
            .joinable
            .iter()
            .rev()
            .map(|&(_, _, id)| id)
            .filter(|&id| self.partner(id).is_none());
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

/// Returns whether two jobs may be paired. A long job must not join a short one, whose GPUs would
/// soon have been free.
fn suits(own: &Assessment, other: &Assessment, mode: Packing) -> bool {
    own.score as u8 + other.score as u8 <= mode as u8 && own.gpu_seconds <= 2 * other.gpu_seconds
}
