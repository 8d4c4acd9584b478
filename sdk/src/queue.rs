//! The waiting jobs, kept in order as they come and go.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use crate::{
    Backlog, Cluster, Embargo, Explanation, Job, JobId, JobMap, NoRoom, NodeId, Plan, Request,
    Round, ScopeId,
};

/// The most jobs that a strict walk skips behind blocked jobs, looking for one that can use other
/// nodes.
pub(crate) const LOOK_PAST: usize = 100;
pub(crate) const BEHIND: &str = "queued behind other jobs";

/// The waiting jobs, lowest key first, ties in arrival order.
///
/// The cost of a round depends on the jobs that changed and those that a walk visits, and not on
/// the length of the queue.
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
    /// One queue for each scope, so that a walk can skip a blocked scope without visiting its jobs.
    by_scope: Vec<ScopeQueue<K>>,
    places: JobMap<(ScopeId, K)>,
    /// The island of each scope.
    islands: Vec<usize>,
    /// The nodes that do not connect scopes into islands, in ascending order.
    disregarded: Vec<NodeId>,
    /// The jobs that the latest round deferred, which are ahead of nobody.
    deferred: BTreeSet<JobId>,
}

#[derive(Debug)]
struct ScopeQueue<K> {
    jobs: Backlog<K>,
    /// The jobs whose reason for waiting may be out of date: new jobs, and those that the previous
    /// walk visited.
    stale_reasons: Vec<JobId>,
    /// Whether something has changed that could let a job start since the last walk.
    dirty: bool,
}

/// How a [walk](Queue::walk) continues after a job.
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
    /// Continue with the next job.
    Next,
    /// Skip the remaining jobs of this job's scope.
    SkipScope,
    /// Continue with the next job, and say that no job of this scope with as many GPUs could start
    /// now. Later walks skip this job while an earlier one of its size gets this answer too.
    SkipSize,
}

impl<K> Default for Queue<K> {
    fn default() -> Self {
        Self {
            by_scope: Vec::new(),
            places: JobMap::default(),
            islands: Vec::new(),
            disregarded: Vec::new(),
            deferred: BTreeSet::new(),
        }
    }
}

