//! The calls on a table's rows. Each is a short program, with what the table's columns imply filled in.

use std::collections::BTreeMap;

use tenside_core::error::{Error, Result, bail, ensure};
use tenside_core::tensor::DType;
use tenside_tables::{Column, KEY, Table};

use crate::arena::Conditions;
use crate::engine::{Answer, Call};
use crate::proto::row_filter::Test;
use crate::proto::step::Op;
use crate::proto::{self, RowFilter, RunRequest, Step, TensorData, WireDType, binary};

const DEFAULT_K: i64 = 10;

/// Gives a tensor without a dtype the column's, or the nearest that numbers can be spelled out in.
fn complete_dtype(tensor: &mut TensorData, column: &Column) {
    let is_bytes = !tensor.data.is_empty();
    let has_numbers = !(tensor.values.is_empty() && tensor.int_values.is_empty());
    let dtype = match column.dtype {
        _ if !is_bytes && !has_numbers => DType::String,
        DType::String if is_bytes => DType::U8,
        DType::String => DType::F64,
        dtype if dtype.is_plain() || is_bytes => dtype,
        _ => DType::F32,
    };
    if tensor.dtype == 0 {
        tensor.dtype = dtype.to_wire().into();
    }
}

fn element_count(tensor: &TensorData) -> Result<usize> {
    let dtype = DType::from_wire(tensor.dtype)?;
    let in_data = tensor.data.len() / dtype.block_bytes() * dtype.block_len();
    let strings = tensor.string_values.len() + tensor.bytes_values.len();
    Ok(in_data + tensor.values.len() + tensor.int_values.len() + strings)
}

/// Fills in the dtype and the shape of a column's values for any number of rows.
fn complete_rows(mut tensor: TensorData, column: &Column) -> Result<TensorData> {
    complete_dtype(&mut tensor, column);
    if tensor.shape.is_empty() {
        let count = element_count(&tensor)?;
        tensor.shape = match count % column.shape.count() {
            0 if count > 0 => column.shape_of(&[count / column.shape.count()])?.to_wire(),
            _ => vec![count as i64],
        };
    }
    Ok(tensor)
}

/// A program under construction. Its values' names are quoted or have a space, so they differ.
struct Builder<'a> {
    name: &'a str,
    table: &'a Table,
    run: RunRequest,
}

