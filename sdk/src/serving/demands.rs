//! How far loads have moved since a plan was made.

use std::collections::BTreeMap;

use super::{Pool, Stream, StreamId};

/// Each stream's [demand](Stream::demand) at some moment.
#[derive(Clone, Debug, Default)]
pub struct Demands(BTreeMap<StreamId, f64>);

impl Demands {
    /// As they are now.
    pub fn of(pool: &Pool) -> Self {
        Self(pool.streams().map(|stream| (stream.id, stream.demand())).collect())
    }

    /// A stream's present demand over the one that was noted. None for a newer stream.
    pub fn change(&self, stream: &Stream) -> Option<f64> {
        Some(stream.demand() / self.0.get(&stream.id)?)
    }
}
