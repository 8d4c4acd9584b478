//! A fake host for testing job policies.

use super::{Decision, Records, with_records};
use crate::mirror::Mirror;
use crate::placement::Placer;
use crate::records::PastJob;
use crate::{
    Action, Attributes, Capabilities, Cluster, Gpu, Job, JobId, Node, NodeId, Outcome, Phase,
    Policy, Request, Round, Rules, Scope, ScopeId, Span, Status, StopMode, Tenant, TenantFacts,
    Throttle, Time,
};

/// A fake host for tests. It carries out every plan at once, lets all jobs use all nodes and
/// validates nothing. To test validity, write a scenario.
///
/// ```
/// # use hotberth_sdk::{testing::*, *};
/// let (mut bench, mut queue) = (Bench::new(&[2]), Queue::default());
/// let mut fifo = |round: &mut Round| {
///     queue.update(round, |job| job.submitted);
///     queue.start_strictly(round, "first in line");
/// };
/// let [first, second] = [2, 1].map(|size| bench.submit(gpus(size)));
/// assert_eq!(bench.round(&mut fifo).started(), [first]);
/// bench.finish(first);
/// assert_eq!(bench.round(&mut fifo).started(), [second]);
/// ```
pub struct Bench {
    mirror: Mirror,
    submitted: u64,
}

impl Bench {
    /// Creates a bench at time zero. `nodes` gives each node's number of GPUs.
    ///
    /// ```
    /// # use hotberth_sdk::{testing::*, *};
    /// assert_eq!(Bench::new(&[8, 8, 4]).cluster().nodes().len(), 3);
    /// ```
    pub fn new(nodes: &[usize]) -> Self {
        with_records(|records| *records = Records::default());
        let (mut mirror, ids) = (Mirror::default(), (0..nodes.len() as u32).map(NodeId));
        for (id, &gpus) in ids.clone().zip(nodes) {
            mirror.set_node(Node {
                id,
                name: format!("node-{}", id.0),
                gpus: vec![Gpu { model: "simulated".into(), ready: true, ..Gpu::default() }; gpus],
                cpus: None,
                memory: None,
                reserved_for: None,
                labels: Vec::new(),
                capabilities: Capabilities::all(),
                attributes: Attributes::default(),
            });
        }
        mirror.set_scope(Scope { id: ScopeId(0), nodes: ids.collect(), excluded: Vec::new() });
        Self { mirror, submitted: 0 }
    }

    /// The cluster as the next round will see it.
    ///
    /// ```
    /// # use hotberth_sdk::{testing::*, *};
    /// assert_eq!(Bench::new(&[4]).cluster().now(), Time(0));
    /// ```
    pub fn cluster(&self) -> &Cluster {
        &self.mirror.cluster
    }

    /// Gives a node cores or labels, or takes a GPU out of service.
    ///
    /// ```
    /// # use hotberth_sdk::{testing::*, *};
    /// let mut bench = Bench::new(&[4]);
    /// bench.change_node(NodeId(0), |node| node.gpus[0].ready = false);
    /// bench.round(|round| assert_eq!(round.free_gpus(NodeId(0)), 3));
    /// ```
    pub fn change_node(&mut self, id: NodeId, change: impl FnOnce(&mut Node)) {
        let mut node = self.cluster().node(id).clone();
        change(&mut node);
        self.mirror.set_node(node);
    }

    /// Adds or changes a tenant.
    ///
    /// ```
    /// # use hotberth_sdk::{testing::*, *};
    /// let mut bench = Bench::new(&[4]);
    /// bench.set_tenant(Tenant { name: "vision".into(), weight: 3.0, max_gpus: None });
    /// assert_eq!(bench.cluster().tenants().count(), 1);
    /// ```
    pub fn set_tenant(&mut self, tenant: Tenant) {
        let facts = TenantFacts { shares: tenant.weight, ..TenantFacts::default() };
        self.set_tenant_with(tenant, facts);
    }

    /// Adds or changes a tenant that has a parent, labels or attributes.
    ///
    /// ```
    /// # use hotberth_sdk::{testing::*, *};
    /// let mut bench = Bench::new(&[4]);
    /// let facts = TenantFacts { labels: vec!["teaching".into()], ..TenantFacts::default() };
    /// bench.set_tenant_with(Tenant { name: "course".into(), weight: 1.0, max_gpus: None }, facts);
    /// assert_eq!(bench.cluster().tenant_facts("course").unwrap().labels, ["teaching"]);
    /// ```
    pub fn set_tenant_with(&mut self, tenant: Tenant, facts: TenantFacts) {
        self.mirror.set_tenant(tenant, facts);
    }

