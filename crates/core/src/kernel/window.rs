//! Kernels that slide a window over the last two axes. Their outputs are contiguous, except that
//! on the CPU, a pooled or resampled batch of images may have its channels last in memory.

use super::{Epilogue, Operand};

/// How a window moves along one axis. Output index `i` covers the input indices
/// `i * stride + j * dilation - before` for `j` below `size`. No such sum overflows.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub size: usize,
    pub stride: usize,
    pub dilation: usize,
    pub before: usize,
    pub after: usize,
}

/// `correlate(input, weight) * scales + bias` on floats, with zeros for padding.
#[derive(Debug)]
pub struct Conv {
    /// `[batch, channels, height, width]`
    pub input: Operand,
    /// `[out channels, channels / groups, height, width]`, contiguous, of a float dtype or i8.
    pub weight: Operand,
    /// `[out channels]`
    pub scales: Option<Operand>,
    /// `[out channels]`
    pub bias: Option<Operand>,
    pub windows: [Window; 2],
    pub groups: usize,
    pub output: Operand,
    /// A convolution's epilogue never has a `top_k`.
    pub epilogue: Option<Box<Epilogue>>,
}

/// Reduces each window. The last one on an axis may overhang the padding. The input is not empty.
#[derive(Debug)]
pub struct Pool {
    pub kind: PoolKind,
    pub input: Operand,
    pub windows: [Window; 2],
    pub output: Operand,
}

#[derive(Clone, Copy, Debug)]
pub enum PoolKind {
    /// NaN wins. A window that covers only padding gives the dtype's lowest value.
    Max,
    /// On floats. The count never includes what overhangs the padding.
    Mean { exclude_padding: bool },
}

/// Resizes as `torch.nn.functional.interpolate` does. The input is not empty.
#[derive(Debug)]
pub struct Resample {
    pub filter: Filter,
    pub input: Operand,
    /// The ratio of input size to output size on each axis. Unused if `align_corners` is set.
    pub steps: [f64; 2],
    pub align_corners: bool,
    pub antialias: bool,
    pub output: Operand,
}

impl Resample {
    /// The distance in the input between neighbouring outputs, for the height (0) or the width (1).
    pub fn step(&self, axis: usize) -> f64 {
        let [from, to] = [&self.input, &self.output].map(|x| x.size_from_end(1 - axis));
        match to {
            _ if !self.align_corners => self.steps[axis],
            1 => 0.0,
            _ => (from - 1) as f64 / (to - 1) as f64,
        }
    }
}

/// The nearest filters copy elements of any plain dtype. The others need floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    Nearest,
    NearestExact,
    Linear,
    Cubic,
}
