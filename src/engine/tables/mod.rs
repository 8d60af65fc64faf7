//! Tables: the calls that make and describe them, and their part in a run.

mod maintenance;
mod row_calls;
mod shared_scan;
mod steps;

use std::sync::Arc;

use tenside_core::error::{Reason, Result, bail, ensure};
use tenside_tables::Table;

pub(super) use self::shared_scan::SharedScans;
pub(super) use self::steps::RunTables;
use super::Call;
use crate::arena::{Binding, Conditions, Value};
use crate::proto::{self, TableHandle, WireDType};
use crate::wire::{describe_columns, read_schema};

/// The most that a handle without columns takes in a reply, besides its name.
pub(super) const BRIEF_HANDLE_BYTES: usize = 64;

impl Call {
    /// Without its columns.
    pub(super) fn brief_table_handle(
        &self,
        name: String,
        version: u64,
        table: &Table,
    ) -> TableHandle {
        TableHandle {
            version,
            key_dtype: table.schema().key().dtype.to_wire().into(),
            columns: Vec::new(),
            row_count: table.row_count() as u64,
            storage_bytes: table.size_bytes(),
            is_optimizing: table.has_job(&self.scope.budget_for(&name)),
            name,
        }
    }

    pub(super) fn table_handle(&self, name: String, version: u64, table: &Table) -> TableHandle {
        TableHandle {
            columns: describe_columns(table.schema()),
            ..self.brief_table_handle(name, version, table)
        }
    }

    fn describe_table(&self, name: String, binding: &Binding) -> Result<Option<TableHandle>> {
        let table = binding.table(&name)?;
        Ok(Some(self.table_handle(name, binding.version, table)))
    }

    pub(crate) fn get_table(
        &self,
        request: proto::GetTableRequest,
    ) -> Result<proto::GetTableResponse> {
        let binding = self.find(&request.name, &Conditions::new())?;
        let table = self.describe_table(request.name, &binding)?;
        Ok(proto::GetTableResponse { table })
    }

    /// Making a table again would otherwise lose its rows each time that a service starts.
    pub(crate) async fn create_table(
        &self,
        request: proto::CreateTableRequest,
    ) -> Result<proto::CreateTableResponse> {
        let name = &request.name;
        ensure!(
            !(request.replace && request.exist_ok),
            InvalidRequest,
            "give `replace` or `exist_ok`, not both"
        );
        self.scope.check_bindable([name])?;
        self.catch_up_on_name(name).await?;
        self.catch_up_on_name(&request.copy_of).await?;
        self.catch_up_if_unmet(&request.if_version).await?;
        let table = Arc::new(self.new_table(&request)?);
        loop {
            let mut conditions = request.if_version.clone();
            let existing = self
                .scope
                .read(&conditions, |names| Ok(names.get(name).cloned()))?;
            match existing {
                _ if request.replace || name.is_empty() => {}
                None => drop(conditions.insert(name.clone(), 0)),
                Some(binding) if request.exist_ok => {
                    ensure!(
                        binding.table(name)?.schema() == table.schema(),
                        NameExists,
                        "the table {name:?} has other keys or columns"
                    );
                    let table = self.describe_table(request.name, &binding)?;
                    return Ok(proto::CreateTableResponse { table });
                }
                Some(_) => bail!(
                    NameExists,
                    "{name:?} is bound already; `exist_ok` takes the table that is there, and `replace` drops it"
                ),
            }
            let value = Value::Table(table.clone());
            match self.bind(name.clone(), value, conditions).await {
                // Another call has bound the name meanwhile, which the next round looks into.
                Err(error) if error.reason == Reason::VersionMismatch => {}
                bound => {
                    let (name, binding) = bound?;
                    self.maintain(&name, &binding);
                    let table = self.describe_table(name, &binding)?;
                    return Ok(proto::CreateTableResponse { table });
                }
            }
        }
    }

    fn new_table(&self, request: &proto::CreateTableRequest) -> Result<Table> {
        if request.copy_of.is_empty() {
            return read_schema(request.key_dtype, &request.columns).map(Table::new);
        }
        ensure!(
            request.key_dtype == 0 && request.columns.is_empty(),
            InvalidRequest,
            "a copy has the keys and the columns of `copy_of`"
        );
        let source = self.find(&request.copy_of, &request.if_version)?;
        Ok(source.table(&request.copy_of)?.copy())
    }
}
