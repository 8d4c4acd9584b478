//! The greedy search for the cheapest set of jobs to make way for an urgent one.

use std::cmp::Ordering;

use hotberth_sdk::JobId;

/// Beyond this many, only evenly spaced deadlines are tried.
const DEADLINES: usize = 24;

/// One way in which a job could give up its GPUs.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub job: JobId,
    pub gpus: u32,
    pub free_s: f64,
    /// For each GPU. None if it leaves by itself.
    pub waste_s: Option<f64>,
}

/// What the urgent job asks for.
#[derive(Clone, Copy)]
pub struct Need {
    pub gpus: u32,
    /// Those that are free already where it would go, at most.
    pub free_gpus: u32,
    pub urgency: f64,
}

#[derive(Clone, Debug)]
pub struct Choice {
    /// By job id.
    pub offers: Vec<Offer>,
    pub start_s: f64,
    /// In GPU-seconds: the urgent job's wait, the victims' waste, and GPUs idling until the last is free.
    pub cost: f64,
}

impl Offer {
    fn price(&self, start_s: f64) -> f64 {
        self.waste_s.unwrap_or(0.0) + start_s - self.free_s
    }

    fn cost(&self, start_s: f64) -> f64 {
        f64::from(self.gpus) * self.price(start_s)
    }
}

impl Choice {
    fn new(mut offers: Vec<Offer>, need: Need) -> Self {
        offers.sort_unstable_by_key(|offer| offer.job);
        let start_s = offers.iter().map(|offer| offer.free_s).fold(0.0, f64::max);
        let idling = need.gpus.saturating_sub(gpus(&offers));
        let waiting = need.wait_cost(start_s) + f64::from(idling) * start_s;
        let cost = waiting + offers.iter().map(|offer| offer.cost(start_s)).sum::<f64>();
        Self { offers, start_s, cost }
    }

    pub fn victims(&self) -> impl Iterator<Item = JobId> + Clone {
        self.offers.iter().filter(|offer| offer.waste_s.is_some()).map(|offer| offer.job)
    }

    pub fn jobs(&self) -> impl Iterator<Item = JobId> {
        self.offers.iter().map(|offer| offer.job)
    }

    /// The better is the lesser.
    pub fn compare(&self, other: &Self) -> Ordering {
        (self.cost.total_cmp(&other.cost).then(self.start_s.total_cmp(&other.start_s)))
            .then_with(|| self.victims().count().cmp(&other.victims().count()))
            .then_with(|| self.jobs().cmp(other.jobs()))
    }
}

impl Need {
    fn wait_cost(self, start_s: f64) -> f64 {
        self.urgency * f64::from(self.gpus.max(1)) * start_s
    }
}

fn gpus(offers: &[Offer]) -> u32 {
    offers.iter().map(|offer| offer.gpus).sum()
}

/// Adds to `choices` the set found for each trial deadline, until waiting for one costs more than the
/// best choice does in all. One job's offers must be adjacent. If the urgent job fits once some offers
/// are taken up, `fit` returns those of them that are where it would go.
pub fn search(
    offers: &[Offer],
    need: Need,
    choices: &mut Vec<Choice>,
    mut fit: impl FnMut(&[Offer]) -> Option<Vec<Offer>>,
) {
    let mut fit =
        |taken: &[Offer]| (gpus(taken) + need.free_gpus >= need.gpus).then(|| fit(taken))?;
    let mut deadlines: Vec<f64> = offers.iter().map(|offer| offer.free_s).collect();
    deadlines.sort_unstable_by(f64::total_cmp);
    deadlines.dedup();
    let mut best = choices.iter().map(|choice| choice.cost).fold(f64::INFINITY, f64::min);
    // Counted from the end, so that the one by which every offer stands is among them.
    for &deadline in
        deadlines.iter().rev().step_by(deadlines.len().div_ceil(DEADLINES).max(1)).rev()
    {
        if need.wait_cost(deadline) > best {
            return;
        }
        let by_price = |a: &Offer, b: &Offer| a.price(deadline).total_cmp(&b.price(deadline));
        let cheapest = |own: &[Offer]| {
            own.iter().copied().filter(|offer| offer.free_s <= deadline).min_by(by_price)
        };
        let mut standing: Vec<Offer> =
            offers.chunk_by(|a, b| a.job == b.job).filter_map(cheapest).collect();
        standing.sort_by(by_price);
        let Some(mut taken) = fewest_that_fit(&standing, &mut fit) else { continue };

        taken.sort_by(|a, b| a.cost(deadline).total_cmp(&b.cost(deadline)));
        for position in (0..taken.len()).rev() {
            let spared = taken.remove(position);
            if fit(&taken).is_none() {
                taken.insert(position, spared);
            }
        }
        let choice = Choice::new(taken, need);
        best = best.min(choice.cost);
        if choices.iter().all(|known| known.compare(&choice).is_ne()) {
            choices.push(choice);
        }
    }
}

/// From the shortest beginning of a list that fits.
fn fewest_that_fit(
    offers: &[Offer],
    fit: &mut impl FnMut(&[Offer]) -> Option<Vec<Offer>>,
) -> Option<Vec<Offer>> {
    let (mut too_few, mut enough, mut taken) = (0, offers.len(), fit(offers)?);
    while too_few + 1 < enough {
        let middle = usize::midpoint(too_few, enough);
        match fit(&offers[..middle]) {
            Some(fewer) => (enough, taken) = (middle, fewer),
            None => too_few = middle,
        }
    }
    Some(taken)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each job is GPUs, end of epoch, stop cost, resume cost and time left. Four GPUs are needed.
    fn weigh(jobs: [(u32, f64, f64, f64, f64); 3]) -> Vec<(Vec<u64>, f64, f64)> {
        let offers =
            jobs.into_iter().zip(0..).flat_map(|((gpus, epoch, stop, resume, left), id)| {
                let finish = Offer { job: JobId(id), gpus, free_s: left, waste_s: None };
                [Offer { free_s: epoch + stop, waste_s: Some(stop + resume), ..finish }, finish]
            });
        let (need, mut choices) = (Need { gpus: 4, free_gpus: 0, urgency: 1.0 }, Vec::new());
        search(&offers.collect::<Vec<_>>(), need, &mut choices, |taken| Some(taken.to_vec()));
        choices.sort_by(Choice::compare);
        choices
            .iter()
            .map(|choice| {
                (choice.victims().map(|job| job.0).collect(), choice.start_s, choice.cost)
            })
            .collect()
    }

    #[test]
    fn it_weighs_waste_against_waiting() {
        let (x, y, z) =
            ((4, 10.0, 10.0, 100.0, 1e4), (2, 25.0, 5.0, 20.0, 1e4), (2, 35.0, 5.0, 20.0, 1e4));
        assert_eq!(weigh([x, y, z]), [(vec![1, 2], 40.0, 280.0), (vec![0], 20.0, 520.0)]);
        assert_eq!(weigh([x, y, (2, 295.0, 5.0, 20.0, 1e4)])[0], (vec![0], 20.0, 520.0));
        assert_eq!(weigh([(4, 10.0, 10.0, 100.0, 60.0), y, z])[0], (vec![], 60.0, 240.0));
    }
}
