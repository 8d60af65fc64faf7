//! Who is calling: TLS, client certificates and bearer tokens.

mod shares;
mod tls;
mod tokens;
mod watched;

use std::path::PathBuf;
use std::sync::Arc;

use http::HeaderValue;
use rustls::ServerConfig;
use tenside_core::error::{Result, error};

pub(super) use self::tls::identity_of;
pub(crate) use self::tokens::Tokens;
use self::watched::Watched;
use super::Error;
use crate::arena::{Caller, Identity, Role};
use crate::transport::unix_path;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Access")]
pub(super) struct AccessFlags {
    /// A PEM certificate chain, which makes every TCP listener use TLS
    #[arg(
        long,
        env = "TENSIDE_TLS_CERT",
        value_name = "FILE",
        requires = "tls_key"
    )]
    tls_cert: Option<PathBuf>,

    /// The certificate's PEM private key
    #[arg(
        long,
        env = "TENSIDE_TLS_KEY",
        value_name = "FILE",
        requires = "tls_cert"
    )]
    tls_key: Option<PathBuf>,

    /// PEM certificates, one of which must have signed each client's
    #[arg(
        long,
        env = "TENSIDE_TLS_CLIENT_CA",
        value_name = "FILE",
        requires = "tls_cert"
    )]
    tls_client_ca: Option<PathBuf>,

    /// Lines of IDENTITY ROLE TOKEN [SHARES], where the role is read or write; every call then needs a token
    #[arg(long, env = "TENSIDE_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,

    /// Listen beyond loopback with neither tokens nor client certificates
    #[arg(long, env = "TENSIDE_ALLOW_UNAUTHENTICATED", value_parser = clap::builder::BoolishValueParser::new())]
    allow_unauthenticated: bool,
}

impl AccessFlags {
    /// Refuses to listen beyond loopback without authentication, unless a flag allows it.
    pub(super) async fn check_exposure(&self, address: &str) -> Result<(), Error> {
        if unix_path(address).is_some() {
            return Ok(());
        }
        let found = tokio::net::lookup_host(address).await;
        let mut found =
            found.map_err(|cause| Error(format!("cannot listen on {address}: {cause}")))?;
        if found.all(|found| found.ip().to_canonical().is_loopback()) {
            return Ok(());
        }
        if self.token_file.is_some() && self.tls_cert.is_none() {
            tracing::warn!(address, "tokens will cross the network without TLS");
        }
        if self.token_file.is_none() && self.tls_client_ca.is_none() && !self.allow_unauthenticated
        {
            return Err(Error(format!(
                "anyone who can reach {address} could use the server; give --token-file, --tls-client-ca or --allow-unauthenticated"
            )));
        }
        Ok(())
    }
}

pub(super) struct Access {
    tls: Option<Watched<ServerConfig>>,
    tokens: Option<Watched<Tokens>>,
}

impl Access {
    pub(super) fn open(flags: &AccessFlags) -> Result<Self, Error> {
        let given = [&flags.tls_cert, &flags.tls_key, &flags.tls_client_ca];
        let files: Vec<_> = given.into_iter().flatten().cloned().collect();
        let tls = (!files.is_empty()).then(|| Watched::new("TLS", files, tls::configure));
        let tokens = flags.token_file.clone();
        let tokens =
            tokens.map(|file| Watched::new("tokens", vec![file], |files| Tokens::parse(&files[0])));
        Ok(Self {
            tls: tls.transpose().map_err(Error)?,
            tokens: tokens.transpose().map_err(Error)?,
        })
    }

    pub(super) fn tls(&self) -> Option<Arc<ServerConfig>> {
        self.tls.as_ref().map(Watched::get)
    }
}

/// A call's token and client certificate. `RunStream` checks them again for each request.
#[derive(Clone)]
pub(super) struct Credentials {
    pub(super) access: Arc<Access>,
    /// From the connection's client certificate.
    pub(super) certified: Identity,
    pub(super) authorization: Option<HeaderValue>,
}

impl Credentials {
    pub(super) fn caller(&self) -> Result<Caller> {
        let Some(tokens) = &self.access.tokens else {
            return Ok(Caller::new(self.certified.clone(), Role::Write));
        };
        let header = self
            .authorization
            .as_ref()
            .and_then(|value| value.to_str().ok());
        let token = header
            .and_then(|header| header.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .ok_or_else(|| {
                error!(
                    BadToken,
                    "this server needs a token, in the header `authorization: Bearer TOKEN`"
                )
            })?;
        let caller = tokens.get().find(token.1.trim());
        caller.ok_or_else(|| error!(BadToken, "this server does not know the token"))
    }
}