impl<'a> Builder<'a> {
    fn column(&self, name: &str) -> Result<&'a Column> {
        let schema = self.table.schema();
        Ok(&schema.columns()[schema.find(name)?])
    }

    fn input(&mut self, name: String, tensor: TensorData) -> String {
        self.run.inputs.insert(name.clone(), tensor);
        name
    }

    fn rows(&mut self, name: &str, column: &str, tensor: Option<TensorData>) -> Result<String> {
        let tensor = complete_rows(tensor.unwrap_or_default(), self.column(column)?);
        let blame = |error: Error| error.context(format!("column {column:?}"));
        Ok(self.input(name.into(), tensor.map_err(blame)?))
    }

    fn step(&mut self, outputs: Vec<String>, op: Op) {
        self.run.steps.push(Step {
            outputs,
            op: Some(op),
            ..Step::default()
        });
    }

    /// Adds a step with one output, and gives that output's name.
    fn value(&mut self, op: Op) -> String {
        let name = format!("step {}", self.run.steps.len());
        self.step(vec![name.clone()], op);
        name
    }

    /// The name of the rows that pass all of the filters, or an empty one if there are none.
    fn filter(&mut self, filters: Vec<RowFilter>) -> Result<String> {
        let mut all = String::new();
        for filter in filters {
            let passing = self.test(filter)?;
            all = match all.is_empty() {
                true => passing,
                false => self.value(Op::LogicalAnd(operands(all, passing))),
            };
        }
        Ok(all)
    }

    fn test(&mut self, filter: RowFilter) -> Result<String> {
        let column = self.column(&filter.column)?;
        ensure!(
            column.shape.rank() == 0,
            InvalidShape,
            "a filter needs a column of single values, and {:?} has {column}",
            column.name
        );
        let values = self.value(Op::TableColumn(proto::TableColumn {
            table: self.name.into(),
            column: filter.column,
            ..Default::default()
        }));
        let operand = format!("filter on {:?}, step {}", column.name, self.run.steps.len());
        let (compare, mut tensor): (fn(proto::Binary) -> Op, _) = match filter.test {
            Some(Test::Equal(tensor)) => (Op::Equal, tensor),
            Some(Test::NotEqual(tensor)) => (Op::NotEqual, tensor),
            Some(Test::Less(tensor)) => (Op::Less, tensor),
            Some(Test::LessEqual(tensor)) => (Op::LessEqual, tensor),
            Some(Test::Greater(tensor)) => (Op::Greater, tensor),
            Some(Test::GreaterEqual(tensor)) => (Op::GreaterEqual, tensor),
            Some(Test::AnyOf(tensor)) => {
                let mut members = complete_rows(tensor, column)?;
                if element_count(&members)? == 0 {
                    members.dtype = column.dtype.to_wire().into();
                }
                let members = self.input(operand, members);
                let input = values;
                return Ok(self.value(Op::Isin(proto::Isin { input, members })));
            }
            None => bail!(
                InvalidRequest,
                "the filter on {:?} has no test, such as `equal`",
                column.name
            ),
        };
        complete_dtype(&mut tensor, column);
        ensure!(
            element_count(&tensor)? == 1,
            InvalidData,
            "the filter on {:?} needs one value; `any_of` takes a list",
            column.name
        );
        let operand = self.input(operand, tensor);
        Ok(self.value(compare(operands(values, operand))))
    }

    /// Fetches columns of the rows with these keys, under the columns' quoted names.
    fn fetch_columns(&mut self, keys: String, columns: &[String], skip_missing: bool) {
        let outputs: Vec<_> = columns.iter().map(|name| quoted(name)).collect();
        self.run.fetch.extend_from_slice(&outputs);
        let get = proto::TableGet {
            table: self.name.into(),
            keys,
            columns: columns.into(),
            skip_missing,
        };
        self.step(outputs, Op::TableGet(get));
    }
}

fn quoted(column: &str) -> String {
    format!("'{column}'")
}

fn operands(a: String, b: String) -> proto::Binary {
    proto::Binary {
        left: Some(binary::Left::A(a)),
        right: Some(binary::Right::B(b)),
    }
}

fn take_columns(
    outputs: &mut BTreeMap<String, TensorData>,
    columns: Vec<String>,
) -> BTreeMap<String, TensorData> {
    let take = |name: String| Some((outputs.remove(&quoted(&name))?, name));
    let taken = columns.into_iter().filter_map(take);
    taken.map(|(values, name)| (name, values)).collect()
}

impl Call {
    /// Runs the program that `build` makes for a table, on the CPU, where tables are.
    async fn run_on_rows(
        &self,
        name: &str,
        build: impl FnOnce(&mut Builder<'_>) -> Result<()>,
    ) -> Result<Answer<proto::RunResponse>> {
        let run = {
            let binding = self.find(name, &Conditions::new())?;
            let mut builder = Builder {
                name,
                table: binding.table(name)?,
                run: RunRequest {
                    device: "cpu".into(),
                    ..RunRequest::default()
                },
            };
            build(&mut builder)?;
            builder.run
        };
        self.run(run).await
    }

    /// A table that a replica lacks may have just been made through another.
    async fn await_table(&self, name: &str) -> Result<()> {
        if self.engine.is_replicated() && self.find(name, &Conditions::new()).is_err() {
            self.catch_up_on_name(name).await?;
        }
        Ok(())
    }

    pub(crate) async fn upsert_rows(
        &self,
        request: proto::UpsertRowsRequest,
    ) -> Result<proto::UpsertRowsResponse> {
        let build = |builder: &mut Builder<'_>| {
            let mut upsert = proto::TableUpsert {
                table: builder.name.into(),
                columns: BTreeMap::new(),
            };
            for (column, tensor) in request.columns {
                let input = builder.rows(&column, &column, Some(tensor))?;
                upsert.columns.insert(column, input);
            }
            builder.step(Vec::new(), Op::TableUpsert(upsert));
            builder.run.if_version = request.if_version;
            Ok(())
        };
        self.await_table(&request.table).await?;
        let mut answer = self.run_on_rows(&request.table, build).await?;
        let table = answer.message.tables.pop();
        Ok(proto::UpsertRowsResponse { table })
    }

