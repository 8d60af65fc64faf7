//! A translation for each ONNX op, in a file for each family.

mod activation;
mod attention;
mod conv_transpose;
mod create;
mod det;
mod einsum;
mod elementwise;
mod grouped_matmul;
mod index;
mod integer_products;
mod linear_attention;
mod log_cum_sum_exp;
mod loss;
mod matmul;
mod microsoft;
mod ml;
mod movement;
mod nms;
mod normalise;
mod packing;
mod pool;
mod quantize;
mod recurrent;
mod reduce;
mod resize;
mod roi;
mod rotary;
mod sampling;
mod shape;
mod signal;

mod cells;
mod conv;

mod packed_products;

mod axes;
mod fourier;
mod heads;
mod interpolation;
mod quantization;
mod translation;
mod window;

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use tenside_core::error::{Result, ensure, error};
use tenside_formats::Quoted;

pub(crate) use self::attention::flex_attention;
use self::translation::Family;
pub(crate) use self::translation::Translation;

struct Domain {
    name: &'static str,
    /// The versions whose meaning the translations have been written for.
    opsets: RangeInclusive<i64>,
    families: &'static [Family],
}

const DOMAINS: &[Domain] = &[
    Domain {
        name: "",
        opsets: 7..=29,
        families: &[
            activation::OPS,
            attention::OPS,
            conv::OPS,
            conv_transpose::OPS,
            create::OPS,
            det::OPS,
            einsum::OPS,
            elementwise::OPS,
            grouped_matmul::OPS,
            index::OPS,
            integer_products::OPS,
            linear_attention::OPS,
            log_cum_sum_exp::OPS,
            loss::OPS,
            matmul::OPS,
            microsoft::layer_norm::DEFAULT_DOMAIN_OPS,
            movement::OPS,
            nms::OPS,
            normalise::OPS,
            packing::OPS,
            pool::OPS,
            quantize::OPS,
            recurrent::OPS,
            reduce::OPS,
            resize::OPS,
            roi::OPS,
            rotary::OPS,
            sampling::OPS,
            shape::OPS,
            signal::OPS,
        ],
    },
    Domain {
        name: "ai.onnx.ml",
        opsets: 1..=5,
        families: &[ml::OPS],
    },
    Domain {
        name: "ai.onnx.preview",
        opsets: 1..=1,
        families: &[],
    },
    Domain {
        name: "com.microsoft",
        opsets: 1..=1,
        families: &[
            microsoft::attention::OPS,
            microsoft::block_weights::OPS,
            microsoft::fused::OPS,
            microsoft::group_query::OPS,
            microsoft::layer_norm::OPS,
            microsoft::qlinear::OPS,
            recurrent::MICROSOFT_OPS,
        ],
    },
];

/// Gives the op's name too.
pub(crate) fn find(domain: &str, op_type: &str) -> Option<(&'static str, Translation)> {
    type Ops = HashMap<&'static str, Translation>;
    static BY_DOMAIN: LazyLock<HashMap<&str, Ops>> = LazyLock::new(|| {
        let ops_of = |domain: &Domain| domain.families.concat().into_iter().collect();
        DOMAINS.iter().map(|own| (own.name, ops_of(own))).collect()
    });
    let (name, translation) = BY_DOMAIN.get(domain)?.get_key_value(op_type)?;
    Some((name, *translation))
}

/// Refuses a version of a domain in which an op could mean something else.
pub(crate) fn check_opset(domain: &str, opset: Option<i64>) -> Result<i64> {
    // ONNX Runtime's optimiser can leave out the only version that its domain has.
    let opset = opset.or((domain == "com.microsoft").then_some(1));
    let opset = opset.ok_or_else(|| {
        let domain = Quoted(domain);
        error!(InvalidFile, "the model gives no opset for {domain}")
    })?;
    for Domain { opsets, .. } in DOMAINS.iter().filter(|own| own.name == domain) {
        ensure!(
            opsets.contains(&opset),
            Unsupported,
            "opset {opset} is outside {} to {}",
            opsets.start(),
            opsets.end()
        );
    }
    Ok(opset)
}

/// Any other op would see the bytes that hold them.
pub(crate) fn takes_four_bit_integers(op_type: &str) -> bool {
    [
        "Cast",
        "DequantizeLinear",
        "GatherBlockQuantized",
        "QuantizeLinear",
    ]
    .contains(&op_type)
}
