//! The dashboard over a long history and a long queue, and what its clients cost others.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use criterion::Criterion;

use crate::host::with_full_queue;
use crate::support::{Daemon, LISTEN};
use crate::with_tail;

const VIEW: &str = "/view.json?window=24h";
const STALLED_CLIENTS: usize = 100;

fn time<T>(act: impl FnOnce() -> T) -> Duration {
    let started = Instant::now();
    act();
    started.elapsed()
}

/// Requests follow each other at once, so each waits out the whole pause between two snapshots.
pub fn answers(criterion: &mut Criterion) {
    let mut daemon: Option<Daemon> = None;
    let prepare = || {
        let daemon = with_full_queue(LISTEN);
        let first = time(|| assert_eq!(daemon.site().view("")["totals"]["waiting"], 10_000));
        println!("dashboard: the first view after a start took {first:.1?}");
        daemon
    };
    for (name, path) in [("view", VIEW), ("metrics", "/metrics")] {
        with_tail(criterion, &format!("dashboard/{name}"), || {
            let site = daemon.get_or_insert_with(prepare).site();
            time(|| site.get(path))
        });
    }
    let ask_scheduler = |daemon: &Daemon| time(|| daemon.gpus());
    with_tail(criterion, "dashboard/the scheduler's answer, unwatched", || {
        ask_scheduler(daemon.get_or_insert_with(prepare))
    });

    let mut stalled = None;
    let mut stall = |daemon: &Daemon| {
        let clients = || (0..STALLED_CLIENTS).map(|_| daemon.site().stall()).collect::<Vec<_>>();
        stalled.get_or_insert_with(clients);
    };
    with_tail(criterion, "dashboard/view beside stalled clients", || {
        let daemon = daemon.get_or_insert_with(prepare);
        stall(daemon);
        time(|| daemon.site().get(VIEW))
    });
    let (is_done, mut viewer) = (AtomicBool::new(false), None);
    std::thread::scope(|scope| {
        with_tail(criterion, "dashboard/the scheduler's answer, watched and stalled", || {
            let (daemon, is_done) = (daemon.get_or_insert_with(prepare), &is_done);
            stall(daemon);
            viewer.get_or_insert_with(|| {
                let site = daemon.site();
                scope.spawn(move || {
                    while !is_done.load(Ordering::Relaxed) {
                        site.get(VIEW);
                    }
                })
            });
            ask_scheduler(daemon)
        });
        is_done.store(true, Ordering::Relaxed);
    });
    daemon.iter().for_each(|daemon| _ = daemon.run("drain"));
}
