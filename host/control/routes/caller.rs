//! Who is asking, and what they may do. The caller is whoever the kernel says it is.

use axum::Extension;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use nix::unistd::geteuid;
use tokio::net::UnixStream;

use super::{Failure, Services};
use crate::control::account::Account;
use crate::model::JobId;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Caller {
    pub uid: u32,
    gid: u32,
}

/// Guards every route.
pub async fn admit(
    State(is_shared): State<bool>,
    Extension(caller): Extension<Caller>,
    request: Request,
    next: Next,
) -> Result<Response, Failure> {
    let own = geteuid();
    if !is_shared && caller.uid != own.as_raw() {
        return Err(Failure::forbidden(format!(
            "this daemon serves only user {own}; start your own, or have root run one for everybody"
        )));
    }
    Ok(next.run(request).await)
}

impl Caller {
    pub(super) fn of(stream: &UnixStream) -> Option<Self> {
        stream.peer_cred().ok().map(|peer| Self { uid: peer.uid(), gid: peer.gid() })
    }

    /// Makes the caller for what the daemon does on a user's behalf.
    pub fn acting_for(account: &Account) -> Self {
        Self { uid: account.uid, gid: account.gid }
    }

    pub fn is(self, user: u32) -> bool {
        self.uid == user
    }

    /// Looks something up off the runtime's threads, since a directory service may be slow.
    pub async fn look_up<T: Send + 'static>(
        self,
        with: impl FnOnce(Account) -> T + Send + 'static,
    ) -> anyhow::Result<T> {
        Ok(tokio::task::spawn_blocking(move || with(Account::look_up(self.uid, self.gid))).await?)
    }

    pub async fn name(self) -> anyhow::Result<String> {
        self.look_up(|account| account.name).await
    }

    /// Whether a list names the caller. An admin counts as being on every list.
    pub async fn is_among(self, services: &Services, list: &[String]) -> bool {
        let list = [&services.config.get().admins, list].concat();
        self.uid == geteuid().as_raw()
            || self.look_up(move |account| account.is_among(&list)).await.unwrap_or(false)
    }

    pub async fn require_admin(self, services: &Services, to: &str) -> Result<(), Failure> {
        match self.is_among(services, &[]).await {
            true => Ok(()),
            false => Err(Failure::forbidden(format!(
                "only an admin may {to}; `admins` in the daemon's configuration names them"
            ))),
        }
    }

    pub async fn require_owner(
        self,
        services: &Services,
        (job, owner): (JobId, u32),
        to: &str,
    ) -> Result<(), Failure> {
        match self.uid == owner || self.is_among(services, &[]).await {
            true => Ok(()),
            false => Err(Failure::forbidden(format!(
                "job {job} is another user's, and only its owner or an admin may {to}"
            ))),
        }
    }
}
