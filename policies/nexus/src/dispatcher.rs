//! Sends each request to a lane, and gives each idle device a batch from one.

use std::collections::BTreeMap;
use std::mem::take;

use hotberth_sdk::Span;
use hotberth_sdk::serving::{
    Device, DeviceId, Latencies, Plan, Pool, Queue, Request, Round, Step, StreamId,
};

use crate::config::{Config, Discipline, Routing};
use crate::lane::{Lane, Offer};
use crate::sessions::Session;

#[derive(Default)]
pub struct Dispatcher {
    lanes: Vec<Lane>,
    routers: Vec<Router>,
    router_of: BTreeMap<StreamId, usize>,
    seats: BTreeMap<DeviceId, Vec<Seat>>,
    /// Requests of streams that no device is ready for.
    stranded: Queue,
}

/// A device's right to take from a lane.
struct Seat {
    lane: usize,
    table: Latencies,
    /// The rows of its largest batch.
    cap: u32,
}

/// Deficit round robin over lanes.
struct Router {
    /// With the rows that each gets in a turn.
    lanes: Vec<(usize, f64)>,
    deficits: Vec<f64>,
    turn: usize,
}

impl Dispatcher {
    pub fn dispatch(
        &mut self,
        round: &mut Round,
        config: &Config,
        sessions: &[Session],
        plan: &Plan,
    ) {
        self.stranded.forget_departures(round);
        self.lanes.iter_mut().for_each(|lane| lane.queue.forget_departures(round));
        if round.has_pool_changed() {
            self.rebuild(round.pool(), config, sessions, plan);
        }
        round.arrivals().iter().for_each(|&request| self.route(request));

        let now = round.now();
        self.lanes.iter_mut().flat_map(|lane| lane.shed(now)).for_each(|it| round.shed(it));
        for device in round.idle_devices() {
            if self.lanes.iter().all(|lane| lane.queue.first().is_none()) {
                break;
            }
            self.serve(round, config, device.id);
        }
    }

    fn route(&mut self, request: Request) {
        match self.router_of.get(&request.stream) {
            Some(&router) => {
                self.lanes[self.routers[router].next(request.rows)].queue.push(request)
            }
            None => self.stranded.push(request),
        }
    }

    fn serve(&mut self, round: &mut Round, config: &Config, device: DeviceId) {
        let Some(seats) = self.seats.get_mut(&device) else { return };
        let now = round.now();
        let mut offers = seats.iter().enumerate().filter_map(|(position, seat)| {
            let offer = self.lanes[seat.lane].offer(now, &seat.table, seat.cap)?;
            if config.discipline == Discipline::Deferred && offer.ripeness < config.ripe {
                round.wake_at(offer.ripe_at);
                return None;
            }
            Some((position, offer))
        });
        // Ripe batches go by urgency. The others, which only fill idle time, go by ripeness.
        let rank =
            |&(_, offer): &(usize, Offer)| (-offer.ripeness.min(config.ripe), offer.start_by);
        let choice = match config.routing {
            Routing::Central => offers.reduce(|a, b| if rank(&b) < rank(&a) { b } else { a }),
            Routing::Fixed => offers.next(),
        };
        let Some((position, offer)) = choice else { return };
        round.run(device, self.lanes[seats[position].lane].queue.take(offer.rows));
        if config.routing == Routing::Fixed {
            seats.rotate_left(position + 1);
        }
    }

    /// Lanes follow from the plan and from which replicas are ready.
    fn rebuild(&mut self, pool: &Pool, config: &Config, sessions: &[Session], plan: &Plan) {
        let old = take(self);
        let tightest = sessions.iter().map(|session| session.budget).min().unwrap_or_default();
        for (session, devices) in sessions.iter().flat_map(|session| by_readiness(pool, session)) {
            let lanes = match config.routing {
                Routing::Central => self.open_shared(pool, config, &session, &devices, tightest),
                Routing::Fixed => self.open_each(pool, config, &session, &devices, plan),
            };
            if let Some(router) = Router::new(lanes) {
                self.router_of.extend(session.streams.iter().map(|&id| (id, self.routers.len())));
                self.routers.push(router);
            }
        }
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
        tightest: Span,
    ) -> Vec<(usize, f64)> {
        let mut tables = BTreeMap::new();
        for device in devices {
            tables.entry(device.kind).or_insert_with(|| session.worst_table(pool, device.kind));
        }
        let fastest = tables.values().flatten().min_by_key(|table| table.first().latency);
        let Some(fastest) = fastest else { return Vec::new() };
        // A batch cannot be interrupted, so a long one would keep more urgent requests waiting.
        let longest =
            Span((tightest.0 as f64 * (config.block * devices.len() as f64).max(0.5)) as u64);
        let rate = session.demand(pool);
        let protected = efficient_batch(fastest, rate, session.budget, longest, config.waste);
        let lane = self.open(config, session, fastest.clone(), rate, protected);
        for device in devices {
            let Some(Some(table)) = tables.get(&device.kind) else { continue };
            let cap = table.largest_within(longest).map_or(1, |step| step.rows);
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
            let saturating = table.largest_within(Span(session.budget.0 / 2));
            let batch = planned.map(|it| it.batch).or(saturating.map(|it| it.rows)).unwrap_or(1);
            let cap = batch.min(table.largest_within(Span::FOREVER)?.rows);
            let seat = Seat { lane: self.lanes.len(), table: table.clone(), cap };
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
        let (must_leave, should_leave) = (session.reserve.0 / 2, session.reserve.0 / 2);
        self.lanes.push(Lane {
            queue: Queue::default(),
            inflow: rate / 1e6,
            table,
            protected_rows: if config.discipline == Discipline::Lazy { 1 } else { batch },
            reserve: Span(must_leave + config.margin.0),
            slack: Span(should_leave + (session.budget.0 as f64 * config.slack) as u64),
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
fn efficient_batch(table: &Latencies, rate: f64, budget: Span, longest: Span, waste: f64) -> u32 {
    let fills_in_time = |step: &&Step| {
        let time = f64::from(step.rows) / rate + step.latency.as_secs_f64();
        step.latency <= longest && time <= budget.as_secs_f64()
    };
    let mut reachable = table.steps().iter().filter(fills_in_time);
    let best = reachable.clone().map(|step| step.throughput()).fold(0.0, f64::max);
    reachable.find(|step| step.throughput() >= (1.0 - waste) * best).map_or(1, |step| step.rows)
}

impl Router {
    /// From lanes and their weights. None without lanes.
    fn new(mut lanes: Vec<(usize, f64)>) -> Option<Self> {
        let heaviest = lanes.iter().map(|&(_, weight)| weight).reduce(f64::max)?;
        lanes.iter_mut().for_each(|(_, weight)| *weight /= heaviest);
        Some(Self { deficits: vec![0.0; lanes.len()], lanes, turn: 0 })
    }

    fn next(&mut self, rows: u32) -> usize {
        if let [(only, _)] = self.lanes[..] {
            return only;
        }
        while self.deficits[self.turn] < 1.0 {
            self.turn = (self.turn + 1) % self.lanes.len();
            self.deficits[self.turn] += self.lanes[self.turn].1;
        }
        self.deficits[self.turn] -= f64::from(rows);
        self.lanes[self.turn].0
    }
}
