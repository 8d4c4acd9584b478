//! The waiting jobs, kept in order as they come and go.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use crate::{Cluster, Explanation, Job, JobId, NoRoom, NodeId, Plan, Round, ScopeId};

/// How far a strict walk looks behind blocked jobs, for one that can use the nodes they cannot.
pub(crate) const LOOK_PAST: usize = 100;
pub(crate) const BEHIND: &str = "queued behind other jobs";

/// The waiting jobs, lowest key first, ties in arrival order.
///
/// A round costs as much as what changed in it, however long the queue is, plus the jobs that a
/// walk passes over.
///
/// ```
/// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
/// let mut widest_first = Queue::default();
/// widest_first.update(round, |job| std::cmp::Reverse(job.request.gpus));
/// widest_first.start_strictly(round, "the widest");
/// assert!(!round.has_plan_for(narrow.id), "it may not pass the wide job");
/// # });
/// ```
#[derive(Debug)]
pub struct Queue<K> {
    /// One per scope, so that a blocked scope is left without visiting its jobs.
    lanes: Vec<Lane<K>>,
    places: BTreeMap<JobId, (ScopeId, K)>,
    /// For each scope.
    islands: Vec<usize>,
    /// In ascending order.
    disregarded: Vec<NodeId>,
}

#[derive(Debug)]
struct Lane<K> {
    jobs: BTreeSet<(K, JobId)>,
    /// The jobs whose reason for waiting must be looked at again: newcomers, and those that had a
    /// reason of their own in the previous walk.
    unsettled: Vec<JobId>,
    /// Whether a walk could now come out otherwise than the last one did.
    stirred: bool,
}

/// How a [walk](Queue::walk) goes on after a job.
///
/// ```
/// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
/// # let mut queue = Queue::default();
/// # queue.update(round, |job| job.submitted);
/// let mut visits = 0;
/// queue.walk(round, |_, _| {
///     visits += 1;
///     Onward::SkipScope
/// });
/// assert_eq!(visits, 1);
/// # });
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Onward {
    /// With the next job.
    Next,
    /// Without the remaining jobs of this one's scope.
    SkipScope,
}

impl<K> Default for Queue<K> {
    fn default() -> Self {
        Self {
            lanes: Vec::new(),
            places: BTreeMap::new(),
            islands: Vec::new(),
            disregarded: Vec::new(),
        }
    }
}

impl<K: Ord + Copy> Queue<K> {
    /// Follows the round's changes. Call it in every round; `key` is asked only of changed jobs.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// let mut queue = Queue::default();
    /// queue.update(round, |job| (!job.request.urgent, job.submitted));
    /// assert_eq!(queue.len(), 2);
    /// # });
    /// ```
    pub fn update(&mut self, round: &Round, mut key: impl FnMut(&Job) -> K) {
        self.update_some(round, |job| Some(key(job)));
    }

    /// Like [`update`](Self::update), leaving out the jobs that get no key.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// let mut large = Queue::default();
    /// large.update_some(round, |job| (job.request.gpus > 4).then_some(job.submitted));
    /// assert_eq!(large.len(), 1);
    /// # });
    /// ```
    pub fn update_some(&mut self, round: &Round, mut key: impl FnMut(&Job) -> Option<K>) {
        let cluster = round.cluster();
        if round.layout_changed() {
            let lane = || Lane { jobs: BTreeSet::new(), unsettled: Vec::new(), stirred: true };
            self.lanes.resize_with(cluster.scopes.len(), lane);
            self.islands = cluster.islands(|node| self.disregarded.binary_search(&node).is_err());
        }
        let changed = round.changed_scopes();
        for (lane, island) in self.lanes.iter_mut().zip(&self.islands) {
            lane.stirred |= changed.is_none_or(|scopes| {
                scopes.iter().any(|scope| self.islands[scope.index()] == *island)
            });
        }
        for &id in round.changed_jobs() {
            self.put(
                id,
                cluster
                    .job(id)
                    .filter(|job| job.is_waiting())
                    .and_then(|job| Some((job.scope, key(job)?))),
            );
        }
    }

