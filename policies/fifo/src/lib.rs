//! First come, first served. Strict: nothing passes a job that does not fit.

use hotberth_sdk::{Cluster, Description, Explanation, Job, Policy, Queue, Round, Settings, Time};

/// The waiting jobs, by submission time.
#[derive(Default)]
pub struct Fifo(Queue<Time>);

impl Policy for Fifo {
    fn describe() -> Description {
        hotberth_sdk::description!()
    }

    fn new(_: &Settings) -> Result<Self, String> {
        Ok(Self::default())
    }

    fn decide(&mut self, round: &mut Round) {
        self.0.update(round, |job| job.submitted);
        self.0.start_strictly(round, "first in line");
    }

    fn explain(&self, cluster: &Cluster, job: &Job) -> Option<Explanation> {
        self.0.explain(cluster, job, "jobs start in the order they were submitted")
    }
}

hotberth_sdk::export_policy!(Fifo);
