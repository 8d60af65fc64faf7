//! Kernels that slide a window over the last two axes. Their outputs are contiguous.

use super::Operand;

/// How a window moves along one axis. Output index `i` covers the input indices
/// `i * stride + j * dilation - before` for `j` below `size`. No such sum overflows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    pub(crate) size: usize,
    pub(crate) stride: usize,
    pub(crate) dilation: usize,
    pub(crate) before: usize,
    pub(crate) after: usize,
}

/// `correlate(input, weight) * scales + bias` on floats, with zeros for padding.
#[derive(Debug)]
pub(crate) struct Conv {
    /// `[batch, channels, height, width]`
    pub(crate) input: Operand,
    /// `[out channels, channels / groups, height, width]`, contiguous, of a float dtype or i8.
    pub(crate) weight: Operand,
    /// `[out channels]`
    pub(crate) scales: Option<Operand>,
    /// `[out channels]`
    pub(crate) bias: Option<Operand>,
    pub(crate) windows: [Window; 2],
    pub(crate) groups: usize,
    pub(crate) output: Operand,
}

/// Reduces each window. The last one on an axis may overhang the padding. The input is not empty.
#[derive(Debug)]
pub(crate) struct Pool {
    pub(crate) kind: PoolKind,
    pub(crate) input: Operand,
    pub(crate) windows: [Window; 2],
    pub(crate) output: Operand,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum PoolKind {
    /// NaN wins. A window that meets only padding gives the dtype's lowest value.
    Max,
    /// On floats. The count never includes what overhangs the padding.
    Mean { exclude_padding: bool },
}

/// Resizes as `torch.nn.functional.interpolate` does. The input is not empty.
#[derive(Debug)]
pub(crate) struct Resample {
    pub(crate) filter: Filter,
    pub(crate) input: Operand,
    /// Input elements for each output element on each axis, unless the corners are aligned.
    pub(crate) steps: [f64; 2],
    pub(crate) align_corners: bool,
    pub(crate) antialias: bool,
    pub(crate) output: Operand,
}

impl Resample {
    /// Input elements for each output element, down (0) or along (1).
    pub(crate) fn step(&self, axis: usize) -> f64 {
        let [from, to] = [&self.input, &self.output].map(|x| x.size_from_end(1 - axis));
        match to {
            _ if !self.align_corners => self.steps[axis],
            1 => 0.0,
            _ => (from - 1) as f64 / (to - 1) as f64,
        }
    }
}

/// The nearest filters move bits of any plain dtype; the others take floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Filter {
    Nearest,
    NearestExact,
    Linear,
    Cubic,
}
