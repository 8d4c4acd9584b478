//! One running component: its calls, their budgets, and what their failures mean.

use std::time::Duration;

use wasmtime::{Store, Trap, WasmBacktrace};

use super::imports::{CallState, Host};
use super::limits::{self, Budget, within};
use super::{Code, TICK, bindings, wit};
use crate::engine::{Call, Fault, FaultKind, Instance};
use crate::model::{Decision, Event, Explanation, JobId};
use crate::text::one_line;

pub struct Guest {
    meter: Meter,
    exports: bindings::JobPolicy,
    has_decided: bool,
}

struct Meter {
    store: Store<Host>,
    backstop: Option<Duration>,
}

impl Guest {
    pub fn start(code: &Code, policy: &str) -> Result<Self, Fault> {
        let mut store =
            Store::new(code.pre.engine(), Host { policy: policy.into(), ..Host::default() });
        store.limiter(|host| &mut host.growth);
        store.set_max_component_handles(limits::HANDLES);
        let mut meter = Meter { store, backstop: code.backstop };
        let exports = meter.run(Budget::SET_UP, None, |store| code.pre.instantiate(store))?;
        Ok(Self { meter, exports, has_decided: false })
    }

    pub fn describe(&mut self) -> Result<wit::base::Description, Fault> {
        self.meter.run(Budget::SET_UP, None, |store| {
            self.exports.hotberth_policy_plugin().call_describe(store)
        })
    }

    pub fn configure(
        &mut self,
        settings: &[wit::base::Setting],
    ) -> Result<Result<(), String>, Fault> {
        let plugin = self.exports.hotberth_policy_plugin();
        let answer =
            self.meter.run(Budget::SET_UP, None, |store| plugin.call_configure(store, settings))?;
        Ok(answer.map_err(|reason| one_line(&reason, limits::LOG_LINE_CHARS)))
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
}

fn check_blob(blob: Option<&[u8]>) -> Result<(), Fault> {
    within(blob.is_none_or(|blob| blob.len() <= limits::BLOB_BYTES), FaultKind::Output, || {
        format!("its answer was too large: a blob may have {} MiB", limits::BLOB_BYTES >> 20)
    })
}

impl Meter {
    fn run<T>(
        &mut self,
        budget: Budget,
        call: Option<Call<'_>>,
        enter: impl FnOnce(&mut Store<Host>) -> wasmtime::Result<T>,
    ) -> Result<T, Fault> {
        let store = &mut self.store;
        store.data_mut().call = CallState {
            now: call.map(|call| call.now).unwrap_or_default(),
            records: call.map(|call| call.records.clone()),
            import_units: budget.import_units,
            ..CallState::default()
        };
        store.set_hostcall_fuel(budget.output_bytes);
        if let Some(backstop) = self.backstop {
            // The first tick may come at once.
            store.set_epoch_deadline(backstop.div_duration_f64(TICK).ceil() as u64 + 1);
        }
        let result = store.set_fuel(budget.fuel).and_then(|()| enter(store));
        // Letting go of the records spares the engine a copy of them.
        let last_error = std::mem::take(&mut store.data_mut().call).last_error;
        result.map_err(|error| self.diagnose(&error, budget, last_error))
    }

    fn diagnose(
        &self,
        error: &wasmtime::Error,
        budget: Budget,
        last_error: Option<String>,
    ) -> Fault {
        let cause = error.root_cause().to_string();
        let (kind, reason) = match (error.downcast_ref::<Fault>(), error.downcast_ref::<Trap>()) {
            (Some(fault), _) => (fault.kind, fault.reason.clone()),
            (_, Some(Trap::OutOfFuel)) => (
                FaultKind::Fuel,
                format!(
                    "it ran out of fuel after {} units in one call, as an endless loop would",
                    budget.fuel
                ),
            ),
            (_, Some(Trap::Interrupt)) => (
                FaultKind::Deadline,
                format!("one call took longer than {:?}", self.backstop.unwrap_or_default()),
            ),
            (_, Some(Trap::StackOverflow)) => {
                (FaultKind::Stack, "its stack overflowed, as endless recursion would".into())
            }
            // wasmtime's type for this error is private.
            _ if cause.starts_with("too much data") => (
                FaultKind::Output,
                format!(
                    "its answer was too large: one call may pass {} MiB",
                    budget.output_bytes >> 20
                ),
            ),
            _ => {
                let message =
                    last_error.unwrap_or_else(|| one_line(&cause, limits::LOG_LINE_CHARS));
                (FaultKind::Trap, format!("it trapped: {message}"))
            }
        };
        let frames = error.downcast_ref::<WasmBacktrace>().map_or(&[][..], WasmBacktrace::frames);
        Fault { kind, reason, backtrace: frames.iter().map(frame_name).collect() }
    }
}

fn frame_name(frame: &wasmtime::FrameInfo) -> String {
    match frame.func_name() {
        Some(name) => {
            one_line(&format!("{:#}", rustc_demangle::demangle(name)), limits::REASON_CHARS)
        }
        None => format!("function {}", frame.func_index()),
    }
}