    /// Adds a waiting job that [`update_some`](Self::update_some) left out, or changes its key.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// # let mut queue = Queue::default();
    /// # queue.update(round, |job| job.submitted);
    /// queue.insert(narrow, Time::NEVER);
    /// assert_eq!(queue.ahead_of(round.cluster(), narrow).count(), 1);
    /// # });
    /// ```
    pub fn insert(&mut self, job: &Job, key: K) {
        self.put(job.id, Some((job.scope, key)));
        self.stir();
    }

    /// Takes a job out although it still waits.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// # let mut queue = Queue::default();
    /// # queue.update(round, |job| job.submitted);
    /// queue.remove(wide.id);
    /// assert_eq!(queue.len(), 1);
    /// # });
    /// ```
    pub fn remove(&mut self, job: JobId) {
        self.put(job, None);
    }

    fn put(&mut self, id: JobId, place: Option<(ScopeId, K)>) {
        if let Some((scope, key)) = self.places.remove(&id) {
            self.lanes[scope.index()].jobs.remove(&(key, id));
        }
        if let Some((scope, key)) = place {
            let lane = &mut self.lanes[scope.index()];
            lane.jobs.insert((key, id));
            lane.unsettled.push(id);
            self.places.insert(id, (scope, key));
        }
    }

    /// Names nodes that these jobs are not put on, so that scopes which have only those in common do
    /// not stir each other. Call it before the update, in a round in which the layout has changed.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// let mut queue = Queue::default();
    /// if round.layout_changed() {
    ///     queue.disregard(vec![NodeId(1)]);
    /// }
    /// queue.update(round, |job| job.submitted);
    /// # });
    /// ```
    pub fn disregard(&mut self, mut nodes: Vec<NodeId>) {
        nodes.sort_unstable();
        self.disregarded = nodes;
    }

    /// Has the next walk cover every scope, for when the policy's own reasons have changed.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// # let mut queue = Queue::default();
    /// # queue.update(round, |job| job.submitted);
    /// queue.walk(round, |_, _| Onward::Next);
    /// queue.stir();
    /// queue.start_strictly(round, "on second thoughts");
    /// assert!(round.has_plan_for(narrow.id));
    /// # });
    /// ```
    pub fn stir(&mut self) {
        self.lanes.iter_mut().for_each(|lane| lane.stirred = true);
    }

    /// How many jobs it holds.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// # let mut queue = Queue::default();
    /// # queue.update(round, |job| job.submitted);
    /// assert_eq!(queue.len(), 2);
    /// # });
    /// ```
    pub fn len(&self) -> usize {
        self.places.len()
    }

    /// Whether it holds no job.
    ///
    /// ```
    /// # use hotberth_sdk::*;
    /// assert!(Queue::<Time>::default().is_empty());
    /// ```
    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    /// Whether any of its jobs could use this node.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// # let mut queue = Queue::default();
    /// # queue.update(round, |job| job.submitted);
    /// assert!(queue.wants(round.cluster(), NodeId(0)));
    /// # });
    /// ```
    pub fn wants(&self, cluster: &Cluster, node: NodeId) -> bool {
        self.lanes
            .iter()
            .zip(&cluster.scopes)
            .any(|(lane, scope)| !lane.jobs.is_empty() && scope.nodes.binary_search(&node).is_ok())
    }

