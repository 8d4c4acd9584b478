//! A blocking client for the daemon's API.

pub(crate) mod http;

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Result, bail, ensure};
use hyper::body::Bytes;
use hyper::{Method, Request, Response};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::http::HttpConnection;
use crate::api::{BODY_BYTES, LOG_OFFSET, Problem, paths, socket, too_large};

pub struct Client {
    socket: PathBuf,
    runtime: tokio::runtime::Runtime,
    /// The connection of the last request, which saves the next one from making its own.
    idle: Mutex<Option<Connection>>,
}

struct Connection {
    http: HttpConnection,
    /// A second handle on the socket, to check for a hang-up. `http` cannot see one, because the
    /// runtime does not run between requests.
    socket: UnixStream,
}

impl Connection {
    /// Returns `None` if the daemon has closed the connection, such as by restarting.
    async fn reuse(self) -> Option<Self> {
        let readable = PollFd::new(self.socket.as_fd(), PollFlags::POLLIN);
        if poll(&mut [readable], PollTimeout::ZERO) != Ok(0) {
            return None;
        }
        Some(Self { http: self.http.reuse().await.ok()?, socket: self.socket })
    }
}

/// The daemon did not answer, as opposed to answering no.
#[derive(Debug, thiserror::Error)]
pub enum Unreachable {
    #[error("no daemon is listening on {}. {}", .0.display(), advice(.0))]
    Absent(PathBuf),
    #[error("cannot reach the daemon at {}: {}", .0.display(), .1)]
    Barred(PathBuf, io::Error),
    #[error(
        "the daemon went away before it answered ({0}); `hotberth jobs --all` shows what it had done"
    )]
    Gone(String),
}

/// A second daemon would hand out the GPUs that the first one's jobs still use. So a user is told to
/// start one only where there is no sign of another.
fn advice(socket: &Path) -> &'static str {
    match (paths::is_for_a_shared_daemon(socket), nix::unistd::geteuid().is_root()) {
        (true, false) => {
            "The machine's daemon is down or restarting; its jobs run on. Try again shortly, or ask an \
             admin to start it. If it listens elsewhere, set HOTBERTH_SOCKET"
        }
        (true, true) => {
            "The machine's daemon is down or restarting; its jobs run on. Start it with \
             `systemctl start hotberth` (`hotberth-slurm` for Slurm), or as you did before if it is \
             not a service"
        }
        (false, _) => {
            "Start one with `hotberth daemon` (add `--virtual-gpus 4` on a machine without GPUs), or set \
             HOTBERTH_SOCKET to where yours listens. Under Slurm, the command is `hotberth slurm`"
        }
    }
}

impl Client {
    pub fn new(socket: &Path) -> Result<Self> {
        Ok(Self {
            socket: socket.into(),
            runtime: tokio::runtime::Builder::new_current_thread().enable_io().build()?,
            idle: Mutex::default(),
        })
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        Ok(serde_json::from_slice(&self.get_bytes(path)?)?)
    }

    pub fn get_bytes(&self, path: &str) -> Result<Bytes> {
        Ok(self.exchange(Method::GET, path, Vec::new())?.into_body())
    }

    /// Returns the next piece of a log, and the offset at which that piece begins.
    pub fn get_log(&self, path: &str, offset: u64) -> Result<(u64, Bytes)> {
        let answer = self.exchange(Method::GET, &format!("{path}?offset={offset}"), Vec::new())?;
        let start = answer.headers().get(LOG_OFFSET).and_then(|it| it.to_str().ok()?.parse().ok());
        Ok((start.unwrap_or(offset), answer.into_body()))
    }

    pub fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        self.send(Method::POST, path, body)
    }

    pub fn put<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        self.send(Method::PUT, path, body)
    }

    /// Sends a policy's component, which may be larger than any other body.
    pub fn put_component<T: DeserializeOwned>(&self, path: &str, component: Vec<u8>) -> Result<T> {
        let answer = self.exchange_as("application/wasm", Method::PUT, path, component)?;
        Ok(serde_json::from_slice(answer.body())?)
    }

    fn send<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: &impl Serialize,
    ) -> Result<T> {
        let body = serde_json::to_vec(body)?;
        // The daemon would hang up in the middle of a larger body, and its answer would be lost.
        ensure!(body.len() <= BODY_BYTES, too_large());
        Ok(serde_json::from_slice(self.exchange(method, path, body)?.body())?)
    }

    fn exchange(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Response<Bytes>> {
        self.exchange_as("application/json", method, path, body)
    }

    fn exchange_as(
        &self,
        content_type: &str,
        method: Method,
        path: &str,
        body: Vec<u8>,
    ) -> Result<Response<Bytes>> {
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header("host", "hotberth")
            .header("content-type", content_type);
        let request = request.body(Bytes::from(body))?;
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let last = idle().take();
        let (answer, connection) = self.runtime.block_on(async {
            let mut connection = self.connect(last).await?;
            let answer = connection.http.send(request, usize::MAX).await;
            anyhow::Ok((answer.map_err(|error| Unreachable::Gone(error.to_string()))?, connection))
        })?;
        *idle() = Some(connection);
        let status = answer.status();
        if status.is_success() {
            return Ok(answer);
        }
        let message = serde_json::from_slice(answer.body())
            .map_or_else(|_| format!("the daemon answered {status}"), |Problem { error }| error);
        if status == hyper::StatusCode::SERVICE_UNAVAILABLE {
            bail!(Unreachable::Gone(message));
        }
        bail!(message)
    }

    async fn connect(&self, last: Option<Connection>) -> Result<Connection> {
        if let Some(last) = last
            && let Some(open) = last.reuse().await
        {
            return Ok(open);
        }
        let socket =
            socket::connect(&self.socket).map_err(|error| match socket::is_deserted(&error) {
                true => Unreachable::Absent(self.socket.clone()),
                false => Unreachable::Barred(self.socket.clone(), error),
            })?;
        socket.set_nonblocking(true)?;
        let stream = tokio::net::UnixStream::from_std(socket.try_clone()?)?;
        Ok(Connection { http: HttpConnection::open(stream).await?, socket })
    }
}
