//! `tenside table`, and how the other commands show a table.

mod create;
mod delete;
mod save;
mod search;
mod upsert;

mod preview;

mod batch;
mod json_lines;

mod cell;
mod file_format;
mod scratch;
mod slices;

use tenside_core::error::Result;
use tenside_tables::Schema;

pub(super) use self::preview::{preview, table_facts};
use super::Outcome;
use super::output::counted;
use crate::client::Client;
use crate::proto::{GetTableRequest, TableHandle};
use crate::wire::read_schema;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tenside table create shared/docs --column 'vector=f32[384]' --column text=string
  tenside table upsert shared/docs rows.jsonl
  tenside table search shared/docs vector --queries query.npy --show text
  tenside table delete shared/docs 7 8
  tenside table save shared/docs copy.jsonl")]
pub(super) struct Table {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make an empty table
    Create(create::Create),
    /// Add a file's rows, all or none, in place of any with the same keys
    Upsert(upsert::Upsert),
    /// Remove rows by key
    Delete(delete::Delete),
    /// Find the rows whose vectors are nearest to each query
    Search(search::Search),
    /// Write the rows, as they are at one moment, to a file
    Save(save::Save),
}

impl Table {
    pub(super) async fn execute(self) -> Outcome {
        match self.action {
            Action::Create(command) => command.execute().await,
            Action::Upsert(command) => command.execute().await,
            Action::Delete(command) => command.execute().await,
            Action::Search(command) => command.execute().await,
            Action::Save(command) => command.execute().await,
        }
    }
}

async fn look_up(client: &Client, name: &str) -> Outcome<TableHandle> {
    let request = GetTableRequest { name: name.into() };
    Ok(client.get_table(request).await?.table.unwrap_or_default())
}

fn schema_of(table: &TableHandle) -> Result<Schema> {
    read_schema(table.key_dtype, &table.columns)
}

/// What a write reports of its table.
fn describe_size(table: &TableHandle) -> String {
    format!("{} has {}", table.name, counted(table.row_count, "row"))
}