    /// Sets the admin's rules. By default there are no limits, and no minimum run time.
    ///
    /// ```
    /// # use hotberth_sdk::{testing::*, *};
    /// let mut bench = Bench::new(&[4]);
    /// bench.set_rules(Rules { max_gpus_per_user: Some(2), ..Rules::default() });
    /// let id = bench.submit(gpus(4));
    /// bench.round(|round| assert!(round.is_over_limit(round.cluster().job(id).unwrap())));
    /// ```
    pub fn set_rules(&mut self, rules: Rules) {
        self.mirror.set_rules(rules);
    }

    /// Lets time pass.
    ///
    /// ```
    /// # use hotberth_sdk::{testing::*, *};
    /// let mut bench = Bench::new(&[4]);
    /// bench.pass(Span::DAY);
    /// assert_eq!(bench.cluster().now(), Time(0) + Span::DAY);
    /// ```
    pub fn pass(&mut self, span: Span) {
        self.mirror.cluster.now = self.cluster().now + span;
    }

    /// Queues a job.
    ///
    /// ```
    /// # use hotberth_sdk::{testing::*, *};
    /// let mut bench = Bench::new(&[4]);
    /// let id = bench.submit(Request { urgent: true, ..gpus(2) });
    /// assert!(bench.cluster().job(id).is_some_and(Job::is_waiting));
    /// ```
    pub fn submit(&mut self, request: Request) -> JobId {
        self.submitted += 1;
        let (id, now) = (JobId(self.submitted), self.cluster().now);
        if self.cluster().tenant(&request.tenant).is_none() {
            self.set_tenant(Tenant { name: request.tenant.clone(), weight: 1.0, max_gpus: None });
        }
        let status = Status { footprint: request.gpu_memory, ..waiting(now) };
        self.mirror.add_job(Job { id, submitted: now, scope: ScopeId(0), request, status }.into());
        id
    }

    /// Starts a job without asking the policy.
    ///
    /// ```
    /// # use hotberth_sdk::{testing::*, *};
    /// let mut bench = Bench::new(&[4]);
    /// bench.run(gpus(3));
    /// bench.round(|round| assert_eq!(round.free_gpus(NodeId(0)), 1));
    /// ```
    ///
    /// # Panics
    ///
    /// If there is no room.
    #[track_caller]
    pub fn run(&mut self, request: Request) -> JobId {
        let id = self.submit(request);
        let Mirror { cluster, occupancy, .. } = &self.mirror;
        let placed = Placer::new(cluster, occupancy, &cluster.jobs[&id]).find(|_| true, |_| true);
        self.apply(&Action::Start(id, placed.expect("the job should fit"), None));
        id
    }

    /// Ends a job, which is cancelled unless it was running.
    ///
    /// ```
    /// # use hotberth_sdk::{testing::*, *};
    /// let mut bench = Bench::new(&[4]);
    /// let id = bench.run(gpus(1));
    /// bench.finish(id);
    /// assert_eq!(records::history(0).count(), 1);
    /// ```
    pub fn finish(&mut self, id: JobId) {
        let is_running = self.cluster().job(id).is_some_and(Job::is_running);
        self.end(id, if is_running { Outcome::Completed } else { Outcome::Cancelled });
    }

    fn end(&mut self, id: JobId, outcome: Outcome) {
        let Some(job) = self.cluster().job(id) else { return };
        let now = self.cluster().now;
        with_records(|records| {
            records.history.push(PastJob {
                sequence: records.history.last().map_or(0, |last| last.sequence + 1),
                id,
                request: job.request.clone(),
                submitted: job.submitted,
                ended: now,
                ran_for: job.ran_for(now),
                cpus: job.cpus(),
                gpu_model: None,
                outcome,
                profile: records.profiles.remove(&id),
            });
        });
        self.mirror.end_job(id);
    }

    /// Calls the policy once, carries out its plans, and trains it if it asks for that.
    ///
    /// ```
    /// # use hotberth_sdk::{testing::*, *};
    /// fn starts_a_lone_job(policy: &mut impl Policy) -> bool {
    ///     let mut bench = Bench::new(&[4]);
    ///     let id = bench.submit(gpus(1));
    ///     bench.decide(policy).started() == [id]
    /// }
    /// ```
    pub fn decide(&mut self, policy: &mut impl Policy) -> Decision {
        let decision = self.round(|round| policy.decide(round));
        if decision.train {
            let blob = policy.train(self.cluster().now);
            (self.mirror.changes.trained, self.mirror.changes.is_general) =
                (Some(blob.is_some()), true);
            save(blob);
        }
        decision
    }

