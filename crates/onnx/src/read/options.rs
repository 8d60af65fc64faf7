//! What reading a model may use.

use std::sync::Arc;

use tenside_core::backend::{Backend, Cancel};
use tenside_core::memory::Budget;

/// The most nodes that a model may have, with those of its subgraphs and functions.
pub const MAX_NODES: usize = 1_000_000;

pub struct ReadOptions<'a> {
    /// Allocates the tensors.
    pub cpu: &'a dyn Backend,
    pub budget: &'a Arc<Budget>,
    pub cancel: &'a Cancel,
    pub max_nodes: usize,
    /// How many threads may read one large tensor.
    pub threads: usize,
}
