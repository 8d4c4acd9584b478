//! The component's exports, in terms of a [`Policy`]. Public only for `export_policy!`.

use std::cell::RefCell;
use std::marker::PhantomData;

use bindings::exports::hotberth::policy::job_scheduler;
pub(crate) use bindings::hotberth::policy as wit;
use wit::decisions::{self, Decision, Event};

use crate::occupancy::{Direction, Occupancy};
use crate::round::{News, Reasons};
use crate::{Cluster, Job, JobId, Level, Node, Policy, Round, Scope, Settings, Time};

#[allow(
    unsafe_code,
    missing_docs,
    clippy::undocumented_unsafe_blocks,
    reason = "generated ABI glue"
)]
pub mod bindings {
    wit_bindgen::generate!({
        path: "wit",
        inline: "package hotberth:sdk; world job {
            import hotberth:policy/logging@0.1.0;
            import hotberth:policy/records@0.1.0;
            export hotberth:policy/job-scheduler@0.1.0;
        }",
        world: "hotberth:sdk/job",
        generate_all,
        generate_unused_types: true,
        pub_export_macro: true,
        export_macro_name: "export_scheduler",
    });

    #[doc(hidden)]
    #[macro_export]
    macro_rules! __export_job_policy {
        ($guest:ident with_types_in $($bindings:tt)*) => {
            $crate::guest::plugin::export!($guest with_types_in $crate::guest::plugin);
            $crate::guest::bindings::export_scheduler!($guest with_types_in $($bindings)*);
        };
    }
    pub use __export_job_policy as export;
}

/// Both worlds export `plugin`, and a crate can generate an export only once. So each world is
/// generated without it, and a component joins the two parts.
#[allow(
    unsafe_code,
    missing_docs,
    clippy::undocumented_unsafe_blocks,
    reason = "generated ABI glue"
)]
pub mod plugin {
    wit_bindgen::generate!({
        path: "wit",
        inline: "package hotberth:sdk; world plugin { export hotberth:policy/plugin@0.1.0; }",
        world: "hotberth:sdk/plugin",
        with: { "hotberth:policy/base@0.1.0": crate::guest::wit::base },
        generate_all,
        pub_export_macro: true,
    });
    pub use exports::hotberth::policy::plugin::Guest;
}

/// A policy with the mirror that the SDK keeps for it.
struct Instance<P> {
    policy: P,
    cluster: Cluster,
    occupancy: Occupancy,
    reasons: Reasons,
    /// Empty between calls, and kept for its capacity.
    news: News,
}

/// Hides the policy's type, since a static cannot be generic.
trait Scheduler {
    fn decide(&mut self, now: Time, events: Vec<Event>) -> Decision;
    fn explain(&mut self, now: Time, job: JobId) -> Option<decisions::Explanation>;
    fn train(&self, now: Time) -> Option<Vec<u8>>;
}

impl<P: Policy> Scheduler for Instance<P> {
    fn decide(&mut self, now: Time, events: Vec<Event>) -> Decision {
        self.cluster.now = now;
        let mut news = std::mem::take(&mut self.news);
        for event in events {
            self.learn(event, &mut news);
        }
        news.changed.sort_unstable();
        news.changed.dedup();
        if news.is_general {
            self.occupancy.review_limits(&self.cluster);
        }

        let mut round = Round::new(&self.cluster, &news, &mut self.occupancy, &mut self.reasons);
        self.policy.decide(&mut round);
        let answer = round.finish();
        self.news = news.emptied();
        answer.into()
    }

    fn explain(&mut self, now: Time, job: JobId) -> Option<decisions::Explanation> {
        self.cluster.now = now;
        self.policy.explain(&self.cluster, self.cluster.job(job)?).map(Into::into)
    }

    fn train(&self, now: Time) -> Option<Vec<u8>> {
        self.policy.train(now)
    }
}

