//! Reads and writes of tables. They make no kernels here: each ends a stage, and whoever runs the stages
//! carries it out on the run's snapshot of the table.

use std::fmt::{self, Write};
use std::sync::Arc;

use tenside_core::error::{Result, bail, ensure};
use tenside_core::kernel::Metric;

use super::fields::{Field, fields};
use super::lowering::{Lowering, Operation, Results};
use crate::value::{Dim, Value};

fields! {
    pub struct TableOp {
        pub table: Arc<str>,
        pub action: TableAction,
        /// The action says what these are.
        pub tensors: Vec<Value>,
        pub sizes: Vec<Dim>,
    }
}

#[derive(Clone, Debug)]
pub enum TableAction {
    /// The sizes are the first row, and the one after the last.
    Column(Arc<str>),
    Count,
    /// The tensor has the keys.
    Get {
        columns: Arc<[String]>,
        skips_missing: bool,
    },
    /// The tensors are the queries and any filter, and the size is `k`.
    Search {
        column: Arc<str>,
        metric: Metric,
        is_approximate: bool,
    },
    /// There is a tensor for each of these columns.
    Upsert(Arc<[String]>),
    /// The tensor has the keys.
    Delete,
}

impl TableAction {
    pub fn is_write(&self) -> bool {
        matches!(self, Self::Upsert(_) | Self::Delete)
    }
}

impl Field for TableAction {
    fn heap_bytes(&self) -> usize {
        match self {
            Self::Column(column) | Self::Search { column, .. } => column.heap_bytes(),
            Self::Get { columns, .. } | Self::Upsert(columns) => {
                size_of_val(&**columns) + columns.iter().map(String::len).sum::<usize>()
            }
            Self::Count | Self::Delete => 0,
        }
    }

    fn print(&self, text: &mut String) -> fmt::Result {
        write!(text, "{self:?}")
    }
}

impl TableOp {
    /// The filter of a search that has one.
    pub(crate) fn filter(&self) -> Option<Value> {
        let is_search = matches!(self.action, TableAction::Search { .. });
        self.tensors.get(1).copied().filter(|_| is_search)
    }
}

impl Operation for TableOp {
    fn check(&self) -> Result<()> {
        ensure!(
            !self.table.is_empty(),
            InvalidProgram,
            "it names no `table`"
        );
        ensure!(
            !matches!(&self.action, TableAction::Get { columns, .. } if columns.is_empty()),
            InvalidProgram,
            "it names no `columns`"
        );
        Ok(())
    }

    fn result_count(&self) -> usize {
        match &self.action {
            TableAction::Column(_) | TableAction::Count => 1,
            TableAction::Get { columns, .. } => columns.len(),
            TableAction::Search { .. } => 2,
            TableAction::Upsert(_) | TableAction::Delete => 0,
        }
    }

    fn lower(&self, _: &mut Lowering) -> Result<Results> {
        bail!(Internal, "an op on a table has no kernels")
    }
}
