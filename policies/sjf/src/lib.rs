//! Shortest job first, by what owners declare. Strict: nothing passes a job that does not fit.

use hotberth_sdk::{Cluster, Description, Explanation, Job, Policy, Queue, Round, Settings, Span};

/// The waiting jobs, by estimate or time limit; those with neither come last.
#[derive(Default)]
pub struct Sjf(Queue<Span>);

impl Policy for Sjf {
    fn describe() -> Description {
        Description::new("sjf", env!("CARGO_PKG_VERSION"), env!("CARGO_PKG_DESCRIPTION"))
    }

    fn new(_: &Settings) -> Result<Self, String> {
        Ok(Self::default())
    }

    fn decide(&mut self, round: &mut Round) {
        self.0.update(round, |job| job.request.declared_time().unwrap_or(Span::FOREVER));
        self.0.start_strictly(round, "shortest in line");
    }

    fn explain(&self, cluster: &Cluster, job: &Job) -> Option<Explanation> {
        let Some(time) = job.request.declared_time() else {
            return self.0.explain(
                cluster,
                job,
                "it declares no time, so it follows all jobs that do",
            );
        };
        let explanation = self.0.explain(cluster, job, "jobs start shortest first")?;
        Some(explanation.term("declared seconds", time.as_secs_f64()))
    }
}

hotberth_sdk::export_policy!(Sjf);
