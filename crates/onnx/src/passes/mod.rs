//! Finds the layers that exporters write as several ops, and makes each one op. The rules look at
//! structure and shapes, never at names. They may change how a result is rounded.

// From the top layer down. A layer imports only from those below it.

mod placement;

mod weights;

mod activations;
mod attention;
mod linear;
mod norms;
mod packing;
mod quantized;
mod softmax;

mod rewriter;

use tenside_core::error::Result;
use tenside_core::tensor::DType;
use tenside_graph::passes::remove_dead_code;

pub(crate) use self::placement::place;
use self::rewriter::{Rule, rewrite};
pub(crate) use self::weights::{arrange_weights, check_narrow_dtype};
use crate::builder::{Builder, Tensor};

/// A rule sees what the rules have made of the nodes before the one that it is given.
const RULES: &[Rule] = &[
    activations::gelu,
    activations::silu,
    norms::norm,
    norms::affine,
    softmax::softmax,
    softmax::log_softmax,
    linear::matmul_bias,
    linear::column_scale,
    linear::batch_norm,
    linear::channel_affine,
    quantized::bias,
    quantized::scales,
    quantized::requantize,
    quantized::residual,
    quantized::same_codes,
    attention::attention,
    attention::packed_heads,
];

/// These come last, since the other rules look for the ops that they replace.
const CONVERSION_RULES: &[Rule] = &[quantized::dequantize, quantized::quantize];

pub(crate) fn recognise_layers(builder: &Builder) -> Result<()> {
    rewrite_all(builder, RULES)?;
    let has_codes =
        (builder.state().types.values()).any(|known| matches!(known.dtype, DType::U8 | DType::I8));
    if has_codes && builder.is_for_cpu() {
        rewrite_all(builder, CONVERSION_RULES)?;
    }
    remove_dead_code(&mut builder.state().graph);
    Ok(())
}

fn rewrite_all(builder: &Builder, rules: &[Rule]) -> Result<()> {
    let outputs: Vec<_> = (builder.state().graph.outputs.iter())
        .map(|output| output.value)
        .collect();
    let replacements = rewrite(builder, rules, 0, &outputs)?;
    let graph = &mut builder.state().graph;
    for each in &mut graph.value_names {
        each.value = *replacements.get(&each.value).unwrap_or(&each.value);
    }
    for output in &mut graph.outputs {
        output.value = *replacements.get(&output.value).unwrap_or(&output.value);
    }
    Ok(())
}

/// For the nodes from `first_node` on, which are about to become a subgraph with these outputs.
/// Their values' names start at `first_name`.
pub(crate) fn recognise_nested_layers(
    builder: &Builder,
    first_node: usize,
    first_name: usize,
    outputs: Vec<&mut Tensor>,
) -> Result<()> {
    let values: Vec<_> = outputs.iter().flat_map(|x| x.values()).collect();
    let replacements = rewrite(builder, RULES, first_node, &values)?;
    for each in &mut builder.state().graph.value_names[first_name..] {
        each.value = *replacements.get(&each.value).unwrap_or(&each.value);
    }
    for output in outputs {
        if let Some(&new) = output.as_value().and_then(|old| replacements.get(&old)) {
            *output = Tensor::from_value(new, output.dtype(), output.shape().to_vec());
        }
    }
    Ok(())
}
