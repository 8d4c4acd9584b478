//! Write a scheduling policy for hotberth.
//!
//! A policy implements [`Policy`] and is compiled to a WebAssembly component. The SDK keeps a
//! mirror of the [`Cluster`] from the host's events, and hands the policy a [`Round`] in which to
//! propose plans. The host checks every plan, so a policy can be wrong but cannot do harm.
//!
//! ```
//! use hotberth_sdk::{Description, Policy, Queue, Round, Settings, Span};
//!
//! /// Narrow jobs first.
//! #[derive(Default)]
//! pub struct Narrowest(Queue<u32>);
//!
//! impl Policy for Narrowest {
//!     fn describe() -> Description {
//!         Description::new("narrowest", "1.0.0", "Fewest GPUs first")
//!     }
//!
//!     fn new(_: &Settings) -> Result<Self, String> {
//!         Ok(Self::default())
//!     }
//!
//!     fn decide(&mut self, round: &mut Round) {
//!         self.0.update(round, |job| job.request.gpus);
//!         round.serve_overdue(Span::DAY);
//!         self.0.start_strictly(round, "narrowest job waiting");
//!     }
//! }
//!
//! hotberth_sdk::export_policy!(Narrowest);
//! ```
//!
//! A later release may add fields to any struct that has a `Default`, so build those with `..Default::default()`.
//!
//! # The examples
//!
//! Most examples run in one `round`, on two nodes of 4 GPUs and 16 cores, with three jobs:
//!
//! | Job | Tenant | Asks for | |
//! |---|---|---|---|
//! | `running` | `vision` | 4 GPUs, 8 cores, about an hour; may checkpoint | has run on node 0 for 10 minutes |
//! | `narrow` | `speech` | 2 GPUs, with the attribute `priority=3` | has just arrived |
//! | `wide` | `vision` | 8 GPUs | has just arrived |

mod attributes;
mod backfill;
mod backlog;
pub mod calendar;
mod cluster;
mod convert;
pub mod cores;
mod deferral;
mod embargo;
mod ending;
mod explanation;
mod job;
mod job_map;
mod limits;
mod mirror;
mod occupancy;
mod overdue;
mod parameters;
mod placement;
mod placing;
mod plan;
mod queue;
pub mod records;
mod reservation;
mod round;
pub mod serving;
pub mod testing;
mod topology;
mod turns;
mod units;
mod what_if;

#[doc(hidden)]
pub mod guest;

pub use attributes::Attributes;
pub use backfill::{BackfillPass, Backfiller};
pub use backlog::Backlog;
pub use cluster::{Cluster, Gpu, Node, Rules, Scope, Tenant, TenantFacts};
pub use embargo::Embargo;
pub use explanation::Explanation;
pub use guest::wit::cluster::{Capabilities, Outcome, Phase, StopMode, Throttle};
pub use guest::wit::decisions::Violation;
pub use guest::wit::logging::Level;
pub use job::{Allocation, Job, PriorityClass, Request, Slot, Status};
pub use job_map::JobMap;
pub use parameters::{Description, ParameterValue, Settings};
pub use placement::{NoRoom, Offer};
pub use plan::{Action, Plan, Rejection};
pub use queue::{Onward, Queue};
pub use reservation::Reservation;
pub use round::Round;
pub use turns::{Holding, Turn, Turns};
pub use units::{GpuId, JobId, Mib, NodeId, ScopeId, Span, Time};

