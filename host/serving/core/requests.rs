//! A request's way into a queue, and its ways out other than in a batch.

use super::{Core, Effect};
use crate::model::Time;
use crate::serving::{Event, ReplicaState, Request, RequestId, StreamId};

#[derive(Clone, Copy, Debug)]
pub struct Submission {
    pub stream: StreamId,
    /// Its size along dimension 0.
    pub rows: u32,
    /// For a later stage of a query: when the query arrived.
    pub began: Option<Time>,
    /// It counts only if it is sooner than the stream's target allows.
    pub deadline: Option<Time>,
}

impl Submission {
    /// One row, with the stream's own target.
    pub fn single(stream: StreamId) -> Self {
        Self { stream, rows: 1, began: None, deadline: None }
    }
}

/// Why a request is not accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the service is gone")]
    UnknownStream,
    #[error("a request may have from 1 to {max} rows, and this has {rows}")]
    Size { rows: u32, max: u32 },
    #[error("the service is overloaded: {0} requests are waiting")]
    QueueFull(usize),
}

/// Why a request that was accepted gets no result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DropReason {
    #[error("it was dropped, because it could not be answered in time")]
    Shed,
    #[error("its deadline passed while it waited")]
    Expired,
    #[error("its batch failed, and it could not be tried again")]
    Failed,
    #[error("its service was removed")]
    Removed,
}

impl Core {
    pub fn submit(&mut self, submission: Submission) -> Result<RequestId, Refusal> {
        let Submission { stream, rows, began, deadline } = submission;
        // Any table allows one row, which spares most requests the search.
        if rows != 1 {
            let line = self.pool.lines.get(&stream).ok_or(Refusal::UnknownStream)?;
            let max = self.pool.max_rows(&line.stream);
            (1..=max).contains(&rows).then_some(()).ok_or(Refusal::Size { rows, max })?;
        }
        let line = self.pool.lines.get_mut(&stream).ok_or(Refusal::UnknownStream)?;
        line.meter.rows_offered += u64::from(rows);
        if line.queue.len() >= line.stream.max_queued {
            line.counters.refused += 1;
            return Err(Refusal::QueueFull(line.queue.len()));
        }
        let (id, began) = (RequestId(self.requests_accepted), began.unwrap_or(self.now));
        let latest = began + line.stream.target;
        let deadline = deadline.map_or(latest, |deadline| deadline.min(latest));
        self.requests_accepted += 1;
        self.enqueue(Request {
            id,
            stream,
            rows,
            arrived: self.now,
            began,
            deadline,
            is_retry: false,
        });
        Ok(id)
    }

    /// For a request whose client has hung up. False if it is not queued: one in a batch runs on.
    pub fn withdraw(&mut self, stream: StreamId, id: RequestId) -> bool {
        let Some(line) = self.pool.lines.get_mut(&stream) else { return false };
        let was_queued = line.queue.take(&[id]).is_some();
        if was_queued {
            line.counters.withdrawn += 1;
            self.pool.queued -= 1;
            self.tell(Event::Left(id));
        }
        was_queued
    }

    pub(super) fn enqueue(&mut self, request: Request) {
        let Some(line) = self.pool.lines.get_mut(&request.stream) else { return };
        line.queue.push(request);
        self.pool.queued += 1;
        self.next_expiry = Some(self.next_expiry.unwrap_or(request.deadline).min(request.deadline));
        self.due.dispatch |= self.has_idle_device;
        self.tell(Event::Arrived(request));
    }

    /// No policy can keep a client waiting past its deadline.
    pub(super) fn drop_expired(&mut self) {
        let now = self.now;
        if self.next_expiry.is_none_or(|expiry| now < expiry) {
            return;
        }
        for id in self.pool.lines.keys().copied().collect::<Vec<_>>() {
            self.drop_queued(id, DropReason::Expired, |request| request.deadline <= now);
        }
        let heads = self.pool.lines.values().filter_map(|line| line.queue.first());
        self.next_expiry = heads.map(|request| request.deadline).min();
    }

    /// Drops from the front of a queue, for as long as the condition holds.
    pub(super) fn drop_queued(
        &mut self,
        stream: StreamId,
        reason: DropReason,
        condition: impl FnMut(&Request) -> bool,
    ) {
        let Some(line) = self.pool.lines.get_mut(&stream) else { return };
        let requests = line.queue.take_while(condition);
        requests.iter().for_each(|request| self.tell(Event::Left(request.id)));
        self.drop_taken(requests, reason);
    }

    /// For requests that were just taken from a queue.
    pub(super) fn drop_taken(&mut self, requests: Vec<Request>, reason: DropReason) {
        self.pool.queued -= requests.len();
        if reason != DropReason::Removed && requests.last().is_some_and(|it| self.is_neglected(it))
        {
            self.neglect = Some((self.neglect.map_or(self.now, |(first, _)| first), self.now));
        }
        requests.into_iter().for_each(|request| self.report_drop(request, reason));
    }

    pub(super) fn report_drop(&mut self, request: Request, reason: DropReason) {
        if let Some(line) = self.pool.lines.get_mut(&request.stream) {
            line.counters.dropped += 1;
        }
        self.effects.push(Effect::Drop(request, reason));
    }

    /// Whether nothing is under way, although some device could have served it with ease.
    fn is_neglected(&self, request: &Request) -> bool {
        let (pool, mut berths) = (&self.pool, self.pool.berths.values());
        let is_under_way = berths.clone().any(|berth| {
            berth.batch.is_some()
                || berth.is_claimed
                || berth.replicas.values().any(|&state| state == ReplicaState::Loading)
        });
        let Some(line) = pool.lines.get(&request.stream).filter(|_| !is_under_way) else {
            return false;
        };
        // A client that allows less than the target must not be able to get a policy ejected.
        let allowed = request.deadline - request.arrived;
        allowed >= line.stream.target
            && berths.any(|berth| {
                let latency = pool.latency(&line.stream, &berth.device.kind, request.rows);
                let has_room = berth.replicas.is_empty() || pool.can_run(&line.stream, berth);
                has_room
                    && pool.suits(&line.stream, berth)
                    && latency.is_some_and(|it| it + it <= allowed)
            })
    }
}
