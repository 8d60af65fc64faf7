//! Applies an activation to an f32 tensor that is far larger than the cache.
//!
//! An activation takes about as long to compute as its input takes to arrive. So the two overlap
//! only if the loop itself prefetches, a few cache lines at a time.

use tenside_core::kernel::{Compute, Map, Node, UnaryFn};
use tenside_core::tensor::DType;

use crate::simd::isa::{Isa, vectorized};
use crate::simd::math;
use crate::simd::prefetch::PrefetchAddress;

const BLOCK_LEN: usize = 64;
const LOOKAHEAD_BYTES: usize = 8 << 10;

#[derive(Clone, Copy)]
pub(super) struct Activation(UnaryFn);

impl Activation {
    /// The map's function, if it is nothing but an activation of contiguous f32.
    pub(super) fn of(map: &Map) -> Option<Self> {
        use UnaryFn::{Gelu, GeluTanh, Sigmoid, Silu};

        let [
            Node::Input(0),
            Node::Unary(function @ (Gelu | GeluTanh | Sigmoid | Silu), 0),
        ] = map.expr[..]
        else {
            return None;
        };
        let input = &map.inputs[0];
        let is_plain = input.dtype == DType::F32 && input.layout.is_contiguous();
        (is_plain && map.compute == Compute::F32).then_some(Self(function))
    }

    #[allow(clippy::needless_range_loop)]
    pub(super) fn apply(self, isa: Isa, x: &[f32], out: &mut [f32]) {
        macro_rules! each {
            ($function:ident) => {
                vectorized!(isa, |simd| {
                    let (blocks, rest) = x.as_chunks::<BLOCK_LEN>();
                    let (out_blocks, out_rest) = out.as_chunks_mut::<BLOCK_LEN>();
                    for (block, out) in blocks.iter().zip(out_blocks) {
                        let start = PrefetchAddress::new(block.as_ptr().cast());
                        for line in 0..size_of_val(block) / 64 {
                            start.skip_bytes(LOOKAHEAD_BYTES + 64 * line).prefetch();
                        }
                        for nth in 0..BLOCK_LEN {
                            out[nth] = math::$function(simd, block[nth]);
                        }
                    }
                    for (out, &x) in out_rest.iter_mut().zip(rest) {
                        *out = math::$function(simd, x);
                    }
                })
            };
        }
        match self.0 {
            UnaryFn::Gelu => each!(gelu),
            UnaryFn::GeluTanh => each!(gelu_tanh),
            UnaryFn::Sigmoid => each!(sigmoid),
            _ => each!(silu),
        }
    }
}
