//! The ways in which kernels can be fused, so that intermediate results are never stored.
//!
//! A fused kernel rounds at the same points as its parts would, so it gives the same bits.

use super::{Map, Operand, Slot, Sort};

/// The most nodes in a fused map. It keeps the expression's registers in the L1 cache.
pub const MAX_FUSED_NODES: usize = 16;

/// A backend gets only the fusions that it [accepts](crate::backend::Backend::accepts).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fusion {
    /// Two maps become one with a longer expression.
    MapChain,
    /// A map joins a matmul's epilogue.
    MatmulMap,
    /// A sort that keeps few elements joins a matmul's epilogue.
    MatmulTopK,
    /// A map joins a convolution's epilogue.
    ConvMap,
    /// Packed convolutions become one chain.
    ConvChain,
}

/// What a matmul or a convolution does with its f32 results while they are in cache: a map, a sort
/// that keeps few of them, or both in that order.
///
/// Each part reads the whole output of the part before it, in order. Only the last part's outputs
/// have buffers.
#[derive(Debug, Default)]
pub struct Epilogue {
    pub map: Option<Map>,
    pub top_k: Option<Sort>,
}

impl Epilogue {
    /// The operands that the epilogue reads from memory. `sums` is the output slot of its kernel.
    pub(super) fn inputs(&self, sums: Slot) -> impl Iterator<Item = &Operand> {
        let of_map = self.map.iter().flat_map(|map| &map.inputs);
        let mask = self.top_k.iter().flat_map(|sort| &sort.mask);
        of_map.filter(move |input| input.slot != sums).chain(mask)
    }

    pub(super) fn outputs(&self) -> impl Iterator<Item = &Operand> {
        let of_map = self.map.iter().filter(|_| self.top_k.is_none());
        let of_sort = self.top_k.iter();
        let of_sort = of_sort.flat_map(|sort| sort.values.iter().chain(&sort.indices));
        of_map.map(|map| &map.output).chain(of_sort)
    }
}
