//! Compares a shadow's plans with the active policy's.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::api::{Disagreement, Findings, Move};
use crate::engine::{Cluster, Proposal, Shadow};
use crate::model::{Action, JobId, Plan, Slot, Span, StopMode};

const DISAGREEMENTS_KEPT: usize = 1_000;
/// The most moves that a disagreement lists for each of the two policies.
const MOVES_LISTED: usize = 20;

type Moves = BTreeMap<JobId, Move>;

impl Findings {
    pub(super) fn count_call(&mut self, proposal: &Proposal, took: Span) {
        self.calls += 1;
        self.invalid_plans += proposal.invalid.len() as u64;
        (self.total_fuel, self.peak_fuel) =
            (self.total_fuel + proposal.fuel, self.peak_fuel.max(proposal.fuel));
        (self.total_time_s, self.peak_time_s) =
            (self.total_time_s + took, self.peak_time_s.max(took));
    }

    /// Forgets how often the shadow agreed, which says nothing about another active policy. Each
    /// disagreement names its policy, so those stay.
    pub(super) fn restart_comparison(&mut self) {
        (self.decisions, self.agreed, self.placed_differently) = (0, 0, 0);
    }

    pub(super) fn compare(&mut self, shadow: &Shadow, applied: &[Plan], proposal: &Proposal) {
        let (now, active, cluster) = (shadow.now(), shadow.active_name(), shadow.cluster());
        let (applied, proposed) = (moves(applied, cluster), moves(&proposal.valid, cluster));
        if applied.is_empty() && proposed.is_empty() && proposal.invalid.is_empty() {
            return;
        }
        self.decisions += 1;
        let (mut only_active, mut only_shadow) =
            (only_in(&applied, &proposed), only_in(&proposed, &applied));
        let differing = only_active.len() + only_shadow.len();
        if differing == 0 && proposal.invalid.is_empty() {
            self.agreed += 1;
            let mut pairs = applied.values().zip(proposed.values());
            self.placed_differently += u64::from(pairs.any(|(one, other)| one.text != other.text));
            return;
        }
        only_active.truncate(MOVES_LISTED);
        only_shadow.truncate(MOVES_LISTED);
        let invalid = proposal.invalid.iter().take(MOVES_LISTED).map(|it| it.detail.clone());
        self.list(Disagreement {
            at_s: now,
            until_s: now,
            times: 1,
            active: active.into(),
            unlisted: differing - only_active.len() - only_shadow.len(),
            only_active,
            only_shadow,
            invalid: invalid.collect(),
        });
    }

    fn list(&mut self, new: Disagreement) {
        let alike = |one: &[Move], other: &[Move]| {
            one.len() == other.len()
                && one.iter().zip(other).all(|(one, other)| is_same(one, other))
        };
        let is_repeated = |last: &&mut Disagreement| {
            alike(&last.only_active, &new.only_active)
                && alike(&last.only_shadow, &new.only_shadow)
                && (&last.invalid, &last.active) == (&new.invalid, &new.active)
        };
        if let Some(last) = self.disagreements.back_mut().filter(is_repeated) {
            return (last.until_s, last.times) = (new.at_s, last.times + 1);
        }
        if self.disagreements.len() == DISAGREEMENTS_KEPT {
            self.disagreements.pop_front();
        }
        self.disagreements.push_back(new);
    }
}

/// Two starts of one job count as the same move, wherever they place it.
fn is_same(one: &Move, other: &Move) -> bool {
    (one.job, &one.action) == (other.job, &other.action)
        && (one.action == "start" || one.text == other.text)
}

fn only_in(these: &Moves, those: &Moves) -> Vec<Move> {
    let is_shared = |own: &Move| those.get(&own.job).is_some_and(|other| is_same(own, other));
    these.values().filter(|own| !is_shared(own)).cloned().collect()
}

/// Lists the plans' actions by job. Renewals are left out, since leases are a policy's own
/// bookkeeping.
fn moves(plans: &[Plan], cluster: &Cluster) -> Moves {
    let describe = |action: &Action, reason: &String| {
        let name = match action {
            Action::Start { .. } => "start".into(),
            Action::Stop(_, mode) => mode.to_string(),
            Action::CheckpointAfterEpoch(..) => StopMode::Checkpoint.to_string(),
            Action::Resize(..) => "resize".into(),
            Action::Throttle(..) => "throttle".into(),
            Action::End(_) => "end".into(),
            Action::Renew(..) => return None,
        };
        let job = action.job();
        Some((job, Move { job, action: name, text: text(action, cluster), reason: reason.clone() }))
    };
    plans
        .iter()
        .flat_map(|plan| plan.actions.iter().filter_map(|action| describe(action, &plan.reason)))
        .collect()
}

/// On a cluster, the text of a start names its nodes, since each numbers its GPUs from 0.
fn text(action: &Action, cluster: &Cluster) -> String {
    let place = |slot: &Slot| match (&cluster.node(slot.node).name, slot.gpus.iter().join(",")) {
        (node, gpus) if gpus.is_empty() => node.clone(),
        (node, gpus) => format!("{node} GPU {gpus}"),
    };
    match action {
        Action::Start { job, allocation, .. } if cluster.nodes.len() > 1 => {
            format!("start job {job} on {}", allocation.iter().map(place).join(" and "))
        }
        _ => action.to_string(),
    }
}
