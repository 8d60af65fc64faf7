//! Attention on texts that lie end to end. Each runs as a kernel of its own would.

use tenside_core::error::Result;
use tenside_core::kernel::{Attention, Operand};

use super::{AttentionRun, AttentionTiling, KEY_BLOCK_LEN, MAX_COPY_BYTES};
use crate::kernels::matmul::MicroKernel;
use crate::runtime::context::Context;
use crate::simd::real::Real;

/// Texts are shared out by heads until each thread has about this many parts.
const PARTS_PER_THREAD: usize = 8;

/// A thread's space for any one text. A text may have its heads copied even if the whole would not.
pub(super) fn scratch_len<T>(whole: &AttentionTiling) -> usize {
    let head_width = whole.size + whole.value_size;
    let copied = (whole.keys * head_width).min(MAX_COPY_BYTES / size_of::<T>());
    let uncopied = AttentionTiling {
        copies_heads: false,
        ..*whole
    };
    uncopied.scratch_len() + copied + KEY_BLOCK_LEN * head_width
}

pub(super) fn run<T: Real>(
    cx: &Context<'_>,
    micro: &dyn MicroKernel<T>,
    attention: &Attention,
    offsets: &Operand,
) -> Result<()> {
    let whole = AttentionTiling::new(micro, attention);
    let texts = offsets.count() - 1;
    let offsets = cx.reader(offsets);
    let parts = (PARTS_PER_THREAD * cx.cpu().threads)
        .div_ceil(texts)
        .min(whole.heads);
    cx.tiles_with(
        texts * parts,
        || cx.scratch::<T>(scratch_len::<T>(&whole)),
        |space, nth| {
            let mut bounds = [0i64; 2];
            offsets.load(nth / parts, &mut bounds);
            let [start, end] = bounds.map(|offset| offset as usize);
            assert!(
                start <= end && end <= whole.queries,
                "the offsets must rise"
            );
            if start == end {
                return Ok(());
            }
            let of_text = |x: &Operand| x.narrow(x.rank() - 2, start, end - start);
            let alone = Attention {
                query: of_text(&attention.query),
                key: of_text(&attention.key),
                value: of_text(&attention.value),
                output: of_text(&attention.output),
                mask: None,
                segments: None,
                ..*attention
            };
            let run = AttentionRun::new(cx, micro, &alone)?;
            let first_tile = |part: usize| part * run.tiling.tiles() / parts;
            let mut copied_head = None;
            for tile in first_tile(nth % parts)..first_tile(nth % parts + 1) {
                run.run_tile(tile, space, &mut copied_head)?;
            }
            Ok(())
        },
    )
}
