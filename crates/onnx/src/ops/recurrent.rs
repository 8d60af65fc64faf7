//! `RNN`, `GRU` and `LSTM`: what they share around their cells. The product with the input is made
//! for all steps at once, so that a step multiplies only the state.

use tenside_core::error::{Result, ensure};
use tenside_core::tensor::DType;
use tenside_graph::Dim;

use super::cells::{Activation, Cell, Kind, Weights};
use super::quantization::Quantization;
use super::translation::Family;
use super::translation::Translation::Many;
use crate::builder::{Builder, Tensor};
use crate::node::{Node, unsupported_setting};

pub(super) const OPS: Family = &[
    ("RNN", Many(|b, node| with_floats(b, node, Kind::Rnn))),
    ("GRU", Many(|b, node| with_floats(b, node, Kind::Gru))),
    ("LSTM", Many(|b, node| with_floats(b, node, Kind::Lstm))),
];

pub(super) const MICROSOFT_OPS: Family = &[("DynamicQuantizeLSTM", Many(quantized_lstm))];

fn with_floats(b: &Builder, node: &Node, kind: Kind) -> Result<Vec<Tensor>> {
    let weights = [b.widen(node.input(1)?)?, b.widen(node.input(2)?)?];
    layer(b, node, kind, weights, |x| Ok(x.clone()))
}

/// Its weights are transposed codes, and what they multiply is rounded to 8 bits first.
fn quantized_lstm(b: &Builder, node: &Node) -> Result<Vec<Tensor>> {
    let weights = |input, scale| {
        // There is a scale for each direction, or for each of its columns.
        let per_column = |x: &Tensor| b.unsqueeze(x, if x.rank() == 1 { &[1, 2] } else { &[1] });
        let quantization = Quantization::of(node, scale)?.map(per_column)?;
        b.transpose(&quantization.dequantize(b, node.input(input)?)?, &[0, 2, 1])
    };
    layer(
        b,
        node,
        Kind::Lstm,
        [weights(1, 8)?, weights(2, 10)?],
        |x| {
            let (codes, quantization) = Quantization::dynamic(b, x)?;
            quantization.dequantize(b, &codes)
        },
    )
}

/// The tensor, which must have this shape.
fn with_shape(b: &Builder, x: &Tensor, name: &str, shape: &[Dim]) -> Result<Tensor> {
    let differ = |(a, b): (&Dim, &Dim)| a.fixed().zip(b.fixed()).is_some_and(|(a, b)| a != b);
    ensure!(
        x.rank() == shape.len() && !x.shape().iter().zip(shape).any(differ),
        InvalidShape,
        "{name} is {x}, which does not fit the other inputs"
    );
    b.reshape(x, shape)
}

/// Whether each step of each sequence is within its length, as `bool[steps, batch, 1]`. It is `None`
/// if all are.
fn step_mask(b: &Builder, node: &Node, steps: Dim, batch: Dim) -> Result<Option<Tensor>> {
    let Some(lens) = node.optional(4) else {
        return Ok(None);
    };
    let lens = with_shape(b, lens, "sequence_lens", &[batch])?;
    if (b.known_sizes(&lens)?).is_some_and(|all| all.iter().all(|&len| len == steps)) {
        return Ok(None);
    }
    // Looking a length up refuses one that is out of range.
    let too_long = b.size_add(steps, 1)?;
    let lens = b.cast(&lens, DType::I64)?;
    let lens = b.select(&b.less(&lens, 0)?, too_long, &lens)?;
    let lens = b.take(&b.arange(DType::I64, too_long)?, &lens, 0)?;
    let positions = b.unsqueeze(&b.arange(DType::I64, steps)?, &[1, 2])?;
    b.less(positions, b.unsqueeze(&lens, &[1])?).map(Some)
}

