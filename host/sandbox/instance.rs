//! The adapter for the `job-policy` world.

use std::sync::Arc;

use wasmtime::component::{HasSelf, InstancePre, Linker};

use super::imports::Host;
use super::limits::{self, Budget, within};
use super::meter::Meter;
use super::{Configured, Plugin, World, bindings, wit};
use crate::engine::{Call, Fault, FaultKind, Identity, Instance, Policy, Recipe};
use crate::model::{Decision, Event, Explanation, JobId};

pub struct Guest {
    meter: Meter,
    exports: bindings::JobPolicy,
    has_decided: bool,
}

impl Plugin for Guest {
    const WORLD: World = World::Job;

    fn add_imports(linker: &mut Linker<Host>) -> wasmtime::Result<()> {
        bindings::JobPolicy::add_to_linker::<_, HasSelf<_>>(linker, |host: &mut Host| host)
    }

    fn check_exports(pre: &InstancePre<Host>) -> wasmtime::Result<()> {
        bindings::JobPolicyIndices::new(pre).map(drop)
    }

    fn start(mut meter: Meter, pre: &InstancePre<Host>) -> Result<Self, Fault> {
        let exports = meter.run(Budget::SET_UP, None, |store| {
            bindings::JobPolicyPre::new(pre.clone())?.instantiate(store)
        })?;
        Ok(Self { meter, exports, has_decided: false })
    }

    fn describe(&mut self) -> Result<wit::base::Description, Fault> {
        let plugin = self.exports.hotberth_policy_plugin();
        self.meter.run(Budget::SET_UP, None, |store| plugin.call_describe(store))
    }

    fn configure(&mut self, settings: &[wit::base::Setting]) -> Result<Result<(), String>, Fault> {
        let plugin = self.exports.hotberth_policy_plugin();
        self.meter.run(Budget::SET_UP, None, |store| plugin.call_configure(store, settings))
    }
}

impl Instance for Guest {
    fn decide(&mut self, call: Call<'_>, events: &[Event]) -> Result<Decision, Fault> {
        let budget =
            Budget::for_call(call, events.len(), !std::mem::replace(&mut self.has_decided, true));
        let events: Vec<wit::decisions::Event> = events.iter().map(Into::into).collect();
        let scheduler = self.exports.hotberth_policy_job_scheduler();
        let decision = self
            .meter
            .run(budget, Some(call), |store| scheduler.call_decide(store, call.now.0, &events))?;

        let steps: usize = decision.plans.iter().map(|plan| 1 + plan.actions.len()).sum();
        within(steps <= budget.steps, FaultKind::Output, || {
            format!(
                "its answer was too large: {steps} plans and actions, where {} are allowed",
                budget.steps
            )
        })?;
        check_blob(decision.blob.as_deref())?;
        Ok(decision.into())
    }

    fn explain(&mut self, call: Call<'_>, job: JobId) -> Result<Option<Explanation>, Fault> {
        let scheduler = self.exports.hotberth_policy_job_scheduler();
        let budget = Budget::for_call(call, 0, false);
        let explanation = self
            .meter
            .run(budget, Some(call), |store| scheduler.call_explain(store, call.now.0, job.0))?;
        Ok(explanation.map(Into::into))
    }

    fn train(&mut self, call: Call<'_>) -> Result<Option<Vec<u8>>, Fault> {
        let scheduler = self.exports.hotberth_policy_job_scheduler();
        self.meter.backstop =
            self.meter.backstop.map(|backstop| backstop.max(limits::TRAINING_TIME));
        let blob = self
            .meter
            .run(Budget::TRAINING, Some(call), |store| scheduler.call_train(store, call.now.0))?;
        check_blob(blob.as_deref()).map(|()| blob)
    }

    fn fuel_used(&self) -> u64 {
        self.meter.fuel_used
    }
}

fn check_blob(blob: Option<&[u8]>) -> Result<(), Fault> {
    within(blob.is_none_or(|blob| blob.len() <= limits::BLOB_BYTES), FaultKind::Output, || {
        format!("its answer was too large: a blob may have {} MiB", limits::BLOB_BYTES >> 20)
    })
}

impl Policy for Configured<Guest> {
    fn identity(&self) -> &Arc<Identity> {
        &self.identity
    }

    fn instantiate(&self) -> Result<Box<dyn Instance>, Fault> {
        Ok(Box::new(self.start_again()?))
    }

    fn recipe(&self) -> Option<Recipe> {
        Some(self.recipe.clone())
    }
}
