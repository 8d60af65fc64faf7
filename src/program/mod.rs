//! Checks steps against resolved tensors, plans their memory, and runs them. Knows no session.

mod check;
mod execute;
mod plan;
mod precedent;
mod stored;

pub(crate) use check::{
    BYTES_PER_OPERAND, Checker, count_operands, free_names, operands_for_numbers,
};
pub(crate) use execute::Results;
pub(crate) use plan::{Payer, Plan};
pub(crate) use precedent::{Outputs, Precedent, Signature};
pub(crate) use stored::StoredProgram;
