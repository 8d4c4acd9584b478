//! Brings devices and replicas in line with the plan, loading the new before retiring the old.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{Berth, Core, Effect};
use crate::serving::{Availability, DeviceId, Event, ModelId, Plan, ReplicaState};

impl Berth {
    pub(super) fn is_retiring_any(&self) -> bool {
        self.replicas.values().any(|&state| state == ReplicaState::Retiring)
    }
}

impl Core {
    /// It is ignored unless the replica is loading.
    pub fn replica_ready(&mut self, device: DeviceId, model: ModelId) {
        if self.replica(device, model) == Some(ReplicaState::Loading) {
            self.set_replica(device, model, Some(ReplicaState::Ready));
            self.due.reconciliation = true;
        }
    }

    /// It died, or did not load. A batch that was using it fails.
    pub fn replica_lost(&mut self, device: DeviceId, model: ModelId) {
        if self.replica(device, model).is_none() {
            return;
        }
        let batch = self.pool.berths.get(&device).and_then(|berth| berth.batch.clone());
        batch.filter(|batch| batch.uses(model)).inspect(|batch| self.batch_failed(batch));
        self.set_replica(device, model, None);
        self.due.reconciliation = true;
    }

    /// For a device that serving no longer holds.
    pub(super) fn vacate(&mut self, device: DeviceId) {
        let Some(berth) = self.pool.berths.get(&device) else { return };
        let models: Vec<_> = berth.replicas.keys().copied().collect();
        berth.batch.clone().inspect(|batch| self.batch_failed(batch));
        models.into_iter().for_each(|model| self.unload(device, model));
    }

    /// The plan must have been checked.
    pub(super) fn adopt(&mut self, plan: Plan) {
        if *self.plan != plan {
            self.plan = Arc::new(plan);
            self.due.reconciliation = true;
            self.effects.push(Effect::Planned(self.plan.clone()));
        }
    }

    pub(super) fn reconcile(&mut self) {
        let wanted: BTreeMap<DeviceId, BTreeSet<ModelId>> = (self.plan.placements.iter())
            .filter(|placement| {
                self.pool.berths.get(&placement.device).is_some_and(Berth::is_usable)
            })
            .map(|placement| (placement.device, self.pool.models_for(&placement.shares)))
            .collect();
        let awaited: BTreeSet<ModelId> = (wanted.iter())
            .flat_map(|(device, models)| {
                let berth = self.pool.berths.get(device);
                models.iter().filter(move |&&model| !berth.is_some_and(|it| it.serves(model)))
            })
            .copied()
            .collect();
        let awaited = self.with_companions(awaited);
        let nothing = BTreeSet::new();
        for device in self.pool.berths.keys().copied().collect::<Vec<_>>() {
            let wanted = wanted.get(&device).unwrap_or(&nothing);
            self.retire_others(device, wanted, &awaited);
            self.load_missing(device, wanted);
            self.claim_or_release(device, !wanted.is_empty());
        }
    }

    /// A suffix is of no use without its prefix, so an old pair stays until both are replaced.
    fn with_companions(&self, awaited: BTreeSet<ModelId>) -> BTreeSet<ModelId> {
        let streams = self.pool.lines.values().map(|line| &line.stream);
        let affected = streams.filter(|it| self.pool.models_of(it).any(|id| awaited.contains(&id)));
        affected.flat_map(|stream| self.pool.models_of(stream)).collect()
    }

    /// `awaited` are the models that have a planned replica which is not ready yet.
    fn retire_others(
        &mut self,
        device: DeviceId,
        wanted: &BTreeSet<ModelId>,
        awaited: &BTreeSet<ModelId>,
    ) {
        let Some(berth) = self.pool.berths.get(&device) else { return };
        let (batch, replicas) = (berth.batch.clone(), berth.replicas.clone());
        let with_all: BTreeSet<_> = replicas.keys().chain(wanted).copied().collect();
        let is_crowded = !berth.device.has_room_for(self.pool.memory_of(with_all));
        for (model, state) in replicas {
            let is_running = batch.as_ref().is_some_and(|batch| batch.uses(model));
            let stands_in = awaited.contains(&model) && !is_crowded;
            match (wanted.contains(&model), state) {
                (true, ReplicaState::Retiring) => {
                    self.set_replica(device, model, Some(ReplicaState::Ready));
                }
                (true, _) => {}
                (false, ReplicaState::Loading) => self.unload(device, model),
                (false, _) if !is_running && !stands_in => self.unload(device, model),
                (false, ReplicaState::Ready) => {
                    self.set_replica(device, model, Some(ReplicaState::Retiring));
                }
                (false, ReplicaState::Retiring) => {}
            }
        }
    }

    fn load_missing(&mut self, device: DeviceId, wanted: &BTreeSet<ModelId>) {
        for &model in wanted {
            let may_load = self.pool.berths.get(&device).is_some_and(|berth| {
                let models = || berth.replicas.keys().copied().chain([model]);
                berth.device.availability == Availability::Held
                    && !berth.replicas.contains_key(&model)
                    // The size of a removed model is forgotten, so its last batch must end first.
                    && models().all(|model| self.pool.models.contains_key(&model))
                    && berth.device.has_room_for(self.pool.memory_of(models()))
            });
            if may_load {
                self.set_replica(device, model, Some(ReplicaState::Loading));
                self.effects.push(Effect::Load(device, model));
            }
        }
    }

    fn claim_or_release(&mut self, device: DeviceId, is_wanted: bool) {
        let Some(berth) = self.pool.berths.get_mut(&device) else { return };
        if berth.device.availability != Availability::Held {
            if std::mem::replace(&mut berth.is_claimed, is_wanted) != is_wanted {
                self.effects.push(if is_wanted { Effect::Claim } else { Effect::Release }(device));
            }
        } else if !is_wanted && berth.replicas.is_empty() {
            Arc::make_mut(&mut berth.device).availability = Availability::Free;
            let event = Event::DeviceChanged(berth.device.clone());
            self.announce(event);
            self.effects.push(Effect::Release(device));
        }
    }

    fn replica(&self, device: DeviceId, model: ModelId) -> Option<ReplicaState> {
        self.pool.berths.get(&device)?.replicas.get(&model).copied()
    }

    fn unload(&mut self, device: DeviceId, model: ModelId) {
        self.set_replica(device, model, None);
        self.effects.push(Effect::Unload(device, model));
    }

    fn set_replica(&mut self, device: DeviceId, model: ModelId, state: Option<ReplicaState>) {
        let Some(berth) = self.pool.berths.get_mut(&device) else { return };
        match state {
            Some(state) => berth.replicas.insert(model, state),
            None => berth.replicas.remove(&model),
        };
        self.due.dispatch = true;
        self.announce(Event::ReplicaChanged(device, model, state));
    }
}
