//! How a registry is reached: TLS, proxies and credentials, and what its failures mean.

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use docker_credential::{DockerCredential, get_credential, get_podman_credential};
use hyper_util::client::proxy::matcher::Matcher;
use itertools::Itertools;
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::{DigestError, OciDistributionError as Error, OciErrorCode as Code};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, RegistryOperation};

use super::Reference;
use crate::control::process::install_crypto;
use crate::model::text::one_line;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const READ_TIMEOUT: Duration = Duration::from_secs(120);
const LOOPBACK: &str = "localhost,127.0.0.0/8,::1";
const MESSAGE_CHARS: usize = 300;

pub struct Connection<'a> {
    pub client: Client,
    pub auth: RegistryAuth,
    reference: &'a Reference,
}

impl<'a> Connection<'a> {
    /// Reaches the registry, and logs in if it asks for that.
    pub async fn open(reference: &'a Reference, operation: RegistryOperation) -> Result<Self> {
        install_crypto();
        let (host, is_loopback) = (reference.host(), reference.is_loopback());
        let (protocol, scheme) = match is_loopback && !speaks_tls(host).await {
            true => (ClientProtocol::Http, "http"),
            false => (ClientProtocol::Https, "https"),
        };
        let config = ClientConfig {
            protocol,
            connect_timeout: Some(CONNECT_TIMEOUT),
            read_timeout: Some(READ_TIMEOUT),
            user_agent: concat!("hotberth/", env!("CARGO_PKG_VERSION")),
            // A registry can name `http://` addresses for uploads, redirects and tokens, and the
            // client has no switch against following them. With the registry itself as the proxy
            // for those, nothing crosses a network in plain text.
            http_proxy: Some(format!("{scheme}://{host}")),
            no_proxy: is_loopback.then(|| LOOPBACK.into()),
            https_proxy: https_proxy(host),
            ..ClientConfig::default()
        };
        let client = Client::try_from(config).context(
            "cannot set up TLS; install the system's CA certificates, and check HTTPS_PROXY",
        )?;
        let connection = Self { client, auth: credentials(host), reference };
        let login = connection.client.auth(&reference.image, &connection.auth, operation).await;
        login.map_err(|error| connection.explain(error))?;
        Ok(connection)
    }

    /// Says what went wrong and what to do. Addresses are left out, since they can hold tokens.
    pub fn explain(&self, error: Error) -> anyhow::Error {
        let host = self.reference.host();
        let denied = || match self.auth {
            RegistryAuth::Anonymous => anyhow!(
                "{host} wants credentials, and none were found; run `docker login {host}` or `podman login {host}`"
            ),
            _ => anyhow!("{host} refused your credentials for this repository; log in again"),
        };
        let absent = || match self.reference.is_pinned() {
            true => anyhow!(
                "the registry has nothing with that digest; take it from `policy push` or `policy inspect`, since it is not the component's own hash"
            ),
            false => anyhow!("the registry has no such name or tag"),
        };
        match error {
            Error::UnauthorizedError { .. }
            | Error::AuthenticationFailure(_)
            | Error::ServerError { code: 401 | 403, .. } => denied(),
            Error::RegistryError { envelope, .. } => {
                match envelope.errors.first().map(|it| &it.code) {
                    Some(Code::Unauthorized | Code::Denied) => denied(),
                    Some(Code::ManifestUnknown | Code::NameUnknown | Code::NotFound) => absent(),
                    _ => {
                        let messages = envelope.errors.iter().map(|it| &it.message).join("; ");
                        anyhow!("the registry refused: {}", one_line(&messages, MESSAGE_CHARS))
                    }
                }
            }
            // Docker's registry fails like this when it reads a component as a manifest.
            Error::ServerError { code: 500, .. } if self.reference.is_pinned() => anyhow!(
                "the registry answered 500; check the digest with `policy inspect`, since it is not the component's own hash"
            ),
            Error::ServerError { code, message, .. } => {
                anyhow!("the registry answered {code}: {}", one_line(message.trim(), MESSAGE_CHARS))
            }
            Error::DigestError(DigestError::VerificationError { expected, actual }) => anyhow!(
                "the digest is wrong: {expected} was asked for, and the registry sent {actual}"
            ),
            Error::IoError(error) if error.kind() == ErrorKind::WriteZero => {
                anyhow!("the component is longer than its manifest says")
            }
            Error::RequestError(error) => match error.status() {
                Some(status) => anyhow!("the registry answered {status}"),
                None => anyhow!(
                    "cannot reach {host}: {}; a registry on another machine must speak HTTPS, and SSL_CERT_FILE names a CA of your own",
                    anyhow!(error.without_url()).root_cause()
                ),
            },
            other => other.into(),
        }
    }
}

async fn speaks_tls(host: &str) -> bool {
    // The request only asks whether there is TLS. The real ones check the certificate.
    let probe = reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .tls_danger_accept_invalid_certs(true)
        .timeout(CONNECT_TIMEOUT);
    let Ok(probe) = probe.build() else { return false };
    probe.head(format!("https://{host}/v2/")).send().await.is_ok()
}

/// Reads the environment's proxy, which the client no longer does once it has been given any.
fn https_proxy(host: &str) -> Option<String> {
    Matcher::from_env().intercept(&format!("https://{host}").parse().ok()?)?;
    let names = ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"];
    names.into_iter().flat_map(std::env::var).find(|address| !address.is_empty())
}

/// Takes what `docker login` or `podman login` has stored. Their errors are not shown, since a
/// credential helper's output can hold a secret.
fn credentials(host: &str) -> RegistryAuth {
    match get_credential(host).or_else(|_| get_podman_credential(host)) {
        Ok(DockerCredential::UsernamePassword(user, password)) => {
            RegistryAuth::Basic(user, password)
        }
        Ok(DockerCredential::IdentityToken(_)) | Err(_) => RegistryAuth::Anonymous,
    }
}
