//! One step of an `RNN`, a `GRU` or an `LSTM`, and the activations that they may name.

use tenside_core::error::{Result, bail, ensure};
use tenside_core::kernel::UnaryFn;
use tenside_core::tensor::DType;
use tenside_graph::{Dim, ops};

use super::activation::{elu, ramp, relu, softplus};
use crate::builder::{Builder, Tensor, known_shape};
use crate::model::Attribute;
use crate::node::{Node, unsupported_setting};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Rnn,
    Gru,
    Lstm,
}

impl Kind {
    pub(super) fn gate_count(self) -> i64 {
        match self {
            Self::Rnn => 1,
            Self::Gru => 3,
            Self::Lstm => 4,
        }
    }

    pub(super) fn state_names(self) -> &'static [&'static str] {
        match self {
            Self::Lstm => &["initial_h", "initial_c"],
            _ => &["initial_h"],
        }
    }

    fn usual_activations(self) -> &'static [Activation] {
        use Activation::{Sigmoid, Tanh};
        match self {
            Self::Rnn => &[Tanh],
            Self::Gru => &[Sigmoid, Tanh],
            Self::Lstm => &[Sigmoid, Tanh, Tanh],
        }
    }
}

/// The numbers are alpha, and then beta.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Activation {
    Relu,
    Tanh,
    Sigmoid,
    Affine(f64, f64),
    LeakyRelu(f64),
    ThresholdedRelu(f64),
    ScaledTanh(f64, f64),
    HardSigmoid(f64, f64),
    Elu(f64),
    Softsign,
    Softplus,
}

impl Activation {
    pub(super) fn of_each_direction(
        node: &Node,
        kind: Kind,
        directions: usize,
    ) -> Result<Vec<Vec<Self>>> {
        let usual = kind.usual_activations();
        // Only the activations that have an alpha or a beta take one from its list.
        let mut alphas = node.floats("activation_alpha")?.into_iter().flatten();
        let mut betas = node.floats("activation_beta")?.into_iter().flatten();
        let mut alpha = |default: f32| alphas.next().unwrap_or(default.into());
        let mut beta = |default: f32| betas.next().unwrap_or(default.into());
        let names = match node.attribute("activations") {
            None => return Ok(vec![usual.to_vec(); directions]),
            Some(Attribute::Strings(names)) => names,
            Some(_) => bail!(InvalidFile, "activations must be a list of strings"),
        };
        // The default of an RNN has two, whatever its direction.
        ensure!(
            names.len() == usual.len() * directions || (kind == Kind::Rnn && names.len() == 2),
            InvalidFile,
            "it needs {} activations for each direction",
            usual.len()
        );
        let named = |name: &String| {
            Ok(match &*name.to_ascii_lowercase() {
                "relu" => Self::Relu,
                "tanh" => Self::Tanh,
                "sigmoid" => Self::Sigmoid,
                "affine" => Self::Affine(alpha(1.0), beta(0.0)),
                "leakyrelu" => Self::LeakyRelu(alpha(0.01)),
                "thresholdedrelu" => Self::ThresholdedRelu(alpha(1.0)),
                "scaledtanh" => Self::ScaledTanh(alpha(1.0), beta(1.0)),
                "hardsigmoid" => Self::HardSigmoid(alpha(0.2), beta(0.5)),
                "elu" => Self::Elu(alpha(1.0)),
                "softsign" => Self::Softsign,
                "softplus" => Self::Softplus,
                _ => return Err(unsupported_setting("activation", name)),
            })
        };
        let all: Vec<_> = names.iter().map(named).collect::<Result<_>>()?;
        Ok(all.chunks(usual.len()).map(<[_]>::to_vec).collect())
    }

    fn apply(self, b: &Builder, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Relu => relu(b, x),
            Self::Tanh => b.unary(UnaryFn::Tanh, x),
            Self::Sigmoid => b.unary(UnaryFn::Sigmoid, x),
            Self::Affine(alpha, beta) => b.add(b.mul(x, alpha)?, beta),
            Self::LeakyRelu(alpha) => b.select(&b.less(x, 0)?, b.mul(x, alpha)?, x),
            Self::ThresholdedRelu(alpha) => b.select(&b.less_equal(alpha, x)?, x, 0),
            Self::ScaledTanh(alpha, beta) => b.mul(Self::Tanh.apply(b, &b.mul(x, beta)?)?, alpha),
            Self::HardSigmoid(alpha, beta) => ramp(b, x, alpha, beta),
            Self::Elu(alpha) => elu(b, x, alpha),
            Self::Softsign => b.div(x, b.add(b.unary(UnaryFn::Abs, x)?, 1)?),
            Self::Softplus => softplus(b, x),
        }
    }
}

/// One direction's `W`, `R`, `B` and `P`.
pub(super) struct Weights {
    pub(super) input: Tensor,
    pub(super) state: Tensor,
    pub(super) bias: Option<Tensor>,
    pub(super) peepholes: Option<Tensor>,
}

/// An LSTM's gates are in the order of `LstmCell`: input, forget, candidate, output.
pub(super) struct Cell {
    kind: Kind,
    hidden: Dim,
    input_weights: Tensor,
    state_weights: Tensor,
    input_bias: Option<Tensor>,
    /// Is set only where it cannot be added to the input's.
    state_bias: Option<Tensor>,
    /// For the input, output and forget gates.
    peepholes: Option<Vec<Tensor>>,
    activations: Vec<Activation>,
    clip: Option<f64>,
    /// A GRU's `linear_before_reset`.
    resets_product: bool,
    /// An LSTM's `input_forget`.
    couples_gates: bool,
}

