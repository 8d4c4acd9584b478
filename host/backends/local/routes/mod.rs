//! The routes that only one machine has: submitting and changing jobs, its GPUs, and services.

mod amendments;
mod attach;
mod dry_run;
mod gpus;
mod jobs;
mod logs;
mod replicas;
mod reruns;
mod services;
mod submission;
mod submitter;

use std::sync::Arc;

use axum::Router;
use axum::routing::{get, post};
use submitter::LastSubmitter;

use super::backend::Handle;
use super::config::LocalConfig;
use super::node::monitor::Monitor;
use super::retention::Retention;
use crate::control::reload::Live;
use crate::control::routes::Services;
use crate::serving::live::Server;

/// What these routes need.
pub struct LocalServices {
    pub common: Arc<Services>,
    pub config: Arc<Live<LocalConfig>>,
    pub plane: Handle,
    pub server: Arc<Server>,
    pub monitor: Monitor,
    pub retention: Retention,
    pub last_submitter: LastSubmitter,
}

type Shared = axum::extract::State<Arc<LocalServices>>;

impl LocalServices {
    pub fn router(self: Arc<Self>) -> Router {
        Router::new()
            .route("/v1/jobs", post(submission::submit))
            .route("/v1/jobs/dry-run", post(dry_run::forecast))
            .route("/v1/jobs/{id}/wait", get(jobs::wait))
            .route("/v1/jobs/{id}/program", get(jobs::program))
            .route("/v1/jobs/{id}/log", get(jobs::log))
            .route("/v1/jobs/{id}/attach", get(attach::socket))
            .route("/v1/jobs/{id}/cancel", post(jobs::cancel))
            .route("/v1/jobs/{id}/forget", post(jobs::forget))
            .route("/v1/jobs/{id}/hold", post(jobs::hold))
            .route("/v1/jobs/{id}/release", post(jobs::release))
            .route("/v1/jobs/{id}/update", post(amendments::update))
            .route("/v1/jobs/{id}/requeue", post(amendments::requeue))
            .route("/v1/node", get(gpus::node))
            .route("/v1/drain", post(gpus::drain))
            .route("/v1/resume", post(gpus::resume))
            .route("/v1/gpus", get(gpus::list))
            .route("/v1/gpus/{index}/ignore", post(gpus::ignore))
            .route("/v1/services", get(services::list).post(services::add))
            .route("/v1/serving/profile", post(services::profile))
            .route("/v1/serving/remove", post(services::remove))
            .route("/v1/services/{name}/profile", post(services::profile_again))
            .route("/v1/services/{name}/log", get(services::log))
            .route("/v1/services/{name}/token", post(services::token))
            .route("/v1/services/{name}/token/revoke", post(services::revoke))
            .with_state(self)
    }
}
