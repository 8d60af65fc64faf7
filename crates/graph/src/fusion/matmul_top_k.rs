//! A `top_k` after a matmul joins its epilogue, so that the scores are never stored.

use tenside_core::kernel::{Fusion, Kernel, Operand, Sort};
use tenside_core::tensor::DType;

use super::Rule;
use super::epilogue_map::has_f32_sums;

/// The most elements that a fused sort keeps of a line.
const MAX_KEPT: usize = 4096;
/// Fusing pays if a line is this many times longer than what is kept of it.
const MIN_LINE_RATIO: usize = 32;

pub(super) const RULE: Rule = Rule {
    fusion: Fusion::MatmulTopK,
    matches: |producer, consumer| match (producer, consumer) {
        (Kernel::Matmul(matmul), Kernel::Sort(sort)) => {
            has_f32_sums(matmul)
                && (producer.epilogue()).is_none_or(|epilogue| epilogue.top_k.is_none())
                && keeps_few(producer.outputs()[0], sort)
        }
        _ => false,
    },
    pays: |_, _| true,
    apply: |producer, consumer| match (producer, consumer) {
        (Kernel::Matmul(mut matmul), Kernel::Sort(sort)) => {
            matmul.epilogue.get_or_insert_default().top_k = Some(*sort);
            Kernel::Matmul(matmul)
        }
        _ => unreachable!("the rule matched"),
    },
};

fn keeps_few(scores: &Operand, sort: &Sort) -> bool {
    let len = sort.input.size_from_end(0);
    sort.input.slot == scores.slot
        && scores.dtype == DType::F32
        && u32::try_from(len).is_ok()
        && (1..=MAX_KEPT.min(len / MIN_LINE_RATIO)).contains(&sort.kept())
}
