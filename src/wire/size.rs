//! How large the graph of some steps will be, so that it can be paid for before it is built.

use crate::proto::step::Op;
use crate::proto::{Range, Step};

/// Roughly the memory that each of the items from [`count_items`] takes in a graph.
pub(crate) const BYTES_PER_ITEM: usize = 256;
/// Roughly the nanoseconds that it takes to add one.
pub(crate) const COST_PER_ITEM: f64 = 250.0;

/// Counts the steps, and the entries of their lists that each become a value or a node.
pub(crate) fn count_items(steps: &[Step]) -> usize {
    let of_step = |step: &Step| 1 + step.outputs.len() + step.op.as_ref().map_or(0, list_entries);
    steps.iter().map(of_step).sum()
}

fn list_entries(op: &Op) -> usize {
    let of_range = |range: &Range| {
        let bounds = [
            &range.dynamic_start,
            &range.dynamic_stop,
            &range.dynamic_step,
        ];
        bounds.iter().filter(|name| !name.is_empty()).count()
    };
    match op {
        Op::Concat(m) | Op::Stack(m) => m.inputs.len(),
        Op::Call(m) => m.arguments.len() + m.results.len(),
        Op::TableGet(m) => m.columns.len(),
        Op::TableUpsert(m) => 2 * m.columns.len(),
        Op::Slice(m) => m.ranges.iter().map(of_range).sum(),
        Op::SliceUpdate(m) => m.ranges.iter().map(of_range).sum(),
        Op::Pad(m) => 2 * m.borders.len(),
        Op::Create(m) => m.dynamic_shape.len(),
        Op::RandomUniform(m) => m.dynamic_shape.len(),
        Op::RandomNormal(m) => m.dynamic_shape.len(),
        Op::BroadcastTo(m) => m.dynamic_shape.len(),
        Op::AsStrided(m) => m.dynamic_shape.len(),
        Op::Reshape(m) => m.dynamic_shape.len(),
        Op::Split(m) => m.dynamic_sizes.len(),
        Op::Unflatten(m) => m.dynamic_sizes.len(),
        Op::Tile(m) => m.dynamic_repetitions.len(),
        Op::DecodeImages(m) => m.dynamic_size.len(),
        Op::Resize(m) => m.dynamic_size.len(),
        // These become several nodes.
        Op::Nonzero(_) | Op::Unique(_) | Op::Nms(_) | Op::Tokenize(_) | Op::DecodeImage(_) => 4,
        _ => 0,
    }
}