impl<K: Ord + Copy> Queue<K> {
    /// Applies the round's changes. Call it in every round. `key` is called only for jobs that
    /// changed.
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
        self.deferred.clone_from(&round.occupancy.deferred);
        if round.layout_changed() {
            let queue =
                || ScopeQueue { jobs: Backlog::default(), stale_reasons: Vec::new(), dirty: true };
            self.by_scope.resize_with(cluster.scopes.len(), queue);
            self.islands = cluster.islands(|node| self.disregarded.binary_search(&node).is_err());
        }
        if round.has_general_news() {
            self.by_scope.iter_mut().for_each(|queue| queue.jobs.update(round));
        }
        let changed = round.changed_scopes().map(|scopes| {
            let mut islands: Vec<_> = scopes.iter().map(|it| self.islands[it.index()]).collect();
            islands.sort_unstable();
            islands
        });
        for (queue, island) in self.by_scope.iter_mut().zip(&self.islands) {
            queue.dirty |= changed.as_ref().is_none_or(|it| it.binary_search(island).is_ok());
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

    /// Removes a job although it still waits.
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
            self.by_scope[scope.index()].jobs.remove(key, id);
        }
        if let Some((scope, key)) = place {
            let queue = &mut self.by_scope[scope.index()];
            queue.jobs.insert(key, id);
            queue.stale_reasons.push(id);
            self.places.insert(id, (scope, key));
        }
    }

    /// Names nodes that this queue's jobs are never placed on. A change in one scope then causes no
    /// walk of another that shares only those nodes. Call it before the update, in a round in which
    /// the layout has changed.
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

    /// Makes the next walk cover every scope. Call it when the policy's own state has changed, so
    /// that a job could start although the cluster is the same.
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
        self.by_scope.iter_mut().for_each(|queue| queue.dirty = true);
    }

    /// The number of jobs in the queue.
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

    /// Whether the queue has no jobs.
    ///
    /// ```
    /// # use hotberth_sdk::*;
    /// assert!(Queue::<Time>::default().is_empty());
    /// ```
    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    /// Whether any job in the queue could use this node.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// # let mut queue = Queue::default();
    /// # queue.update(round, |job| job.submitted);
    /// assert!(queue.wants(round.cluster(), NodeId(0)));
    /// # });
    /// ```
    pub fn wants(&self, cluster: &Cluster, node: NodeId) -> bool {
        self.by_scope.iter().zip(&cluster.scopes).any(|(queue, scope)| {
            !queue.jobs.is_empty() && scope.nodes.binary_search(&node).is_ok()
        })
    }

    /// Visits jobs in order, in the scopes where something has changed since the last walk.
    ///
    /// `visit` should start each job or say why it waits. Jobs that the walk does not reach get the
    /// reason that they are queued behind others. Jobs that the round already [provides
    /// for](Round::provides_for) are skipped.
    ///
    /// Once `visit` has given [`NoRoom::OverLimit`] as a job's reason, later walks skip the job
    /// while an earlier one of the same owner and size has that reason too. With
    /// [`NoRoom::OutOfService`], they skip it until a node changes.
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
        let (mut heads, mut stale_reasons) = (BinaryHeap::new(), Vec::new());
        for (scope, queue) in self.by_scope.iter_mut().enumerate() {
            if std::mem::take(&mut queue.dirty) || room_was_made {
                stale_reasons.append(&mut queue.stale_reasons);
                heads.extend(queue.jobs.after(None).map(|head| Reverse((head, scope))));
            }
        }

        let mut visited = Vec::new();
        while let Some(Reverse(((key, id), scope))) = heads.pop() {
            let (Some(job), queue) = (cluster.job(id), &mut self.by_scope[scope]) else { continue };
            let onward = if round.provides_for(id) { Onward::Next } else { visit(round, job) };
            visited.push(id);
            if onward == Onward::SkipSize {
                queue.jobs.group_by_size(key, job);
            } else if !queue.jobs.review(round, key, job) {
                queue.stale_reasons.push(id);
            }
            if onward != Onward::SkipScope {
                heads.extend(queue.jobs.after(Some((key, id))).map(|next| Reverse((next, scope))));
            }
        }

        visited.sort_unstable();
        for id in stale_reasons {
            let is_passed_over = visited.binary_search(&id).is_err() && !round.provides_for(id);
            if is_passed_over && self.places.contains_key(&id) {
                round.note(id, BEHIND);
            }
        }
    }

    /// Starts jobs in order, and says why the others wait.
    ///
    /// A job that does not fit keeps every later job off the nodes that it could use, and only off
    /// those, so tenants with their own nodes do not block each other. A job is skipped if it would
    /// not fit even on an idle cluster. If its owner is at a limit, it holds up only that owner's
    /// later jobs.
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
        // `blocked` has, for each scope, the GPU memory and RAM that its latest blocked job asks for.
        let (mut blocked, mut embargo, mut skipped) = (BTreeMap::new(), Embargo::default(), 0);
        self.walk(round, |round, job| {
            let Request { gpus, gpu_memory, memory, .. } = job.request;
            let is_behind = blocked.get(&job.scope).is_some_and(|&(its_gpu_memory, its_memory)| {
                gpus > 0 && gpu_memory >= its_gpu_memory && memory >= its_memory
            });
            let is_open = |node| embargo.is_open(node);
            match (!is_behind).then(|| round.place_on(job, is_open)) {
                Some(Ok(allocation)) => round.propose(Plan::new(reason).start(job.id, allocation)),
                Some(Err(NoRoom::Busy)) => {
                    let kept = round.usable_nodes(job);
                    let is_first = kept.iter().copied().any(is_open);
                    round.note(job.id, if is_first { NoRoom::Busy.reason() } else { BEHIND });
                    kept.iter().for_each(|&node| embargo.close(node));
                    skipped +=
                        usize::from(blocked.insert(job.scope, (gpu_memory, memory)).is_some());
                    if matches!(kept, Cow::Borrowed(_)) || skipped >= LOOK_PAST {
                        return Onward::SkipScope;
                    }
                }
                Some(Err(no_room)) => round.pass_over(job, no_room),
                None => {
                    round.note(job.id, BEHIND);
                    skipped += 1;
                    return if skipped < LOOK_PAST { Onward::Next } else { Onward::SkipScope };
                }
            }
            Onward::Next
        });
    }

    /// The waiting jobs that come before this one and compete for its nodes, in no particular
    /// order.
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
        let rivals = self
            .by_scope
            .iter()
            .zip(&cluster.scopes)
            .filter(move |(_, other)| other.overlaps(scope));
        rivals
            .flat_map(move |(queue, _)| queue.jobs.iter().filter(move |&entry| Some(entry) < own))
            .filter(|(_, id)| !self.deferred.contains(id))
            .filter_map(|(_, id)| cluster.job(id))
    }

    /// Explains a waiting job's position, by counting the jobs and GPUs ahead of it.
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
