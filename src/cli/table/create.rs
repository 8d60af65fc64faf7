//! `tenside table create`

use tenside_core::error::{Result, bail, error};
use tenside_core::tensor::DType;

use crate::cli::Outcome;
use crate::cli::output::{print_json, print_names};
use crate::cli::remote::Remote;
use crate::proto::{Column, ColumnIndex, CreateTableRequest, ListResponse, WireDType};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tenside table create shared/docs --column 'vector=f32[384]' --column text=string
  tenside table create shared/items --key string --column 'vector=q8_0[768]' --index vector --exist-ok")]
pub(super) struct Create {
    /// The table's name
    name: String,

    /// The dtype of the keys
    #[arg(long, value_name = "DTYPE", default_value = "i64", value_parser = ["i64", "string"])]
    key: String,

    /// A column and the type of one row's value, such as team=i32 or 'vector=f32[384]'; may be repeated
    #[arg(long, value_name = "NAME=TYPE", value_parser = column)]
    column: Vec<Column>,

    /// A column of vectors to index, for approximate searches; may be repeated
    #[arg(long, value_name = "COLUMN")]
    index: Vec<String>,

    /// Keep the table that has this name, if its keys and columns are the same
    #[arg(long, conflicts_with = "replace")]
    exist_ok: bool,

    /// Drop whatever has this name
    #[arg(long)]
    replace: bool,

    #[command(flatten)]
    remote: Remote,
}

impl Create {
    pub(super) async fn execute(mut self) -> Outcome {
        for name in &self.index {
            let found = self.column.iter_mut().find(|each| each.name == *name);
            let missing = || error!(InvalidAttribute, "--index {name:?} names no --column");
            found.ok_or_else(missing)?.index = ColumnIndex::Bits.into();
        }
        let request = CreateTableRequest {
            name: self.name,
            key_dtype: self.key.parse::<DType>()?.to_wire().into(),
            columns: self.column,
            replace: self.replace,
            exist_ok: self.exist_ok,
            ..CreateTableRequest::default()
        };
        let reply = self.remote.connect().await?.create_table(request).await?;
        if self.remote.json {
            return print_json(&reply);
        }
        let names = ListResponse {
            tables: reply.table.into_iter().collect(),
            ..ListResponse::default()
        };
        print_names(&names, false)
    }
}

fn column(text: &str) -> Result<Column> {
    let malformed = || error!(InvalidShape, "a shape is whole numbers, as in f32[3, 4]");
    let Some((name, kind)) = text.rsplit_once('=') else {
        bail!(InvalidAttribute, "it has no =, as in team=i32");
    };
    let (dtype, sizes) = kind.trim().split_once('[').unwrap_or((kind, "]"));
    let sizes = sizes.strip_suffix(']').ok_or_else(malformed)?.trim();
    let sizes = sizes.split_terminator(',').map(|size| size.trim().parse());
    Ok(Column {
        name: name.trim().into(),
        dtype: dtype.trim().parse::<DType>()?.to_wire().into(),
        shape: sizes.collect::<Result<_, _>>().map_err(|_| malformed())?,
        ..Column::default()
    })
}

#[cfg(test)]
mod tests {
    use super::column;
    use crate::proto::Dtype;

    #[test]
    fn a_column_is_a_name_a_dtype_and_perhaps_a_shape() {
        for (text, name, dtype, shape) in [
            ("text=string", "text", Dtype::String, vec![]),
            ("a=b=i32[]", "a=b", Dtype::I32, vec![]),
            ("v = F32 [ 3, 4 ] ", "v", Dtype::F32, vec![3, 4]),
        ] {
            let got = column(text).unwrap();
            assert_eq!((got.dtype(), &*got.name, got.shape), (dtype, name, shape));
        }
        for text in ["v", "v=", "v=float", "v=f32[3", "v=f32[3][4]", "v=f32[,]"] {
            assert!(column(text).is_err(), "{text}");
        }
    }
}
