//! Routes for the machine and its GPUs.

use anyhow::Context;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::{Extension, Json};

use super::caller::Caller;
use super::{Answer, Failure, Shared};
use crate::api::{Gpu, Node};

pub async fn node(State(services): Shared) -> Answer<Node> {
    Ok(Json(services.scheduler.call(|scheduler| scheduler.node()).await?))
}

pub async fn list(State(services): Shared) -> Answer<Vec<Gpu>> {
    Ok(Json(services.scheduler.call(|scheduler| scheduler.gpus()).await?))
}

pub async fn ignore(
    State(services): Shared,
    Extension(caller): Extension<Caller>,
    Path(index): Path<usize>,
) -> Answer<Vec<Gpu>> {
    caller.require_admin(&services, "have a held GPU handed out").await?;
    if index >= list(State(services.clone())).await?.len() {
        return Err(Failure::new(
            StatusCode::NOT_FOUND,
            format!("there is no GPU {index}; `hotberth gpus` lists them"),
        ));
    }
    services
        .monitor
        .ignore(index)
        .await
        .context("the NVIDIA driver does not answer; check `nvidia-smi`")?;
    list(State(services)).await
}
