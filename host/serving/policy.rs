//! All that the core knows of a serving policy.

use std::sync::Arc;

use super::{Event, Orders, Plan};
use crate::engine::{Fault, Identity};
use crate::model::Time;

/// A configured policy, of which instances can be made on any thread.
pub trait Policy: Send + Sync {
    fn identity(&self) -> &Arc<Identity>;
    fn instantiate(&self) -> Result<Box<dyn Instance>, Fault>;
}

/// After a fault, an instance is not called again.
pub trait Instance: Send {
    fn plan(&mut self, call: Call, events: &[Event]) -> Result<Option<Plan>, Fault>;
    fn dispatch(&mut self, call: Call, events: &[Event]) -> Result<Orders, Fault>;
}

/// The circumstances of a call. Budgets grow with the counts.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub now: Time,
    pub devices: usize,
    pub streams: usize,
    pub queued: usize,
}
