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
    /// One lane per scope, so that a blocked scope is left without visiting its jobs.
    lanes: BTreeMap<ScopeId, BTreeSet<(K, JobId)>>,
    places: BTreeMap<JobId, (ScopeId, K)>,
    /// The jobs whose reason for waiting must be looked at again: newcomers, and those that had a
    /// reason of their own in the previous round.
    unsettled: Vec<JobId>,
}

impl<K> Default for Queue<K> {
    fn default() -> Self {
        Self { lanes: BTreeMap::new(), places: BTreeMap::new(), unsettled: Vec::new() }
    }
}

impl<K: Ord + Copy> Queue<K> {
    /// Follows the round's changes. Call it in every round; `key` is asked only of changed jobs.
    pub fn update(&mut self, round: &Round, mut key: impl FnMut(&Job) -> K) {
        for &id in round.changed_jobs() {
            if let Some((scope, key)) = self.places.remove(&id)
                && let Some(lane) = self.lanes.get_mut(&scope)
            {
                lane.remove(&(key, id));
            }
            if let Some(job) = round.cluster().job(id).filter(|job| job.is_waiting()) {
                let key = key(job);
                self.lanes.entry(job.scope).or_default().insert((key, id));
                self.places.insert(id, (job.scope, key));
                self.unsettled.push(id);
            }
        }
        let places = &self.places;
        self.unsettled.retain(|id| places.contains_key(id));
    }

    /// Starts jobs in order, and says why the others wait.
    ///
    /// A job that does not fit keeps every later job off the nodes it could use, so tenants with
    /// nodes of their own do not block each other. A job that no other job's end would make room
    /// for, or whose owner is at a limit, is passed over.
    pub fn start_strictly(&mut self, round: &mut Round, reason: &str) {
        let cluster = round.cluster();
        let mut lanes: Vec<_> =
            self.lanes.values().filter(|lane| !lane.is_empty()).map(BTreeSet::iter).collect();
        let mut heads: BinaryHeap<_> = lanes
            .iter_mut()
            .enumerate()
            .filter_map(|(lane, jobs)| Some(Reverse((*jobs.next()?, lane))))
            .collect();
        let mut kept = vec![false; cluster.nodes().len()];
        let mut visited = Vec::new();

        while let Some(Reverse(((_, id), lane))) = heads.pop() {
            let Some(job) = cluster.job(id) else { continue };
            let nodes = &cluster.scope(job).nodes;
            if nodes.iter().all(|node| kept[node.index()]) {
                continue;
            }
            visited.push(id);
            match round.place_on(job, |node| !kept[node.index()]) {
                Ok(allocation) => round.propose(Plan::new(reason).start(id, allocation)),
                Err(NoRoom::Busy) => {
                    round.note(id, NoRoom::Busy.reason());
                    nodes.iter().for_each(|node| kept[node.index()] = true);
                    continue;
                }
                Err(passed_over) => round.note(id, passed_over.reason()),
            }
            heads.extend(lanes[lane].next().map(|&next| Reverse((next, lane))));
        }

        visited.sort_unstable();
        for id in self.unsettled.drain(..).filter(|id| visited.binary_search(id).is_err()) {
            round.note(id, BEHIND);
        }
        self.unsettled = visited;
    }

    /// The waiting jobs that come before this one and compete for its nodes, in no order.
    pub fn ahead_of<'a>(&self, cluster: &'a Cluster, job: &Job) -> impl Iterator<Item = &'a Job> {
        let own = self.places.get(&job.id).map(|&(_, key)| (key, job.id));
        let nodes = &cluster.scope(job).nodes;
        let competes = move |scope: ScopeId| {
            cluster.scopes[scope.0 as usize]
                .nodes
                .iter()
                .any(|node| nodes.binary_search(node).is_ok())
        };
        self.lanes
            .iter()
            .filter(move |&(&scope, _)| competes(scope))
            .flat_map(move |(_, lane)| lane.iter().take_while(move |&&entry| Some(entry) < own))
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