/// A job policy.
///
/// The host may drop an instance at any moment and start another, which gets the current state as
/// ordinary events. So derive state from the [`Cluster`], and do not assume that a plan was carried
/// out until the cluster shows it.
///
/// ```
/// # use hotberth_sdk::{testing::*, *};
/// /// The policy's decisions in the first round of an idle node, for two jobs.
/// fn first_round<P: Policy>() -> Result<testing::Decision, String> {
///     let (mut policy, mut bench) = (P::new(&P::describe().defaults())?, Bench::new(&[4]));
///     bench.submit(gpus(4));
///     bench.submit(gpus(1));
///     Ok(bench.decide(&mut policy))
/// }
/// ```
pub trait Policy: Sized + 'static {
    /// Returns the policy's name, version and parameters.
    ///
    /// ```
    /// # use hotberth_sdk::*;
    /// fn describe() -> Description {
    ///     description!().parameter("depth", 50, "How many jobs are considered")
    /// }
    /// ```
    fn describe() -> Description;

    /// Makes an instance, or says what is wrong with the settings.
    ///
    /// ```
    /// # use hotberth_sdk::*;
    /// # struct Mine { depth: usize } impl Mine {
    /// fn new(settings: &Settings) -> Result<Self, String> {
    ///     Ok(Self { depth: settings.within("depth", 1..=1_000)? })
    /// }
    /// # }
    /// ```
    fn new(settings: &Settings) -> Result<Self, String>;

    /// Proposes plans. Called whenever something has changed.
    ///
    /// ```
    /// # use hotberth_sdk::*;
    /// # struct Mine { queue: Queue<Time> } impl Mine {
    /// fn decide(&mut self, round: &mut Round) {
    ///     self.queue.update(round, |job| job.submitted);
    ///     self.queue.start_strictly(round, "first in line");
    /// }
    /// # }
    /// ```
    fn decide(&mut self, round: &mut Round);

    /// Gives the numbers behind a job's place in the queue, for `hotberth why`.
    ///
    /// ```
    /// # use hotberth_sdk::*;
    /// # struct Mine { queue: Queue<Time> } impl Mine {
    /// fn explain(&self, cluster: &Cluster, job: &Job) -> Option<Explanation> {
    ///     self.queue.explain(cluster, job, "jobs start in order")
    /// }
    /// # }
    /// ```
    fn explain(&self, _cluster: &Cluster, _job: &Job) -> Option<Explanation> {
        None
    }

    /// Learns from the [`records`], and returns the new blob. It is called after
    /// [`Round::ask_to_train`], on an instance of its own and off the scheduling thread.
    ///
    /// ```
    /// # use hotberth_sdk::*;
    /// # struct Mine; impl Mine {
    /// fn train(&self, _: Time) -> Option<Vec<u8>> {
    ///     let longest = records::history(0).map(|past| past.ran_for).max()?;
    ///     Some(longest.0.to_le_bytes().into())
    /// }
    /// # }
    /// ```
    fn train(&self, _now: Time) -> Option<Vec<u8>> {
        None
    }
}

/// Writes a line to the host's log, or outside the sandbox to standard error. `println!` goes nowhere.
///
/// ```
/// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
/// log(Level::Info, &format!("job {} is next", narrow.id));
/// # });
/// ```
pub fn log(level: Level, message: &str) {
    match IN_SANDBOX {
        true => guest::wit::logging::log(level, message),
        false => eprintln!("{level:?}: {message}"),
    }
}

/// Whether this is the WebAssembly build. A native build has no host to call.
const IN_SANDBOX: bool = cfg!(target_arch = "wasm32");

/// A [`Description`] with the name, version and description from the crate's `Cargo.toml`.
///
/// ```
/// # use hotberth_sdk::*;
/// let description = description!().parameter("eager", true, "Whether to preempt");
/// assert_eq!(description.defaults().get("eager"), Ok(true));
/// ```
#[macro_export]
macro_rules! description {
    () => {
        $crate::Description::new(
            env!("CARGO_PKG_NAME"),
            env!("CARGO_PKG_VERSION"),
            env!("CARGO_PKG_DESCRIPTION"),
        )
    };
}

/// Makes a [`Policy`] the one that this crate's component exports.
///
/// ```
/// # use hotberth_sdk::*;
/// struct Idle;
///
/// impl Policy for Idle {
///     fn describe() -> Description { description!() }
///     fn new(_: &Settings) -> Result<Self, String> { Ok(Self) }
///     fn decide(&mut self, _: &mut Round) {}
/// }
///
/// export_policy!(Idle);
/// ```
#[macro_export]
macro_rules! export_policy {
    ($policy:ty) => {
        #[cfg(target_arch = "wasm32")]
        const _: () = {
            type Exported = $crate::guest::Guest<$policy>;
    $crate::guest::bindings::export!(Exported with_types_in $crate::guest::bindings);
        };
    };
}
