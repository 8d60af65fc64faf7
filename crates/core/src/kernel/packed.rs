//! A convolution whose weights were rearranged in advance for the CPU. A matrix product is one with
//! a window of 1 by 1.

use super::{Epilogue, Operand, Window};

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

    /// How many products each result is the sum of.
    pub fn depth(&self) -> usize {
        match self.is_depthwise() {
            true => self.windows[0].size * self.windows[1].size,
            false => self.weight.shape()[2],
        }
    }
}
