//! Attention with an online softmax, so that only one block of scores exists at a time.
//!
//! Each vector lane holds one query. So keys and values are read without being packed, and the
//! softmax never works across lanes.
//!
//! A hidden key has the weight 0, but 0 times a NaN or an infinity is NaN. So a tile whose results
//! are not all finite is computed again, with such values kept out of the matrix product.

use std::ops::Range;

use tenside_core::error::Result;
use tenside_core::kernel::{Attention, Operand};
use tenside_core::tensor::DType;

use crate::Cpu;
use crate::kernels::matmul::{MatrixStack, MicroKernel, Rows, Sums};
use crate::operands::flat::Writer;
use crate::runtime::context::Context;
use crate::runtime::tiling::{piece, pieces};
use crate::simd::isa::vectorized;
use crate::simd::lanes;
use crate::simd::number::with_float;
use crate::simd::real::Real;
use crate::simd::transpose::transpose;

/// How many keys are scored at a time.
const KEY_BLOCK_LEN: usize = 96;
/// A tile has at most this many queries.
const MAX_TILE_QUERIES: usize = 64;

#[derive(Clone, Copy)]
struct AttentionTiling {
    heads: usize,
    queries: usize,
    keys: usize,
    size: usize,
    value_size: usize,
    lanes: usize,
    /// How many queries a tile has, rounded up to whole vectors.
    width: usize,
}

impl AttentionTiling {
    fn new<T>(micro: &dyn MicroKernel<T>, attention: &Attention) -> Self {
        let output = &attention.output;
        let geometry = micro.geometry();
        let queries = output.size_from_end(1);
        Self {
            heads: output.shape()[..output.rank() - 2].iter().product(),
            queries,
            keys: attention.key.size_from_end(1),
            size: attention.key.size_from_end(0),
            value_size: output.size_from_end(0),
            lanes: geometry.lanes,
            width: queries
                .next_multiple_of(geometry.lanes)
                .min(geometry.panel.min(MAX_TILE_QUERIES)),
        }
    }

    fn tiles(&self) -> usize {
        self.heads * self.queries.div_ceil(self.width)
    }

    /// The length of each of the [`TileBuffers`]. All but the last are whole vectors.
    fn buffer_lens(&self) -> [usize; 5] {
        let block = self.keys.min(KEY_BLOCK_LEN);
        let longest = self.size.max(self.value_size);
        let by_query =
            [self.size, block, block, self.value_size].map(|rows| rows.saturating_mul(self.width));
        let [queries, scores, mask, results] = by_query;
        [
            queries,
            scores,
            mask,
            results,
            block.max(self.width).saturating_mul(longest),
        ]
    }

    fn scratch_len(&self) -> usize {
        self.buffer_lens()
            .into_iter()
            .fold(0, usize::saturating_add)
    }
}

/// A thread's scratch space. Each buffer but `spare` is a matrix with a column for each query.
struct TileBuffers<'s, T> {
    queries: &'s mut [T],
    scores: &'s mut [T],
    mask: &'s mut [T],
    results: &'s mut [T],
    spare: &'s mut [T],
}

impl<'s, T> TileBuffers<'s, T> {
    fn new(tiling: &AttentionTiling, mut all: &'s mut [T]) -> Self {
        let take = |len| {
            all.split_off_mut(..len)
                .expect("the space was sized by the same tiling")
        };
        let [queries, scores, mask, results, spare] = tiling.buffer_lens().map(take);
        Self {
            queries,
            scores,
            mask,
            results,
            spare,
        }
    }
}

pub(crate) fn scratch(cpu: &Cpu, attention: &Attention) -> usize {
    with_float!(attention.query.dtype, |T| {
        let tiling = AttentionTiling::new::<T>(&cpu.isa, attention);
        tiling
            .scratch_len()
            .saturating_mul(cpu.workers(tiling.tiles()) * size_of::<T>())
    })
}

pub(crate) fn run(cx: &Context<'_>, attention: &Attention) -> Result<()> {
    with_float!(attention.query.dtype, |T| run_in::<T>(
        cx,
        &cx.isa(),
        attention
    ))
}

fn run_in<T: Real>(
    cx: &Context<'_>,
    micro: &dyn MicroKernel<T>,
    attention: &Attention,
) -> Result<()> {
    let stack = |x: &Operand| MatrixStack::new(cx.source(x), &x.layout);
    let run = AttentionRun {
        cx,
        micro,
        attention,
        tiling: AttentionTiling::new(micro, attention),
        queries: stack(&attention.query).transposed(),
        keys: stack(&attention.key),
        values: stack(&attention.value),
        mask: attention.mask.as_ref().map(|mask| stack(mask).transposed()),
        output: cx.writer(&attention.output),
    };
    let tiling = &run.tiling;
    let blocks = tiling.queries.div_ceil(tiling.width);
    cx.tiles_with(
        tiling.tiles(),
        || cx.scratch::<T>(tiling.scratch_len()),
        |space, tile| {
            // With a causal mask the last queries take longest, so their tiles start first.
            let queries = piece(tiling.queries, tiling.width, blocks - 1 - tile % blocks);
            run.attend(tile / blocks, queries, TileBuffers::new(tiling, space))
        },
    )
}

