//! Checks steps against resolved tensors, plans their memory, and runs them. Knows no session.

mod check;
mod execute;
mod plan;
mod stored;

pub(crate) use check::{Checker, free_names};
pub(crate) use execute::Results;
pub(crate) use plan::{Payer, Plan};
pub(crate) use stored::StoredProgram;
