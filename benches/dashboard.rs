//! The dashboard over a long history and a long queue, and what its clients cost others.

use std::cell::LazyCell;
use std::net::TcpStream;
use std::sync::mpsc::{self, Sender, TryRecvError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use criterion::Criterion;

use crate::host::with_full_queue;
use crate::support::{LISTEN, Site};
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
    let daemon = LazyCell::new(|| {
        let daemon = with_full_queue(LISTEN);
        let first = time(|| assert_eq!(daemon.site().view("")["totals"]["waiting"], 10_000));
        println!("dashboard: the first view after a start took {first:.1?}");
        daemon
    });
    let site = LazyCell::new(|| daemon.site());
    let mut measure = |name: &str, prepare: &dyn Fn(), act: &dyn Fn()| {
        with_tail(criterion, &format!("dashboard/{name}"), || {
            prepare();
            time(act)
        });
    };
    let (view, ask_scheduler) = (|| _ = site.get(VIEW), || _ = daemon.gpus());

    let start = || _ = LazyCell::force(&site);
    measure("view", &start, &view);
    measure("metrics", &start, &|| _ = site.get("/metrics"));
    measure("the scheduler's answer, unwatched", &start, &ask_scheduler);

    let crowd = LazyCell::new(|| Crowd::gather(*site));
    let gather = || _ = LazyCell::force(&crowd);
    measure("view, in a crowd", &gather, &view);
    measure("the scheduler's answer, in a crowd", &gather, &ask_scheduler);
    drop(crowd);
    LazyCell::get(&daemon).inspect(|daemon| _ = daemon.run("drain"));
}

/// Many clients that have stopped reading, and one that asks as often as it can.
struct Crowd {
    _stalled: Vec<TcpStream>,
    viewer: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Crowd {
    fn gather(site: Site) -> Self {
        let (stay, told) = mpsc::channel();
        let viewer = std::thread::spawn(move || {
            while told.try_recv() == Err(TryRecvError::Empty) {
                site.get(VIEW);
            }
        });
        let stalled = (0..STALLED_CLIENTS).map(|_| site.stall()).collect();
        Self { _stalled: stalled, viewer: Some((stay, viewer)) }
    }
}

impl Drop for Crowd {
    fn drop(&mut self) {
        if let Some((stay, viewer)) = self.viewer.take() {
            drop(stay);
            _ = viewer.join();
        }
    }
}
