//! An ordered set of waiting jobs, in which those that cannot start cost nothing to pass.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::rc::Rc;

use crate::{Job, JobId, JobMap, NoRoom, Round};

/// Waiting jobs, lowest key first, for a policy that needs other queues than a
/// [`Queue`](crate::Queue) or [`Turns`](crate::Turns). Both are built from this.
///
/// A walk goes from job to job with [`after`](Self::after), and calls [`review`](Self::review) on
/// each. Of the jobs of one size whose owner is at a limit, later walks then meet only the first.
/// They meet none whose GPUs are out of service.
///
/// ```
/// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
/// let (mut backlog, mut last) = (Backlog::default(), None);
/// backlog.insert(narrow.submitted, narrow.id);
/// while let Some((key, id)) = backlog.after(last) {
///     let job = round.cluster().job(id).unwrap();
///     match round.place(job) {
///         Ok(allocation) => round.propose(Plan::new("it fits").start(id, allocation)),
///         Err(no_room) => round.note(id, no_room.reason()),
///     }
///     backlog.review(round, key, job);
///     last = Some((key, id));
/// }
/// assert!(round.has_plan_for(narrow.id));
/// # });
/// ```
#[derive(Clone, Debug)]
pub struct Backlog<K> {
    /// The jobs that a walk meets. They include the first of each group.
    open: BTreeSet<(K, JobId)>,
    /// The sets of jobs that wait for the same thing, of which a walk meets only the first.
    groups: BTreeMap<Rc<Demand>, BTreeSet<(K, JobId)>>,
    group_of: JobMap<Rc<Demand>>,
    out_of_service: BTreeSet<(K, JobId)>,
}

/// What the jobs of a group wait for.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Demand {
    /// This many free GPUs.
    Room(u32),
    /// Enough of their owner's limit. They have a `user` only if users have a limit.
    Limit { gpus: u32, min_gpus: Option<u32>, user: Option<String>, tenant: String },
}

impl Demand {
    fn limit(round: &Round, job: &Job) -> Self {
        let (request, rules) = (&job.request, round.cluster().rules());
        let user = rules.max_gpus_per_user.map(|_| request.user.clone());
        Self::Limit {
            gpus: request.gpus,
            min_gpus: request.min_gpus,
            user,
            tenant: request.tenant.clone(),
        }
    }
}

impl<K> Default for Backlog<K> {
    fn default() -> Self {
        Self {
            open: BTreeSet::new(),
            groups: BTreeMap::new(),
            group_of: JobMap::default(),
            out_of_service: BTreeSet::new(),
        }
    }
}

impl<K: Ord + Copy> Backlog<K> {
    /// Applies changes to nodes and limits. Call it in every round that has
    /// [general news](Round::has_general_news).
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// let mut backlog = Backlog::<Time>::default();
    /// backlog.update(round);
    /// # });
    /// ```
    pub fn update(&mut self, round: &Round) {
        if round.layout_changed() {
            self.open.extend(std::mem::take(&mut self.out_of_service));
        }
        if round.rules_changed() {
            self.group_of.clear();
            self.open.extend(std::mem::take(&mut self.groups).into_values().flatten());
        }
    }

    /// Adds a job that is not in the backlog.
    ///
    /// ```
    /// # use hotberth_sdk::*;
    /// let mut backlog = Backlog::default();
    /// backlog.insert(Time(5), JobId(1));
    /// assert!(!backlog.is_empty());
    /// ```
    pub fn insert(&mut self, key: K, job: JobId) {
        self.open.insert((key, job));
    }

    /// Removes a job that was added with this key. Returns whether it was there.
    ///
    /// ```
    /// # use hotberth_sdk::*;
    /// assert!(!Backlog::default().remove(Time(5), JobId(1)));
    /// ```
    pub fn remove(&mut self, key: K, job: JobId) -> bool {
        let was_grouped = self.leave_group((key, job));
        self.open.remove(&(key, job)) || was_grouped || self.out_of_service.remove(&(key, job))
    }

