//! `tenside table delete`

use std::ffi::OsString;

use super::cell::from_words;
use super::{describe_size, look_up, schema_of};
use crate::cli::Outcome;
use crate::cli::output::{print_json, print_line};
use crate::cli::remote::Remote;
use crate::proto::DeleteRowsRequest;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tenside table delete shared/docs 7 8
  tenside table delete shared/items 'blue mug'")]
pub(super) struct Delete {
    /// The table's name
    name: String,

    /// The rows' keys; unknown ones are ignored
    #[arg(value_name = "KEY", required = true, allow_negative_numbers = true)]
    keys: Vec<OsString>,

    #[command(flatten)]
    remote: Remote,
}

impl Delete {
    pub(super) async fn execute(self) -> Outcome {
        let client = self.remote.connect().await?;
        let schema = schema_of(&look_up(&client, &self.name).await?)?;
        let words = self.keys.iter().map(|key| key.as_encoded_bytes());
        let request = DeleteRowsRequest {
            table: self.name,
            keys: Some(from_words(schema.key(), words)?),
            ..DeleteRowsRequest::default()
        };
        match client.delete_rows(request).await? {
            reply if self.remote.json => print_json(&reply),
            reply => print_line(describe_size(&reply.table.unwrap_or_default())),
        }
    }
}
