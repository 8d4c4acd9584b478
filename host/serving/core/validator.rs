//! Checks a policy's answers. It hears of every change before it answers, so it has no excuse.

use std::collections::BTreeSet;
use std::fmt::Display;

use super::{Batch, Berth, Pool};
use crate::engine::{Fault, FaultKind};
use crate::model::Span;
use crate::serving::{DeviceId, GroupId, ModelId, Order, Placement, Plan, Stream, StreamId};

pub fn invalid(detail: String) -> Fault {
    Fault::new(FaultKind::InvalidPlans, format!("its answer was invalid: {detail}"))
}

fn require(holds: bool, detail: impl FnOnce() -> String) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err(invalid(detail())) }
}

pub fn check_once<T: Ord + Copy + Display>(
    mut ids: impl ExactSizeIterator<Item = T>,
    noun: &str,
) -> Result<(), Fault> {
    let mut seen = BTreeSet::new();
    let repeat = if ids.len() > 1 { ids.find(|&id| !seen.insert(id)) } else { None };
    repeat.map_or(Ok(()), |id| Err(invalid(format!("it names {noun} {id} twice"))))
}

fn check_rate(rate: f64) -> Result<(), Fault> {
    require(rate.is_finite() && rate >= 0.0, || format!("{rate} is not a rate"))
}

impl Pool {
    pub(super) fn check_plan(&self, plan: &Plan) -> Result<(), Fault> {
        check_once(plan.placements.iter().map(|placement| placement.device), "device")?;
        plan.placements.iter().try_for_each(|placement| self.check_placement(placement))?;
        check_once(plan.budgets.iter().map(|&(stream, _)| stream), "stream")?;
        plan.budgets.iter().try_for_each(|&(stream, _)| self.known_stream(stream).map(drop))?;
        check_once(plan.unplaced.iter().map(|&(stream, _)| stream), "stream")?;
        plan.unplaced.iter().try_for_each(|&(id, rate)| self.known_stream(id).and(check_rate(rate)))
    }

    fn check_placement(&self, placement: &Placement) -> Result<(), Fault> {
        let berth = self.known_berth(placement.device)?;
        let device = &berth.device;
        require(berth.is_usable(), || format!("device `{}` is unusable", device.name))?;
        check_once(placement.shares.iter().map(|share| share.stream), "stream")?;
        for share in &placement.shares {
            let stream = self.known_stream(share.stream)?;
            check_rate(share.rate)?;
            require(self.latency(stream, &device.kind, 1).is_some(), || {
                format!("`{}` has no profile for `{}`", stream.name, device.kind)
            })?;
        }
        let memory = self.memory_of(self.models_for(&placement.shares));
        require(device.has_room_for(memory), || {
            format!("device `{}` has no room for models of {memory}", device.name)
        })
    }

    /// All but its requests. Returns its prefix.
    pub(super) fn check_order(&self, order: &Order) -> Result<Option<(GroupId, ModelId)>, Fault> {
        let berth = self.known_berth(order.device)?;
        let device = &berth.device.name;
        require(berth.batch.is_none(), || format!("device `{device}` is busy"))?;
        let is_filled = order.parts.iter().all(|part| !part.requests.is_empty());
        let first = order.parts.first().filter(|_| is_filled);
        let first = first.ok_or_else(|| invalid("a batch or a part of it is empty".into()))?;
        let group = self.known_stream(first.stream)?.group;
        check_once(order.parts.iter().map(|part| part.stream), "stream")?;
        for part in &order.parts {
            let stream = self.known_stream(part.stream)?;
            let may_pool = group.is_some() && stream.group == group;
            require(order.parts.len() == 1 || may_pool, || {
                format!("`{}` shares no prefix with the rest of its batch", stream.name)
            })?;
            require(self.models_of(stream).all(|model| berth.serves(model)), || {
                format!("`{}` is not ready on device `{device}`", stream.name)
            })?;
        }
        Ok(group.and_then(|id| Some((id, self.group(id)?.model))))
    }

    /// Returns how long it should take.
    pub(super) fn check_size(&self, batch: &Batch) -> Result<Span, Fault> {
        let kind = &self.known_berth(batch.device)?.device.kind;
        let latency = || {
            let shared = match batch.prefix {
                Some((group, _)) => self.group(group)?.profiles.get(kind)?.of(batch.rows())?,
                None => Span::ZERO,
            };
            batch.parts.iter().try_fold(shared, |sum, part| {
                Some(
                    sum + self
                        .lines
                        .get(&part.stream)?
                        .stream
                        .profiles
                        .get(kind)?
                        .of(part.rows())?,
                )
            })
        };
        latency().ok_or_else(|| {
            invalid(format!("a batch of {} rows is beyond its profile for `{kind}`", batch.rows()))
        })
    }

    fn known_berth(&self, id: DeviceId) -> Result<&Berth, Fault> {
        self.berths.get(&id).ok_or_else(|| invalid(format!("there is no device {id}")))
    }

    fn known_stream(&self, id: StreamId) -> Result<&Stream, Fault> {
        let stream = self.lines.get(&id).map(|line| &*line.stream);
        stream.ok_or_else(|| invalid(format!("there is no stream {id}")))
    }
}
