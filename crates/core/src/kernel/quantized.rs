//! Kernels on 8-bit codes, each of which stands for `(code - zero_point) * scale`.

use super::{Epilogue, Operand, Window};

/// A convolution of codes with exact sums, which wrap in i32. A matrix product is one whose windows
/// have a single tap. All operands are contiguous, and each vector has an element for each filter.
///
/// The output's dtype says how far each sum is taken:
///
/// | dtype | element |
/// |---|---|
/// | i32 | The sum, plus its offset. |
/// | f32 | That times its scale, and then plus its bias. |
/// | u8, i8 | The same with one rounding, as a code by `requantization`. |
#[derive(Debug)]
pub struct IntegerConv {
    /// `[batch, height, width, channels]`, of u8 or i8.
    pub input: Operand,
    /// One element of the input's dtype. Padding stands for it.
    pub zero_point: Option<Operand>,
    /// `i8[panels, quads, PANEL_WIDTH, QUAD_LEN]`, filled up with zeros. A *panel* is neighbouring
    /// filters, and a *quad* is neighbouring weights of one filter, in the order of height, width
    /// and channel.
    pub weight: Operand,
    /// Whether no weight's magnitude is over [`Self::MAX_SMALL_WEIGHT`].
    pub has_small_weights: bool,
    /// A vector of i32, with the sum of each filter's weights.
    pub weight_sums: Operand,
    /// A vector of i32.
    pub weight_zero_points: Option<Operand>,
    /// A vector of i32.
    pub offsets: Option<Operand>,
    /// A vector of f32.
    pub scales: Option<Operand>,
    /// A vector of f32.
    pub bias: Option<Operand>,
    pub requantization: Option<Requantization>,
    /// Codes with the output's shape and dtype, for [`Requantization::residual`].
    pub residual: Option<Operand>,
    pub windows: [Window; 2],
    /// `[batch, height, width, filters]`
    pub output: Operand,
    /// Only for f32, and never with a `top_k`.
    pub epilogue: Option<Box<Epilogue>>,
}

impl IntegerConv {
    pub const QUAD_LEN: usize = 4;
    /// Two products of such a weight and a u8 have a sum that fits in i16.
    pub const MAX_SMALL_WEIGHT: u8 = 64;

    /// How many terms each sum has.
    pub fn depth(&self) -> usize {
        self.windows[0].size * self.windows[1].size * self.input.size_from_end(0)
    }
}

/// Turns a number of steps into a code.
#[derive(Clone, Copy, Debug)]
pub struct Requantization {
    /// Comes before the rounding.
    pub residual: Option<ResidualSum>,
    pub rounding: Rounding,
}

/// `rounded steps * factor + (residual - zero_point) * residual_factor`, in f32. The first product
/// is not rounded.
#[derive(Clone, Copy, Debug)]
pub struct ResidualSum {
    /// Of the steps. Its zero point plays no part.
    pub rounding: Rounding,
    pub factor: f32,
    pub zero_point: i16,
    pub residual_factor: f32,
}

/// Clamps a number of steps, rounds it with ties to even, and adds the zero point. NaN counts as
/// `min_steps`.
#[derive(Clone, Copy, Debug)]
pub struct Rounding {
    pub min_steps: i16,
    pub max_steps: i16,
    pub zero_point: i16,
}

/// ONNX's `DynamicQuantizeLinear`: finds the scale and the zero point with which u8 codes span the
/// input and zero, and then the nearest codes. The scale is 1 if every element is 0, and NaN if any
/// is NaN. All operands are contiguous.
#[derive(Debug)]
pub struct DynamicQuantize {
    /// Of f32.
    pub input: Operand,
    pub codes: Operand,
    pub scale: Operand,
    pub zero_point: Operand,
}