    /// Visits jobs in order, in the scopes where something has changed since the last walk.
    ///
    /// `visit` should start each job or say why it waits. The jobs it does not reach are said to be
    /// queued behind others, and those that the round already [provides for](Round::provides_for) are
    /// passed over.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// # let mut queue = Queue::default();
    /// # queue.update(round, |job| job.submitted);
    /// queue.walk(round, |round, job| {
    ///     match round.place(job) {
    ///         Ok(allocation) => round.propose(Plan::new("it fits").start(job.id, allocation)),
    ///         Err(no_room) => round.note(job.id, no_room.reason()),
    ///     }
    ///     Onward::Next
    /// });
    /// assert!(round.has_plan_for(narrow.id));
    /// # });
    /// ```
    pub fn walk<'a>(
        &mut self,
        round: &mut Round<'a>,
        mut visit: impl FnMut(&mut Round<'a>, &'a Job) -> Onward,
    ) {
        let (cluster, room_was_made) = (round.cluster(), round.has_freed());
        let (mut cursors, mut heads, mut unsettled) = (Vec::new(), BinaryHeap::new(), Vec::new());
        for lane in self.lanes.iter_mut().filter(|lane| lane.stirred || room_was_made) {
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
            let (jobs, unsettled) = &mut cursors[lane];
            visited.push(id);
            unsettled.push(id);
            let goes_on = |job| round.provides_for(id) || visit(round, job) == Onward::Next;
            if cluster.job(id).is_some_and(goes_on) {
                heads.extend(jobs.next().map(|&next| Reverse((next, lane))));
            }
        }

        visited.sort_unstable();
        for id in unsettled {
            if visited.binary_search(&id).is_err() && self.places.contains_key(&id) {
                round.note(id, BEHIND);
            }
        }
    }

    /// Starts jobs in order, and says why the others wait.
    ///
    /// A job that does not fit keeps every later job off the nodes it could use, so tenants with
    /// nodes of their own do not block each other. A job that no other job's end would make room
    /// for, or whose owner is at a limit, is passed over.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// # let mut queue = Queue::default();
    /// # queue.update(round, |job| job.submitted);
    /// queue.start_strictly(round, "first in line");
    /// assert!(round.has_plan_for(narrow.id) && !round.has_plan_for(wide.id));
    /// # });
    /// ```
    pub fn start_strictly(&mut self, round: &mut Round, reason: &str) {
        let (mut blocked, mut skipped) = (Vec::<(&Job, Cow<[NodeId]>)>::new(), 0);
        self.walk(round, |round, job| {
            let is_open =
                |node: NodeId| !blocked.iter().any(|(_, kept)| kept.binary_search(&node).is_ok());
            let needs_what_is_kept = |(ahead, _): &(&Job, _)| {
                ahead.scope == job.scope
                    && job.request.gpus > 0
                    && job.request.gpu_memory >= ahead.request.gpu_memory
            };
            if blocked.iter().any(needs_what_is_kept) {
                round.note(job.id, BEHIND);
                skipped += 1;
                return if skipped < LOOK_PAST { Onward::Next } else { Onward::SkipScope };
            }
            match round.place_on(job, is_open) {
                Ok(allocation) => round.propose(Plan::new(reason).start(job.id, allocation)),
                Err(NoRoom::Busy) => {
                    let kept = round.usable_nodes(job);
                    round.note(
                        job.id,
                        if kept.iter().copied().any(is_open) {
                            NoRoom::Busy.reason()
                        } else {
                            BEHIND
                        },
                    );
                    let keeps_all = matches!(kept, Cow::Borrowed(_));
                    blocked.push((job, kept));
                    return if keeps_all { Onward::SkipScope } else { Onward::Next };
                }
                Err(passed_over) => round.note(job.id, passed_over.reason()),
            }
            Onward::Next
        });
    }

    /// The waiting jobs that come before this one and compete for its nodes, in no order.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// # let mut queue = Queue::default();
    /// # queue.update(round, |job| job.submitted);
    /// assert!(queue.ahead_of(round.cluster(), wide).map(|job| job.id).eq([narrow.id]));
    /// # });
    /// ```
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
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// # let mut queue = Queue::default();
    /// # queue.update(round, |job| job.submitted);
    /// let explanation = queue.explain(round.cluster(), wide, "jobs start in order").unwrap();
    /// assert_eq!(explanation.terms[0], ("jobs ahead".into(), 1.0));
    /// # });
    /// ```
    pub fn explain(&self, cluster: &Cluster, job: &Job, summary: &str) -> Option<Explanation> {
        self.places.get(&job.id)?;
        let (jobs, gpus) = self.ahead_of(cluster, job).fold((0.0, 0.0), |(jobs, gpus), ahead| {
            (jobs + 1.0, gpus + f64::from(ahead.request.gpus))
        });
        Some(Explanation::new(summary).term("jobs ahead", jobs).term("GPUs they ask for", gpus))
    }
}
