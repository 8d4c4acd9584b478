//! Steady requests to live services.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::{Frontend, until};

/// Clients that each ask for numbers of their own, again and again.
#[derive(Default)]
pub struct Traffic {
    answered: AtomicUsize,
    is_over: AtomicBool,
}

impl Traffic {
    /// Fails unless every request that is sent while `meanwhile` runs gets its own answer. Each service
    /// is named with what it adds.
    pub fn during(frontend: Frontend, services: &[(&str, f64)], meanwhile: impl FnOnce(&Self)) {
        let traffic = &Self::default();
        std::thread::scope(|scope| {
            for (client, &(service, adds)) in services.iter().cycle().take(8).enumerate() {
                scope.spawn(move || {
                    for round in (0..).take_while(|_| !traffic.is_over.load(Ordering::Relaxed)) {
                        let row = &[client as f64, f64::from(round), 0.5][..2 + client % 3 / 2];
                        let expected = row.iter().map(|number| number + adds).collect();
                        assert_eq!(frontend.infer(service, row), Ok(expected));
                        traffic.answered.fetch_add(1, Ordering::Relaxed);
                    }
                });
            }
            let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                traffic.flow();
                meanwhile(traffic);
                traffic.flow();
            }));
            traffic.is_over.store(true, Ordering::Relaxed);
            result.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        });
    }

    /// Waits for some more answers.
    pub fn flow(&self) {
        let before = self.answered.load(Ordering::Relaxed);
        until("requests are answered", || self.answered.load(Ordering::Relaxed) > before + 40);
    }
}
