//! The ways to find room for a job: on free GPUs, beside other jobs, or in their place.

use hotberth_sdk::{Action, Allocation, Job, JobId, NoRoom, Round, StopMode, records};

use crate::books::Books;
use crate::market::{Sellers, cheapest};
use crate::pairs::Sharer;
use crate::residents::{Resident, Stop};

/// A pair in which neither job is slower than this costs next to nothing.
pub const HARMLESS: f64 = 0.95;
/// No job is put in a pair that would be slower than this.
pub const BEARABLE: f64 = 0.4;
/// Where enough GPUs are free, but scattered, jobs up to this size move into the gaps.
const NARROW_GPUS: u32 = 2;
/// A second of an urgent job's wait weighs as much as this many that a stop wastes.
const URGENCY: f64 = 5.0;

/// Why a job's turn has come, which decides who must give way to it.
#[derive(Clone, Copy, PartialEq)]
pub enum Claim {
    Urgent,
    /// It has waited for longer than `patience`.
    Overdue,
    /// Its tenant is owed GPUs.
    Share,
    Rank,
}

/// Where a job can go.
pub struct Room<'a> {
    pub allocation: Allocation,
    pub holders: Holders<'a>,
}

/// The jobs that are there now, by what becomes of them.
pub enum Holders<'a> {
    Nobody,
    Partners(Vec<JobId>),
    Movers(Vec<&'a Job>),
    Victims(Vec<&'a Job>),
}

impl Books {
    /// GPUs that are free now are better than those that a job has yet to leave.
    pub fn vacant<'a>(
        &self,
        round: &mut Round<'a>,
        job: &Job,
        leaving_headroom: bool,
    ) -> Result<Room<'a>, NoRoom> {
        let (cluster, mut allocation) = (round.cluster(), round.place(job)?);
        if leaving_headroom && !self.leaves_headroom(round, job) {
            return Err(NoRoom::Reserved);
        }
        let stopping: Vec<&Job> = self.stopping.iter().filter_map(|&id| cluster.job(id)).collect();
        if stopping.iter().any(|leaving| leaving.is_near(&allocation)) {
            allocation = round.lingering(&stopping, |round| round.place(job)).unwrap_or(allocation);
        }
        Ok(Room { allocation, holders: Holders::Nobody })
    }

    /// Whether a job's scope would still have GPUs for newcomers after giving it its own.
    fn leaves_headroom(&self, round: &Round, job: &Job) -> bool {
        let offers = round.cluster().scope(job).nodes.iter().map(|&node| round.offer(job, node));
        let (ready, free) = offers.fold((0, 0), |(ready, free), offer| {
            (ready + offer.ready_gpus, free + offer.free_gpus)
        });
        let headroom = (f64::from(ready) * self.config.headroom) as u32;
        job.request.gpus == 0 || free >= job.request.gpus.saturating_add(headroom).min(ready)
    }

    /// Beside the jobs with which least speed is lost in all, if that is less than the job would lose
    /// by waiting. No job gets slower than `slowest`.
    pub fn shared<'a>(&self, round: &mut Round<'a>, job: &Job, slowest: f64) -> Option<Room<'a>> {
        let (cluster, own) = (round.cluster(), Sharer::of(job, &records::profile(job.id)?)?);
        let nodes = cluster.scope(job).nodes.iter();
        let memory = nodes.filter_map(|&node| cluster.node(node).gpus.first()?.memory).max()?;
        let spare_mib = memory.0.checked_sub(own.footprint.0)?;
        let losses = |partner: &Resident| {
            let other = partner.sharer.filter(|it| it.footprint.0 <= spare_mib)?;
            let (mine, theirs) = (self.speeds.beside(own, other), self.speeds.beside(other, own));
            (mine.min(theirs) >= slowest).then_some((1.0 - mine, 1.0 - theirs))
        };
        let deal = cheapest(round, &self.residents, job, Sellers::Stay, |partner| {
            let (mine, theirs) = losses(partner)?;
            let such_partners = job.request.gpus.div_ceil(partner.gpus.max(1));
            Some(mine + theirs * f64::from(such_partners)).filter(|&loss| loss < 1.0)
        })?;

        let all = deal.sellers.len();
        let mut counts = if deal.nodes.len() == 1 { 1 } else { all }..=all;
        let is_open = |node| deal.nodes.contains(&node);
        let allocation =
            counts.find_map(|count| round.place_among(job, &deal.sellers[..count], is_open))?;
        let partners = self.residents.partners(job.id, &allocation);
        // A job goes at the pace of its slowest GPU.
        let (mine, theirs) = partners
            .iter()
            .filter_map(|partner| losses(partner))
            .fold((0.0, 0.0), |sum, (mine, theirs)| (f64::max(sum.0, mine), sum.1 + theirs));
        let is_gain = mine + theirs < 1.0 && !partners.is_empty();
        let holders = Holders::Partners(partners.iter().map(|partner| partner.id).collect());
        is_gain.then_some(Room { allocation, holders })
    }

    /// In place of narrow jobs that all fit into the gaps elsewhere.
    pub fn compacted<'a>(&self, round: &mut Round<'a>, job: &Job) -> Option<Room<'a>> {
        let (now, nodes) = (round.now(), &round.cluster().scope(job).nodes);
        let free: u32 = nodes.iter().map(|&node| round.free_gpus(node)).sum();
        if job.request.gpus < 2 || free < job.request.gpus {
            return None;
        }
        let narrow = 1..=NARROW_GPUS.min(job.request.gpus - 1);
        let deal = cheapest(round, &self.residents, job, Sellers::Leave, |mover| {
            (narrow.contains(&mover.gpus) && mover.is_worth_moving(now)).then_some(1.0)
        })?;
        let (movers, allocation) = round.make_room(job, deal.sellers.into_iter())?;
        let mut moves: Vec<_> =
            movers.iter().map(|it| Action::Stop(it.id, StopMode::Checkpoint)).collect();
        moves.push(Action::Start(job.id, allocation.clone(), None));
        for mover in &movers {
            let gap = round.place_after(mover, &moves).ok()?;
            moves.push(Action::Start(mover.id, gap, None));
        }
        Some(Room { allocation, holders: Holders::Movers(movers) })
    }

    /// In place of the jobs of highest rank that must give way, or for an urgent job, of those that
    /// are quickest and cheapest to stop.
    pub fn cleared<'a>(&self, round: &mut Round<'a>, job: &Job, claim: Claim) -> Option<Room<'a>> {
        let (now, account) = (round.now(), self.shares.id(job)?);
        let rank = self.waiting.get(&job.id)?.rank.gpu_seconds();
        let gives_way = |victim: &Resident, stop: &Stop| {
            let is_outranked =
                victim.rank.gpu_seconds() > self.config.margin * (rank + stop.wasted_gpu_s);
            let is_spare =
                || !self.config.fairness || self.shares[victim.account].can_spare(victim.gpus);
            let keeps_progress = stop.mode != StopMode::Restart;
            match claim {
                Claim::Urgent => true,
                Claim::Overdue => keeps_progress || is_outranked,
                _ if victim.account == account => is_outranked,
                Claim::Share => (keeps_progress || is_outranked) && is_spare(),
                Claim::Rank => is_outranked && is_spare(),
            }
        };
        let deal = cheapest(round, &self.residents, job, Sellers::Leave, |victim| {
            let stop =
                victim.stop.as_ref().filter(|stop| stop.from <= now && gives_way(victim, stop))?;
            Some(match claim {
                Claim::Urgent => URGENCY * stop.notice(now).as_secs_f64() + stop.wasted_s,
                _ => 1.0 / victim.rank.gpu_seconds(),
            })
        })?;
        let (victims, allocation) = round.make_room(job, deal.sellers.into_iter())?;
        Some(Room { allocation, holders: Holders::Victims(victims) })
    }

    /// The room that should be free soonest, if no other job is let in.
    pub fn eventual(&self, round: &mut Round, job: &Job) -> Option<Allocation> {
        let seconds = |it: &Resident| Some(it.stop.map_or(it.seconds, |stop| stop.wasted_s));
        let deal = cheapest(round, &self.residents, job, Sellers::Leave, seconds)?;
        round.make_room(job, deal.sellers.into_iter()).map(|(_, allocation)| allocation)
    }
}
