//! A progress bar for simulations that run side by side. It shows only on a terminal.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;

use crate::engine::Policy;
use crate::sim::{self, Input, Schedule};

const CELLS: usize = 30;

pub struct Progress {
    total_jobs: usize,
    done_jobs: AtomicUsize,
    visible: bool,
}

impl Progress {
    /// `total_jobs` is summed over all the simulations to come.
    pub fn new(total_jobs: usize) -> Self {
        let progress = Self {
            total_jobs: total_jobs.max(1),
            done_jobs: AtomicUsize::new(0),
            visible: io::stderr().is_terminal(),
        };
        progress.draw();
        progress
    }

    pub fn simulate<'a>(&self, input: Input<'a>, policy: Arc<dyn Policy>) -> Result<Schedule<'a>> {
        let mut counted = 0;
        let schedule = sim::simulate(input, policy, |done| {
            if done > counted {
                self.advance(done - std::mem::replace(&mut counted, done));
            }
        });
        self.advance(input.jobs.len().saturating_sub(counted));
        schedule
    }

    pub fn advance(&self, jobs: usize) {
        if self.visible {
            let before = self.done_jobs.fetch_add(jobs, Ordering::Relaxed);
            if self.percent(before) < self.percent(before + jobs) {
                self.draw();
            }
        }
    }

    fn percent(&self, jobs: usize) -> usize {
        (jobs * 100 / self.total_jobs).min(100)
    }

    fn draw(&self) {
        if self.visible {
            // Read under the lock, so that the bar never goes back.
            let mut stderr = io::stderr().lock();
            let percent = self.percent(self.done_jobs.load(Ordering::Relaxed));
            let bar = "█".repeat(percent * CELLS / 100);
            _ = stderr.write_all(format!("simulating {bar:░<CELLS$} {percent:3}%\r").as_bytes());
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.visible {
            _ = io::stderr().write_all(b"\x1b[2K");
        }
    }
}
