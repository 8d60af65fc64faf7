//! Spectra of signals, window functions, and the mel filter bank.

use std::f64::consts::TAU;

use tenside_core::error::{Result, bail, ensure};
use tenside_core::kernel::UnaryFn;
use tenside_core::tensor::DType;
use tenside_graph::Dim;

use super::axes::Axes;
use super::fourier::{Complex, Direction, transform};
use super::translation::Family;
use super::translation::Translation::One;
use crate::builder::{Builder, Tensor};
use crate::node::Node;

pub(super) const OPS: Family = &[
    ("DFT", One(dft)),
    ("STFT", One(stft)),
    (
        "HannWindow",
        One(|b, node| cosine_window(b, node, [0.5, 0.5, 0.0])),
    ),
    ("HammingWindow", One(hamming_window)),
    (
        "BlackmanWindow",
        One(|b, node| cosine_window(b, node, [0.42, 0.5, 0.08])),
    ),
    ("MelWeightMatrix", One(mel_weight_matrix)),
];

/// The mel scale is linear below about this many hertz, and logarithmic above.
const MEL_BREAK_FREQUENCY: f64 = 700.0;

/// Takes apart a tensor whose last axis holds a real part, and perhaps an imaginary one.
fn to_complex(b: &Builder, x: &Tensor) -> Result<Complex> {
    let part = |index| b.cast(&b.index(x, -1, index)?, DType::F64);
    let imaginary = match x.fixed_dim(-1)? {
        1 => None,
        2 => Some(part(1)?),
        _ => bail!(InvalidShape, "the last axis of {x} must have length 1 or 2"),
    };
    let real = part(0)?;
    Ok(Complex { real, imaginary })
}

fn from_complex(b: &Builder, z: &Complex, dtype: DType) -> Result<Tensor> {
    let Complex { real, imaginary } = z.map(|part| b.cast(part, dtype))?;
    b.stack(&[real].into_iter().chain(imaginary).collect::<Vec<_>>(), -1)
}

/// How many terms of a real signal's transform are not repeats of others.
fn one_sided_len(b: &Builder, len: Dim) -> Result<Dim> {
    b.size_add(b.size_div(len, 2)?, 1)
}

fn check_len(len: Dim) -> Result<Dim> {
    ensure!(
        len.fixed().is_none_or(|len| len > 0),
        InvalidShape,
        "the length of a transform must be positive"
    );
    Ok(len)
}

fn dft(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let signal = to_complex(b, x)?;
    let shape = signal.real.shape().to_vec();
    let axis = match node.optional(2) {
        Some(axis) => b.reshape(axis, &[Dim::Fixed(1)])?,
        None => {
            let default = if node.opset < 20 { 1 } else { -2 };
            b.int_vector(DType::I64, vec![node.int_or("axis", default)?])?
        }
    };
    // A negative axis counts the last one too, though that cannot be transformed.
    let from_start = b.take(&b.arange(DType::I64, x.rank() as i64)?, &axis, 0)?;
    let axis = Axes::from_tensor(b, &from_start, shape.len())?;
    let [outer, given, inner] = axis.around(b, &shape)?;
    let is_inverse = node.flag("inverse", false)?;
    let is_one_sided = node.flag("onesided", false)?;
    let gives_real = is_inverse && is_one_sided;
    let len = check_len(match node.optional(1) {
        Some(len) => b.size(len)?,
        None if gives_real => b.size_mul(b.size_sub(given, 1)?, 2)?,
        None => given,
    })?;
    let half = if is_one_sided {
        one_sided_len(b, len)?
    } else {
        len
    };
    let [read, bins] = if is_inverse { [half, len] } else { [len, half] };
    let read = b.size_min(read, given)?;
    let mut rows = signal.map(|part| {
        let used = b.narrow(&b.reshape(part, &[outer, given, inner])?, 1, 0, read)?;
        b.reshape(
            &b.move_axis(&used, 1, 2)?,
            &[b.size_mul(outer, inner)?, read],
        )
    })?;
    if gives_real {
        // Each term also stands for its mirror image, unless it is its own.
        let places = b.remainder(b.mul(b.arange(DType::I64, read)?, 2)?, len)?;
        let repeats = b.add(b.cast(&b.not_equal(places, 0)?, DType::F64)?, 1)?;
        rows = rows.map(|part| b.mul(part, &repeats))?;
    }
    let mut terms = match is_inverse {
        true => transform(b, &rows, len, bins, Direction::Inverse)?.map(|x| b.div(x, len))?,
        false => transform(b, &rows, len, bins, Direction::Forward)?,
    };
    if gives_real {
        terms.imaginary = None;
    }
    let apart = terms.map(|part| b.move_axis(&b.reshape(part, &[outer, inner, bins])?, 2, 1))?;
    let y = from_complex(b, &apart, x.dtype())?;
    b.reshape(
        &y,
        &[axis.spread(b, &[bins], &shape)?, vec![y.dim(-1)?]].concat(),
    )
}

