//! A batch's life, from a policy's order to its end.

use std::sync::Arc;

use super::validator::invalid;
use super::{Core, DropReason, Effect};
use crate::engine::Fault;
use crate::model::{Span, Time};
use crate::serving::{
    DeviceId, Event, GroupId, ModelId, Order, Orders, Request, Selection, StreamId,
};

/// Grows with each batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BatchId(pub u64);

#[derive(Debug)]
pub struct Batch {
    pub id: BatchId,
    pub device: DeviceId,
    pub started: Time,
    /// By the profiles.
    pub expected: Span,
    /// Shared layers, through which all the parts go together before each goes through its own.
    pub prefix: Option<(GroupId, ModelId)>,
    /// At least one, and only one without a prefix.
    pub parts: Vec<Part>,
}

/// A batch's requests of one stream.
#[derive(Debug)]
pub struct Part {
    pub stream: StreamId,
    pub model: ModelId,
    pub requests: Vec<Request>,
}

impl Part {
    pub fn rows(&self) -> u32 {
        self.requests.iter().fold(0, |sum, request| sum.saturating_add(request.rows))
    }
}

impl Batch {
    pub fn rows(&self) -> u32 {
        self.parts.iter().fold(0, |sum, part| sum.saturating_add(part.rows()))
    }

    pub fn requests(&self) -> impl Iterator<Item = &Request> {
        self.parts.iter().flat_map(|part| &part.requests)
    }

    pub fn uses(&self, model: ModelId) -> bool {
        self.prefix.is_some_and(|(_, shared)| shared == model)
            || self.parts.iter().any(|part| part.model == model)
    }
}

impl Core {
    /// False if the core has already failed the batch, because its replica or its device was lost.
    /// Its requests may then be in another batch, so its results must be thrown away.
    pub fn batch_finished(&mut self, batch: &Batch, took: Span) -> bool {
        let Some(batch) = self.end_batch(batch, Some(took)) else { return false };
        for part in &batch.parts {
            let Some(line) = self.pool.lines.get_mut(&part.stream) else { continue };
            let on_time = part.requests.iter().filter(|it| self.now <= it.deadline).count();
            line.counters.on_time += on_time as u64;
            line.counters.late += (part.requests.len() - on_time) as u64;
            line.counters.batches += 1;
            line.counters.rows += u64::from(part.rows());
        }
        self.observe(&batch, took);
        true
    }

    /// Each of its requests is queued again, once, if it can still be on time, or else dropped.
    pub fn batch_failed(&mut self, batch: &Batch) {
        let Some(batch) = self.end_batch(batch, None) else { return };
        for &request in batch.requests() {
            if !request.is_retry && self.can_be_on_time(&request) {
                self.enqueue(Request { is_retry: true, ..request });
            } else {
                self.report_drop(request, DropReason::Failed);
            }
        }
    }

    fn end_batch(&mut self, batch: &Batch, took: Option<Span>) -> Option<Arc<Batch>> {
        let berth = self.pool.berths.get_mut(&batch.device)?;
        let batch = berth.batch.take_if(|running| running.id == batch.id)?;
        self.due.dispatch = true;
        self.due.reconciliation |= berth.is_retiring_any();
        self.tell(Event::Finished(batch.device, took));
        Some(batch)
    }

    fn can_be_on_time(&self, request: &Request) -> bool {
        self.pool.lines.get(&request.stream).is_some_and(|line| {
            let kinds = line.stream.profiles.keys();
            let mut latencies =
                kinds.filter_map(|kind| self.pool.latency(&line.stream, kind, request.rows));
            latencies.any(|latency| self.now + latency <= request.deadline)
        })
    }

    /// Whatever comes before an invalid order is carried out, and nothing of it or after it.
    pub(super) fn carry_out(&mut self, orders: &Orders) -> Result<(), Fault> {
        orders.batches.iter().try_for_each(|order| self.start_batch(order))?;
        super::validator::check_once(orders.drops.iter().map(|part| part.stream), "stream")?;
        for selection in &orders.drops {
            let part = self.take(selection)?;
            self.drop_taken(part.requests, DropReason::Shed);
        }
        Ok(())
    }

    pub(super) fn start_batch(&mut self, order: &Order) -> Result<(), Fault> {
        let prefix = self.pool.check_order(order)?;
        let mut parts = Vec::with_capacity(order.parts.len());
        let taken =
            order.parts.iter().try_for_each(|part| self.take(part).map(|it| parts.push(it)));
        let (id, device) = (BatchId(self.batches_started), order.device);
        let mut batch =
            Batch { id, device, started: self.now, expected: Span::ZERO, prefix, parts };
        match taken.and_then(|()| self.pool.check_size(&batch)) {
            Ok(expected) => batch.expected = expected,
            Err(fault) => {
                self.put_back(&batch);
                return Err(fault);
            }
        }
        let batch = Arc::new(batch);
        self.pool.queued -= batch.parts.iter().map(|part| part.requests.len()).sum::<usize>();
        self.pool.berths.entry(device).and_modify(|berth| berth.batch = Some(batch.clone()));
        self.batches_started += 1;
        self.neglect = None;
        self.effects.push(Effect::Run(batch));
        Ok(())
    }

    fn take(&mut self, Selection { stream, requests }: &Selection) -> Result<Part, Fault> {
        let line = self.pool.lines.get_mut(stream);
        let line = line.ok_or_else(|| invalid(format!("there is no stream {stream}")))?;
        let requests = line.queue.take(requests).ok_or_else(|| {
            let name = &line.stream.name;
            invalid(format!("it names a request twice, or one that is not queued for `{name}`"))
        })?;
        Ok(Part { stream: *stream, model: line.stream.model, requests })
    }

    fn put_back(&mut self, batch: &Batch) {
        for part in &batch.parts {
            self.pool.lines.entry(part.stream).and_modify(|line| {
                part.requests.iter().rev().for_each(|&request| line.queue.push(request));
            });
        }
    }
}
