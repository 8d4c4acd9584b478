//! The metrics for Prometheus. Only admins choose the values of labels, so users cannot multiply
//! series.

mod gauges;

use std::time::Duration;

use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::overview::Overview;
use crate::api::{Change, Serving};
use crate::engine::{Effect, News};
use crate::model::{ChangeKind, Outcome, Span, World};

const WAIT_BUCKETS_S: [f64; 12] = [
    0.1, 1.0, 10.0, 60.0, 300.0, 900.0, 3_600.0, 10_800.0, 21_600.0, 43_200.0, 86_400.0, 604_800.0,
];
const DECISION_BUCKETS_S: [f64; 12] =
    [1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 5.0];

type Counters = Family<[(&'static str, String); 1], Counter>;

/// Counters of what has happened since the daemon started. Clones share their counts.
#[derive(Clone)]
pub struct Metrics {
    submitted: Counter,
    ended: Counters,
    preemptions: Counter,
    waits: Histogram,
    decisions: Histogram,
    calls: Counter,
    fuel: Counter,
    rejected_plans: Counter,
    swaps: Counters,
    ejections: Counters,
}

impl Default for Metrics {
    fn default() -> Self {
        let by_world = || at_zero("world", [World::Job, World::Serving]);
        Self {
            submitted: Counter::default(),
            ended: at_zero("state", [Outcome::Completed, Outcome::Failed, Outcome::Cancelled]),
            preemptions: Counter::default(),
            waits: Histogram::new(WAIT_BUCKETS_S),
            decisions: Histogram::new(DECISION_BUCKETS_S),
            calls: Counter::default(),
            fuel: Counter::default(),
            rejected_plans: Counter::default(),
            swaps: by_world(),
            ejections: by_world(),
        }
    }
}

/// Starts each series at zero, since Prometheus misses the first increase of a series that has just
/// appeared.
fn at_zero(label: &'static str, values: impl IntoIterator<Item = impl ToString>) -> Counters {
    let family = Counters::default();
    values.into_iter().for_each(|value| drop(family.get_or_create(&[(label, value.to_string())])));
    family
}

impl Metrics {
    pub fn note_effect(&self, effect: &Effect) {
        match effect {
            Effect::News(News::Called(call)) => {
                self.fuel.inc_by(call.fuel);
                self.calls.inc()
            }
            Effect::News(News::Rejected(_)) => self.rejected_plans.inc(),
            Effect::News(News::Ended(past)) => {
                self.ended.get_or_create(&[("state", past.outcome.to_string())]).inc()
            }
            _ => return,
        };
    }

    pub fn note_submission(&self) {
        self.submitted.inc();
    }

    pub fn note_start(&self, waited: Span) {
        self.waits.observe(waited.as_secs_f64());
    }

    pub fn note_preemption(&self) {
        self.preemptions.inc();
    }

    pub fn note_decision(&self, took: Duration) {
        self.decisions.observe(took.as_secs_f64());
    }

    pub fn note_change(&self, change: &Change) {
        use ChangeKind::*;
        let counters = match change.kind {
            Used | RolledBack | Reloaded | Promoted => &self.swaps,
            Ejected => &self.ejections,
            Started | Shadowed | Unshadowed | Refused => return,
        };
        counters.get_or_create(&[("world", change.world.to_string())]).inc();
    }

    /// Encodes the metrics in the format of [`prometheus_text::CONTENT_TYPE`].
    pub fn encode(&self, present: &Overview, serving: &Serving) -> Result<String, std::fmt::Error> {
        let (mut registry, own) = (Registry::with_prefix("hotberth"), self.clone());
        gauges::register(&mut registry, present, serving);
        registry.register("jobs_submitted", "Jobs that were accepted", own.submitted);
        registry.register("jobs_ended", "Jobs that have ended, by their last state", own.ended);
        registry.register("preemptions", "Runs that a plan has stopped", own.preemptions);
        let waits = "From a job's submission or preemption to its next start";
        registry.register("job_wait_seconds", waits, own.waits);
        let decisions = "The job policy's calls at one instant, with the validation of its plans";
        registry.register("decision_seconds", decisions, own.decisions);
        registry.register("policy_calls", "Calls of the job policy to decide", own.calls);
        registry.register("policy_fuel", "Fuel that the job policy has used", own.fuel);
        let rejected = "Plans of the job policy that were not valid";
        registry.register("rejected_plans", rejected, own.rejected_plans);
        registry.register("policy_swaps", "Swaps, rollbacks and promotions", own.swaps);
        registry.register("policy_ejections", "Policies removed for a fault", own.ejections);
        let mut text = String::new();
        prometheus_text::encode(&mut text, &registry).map(|()| text)
    }
}
