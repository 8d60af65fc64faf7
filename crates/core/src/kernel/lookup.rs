//! Kernels that look elements up: in a sorted vector, in a table of embeddings, or among boxes.

use super::Operand;

/// Looks for each of the values in a vector of their dtype, by binary search. The vector is in
/// rising order, with NaN last. The output is contiguous and has the values' shape.
#[derive(Debug)]
pub struct Search {
    pub kind: SearchKind,
    pub sorted: Operand,
    pub values: Operand,
    pub output: Operand,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SearchKind {
    /// How many elements sort before the value.
    Left,
    /// How many elements do not sort after the value.
    Right,
    /// Whether an element equals the value. None equals NaN.
    Contains,
}

/// Reduces each bag of a table's rows to one row. An empty bag gives zeros.
#[derive(Debug)]
pub struct EmbeddingBag {
    pub mode: BagMode,
    /// `[rows, width]`, of any dtype that holds floats, with blocks whole along `width`.
    pub table: Operand,
    /// `[count]`, as in [`Gather`](super::Gather).
    pub indices: Operand,
    /// `[bags]`: where each bag starts among the indices. It is an error unless they start at 0,
    /// never fall, and never pass `count`.
    pub offsets: Operand,
    /// `[count]`: a factor for each index's row.
    pub weights: Option<Operand>,
    /// A row that is left out of every bag.
    pub padding_row: Option<usize>,
    /// `[bags, width]`
    pub output: Operand,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BagMode {
    Sum,
    Mean,
    Max,
}

/// Non-maximum suppression. Each line of `order` lists boxes, and a box is kept unless its
/// intersection over union with one that was kept before is above the threshold.
#[derive(Debug)]
pub struct Nms {
    /// `[batch, count, 4]`: floats that give two opposite corners of each box.
    pub boxes: Operand,
    /// `[batch, count]`: integers. If given, a box suppresses only those of its own class.
    pub classes: Option<Operand>,
    /// `i64[batch, lines, count]`. A line's list ends at its first -1.
    pub order: Operand,
    /// One float. It is an error unless it is from 0 to 1.
    pub iou_threshold: Operand,
    /// One i64: how many boxes a line may keep. A negative one counts as 0.
    pub max_count: Option<Operand>,
    /// Like `order`: the boxes that were kept, and then -1s.
    pub output: Operand,
}
