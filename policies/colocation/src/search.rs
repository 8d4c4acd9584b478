//! The search for the fewest cores that keep a GPU busy, one core at a time.

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Probe {
    pub cores: u32,
    pub utilization: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Try(u32),
    Settle(Probe),
}

#[derive(Clone, Copy)]
pub struct Bounds {
    pub tolerance: f64,
    pub max_probes: u32,
    pub max_cores: u32,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Search {
    pub probes: u32,
    /// The probe on which it would settle now.
    choice: Option<Probe>,
    /// Comparing with this, and not with the choice, keeps small losses from adding up.
    peak: f64,
    is_climbing: bool,
}

impl Search {
    /// Descends while utilisation holds. If the first descent fails, climbs while it gains.
    pub fn record(&mut self, probe: Probe, bounds: Bounds) -> Step {
        self.probes += 1;
        let is_better = self.choice.is_none_or(|choice| match self.is_climbing {
            true => probe.utilization > choice.utilization + bounds.tolerance,
            false => probe.utilization >= self.peak - bounds.tolerance,
        });
        let choice = *self.choice.insert(self.choice.filter(|_| !is_better).unwrap_or(probe));
        self.peak = self.peak.max(probe.utilization);

        let turns = !self.is_climbing
            && matches!((self.probes, is_better, probe.cores), (1, _, 1) | (2, false, _));
        self.is_climbing |= turns;
        let next = if self.is_climbing { choice.cores.saturating_add(1) } else { choice.cores - 1 };
        let is_in_range = next > 0 && (!self.is_climbing || next <= bounds.max_cores);
        if (is_better || turns) && is_in_range && self.probes < bounds.max_probes {
            Step::Try(next)
        } else {
            Step::Settle(choice)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CURVE: [f64; 6] = [30.0, 55.0, 75.0, 90.0, 90.0, 89.0];

    /// The numbers of cores tried, and the one settled on. `curve` starts at one core.
    fn search(curve: &[f64], mut cores: u32) -> (Vec<u32>, u32) {
        let bounds = Bounds { tolerance: 2.0, max_probes: 8, max_cores: curve.len() as u32 };
        let (mut search, mut tried) = (Search::default(), Vec::new());
        loop {
            tried.push(cores);
            match search.record(Probe { cores, utilization: curve[cores as usize - 1] }, bounds) {
                Step::Try(next) => cores = next,
                Step::Settle(choice) => return (tried, choice.cores),
            }
        }
    }

    #[test]
    fn it_finds_the_knee_from_either_side() {
        assert_eq!(search(&CURVE, 3), (vec![3, 2, 4, 5], 4));
        assert_eq!(search(&CURVE, 5), (vec![5, 4, 3], 4));
        assert!((1..=6).all(|start| search(&CURVE, start).1 == 4));
    }

    #[test]
    fn it_stays_between_one_core_and_all_and_gives_up_in_time() {
        assert_eq!(search(&[80.0; 3], 3), (vec![3, 2, 1], 1));
        assert_eq!(search(&[80.0], 1), (vec![1], 1));
        assert_eq!(search(&CURVE[..3], 2), (vec![2, 1, 3], 3));
        assert_eq!(search(&[80.0; 20], 20).1, 13);
    }

    #[test]
    fn small_losses_do_not_add_up() {
        assert_eq!(search(&[84.0, 85.5, 87.0, 88.5, 90.0], 5).1, 4);
    }
}
