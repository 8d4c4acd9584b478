//! The devices that serving may use, and getting them from the scheduler and giving them back.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use tokio::sync::watch;

use super::{Desk, Server};
use crate::daemon::scheduler::{Asset, Offer, Offers, Ticket};
use crate::serving::{Availability, Device, DeviceClass, DeviceId};

const CORE_KIND: &str = "CPU core";
/// Long enough for a job to reach its minimum run time and save itself.
const BORROW_TIME: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Seats {
    pub all: BTreeMap<DeviceId, Seat>,
    offers: Option<watch::Receiver<Offers>>,
    tickets: u64,
}

pub struct Seat {
    pub asset: Asset,
    pub device: Device,
    claim: Option<Ticket>,
    /// For profiling, so that the policy must not use it.
    is_borrowed: bool,
    /// How many workers have yet to leave it.
    lingering: watch::Sender<usize>,
}

/// While it lasts, its device is neither given back nor loaded further.
pub struct Lingering(watch::Sender<usize>);

/// The moment when no worker lingers on a device.
pub struct Vacated(watch::Receiver<usize>);

/// A device for profiling, until it is dropped.
pub struct Loan {
    server: Arc<Server>,
    id: DeviceId,
    pub asset: Asset,
    /// Some if it is also serving.
    pub shared: Option<Lingering>,
}

impl Drop for Lingering {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if self.shared.is_none() {
            self.server.with(|desk| {
                desk.seats.all.entry(self.id).and_modify(|seat| seat.is_borrowed = false);
                self.server.release(desk, self.id);
                self.server.follow_offers(desk);
            });
        }
    }
}

impl Seat {
    pub fn linger(&self) -> Lingering {
        self.lingering.send_modify(|count| *count += 1);
        Lingering(self.lingering.clone())
    }

    pub fn vacated(&self) -> Vacated {
        Vacated(self.lingering.subscribe())
    }
}

impl Vacated {
    pub async fn wait(&self) {
        _ = self.0.clone().wait_for(|&count| count == 0).await;
    }
}

impl Server {
    /// The GPUs come first, and of each class the highest-numbered, since jobs take the lowest.
    pub(super) async fn find_devices(self: &Arc<Self>) -> Result<()> {
        if self.peek(|desk| desk.seats.offers.is_some()) {
            return Ok(());
        }
        let config = self.launcher.config.get();
        let most = |limit: Option<u32>| limit.map_or(usize::MAX, |limit| limit as usize);
        let gpus = self.launcher.gpus.iter().enumerate().rev().take(most(config.serving_gpus));
        let gpus = gpus.map(|(index, gpu)| {
            (
                Asset::Gpu(index),
                format!("gpu {index}"),
                gpu.model.clone(),
                DeviceClass::Gpu,
                gpu.memory,
            )
        });
        let cores =
            own_cores().into_iter().rev().take(most(config.serving_cores).min(most(config.cpus)));
        let cores = cores.map(|core| {
            (Asset::Core(core), format!("core {core}"), CORE_KIND.into(), DeviceClass::Cpu, None)
        });
        let seats = gpus.chain(cores).zip(0..).map(|((asset, name, kind, class, memory), id)| {
            let device = Device {
                id: DeviceId(id),
                name,
                kind,
                class,
                memory,
                availability: Availability::Unusable,
                attributes: BTreeMap::new(),
            };
            (
                device.id,
                Seat {
                    asset,
                    device,
                    claim: None,
                    is_borrowed: false,
                    lingering: watch::Sender::new(0),
                },
            )
        });
        let all: BTreeMap<_, _> = seats.collect();
        let assets = all.values().map(|seat| seat.asset).collect();
        let mut offers = self.scheduler.call(|scheduler| scheduler.offer_assets(assets)).await?;
        self.with(|desk| {
            desk.seats = Seats { all, offers: Some(offers.clone()), tickets: 0 };
            self.follow_offers(desk);
        });
        let server = self.clone();
        self.runtime.spawn(async move {
            while offers.changed().await.is_ok() {
                server.with(|desk| server.follow_offers(desk));
            }
        });
        Ok(())
    }

