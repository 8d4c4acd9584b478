//! Every speed and memory figure in `docs/performance.md` and `docs/capacity.md`.

mod authoring;
mod dashboard;
mod frontend;
mod host;
mod scheduling;
mod serving;
#[doc(hidden)]
#[path = "../tests/support/mod.rs"]
pub mod support;

use std::time::Duration;

use criterion::Criterion;

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    // The Venus run comes first, because its peak memory is that of the largest child so far.
    for bench in [
        scheduling::venus,
        scheduling::decision,
        scheduling::swap,
        host::launch,
        host::restart,
        host::listing,
        dashboard::answers,
        host::sampling,
        frontend::overhead,
        frontend::throughput,
        scheduling::scale,
        serving::dispatch,
        serving::simulation,
        authoring::edit,
        authoring::python,
    ] {
        bench(&mut criterion);
    }
    criterion.final_summary();
}

/// Benchmarks something that times itself, and adds the percentiles that Criterion does not give.
fn with_tail(criterion: &mut Criterion, name: &str, mut once: impl FnMut() -> Duration) {
    let mut times = Vec::new();
    criterion.bench_function(name, |bencher| {
        bencher.iter_custom(|count| {
            (0..count).map(|_| once()).inspect(|&time| times.push(time)).sum()
        });
    });
    times.sort_unstable();
    if let Some(worst) = times.last() {
        let percentile = |percent| times[times.len() * percent / 100];
        println!(
            "{name}: median {:.1?}, p99 {:.1?}, worst {worst:.1?} of {}\n",
            percentile(50),
            percentile(99),
            times.len()
        );
    }
}
