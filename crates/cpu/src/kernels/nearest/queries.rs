//! Copies the queries into the form in which rows are scored against them.

use tenside_core::error::Result;
use tenside_core::kernel::{Metric, Nearest};

use super::micro::MIN_WIDTH;
use crate::runtime::context::{Context, Scratch};
use crate::runtime::tiling::lines_per_tile;
use crate::simd::lanes::fold;

/// Each query starts on a cache line and is padded with zeros. For the cosine it has a norm of 1,
/// unless it is zero.
pub(super) struct Queries<'a> {
    values: &'a [f32],
    stride: usize,
}

pub(super) fn count(kernel: &Nearest) -> usize {
    kernel.queries.size_from_end(1)
}

pub(super) fn width(kernel: &Nearest) -> usize {
    kernel.queries.size_from_end(0)
}

/// The length of a padded query or row.
pub(super) fn stride(kernel: &Nearest) -> usize {
    width(kernel).next_multiple_of(MIN_WIDTH)
}

pub(super) fn scratch(kernel: &Nearest) -> usize {
    count(kernel) * stride(kernel) * size_of::<f32>()
}

/// Allocates the storage that [`Queries::new`] needs.
pub(super) fn allocate<'c>(cx: &'c Context<'_>, kernel: &Nearest) -> Result<Scratch<'c, f32>> {
    cx.scratch(count(kernel) * stride(kernel))
}

/// The Euclidean norm, which neither overflows nor underflows.
#[inline(always)]
pub(super) fn norm(values: &[f32]) -> f64 {
    fold(values, 0.0, |x| f64::from(x) * f64::from(x), |a, b| a + b).sqrt()
}

impl<'a> Queries<'a> {
    pub(super) fn new(cx: &Context<'_>, kernel: &Nearest, storage: &'a mut [f32]) -> Result<Self> {
        let width = width(kernel);
        let stride = stride(kernel);
        let reader = cx.reader(&kernel.queries);
        let group = lines_per_tile(stride);
        let stage = |(): &mut (), tile: usize, queries: &mut [f32]| {
            for (query, nth) in queries.chunks_mut(stride).zip(tile * group..) {
                let (query, padding) = query.split_at_mut(width);
                reader.load(nth * width, query);
                padding.fill(0.0);
                if kernel.metric == Metric::Cosine {
                    let scale = norm(query).max(f64::MIN_POSITIVE).recip();
                    for value in query {
                        *value = (f64::from(*value) * scale) as f32;
                    }
                }
            }
            Ok(())
        };
        cx.chunks_with(storage, group * stride, || Ok(()), stage)?;
        Ok(Self {
            values: storage,
            stride,
        })
    }

    #[inline(always)]
    pub(super) fn get(&self, query: usize) -> &'a [f32] {
        &self.values[query * self.stride..][..self.stride]
    }
}
