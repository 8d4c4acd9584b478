//! The waiting jobs, in lanes of like ones, so that a tick need not look at them all.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use hotberth_sdk::{Cluster, Job, JobId, ScopeId};

/// If too few GPUs are left for one job of a lane, they are too few for the rest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lane {
    is_low: bool,
    scope: ScopeId,
    gpus: u32,
}

impl Lane {
    pub fn of(job: &Job, is_low: bool) -> Self {
        Self { is_low, scope: job.scope, gpus: job.request.gpus }
    }
}

#[derive(Default)]
pub struct Waiting {
    lanes: BTreeMap<Lane, BTreeSet<JobId>>,
    places: BTreeMap<JobId, Lane>,
}

impl Waiting {
    /// With no lane, the job does not wait.
    pub fn put(&mut self, id: JobId, lane: Option<Lane>) {
        if let Some(old) = self.places.remove(&id)
            && self.lanes.get_mut(&old).is_some_and(|jobs| jobs.remove(&id) && jobs.is_empty())
        {
            self.lanes.remove(&old);
        }
        if let Some(lane) = lane {
            self.lanes.entry(lane).or_default().insert(id);
            self.places.insert(id, lane);
        }
    }

    pub fn scopes(&self) -> impl Iterator<Item = ScopeId> {
        self.lanes.keys().map(|lane| lane.scope)
    }

    /// Visits these jobs and the `running` ones: the high class first, and each in order of submission.
    /// If `visit` returns false, the rest of that job's lane is left out.
    pub fn walk<'a>(
        &self,
        cluster: &'a Cluster,
        mut running: Vec<(bool, &'a Job)>,
        mut visit: impl FnMut(&'a Job) -> bool,
    ) {
        running.sort_by_key(|&(is_low, _)| is_low);
        let mut running = running.into_iter().peekable();
        let mut cursors: Vec<_> = self
            .lanes
            .iter()
            .map(|(lane, jobs)| jobs.iter().map(|&id| (lane.is_low, id)))
            .collect();
        let mut heads: BinaryHeap<_> = (cursors.iter_mut().enumerate())
            .filter_map(|(lane, cursor)| Some(Reverse((cursor.next()?, lane))))
            .collect();
        while let Some(Reverse((rank, lane))) = heads.pop() {
            while let Some((_, job)) = running.next_if(|&(is_low, job)| (is_low, job.id) < rank) {
                visit(job);
            }
            if cluster.job(rank.1).is_some_and(&mut visit) {
                heads.extend(cursors[lane].next().map(|rank| Reverse((rank, lane))));
            }
        }
        running.for_each(|(_, job)| _ = visit(job));
    }
}
