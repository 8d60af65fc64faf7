//! `tenside table search`

use std::path::PathBuf;

use tenside_core::error::{Result, ensure};
use tenside_tables::Schema;

use super::cell::from_words;
use super::preview::{cell_texts, side_by_side};
use super::{look_up, schema_of};
use crate::cli::Outcome;
use crate::cli::local::read_tensor;
use crate::cli::output::{print_json, print_rows};
use crate::cli::remote::{Remote, pair};
use crate::proto::row_filter::Test;
use crate::proto::{self, RowFilter, SearchRowsRequest, SearchRowsResponse, TensorData};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tenside table search shared/docs vector --queries query.npy --show text
  tenside table search shared/docs vector --vector 0.5,-1,2 -k 3 --metric cosine --where team=2")]
pub(super) struct Search {
    /// The table's name
    name: String,

    /// A column of vectors
    column: String,

    /// A file that holds one tensor, such as a .npy, with one query or a row for each
    #[arg(long, value_name = "FILE", required_unless_present = "vector")]
    queries: Option<PathBuf>,

    /// One query, with commas between its numbers
    #[arg(
        long,
        value_name = "NUMBERS",
        value_delimiter = ',',
        allow_hyphen_values = true,
        conflicts_with = "queries"
    )]
    vector: Vec<f64>,

    /// How many rows to find for each query
    #[arg(short, value_name = "COUNT", default_value = "10")]
    k: u32,

    /// How rows are scored
    #[arg(long, default_value = "dot")]
    metric: Metric,

    /// Only rows with this value; may be repeated
    #[arg(long = "where", value_name = "COLUMN=VALUE", value_parser = pair)]
    filters: Vec<(String, String)>,

    /// Use the column's index, which may miss a good row
    #[arg(long)]
    approximate: bool,

    /// A column to print for the rows that are found; may be repeated
    #[arg(long, value_name = "COLUMN")]
    show: Vec<String>,

    #[command(flatten)]
    remote: Remote,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Metric {
    Dot,
    Cosine,
    L2,
}

impl Search {
    pub(super) async fn execute(self) -> Outcome {
        let queries = self.read_queries()?;
        let client = self.remote.connect().await?;
        let schema = schema_of(&look_up(&client, &self.name).await?)?;
        let metric = match self.metric {
            Metric::Dot => proto::Metric::Dot,
            Metric::Cosine => proto::Metric::Cosine,
            Metric::L2 => proto::Metric::L2,
        };
        let filters = self.filters.iter().map(|each| filter(&schema, each));
        let request = SearchRowsRequest {
            table: self.name,
            column: self.column,
            queries: Some(queries),
            k: Some(self.k.into()),
            metric: metric.into(),
            r#where: filters.collect::<Result<_>>()?,
            approximate: self.approximate,
            columns: self.show.clone(),
            as_values: self.remote.json,
            max_fetch_bytes: client.limits().await?.max_message_bytes,
        };
        match client.search_rows(request).await? {
            reply if self.remote.json => print_json(&reply),
            reply => print_hits(reply, &schema, &self.show),
        }
    }

    fn read_queries(&self) -> Result<TensorData> {
        let Some(path) = &self.queries else {
            return Ok(TensorData {
                shape: vec![1, self.vector.len() as i64],
                values: self.vector.clone(),
                ..TensorData::default()
            });
        };
        let (tensor, is_column_major) = read_tensor(path)?;
        ensure!(
            !is_column_major,
            InvalidFile,
            "{path:?} is in Fortran order; save it with `numpy.ascontiguousarray`"
        );
        Ok(tensor)
    }
}

fn filter(schema: &Schema, (name, value): &(String, String)) -> Result<RowFilter> {
    let column = &schema.columns()[schema.find(name)?];
    let mut value = from_words(column, [value.as_bytes()])?;
    value.shape.remove(0);
    Ok(RowFilter {
        column: name.clone(),
        test: Some(Test::Equal(value)),
    })
}

fn print_hits(reply: SearchRowsResponse, schema: &Schema, shown: &[String]) -> Outcome {
    let keys = reply.keys.unwrap_or_default();
    let scores = reply.scores.unwrap_or_default();
    let k = keys.shape.last().map_or(1, |&k| k.max(1) as usize);
    let keys = cell_texts(&keys, &[], usize::MAX)?;
    let queries = (0..keys.len()).map(|hit| (hit / k).to_string()).collect();
    let mut columns = vec![
        ("query", queries),
        ("key", keys),
        ("score", cell_texts(&scores, &[], 0)?),
    ];
    for (name, values) in shown.iter().filter_map(|x| reply.columns.get_key_value(x)) {
        let shape = &schema.columns()[schema.find(name)?].shape;
        columns.push((name, cell_texts(values, shape, 80)?));
    }
    print_rows(side_by_side(columns))
}
