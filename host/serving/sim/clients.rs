//! The clients' side: sends requests, follows queries through their stages, and counts outcomes.

use std::collections::HashMap;

use fastrand::Rng;

use super::report::Entry;
use super::{Outcome, RequestLog, StageReport, Workload};
use crate::model::Time;
use crate::serving::{Batch, Core, Request, RequestId, StreamId, Submission};

/// From the best to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fate {
    OnTime,
    Late,
    Dropped,
}

/// A query is known by its first request.
type QueryId = RequestId;

struct Progress {
    outstanding: u64,
    worst: Fate,
}

#[derive(Clone, Copy, Default)]
struct Sizes {
    batches: u64,
    rows: u64,
    largest: u32,
}

pub struct Clients<'a> {
    workload: &'a Workload,
    /// For each source, without its stages.
    pub outcomes: Vec<Outcome>,
    /// For each stream.
    sizes: Vec<Sizes>,
    queries: HashMap<QueryId, Progress>,
    /// For the requests of later stages.
    query_of: HashMap<RequestId, QueryId>,
    random: Rng,
    log: Option<&'a mut RequestLog>,
}

impl<'a> Clients<'a> {
    pub fn new(workload: &'a Workload, random: Rng, log: Option<&'a mut RequestLog>) -> Self {
        let names = workload.sources.iter().map(|source| source.name.clone());
        Self {
            workload,
            outcomes: names.map(|name| Outcome { name, ..Outcome::default() }).collect(),
            sizes: vec![Sizes::default(); workload.flows.len()],
            queries: HashMap::new(),
            query_of: HashMap::new(),
            random,
            log,
        }
    }

    pub fn send(&mut self, core: &mut Core, source: usize) {
        self.outcomes[source].requests += 1;
        if self.submit(core, Submission::single(self.workload.sources[source].first)).is_none() {
            self.count(source, Fate::Dropped);
        }
    }

    pub fn batch_finished(&mut self, core: &mut Core, batch: &Batch) {
        let (now, rows) = (core.now(), batch.rows());
        for part in &batch.parts {
            let Sizes { batches, rows: total, largest } = &mut self.sizes[part.stream.0 as usize];
            (*batches, *total, *largest) =
                (*batches + 1, *total + u64::from(rows), rows.max(*largest));
        }
        for request in batch.requests() {
            self.note(request.stream, request.arrived, Some((batch, now)));
            self.settle(
                core,
                request,
                if now <= request.deadline { Fate::OnTime } else { Fate::Late },
            );
        }
    }

    pub fn dropped(&mut self, core: &mut Core, request: &Request) {
        self.note(request.stream, request.arrived, None);
        self.settle(core, request, Fate::Dropped);
    }

    /// The outcomes, with their stages.
    pub fn report(&self) -> Vec<Outcome> {
        let mut outcomes = self.outcomes.clone();
        for (flow, sizes) in self.workload.flows.iter().zip(&self.sizes) {
            outcomes[flow.source].stages.push(StageReport {
                name: flow.stream.name.clone(),
                batches: sizes.batches,
                mean_batch: (sizes.batches > 0).then(|| sizes.rows as f64 / sizes.batches as f64),
                largest_batch: sizes.largest,
            });
        }
        outcomes
    }

    fn settle(&mut self, core: &mut Core, request: &Request, fate: Fate) {
        let flow = self.workload.flow(request.stream);
        if flow.stream.parent.is_none() && flow.children.is_empty() {
            return self.count(flow.source, fate);
        }
        let query = self.query_of.remove(&request.id).unwrap_or(request.id);
        let fresh = Progress { outstanding: 1, worst: fate };
        let Progress { mut outstanding, worst } = self.queries.remove(&query).unwrap_or(fresh);
        let mut worst = worst.max(fate);
        // A query that has already missed sends no more work.
        let children = if worst == Fate::OnTime { &flow.children[..] } else { &[] };
        for &(stream, fan_out) in children {
            for _ in 0..(fan_out + self.random.f64()) as u32 {
                let next = Submission { began: Some(request.began), ..Submission::single(stream) };
                match self.submit(core, next) {
                    Some(id) => {
                        (outstanding, _) = (outstanding + 1, self.query_of.insert(id, query))
                    }
                    None => worst = Fate::Dropped,
                }
            }
        }
        match outstanding - 1 {
            0 => self.count(flow.source, worst),
            outstanding => _ = self.queries.insert(query, Progress { outstanding, worst }),
        }
    }

    fn submit(&mut self, core: &mut Core, submission: Submission) -> Option<RequestId> {
        core.submit(submission).inspect_err(|_| self.note(submission.stream, core.now(), None)).ok()
    }

    fn count(&mut self, source: usize, fate: Fate) {
        let Outcome { on_time, late, dropped, .. } = &mut self.outcomes[source];
        *match fate {
            Fate::OnTime => on_time,
            Fate::Late => late,
            Fate::Dropped => dropped,
        } += 1;
    }

    fn note(&mut self, stream: StreamId, arrived: Time, ran: Option<(&Batch, Time)>) {
        if let Some(log) = &mut self.log {
            let batch = ran.map(|(batch, ended)| (batch.device, batch.started, ended));
            log.0.push(Entry { stream, arrived, batch });
        }
    }
}
