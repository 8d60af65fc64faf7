//! The flags that every client command has.

use super::Outcome;
use crate::client::Client;
use crate::proto::{ListRequest, ListResponse};

#[derive(clap::Args)]
#[command(next_help_heading = "Server")]
pub(super) struct Remote {
    /// HOST:PORT or unix://PATH
    #[arg(
        long,
        env = "TENSIDE_SERVER",
        value_name = "ADDRESS",
        default_value = "127.0.0.1:50051"
    )]
    server: String,

    /// The id of a session to work in; without one, only names under shared/ are in sight
    #[arg(
        long,
        env = "TENSIDE_SESSION",
        value_name = "ID",
        hide_env_values = true
    )]
    session: Option<String>,

    /// Print JSON
    #[arg(long)]
    pub(super) json: bool,
}

impl Remote {
    pub(super) async fn connect(&self) -> Outcome<Client> {
        let client = Client::connect(&self.server).await?;
        Ok(match &self.session {
            Some(id) => client.with_session(id)?,
            None => client,
        })
    }
}

/// Every page of the names that start with `prefix`.
pub(super) async fn list_all(client: &Client, prefix: &str) -> Outcome<ListResponse> {
    let (mut all, mut page_token) = (ListResponse::default(), String::new());
    loop {
        let page = client
            .list(ListRequest {
                prefix: prefix.into(),
                page_size: 0,
                page_token,
            })
            .await?;
        all.tensors.extend(page.tensors);
        all.programs.extend(page.programs);
        page_token = page.next_page_token;
        if page_token.is_empty() {
            return Ok(all);
        }
    }
}

/// Parses a flag of the form `KEY=VALUE`.
pub(super) fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("it has no =")?;
    Ok((key.into(), value.into()))
}