    /// Returns the job that a walk meets after `last`, or with `None` the first.
    ///
    /// ```
    /// # use hotberth_sdk::*;
    /// let mut backlog = Backlog::default();
    /// backlog.insert('b', JobId(1));
    /// backlog.insert('a', JobId(2));
    /// assert_eq!(backlog.after(backlog.after(None)), Some(('b', JobId(1))));
    /// ```
    pub fn after(&self, last: Option<(K, JobId)>) -> Option<(K, JobId)> {
        match last {
            Some(last) => self.open.range((Bound::Excluded(last), Bound::Unbounded)).next(),
            None => self.open.first(),
        }
        .copied()
    }

    /// Takes note of how a job's visit ended. If the [reason](NoRoom::reason) given for it is that
    /// its owner is at a limit or that its GPUs are out of service, and that is so, the job is set
    /// aside. Returns whether it was.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// let mut backlog = Backlog::default();
    /// backlog.insert((), wide.id);
    /// round.note(wide.id, NoRoom::Busy.reason());
    /// assert!(!backlog.review(round, (), wide));
    /// # });
    /// ```
    pub fn review(&mut self, round: &Round, key: K, job: &Job) -> bool {
        let (entry, obstacle) = ((key, job.id), round.lasting_obstacle(job));
        match obstacle {
            Some(NoRoom::OverLimit) if self.waits_for_limit(job.id) => {}
            Some(NoRoom::OverLimit) => {
                self.reopen(entry);
                self.join_group(Demand::limit(round, job), entry);
            }
            Some(_) if self.remove(key, job.id) => _ = self.out_of_service.insert(entry),
            _ => self.reopen(entry),
        }
        obstacle.is_some()
    }

    /// Whether a job's last [review](Self::review) found its owner at a limit.
    ///
    /// ```
    /// # use hotberth_sdk::*;
    /// let mut backlog = Backlog::default();
    /// backlog.insert((), JobId(1));
    /// assert!(!backlog.waits_for_limit(JobId(1)));
    /// ```
    pub fn waits_for_limit(&self, job: JobId) -> bool {
        matches!(self.group_of.get(&job).map(Rc::as_ref), Some(Demand::Limit { .. }))
    }

