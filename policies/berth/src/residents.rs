//! The running jobs on each node, with all that it takes to put a price on their GPUs.

use std::collections::{BTreeMap, BTreeSet};

use hotberth_sdk::records::Profile;
use hotberth_sdk::{Cluster, Job, JobId, NodeId, Slot, Span, StopMode, Time};

use crate::pairs::Sharer;
use crate::rank::{Rank, Ranker};
use crate::shares::AccountId;

/// For a stop and a resumption that have not been measured.
const USUAL_OVERHEAD: Span = Span::from_secs(40);
/// A restart loses all progress, so a job that was restarted without end would never finish.
const RESTARTS: u32 = 3;
/// A job moves only if it should run on for this many times as long as the move takes.
const WORTH_MOVING: f64 = 20.0;
/// For an epoch that has not been timed: the longest that the host waits for one.
const LONG_EPOCH: Span = Span::from_hours(1);
/// A job is looked at whenever its run has grown by half, within these bounds.
const BETWEEN_LOOKS: (Span, Span) = (Span::from_secs(30), Span::from_hours(1));

/// A running job, as of the last look at it.
#[derive(Clone, Copy)]
pub struct Resident {
    pub id: JobId,
    pub account: AccountId,
    pub gpus: u32,
    pub rank: Rank,
    /// The running time that its rank stands for.
    pub seconds: f64,
    /// None if it is never stopped.
    pub stop: Option<Stop>,
    pub sharer: Option<Sharer>,
}

/// What stopping a job takes.
#[derive(Clone, Copy)]
pub struct Stop {
    pub mode: StopMode,
    pub from: Time,
    pub wasted_s: f64,
    pub wasted_gpu_s: f64,
    /// The end of one of its epochs, and how long they take.
    epochs: Option<(Time, Span)>,
}

impl Resident {
    pub fn new(
        cluster: &Cluster,
        job: &Job,
        profile: &Profile,
        ranker: &Ranker,
        account: AccountId,
    ) -> Self {
        let (seconds, width) = (ranker.seconds(cluster, job), ranker.width(job));
        Self {
            id: job.id,
            account,
            gpus: job.request.gpus,
            rank: Rank::new(width, seconds),
            seconds,
            stop: Stop::of(cluster, job, profile, width),
            sharer: Sharer::of(job, profile),
        }
    }

    /// Whether it can go on elsewhere, and should run for long enough to make up for the move.
    pub fn is_worth_moving(&self, now: Time) -> bool {
        self.stop.is_some_and(|stop| {
            stop.mode == StopMode::Checkpoint
                && stop.from <= now
                && self.seconds > WORTH_MOVING * stop.wasted_s
        })
    }
}

impl Stop {
    fn of(cluster: &Cluster, job: &Job, profile: &Profile, width: f64) -> Option<Self> {
        let (status, mode) = (&job.status, cluster.stop_mode(job)?);
        let is_restart = mode == StopMode::Restart;
        if job.request.urgent || (is_restart && status.preemptions >= RESTARTS) {
            return None;
        }
        let measured =
            profile.stop_cost.zip(profile.resume_cost).map(|(stop, resume)| stop + resume);
        let lost = if is_restart { next_look(cluster, job) - status.since } else { Span::ZERO };
        let overhead = measured.unwrap_or(USUAL_OVERHEAD);
        let wasted_s = (overhead + lost).as_secs_f64();
        // Whatever the admin's minimum, a job that resumes gets some work done.
        let slice = if status.preemptions > 0 { overhead * 2 } else { Span::ZERO };
        let progress = profile.progress.filter(|_| mode == StopMode::Checkpoint);
        Some(Self {
            mode,
            from: status
                .stoppable_from
                .max(status.lease_until.unwrap_or_default())
                .max(status.since + slice),
            wasted_s,
            wasted_gpu_s: wasted_s * width,
            epochs: progress.map(|it| (it.reported, it.epoch_time.unwrap_or(LONG_EPOCH))),
        })
    }

    /// How long the job would work on, to end its epoch.
    pub fn notice(&self, now: Time) -> Span {
        let rest =
            |(end, length): (Time, Span)| Some(length - Span((now - end).0.checked_rem(length.0)?));
        self.epochs.and_then(rest).unwrap_or_default()
    }
}

fn next_look(cluster: &Cluster, job: &Job) -> Time {
    cluster.now() + ((cluster.now() - job.status.since) / 2).clamp(BETWEEN_LOOKS.0, BETWEEN_LOOKS.1)
}

#[derive(Default)]
pub struct Residents {
    by_node: Vec<Vec<(Resident, Slot)>>,
    /// Each job's nodes, and when it is next looked at.
    entries: BTreeMap<JobId, (Vec<NodeId>, Time)>,
    looks: BTreeSet<(Time, JobId)>,
    stoppable: BTreeSet<JobId>,
}

impl Residents {
    pub fn insert(&mut self, cluster: &Cluster, job: &Job, resident: Resident) {
        self.remove(job.id);
        self.by_node.resize_with(cluster.nodes().len(), Vec::new);
        let (look, allocation) = (next_look(cluster, job), &job.status.allocation);
        for slot in allocation {
            self.by_node[slot.node.index()].push((resident, slot.clone()));
        }
        self.looks.insert((look, job.id));
        self.entries.insert(job.id, (allocation.iter().map(|slot| slot.node).collect(), look));
        if resident.stop.is_some() {
            self.stoppable.insert(job.id);
        }
    }

    pub fn remove(&mut self, job: JobId) {
        let Some((nodes, look)) = self.entries.remove(&job) else { return };
        self.looks.remove(&(look, job));
        self.stoppable.remove(&job);
        for node in nodes {
            self.by_node[node.index()].retain(|(resident, _)| resident.id != job);
        }
    }

    pub fn on(&self, node: NodeId) -> &[(Resident, Slot)] {
        self.by_node.get(node.index()).map_or(&[], Vec::as_slice)
    }

    pub fn get(&self, job: JobId) -> Option<&Resident> {
        let node = *self.entries.get(&job)?.0.first()?;
        self.on(node).iter().map(|(resident, _)| resident).find(|resident| resident.id == job)
    }

    pub fn any_may_stop(&self) -> bool {
        !self.stoppable.is_empty()
    }

    /// A job that is due for another look.
    pub fn due(&self, now: Time) -> Option<JobId> {
        self.looks.first().filter(|&&(due, _)| due <= now).map(|&(_, job)| job)
    }

    /// The other jobs on the GPUs of an allocation.
    pub fn partners(&self, job: JobId, allocation: &[Slot]) -> Vec<&Resident> {
        let mut partners: Vec<&Resident> = Vec::new();
        for own in allocation {
            let overlaps = |slot: &Slot| slot.gpus.iter().any(|gpu| own.gpus.contains(gpu));
            let near = self.on(own.node).iter().filter(|(it, slot)| it.id != job && overlaps(slot));
            partners.extend(near.map(|(partner, _)| partner));
        }
        partners.sort_unstable_by_key(|partner| partner.id);
        partners.dedup_by_key(|partner| partner.id);
        partners
    }
}
