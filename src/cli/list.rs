//! `tenside ls`

use super::Outcome;
use super::output::print_names;
use super::remote::Remote;
use crate::client::Client;
use crate::proto::{ListRequest, ListResponse};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tenside ls
  tenside ls shared/minilm/ --json")]
pub(super) struct List {
    /// Only names that start with this
    #[arg(default_value = "", hide_default_value = true)]
    prefix: String,

    #[command(flatten)]
    remote: Remote,
}

impl List {
    pub(super) async fn execute(self) -> Outcome {
        print_names(
            &list_all(&self.remote.connect().await?, &self.prefix).await?,
            self.remote.json,
        )
    }
}

/// Every page of the names that start with `prefix`.
pub(super) async fn list_all(client: &Client, prefix: &str) -> Outcome<ListResponse> {
    let mut all = ListResponse::default();
    let mut page_token = String::new();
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
        all.tables.extend(page.tables);
        page_token = page.next_page_token;
        if page_token.is_empty() {
            return Ok(all);
        }
    }
}