fn stft(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = match node.input(0)? {
        // PyTorch exports a real signal without its last axis.
        x if x.rank() == 2 => b.unsqueeze(x, &[-1])?,
        x => x.clone(),
    };
    let [batch, samples, _] = x.dims()?;
    let step = b.size(node.input(1)?)?;
    ensure!(
        step.fixed().is_none_or(|step| step > 0),
        InvalidAttribute,
        "frame_step must be positive"
    );
    let window = node.optional(2);
    let len = check_len(match (node.optional(3), window) {
        (Some(len), _) => b.size(len)?,
        (None, Some(window)) => window.dim(0)?,
        (None, None) => samples,
    })?;
    let bins = match node.flag("onesided", true)? {
        true => one_sided_len(b, len)?,
        false => len,
    };
    let frames = b.size_add(b.size_div(b.size_sub(samples, len)?, step)?, 1)?;
    let starts = b.mul(b.unsqueeze(&b.arange(DType::I64, frames)?, &[1])?, step)?;
    let places = b.add(starts, b.arange(DType::I64, len)?)?;
    let rows = [b.size_mul(batch, frames)?, len];
    let mut framed = to_complex(b, &x)?.map(|part| b.reshape(&b.take(part, &places, 1)?, &rows))?;
    if let Some(window) = window {
        let window = b.reshape(&b.cast(window, DType::F64)?, &[len])?;
        framed = framed.map(|part| b.mul(part, &window))?;
    }
    let terms = transform(b, &framed, len, bins, Direction::Forward)?;
    let y = from_complex(b, &terms, x.dtype())?;
    b.reshape(&y, &[batch, frames, bins, Dim::Fixed(2)])
}

fn output_dtype(node: &Node) -> Result<DType> {
    Ok(node.dtype("output_datatype")?.unwrap_or(DType::F32))
}

fn hamming_window(b: &Builder, node: &Node) -> Result<Tensor> {
    let [alpha, beta] = match node.opset {
        ..29 => [25.0 / 46.0, 21.0 / 46.0],
        _ => [node.float_or("alpha", 0.54)?, node.float_or("beta", 0.46)?],
    };
    cosine_window(b, node, [alpha, beta, 0.0])
}

/// `terms[0] - terms[1] * cos(angle) + terms[2] * cos(2 * angle)`
fn cosine_window(b: &Builder, node: &Node, terms: [f64; 3]) -> Result<Tensor> {
    let len = b.size(node.input(0)?)?;
    let period = b.size_sub(len, i64::from(!node.flag("periodic", true)?))?;
    let turns = b.div(b.arange(DType::F64, len)?, period)?;
    let wave = |harmonic: usize| {
        let angles = b.mul(&turns, TAU * harmonic as f64)?;
        b.mul(b.unary(UnaryFn::Cos, &angles)?, terms[harmonic])
    };
    let window = b.add(b.sub(terms[0], wave(1)?)?, wave(2)?)?;
    b.cast(&window, output_dtype(node)?)
}

/// Triangles whose corners are whole bins. As in ONNX's reference and ONNX Runtime, the range is cut
/// into as many steps as there are corners, so the last one falls short of the upper edge.
fn mel_weight_matrix(b: &Builder, node: &Node) -> Result<Tensor> {
    let bands = b.size(node.input(0)?)?;
    let len = b.size(node.input(1)?)?;
    let number = |input| b.cast(&b.reshape(node.input(input)?, &[])?, DType::F64);
    // The scale's constant factor cancels out.
    let mel = |input| b.unary(UnaryFn::Log1p, &b.div(number(input)?, MEL_BREAK_FREQUENCY)?);
    let lowest = mel(3)?;
    let count = b.size_add(bands, 2)?;
    let step = b.div(b.sub(mel(4)?, &lowest)?, count)?;
    let mels = b.add(b.mul(b.arange(DType::F64, count)?, step)?, lowest)?;
    let hertz = b.mul(b.unary(UnaryFn::Expm1, &mels)?, MEL_BREAK_FREQUENCY)?;
    let corners = b.floor_div(b.mul(hertz, b.size_add(len, 1)?)?, number(2)?)?;

    let bins = b.unsqueeze(&b.arange(DType::F64, one_sided_len(b, len)?)?, &[1])?;
    let peaks = b.narrow(&corners, 0, 1, bands)?;
    let slope_to = |first_foot: i64| {
        let feet = b.narrow(&corners, 0, first_foot, bands)?;
        let distance = b.unary(UnaryFn::Abs, &b.sub(&bins, &peaks)?)?;
        let width = b.unary(UnaryFn::Abs, &b.sub(feet, &peaks)?)?;
        b.sub(1, b.div(distance, b.maximum(width, 1)?)?)
    };
    let heights = b.select(&b.less(&bins, &peaks)?, slope_to(0)?, slope_to(2)?)?;
    b.cast(&b.maximum(heights, 0)?, output_dtype(node)?)
}
