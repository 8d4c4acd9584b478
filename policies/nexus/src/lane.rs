//! A queue of requests that can run together, and the batches that it offers.

use hotberth_sdk::serving::{Latencies, Queue, Request, Step};
use hotberth_sdk::{Span, Time};

pub struct Lane {
    pub queue: Queue,
    /// Rows per microsecond.
    pub inflow: f64,
    /// On the fastest of its devices.
    pub table: Latencies,
    /// Requests are dropped rather than let a batch be smaller than this, if so many rows wait.
    pub protected_rows: u32,
    /// A batch must end this long before its requests' deadlines.
    pub reserve: Span,
    /// It should end this much sooner still, since a device may not be idle when one is wanted.
    pub slack: Span,
}

/// The best batch that could start now.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub rows: u32,
    /// When it should start at the latest.
    pub start_by: Time,
    /// Its throughput over the best that waiting for more requests could bring: at most 1.
    pub ripeness: f64,
    /// When that better batch should start.
    pub ripe_at: Time,
}

impl Lane {
    /// Takes the requests that would be late in a batch worth running.
    pub fn shed(&mut self, now: Time) -> impl Iterator<Item = Request> {
        std::iter::from_fn(move || {
            let head = *self.queue.first()?;
            let rows = self.protected_rows.min(self.queue.rows()).max(head.rows);
            let left = self.time_left(now, &head);
            let is_in_time = |latency| latency <= left;
            // Where a smaller batch is also a cheaper one, that is the one to protect.
            let is_safe = self.table.of(rows).is_some_and(is_in_time)
                || best(self.table.steps(), head.rows, |_| f64::from(rows))
                    .is_some_and(|(step, _)| is_in_time(step.latency));
            if is_safe { None } else { self.queue.pop() }
        })
    }

    /// For a device with this table, whose batches should not be larger than `cap`.
    pub fn offer(&self, now: Time, table: &Latencies, cap: u32) -> Option<Offer> {
        let (head, queued) = (self.queue.first()?, f64::from(self.queue.rows()));
        let left = self.time_left(now, head);
        let capped = table.of(cap.max(head.rows)).unwrap_or(Span::FOREVER);
        let (steps, longest) = (table.steps(), capped.min(left));
        let timely = &steps[..steps.partition_point(|step| step.latency <= longest)];
        let (step, throughput) = best(timely, head.rows, |_| queued)?;

        let wait = |step: Step| left - self.slack - step.latency;
        let expected = |step| queued + (self.inflow * wait(step).0 as f64).floor();
        let (later, attainable) = best(timely, head.rows, expected)?;
        Some(Offer {
            rows: step.rows,
            start_by: now + (left - step.latency),
            ripeness: throughput / attainable,
            ripe_at: now + wait(later),
        })
    }

    fn time_left(&self, now: Time, request: &Request) -> Span {
        request.deadline - (now + self.reserve)
    }
}

/// The step with the most rows per microsecond, given how many there are for it, and that figure.
fn best(steps: &[Step], least_rows: u32, rows: impl Fn(Step) -> f64) -> Option<(Step, f64)> {
    let mut best: Option<(Step, f64)> = None;
    for &step in steps.iter().filter(|step| step.rows >= least_rows) {
        let (size, rows) = (f64::from(step.rows), rows(step));
        let throughput = rows.min(size) / step.latency.0 as f64;
        if best.is_none_or(|(_, highest)| throughput >= highest) {
            best = Some((step, throughput));
        }
        // A larger step would only be emptier and slower.
        if rows <= size {
            break;
        }
    }
    best
}
