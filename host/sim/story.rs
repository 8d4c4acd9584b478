//! Tells what happened in a scenario.

use std::collections::BTreeMap;

use super::TraceJob;
use super::world::World;
use crate::engine::{Cluster, Effect, Refusal};
use crate::model::{DEFAULT_TENANT, Job, JobId, Phase, Time};
use crate::text::{count, table};

pub struct Story {
    about: String,
    rows: Vec<[String; 4]>,
    /// Of the present instant.
    events: Vec<String>,
    decisions: Vec<(String, String)>,
    /// The last reason told for each waiting job.
    reasons: BTreeMap<JobId, String>,
}

impl Story {
    pub fn new(about: &str) -> Self {
        Self {
            about: about.trim().into(),
            rows: Vec::new(),
            events: Vec::new(),
            decisions: Vec::new(),
            reasons: BTreeMap::new(),
        }
    }

    pub fn event(&mut self, event: String) {
        self.events.push(event);
    }

    pub fn submitted(&mut self, job: &TraceJob, refusal: Option<Refusal>) {
        let owners = [&job.request.user, &job.request.tenant].into_iter();
        let owners = owners.filter(|name| !name.is_empty() && *name != DEFAULT_TENANT);
        let owner: String = owners.map(|name| format!(" of {name}")).collect();
        self.event(format!("{}{owner} asks for {}", job.id, job.request.summary()));
        self.decisions
            .extend(refusal.map(|refusal| (format!("refuse {}", job.id), refusal.to_string())));
    }

    /// Has the world obey the engine, and notes what it was told.
    pub fn follow(&mut self, world: &mut World) {
        let effects = world.obey().to_vec();
        let name = |id| &world.life(id).job.id;
        for effect in effects {
            match effect {
                Effect::Launch { job, warrant } => {
                    let place = place(world.engine.cluster(), &job);
                    let cores = match job.status.cpus() {
                        asked if asked == job.request.cpus => String::new(),
                        other => format!(" with {}", count(other, "core")),
                    };
                    self.decisions.push((
                        format!("start {} on {place}{cores}", name(job.id)),
                        warrant.reason,
                    ));
                }
                Effect::Resize { job, warrant } => {
                    let cores = count(job.status.cpus(), "core");
                    self.decisions
                        .push((format!("resize {} to {cores}", name(job.id)), warrant.reason))
                }
                Effect::Throttle { job, warrant } => {
                    let limit = job.status.throttle;
                    self.decisions
                        .push((format!("set {} to {limit}", name(job.id)), warrant.reason))
                }
                Effect::Stop { job, mode, epoch_wait, warrant } => {
                    let when = epoch_wait.map_or("", |_| " after its epoch");
                    self.decisions.push((format!("{mode} {}{when}", name(job)), warrant.reason))
                }
                Effect::Changed(job) if job.status.phase == Phase::Waiting => {
                    self.event(format!("{} is queued again", name(job.id)))
                }
                Effect::Ended(past) => self.event(format!("{} {}", name(past.id), past.outcome)),
                Effect::Rejected(rejection) => {
                    self.decisions.push(("plan rejected".into(), rejection.detail.clone()))
                }
                Effect::Ejected(ejection) => {
                    self.decisions.push((
                        format!("eject {} for {}", ejection.name, ejection.successor),
                        ejection.fault.reason,
                    ));
                }
                _ => {}
            }
        }
    }

    pub fn close_instant(&mut self, world: &World) {
        let engine = &world.engine;
        let reasons = engine
            .cluster()
            .jobs
            .keys()
            .filter_map(|&id| Some((id, engine.waiting_reason(id)?.to_owned())));
        let reasons: BTreeMap<_, _> = reasons.collect();
        for (&id, reason) in
            reasons.iter().filter(|&(id, reason)| self.reasons.get(id) != Some(reason))
        {
            self.decisions.push((format!("{} waits", world.life(id).job.id), reason.clone()));
        }
        self.reasons = reasons;

        let lines = self.events.len().max(self.decisions.len());
        let mut time = Some(clock(engine.now()));
        let (mut events, mut decisions) = (self.events.drain(..), self.decisions.drain(..));
        for _ in 0..lines {
            let (decision, reason) = decisions.next().unwrap_or_default();
            self.rows.push([
                time.take().unwrap_or_default(),
                events.next().unwrap_or_default(),
                decision,
                reason,
            ]);
        }
    }

    pub fn finish(self) -> String {
        format!("{}\n\n{}", self.about, table(["TIME", "EVENT", "DECISION", "REASON"], self.rows))
    }
}

/// Such as `1:02:03`.
fn clock(time: Time) -> String {
    let seconds = time.0 / 1_000_000;
    let fraction = Time(time.0 % 1_000_000).to_string();
    format!("{}:{:02}:{:02}{}", seconds / 3_600, seconds / 60 % 60, seconds % 60, &fraction[1..])
}

fn place(cluster: &Cluster, job: &Job) -> String {
    let slots = job.status.allocation.iter().map(|slot| {
        let gpus: Vec<String> = slot.gpus.iter().map(u32::to_string).collect();
        format!("{}:{}", cluster.node(slot.node).name, gpus.join(","))
            .trim_end_matches(':')
            .to_owned()
    });
    slots.collect::<Vec<_>>().join(" ")
}