/// `weights` are `W` and `R`, widened. `round` is applied to what they multiply.
fn layer(
    b: &Builder,
    node: &Node,
    kind: Kind,
    weights: [Tensor; 2],
    round: impl Fn(&Tensor) -> Result<Tensor>,
) -> Result<Vec<Tensor>> {
    let is_backwards = match node.string_or("direction", "forward")? {
        "forward" => &[false][..],
        "reverse" => &[true],
        "bidirectional" => &[false, true],
        other => return Err(unsupported_setting("direction", other)),
    };
    let is_batch_first = match node.int_or("layout", 0)? {
        layout @ (0 | 1) => layout == 1,
        other => return Err(unsupported_setting("layout", other)),
    };
    let batch_second = |x: &Tensor| b.move_axis(&b.widen(x)?, i64::from(!is_batch_first), 1);
    let x = batch_second(node.input(0)?)?;
    let [steps, batch, width] = x.dims()?;
    let directions = Dim::Fixed(is_backwards.len() as i64);
    let hidden = match node.int("hidden_size")? {
        Some(len) => Dim::Fixed(len),
        None => weights[1].dim(2)?,
    };
    let rows = b.size_mul(hidden, kind.gate_count())?;
    let input_weights = with_shape(b, &weights[0], "W", &[directions, rows, width])?;
    let state_weights = with_shape(b, &weights[1], "R", &[directions, rows, hidden])?;
    let optional = |index, name, len| {
        let shaped = |x| with_shape(b, &b.widen(x)?, name, &[directions, len]);
        node.optional(index).map(shaped).transpose()
    };
    let bias = optional(3, "B", b.size_mul(rows, 2)?)?;
    let peepholes = match kind {
        Kind::Lstm => optional(7, "P", b.size_mul(hidden, 3)?)?,
        _ => None,
    };
    let state_shape = [directions, batch, hidden];
    let initial = |(index, name): (usize, &&str)| match node.optional(index) {
        Some(given) => with_shape(b, &batch_second(given)?, name, &state_shape),
        None => b.full(x.dtype(), &state_shape, 0),
    };
    let initial = (5..).zip(kind.state_names()).map(initial);
    let initial: Vec<_> = initial.collect::<Result<_>>()?;
    let mask = step_mask(b, node, steps, batch)?;
    let activations = Activation::of_each_direction(node, kind, is_backwards.len())?;
    let x = round(&x)?;

    // For each of the outputs, its part from each direction.
    let mut outputs = vec![Vec::new(); 1 + initial.len()];
    for ((index, &is_backwards), activations) in (0..).zip(is_backwards).zip(activations) {
        let own = |x: &Tensor| b.index(x, 0, index);
        let weights = Weights {
            input: own(&input_weights)?,
            state: own(&state_weights)?,
            bias: bias.as_ref().map(own).transpose()?,
            peepholes: peepholes.as_ref().map(own).transpose()?,
        };
        let cell = Cell::new(b, node, kind, weights, activations)?;
        let initial: Vec<_> = initial.iter().map(own).collect::<Result<_>>()?;
        let pass = Pass {
            is_backwards,
            mask: mask.as_ref(),
        };
        let step = |row: &Tensor, state: &[Tensor]| cell.step(b, row, &round(&state[0])?, state);
        let results = pass.run(b, &cell.project(b, &x)?, &initial, step)?;
        for (parts, result) in outputs.iter_mut().zip(results) {
            parts.push(result);
        }
    }
    let dtype = node.input(0)?.dtype();
    let join = |parts: &Vec<Tensor>| {
        let joined = b.cast(&b.stack(parts, -3)?, dtype)?;
        b.move_axis(&joined, -2, if is_batch_first { 0 } else { -2 })
    };
    outputs.iter().map(join).collect()
}

/// One direction's way through the steps.
struct Pass<'t> {
    is_backwards: bool,
    mask: Option<&'t Tensor>,
}

impl Pass<'_> {
    /// Gives the hidden state of every step, and then the last state.
    fn run(
        &self,
        b: &Builder,
        projected: &Tensor,
        initial: &[Tensor],
        step: impl Fn(&Tensor, &[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let in_order = |x: &Tensor| match self.is_backwards {
            true => b.flip(x, 0),
            false => Ok(x.clone()),
        };
        let inputs = [projected].into_iter().chain(self.mask).map(in_order);
        let inputs: Vec<_> = inputs.collect::<Result<_>>()?;
        let mut results = b.scan(projected.dim(0)?, &inputs, initial, |state, rows| {
            let mut next = step(&rows[0], state)?;
            // Past its length a sequence's state stands still, so going backwards starts at its end.
            if let Some(is_within) = rows.get(1) {
                for (next, before) in next.iter_mut().zip(state) {
                    *next = b.select(is_within, &*next, before)?;
                }
            }
            next.push(next[0].clone());
            Ok(next)
        })?;
        results.rotate_right(1);
        results[0] = in_order(&results[0])?;
        if let Some(mask) = self.mask {
            results[0] = b.select(mask, &results[0], 0)?;
            // As in ONNX Runtime, a sequence with no steps ends with zeros.
            let lens = b.sum(&b.cast(mask, DType::I64)?, &[0], false)?;
            for state in &mut results[1..] {
                *state = b.select(&b.equal(&lens, 0)?, 0, &*state)?;
            }
        }
        Ok(results)
    }
}
