//! The present state of everything that is served.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::measuring::{Correction, Meter};
use super::queue::Queue;
use super::{Batch, Counters};
use crate::model::{Mib, Span};
use crate::serving::{
    Availability, Device, DeviceId, Event, Group, GroupId, Latencies, Load, Model, ModelId,
    ReplicaState, Share, Stream, StreamId,
};

#[derive(Default)]
pub struct Pool {
    pub berths: BTreeMap<DeviceId, Berth>,
    pub models: BTreeMap<ModelId, Arc<Model>>,
    pub(super) groups: BTreeMap<GroupId, Prefix>,
    pub lines: BTreeMap<StreamId, Line>,
    /// Over all lines.
    pub(super) queued: usize,
}

/// A device, and what is on it.
pub struct Berth {
    pub device: Arc<Device>,
    /// Whether the driver is getting it from training.
    pub is_claimed: bool,
    pub replicas: BTreeMap<ModelId, ReplicaState>,
    pub batch: Option<Arc<Batch>>,
}

/// A stream, and the requests that wait in it.
pub struct Line {
    /// With corrected profiles.
    pub stream: Arc<Stream>,
    pub load: Load,
    pub counters: Counters,
    pub(super) queue: Queue,
    pub(super) meter: Meter,
    pub(super) correction: Correction,
}

pub(super) struct Prefix {
    /// With corrected profiles.
    pub group: Arc<Group>,
    pub correction: Correction,
}

impl Berth {
    /// Whether a batch may use the model here.
    pub fn serves(&self, model: ModelId) -> bool {
        self.replicas.get(&model).is_some_and(|&state| state != ReplicaState::Loading)
    }

    pub(super) fn is_usable(&self) -> bool {
        self.device.availability != Availability::Unusable
    }

    pub(super) fn is_idle(&self) -> bool {
        self.batch.is_none() && !self.replicas.is_empty()
    }
}

impl Line {
    pub fn queued(&self) -> usize {
        self.queue.len()
    }
}

impl Pool {
    /// With corrected profiles.
    pub fn group(&self, id: GroupId) -> Option<&Arc<Group>> {
        self.groups.get(&id).map(|prefix| &prefix.group)
    }

    /// Whether some device could run a batch of the stream, once it is idle.
    pub fn is_ready(&self, id: StreamId) -> bool {
        let line = self.lines.get(&id);
        line.is_some_and(|line| self.berths.values().any(|berth| self.can_run(&line.stream, berth)))
    }

    pub(super) fn can_run(&self, stream: &Stream, berth: &Berth) -> bool {
        self.models_of(stream).all(|model| berth.serves(model))
            && self.latency(stream, &berth.device.kind, 1).is_some()
    }

    /// Its own and its group's.
    pub(super) fn models_of(&self, stream: &Stream) -> impl Iterator<Item = ModelId> + use<> {
        let shared = stream.group.and_then(|id| self.group(id)).map(|group| group.model);
        shared.into_iter().chain([stream.model])
    }

    pub(super) fn models_for(&self, shares: &[Share]) -> BTreeSet<ModelId> {
        let lines = shares.iter().filter_map(|share| self.lines.get(&share.stream));
        lines.flat_map(|line| self.models_of(&line.stream)).collect()
    }

    pub(super) fn memory_of(&self, models: impl IntoIterator<Item = ModelId>) -> Mib {
        models.into_iter().filter_map(|id| self.models.get(&id)).map(|model| model.memory).sum()
    }

    /// Its own table and its group's. None if it cannot run on the kind.
    fn tables<'a>(
        &'a self,
        stream: &'a Stream,
        kind: &str,
    ) -> Option<impl Iterator<Item = &'a Latencies> + use<'a>> {
        let shared = match stream.group {
            Some(id) => Some(self.group(id)?.profiles.get(kind)?),
            None => None,
        };
        Some(shared.into_iter().chain([stream.profiles.get(kind)?]))
    }

    /// Of a batch of this stream alone.
    pub(super) fn latency(&self, stream: &Stream, kind: &str, rows: u32) -> Option<Span> {
        self.tables(stream, kind)?.try_fold(Span::ZERO, |sum, table| Some(sum + table.of(rows)?))
    }

    /// On any kind of device.
    pub(super) fn max_rows(&self, stream: &Stream) -> u32 {
        let on = |kind: &String| self.tables(stream, kind)?.map(Latencies::max_rows).min();
        stream.profiles.keys().filter_map(on).max().unwrap_or(0)
    }

    /// Whether the stream could be given a place on the device, were it empty.
    pub(super) fn suits(&self, stream: &Stream, berth: &Berth) -> bool {
        berth.is_usable()
            && self.tables(stream, &berth.device.kind).is_some()
            && berth.device.has_room_for(self.memory_of(self.models_of(stream)))
    }

    /// All but the traffic, as events.
    pub(super) fn layout(&self) -> Vec<Event> {
        let mut events: Vec<_> = self.models.values().cloned().map(Event::ModelChanged).collect();
        events.extend(self.groups.values().map(|prefix| Event::GroupChanged(prefix.group.clone())));
        // A stage must follow its parent.
        let mut lines: Vec<_> = self.lines.values().collect();
        lines.sort_by_cached_key(|line| self.ancestors(&line.stream).count());
        for Line { stream, load, .. } in lines {
            events
                .extend([Event::StreamChanged(stream.clone()), Event::Measured(stream.id, *load)]);
        }
        for (&id, berth) in &self.berths {
            events.push(Event::DeviceChanged(berth.device.clone()));
            let replicas = berth.replicas.iter();
            events.extend(
                replicas.map(|(&model, &state)| Event::ReplicaChanged(id, model, Some(state))),
            );
        }
        events
    }

    /// The batches in flight and the queued requests, as events.
    pub(super) fn traffic(&self) -> impl Iterator<Item = Event> {
        let batches = self.berths.values().filter_map(|berth| berth.batch.as_ref());
        let busy = batches.map(|batch| Event::Busy(batch.device, batch.started + batch.expected));
        busy.chain(self.lines.values().flat_map(|line| line.queue.iter()).map(Event::Arrived))
    }

    /// The earlier stages of its query, the nearest first.
    pub(super) fn ancestors(&self, stream: &Stream) -> impl Iterator<Item = StreamId> {
        std::iter::successors(stream.parent, |id| self.lines.get(id)?.stream.parent)
    }
}
