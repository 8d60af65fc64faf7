//! The discrete Fourier transform, as matrix products in f64.

use std::f64::consts::TAU;

use tenside_core::error::Result;
use tenside_core::kernel::UnaryFn;
use tenside_core::tensor::DType;
use tenside_graph::Dim;
use tenside_graph::ops::{Border, PadMode};

use crate::builder::{Builder, Tensor};

/// Up to this length, a transform is one product with a square matrix.
const MAX_DIRECT_LEN: i64 = 2048;

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Forward,
    /// It is not divided by the length.
    Inverse,
}

#[derive(Clone)]
pub(super) struct Complex {
    pub(super) real: Tensor,
    /// `None` is zero.
    pub(super) imaginary: Option<Tensor>,
}

impl Complex {
    pub(super) fn map(&self, mut apply: impl FnMut(&Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(Self {
            real: apply(&self.real)?,
            imaginary: self.imaginary.as_ref().map(apply).transpose()?,
        })
    }

    fn conjugate(&self, b: &Builder) -> Result<Self> {
        let negate = |x| b.unary(UnaryFn::Negative, x);
        Ok(Self {
            real: self.real.clone(),
            imaginary: self.imaginary.as_ref().map(negate).transpose()?,
        })
    }

    fn product(
        &self,
        b: &Builder,
        other: &Self,
        multiply: impl Fn(&Tensor, &Tensor) -> Result<Tensor>,
    ) -> Result<Self> {
        let real = multiply(&self.real, &other.real)?;
        let (real, imaginary) = match (&self.imaginary, &other.imaginary) {
            (None, None) => (real, None),
            (Some(left), None) => (real, Some(multiply(left, &other.real)?)),
            (None, Some(right)) => (real, Some(multiply(&self.real, right)?)),
            (Some(left), Some(right)) => {
                let mixed = b.add(multiply(left, &other.real)?, multiply(&self.real, right)?)?;
                (b.sub(real, multiply(left, right)?)?, Some(mixed))
            }
        };
        Ok(Self { real, imaginary })
    }

    fn times(&self, b: &Builder, other: &Self) -> Result<Self> {
        self.product(b, other, |left, right| b.mul(left, right))
    }

    fn matmul(&self, b: &Builder, other: &Self) -> Result<Self> {
        self.product(b, other, |left, right| b.matmul(left, right))
    }
}

/// `exp(∓2πi * power / order)` for i64 powers.
fn roots(b: &Builder, powers: &Tensor, order: Dim, direction: Direction) -> Result<Complex> {
    let turn = match direction {
        Direction::Forward => -TAU,
        Direction::Inverse => TAU,
    };
    let reduced = b.cast(&b.remainder(powers, order)?, DType::F64)?;
    let turns = b.div(reduced, order)?;
    let angles = b.mul(&turns, turn)?;
    // π is rounded, so its sine is not 0. That noise would give the last bin of a real signal an
    // imaginary part, whose sign makes its angle either π or -π.
    let sines = b.select(&b.equal(&turns, 0.5)?, 0, b.unary(UnaryFn::Sin, &angles)?)?;
    Ok(Complex {
        real: b.unary(UnaryFn::Cos, &angles)?,
        imaginary: Some(sines),
    })
}

/// The matrix of roots whose powers are the row times the column. It is looked up in a table, since
/// one that is too large to fold is made in each run.
fn basis(b: &Builder, shape: [Dim; 2], order: Dim, direction: Direction) -> Result<Complex> {
    let table = roots(b, &b.arange(DType::I64, order)?, order, direction)?;
    let rows = b.unsqueeze(&b.arange(DType::I64, shape[0])?, &[1])?;
    let powers = b.remainder(b.mul(rows, b.arange(DType::I64, shape[1])?)?, order)?;
    table.map(|part| b.take(part, &powers, 0))
}

/// The first `bins` terms of the transform of length `len`, for each row of a matrix. A row is no
/// longer than `len`, and is taken to go on with zeros.
pub(super) fn transform(
    b: &Builder,
    signals: &Complex,
    len: Dim,
    bins: Dim,
    direction: Direction,
) -> Result<Complex> {
    match len {
        Dim::Fixed(..=MAX_DIRECT_LEN) => {
            signals.matmul(b, &basis(b, [signals.real.dim(1)?, bins], len, direction)?)
        }
        _ => chirp_transform(b, signals, len, bins, direction),
    }
}

/// Bluestein's algorithm turns a transform of any length into a circular convolution, which is done
/// by transforms whose length is a square. Those take one step of Cooley and Tukey's algorithm, so
/// that memory grows with the length and time with its power of 1.5.
fn chirp_transform(
    b: &Builder,
    signals: &Complex,
    len: Dim,
    bins: Dim,
    direction: Direction,
) -> Result<Complex> {
    let [rows, given] = signals.real.dims()?;
    let order = b.size_mul(len, 2)?;
    let side = b.size_sqrt_ceil(order)?;
    let area = b.size_mul(side, side)?;
    let chirp = |places: &Tensor| roots(b, &b.mul(places, places)?, order, direction);
    let short = basis(b, [side, side], side, Direction::Forward)?;
    let twiddles = basis(b, [side, side], area, Direction::Forward)?;
    // The terms come out transposed, which is how the inverse takes them.
    let spectrum = |x: &Complex| short.matmul(b, x)?.times(b, &twiddles)?.matmul(b, &short);

    let border = Border {
        axis: 1,
        before: Dim::Fixed(0),
        after: b.size_sub(area, given)?,
    };
    let squares = (signals.times(b, &chirp(&b.arange(DType::I64, given)?)?)?).map(|part| {
        let padded = b.pad(part, vec![border.clone()], PadMode::Constant, 0)?;
        b.reshape(&padded, &[rows, side, side])
    })?;
    let places = b.reshape(&b.arange(DType::I64, area)?, &[side, side])?;
    let filter = chirp(&b.minimum(b.sub(area, &places)?, &places)?)?.conjugate(b)?;
    let product = spectrum(&squares)?.times(b, &spectrum(&filter)?)?;

    let back = short.conjugate(b)?;
    let halfway = product
        .matmul(b, &back)?
        .times(b, &twiddles.conjugate(b)?)?;
    let convolved = back.matmul(b, &halfway)?.map(|part| {
        let terms = b.narrow(&b.reshape(part, &[rows, area])?, 1, 0, bins)?;
        b.div(terms, area)
    })?;
    convolved.times(b, &chirp(&b.arange(DType::I64, bins)?)?)
}