    /// Like [`decide`](Self::decide), with a closure for the policy.
    ///
    /// ```
    /// # use hotberth_sdk::{testing::*, *};
    /// let mut bench = Bench::new(&[4]);
    /// let id = bench.submit(gpus(1));
    /// assert_eq!(bench.round(|round| round.note(id, "not yet")).waiting, [(id, "not yet".into())]);
    /// ```
    pub fn round(&mut self, decide: impl FnOnce(&mut Round)) -> Decision {
        let decision = self.mirror.round(decide);
        decision.plans.iter().flat_map(|plan| &plan.actions).for_each(|it| self.apply(it));
        decision.ended.iter().for_each(|&(job, _)| self.end(job, Outcome::Cancelled));
        save(decision.blob.clone());
        decision
    }

    /// Makes the next round report the whole current state, as a fresh instance of the policy
    /// needs.
    ///
    /// ```
    /// # use hotberth_sdk::{testing::*, *};
    /// let mut bench = Bench::new(&[4]);
    /// let id = bench.run(gpus(1));
    /// bench.round(|_| {});
    /// bench.restart();
    /// bench.round(|round| assert_eq!(round.changed_jobs(), [id]));
    /// ```
    pub fn restart(&mut self) {
        let Cluster { now, rules, nodes, scopes, tenants, tenant_facts, mut jobs, ids, .. } =
            std::mem::take(&mut self.mirror).cluster;
        self.mirror.cluster.now = now;
        self.mirror.set_rules(rules);
        let tenants = tenants.into_values().zip(tenant_facts.into_values());
        tenants.for_each(|(tenant, facts)| self.mirror.set_tenant(tenant, facts));
        nodes.into_iter().for_each(|node| self.mirror.set_node(node));
        scopes.into_iter().for_each(|scope| self.mirror.set_scope(scope));
        ids.iter().filter_map(|id| jobs.remove(id)).for_each(|job| self.mirror.add_job(job));
    }

    fn apply(&mut self, action: &Action) {
        let Some(job) = self.cluster().job(action.job()) else { return };
        let (now, mut old) = (self.cluster().now, job.status.clone());
        let status = match *action {
            Action::Start(_, ref allocation, lease_until) => Status {
                phase: Phase::Running,
                since: now,
                allocation: allocation.clone(),
                stoppable_from: now + self.cluster().rules.min_run,
                lease_until,
                frozen_on: None,
                ..old
            },
            Action::Stop(..) | Action::CheckpointAfterEpoch(..) => Status {
                frozen_on: matches!(action, Action::Stop(_, StopMode::Freeze))
                    .then_some(old.allocation),
                preemptions: old.preemptions + 1,
                ran_for: job.ran_for(now),
                footprint: old.footprint,
                ..waiting(now)
            },
            Action::Renew(_, until) => Status { lease_until: Some(until), ..old },
            Action::Resize(_, cpus) => {
                old.allocation.iter_mut().for_each(|slot| slot.cpus = cpus);
                old
            }
            Action::Throttle(_, throttle) => Status { throttle, ..old },
        };
        self.mirror.change_job(action.job(), status);
    }
}

impl Decision {
    /// The jobs that the plans start, in order.
    ///
    /// ```
    /// # use hotberth_sdk::{testing::*, *};
    /// let mut bench = Bench::new(&[4]);
    /// let id = bench.submit(gpus(1));
    /// assert_eq!(bench.round(|round| round.serve_overdue(Span::ZERO)).started(), [id]);
    /// ```
    pub fn started(&self) -> Vec<JobId> {
        self.jobs_of(|action| matches!(action, Action::Start(..)))
    }

    /// The jobs that the plans stop, in order.
    ///
    /// ```
    /// # use hotberth_sdk::{testing::*, *};
    /// let mut bench = Bench::new(&[4]);
    /// let id = bench.run(Request { interrupt: Some(StopMode::Restart), ..gpus(1) });
    /// let stop = Plan::new("its time is up").stop(id, StopMode::Restart);
    /// assert_eq!(bench.round(|round| round.propose(stop)).stopped(), [id]);
    /// ```
    pub fn stopped(&self) -> Vec<JobId> {
        self.jobs_of(|action| matches!(action, Action::Stop(..) | Action::CheckpointAfterEpoch(..)))
    }

    fn jobs_of(&self, is_meant: fn(&&Action) -> bool) -> Vec<JobId> {
        self.plans.iter().flat_map(|plan| &plan.actions).filter(is_meant).map(Action::job).collect()
    }
}

fn save(blob: Option<Vec<u8>>) {
    with_records(|records| records.blob = blob.or(records.blob.take()));
}

fn waiting(since: Time) -> Status {
    Status {
        phase: Phase::Waiting,
        since,
        allocation: Vec::new(),
        stoppable_from: Time(0),
        lease_until: None,
        throttle: Throttle { memory: 100, network: 100 },
        frozen_on: None,
        preemptions: 0,
        ran_for: Span::ZERO,
        footprint: None,
    }
}
