//! Attention with an online softmax, so that only one block of scores exists at a time.
//!
//! Each vector lane holds one query. So the softmax never works across lanes, and keys and values
//! need no packing. They are still copied where several tiles read them, because rows that lie far
//! apart compete for the same few sets of the cache.
//!
//! A hidden key has the weight 0, but 0 times a NaN or an infinity is NaN. So a tile whose results
//! are not all finite is computed again, with such values kept out of the matrix product.

mod mask;
mod segments;
mod softmax;

use std::ops::Range;

use tenside_core::error::Result;
use tenside_core::kernel::{Attention, Operand};
use tenside_core::tensor::DType;

use self::mask::Mask;
use self::softmax::RunningSoftmax;
use crate::Cpu;
use crate::kernels::matmul::{MatrixStack, MicroKernel, Rows, Sums};
use crate::operands::flat::Writer;
use crate::runtime::context::Context;
use crate::runtime::tiling::pieces;
use crate::simd::isa::vectorized;
use crate::simd::number::with_float;
use crate::simd::real::Real;
use crate::simd::transpose::transpose;
use crate::simd::{lanes, math};

/// How many keys are scored at a time.
const KEY_BLOCK_LEN: usize = 96;
/// A tile has at most this many queries.
const MAX_TILE_QUERIES: usize = 64;
/// A head's keys and values are copied only if they take at most this much, and so stay in cache.
const MAX_COPY_BYTES: usize = 512 << 10;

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
    /// Whether a thread copies the keys and values of the head that it works on.
    copies_heads: bool,
}

impl AttentionTiling {
    fn new<T>(micro: &dyn MicroKernel<T>, attention: &Attention) -> Self {
        let output = &attention.output;
        let geometry = micro.geometry();
        let queries = output.size_from_end(1);
        let keys = attention.key.size_from_end(1);
        let size = attention.key.size_from_end(0);
        let value_size = output.size_from_end(0);
        let width = queries
            .next_multiple_of(geometry.lanes)
            .min(geometry.panel.min(MAX_TILE_QUERIES));
        let head_len = keys
            .max(KEY_BLOCK_LEN)
            .saturating_mul(size.saturating_add(value_size));
        Self {
            heads: output.shape()[..output.rank() - 2].iter().product(),
            queries,
            keys,
            size,
            value_size,
            lanes: geometry.lanes,
            width,
            copies_heads: queries > width && head_len <= MAX_COPY_BYTES / size_of::<T>(),
        }
    }

    fn tiles(&self) -> usize {
        self.heads * self.queries.div_ceil(self.width)
    }

    /// The queries of a head's `nth` tile. The vectors are shared out evenly, since a narrow tile
    /// is slow.
    fn queries_of(&self, nth: usize) -> Range<usize> {
        let vectors = self.queries.div_ceil(self.lanes);
        let tiles = self.queries.div_ceil(self.width);
        let start = |nth: usize| (nth * (vectors / tiles) + nth.min(vectors % tiles)) * self.lanes;
        start(nth)..start(nth + 1).min(self.queries)
    }

    /// The length of each of the [`TileBuffers`]. The first four are whole vectors.
    fn buffer_lens(&self) -> [usize; 7] {
        let block = self.keys.min(KEY_BLOCK_LEN);
        let longest = self.size.max(self.value_size);
        let by_query =
            [self.size, block, block, self.value_size].map(|rows| rows.saturating_mul(self.width));
        let [queries, scores, mask, results] = by_query;
        let copied = match self.copies_heads {
            true => self.keys.next_multiple_of(KEY_BLOCK_LEN),
            false => 0,
        };
        [
            queries,
            scores,
            mask,
            results,
            copied * self.size,
            copied * self.value_size,
            block.max(self.width).saturating_mul(longest),
        ]
    }

    fn scratch_len(&self) -> usize {
        self.buffer_lens()
            .into_iter()
            .fold(0, usize::saturating_add)
    }
}