    fn follow_offers(self: &Arc<Self>, desk: &mut Desk) {
        let offers =
            desk.seats.offers.as_ref().map(|offers| offers.borrow().clone()).unwrap_or_default();
        let mut lost = Vec::new();
        for (&id, seat) in &desk.seats.all {
            let availability = match offers.get(&seat.asset) {
                _ if seat.is_borrowed => Availability::Unusable,
                Some(&Offer::Lent(ticket)) if seat.claim == Some(ticket) => Availability::Held,
                Some(Offer::Lent(_) | Offer::Free) => Availability::Free,
                Some(Offer::Busy) => Availability::Training,
                Some(Offer::Unusable) | None => (lost.push(id), Availability::Unusable).1,
            };
            desk.core.set_device(Device { availability, ..seat.device.clone() });
        }
        for id in lost {
            // Its workers are dismissed first, so that the release waits for them.
            let models: Vec<_> = desk
                .replicas
                .keys()
                .filter(|(device, _)| *device == id)
                .map(|&(_, model)| model)
                .collect();
            models.into_iter().for_each(|model| desk.unload(id, model));
            self.release(desk, id);
        }
    }

    pub(super) fn claim(&self, desk: &mut Desk, id: DeviceId) {
        let Some(seat) = desk.seats.all.get_mut(&id) else { return };
        desk.seats.tickets += 1;
        let (asset, ticket) = (seat.asset, *seat.claim.insert(Ticket(desk.seats.tickets)));
        self.scheduler.tell(move |scheduler| scheduler.claim(asset, ticket));
    }

    pub(super) fn release(&self, desk: &mut Desk, id: DeviceId) {
        let Some(seat) = desk.seats.all.get_mut(&id) else { return };
        let Some(ticket) = seat.claim.take() else { return };
        let (asset, vacated, scheduler) = (seat.asset, seat.vacated(), self.scheduler.clone());
        self.runtime.spawn(async move {
            vacated.wait().await;
            scheduler.tell(move |scheduler| scheduler.give_back(asset, ticket));
        });
    }

    /// A free device of the kind; or else one that is serving; or else one that a job must first leave.
    pub(super) async fn borrow(self: &Arc<Self>, kind: &str) -> Result<Loan> {
        let chosen = self.with(|desk| {
            let offers = desk.seats.offers.clone()?;
            let rank = |seat: &Seat| match (*offers.borrow().get(&seat.asset)?, seat.claim) {
                (Offer::Free | Offer::Lent(_), None) => Some(0),
                (Offer::Lent(_), Some(_)) => Some(1),
                (Offer::Busy, None) => Some(2),
                _ => None,
            };
            let of_kind = desk.seats.all.values_mut().filter(|seat| seat.device.kind == kind);
            let (_, seat) = of_kind
                .filter_map(|seat| Some((rank(seat)?, seat)))
                .min_by_key(|&(rank, _)| rank)?;
            let (id, asset, shared) =
                (seat.device.id, seat.asset, seat.claim.map(|_| seat.linger()));
            seat.is_borrowed = shared.is_none();
            if shared.is_none() {
                self.claim(desk, id);
                self.follow_offers(desk);
            }
            Some((id, asset, shared, desk.seats.all.get(&id)?.claim?, offers))
        });
        let (id, asset, shared, ticket, mut offers) = chosen
            .with_context(|| format!("no {kind} can be had to try it on; see `hotberth gpus`"))?;
        let loan = Loan { server: self.clone(), id, asset, shared };
        let lent = offers.wait_for(|offers| offers.get(&asset) == Some(&Offer::Lent(ticket)));
        if !tokio::time::timeout(BORROW_TIME, lent).await.is_ok_and(|lent| lent.is_ok()) {
            bail!(
                "no {kind} came free within {BORROW_TIME:?} to try it on; add it again once a job has ended"
            );
        }
        Ok(loan)
    }
}

/// Those on which the daemon may run.
fn own_cores() -> Vec<usize> {
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
    (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true)).collect()
}
