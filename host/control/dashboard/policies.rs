//! Policies as the page shows them: without their paths, and with their own words cut to a line.

use serde::Serialize;

use super::listing::shown;
use crate::api::{self, PolicyStatus};
use crate::control::overview::Overview;
use crate::model::{ChangeKind, Time, World};

#[derive(Serialize)]
pub struct Policies {
    active: PolicyCard,
    shadow: Option<PolicyCard>,
    agreement: Option<Agreement>,
    serving: Option<PolicyCard>,
    /// The changes of policy, newest first.
    changes: Vec<Change>,
}

#[derive(Serialize)]
struct PolicyCard {
    name: String,
    version: String,
    hash: String,
    parameters: Vec<String>,
    since_s: Time,
    /// Whether it is the built-in fallback.
    native: bool,
    /// The policy that would take over after an ejection.
    previous: Option<String>,
    /// Why a shadow no longer runs.
    end_reason: Option<String>,
    warnings: Vec<String>,
}

/// How often the shadow and the active policy agree.
#[derive(Serialize)]
struct Agreement {
    decisions: u64,
    agreed: u64,
}

#[derive(Serialize)]
struct Change {
    at_s: Time,
    world: World,
    kind: ChangeKind,
    by: Option<String>,
    policy: Option<String>,
    /// The reason for a refusal, an ejection, or a shadow's failure.
    reason: Option<String>,
    successor: Option<String>,
}

impl Policies {
    pub fn of(Overview { policy: status, shadow_log, changes, .. }: &Overview) -> Self {
        let findings = shadow_log.as_ref().map(|shadow_log| shadow_log.open());
        let shadow = status.shadow.as_ref().map(|shadow| PolicyCard {
            end_reason: shadow.end_reason.as_deref().map(shown),
            ..PolicyCard::new(&shadow.policy, shadow.since_s)
        });
        Self {
            active: PolicyCard::active(status),
            shadow,
            agreement: findings.map(|it| Agreement { decisions: it.decisions, agreed: it.agreed }),
            serving: status.serving.as_deref().map(PolicyCard::active),
            changes: changes.iter().map(Change::of).collect(),
        }
    }
}

impl PolicyCard {
    fn active(status: &PolicyStatus) -> Self {
        let previous = status.fallback.as_ref().map(|policy| shown(&policy.identity.name));
        let warnings = status.warnings.iter().map(|it| it.message.clone()).collect();
        Self { previous, warnings, ..Self::new(&status.active, status.since_s) }
    }

    fn new(api::NamedPolicy { identity, source }: &api::NamedPolicy, since_s: Time) -> Self {
        let parameters = identity.parameters.iter();
        Self {
            name: shown(&identity.name),
            version: shown(&identity.version),
            hash: identity.hash.clone(),
            parameters: parameters.map(|(key, value)| shown(&format!("{key}={value}"))).collect(),
            since_s,
            native: source == "native",
            previous: None,
            end_reason: None,
            warnings: Vec::new(),
        }
    }
}

impl Change {
    fn of(change: &api::Change) -> Self {
        let ejection = change.ejection.as_ref();
        let name = change.policy.as_ref().map(|it| &it.name).or(ejection.map(|it| &it.name));
        let reason = change.reason.as_ref().or(ejection.map(|it| &it.fault.reason));
        Self {
            at_s: change.at_s,
            world: change.world,
            kind: change.kind,
            by: change.by.as_deref().map(shown),
            policy: name.map(|name| shown(name)),
            reason: reason.map(|reason| shown(reason)),
            successor: ejection.map(|it| shown(&it.successor)),
        }
    }
}
