//! A map after a matmul or a convolution joins its epilogue, and sees each sum while it is in cache.

use tenside_core::kernel::{
    Compute, Epilogue, Fusion, Kernel, MAX_FUSED_NODES, Map, Matmul, Operand,
};
use tenside_core::tensor::DType;

use super::Rule;
use super::map_chain::{may_nest, nest};

pub(super) const MATMUL_RULE: Rule = Rule {
    fusion: Fusion::MatmulMap,
    matches: |producer, consumer| match (producer, consumer) {
        (Kernel::Matmul(matmul), Kernel::Map(map)) => {
            has_f32_sums(matmul) && may_append(producer.epilogue(), map)
        }
        _ => false,
    },
    pays: |_, _| true,
    apply,
};

pub(super) const CONV_RULE: Rule = Rule {
    fusion: Fusion::ConvMap,
    matches: |producer, consumer| match (producer, consumer) {
        (Kernel::Conv(conv), Kernel::Map(map)) => {
            conv.output.dtype == DType::F32 && may_append(producer.epilogue(), map)
        }
        (Kernel::IntegerConv(conv), Kernel::Map(map)) => {
            conv.output.dtype == DType::F32 && may_append(producer.epilogue(), map)
        }
        (Kernel::PackedConv(_), Kernel::Map(map)) => may_append(producer.epilogue(), map),
        _ => false,
    },
    pays: |_, _| true,
    apply,
};

/// Whether the sums are kept in f32, and would be stored without rounding.
pub(super) fn has_f32_sums(Matmul { a, output, .. }: &Matmul) -> bool {
    let is_narrow_float = |x: &Operand| x.dtype.is_float() && x.dtype != DType::F64;
    output.dtype == DType::F32 && is_narrow_float(a)
}

fn may_append(epilogue: Option<&Epilogue>, map: &Map) -> bool {
    match epilogue {
        None => map.compute == Compute::F32 && map.expr.len() <= MAX_FUSED_NODES,
        Some(Epilogue {
            map: Some(earlier),
            top_k: None,
        }) => may_nest(earlier, map),
        Some(_) => false,
    }
}

fn apply(mut producer: Kernel, consumer: Kernel) -> Kernel {
    let (epilogue, map) = match (&mut producer, consumer) {
        (Kernel::Matmul(matmul), Kernel::Map(map)) => (&mut matmul.epilogue, *map),
        (Kernel::Conv(conv), Kernel::Map(map)) => (&mut conv.epilogue, *map),
        (Kernel::IntegerConv(conv), Kernel::Map(map)) => (&mut conv.epilogue, *map),
        (Kernel::PackedConv(conv), Kernel::Map(map)) => (&mut conv.epilogue, *map),
        _ => unreachable!("the rule matched"),
    };
    let epilogue = epilogue.get_or_insert_default();
    epilogue.map = Some(match epilogue.map.take() {
        Some(earlier) => nest(earlier, map),
        None => map,
    });
    producer
}