struct AttentionRun<'a, T> {
    cx: &'a Context<'a>,
    micro: &'a dyn MicroKernel<T>,
    attention: &'a Attention,
    tiling: AttentionTiling,
    queries: MatrixStack<'a>,
    keys: MatrixStack<'a>,
    values: MatrixStack<'a>,
    mask: Option<MatrixStack<'a>>,
    output: Writer<'a>,
}

/// For each query: its largest score so far, and the sum of its weights relative to that.
struct RunningSoftmax<T> {
    largest: [T; MAX_TILE_QUERIES],
    total: [T; MAX_TILE_QUERIES],
}

/// How values that are not finite reach the results.
#[derive(Clone, Copy, PartialEq)]
enum NonFinite {
    /// Through the product, like any other value.
    Multiplied,
    /// One at a time, and only for the queries that see them.
    AddedSeparately,
}

impl<T: Real> AttentionRun<'_, T> {
    fn attend(
        &self,
        head: usize,
        queries: Range<usize>,
        mut buffers: TileBuffers<'_, T>,
    ) -> Result<()> {
        let value_size = self.tiling.value_size;
        let width = queries.len().next_multiple_of(self.tiling.lanes);
        let hides_keys = self.mask.is_some() || self.attention.causal_offset.is_some();
        self.fill_results(head, &queries, &mut buffers, NonFinite::Multiplied)?;
        if hides_keys && !self.are_finite(&buffers.results[..value_size * width]) {
            self.fill_results(head, &queries, &mut buffers, NonFinite::AddedSeparately)?;
        }

        let rows = &mut buffers.spare[..queries.len() * value_size];
        transpose(
            self.cx.isa(),
            [value_size, queries.len()],
            buffers.results,
            width,
            rows,
            value_size,
        );
        // SAFETY: these queries of this head belong to one tile.
        unsafe {
            self.output.store(
                (head * self.tiling.queries + queries.start) * value_size,
                rows,
            )
        };
        Ok(())
    }

    fn fill_results(
        &self,
        head: usize,
        queries: &Range<usize>,
        buffers: &mut TileBuffers<'_, T>,
        non_finite: NonFinite,
    ) -> Result<()> {
        let AttentionTiling {
            size, value_size, ..
        } = self.tiling;
        let attention = self.attention;
        let width = queries.len().next_multiple_of(self.tiling.lanes);
        let key_head = head / (attention.query.size_from_end(2) / attention.key.size_from_end(2));
        let keys = self.keys.get(key_head);
        let values = self.values.get(key_head);
        let visible = attention.causal_offset.map_or(self.tiling.keys, |offset| {
            queries
                .end
                .saturating_add_signed(offset)
                .min(self.tiling.keys)
        });

        let results = &mut buffers.results[..value_size * width];
        results.fill(T::ZERO);
        if queries.len() < width {
            buffers.queries.fill(T::ZERO);
            buffers.mask.fill(T::ZERO);
        }
        self.queries
            .get(head)
            .load(0..size, queries.clone(), buffers.queries, width);
        let mut running = RunningSoftmax {
            largest: [T::neg_infinity(); MAX_TILE_QUERIES],
            total: [T::ZERO; MAX_TILE_QUERIES],
        };
        for (nth, block) in pieces(0..visible, KEY_BLOCK_LEN).enumerate() {
            if nth % 8 == 7 {
                self.cx.check_cancel()?;
            }
            let scores = &mut buffers.scores[..block.len() * width];
            let sums = Sums {
                data: scores,
                rows: block.len(),
                columns: width,
                stride: width,
                add: false,
            };
            let some_keys = keys.read(block.clone(), 0..size, buffers.spare);
            self.micro
                .multiply(some_keys, buffers.queries, size, sums, None);
            if let Some(mask) = &self.mask {
                mask.get(head)
                    .load(block.clone(), queries.clone(), buffers.mask, width);
            }
            self.scale_and_mask(scores, buffers.mask);
            if let Some(offset) = attention.causal_offset {
                for (key, scores) in block.clone().zip(scores.chunks_mut(width)) {
                    let hidden_lanes = key as isize - offset - queries.start as isize;
                    scores[..hidden_lanes.clamp(0, width as isize) as usize]
                        .fill(T::neg_infinity());
                }
            }
            self.update_softmax(scores, width, &mut running, results);
            let some_values = if non_finite == NonFinite::AddedSeparately {
                let staged = &mut buffers.spare[..block.len() * value_size];
                values.load(block.clone(), 0..value_size, staged, value_size);
                for (nth, row) in staged.chunks_mut(value_size).enumerate() {
                    let mask = &buffers.mask[nth * width..][..width];
                    let seeing = self.lanes_seeing(block.start + nth, queries, mask);
                    self.add_non_finite(row, seeing, &scores[nth * width..][..width], results);
                }
                Rows::dense(staged, value_size)
            } else {
                values.read(block.clone(), 0..value_size, buffers.spare)
            };
            let sums = Sums {
                data: results,
                rows: value_size,
                columns: width,
                stride: width,
                add: true,
            };
            self.micro
                .multiply(some_values.transposed(), scores, block.len(), sums, None);
        }

        let inverses = running.total.map(|total| {
            if total == T::ZERO {
                total
            } else {
                total.recip()
            }
        });
        self.rescale(results, &inverses[..width]);
        Ok(())
    }

    fn are_finite(&self, values: &[T]) -> bool {
        // `x * 0` is NaN if `x` is NaN or infinite, and else 0.
        let total = vectorized!(self.cx.isa(), |_| lanes::fold(
            values,
            T::ZERO,
            |x| x * T::ZERO,
            T::plus
        ));
        total == T::ZERO
    }

    /// The lanes of the queries that see a key. `mask` is that key's row of the mask, if any.
    fn lanes_seeing(
        &self,
        key: usize,
        queries: &Range<usize>,
        mask: &[T],
    ) -> impl Iterator<Item = usize> {
        let first = self.attention.causal_offset.map_or(0, |offset| {
            (key as isize - offset - queries.start as isize).max(0) as usize
        });
        let hidden_value = self.attention.mask.as_ref().map(|mask| match mask.dtype {
            DType::Bool => T::ZERO,
            _ => T::neg_infinity(),
        });
        (first..queries.len()).filter(move |&lane| Some(mask[lane]) != hidden_value)
    }

    /// Adds the non-finite elements of one value row to the results of the queries that see it, and
    /// replaces those elements with zeros.
    fn add_non_finite(
        &self,
        value: &mut [T],
        seeing: impl Iterator<Item = usize>,
        weights: &[T],
        results: &mut [T],
    ) {
        if self.are_finite(value) {
            return;
        }
        for lane in seeing {
            let results = results[lane..].iter_mut().step_by(weights.len());
            for (result, &element) in results.zip(&*value) {
                if !element.is_finite() {
                    *result = *result + weights[lane] * element;
                }
            }
        }
        for element in value.iter_mut().filter(|element| !element.is_finite()) {
            *element = T::ZERO;
        }
    }

    fn scale_and_mask(&self, scores: &mut [T], mask: &[T]) {
        let scale = T::from_f64(self.attention.scale);
        let dtype = self.attention.mask.as_ref().map(|mask| mask.dtype);
        vectorized!(self.cx.isa(), |_| {
            let pairs = scores.iter_mut().zip(mask);
            match dtype {
                None => {
                    for (score, _) in pairs {
                        *score = *score * scale
                    }
                }
                Some(DType::Bool) => {
                    for (score, &visible) in pairs {
                        *score = if visible == T::ZERO {
                            T::neg_infinity()
                        } else {
                            *score * scale
                        };
                    }
                }
                Some(_) => {
                    for (score, &addend) in pairs {
                        // The sum would be NaN for a hidden score of NaN or infinity.
                        let sum = *score * scale + addend;
                        *score = if addend == T::neg_infinity() {
                            addend
                        } else {
                            sum
                        };
                    }
                }
            }
        });
    }

    /// Turns a block of scores into softmax weights, and rescales the earlier totals and results to
    /// the new largest score.
    fn update_softmax(
        &self,
        scores: &mut [T],
        width: usize,
        running: &mut RunningSoftmax<T>,
        results: &mut [T],
    ) {
        let mut shifts = [T::ZERO; MAX_TILE_QUERIES];
        let mut corrections = [T::ZERO; MAX_TILE_QUERIES];
        let mut largest = running.largest;
        vectorized!(self.cx.isa(), |simd| {
            for scores in scores.chunks_exact(width) {
                for (largest, &score) in largest.iter_mut().zip(scores) {
                    *largest = largest.max_ignoring_nan(score);
                }
            }
            for lane in 0..width.min(MAX_TILE_QUERIES) {
                shifts[lane] = if largest[lane] == T::neg_infinity() {
                    T::ZERO
                } else {
                    largest[lane]
                };
                corrections[lane] = (running.largest[lane] - shifts[lane]).exp_in(simd);
            }
            let mut totals = [T::ZERO; MAX_TILE_QUERIES];
            for scores in scores.chunks_exact_mut(width) {
                for (score, &shift) in scores.iter_mut().zip(&shifts) {
                    *score = *score - shift;
                }
            }
            for score in scores.iter_mut() {
                *score = score.exp_in(simd);
            }
            for weights in scores.chunks_exact(width) {
                for (total, &weight) in totals.iter_mut().zip(weights) {
                    *total = *total + weight;
                }
            }
            for lane in 0..MAX_TILE_QUERIES {
                running.total[lane] = running.total[lane] * corrections[lane] + totals[lane];
            }
        });
        running.largest = largest;
        self.rescale(results, &corrections[..width]);
    }

    fn rescale(&self, results: &mut [T], factors: &[T]) {
        vectorized!(self.cx.isa(), |_| {
            for results in results.chunks_exact_mut(factors.len()) {
                for (result, &factor) in results.iter_mut().zip(factors) {
                    *result = *result * factor;
                }
            }
        });
    }
}

#[cfg(test)]
mod tests;