/// `x @ weights.T + bias`
fn product(b: &Builder, x: &Tensor, weights: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    b.linear(x, &b.transpose(weights, &[1, 0])?, bias, x.dtype())
}

impl Cell {
    pub(super) fn new(
        b: &Builder,
        node: &Node,
        kind: Kind,
        weights: Weights,
        activations: Vec<Activation>,
    ) -> Result<Self> {
        let [rows, hidden] = weights.state.dims()?;
        let resets_product = kind == Kind::Gru && node.flag("linear_before_reset", false)?;
        let reorder = |x: &Tensor| {
            if kind != Kind::Lstm {
                return Ok(x.clone());
            }
            let gates = b.reshape(x, &[&[4.into(), hidden], &x.shape()[1..]].concat())?;
            let order = b.int_vector(DType::I64, vec![0, 2, 3, 1])?;
            b.reshape(&b.take(&gates, &order, 0)?, x.shape())
        };
        let biases = weights.bias.map(|both| b.split(&both, 0, &[rows; 2]));
        let (input_bias, state_bias) = match biases.transpose()? {
            None => (None, None),
            Some(both) if resets_product => (Some(both[0].clone()), Some(both[1].clone())),
            Some(both) => (Some(reorder(&b.add(&both[0], &both[1])?)?), None),
        };
        let peepholes = weights.peepholes.map(|all| b.split(&all, 0, &[hidden; 3]));
        Ok(Self {
            kind,
            hidden,
            input_weights: reorder(&weights.input)?,
            state_weights: reorder(&weights.state)?,
            input_bias,
            state_bias,
            peepholes: peepholes.transpose()?,
            activations,
            clip: node.float("clip")?,
            resets_product,
            couples_gates: kind == Kind::Lstm && node.flag("input_forget", false)?,
        })
    }

    /// The input's share of the gates, for all steps.
    pub(super) fn project(&self, b: &Builder, x: &Tensor) -> Result<Tensor> {
        product(b, x, &self.input_weights, self.input_bias.as_ref())
    }

    /// Gives the next state. `row` is from [`Self::project`], and `hidden` is the hidden state as
    /// the weights see it.
    pub(super) fn step(
        &self,
        b: &Builder,
        row: &Tensor,
        hidden: &Tensor,
        state: &[Tensor],
    ) -> Result<Vec<Tensor>> {
        let gates = || product(b, hidden, &self.state_weights, Some(row));
        match self.kind {
            Kind::Rnn => Ok(vec![self.activate(b, 0, &gates()?)?]),
            Kind::Gru => Ok(vec![self.gru_step(b, row, hidden)?]),
            Kind::Lstm => self.lstm_step(b, &gates()?, &state[1]),
        }
    }

    fn activate(&self, b: &Builder, nth: usize, gate: &Tensor) -> Result<Tensor> {
        match self.clip {
            Some(limit) => self.activations[nth].apply(b, &b.clip(gate, -limit, limit)?),
            None => self.activations[nth].apply(b, gate),
        }
    }

    fn gru_step(&self, b: &Builder, row: &Tensor, hidden: &Tensor) -> Result<Tensor> {
        // The update and reset gates come first, and then the candidate.
        let lens = [b.size_mul(self.hidden, 2)?, self.hidden];
        let of_input = b.split(row, 1, &lens)?;
        let gates_of = |sum: &Tensor| b.split(&self.activate(b, 0, sum)?, 1, &[self.hidden; 2]);
        let (gates, candidate) = if self.resets_product {
            let all = product(b, hidden, &self.state_weights, self.state_bias.as_ref())?;
            let of_state = b.split(&all, 1, &lens)?;
            let gates = gates_of(&b.add(&of_input[0], &of_state[0])?)?;
            let candidate = b.add(b.mul(&gates[1], &of_state[1])?, &of_input[1])?;
            (gates, candidate)
        } else {
            let weights = b.split(&self.state_weights, 0, &lens)?;
            let gates = gates_of(&product(b, hidden, &weights[0], Some(&of_input[0]))?)?;
            let reset = b.mul(&gates[1], hidden)?;
            (gates, product(b, &reset, &weights[1], Some(&of_input[1]))?)
        };
        let new = b.mul(self.activate(b, 1, &candidate)?, b.sub(1, &gates[0])?)?;
        b.add(new, b.mul(&gates[0], hidden)?)
    }

    fn lstm_step(&self, b: &Builder, gates: &Tensor, cell: &Tensor) -> Result<Vec<Tensor>> {
        if self.activations == Kind::Lstm.usual_activations()
            && self.clip.is_none()
            && self.peepholes.is_none()
            && !self.couples_gates
        {
            let usual = ops::LstmCell {
                gates: b.value(gates)?,
                cell: b.value(cell)?,
            };
            return b.emit_all(usual, vec![(cell.dtype(), known_shape(cell.shape())); 2]);
        }
        let sums = b.split(gates, 1, &[self.hidden; 4])?;
        let gate = |sum: &Tensor, peephole: usize, cell: &Tensor| match &self.peepholes {
            Some(all) => self.activate(b, 0, &b.add(b.mul(cell, &all[peephole])?, sum)?),
            None => self.activate(b, 0, sum),
        };
        let input = gate(&sums[0], 0, cell)?;
        let forget = match self.couples_gates {
            true => b.sub(1, &input)?,
            false => gate(&sums[1], 2, cell)?,
        };
        let added = b.mul(input, self.activate(b, 1, &sums[2])?)?;
        let cell = b.add(b.mul(forget, cell)?, added)?;
        // As in ONNX Runtime, `clip` bounds the gates and not the cell.
        let hidden = b.mul(
            gate(&sums[3], 1, &cell)?,
            self.activations[2].apply(b, &cell)?,
        )?;
        Ok(vec![hidden, cell])
    }
}
