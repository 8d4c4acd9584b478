//! The component's exports, in terms of a [`ServingPolicy`]. Public only for
//! `export_serving_policy!`.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::mem::take;

use bindings::exports::hotberth::policy::serving_scheduler;
pub(crate) use bindings::hotberth::policy as wit;
use wit::serving_decisions::{Event, Orders, Plan};

use super::round::News;
use super::{
    Availability, Device, DeviceId, GroupId, ModelId, Pool, RequestId, Round, ServingPolicy,
    Stream, StreamId,
};
use crate::guest::wit::base;
use crate::guest::{plugin, report_panics};
use crate::{Settings, Time};

#[allow(
    unsafe_code,
    missing_docs,
    clippy::undocumented_unsafe_blocks,
    reason = "generated ABI glue"
)]
pub mod bindings {
    wit_bindgen::generate!({
        path: "wit",
        inline: "package hotberth:sdk; world serving { export hotberth:policy/serving-scheduler@0.1.0; }",
        world: "hotberth:sdk/serving",
        with: { "hotberth:policy/base@0.1.0": crate::guest::wit::base },
        generate_all,
        pub_export_macro: true,
    });
}

/// A policy with the mirror that the SDK keeps for it.
struct Instance<P> {
    policy: P,
    pool: Pool,
    /// Since the last dispatch.
    news: News,
    /// Held devices without a batch, in order.
    idle: Vec<DeviceId>,
    is_plan_outdated: bool,
}

/// Hides the policy's type, since a static cannot be generic.
trait Scheduler {
    fn plan(&mut self, now: Time, events: Vec<Event>) -> Option<Plan>;
    fn dispatch(&mut self, now: Time, events: Vec<Event>) -> Orders;
}

impl<P: ServingPolicy> Scheduler for Instance<P> {
    fn plan(&mut self, now: Time, events: Vec<Event>) -> Option<Plan> {
        self.catch_up(now, events);
        self.policy.plan(&self.pool, take(&mut self.is_plan_outdated)).map(Into::into)
    }

    fn dispatch(&mut self, now: Time, events: Vec<Event>) -> Orders {
        self.catch_up(now, events);
        self.news.settle();
        let mut round = Round::new(&self.pool, &self.news, &mut self.idle);
        self.policy.dispatch(&mut round);
        let orders = round.finish();
        self.news.clear();
        orders
    }
}

impl<P> Instance<P> {
    fn catch_up(&mut self, now: Time, events: Vec<Event>) {
        self.pool.now = now;
        for event in events {
            match event {
                Event::Arrived(request) => self.news.arrivals.push(request.into()),
                Event::Left(id) => self.news.departures.push(RequestId(id)),
                Event::Busy((device, _)) => self.set_idle(DeviceId(device), false),
                Event::Finished((device, _)) => self.set_idle(DeviceId(device), true),
                change => self.learn(change),
            }
        }
    }

    fn learn(&mut self, change: Event) {
        self.news.has_pool_changed = true;
        self.is_plan_outdated |= !matches!(
            change,
            Event::DeviceChanged(_) | Event::ReplicaChanged(_) | Event::Measured(_)
        );
        let Pool { kinds, devices, models, groups, streams, .. } = &mut self.pool;
        match change {
            Event::DeviceChanged(device) => {
                let device = kinds.device(device);
                self.update_device(device);
            }
            Event::DeviceRemoved(id) => {
                devices.remove(&DeviceId(id));
                self.set_idle(DeviceId(id), false);
            }
            Event::ModelChanged(model) => _ = models.insert(ModelId(model.id), model.into()),
            Event::ModelRemoved(id) => _ = models.remove(&ModelId(id)),
            Event::GroupChanged(group) => _ = groups.insert(GroupId(group.id), kinds.group(group)),
            Event::GroupRemoved(id) => _ = groups.remove(&GroupId(id)),
            Event::StreamChanged(stream) => {
                let stream = kinds.stream(stream);
                let load = streams.get(&stream.id).map(|old| old.load).unwrap_or_default();
                streams.insert(stream.id, Stream { load, ..stream });
            }
            Event::StreamRemoved(id) => _ = streams.remove(&StreamId(id)),
            Event::ReplicaChanged((device, model, state)) => {
                let Some(device) = devices.get_mut(&DeviceId(device)) else { return };
                match state {
                    Some(state) => device.replicas.insert(ModelId(model), state),
                    None => device.replicas.remove(&ModelId(model)),
                };
            }
            Event::Measured(load) => {
                streams.entry(StreamId(load.stream)).and_modify(|it| it.load = load.into());
            }
            _ => {}
        }
    }

    fn update_device(&mut self, mut device: Device) {
        let old = self.pool.devices.remove(&device.id);
        let is_held = device.availability == Availability::Held;
        let was_held = old.as_ref().is_some_and(|old| old.availability == Availability::Held);
        if is_held != was_held {
            self.set_idle(device.id, is_held);
        }
        let is_as_planned = old.as_ref().is_some_and(|old| {
            (old.kind, old.memory) == (device.kind, device.memory)
                && old.availability != Availability::Unusable
                && (is_held || (was_held && device.availability == Availability::Free))
        });
        self.is_plan_outdated |= !is_as_planned;
        device.replicas = old.map(|old| old.replicas).unwrap_or_default();
        self.pool.devices.insert(device.id, device);
    }

    fn set_idle(&mut self, device: DeviceId, is_idle: bool) {
        match (self.idle.binary_search(&device), is_idle) {
            (Err(position), true) => self.idle.insert(position, device),
            (Ok(position), false) => _ = self.idle.remove(position),
            _ => {}
        }
    }
}

thread_local! {
    static INSTANCE: RefCell<Option<Box<dyn Scheduler>>> = const { RefCell::new(None) };
}

fn with_instance<T>(call: impl FnOnce(&mut dyn Scheduler) -> T) -> T {
    INSTANCE.with_borrow_mut(|instance| {
        call(instance.as_deref_mut().expect("the host calls `configure` first"))
    })
}

/// Implements the world's exports for `P`.
pub struct Guest<P>(PhantomData<P>);

impl<P: ServingPolicy> plugin::Guest for Guest<P> {
    fn describe() -> base::Description {
        report_panics();
        P::describe().0
    }

    fn configure(settings: Vec<base::Setting>) -> Result<(), String> {
        report_panics();
        INSTANCE.set(Some(Box::new(Instance {
            policy: P::new(&Settings(settings))?,
            pool: Pool::default(),
            news: News::default(),
            idle: Vec::new(),
            is_plan_outdated: true,
        })));
        Ok(())
    }
}

impl<P: ServingPolicy> serving_scheduler::Guest for Guest<P> {
    fn plan_replicas(now: u64, events: Vec<Event>) -> Option<Plan> {
        with_instance(|instance| instance.plan(Time(now), events))
    }

    fn dispatch(now: u64, events: Vec<Event>) -> Orders {
        with_instance(|instance| instance.dispatch(Time(now), events))
    }
}
