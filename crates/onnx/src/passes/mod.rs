//! Finds the layers that exporters write as several ops, and makes each one op. The rules look at
//! structure and shapes, never at names. They may change how a result is rounded.

// From the top layer down. A layer imports only from those below it.

mod activations;
mod attention;
mod linear;
mod norms;
mod softmax;
mod weights;

mod rewriter;

use tenside_core::error::Result;

use self::rewriter::{Rule, rewrite};
pub(crate) use self::weights::{arrange_weights, check_narrow_dtype, place_weights};
use crate::builder::Builder;

/// A rule sees what the rules have made of the nodes before the one that it is given.
const RULES: &[Rule] = &[
    activations::gelu,
    activations::silu,
    norms::norm,
    norms::affine,
    softmax::softmax,
    softmax::log_softmax,
    linear::matmul_bias,
    linear::batch_norm,
    linear::channel_affine,
    attention::attention,
    attention::packed_heads,
];

pub(crate) fn recognise_layers(builder: &Builder) -> Result<()> {
    rewrite(builder, RULES)
}