    pub(crate) async fn delete_rows(
        &self,
        request: proto::DeleteRowsRequest,
    ) -> Result<proto::DeleteRowsResponse> {
        let build = |builder: &mut Builder<'_>| {
            let delete = proto::TableDelete {
                table: builder.name.into(),
                keys: builder.rows("keys", KEY, request.keys)?,
            };
            builder.step(Vec::new(), Op::TableDelete(delete));
            builder.run.if_version = request.if_version;
            Ok(())
        };
        self.await_table(&request.table).await?;
        let mut answer = self.run_on_rows(&request.table, build).await?;
        let table = answer.message.tables.pop();
        Ok(proto::DeleteRowsResponse { table })
    }

    pub(crate) async fn get_rows(
        &self,
        request: proto::GetRowsRequest,
    ) -> Result<Answer<proto::GetRowsResponse>> {
        let mut columns = request.columns;
        let build = |builder: &mut Builder<'_>| {
            if columns.is_empty() {
                let all = builder.table.schema().columns().iter();
                columns.extend(all.map(|column| column.name.clone()));
            }
            let keys = builder.rows("keys", KEY, request.keys)?;
            builder.fetch_columns(keys, &columns, request.skip_missing);
            builder.run.as_values = request.as_values;
            builder.run.max_fetch_bytes = request.max_fetch_bytes;
            Ok(())
        };
        let answer = self.run_on_rows(&request.table, build).await?;
        Ok(answer.map(|mut run| proto::GetRowsResponse {
            columns: take_columns(&mut run.outputs, columns),
        }))
    }

    pub(crate) async fn count_rows(
        &self,
        request: proto::CountRowsRequest,
    ) -> Result<proto::CountRowsResponse> {
        self.limits().check_steps(request.r#where.len())?;
        let build = |builder: &mut Builder<'_>| {
            let input = builder.filter(request.r#where)?;
            let table = builder.name.into();
            let count = builder.value(match input.is_empty() {
                true => Op::TableCount(proto::TableCount { table }),
                false => Op::Sum(proto::Reduce {
                    input,
                    ..Default::default()
                }),
            });
            builder.run.fetch.push(count);
            builder.run.as_values = true;
            Ok(())
        };
        let outputs = self
            .run_on_rows(&request.table, build)
            .await?
            .message
            .outputs;
        let count = outputs
            .values()
            .flat_map(|only| &only.int_values)
            .sum::<i64>() as u64;
        Ok(proto::CountRowsResponse { count })
    }

    pub(crate) async fn search_rows(
        &self,
        request: proto::SearchRowsRequest,
    ) -> Result<Answer<proto::SearchRowsResponse>> {
        self.limits().check_steps(request.r#where.len())?;
        let hits = ["hit keys", "hit scores"].map(String::from);
        let build = |builder: &mut Builder<'_>| {
            let mut queries = request.queries.unwrap_or_default();
            if queries.dtype == 0 {
                queries.dtype = DType::F32.to_wire().into();
            }
            let search = proto::TableSearch {
                table: builder.name.into(),
                queries: builder.rows("queries", &request.column, Some(queries))?,
                column: request.column,
                k: request.k.unwrap_or(DEFAULT_K),
                dynamic_k: String::new(),
                metric: request.metric,
                r#where: builder.filter(request.r#where)?,
                approximate: request.approximate,
            };
            builder.step(hits.to_vec(), Op::TableSearch(search));
            builder.run.fetch = hits.to_vec();
            if !request.columns.is_empty() {
                builder.fetch_columns(hits[0].clone(), &request.columns, false);
            }
            builder.run.as_values = request.as_values;
            builder.run.max_fetch_bytes = request.max_fetch_bytes;
            Ok(())
        };
        let answer = self.run_on_rows(&request.table, build).await?;
        Ok(answer.map(|mut run| proto::SearchRowsResponse {
            keys: run.outputs.remove(&hits[0]),
            scores: run.outputs.remove(&hits[1]),
            columns: take_columns(&mut run.outputs, request.columns),
        }))
    }
}
