//! The parameters.

use hotberth_sdk::{Description, Settings, Span, Time};

const HOUR: u64 = 3_600;
/// Leases that end this close together are decided on together.
const TICK: Span = Span::from_secs(10);

pub struct Config {
    pub lease: Span,
    pub window: Span,
    pub floor: f64,
    pub starvation: Span,
    pub reserve_after: Span,
    pub newcomers_pass: bool,
}

impl Config {
    pub fn declare(description: Description) -> Description {
        description
            .parameter(
                "lease",
                Span::from_secs(900),
                "How long a job keeps its GPUs before it competes again",
            )
            .parameter("window", Span::from_secs(12 * HOUR), "How far back a tenant's use counts")
            .parameter(
                "floor",
                0.2,
                "A tenant that holds less than this part of its quota goes first",
            )
            .parameter(
                "starvation",
                Span::from_secs(6 * HOUR),
                "The wait after which a job leads its tenant's jobs",
            )
            .parameter(
                "reserve_after",
                Span::from_secs(72 * HOUR),
                "The wait after which GPUs are kept for a job as they come free",
            )
            .parameter(
                "newcomers_pass",
                true,
                "Let a job that has never run pass one of its tenant's that does not fit",
            )
    }

    pub fn read(settings: &Settings) -> Result<Self, String> {
        let config = Self {
            lease: settings.get("lease")?,
            window: settings.get("window")?,
            floor: settings.get("floor")?,
            starvation: settings.get("starvation")?,
            reserve_after: settings.get("reserve_after")?,
            newcomers_pass: settings.get("newcomers_pass")?,
        };
        let month = Span::from_secs(31 * 24 * HOUR);
        if !(Span(100_000)..=month).contains(&config.lease) || config.window > month {
            return Err("`lease` must be from 100ms to 31d, and `window` 31d at most".into());
        }
        if !(0.0..=1.0).contains(&config.floor) {
            return Err("`floor` must be from 0 to 1".into());
        }
        Ok(config)
    }

    pub fn tick_after(&self, time: Time) -> Time {
        let tick = TICK.0.min(self.lease.0 / 10);
        Time(time.0.checked_next_multiple_of(tick).unwrap_or(u64::MAX))
    }
}
