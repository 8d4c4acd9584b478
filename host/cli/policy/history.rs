//! `hotberth policy history`

use super::{HASH_SHOWN, parameters};
use crate::api::Change;
use crate::cli::output::date;
use crate::model::text::table;
use crate::model::{ChangeKind, World};

pub fn listing(changes: &[Change]) -> String {
    table(["WHEN", "WHO", "WHAT", "POLICY", "DETAILS"], changes.iter().map(row))
}

fn row(change: &Change) -> [String; 5] {
    let what = match change.kind {
        ChangeKind::Started => "started with",
        ChangeKind::Used => "swapped to",
        ChangeKind::RolledBack => "rolled back to",
        ChangeKind::Reloaded => "reloaded",
        ChangeKind::Promoted => "promoted",
        ChangeKind::Shadowed => "began the shadow",
        ChangeKind::Unshadowed => "ended the shadow",
        ChangeKind::Refused => "was refused",
        ChangeKind::Ejected => "ejected",
    };
    let title = |name: &str, hash: &str| {
        let world = if change.world == World::Serving { ", serving" } else { "" };
        format!("{name} ({hash:.HASH_SHOWN$}{world})")
    };
    let (policy, details) = match change {
        Change { ejection: Some(it), .. } => {
            (title(&it.name, &it.hash), format!("{}; {} took over", it.fault, it.successor))
        }
        Change { policy: Some(it), reason, .. } => (
            title(&it.name, &it.hash),
            reason.clone().unwrap_or_else(|| parameters(&it.parameters)),
        ),
        Change { reason, .. } => ("-".into(), reason.clone().unwrap_or_default()),
    };
    let who = change.by.clone().unwrap_or("the daemon".into());
    [date(change.at_s), who, what.into(), policy, details]
}
