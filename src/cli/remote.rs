//! The flags that every client command has.

use std::path::PathBuf;

use tenside_formats::file_error;

use super::Outcome;
use crate::client::{Client, Credentials};

#[derive(clap::Args)]
#[command(next_help_heading = "Server")]
pub(super) struct Remote {
    /// HOST:PORT, unix://PATH or https://HOST:PORT
    #[arg(
        long,
        env = "TENSIDE_SERVER",
        value_name = "ADDRESS",
        default_value = "127.0.0.1:50051"
    )]
    server: String,

    /// The id of a session to work in; without one, only names under shared/ are visible
    #[arg(
        long,
        env = "TENSIDE_SESSION",
        value_name = "ID",
        hide_env_values = true
    )]
    pub(super) session: Option<String>,

    /// A bearer token; the variable keeps it out of the list of processes
    #[arg(long, env = "TENSIDE_TOKEN", hide_env_values = true)]
    token: Option<String>,

    /// Use TLS, and trust these PEM certificates in place of the system's
    #[arg(long, env = "TENSIDE_CA_CERT", value_name = "FILE")]
    ca_cert: Option<PathBuf>,

    /// Use TLS, and show this PEM certificate
    #[arg(
        long,
        env = "TENSIDE_CLIENT_CERT",
        value_name = "FILE",
        requires = "client_key"
    )]
    client_cert: Option<PathBuf>,

    /// That certificate's PEM private key
    #[arg(
        long,
        env = "TENSIDE_CLIENT_KEY",
        value_name = "FILE",
        requires = "client_cert"
    )]
    client_key: Option<PathBuf>,

    /// Print JSON
    #[arg(long)]
    pub(super) json: bool,
}

impl Remote {
    pub(super) async fn connect(&self) -> Outcome<Client> {
        let read = |path: &Option<PathBuf>| {
            let read = |path| {
                std::fs::read(path).map_err(|cause| file_error(cause).context(format!("{path:?}")))
            };
            path.as_ref().map(read).transpose()
        };
        let credentials = Credentials {
            token: self.token.clone().filter(|token| !token.is_empty()),
            ca_cert: read(&self.ca_cert)?,
            client_cert: read(&self.client_cert)?,
            client_key: read(&self.client_key)?,
        };
        let client = Client::connect_with(&self.server, &credentials).await?;
        Ok(match &self.session {
            Some(id) => client.with_session(id)?,
            None => client,
        })
    }
}

/// Parses a flag of the form `KEY=VALUE`.
pub(super) fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("it has no =")?;
    Ok((key.into(), value.into()))
}
