//! Rewrites of a graph that hold for any shapes, and so are made once. Each is a file.
//!
//! They run when a program is stored. A call is inlined at the first run, and again after its
//! callee changes. Steps that come with a request get no passes.

mod common_subexpressions;
mod constant_folding;
mod dead_code;
mod inlining;
mod intermediates;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use tenside_core::backend::Backends;
use tenside_core::memory::Budget;

pub use self::common_subexpressions::find_common_subexpressions;
pub use self::constant_folding::fold_constants;
pub use self::dead_code::remove_dead_code;
pub use self::inlining::{MAX_CALL_DEPTH, inline_calls, inline_with_intermediates};
pub use self::intermediates::remove_unwanted_code;
use crate::graph::Graph;

/// Runs every pass that only saves work. `budget` pays for the memory that folding uses.
pub fn optimise(graph: &mut Graph, backends: &dyn Backends, budget: &Arc<Budget>) {
    remove_dead_code(graph);
    fold_constants(graph, backends, budget);
    remove_dead_code(graph);
    find_common_subexpressions(graph);
}
