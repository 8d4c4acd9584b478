//! hotberth beside other queues, in turns, so that a noisy moment hits all alike. `run` starts it.

mod queues;
mod slurm;

use std::fs::OpenOptions;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use criterion::Criterion;

use crate::is_selected;

const SLOTS: u32 = 8;
const ROUNDS: usize = 5;
/// In each round.
const SINGLE_JOBS: usize = 12;
const BURST: usize = 200;
/// Before each measurement, so that the queue is idle again.
const REST: Duration = Duration::from_millis(300);

/// Queues a shell script.
type Submit = Box<dyn FnMut(&str)>;

/// A pipe to which each job writes as its first act.
struct FinishLine {
    script: String,
    crossings: Receiver<Instant>,
}

impl FinishLine {
    fn new(path: &Path) -> Self {
        nix::unistd::mkfifo(path, nix::sys::stat::Mode::S_IRWXU).expect("the directory is ours");
        let mut pipe = OpenOptions::new().read(true).write(true).open(path).expect("it is there");
        let (crossed, crossings) = channel();
        std::thread::spawn(move || {
            while pipe.read_exact(&mut [0]).is_ok() && crossed.send(Instant::now()).is_ok() {}
        });
        Self { script: format!("echo > '{}'", path.display()), crossings }
    }

    /// From before the first submission until the last job has started.
    fn race(&self, submit: &mut Submit, jobs: usize) -> Duration {
        std::thread::sleep(REST + Duration::from_millis(fastrand::u64(..100)));
        let started = Instant::now();
        (0..jobs).for_each(|_| submit(&self.script));
        let next = |_| self.crossings.recv_timeout(Duration::from_secs(60)).expect("a job starts");
        (0..jobs).map(next).max().expect("there is a job") - started
    }
}

pub fn race(_: &mut Criterion) {
    if !is_selected("peers") {
        return;
    }
    let Some(installed) = std::env::var_os("PEERS").map(PathBuf::from) else {
        return println!("peers: not run; start it with benches/peers/run\n");
    };
    let directory = tempfile::tempdir().expect("there is a temporary directory");
    let (own, line) = (directory.path(), FinishLine::new(&directory.path().join("pipe")));
    let mut entrants = [
        ("hotberth", queues::hotberth()),
        ("hotberth, through the API", queues::hotberth_api()),
        ("task-spooler", queues::task_spooler(&installed, own)),
        ("HyperQueue, through its API", queues::hyperqueue(&installed, own)),
        ("pueue", queues::pueue(&installed, own)),
        ("Slurm, tuned", slurm::start(&installed, own)),
    ]
    .map(|(name, submit)| (name, submit, Vec::new(), Vec::new()));
    for _ in 0..ROUNDS {
        for (_, submit, singles, bursts) in &mut entrants {
            singles.extend((0..SINGLE_JOBS).map(|_| line.race(submit, 1)));
            bursts.push(line.race(submit, BURST));
        }
    }
    for (name, _, singles, bursts) in &mut entrants {
        let [fastest, median, slowest] = spread(singles);
        println!("peers/{name}: starts in {median:.1?} ({fastest:.1?} to {slowest:.1?})");
        let [most, median, least] = spread(bursts).map(|time| BURST as f64 / time.as_secs_f64());
        println!("peers/{name}: {median:.0} jobs a second ({least:.0} to {most:.0})\n");
    }
}

fn spread(times: &mut [Duration]) -> [Duration; 3] {
    times.sort_unstable();
    [times[0], times[times.len() / 2], times[times.len() - 1]]
}
