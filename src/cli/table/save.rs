//! `tenside table save`

use std::io;
use std::path::PathBuf;

use tenside_core::error::{Error, Result, ensure};
use tenside_core::memory::Budget;
use tenside_core::tensor::DType;
use tenside_formats::{Charge, Item, Metadata, Outline, Replacement, file_error, in_file};
use tenside_tables::Column;

use super::file_format::FileFormat;
use super::json_lines::write_rows;
use super::schema_of;
use super::scratch::with_scratch;
use super::slices::Slices;
use crate::cli::Outcome;
use crate::cli::local::folder_for;
use crate::cli::output::{counted, file_progress, print_json, print_line};
use crate::cli::remote::Remote;
use crate::client::Client;
use crate::proto::{CreateTableRequest, GetTableResponse, TableHandle};

#[derive(clap::Args)]
#[command(after_help = "\
It reads a snapshot, oldest write first, while writers go on. Rows that they replace are freed only
when it ends. The file is replaced whole or not at all.

JSON Lines has small floats, blocks, and strings that are not UTF-8 as {\"hex\": \"ff00\"}. So an upsert of
the file gives the same bits, except for a NaN's sign and payload.

Examples:
  tenside table save shared/docs docs.jsonl
  tenside table save shared/vectors vectors.safetensors")]
pub(super) struct Save {
    /// The table's name
    name: String,

    /// The file to write, which ends in .jsonl or, for a table of numbers, .safetensors or .gguf
    file: PathBuf,

    #[command(flatten)]
    remote: Remote,
}

impl Save {
    pub(super) async fn execute(self) -> Outcome {
        let format = FileFormat::of(&self.file, &["safetensors", "gguf"])?;
        let client = self.remote.connect().await?;
        let save = async |session: &Client, prefix: &str| self.save(session, prefix, format).await;
        let snapshot = with_scratch(&client, save).await?;
        if self.remote.json {
            let table = Some(TableHandle {
                name: self.name,
                version: 0,
                ..snapshot
            });
            return print_json(&GetTableResponse { table });
        }
        let rows = counted(snapshot.row_count, "row");
        print_line(format!("wrote {rows} to {}", self.file.display()))
    }

    /// Reads a copy of the table, which shares its memory and does not see later writes.
    async fn save(
        &self,
        session: &Client,
        prefix: &str,
        format: FileFormat,
    ) -> Outcome<TableHandle> {
        let request = CreateTableRequest {
            name: format!("{prefix}snapshot"),
            copy_of: self.name.clone(),
            ..CreateTableRequest::default()
        };
        let table = session.create_table(request).await?.table;
        let table = table.unwrap_or_default();
        let folder = folder_for(&self.file).map_err(|cause| self.blame(cause))?;
        let mut file = Replacement::new(&folder).map_err(|cause| self.blame(cause))?;
        let append = |bytes: &[u8]| file.append(bytes).map_err(|cause| self.blame(cause));
        match format {
            FileFormat::JsonLines => self.write_lines(session, &table, append).await?,
            FileFormat::Tensors => self.write_tensors(session, &table, append).await?,
        }
        let name = self.file.file_name().unwrap_or_default();
        file.commit(name).map_err(|cause| self.blame(cause))?;
        Ok(table)
    }

    async fn write_lines(
        &self,
        session: &Client,
        table: &TableHandle,
        mut append: impl FnMut(&[u8]) -> Result<()>,
    ) -> Outcome {
        let schema = schema_of(table)?;
        let mut progress = file_progress(&self.file);
        let mut slices = Slices::new(session, table, schema.columns()).await?;
        let mut done = 0;
        while let Some(slice) = slices.next().await? {
            append(in_file(&self.file, write_rows(schema.columns(), &slice))?.as_bytes())?;
            done += slice.row_count as u64;
            let of_row = table.storage_bytes / table.row_count;
            progress(done * of_row, table.row_count * of_row);
        }
        Ok(())
    }

    async fn write_tensors(
        &self,
        session: &Client,
        table: &TableHandle,
        mut append: impl FnMut(&[u8]) -> Result<()>,
    ) -> Outcome {
        let schema = schema_of(table)?;
        let describe = |column: &Column| {
            ensure!(
                column.dtype != DType::String,
                InvalidDtype,
                "the column {:?} holds strings, which only a .jsonl file can",
                column.name
            );
            Ok(Item {
                name: column.name.clone(),
                dtype: column.dtype,
                shape: column.shape_of(&[table.row_count as usize])?,
            })
        };
        let items = schema.columns().iter().map(describe);
        let items: Vec<_> = items.collect::<Result<_>>()?;
        let charge = Charge::new(&Budget::server(u64::MAX));
        let outline = Outline::new(&self.file, &items, &Metadata::new(), charge)?;
        append(&outline.header)?;
        let bytes_of = |item: &Item| item.dtype.bytes_for(item.shape.count()) as u64;
        let total = items.iter().map(bytes_of).sum();
        let mut progress = file_progress(&self.file);
        let mut done = 0;
        for (index, padding) in outline.parts {
            let mut slices = Slices::new(session, table, &schema.columns()[index..=index]).await?;
            while let Some(slice) = slices.next().await? {
                append(&slice.values[0].data)?;
                done += slice.values[0].data.len() as u64;
                progress(done, total);
            }
            append(&vec![0; padding])?;
        }
        Ok(())
    }

    fn blame(&self, cause: io::Error) -> Error {
        file_error(cause).context(format!("{:?}", self.file))
    }
}
