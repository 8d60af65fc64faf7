//! A convolution whose weights were rearranged in advance for the CPU. A matrix product is one with
//! a window of 1 by 1.

use smallvec::SmallVec;

use super::{Epilogue, Map, Operand, Window};

/// How many filters lie side by side in packed weights, whatever the instruction set.
pub const PANEL_WIDTH: usize = 16;

/// `correlate(input, weight) + bias` in f32, with channels last and zeros for padding.
///
/// The order of each sum depends on the weights' shape, the windows and an image's size. So an
/// image, or a row of a product, gets the same bits in any batch.
#[derive(Debug)]
pub struct PackedConv {
    /// `[batch, height, width, channels]`, with consecutive channels and no negative stride.
    pub input: Operand,
    /// `[groups, panels, depth, PANEL_WIDTH]`, contiguous. A panel holds neighbouring filters, and
    /// a group's last is filled up with zeros. The depth runs over the window's rows, its columns
    /// and the group's channels, in that order.
    ///
    /// A [depthwise](Self::is_depthwise) convolution has `[height, width, channels]` instead.
    pub weight: Operand,
    /// `[filters]`, contiguous.
    pub bias: Option<Operand>,
    pub windows: [Window; 2],
    /// `[batch, height, width, filters]`, contiguous.
    pub output: Operand,
    /// It never has a `top_k`.
    pub epilogue: Option<Box<Epilogue>>,
}

impl PackedConv {
    /// Whether each channel has one filter of its own. There are then at least [`PANEL_WIDTH`].
    pub fn is_depthwise(&self) -> bool {
        self.weight.rank() == 3
    }

    /// Whether it has the window for which Winograd's algorithm may be used. Only then do an image's
    /// size and a pixel's place in it affect the rounding.
    pub fn may_use_winograd(&self) -> bool {
        let suits = |window: &Window| (window.size, window.stride, window.dilation) == (3, 1, 1);
        let is_wide = self.input.size_from_end(0) >= 2 * PANEL_WIDTH;
        !self.is_depthwise() && is_wide && self.windows.iter().all(suits)
    }

    pub fn map(&self) -> Option<&Map> {
        self.epilogue.as_ref()?.map.as_ref()
    }

    /// What it writes: its map's output, or else its own.
    pub fn results(&self) -> &Operand {
        self.map().map_or(&self.output, |map| &map.output)
    }

    /// Roughly how many nanoseconds it takes on one CPU core.
    pub(super) fn cost(&self) -> f64 {
        let nodes = self.map().map_or(0.0, Map::cost_per_element);
        let each = self.depth() as f64 / 16.0 + 0.25 * (1.0 + nodes);
        self.output.count() as f64 * each + (self.input.count() + self.weight.count()) as f64 / 4.0
    }

    /// How many products each result is the sum of.
    pub fn depth(&self) -> usize {
        match self.is_depthwise() {
            true => self.windows[0].size * self.windows[1].size,
            false => self.weight.shape()[2],
        }
    }
}

/// Convolutions of which each reads all the results of the one before, and nothing else does. Only the
/// last one's results have a buffer.
///
/// Each stage can be computed in parts with the same bits. Its input is not empty, its windows have no
/// dilation and are larger than their padding, and it may not use Winograd's algorithm. Its map has no
/// `Position`, and that map's operands can be reshaped to the stage's output without a copy.
#[derive(Debug)]
pub struct ConvChain {
    pub stages: Vec<PackedConv>,
    /// All that the stages read from buffers.
    pub inputs: SmallVec<[Operand; 2]>,
    pub output: Operand,
}

impl ConvChain {
    /// There are at least two stages.
    pub fn new(stages: Vec<PackedConv>) -> Self {
        let mut inputs = SmallVec::from_iter([stages[0].input.clone()]);
        for stage in &stages {
            let of_map =
                (stage.epilogue.iter()).flat_map(|epilogue| epilogue.inputs(stage.output.slot));
            inputs.extend(
                [&stage.weight]
                    .into_iter()
                    .chain(&stage.bias)
                    .chain(of_map)
                    .cloned(),
            );
        }
        Self {
            output: stages[stages.len() - 1].results().clone(),
            inputs,
            stages,
        }
    }

    pub fn last(&self) -> &PackedConv {
        &self.stages[self.stages.len() - 1]
    }
}
