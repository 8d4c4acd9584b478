//! Turns sessions into a plan: packs them on each kind of device, and picks the devices.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use hotberth_sdk::serving::{Availability, Device, Plan, Pool, Share};

use crate::config::{Config, Routing};
use crate::packing::{self, Bin, Demand, Resident, saturating_batch};
use crate::sessions::Session;

/// Requests in the time of a session's budget.
const SPARSE: f64 = 0.5;
/// When not all the load fits, the part that does is found to 2^-this.
const HALVINGS: usize = 10;

struct Planner<'a> {
    pool: &'a Pool,
    previous: &'a Plan,
    plan: Plan,
}

/// A session, and how much of it is still to be placed.
struct Need<'a> {
    session: &'a Session,
    devices: Vec<&'a Device>,
    rate: f64,
}

pub fn plan(pool: &Pool, config: &Config, sessions: &[Session], previous: &Plan) -> Plan {
    let need = |session| {
        let rate = Session::demand(session, pool) * (1.0 + config.headroom);
        Need { session, devices: session.devices(pool), rate }
    };
    let mut needs: Vec<_> = sessions.iter().map(need).collect();
    if config.routing == Routing::Central {
        fold_sparse(pool, &mut needs);
    }
    let mut planner = Planner { pool, previous, plan: Plan::default() };
    for mut fleet in fleets(pool) {
        // Like loads outgrow their devices together, so a packing that is cut to fit may leave some.
        while !fleet.is_empty() && planner.fill(&mut fleet, &mut needs) {}
    }
    needs.iter().for_each(|need| planner.ensure_replica(need));
    if config.routing == Routing::Central {
        planner.spread(&needs, config.spread);
    }
    for Need { session, rate, .. } in needs {
        // Headroom for which there is no room is not load.
        let short = rate / session.demand(pool) - config.headroom;
        let members = session.members(pool).filter(|_| short > 1e-6);
        planner.plan.unplaced.extend(members.map(|stream| (stream.id, stream.demand() * short)));
    }
    planner.plan
}

/// A cycle keeps time for a batch of each session, which is waste if few cycles bring a request. With
/// central queues, such a session's work is added to that of the busiest one with the same models.
fn fold_sparse(pool: &Pool, needs: &mut [Need]) {
    let models =
        |need: &Need| need.session.members(pool).map(|stream| stream.model).collect::<Vec<_>>();
    let table = |need: &Need| need.session.typical_table(pool, need.devices.first()?.kind);
    let mut families: BTreeMap<_, Vec<&mut Need>> = BTreeMap::new();
    needs.iter_mut().for_each(|need| families.entry(models(need)).or_default().push(need));
    for mut family in families.into_values() {
        family.sort_by(|a, b| b.rate.total_cmp(&a.rate));
        let [busiest, others @ ..] = &mut family[..] else { continue };
        let Some(full) =
            table(busiest).and_then(|table| saturating_batch(&table, busiest.session.budget))
        else {
            continue;
        };
        for other in
            others.iter_mut().filter(|it| it.rate * it.session.budget.as_secs_f64() < SPARSE)
        {
            let alone_s = table(other).map_or(0.0, |table| table.first().latency.as_secs_f64());
            busiest.rate += std::mem::take(&mut other.rate) * alone_s * full.throughput();
        }
    }
}

/// Sets of devices that are alike. Those that take least from training come first.
fn fleets(pool: &Pool) -> Vec<Vec<&Device>> {
    let mut fleets: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for device in pool.devices().filter(|device| device.availability != Availability::Unusable) {
        fleets.entry((device.class, device.kind, device.memory)).or_default().push(device);
    }
    let mut fleets: Vec<_> = fleets.into_values().collect();
    fleets.sort_by_key(|fleet| {
        let count = |limit| fleet.iter().filter(|device| device.availability <= limit).count();
        Reverse((count(Availability::Held).min(1), count(Availability::Free)))
    });
    fleets
}

