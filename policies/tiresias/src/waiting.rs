//! Groups similar waiting jobs into buckets, so that a tick need not visit them all.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use hotberth_sdk::{Backlog, Job, JobId, JobMap, Round, ScopeId};

/// The key of a group of jobs. If too few GPUs are left for one of them, too few are left for the
/// rest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bucket {
    is_low: bool,
    scope: ScopeId,
    gpus: u32,
}

impl Bucket {
    pub fn of(job: &Job, is_low: bool) -> Self {
        Self { is_low, scope: job.scope, gpus: job.request.gpus }
    }
}

#[derive(Default)]
pub struct Waiting {
    buckets: BTreeMap<Bucket, Backlog<()>>,
    places: JobMap<Bucket>,
}

impl Waiting {
    pub fn update(&mut self, round: &Round) {
        if round.has_general_news() {
            self.buckets.values_mut().for_each(|jobs| jobs.update(round));
        }
    }

    /// Moves a job to a bucket, or removes it if `bucket` is `None`.
    pub fn put(&mut self, id: JobId, bucket: Option<Bucket>) {
        if let Some(old) = self.places.remove(&id)
            && self.buckets.get_mut(&old).is_some_and(|jobs| jobs.remove((), id) && jobs.is_empty())
        {
            self.buckets.remove(&old);
        }
        if let Some(bucket) = bucket {
            self.buckets.entry(bucket).or_default().insert((), id);
            self.places.insert(id, bucket);
        }
    }

    pub fn scopes(&self) -> impl Iterator<Item = ScopeId> {
        self.buckets.keys().map(|bucket| bucket.scope)
    }

    /// Visits the waiting and the `running` jobs: the high class first, and each class in order of
    /// submission. If `visit` returns false, the rest of that job's bucket is skipped.
    pub fn walk<'a>(
        &mut self,
        round: &mut Round<'a>,
        mut running: Vec<(bool, &'a Job)>,
        mut visit: impl FnMut(&mut Round<'a>, &'a Job) -> bool,
    ) {
        running.sort_by_key(|&(is_low, _)| is_low);
        let mut running = running.into_iter().peekable();
        let head = |bucket: Bucket, ((), id): ((), JobId)| Reverse(((bucket.is_low, id), bucket));
        let mut heads: BinaryHeap<_> = (self.buckets.iter())
            .filter_map(|(&bucket, jobs)| Some(head(bucket, jobs.after(None)?)))
            .collect();
        while let Some(Reverse((rank, bucket))) = heads.pop() {
            while let Some((_, job)) = running.next_if(|&(is_low, job)| (is_low, job.id) < rank) {
                visit(round, job);
            }
            if let Some((job, jobs)) =
                round.cluster().job(rank.1).zip(self.buckets.get_mut(&bucket))
            {
                let goes_on = visit(round, job);
                jobs.review(round, (), job);
                let next = jobs.after(Some(((), job.id))).filter(|_| goes_on);
                heads.extend(next.map(|next| head(bucket, next)));
            }
        }
        running.for_each(|(_, job)| _ = visit(round, job));
    }
}