impl<P> Instance<P> {
    fn learn(&mut self, event: Event, news: &mut News) {
        let Cluster { rules, nodes, scopes, tenants, jobs, .. } = &mut self.cluster;
        news.is_general |= !matches!(
            event,
            Event::JobAdded(_) | Event::JobChanged(_) | Event::JobEnded(_) | Event::Woken
        );
        news.layout_changed |= matches!(event, Event::ScopeChanged(_) | Event::NodeChanged(_));
        match event {
            Event::RulesChanged(changed) => *rules = changed.into(),
            Event::TenantChanged(tenant) => {
                drop(tenants.insert(tenant.name.clone(), tenant.into()))
            }
            Event::NodeChanged(node) => {
                let node = Node::from(node);
                self.occupancy.node_changed(&node);
                put(nodes, node.id.index(), node);
            }
            Event::ScopeChanged(scope) => put(scopes, scope.id as usize, Scope::from(scope)),
            Event::JobAdded(job) => {
                let job = Box::new(Job::from(job));
                self.occupancy.book(nodes, &job, job.claim(), Direction::Take);
                news.note(&job);
                jobs.insert(job.id, job);
            }
            Event::JobChanged((id, status)) => {
                let Some(job) = jobs.get_mut(&JobId(id)) else { return };
                self.occupancy.book(nodes, job, job.claim(), Direction::Return);
                job.status = status.into();
                self.occupancy.book(nodes, job, job.claim(), Direction::Take);
                if !job.is_waiting() {
                    self.reasons.remove(&job.id);
                }
                news.note(job);
            }
            Event::JobEnded((id, _)) => {
                let Some(job) = jobs.remove(&JobId(id)) else { return };
                self.occupancy.book(nodes, &job, job.claim(), Direction::Return);
                self.reasons.remove(&job.id);
                news.note(&job);
            }
            Event::PlanRejected(rejection) => news.rejections.push(rejection.into()),
            Event::Trained(succeeded) => news.trained = Some(succeeded),
            Event::Woken => {}
        }
    }
}

/// Replaces a row, or adds the next one: the host announces ids in order.
fn put<T>(table: &mut Vec<T>, index: usize, row: T) {
    match table.get_mut(index) {
        Some(old) => *old = row,
        None => table.push(row),
    }
}

thread_local! {
    static INSTANCE: RefCell<Option<Box<dyn Scheduler>>> = const { RefCell::new(None) };
}

fn with_instance<T>(call: impl FnOnce(&mut dyn Scheduler) -> T) -> T {
    INSTANCE.with_borrow_mut(|instance| {
        call(instance.as_deref_mut().expect("the host calls `configure` first"))
    })
}

/// A trap has no message, so the host reports the last error logged before it.
pub(crate) fn report_panics() {
    std::panic::set_hook(Box::new(|panic| crate::log(Level::Error, &panic.to_string())));
}

/// Implements the world's exports for `P`.
pub struct Guest<P>(PhantomData<P>);

impl<P: Policy> plugin::Guest for Guest<P> {
    fn describe() -> wit::base::Description {
        report_panics();
        P::describe().0
    }

    fn configure(settings: Vec<wit::base::Setting>) -> Result<(), String> {
        report_panics();
        INSTANCE.set(Some(Box::new(Instance {
            policy: P::new(&Settings(settings))?,
            cluster: Cluster::default(),
            occupancy: Occupancy::default(),
            reasons: Reasons::new(),
            news: News::default(),
        })));
        Ok(())
    }
}

impl<P: Policy> job_scheduler::Guest for Guest<P> {
    fn decide(now: u64, events: Vec<Event>) -> Decision {
        with_instance(|instance| instance.decide(Time(now), events))
    }

    fn explain(now: u64, job: u64) -> Option<decisions::Explanation> {
        with_instance(|instance| instance.explain(Time(now), JobId(job)))
    }

    fn train(now: u64) -> Option<Vec<u8>> {
        with_instance(|instance| instance.train(Time(now)))
    }
}