impl<'a> Planner<'a> {
    /// Takes devices from the fleet for as much as fits, the same part of each need. False if it took none.
    fn fill(&mut self, fleet: &mut Vec<&'a Device>, needs: &mut [Need<'a>]) -> bool {
        let (pool, sample) = (self.pool, fleet[0]);
        let (mut needs, demands): (Vec<_>, Vec<_>) = (needs.iter_mut())
            .filter(|need| need.rate > 0.0 && need.devices.iter().any(|it| it.id == sample.id))
            .filter_map(|need| self.demand(need, sample).map(|demand| (need, demand)))
            .unzip();
        let sessions: Vec<&Session> = needs.iter().map(|need| need.session).collect();
        let fit = |residents: &[Resident]| {
            let streams = residents.iter().flat_map(|it| &sessions[it.demand].streams);
            pool.fit_together(streams.copied(), sample)
        };
        let mut bins = pack_within(&demands, fleet.len(), fit);
        bins.truncate(fleet.len());
        let takes_any = !bins.is_empty();
        for (bin, device) in self.assign(bins, &sessions, fleet) {
            for Resident { demand, rate, batch } in bin.residents {
                self.add(sessions[demand], device, batch, rate);
                let left = &mut needs[demand].rate;
                *left = Some(*left - rate).filter(|&left| left > 1e-6).unwrap_or(0.0);
            }
            self.plan.placements.entry(device.id).and_modify(|it| it.cycle = Some(bin.cycle));
        }
        takes_any
    }

    fn demand(&self, need: &Need, device: &Device) -> Option<Demand> {
        let table = need.session.typical_table(self.pool, device.kind)?;
        // Requests that are late even alone will be shed, and need no device.
        need.session
            .members(self.pool)
            .any(|stream| table.first().latency <= stream.target)
            .then_some(())?;
        // A target that cannot be met is planned as the tightest that can, so that some are on time.
        let budget = need.session.budget.max(table.first().latency * 2);
        let shares =
            self.previous.shares_of(need.session.streams[0]).filter(|(_, it)| it.rate > 0.0);
        let remainder = shares.min_by(|(_, a), (_, b)| a.rate.total_cmp(&b.rate));
        Some(Demand { rate: need.rate, budget, table, home: remainder.map(|(device, _)| device.0) })
    }

    /// A bin gets the device that did the most of its work before, or else one that has its models,
    /// or else the easiest to get.
    fn assign(
        &self,
        mut bins: Vec<Bin>,
        sessions: &[&Session],
        devices: &mut Vec<&'a Device>,
    ) -> Vec<(Bin, &'a Device)> {
        let affinity = |bin: &Bin, device: &Device| {
            let streams =
                bin.residents.iter().flat_map(|it| sessions[it.demand].members(self.pool));
            streams.fold((0, 0), |(kept, loaded), stream| {
                let was_here =
                    self.previous.share(stream.id, device.id).is_some_and(|it| it.rate > 0.0);
                let is_here = device.replicas.contains_key(&stream.model);
                (kept + usize::from(was_here && is_here), loaded + usize::from(is_here))
            })
        };
        // Bins that have somewhere to stay choose before those that must move anyway.
        bins.sort_by_cached_key(|bin| Reverse(devices.iter().map(|it| affinity(bin, it)).max()));
        let choose = |bin: Bin| {
            let (position, _) = (devices.iter().enumerate())
                .min_by_key(|(_, device)| (Reverse(affinity(&bin, device)), device.availability))?;
            Some((bin, devices.remove(position)))
        };
        bins.into_iter().filter_map(choose).collect()
    }

    /// A session for which no cycle had time goes where its model is, or wherever there is memory.
    fn ensure_replica(&mut self, need: &Need) {
        if self.plan.shares_of(need.session.streams[0]).next().is_none() {
            let mut devices = need.devices.clone();
            let model = |stream| self.pool.stream(stream).map(|stream| stream.model);
            devices.sort_by_cached_key(|device| {
                let shares = self.plan.shares_on(device.id);
                (
                    shares
                        .iter()
                        .all(|share| model(share.stream) != model(need.session.streams[0])),
                    shares.len(),
                )
            });
            devices.iter().any(|device| self.add(need.session, device, 1, 0.0));
        }
    }

    /// Loads models on more of the devices in use, so that whichever is idle can take a burst.
    /// Sessions take turns, so that each gets its part of the memory.
    fn spread(&mut self, needs: &[Need], most: usize) {
        let candidates = needs.iter().map(|Need { session, devices, .. }| {
            let mut devices = devices.clone();
            devices.retain(|device| self.plan.placements.contains_key(&device.id));
            devices.retain(|device| self.plan.share(session.streams[0], device.id).is_none());
            (*session, devices)
        });
        let mut candidates: Vec<_> = candidates.collect();
        for _ in 0..most.min(self.plan.placements.len()) {
            for (session, devices) in &mut candidates {
                let model = session.members(self.pool).next().map(|stream| stream.model);
                while let Some((position, _)) = devices.iter().enumerate().min_by_key(|(_, it)| {
                    let is_loaded = model.is_some_and(|model| it.replicas.contains_key(&model));
                    (!is_loaded, self.plan.shares_on(it.id).len())
                }) {
                    if self.add(session, devices.remove(position), 1, 0.0) {
                        break;
                    }
                }
            }
        }
    }

    /// Adds all of the session's streams, or none if they do not fit.
    fn add(&mut self, session: &Session, device: &Device, batch: u32, rate: f64) -> bool {
        let (pool, residents) = (self.pool, self.plan.shares_on(device.id));
        let together = residents.iter().map(|it| it.stream).chain(session.streams.iter().copied());
        let fits = pool.fit_together(together, device);
        let total = session.demand(pool);
        let shares = session.members(pool).filter(|_| fits).map(|stream| Share {
            stream: stream.id,
            batch,
            rate: rate * stream.demand() / total,
        });
        shares.for_each(|share| {
            self.plan.placements.entry(device.id).or_default().shares.push(share)
        });
        fits
    }
}

/// Packs the largest part of every demand that needs no more than `devices`. If even the least
/// needs more, it gives those.
fn pack_within(demands: &[Demand], devices: usize, fit: impl Fn(&[Resident]) -> bool) -> Vec<Bin> {
    let saturated = demands.iter().filter_map(|demand| {
        Some(demand.rate / saturating_batch(&demand.table, demand.budget)?.throughput())
    });
    let (mut low, mut high) = (0.0, (devices as f64 / saturated.sum::<f64>()).min(1.0));
    let mut best = packing::pack(demands, high, &fit);
    if best.len() <= devices {
        return best;
    }
    for _ in 0..HALVINGS {
        let middle = (low + high) / 2.0;
        let bins = packing::pack(demands, middle, &fit);
        let fits = bins.len() <= devices;
        if fits || low == 0.0 {
            best = bins;
        }
        *(if fits { &mut low } else { &mut high }) = middle;
    }
    best
}
