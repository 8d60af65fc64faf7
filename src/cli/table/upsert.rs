//! `tenside table upsert`: gathers a file's rows in a session, and then commits them in one run.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufReader;
use std::path::PathBuf;

use tenside_formats::{file_error, in_file};
use tenside_tables::Schema;

use super::batch::Batches;
use super::file_format::FileFormat;
use super::scratch::with_scratch;
use super::slices::{column_step, rows_in};
use super::{describe_size, look_up, schema_of};
use crate::cli::Outcome;
use crate::cli::local::check_exists;
use crate::cli::output::{file_progress, print_json, print_line};
use crate::cli::remote::Remote;
use crate::client::Client;
use crate::proto::step::Op;
use crate::proto::{
    ColumnIndex, CreateTableRequest, LoadRequest, RunRequest, Step, TableDelete, TableHandle,
    TableUpsert, TensorData, UpsertRowsRequest, UpsertRowsResponse,
};

/// The last run copies the gathered rows in pieces of about this size, which bounds its working memory.
const PIECE_BYTES: u64 = 16 << 20;

#[derive(clap::Args)]
#[command(after_help = "\
The rows are gathered in a session and committed at once, so it is safe to run this again after any
failure. The server needs room for them two to three times over; where that is short, split the file.
Of two rows with one key, the later wins.

A file of tensors has one named `key` and one for each column, each with an axis for the rows.

JSON Lines (.jsonl, .ndjson or .json) is UTF-8, with lines of up to 256 MiB. Each object has `key` and
every column, and no other field. No value is null.
  an integer     is kept exactly, and refused if it does not fit
  a float        is rounded to the dtype, or is \"NaN\", \"Infinity\" or \"-Infinity\"; vectors must be finite
  a shape        takes nested lists
  any value      may be its bytes, as in {\"hex\": \"ff00\"}

Examples:
  tenside table upsert shared/docs rows.jsonl
  tenside table upsert shared/vectors columns.npz")]
pub(super) struct Upsert {
    /// The table's name
    name: String,

    /// A .jsonl file with an object for each row, or a .safetensors, .npz or .gguf file with a tensor for each column
    file: PathBuf,

    #[command(flatten)]
    remote: Remote,
}

impl Upsert {
    pub(super) async fn execute(self) -> Outcome {
        check_exists(&self.file)?;
        let format = FileFormat::of(&self.file, &["safetensors", "npz", "gguf"])?;
        let client = self.remote.connect().await?;
        let table = look_up(&client, &self.name).await?;
        self.check_writable(&client, &table).await?;
        let upsert = async |session: &Client, prefix: &str| {
            let mut request = match format {
                FileFormat::JsonLines => self.stage_lines(session, prefix, &table).await?,
                FileFormat::Tensors => self.stage_tensors(session, prefix).await?,
            };
            request.device = "cpu".into();
            Ok(session.run(request).await?.tables.pop())
        };
        // A file with no rows writes nothing.
        let table = with_scratch(&client, upsert).await?.unwrap_or(table);
        match self.remote.json {
            true => print_json(&UpsertRowsResponse { table: Some(table) }),
            false => print_line(describe_size(&table)),
        }
    }

    /// A dry run of a write, so that a token or a pool refuses it before the file is sent.
    async fn check_writable(&self, client: &Client, table: &TableHandle) -> Outcome {
        let no_keys = TensorData {
            dtype: table.key_dtype,
            shape: vec![0],
            ..TensorData::default()
        };
        let delete = TableDelete {
            table: self.name.clone(),
            keys: "keys".into(),
        };
        let request = RunRequest {
            inputs: [(delete.keys.clone(), no_keys)].into(),
            steps: vec![write_step(Op::TableDelete(delete))],
            device: "cpu".into(),
            dry_run: true,
            ..RunRequest::default()
        };
        Ok(client.run(request).await.map(drop)?)
    }

    /// Gives the run that commits the file's tensors.
    async fn stage_tensors(&self, session: &Client, prefix: &str) -> Outcome<RunRequest> {
        let request = LoadRequest {
            prefix: prefix.into(),
            device: "cpu".into(),
            ..LoadRequest::default()
        };
        let progress = file_progress(&self.file);
        let loaded = session.upload_file(&self.file, request, progress).await?;
        let columns = loaded.tensors.into_iter();
        let columns = columns.map(|(column, tensor)| (column, tensor.name));
        Ok(RunRequest {
            steps: vec![self.upsert_step(columns.collect())],
            ..RunRequest::default()
        })
    }

    /// Fills a table like `target` from the file, and gives the run that copies it there.
    async fn stage_lines(
        &self,
        session: &Client,
        prefix: &str,
        target: &TableHandle,
    ) -> Outcome<RunRequest> {
        let schema = schema_of(target)?;
        let limits = session.limits().await?;
        let file = in_file(&self.file, File::open(&self.file).map_err(file_error))?;
        let total = file.metadata()?.len();
        let max_bytes = limits.max_message_bytes as usize;
        let mut batches = Batches::new(BufReader::new(file), &schema, max_bytes);

        let mut columns = target.columns.clone();
        (columns.iter_mut()).for_each(|column| column.set_index(ColumnIndex::Unspecified));
        let request = CreateTableRequest {
            name: format!("{prefix}rows"),
            key_dtype: target.key_dtype,
            columns,
            ..CreateTableRequest::default()
        };
        let mut staged = session.create_table(request).await?.table;
        let mut progress = file_progress(&self.file);
        while let Some(columns) = in_file(&self.file, batches.next())? {
            let request = UpsertRowsRequest {
                table: format!("{prefix}rows"),
                columns,
                ..UpsertRowsRequest::default()
            };
            staged = session.upsert_rows(request).await?.table;
            progress(batches.bytes_read(), total);
        }
        Ok(RunRequest {
            steps: self.copy_steps(&staged.unwrap_or_default(), &schema, limits.max_steps),
            ..RunRequest::default()
        })
    }

    fn copy_steps(&self, staged: &TableHandle, schema: &Schema, max_steps: u64) -> Vec<Step> {
        let max_pieces = (max_steps / (schema.columns().len() as u64 + 1)).max(1);
        let count = rows_in(staged, PIECE_BYTES).max(staged.row_count.div_ceil(max_pieces));
        let mut steps = Vec::new();
        for start in (0..staged.row_count).step_by(count as usize) {
            let mut columns = BTreeMap::new();
            for (index, column) in schema.columns().iter().enumerate() {
                let value = index.to_string();
                let rows = start..start + count;
                steps.push(column_step(&value, &staged.name, &column.name, rows));
                columns.insert(column.name.clone(), value);
            }
            steps.push(self.upsert_step(columns));
        }
        steps
    }

    fn upsert_step(&self, columns: BTreeMap<String, String>) -> Step {
        let table = self.name.clone();
        write_step(Op::TableUpsert(TableUpsert { table, columns }))
    }
}

fn write_step(op: Op) -> Step {
    Step {
        op: Some(op),
        ..Step::default()
    }
}