    /// Whether there are no jobs, not even any that are set aside.
    ///
    /// ```
    /// # use hotberth_sdk::*;
    /// assert!(Backlog::<Time>::default().is_empty());
    /// ```
    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.out_of_service.is_empty()
    }

    /// All jobs, including those that are set aside, in no particular order.
    ///
    /// ```
    /// # use hotberth_sdk::*;
    /// let mut backlog = Backlog::default();
    /// backlog.insert('a', JobId(1));
    /// assert!(backlog.iter().eq([('a', JobId(1))]));
    /// ```
    pub fn iter(&self) -> impl Iterator<Item = (K, JobId)> {
        let followers = self.groups.values().flat_map(|group| group.iter().skip(1));
        self.open.iter().chain(followers).chain(&self.out_of_service).copied()
    }

    /// Sets a job aside behind the earlier ones that wait for as many GPUs. One that is behind its
    /// owner's others stays there, or all of those would move back and forth.
    pub(crate) fn group_by_size(&mut self, key: K, job: &Job) {
        if !self.group_of.contains_key(&job.id) {
            self.join_group(Demand::Room(job.request.gpus), (key, job.id));
        }
    }

    /// Lets walks meet a job again if it is in a group.
    fn reopen(&mut self, entry: (K, JobId)) {
        // A caller may review a job that no walk met, so it may not be among the open ones.
        if self.leave_group(entry) {
            self.open.insert(entry);
        }
    }

    fn join_group(&mut self, demand: Demand, entry: (K, JobId)) {
        if !self.open.contains(&entry) {
            return;
        }
        let known = self.groups.get_key_value(&demand).map(|(known, _)| known.clone());
        let demand = known.unwrap_or_else(|| demand.into());
        self.group_of.insert(entry.1, demand.clone());
        let group = self.groups.entry(demand).or_default();
        if let Some(&first) = group.first() {
            self.open.remove(&first.max(entry));
        }
        group.insert(entry);
    }

    /// Takes a job out of its group, whose next job a walk will then meet. Returns whether the job
    /// was in one.
    fn leave_group(&mut self, entry: (K, JobId)) -> bool {
        let Some(demand) = self.group_of.remove(&entry.1) else { return false };
        let Some(group) = self.groups.get_mut(&demand) else { return false };
        group.remove(&entry);
        match group.first() {
            Some(&first) => _ = self.open.insert(first),
            None => _ = self.groups.remove(&demand),
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::{Bench, gpus};
    use crate::{JobId, NodeId, Onward, Plan, Queue, Request, Rules, Time};

    /// Starts every job that fits. Returns the jobs that it started, and how many it visited.
    fn walk(bench: &mut Bench, queue: &mut Queue<Time>) -> (Vec<JobId>, usize) {
        let mut visits = 0;
        let decision = bench.round(|round| {
            queue.update(round, |job| job.submitted);
            queue.stir();
            queue.walk(round, |round, job| {
                visits += 1;
                match round.place(job) {
                    Ok(allocation) => round.propose(Plan::new("").start(job.id, allocation)),
                    Err(no_room) => round.note(job.id, no_room.reason()),
                }
                Onward::Next
            });
        });
        (decision.started(), visits)
    }

    fn limited_to(gpus: u32) -> Rules {
        Rules { max_gpus_per_user: Some(gpus), ..Rules::default() }
    }

    #[test]
    fn jobs_at_a_limit_are_met_once_and_keep_their_order() {
        let (mut bench, mut queue) = (Bench::new(&[8]), Queue::default());
        bench.set_rules(limited_to(2));
        let ids: Vec<JobId> = (0..100).map(|_| bench.submit(gpus(1))).collect();
        assert_eq!(walk(&mut bench, &mut queue), (ids[..2].to_vec(), 100));
        assert_eq!(walk(&mut bench, &mut queue), (vec![], 1));

        [0, 1, 2, 4].into_iter().for_each(|position| bench.finish(ids[position]));
        assert_eq!(walk(&mut bench, &mut queue), (vec![ids[3], ids[5]], 3));
        assert_eq!(walk(&mut bench, &mut queue), (vec![], 1));
        assert_eq!(
            queue.ahead_of(bench.cluster(), bench.cluster().job(ids[99]).unwrap()).count(),
            93
        );
    }

    #[test]
    fn a_job_that_leaves_its_group_out_of_turn_is_met_again() {
        let (mut bench, mut backlog) = (Bench::new(&[2]), super::Backlog::default());
        bench.set_rules(limited_to(1));
        let running = bench.run(gpus(1));
        let [first, second] = [1, 1].map(|width| bench.submit(gpus(width)));
        bench.round(|round| {
            for id in [first, second] {
                backlog.insert((), id);
                round.note(id, crate::NoRoom::OverLimit.reason());
                backlog.review(round, (), round.cluster().job(id).unwrap());
            }
        });
        assert_eq!(backlog.after(Some(((), first))), None);
        bench.finish(running);
        bench.round(|round| _ = backlog.review(round, (), round.cluster().job(second).unwrap()));
        assert_eq!(backlog.after(Some(((), first))), Some(((), second)));
    }

    #[test]
    fn a_new_kind_of_limit_regroups_the_jobs() {
        let (mut bench, mut queue) = (Bench::new(&[8]), Queue::default());
        let [_, _, bob] = ["ann", "ann", "bob"].map(|user| {
            bench.submit(Request { user: user.into(), tenant: "all".into(), ..gpus(1) })
        });
        let mut tenant = bench.cluster().tenant("all").unwrap().clone();
        tenant.max_gpus = Some(1);
        bench.set_tenant(tenant.clone());
        walk(&mut bench, &mut queue);

        tenant.max_gpus = None;
        bench.set_tenant(tenant);
        bench.set_rules(limited_to(1));
        assert_eq!(walk(&mut bench, &mut queue).0, [bob]);
    }

    #[test]
    fn jobs_whose_gpus_are_out_of_service_return_with_them() {
        let (mut bench, mut queue) = (Bench::new(&[2]), Queue::default());
        bench.change_node(NodeId(0), |node| node.gpus[0].ready = false);
        let ids: Vec<JobId> = (0..100).map(|_| bench.submit(gpus(2))).collect();
        assert_eq!(walk(&mut bench, &mut queue), (vec![], 100));
        assert_eq!(walk(&mut bench, &mut queue), (vec![], 0));

        bench.change_node(NodeId(0), |node| node.gpus[0].ready = true);
        assert_eq!(walk(&mut bench, &mut queue).0, [ids[0]]);
    }
}
