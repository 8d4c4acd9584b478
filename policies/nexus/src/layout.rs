//! The lanes that follow from a plan and from which replicas are ready, and who feeds and drains them.

use std::collections::BTreeMap;

use hotberth_sdk::Span;
use hotberth_sdk::serving::{
    Device, DeviceId, Latencies, Plan, Pool, Queue, Request, Step, StreamId,
};

use crate::config::{Config, Discipline, Routing};
use crate::lane::Lane;
use crate::router::Router;
use crate::sessions::{Session, filled_in_time};

/// A batch cannot be interrupted. So for each device that could take over meanwhile, it may last
/// this part of the tightest budget, and in any case half of it or as long as was planned.
const BLOCKING: f64 = 0.25;
/// The part of its budget that a batch keeps in hand for waiting until a device is idle.
const SLACK: f64 = 0.15;
/// Requests are dropped rather than lose more than this part of the throughput.
const WASTE: f64 = 0.2;

#[derive(Default)]
pub struct Layout {
    pub lanes: Vec<Lane>,
    pub seats: BTreeMap<DeviceId, Vec<Seat>>,
    /// Requests of streams that no device is ready for.
    pub stranded: Queue,
    routers: Vec<Router>,
    router_of: BTreeMap<StreamId, usize>,
}

/// A device's right to take from a lane.
pub struct Seat {
    pub lane: usize,
    pub table: Latencies,
    /// The rows of its largest batch.
    pub cap: u32,
}

impl Layout {
    pub fn new(pool: &Pool, config: &Config, sessions: &[Session], plan: &Plan) -> Self {
        let mut layout = Self::default();
        // Stages lend each other time, so a short budget in a query is not as tight as it looks.
        let tightest =
            pool.streams().map(|stream| pool.even_budget(stream)).min().unwrap_or_default();
        for (session, devices) in sessions.iter().flat_map(|session| by_readiness(pool, session)) {
            let lanes = match config.routing {
                Routing::Central => {
                    layout.open_shared(pool, config, &session, &devices, plan, tightest)
                }
                Routing::Fixed => layout.open_each(pool, config, &session, &devices, plan),
            };
            if let Some(router) = Router::new(lanes) {
                let position = layout.routers.len();
                layout.router_of.extend(session.streams.iter().map(|&id| (id, position)));
                layout.routers.push(router);
            }
        }
        layout
    }

    pub fn route(&mut self, request: Request) {
        match self.router_of.get(&request.stream) {
            Some(&router) => {
                self.lanes[self.routers[router].next(request.rows)].queue.push(request)
            }
            None => self.stranded.push(request),
        }
    }

    /// Takes over the requests of an earlier layout.
    pub fn inherit(&mut self, old: Self) {
        let queues = old.lanes.into_iter().map(|lane| lane.queue).chain([old.stranded]);
        let mut waiting: Vec<Request> = queues.flatten().collect();
        waiting.sort_by_key(|request| (request.deadline, request.id));
        waiting.into_iter().for_each(|request| self.route(request));
    }

    /// One lane for all the devices.
    fn open_shared(
        &mut self,
        pool: &Pool,
        config: &Config,
        session: &Session,
        devices: &[&Device],
        plan: &Plan,
        tightest: Span,
    ) -> Vec<(usize, f64)> {
        let mut tables = BTreeMap::new();
        for device in devices {
            tables.entry(device.kind).or_insert_with(|| session.worst_table(pool, device.kind));
        }
        let fastest = tables.values().flatten().min_by_key(|table| table.first().latency);
        let Some(fastest) = fastest else { return Vec::new() };
        let longest = tightest.mul_f64((BLOCKING * devices.len() as f64).max(0.5));
        let rate = session.demand(pool);
        let protected = efficient_batch(fastest, rate, session.budget, longest);
        let lane = self.open(config, session, fastest.clone(), rate, protected);
        // A session that keeps whole devices busy anyway holds nobody up by its longest batches.
        let planned = || plan.shares_of(session.streams[0]).filter(|(_, share)| share.rate > 0.0);
        let has_whole_device = planned().count() > 1;
        for device in devices {
            let Some(Some(table)) = tables.get(&device.kind) else { continue };
            let brief = table.largest_within(longest).map_or(1, |step| step.rows);
            let allowed = planned().filter(|&(id, _)| has_whole_device || id == device.id);
            let cap = allowed.map(|(_, share)| share.batch).fold(brief, u32::max);
            self.seats.entry(device.id).or_default().push(Seat { lane, table: table.clone(), cap });
        }
        vec![(lane, 1.0)]
    }

