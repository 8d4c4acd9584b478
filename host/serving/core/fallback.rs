//! The native policy that stands behind every plugin. It keeps no state, and is simple, not clever.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use super::{Berth, Core, DropReason, Line, Pool};
use crate::engine::Identity;
use crate::model::Time;
use crate::serving::{
    Availability, DeviceId, Order, Placement, Plan, Request, Selection, Share, Stream, StreamId,
};

pub static IDENTITY: LazyLock<Arc<Identity>> = LazyLock::new(|| {
    Arc::new(Identity {
        name: "native-first-come".into(),
        version: env!("CARGO_PKG_VERSION").into(),
        hash: "native".into(),
        parameters: BTreeMap::new(),
        parameters_hash: "native".into(),
    })
});

/// First-come batches are far from the best, so replicas are planned to be only this busy.
const UTILISATION: f64 = 0.5;

/// Keeps the replicas that there are, and adds more for any stream that has too few.
pub fn plan(pool: &Pool, previous: &Plan) -> Plan {
    let mut shares: BTreeMap<DeviceId, Vec<Share>> = BTreeMap::new();
    for placement in &previous.placements {
        let lines = placement.shares.iter().filter_map(|share| pool.lines.get(&share.stream));
        if let Some(berth) = pool.berths.get(&placement.device) {
            lines.for_each(|line| _ = place(pool, &mut shares, &line.stream, berth));
        }
    }
    for line in pool.lines.values() {
        let has_place = |shares: &Vec<Share>| shares.iter().any(|it| it.stream == line.stream.id);
        let mut replicas = shares.values().filter(|shares| has_place(shares)).count();
        let mut berths: Vec<_> = pool.berths.values().collect();
        berths.retain(|berth| !shares.get(&berth.device.id).is_some_and(has_place));
        berths.sort_by_key(|Berth { device, .. }| {
            let tenants = shares.get(&device.id).map_or(0, Vec::len);
            (device.class, device.availability > Availability::Free, tenants, device.availability)
        });
        for berth in berths {
            if replicas < replicas_needed(line, berth) {
                replicas += usize::from(place(pool, &mut shares, &line.stream, berth));
            }
        }
    }
    let placements = shares.into_iter().filter(|(_, shares)| !shares.is_empty());
    Plan {
        placements: placements
            .map(|(device, shares)| Placement { device, cycle: None, shares })
            .collect(),
        reason: "the native fallback keeps replicas, and adds them by load".into(),
        ..Plan::default()
    }
}

/// False if it does not fit.
fn place(
    pool: &Pool,
    shares: &mut BTreeMap<DeviceId, Vec<Share>>,
    stream: &Stream,
    berth: &Berth,
) -> bool {
    let shares = shares.entry(berth.device.id).or_default();
    shares.push(Share { stream: stream.id, batch: 1, rate: 0.0 });
    let memory = pool.memory_of(pool.models_for(shares));
    let fits = pool.suits(stream, berth) && berth.device.has_room_for(memory);
    shares.pop_if(|_| !fits);
    fits
}

fn replicas_needed(Line { stream, load, .. }: &Line, berth: &Berth) -> usize {
    let cost = stream.profiles.get(&berth.device.kind).and_then(|it| it.least_cost(stream.target));
    let busy = load.rate.zip(cost).map_or(0.0, |(rate, cost)| rate * cost);
    ((busy / UTILISATION).ceil() as usize).max(1)
}

impl Core {
    /// Each idle device takes the oldest request that it can, with as many others as there is time
    /// for.
    pub(super) fn dispatch_first_come(&mut self) {
        let idle = self.pool.berths.values().filter(|berth| berth.is_idle());
        for device in idle.map(|berth| berth.device.id).collect::<Vec<_>>() {
            while let Some((stream, requests)) = oldest_batch(&self.pool, device, self.now) {
                if requests.is_empty() {
                    let mut is_first = true;
                    self.drop_queued(stream, DropReason::Shed, |_| std::mem::take(&mut is_first));
                    continue;
                }
                let requests = requests.iter().map(|request| request.id).collect();
                let order = Order { device, parts: vec![Selection { stream, requests }] };
                let started = self.start_batch(&order);
                debug_assert!(started.is_ok(), "the fallback's own order: {started:?}");
                break;
            }
        }
    }
}

/// It has no requests if the oldest would be late even alone.
fn oldest_batch(pool: &Pool, device: DeviceId, now: Time) -> Option<(StreamId, Vec<Request>)> {
    let berth = pool.berths.get(&device)?;
    let lines = pool.lines.values().filter(|line| pool.can_run(&line.stream, berth));
    let heads = lines.filter_map(|line| Some((line.queue.first()?, line)));
    let (head, line) = heads.min_by_key(|(head, _)| head.id)?;
    let mut rows = 0_u32;
    let timely = line.queue.iter().take_while(|request| {
        rows = rows.saturating_add(request.rows);
        let latency = pool.latency(&line.stream, &berth.device.kind, rows);
        latency.is_some_and(|latency| now + latency <= head.deadline)
    });
    Some((line.stream.id, timely.collect()))
}
