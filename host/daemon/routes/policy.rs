//! Routes for policies.

use axum::body::Bytes;
use axum::extract::{Query, State};
use axum::{Extension, Json};
use serde::Deserialize;

use super::caller::Caller;
use super::failure::parse;
use super::{Answer, Failure, Services, Shared};
use crate::api::{Available, Choice, PolicyStatus};
use crate::daemon::swapper::Swap;
use crate::sandbox::{Setting, World};

pub async fn status(State(services): Shared) -> Answer<PolicyStatus> {
    Ok(Json(services.scheduler.call(|scheduler| scheduler.policy_status(World::Job)).await??))
}

pub async fn list(State(services): Shared) -> Answer<Vec<Available>> {
    let Json(status) = status(State(services.clone())).await?;
    let offices = [&status].into_iter().chain(status.serving.as_deref());
    let active: Vec<String> = offices.map(|office| office.active.identity.hash.clone()).collect();
    let library = services.swapper.library.clone();
    Ok(Json(services.work(move || library.list(&active)).await?))
}

pub async fn choose(
    State(services): Shared,
    Extension(caller): Extension<Caller>,
    body: Bytes,
) -> Answer<PolicyStatus> {
    let Choice { policy, parameters } = parse(&body)?;
    let settings = parameters.into_iter().map(|(name, value)| Setting { name, value }).collect();
    swap(&services, caller, Swap::To { policy, settings }).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Which {
    world: Option<World>,
}

pub async fn rollback(
    State(services): Shared,
    Extension(caller): Extension<Caller>,
    Query(Which { world }): Query<Which>,
) -> Answer<PolicyStatus> {
    swap(&services, caller, Swap::Back(world.unwrap_or(World::Job))).await
}

async fn swap(services: &Services, caller: Caller, swap: Swap) -> Answer<PolicyStatus> {
    caller.require_admin(services, "change the policy").await?;
    let swapped = services.swapper.clone().swap(swap).await;
    swapped
        .map(Json)
        .map_err(|error| Failure::invalid(format!("{error:#}\nThe active policy is unchanged.")))
}
