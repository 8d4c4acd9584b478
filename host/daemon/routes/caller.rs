//! Who is asking, and what they may do. The caller is whoever the kernel says it is.

use axum::extract::connect_info::Connected;
use axum::extract::{ConnectInfo, Request};
use axum::middleware::Next;
use axum::response::Response;
use axum::serve::IncomingStream;
use nix::unistd::geteuid;
use tokio::net::UnixListener;

use super::{Failure, Services};
use crate::model::JobId;
use crate::node::account::Account;

#[derive(Clone, Copy)]
pub struct Peer(Option<Caller>);

impl Connected<IncomingStream<'_, UnixListener>> for Peer {
    fn connect_info(stream: IncomingStream<'_, UnixListener>) -> Self {
        Self(
            stream
                .io()
                .peer_cred()
                .ok()
                .map(|credentials| Caller { uid: credentials.uid(), gid: credentials.gid() }),
        )
    }
}

#[derive(Clone, Copy)]
pub struct Caller {
    uid: u32,
    gid: u32,
}

/// Guards every route. Only root can run a job as someone else.
pub async fn admit(
    ConnectInfo(Peer(caller)): ConnectInfo<Peer>,
    mut request: Request,
    next: Next,
) -> Result<Response, Failure> {
    let own = geteuid();
    let caller = caller.filter(|caller| own.is_root() || caller.uid == own.as_raw()).ok_or_else(|| {
        Failure::forbidden(format!("this daemon serves only user {own}; start your own, or have root run one for everybody"))
    })?;
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await)
}

impl Caller {
    /// Off the runtime's threads, since a directory service may be slow.
    pub async fn look_up<T: Send + 'static>(
        self,
        with: impl FnOnce(Account) -> T + Send + 'static,
    ) -> anyhow::Result<T> {
        Ok(tokio::task::spawn_blocking(move || with(Account::look_up(self.uid, self.gid))).await?)
    }

    pub async fn name(self) -> anyhow::Result<String> {
        self.look_up(|account| account.name).await
    }

    /// An admin is among everybody.
    pub(super) async fn is_among(self, services: &Services, list: &[String]) -> bool {
        let list = [&services.config.get().admins, list].concat();
        self.uid == geteuid().as_raw()
            || self.look_up(move |account| account.is_among(&list)).await.unwrap_or(false)
    }

    pub(super) async fn require_admin(self, services: &Services, to: &str) -> Result<(), Failure> {
        match self.is_among(services, &[]).await {
            true => Ok(()),
            false => Err(Failure::forbidden(format!(
                "only an admin may {to}; `admins` in the daemon's configuration names them"
            ))),
        }
    }

    pub(super) async fn require_owner(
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
