//! Squishy bin packing: devices of one kind are the bins, and a load's size depends on its batch.

use hotberth_sdk::Span;
use hotberth_sdk::serving::{Latencies, Step};

/// A batch this little over a whole number is that number.
const ROUNDING: f64 = 0.001;

/// A session's load, in rows per second.
#[derive(Clone)]
pub struct Demand {
    pub rate: f64,
    pub budget: Span,
    pub table: Latencies,
    /// Remainders with the same home shared a bin in the last plan.
    pub home: Option<u32>,
}

/// One device, which runs a batch of each resident in each cycle.
#[derive(Clone, Debug, PartialEq)]
pub struct Bin {
    pub cycle: Span,
    pub residents: Vec<Resident>,
    /// The part of the cycle in which it is busy.
    pub occupancy: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Resident {
    /// Its position among the demands.
    pub demand: usize,
    pub rate: f64,
    pub batch: u32,
}

/// A request that just misses one batch waits for that and then for its own, so each gets half.
pub fn saturating_batch(table: &Latencies, budget: Span) -> Option<Step> {
    table.best_within(budget / 2)
}

/// Packs the demands, each at `scale` times its rate, where `fit` says which have memory enough
/// together. A demand with no saturating batch is left out.
pub fn pack(demands: &[Demand], scale: f64, fit: impl Fn(&[Resident]) -> bool) -> Vec<Bin> {
    let (mut dedicated, mut remainders) = (Vec::new(), Vec::new());
    for (index, demand) in demands.iter().enumerate() {
        let Some(batch) = saturating_batch(&demand.table, demand.budget) else { continue };
        let (rate, full) = (demand.rate * scale, batch.throughput());
        let whole = (rate / full + 1e-9).floor();
        let residents = vec![Resident { demand: index, rate: full, batch: batch.rows }];
        let bin = Bin { cycle: batch.latency, residents, occupancy: 1.0 };
        dedicated.extend(std::iter::repeat_n(bin, whole as usize));
        let rest = rate - whole * full;
        remainders.extend(Bin::alone(demands, index, rest).filter(|_| rest > 1e-6 || whole == 0.0));
    }
    remainders.sort_by(|a, b| b.occupancy.total_cmp(&a.occupancy));

    // Moving a model is worth it only if that frees a device.
    let settled = merge(demands, reunite(demands, &remainders, &fit), &fit);
    let afresh = merge(demands, remainders, &fit);
    dedicated.extend(if afresh.len() < settled.len() { afresh } else { settled });
    dedicated
}

/// Puts remainders with those that shared their bin before, as far as they still fit.
fn reunite(demands: &[Demand], remainders: &[Bin], fit: impl Fn(&[Resident]) -> bool) -> Vec<Bin> {
    let home = |bin: &Bin| demands[bin.residents[0].demand].home;
    let mut bins: Vec<Bin> = Vec::new();
    for remainder in remainders {
        let old = bins.iter_mut().find(|bin| home(bin).is_some() && home(bin) == home(remainder));
        match old.and_then(|bin| Some((bin.joined(demands, remainder, &fit)?, bin))) {
            Some((joined, bin)) => *bin = joined,
            None => bins.push(remainder.clone()),
        }
    }
    bins.sort_by(|a, b| b.occupancy.total_cmp(&a.occupancy));
    bins
}

/// Each in turn joins the bin that it leaves fullest, or else opens another.
fn merge(demands: &[Demand], loads: Vec<Bin>, fit: impl Fn(&[Resident]) -> bool) -> Vec<Bin> {
    let mut bins: Vec<Bin> = Vec::new();
    for load in loads {
        let trials =
            bins.iter_mut().filter_map(|bin| Some((bin.joined(demands, &load, &fit)?, bin)));
        match trials.max_by(|(a, _), (b, _)| a.occupancy.total_cmp(&b.occupancy)) {
            Some((joined, bin)) => *bin = joined,
            None => bins.push(load),
        }
    }
    bins
}

impl Bin {
    /// The cycle that occupies least. The paper takes the largest batch that fills in time, which
    /// leaves a slow stream with none and can overload a device with a fast one.
    pub fn alone(demands: &[Demand], index: usize, rate: f64) -> Option<Self> {
        let Demand { table, budget, .. } = &demands[index];
        let choices = table.steps().iter().filter_map(|step| {
            let filled_in = (f64::from(step.rows) / rate * 1e6) as u64;
            let cycle = Span(filled_in.min(budget.0.checked_sub(step.latency.0)?));
            Self::with_cycle(demands, cycle, [Resident { demand: index, rate, batch: 0 }])
        });
        choices.min_by(|a, b| a.occupancy.total_cmp(&b.occupancy).then(b.cycle.cmp(&a.cycle)))
    }

    /// The shorter cycle serves both, since shortening one never breaks a budget.
    fn joined(
        &self,
        demands: &[Demand],
        other: &Self,
        fit: impl Fn(&[Resident]) -> bool,
    ) -> Option<Self> {
        let residents = self.residents.iter().chain(&other.residents).copied();
        let joined = Self::with_cycle(demands, self.cycle.min(other.cycle), residents)?;
        (joined.occupancy <= 1.0 && fit(&joined.residents)).then_some(joined)
    }

    /// Sizes each batch to hold what arrives in a cycle.
    fn with_cycle(
        demands: &[Demand],
        cycle: Span,
        residents: impl IntoIterator<Item = Resident>,
    ) -> Option<Self> {
        let resize = |resident: Resident| {
            let batch = (cycle.as_secs_f64() * resident.rate - ROUNDING).ceil().max(1.0) as u32;
            Resident { batch, ..resident }
        };
        let residents: Vec<_> = residents.into_iter().map(resize).collect();
        let latencies = residents.iter().map(|it| Some(demands[it.demand].table.of(it.batch)?.0));
        let busy: u64 = latencies.sum::<Option<_>>()?;
        (cycle.0 > 0).then(|| Self { cycle, residents, occupancy: busy as f64 / cycle.0 as f64 })
    }
}
