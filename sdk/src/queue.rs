//! The waiting jobs, kept in order as they come and go.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use crate::{Cluster, Explanation, Job, JobId, NoRoom, Plan, Round, ScopeId};

const BEHIND: &str = "queued behind other jobs";

/// The waiting jobs, lowest key first, ties in arrival order.
///
/// A round costs as much as what changed in it, however long the queue is.
#[derive(Debug)]
pub struct Queue<K> {
    /// One per scope, so that a blocked scope is left without visiting its jobs.
    lanes: Vec<Lane<K>>,
    places: BTreeMap<JobId, (ScopeId, K)>,
    /// For each node, the last pass in which a waiting job kept later ones off it.
    kept_in: Vec<u64>,
    passes: u64,
}

#[derive(Debug)]
struct Lane<K> {
    jobs: BTreeSet<(K, JobId)>,
    /// The jobs whose reason for waiting must be looked at again: newcomers, and those that had a
    /// reason of their own in the previous pass.
    unsettled: Vec<JobId>,
    /// Whether a pass could now come out otherwise than the last one did.
    stirred: bool,
}

impl<K> Default for Queue<K> {
    fn default() -> Self {
        Self { lanes: Vec::new(), places: BTreeMap::new(), kept_in: Vec::new(), passes: 0 }
    }
}

impl<K: Ord + Copy> Queue<K> {
    /// Follows the round's changes. Call it in every round; `key` is asked only of changed jobs.
    pub fn update(&mut self, round: &Round, mut key: impl FnMut(&Job) -> K) {
        let cluster = round.cluster();
        self.kept_in.resize(cluster.nodes.len(), 0);
        self.lanes.resize_with(cluster.scopes.len(), || Lane {
            jobs: BTreeSet::new(),
            unsettled: Vec::new(),
            stirred: true,
        });
        round.for_each_stirred_scope(|scope| self.lanes[scope.index()].stirred = true);
        for &id in round.changed_jobs() {
            if let Some((scope, key)) = self.places.remove(&id) {
                self.lanes[scope.index()].jobs.remove(&(key, id));
            }
            if let Some(job) = cluster.job(id).filter(|job| job.is_waiting()) {
                let (key, lane) = (key(job), &mut self.lanes[job.scope.index()]);
                lane.jobs.insert((key, id));
                lane.unsettled.push(id);
                self.places.insert(id, (job.scope, key));
            }
        }
    }

    /// Starts jobs in order, and says why the others wait.
    ///
    /// A job that does not fit keeps every later job off the nodes it could use, so tenants with
    /// nodes of their own do not block each other. A job that no other job's end would make room
    /// for, or whose owner is at a limit, is passed over.
    pub fn start_strictly(&mut self, round: &mut Round, reason: &str) {
        let (cluster, room_was_made) = (round.cluster(), round.has_plans());
        let Self { lanes, places, kept_in, passes } = self;
        *passes += 1;
        let (mut cursors, mut heads, mut unsettled) = (Vec::new(), BinaryHeap::new(), Vec::new());
        for lane in lanes.iter_mut().filter(|lane| lane.stirred || room_was_made) {
            lane.stirred = false;
            unsettled.append(&mut lane.unsettled);
            let mut jobs = lane.jobs.iter();
            if let Some(&head) = jobs.next() {
                heads.push(Reverse((head, cursors.len())));
                cursors.push((jobs, &mut lane.unsettled));
            }
        }

        let mut visited = Vec::new();
        while let Some(Reverse(((_, id), lane))) = heads.pop() {
            let Some(job) = cluster.job(id) else { continue };
            let nodes = &cluster.scope(job).nodes;
            if nodes.iter().all(|node| kept_in[node.index()] == *passes) {
                continue;
            }
            visited.push(id);
            cursors[lane].1.push(id);
            match round.place_on(job, |node| kept_in[node.index()] != *passes) {
                Ok(allocation) => round.propose(Plan::new(reason).start(id, allocation)),
                Err(NoRoom::Busy) => {
                    round.note(id, NoRoom::Busy.reason());
                    nodes.iter().for_each(|node| kept_in[node.index()] = *passes);
                    continue;
                }
                Err(passed_over) => round.note(id, passed_over.reason()),
            }
            heads.extend(cursors[lane].0.next().map(|&next| Reverse((next, lane))));
        }

        visited.sort_unstable();
        for id in unsettled
            .into_iter()
            .filter(|id| visited.binary_search(id).is_err() && places.contains_key(id))
        {
            round.note(id, BEHIND);
        }
    }

    /// The waiting jobs that come before this one and compete for its nodes, in no order.
    pub fn ahead_of<'a>(&self, cluster: &'a Cluster, job: &Job) -> impl Iterator<Item = &'a Job> {
        let own = self.places.get(&job.id).map(|&(_, key)| (key, job.id));
        let scope = cluster.scope(job);
        let rivals =
            self.lanes.iter().zip(&cluster.scopes).filter(move |(_, other)| other.overlaps(scope));
        rivals
            .flat_map(move |(lane, _)| {
                lane.jobs.iter().take_while(move |&&entry| Some(entry) < own)
            })
            .filter_map(|&(_, id)| cluster.job(id))
    }

    /// Counts what is ahead of a waiting job.
    pub fn explain(&self, cluster: &Cluster, job: &Job, summary: &str) -> Option<Explanation> {
        self.places.get(&job.id)?;
        let (jobs, gpus) = self.ahead_of(cluster, job).fold((0.0, 0.0), |(jobs, gpus), ahead| {
            (jobs + 1.0, gpus + f64::from(ahead.request.gpus))
        });
        Some(Explanation::new(summary).term("jobs ahead", jobs).term("GPUs they ask for", gpus))
    }
}
