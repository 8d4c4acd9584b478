//! What the host measures for every policy: outcomes, rates, and how far profiles are off.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Batch, Core, Line};
use crate::model::{Span, Time};
use crate::serving::{Event, Load, Profiles};

const SAMPLE_PERIOD: Span = Span::from_secs(1);
/// The time in which an old rate's weight falls to 1/e.
const SMOOTHING_S: f64 = 10.0;
/// The weight of one batch in a profile's correction.
const BATCH_WEIGHT: f64 = 0.1;
/// One freak batch counts as no more than this many times too slow, or too fast.
const OUTLIER: f64 = 3.0;
/// A profile is left alone while it is off by less than this.
const TOLERANCE: f64 = 0.1;

/// What became of a stream's requests, since it was added.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    pub on_time: u64,
    pub late: u64,
    pub dropped: u64,
    /// Because the queue was full.
    pub refused: u64,
    pub withdrawn: u64,
    /// Finished ones, and this stream's rows in them.
    pub batches: u64,
    pub rows: u64,
}

impl Counters {
    pub fn missed(&self) -> u64 {
        self.late + self.dropped + self.refused
    }
}

/// A stream's traffic since its last sample.
pub struct Meter {
    since: Time,
    pub rows_offered: u64,
    missed_before: u64,
}

impl Meter {
    pub fn new(since: Time) -> Self {
        Self { since, rows_offered: 0, missed_before: 0 }
    }
}

/// Profiles as they were given, and how much slower each kind of device has turned out to be.
pub struct Correction {
    given: Profiles,
    drifts: BTreeMap<String, Drift>,
}

struct Drift {
    measured: f64,
    /// The factor in the profiles that policies see.
    applied: f64,
    has_news: bool,
}

impl Correction {
    pub fn new(given: &Profiles) -> Self {
        let exact = || Drift { measured: 1.0, applied: 1.0, has_news: false };
        let drifts = given.keys().map(|kind| (kind.clone(), exact())).collect();
        Self { given: given.clone(), drifts }
    }

    /// `ratio` is the time that a batch took over the time that was expected.
    fn observe(&mut self, kind: &str, ratio: f64) {
        let Some(drift) = self.drifts.get_mut(kind) else { return };
        let seen = drift.applied * ratio.clamp(1.0 / OUTLIER, OUTLIER);
        drift.measured += BATCH_WEIGHT * (seen - drift.measured);
        drift.has_news = true;
    }

    /// New profiles, if the present ones are too far off.
    fn review(&mut self) -> Option<Profiles> {
        let mut has_changed = false;
        for drift in self.drifts.values_mut() {
            // A table so slow that no batch is tried would never be measured again, so it fades.
            if !std::mem::take(&mut drift.has_news) && drift.measured > 1.0 {
                drift.measured += BATCH_WEIGHT * (1.0 - drift.measured);
            }
            if (drift.measured / drift.applied - 1.0).abs() > TOLERANCE {
                (drift.applied, has_changed) = (drift.measured, true);
            }
        }
        let corrected = self.given.iter().zip(self.drifts.values());
        let corrected =
            corrected.map(|((kind, table), it)| (kind.clone(), table.scaled(it.applied)));
        has_changed.then(|| corrected.collect())
    }
}

impl Line {
    fn sample(&mut self, now: Time) -> Option<Load> {
        // A stream that has only just been added has nothing to tell yet.
        let seconds = (now - self.meter.since).as_secs_f64();
        if seconds < SAMPLE_PERIOD.as_secs_f64() / 2.0 {
            return None;
        }
        let recent = self.meter.rows_offered as f64 / seconds;
        let weight = 1.0 - (-seconds / SMOOTHING_S).exp();
        let missed = self.counters.missed();
        self.load = Load {
            rate: Some(self.load.rate.map_or(recent, |rate| rate + weight * (recent - rate))),
            recent_rate: Some(recent),
            recent_misses: (missed - self.meter.missed_before).try_into().unwrap_or(u32::MAX),
        };
        self.meter = Meter { missed_before: missed, ..Meter::new(now) };
        Some(self.load)
    }
}

impl Core {
    pub(super) fn next_sample(&self) -> Option<Time> {
        (!self.pool.lines.is_empty()).then(|| self.last_sample + SAMPLE_PERIOD)
    }

    pub(super) fn sample_if_due(&mut self) {
        if self.next_sample().is_none_or(|time| self.now < time) {
            return;
        }
        self.last_sample = self.now;
        let mut events = Vec::new();
        for prefix in self.pool.groups.values_mut() {
            if let Some(profiles) = prefix.correction.review() {
                Arc::make_mut(&mut prefix.group).profiles = profiles;
                events.push(Event::GroupChanged(prefix.group.clone()));
            }
        }
        for (&id, line) in &mut self.pool.lines {
            if let Some(profiles) = line.correction.review() {
                Arc::make_mut(&mut line.stream).profiles = profiles;
                events.push(Event::StreamChanged(line.stream.clone()));
            }
            events.extend(line.sample(self.now).map(|load| Event::Measured(id, load)));
        }
        events.into_iter().for_each(|event| self.reshape(event));
    }

    pub(super) fn observe(&mut self, batch: &Batch, took: Span) {
        let Some(berth) = self.pool.berths.get(&batch.device) else { return };
        let (kind, ratio) = (&berth.device.kind, took.0 as f64 / batch.expected.0.max(1) as f64);
        let prefix = batch.prefix.and_then(|(group, _)| self.pool.groups.get_mut(&group));
        // A table overstates sizes that it does not list, so being quick at those proves nothing.
        let profiles = match &prefix {
            Some(prefix) => Some(&prefix.group.profiles),
            None => (batch.parts.first())
                .and_then(|part| self.pool.lines.get(&part.stream))
                .map(|line| &line.stream.profiles),
        };
        let table = profiles.and_then(|profiles| profiles.get(kind));
        if ratio < 1.0 && !table.is_some_and(|table| table.lists(batch.rows())) {
            return;
        }
        prefix.into_iter().for_each(|prefix| prefix.correction.observe(kind, ratio));
        for part in &batch.parts {
            self.pool.lines.entry(part.stream).and_modify(|it| it.correction.observe(kind, ratio));
        }
    }
}
