//! Builds the ops on tables from their messages, and a table's columns.

use tenside_core::error::{Error, Result};
use tenside_core::kernel::Metric;
use tenside_core::tensor::{DType, Shape};
use tenside_graph::ops::{Op, TableAction, TableOp};
use tenside_graph::{Dim, Value};
use tenside_tables::{Column, Schema};

use super::GraphBuilder;
use super::fields::{choice, dtype_or};
use crate::proto::{self, ColumnIndex, WireDType};

fn table_op(table: String, action: TableAction, tensors: Vec<Value>, sizes: Vec<Dim>) -> Op {
    Op::from(TableOp {
        table: table.into(),
        action,
        tensors,
        sizes,
    })
}

impl GraphBuilder {
    pub(super) fn table_column(&mut self, m: proto::TableColumn) -> Op {
        let action = TableAction::Column(m.column.into());
        let rows = [m.start, m.stop.unwrap_or(i64::MAX)].map(Dim::Fixed);
        table_op(m.table, action, Vec::new(), rows.into())
    }

    pub(super) fn table_count(&mut self, m: proto::TableCount) -> Op {
        table_op(m.table, TableAction::Count, Vec::new(), Vec::new())
    }

    pub(super) fn table_get(&mut self, m: proto::TableGet) -> Result<Op> {
        let action = TableAction::Get {
            columns: m.columns.into(),
            skips_missing: m.skip_missing,
        };
        let keys = vec![self.operand(m.keys)?];
        Ok(table_op(m.table, action, keys, Vec::new()))
    }

    pub(super) fn table_search(&mut self, m: proto::TableSearch) -> Result<Op> {
        let action = TableAction::Search {
            column: m.column.into(),
            metric: match choice(m.metric, "metric")? {
                proto::Metric::Unspecified | proto::Metric::Dot => Metric::Dot,
                proto::Metric::Cosine => Metric::Cosine,
                proto::Metric::L2 => Metric::L2,
            },
            is_approximate: m.approximate,
        };
        let mut tensors = vec![self.operand(m.queries)?];
        tensors.extend(self.optional(m.r#where));
        let k = self.dim("k", m.k, m.dynamic_k)?;
        Ok(table_op(m.table, action, tensors, vec![k]))
    }

    pub(super) fn table_upsert(&mut self, m: proto::TableUpsert) -> Result<Op> {
        let action = TableAction::Upsert(m.columns.keys().cloned().collect());
        let values = m.columns.into_values().map(|name| self.operand(name));
        let values = values.collect::<Result<_>>()?;
        Ok(table_op(m.table, action, values, Vec::new()))
    }

    pub(super) fn table_delete(&mut self, m: proto::TableDelete) -> Result<Op> {
        let keys = vec![self.operand(m.keys)?];
        Ok(table_op(m.table, TableAction::Delete, keys, Vec::new()))
    }
}

pub(crate) fn read_schema(key_dtype: i32, columns: &[proto::Column]) -> Result<Schema> {
    let read = |m: &proto::Column| {
        Ok(Column {
            name: m.name.clone(),
            dtype: DType::from_wire(m.dtype)?,
            shape: Shape::from_wire(&m.shape)?,
            has_index: choice::<ColumnIndex>(m.index, "index")? == ColumnIndex::Bits,
        })
    };
    let named = |m: &proto::Column| {
        read(m).map_err(|error: Error| error.context(format!("column {:?}", m.name)))
    };
    let columns = columns.iter().map(named).collect::<Result<_>>()?;
    Schema::new(dtype_or(key_dtype, DType::I64)?, columns)
}

/// The columns besides the keys.
pub(crate) fn describe_columns(schema: &Schema) -> Vec<proto::Column> {
    let describe = |column: &Column| proto::Column {
        name: column.name.clone(),
        dtype: column.dtype.to_wire().into(),
        shape: column.shape.to_wire(),
        index: i32::from(match column.has_index {
            true => ColumnIndex::Bits,
            false => ColumnIndex::Unspecified,
        }),
    };
    schema.columns()[1..].iter().map(describe).collect()
}