/// A thread's scratch space. Each of the first four buffers is a matrix with a column for each query.
struct TileBuffers<'s, T> {
    queries: &'s mut [T],
    scores: &'s mut [T],
    mask: &'s mut [T],
    results: &'s mut [T],
    keys: &'s mut [T],
    /// Each block of values is transposed, to rows of [`KEY_BLOCK_LEN`].
    values: &'s mut [T],
    spare: &'s mut [T],
}

impl<'s, T> TileBuffers<'s, T> {
    fn new(tiling: &AttentionTiling, mut all: &'s mut [T]) -> Self {
        let take = |len| {
            all.split_off_mut(..len)
                .expect("the space was sized by the same tiling")
        };
        let [queries, scores, mask, results, keys, values, spare] = tiling.buffer_lens().map(take);
        Self {
            queries,
            scores,
            mask,
            results,
            keys,
            values,
            spare,
        }
    }
}

pub(crate) fn scratch(cpu: &Cpu, attention: &Attention) -> usize {
    with_float!(attention.query.dtype, |T| {
        let tiling = AttentionTiling::new::<T>(&cpu.isa, attention);
        if attention.segments.is_some() {
            return segments::scratch_len::<T>(&tiling) * cpu.threads * size_of::<T>();
        }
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
    if let Some(offsets) = &attention.segments {
        return segments::run(cx, micro, attention, offsets);
    }
    let run = AttentionRun::new(cx, micro, attention)?;
    let tiling = &run.tiling;
    cx.tiles_with(
        tiling.tiles(),
        || Ok((cx.scratch::<T>(tiling.scratch_len())?, None)),
        |(space, copied_head), tile| run.run_tile(tile, space, copied_head),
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
    mask: Mask<'a>,
    output: Writer<'a>,
}

/// How values that are not finite reach the results.
#[derive(Clone, Copy, PartialEq)]
enum NonFinite {
    /// Through the product, like any other value.
    Multiplied,
    /// One at a time, and only for the queries that see them.
    AddedSeparately,
}

impl<'a, T: Real> AttentionRun<'a, T> {
    fn new(
        cx: &'a Context<'a>,
        micro: &'a dyn MicroKernel<T>,
        attention: &'a Attention,
    ) -> Result<Self> {
        let stack = |x: &Operand| MatrixStack::new(cx.source(x), &x.layout);
        Ok(Self {
            cx,
            micro,
            attention,
            tiling: AttentionTiling::new(micro, attention),
            queries: stack(&attention.query).transposed(),
            keys: stack(&attention.key),
            values: stack(&attention.value),
            mask: Mask::new(cx, attention.mask.as_ref())?,
            output: cx.writer(&attention.output),
        })
    }

    /// `copied_head` is the key head that `space` has a copy of.
    fn run_tile(
        &self,
        tile: usize,
        space: &mut [T],
        copied_head: &mut Option<usize>,
    ) -> Result<()> {
        let tiling = &self.tiling;
        let blocks = tiling.queries.div_ceil(tiling.width);
        let head = tile / blocks;
        let mut buffers = TileBuffers::new(tiling, space);
        let key_head = self.key_head(head);
        if tiling.copies_heads && copied_head.replace(key_head) != Some(key_head) {
            self.copy_head(key_head, &mut buffers);
        }
        // With a causal mask the last queries take longest, so their tiles start first.
        self.attend(head, tiling.queries_of(blocks - 1 - tile % blocks), buffers)
    }

    fn key_head(&self, head: usize) -> usize {
        head / (self.attention.query.size_from_end(2) / self.attention.key.size_from_end(2))
    }

    /// How many keys a causal mask leaves to the first `queries` queries.
    fn visible_keys(&self, queries: usize) -> usize {
        let keys = self.tiling.keys;
        let offset = self.attention.causal_offset;
        offset.map_or(keys, |offset| {
            queries.saturating_add_signed(offset).min(keys)
        })
    }

    fn copy_head(&self, key_head: usize, buffers: &mut TileBuffers<'_, T>) {
        let AttentionTiling {
            size, value_size, ..
        } = self.tiling;
        let visible = self.visible_keys(self.tiling.queries);
        self.keys
            .get(key_head)
            .load(0..visible, 0..size, buffers.keys, size);
        let values = self.values.clone().transposed().get(key_head);
        for block in pieces(0..visible, KEY_BLOCK_LEN) {
            let to = &mut buffers.values[block.start * value_size..];
            values.load(0..value_size, block, to, KEY_BLOCK_LEN);
        }
    }

    fn attend(
        &self,
        head: usize,
        queries: Range<usize>,
        mut buffers: TileBuffers<'_, T>,
    ) -> Result<()> {
        let value_size = self.tiling.value_size;
        let width = queries.len().next_multiple_of(self.tiling.lanes);
        let hides_keys = self.attention.mask.is_some() || self.attention.causal_offset.is_some();
        let first = (head * self.tiling.queries + queries.start) * value_size;
        self.prefetch_output(first, queries.len());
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
        unsafe { self.output.store(first, rows) };
        Ok(())
    }

    /// Hints that these rows will be written. They lie too far apart for the hardware to foresee.
    fn prefetch_output(&self, first: usize, rows: usize) {
        let output = &self.attention.output;
        let stride = output.layout.strides()[output.rank() - 2] as usize;
        let bytes = self.output.element_bytes();
        let mut row = self.output.prefetch_address(first);
        for _ in 0..rows {
            for line in 0..(self.tiling.value_size * bytes).div_ceil(64) {
                row.skip_bytes(64 * line).prefetch();
            }
            row = row.skip_bytes(stride.wrapping_mul(bytes));
        }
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
        let key_head = self.key_head(head);
        let keys = self.keys.get(key_head);
        let values = self.values.get(key_head);
        let visible = self.visible_keys(queries.end);

        let results = &mut buffers.results[..value_size * width];
        if queries.len() < width {
            buffers.queries.fill(T::ZERO);
            if let Mask::ByQuery(_) = self.mask {
                buffers.mask.fill(T::ZERO);
            }
        }
        self.queries
            .get(head)
            .load(0..size, queries.clone(), buffers.queries, width);
        let mut running = RunningSoftmax::new(self.cx.isa(), width);
        let mut has_results = false;
        let mut addends = [T::ZERO; KEY_BLOCK_LEN];
        for (nth, block) in pieces(0..visible, KEY_BLOCK_LEN).enumerate() {
            if nth % 8 == 7 {
                self.cx.check_cancel()?;
            }
            let block = self.load_addends(head, block, &mut addends);
            if block.is_empty() {
                continue;
            }
            let scores = &mut buffers.scores[..block.len() * width];
            let sums = Sums {
                data: scores,
                rows: block.len(),
                columns: width,
                stride: width,
                add: false,
            };
            let some_keys = match self.tiling.copies_heads {
                true => Rows::dense(&buffers.keys[block.start * size..], size),
                false => keys.read(block.clone(), 0..size, buffers.spare),
            };
            self.micro
                .multiply(some_keys, buffers.queries, size, sums, None);
            let mut scale = T::from_f64(attention.scale);
            if let Mask::ByQuery(mask) = &self.mask {
                mask.get(head)
                    .load(block.clone(), queries.clone(), buffers.mask, width);
                self.scale_and_mask(scores, scale, buffers.mask);
                scale = T::ONE;
            }
            let mut largest = running.scale_scores(scores, scale, &addends);
            if self.first_lane_seeing(block.end - 1, queries) > 0 {
                for (key, scores) in block.clone().zip(scores.chunks_mut(width)) {
                    scores[..self.first_lane_seeing(key, queries).min(width)]
                        .fill(T::neg_infinity());
                }
                largest = running.scale_scores(scores, T::ONE, &[T::ZERO; KEY_BLOCK_LEN]);
            }
            running.add_block(
                scores,
                &largest,
                if has_results { results } else { &mut [] },
            );
            if non_finite == NonFinite::AddedSeparately && !has_results {
                results.fill(T::ZERO);
                has_results = true;
            }
            let some_values = if non_finite == NonFinite::AddedSeparately {
                let staged = &mut buffers.spare[..block.len() * value_size];
                values.load(block.clone(), 0..value_size, staged, value_size);
                for (nth, row) in staged.chunks_mut(value_size).enumerate() {
                    let mask = &buffers.mask[nth * width..][..width];
                    let seeing = self.lanes_seeing(block.start + nth, queries, addends[nth], mask);
                    self.add_non_finite(row, seeing, &scores[nth * width..][..width], results);
                }
                Rows::dense(staged, value_size).transposed()
            } else if self.tiling.copies_heads {
                Rows::dense(&buffers.values[block.start * value_size..], KEY_BLOCK_LEN)
            } else {
                values
                    .read(block.clone(), 0..value_size, buffers.spare)
                    .transposed()
            };
            let sums = Sums {
                data: results,
                rows: value_size,
                columns: width,
                stride: width,
                add: std::mem::replace(&mut has_results, true),
            };
            self.micro
                .multiply(some_values, scores, block.len(), sums, None);
        }

        match has_results {
            true => running.finish(results),
            false => results.fill(T::ZERO),
        }
        Ok(())
    }

    /// Loads what a mask by key adds to each key's scores. Returns the block without any hidden
    /// keys at its end.
    fn load_addends(&self, head: usize, block: Range<usize>, addends: &mut [T]) -> Range<usize> {
        let Mask::ByKey(mask) = &self.mask else {
            return block;
        };
        let addends = &mut addends[..block.len()];
        mask.get(head)
            .load(0..1, block.clone(), addends, block.len());
        if self.has_bool_mask() {
            for addend in addends.iter_mut() {
                *addend = if *addend == T::ZERO {
                    T::neg_infinity()
                } else {
                    T::ZERO
                };
            }
        }
        let last = addends.iter().rposition(|&x| x != T::neg_infinity());
        block.start..block.start + last.map_or(0, |last| last + 1)
    }

    fn has_bool_mask(&self) -> bool {
        self.attention
            .mask
            .as_ref()
            .is_some_and(|mask| mask.dtype == DType::Bool)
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

    /// How many of the queries a causal mask hides a key from.
    fn first_lane_seeing(&self, key: usize, queries: &Range<usize>) -> usize {
        self.attention.causal_offset.map_or(0, |offset| {
            (key as isize - offset - queries.start as isize).max(0) as usize
        })
    }

    /// The lanes of the queries that see a key, given its addend and its row of any mask by query.
    fn lanes_seeing(
        &self,
        key: usize,
        queries: &Range<usize>,
        addend: T,
        mask: &[T],
    ) -> impl Iterator<Item = usize> {
        let hidden_value = match self.mask {
            Mask::ByQuery(_) if self.has_bool_mask() => Some(T::ZERO),
            Mask::ByQuery(_) => Some(T::neg_infinity()),
            _ => None,
        };
        (self.first_lane_seeing(key, queries)..queries.len())
            .filter(move |&lane| addend != T::neg_infinity() && Some(mask[lane]) != hidden_value)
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

    fn scale_and_mask(&self, scores: &mut [T], scale: T, mask: &[T]) {
        let hidden = T::neg_infinity();
        let is_bool = self.has_bool_mask();
        vectorized!(self.cx.isa(), |simd| {
            let pairs = scores.iter_mut().zip(mask);
            if is_bool {
                for (score, &visible) in pairs {
                    *score = if visible == T::ZERO {
                        hidden
                    } else {
                        *score * scale
                    };
                }
            } else {
                for (score, &addend) in pairs {
                    // The sum would be NaN for a hidden score of NaN or infinity.
                    let sum = math::fma(simd, *score, scale, addend);
                    *score = if addend == hidden { addend } else { sum };
                }
            }
        });
    }
}

#[cfg(test)]
mod tests;