    /// A lane for each device, weighted by its planned rate.
    fn open_each(
        &mut self,
        pool: &Pool,
        config: &Config,
        session: &Session,
        devices: &[&Device],
        plan: &Plan,
    ) -> Vec<(usize, f64)> {
        let stream = session.streams[0];
        // Until the planned replicas are all ready, those that stand in for them take equal parts.
        let is_as_planned = plan
            .shares_of(stream)
            .all(|(id, share)| share.rate > 0.0 && devices.iter().any(|device| device.id == id));
        let weight = |device: &Device| match is_as_planned {
            true => plan.share(stream, device.id).map(|share| share.rate),
            false => Some(1.0),
        };
        let total: f64 = devices.iter().filter_map(|device| weight(device)).sum();
        let lanes = devices.iter().filter_map(|device| {
            let (weight, table) = (weight(device)?, session.worst_table(pool, device.kind)?);
            let planned = plan.share(stream, device.id).filter(|share| share.rate > 0.0);
            let saturating = table.largest_within(session.budget / 2);
            let batch = planned.map(|it| it.batch).or(saturating.map(|it| it.rows)).unwrap_or(1);
            let seat = Seat { lane: self.lanes.len(), table: table.clone(), cap: batch };
            self.seats.entry(device.id).or_default().push(seat);
            let rate = session.demand(pool) * weight / total;
            Some((self.open(config, session, table, rate, batch), weight))
        });
        lanes.collect()
    }

    fn open(
        &mut self,
        config: &Config,
        session: &Session,
        table: Latencies,
        rate: f64,
        batch: u32,
    ) -> usize {
        // Later stages are planned to wait for half their budgets, which a late request can skip.
        let half_reserve = session.reserve.0 / 2;
        self.lanes.push(Lane {
            queue: Queue::default(),
            inflow: rate / 1e6,
            table,
            protected_rows: if config.discipline == Discipline::Lazy { 1 } else { batch },
            reserve: Span(half_reserve) + config.margin,
            slack: Span(half_reserve) + session.budget.mul_f64(SLACK),
        });
        self.lanes.len() - 1
    }
}

/// Splits a session by the devices that are ready for its streams, so that a new variant which is
/// still loading does not hold up the others.
fn by_readiness<'a>(pool: &'a Pool, session: &Session) -> Vec<(Session, Vec<&'a Device>)> {
    let mut parts: Vec<(Session, Vec<&Device>)> = Vec::new();
    for &stream in &session.streams {
        let ready: Vec<_> =
            pool.devices().filter(|it| pool.latency(stream, it, 1).is_some()).collect();
        let is_alike =
            |devices: &[&Device]| devices.iter().map(|it| it.id).eq(ready.iter().map(|it| it.id));
        match parts.iter_mut().find(|(_, devices)| is_alike(devices)) {
            Some((part, _)) => part.streams.push(stream),
            None => parts.push((Session { streams: vec![stream], ..*session }, ready)),
        }
    }
    parts
}

/// The smallest batch that is nearly as cheap as the best one that fills in time.
fn efficient_batch(table: &Latencies, rate: f64, budget: Span, longest: Span) -> u32 {
    let mut reachable = filled_in_time(table, rate, budget).filter(|step| step.latency <= longest);
    let best = reachable.clone().map(Step::throughput).fold(0.0, f64::max);
    reachable.find(|step| step.throughput() >= (1.0 - WASTE) * best).map_or(1, |step| step.rows)
}
