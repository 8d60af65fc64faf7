//! Attention with a running softmax, so that only a block of scores exists at a time.
//!
//! Queries lie side by side in the vector lanes. Keys and values are then read where they lie, and
//! the softmax never works across lanes.
//!
//! A hidden key has the weight 0, which does not cancel a value that is NaN or infinite. So a tile
//! whose results are not all finite is done again, with such values kept out of the product.

use std::ops::Range;

use tenside_core::error::Result;
use tenside_core::kernel::{Attention, Operand};
use tenside_core::tensor::DType;

use crate::Cpu;
use crate::kernels::matmul::{Micro, Rows, Stack, Sums};
use crate::operands::flat::Writer;
use crate::runtime::context::Context;
use crate::runtime::tiling::{piece, pieces};
use crate::simd::isa::vectorized;
use crate::simd::lanes;
use crate::simd::number::with_float;
use crate::simd::real::Real;
use crate::simd::transpose::transpose;

/// How many keys are scored at a time.
const KEYS: usize = 96;
/// The most queries in a tile.
const LANES: usize = 64;

#[derive(Clone, Copy)]
struct Plan {
    heads: usize,
    queries: usize,
    keys: usize,
    size: usize,
    value_size: usize,
    lanes: usize,
    /// Queries in a tile, in whole vectors.
    width: usize,
}

impl Plan {
    fn new<T>(micro: &dyn Micro<T>, attention: &Attention) -> Self {
        let (output, geometry) = (&attention.output, micro.geometry());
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
                .min(geometry.panel.min(LANES)),
        }
    }

    fn tiles(&self) -> usize {
        self.heads * self.queries.div_ceil(self.width)
    }

    /// The elements in each part of a [`Spaces`], in whole vectors.
    fn spaces(&self) -> [usize; 5] {
        let (block, longest) = (self.keys.min(KEYS), self.size.max(self.value_size));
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

    fn space(&self) -> usize {
        self.spaces().into_iter().fold(0, usize::saturating_add)
    }
}

/// All but the last have a column for each query.
struct Spaces<'s, T> {
    queries: &'s mut [T],
    scores: &'s mut [T],
    mask: &'s mut [T],
    results: &'s mut [T],
    spare: &'s mut [T],
}

impl<'s, T> Spaces<'s, T> {
    fn new(plan: &Plan, mut all: &'s mut [T]) -> Self {
        let take = |len| {
            all.split_off_mut(..len)
                .expect("the space was sized by the same plan")
        };
        let [queries, scores, mask, results, spare] = plan.spaces().map(take);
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
        let plan = Plan::new::<T>(&cpu.isa, attention);
        plan.space()
            .saturating_mul(cpu.workers(plan.tiles()) * size_of::<T>())
    })
}

pub(crate) fn run(cx: &Context<'_>, attention: &Attention) -> Result<()> {
    with_float!(attention.query.dtype, |T| run_in::<T>(
        cx,
        &cx.isa(),
        attention
    ))
}

fn run_in<T: Real>(cx: &Context<'_>, micro: &dyn Micro<T>, attention: &Attention) -> Result<()> {
    let stack = |x: &Operand| Stack::new(cx.source(x), &x.layout);
    let job = Job {
        cx,
        micro,
        attention,
        plan: Plan::new(micro, attention),
        queries: stack(&attention.query).transposed(),
        keys: stack(&attention.key),
        values: stack(&attention.value),
        mask: attention.mask.as_ref().map(|mask| stack(mask).transposed()),
        output: cx.writer(&attention.output),
    };
    let plan = &job.plan;
    let blocks = plan.queries.div_ceil(plan.width);
    cx.tiles_with(
        plan.tiles(),
        || cx.scratch::<T>(plan.space()),
        |space, tile| {
            // A causal head's last queries see the most keys, so they come first.
            let queries = piece(plan.queries, plan.width, blocks - 1 - tile % blocks);
            job.attend(tile / blocks, queries, Spaces::new(plan, space))
        },
    )
}

struct Job<'a, T> {
    cx: &'a Context<'a>,
    micro: &'a dyn Micro<T>,
    attention: &'a Attention,
    plan: Plan,
    queries: Stack<'a>,
    keys: Stack<'a>,
    values: Stack<'a>,
    mask: Option<Stack<'a>>,
    output: Writer<'a>,
}

/// For each query: its largest score so far, and the sum of its weights relative to that.
struct Running<T> {
    largest: [T; LANES],
    total: [T; LANES],
}

/// How values that are not finite reach the results.
#[derive(Clone, Copy, PartialEq)]
enum NonFinite {
    /// Through the product, like any other value.
    Multiplied,
    /// One at a time, and only for the queries that see them.
    Screened,
}

impl<T: Real> Job<'_, T> {
    fn attend(&self, head: usize, queries: Range<usize>, mut spaces: Spaces<'_, T>) -> Result<()> {
        let value_size = self.plan.value_size;
        let width = queries.len().next_multiple_of(self.plan.lanes);
        let hides_keys = self.mask.is_some() || self.attention.causal_offset.is_some();
        self.fill_results(head, &queries, &mut spaces, NonFinite::Multiplied)?;
        if hides_keys && !self.are_finite(&spaces.results[..value_size * width]) {
            self.fill_results(head, &queries, &mut spaces, NonFinite::Screened)?;
        }

        let rows = &mut spaces.spare[..queries.len() * value_size];
        transpose(
            self.cx.isa(),
            [value_size, queries.len()],
            spaces.results,
            width,
            rows,
            value_size,
        );
        // SAFETY: these queries of this head belong to one tile.
        unsafe {
            self.output.store(
                (head * self.plan.queries + queries.start) * value_size,
                rows,
            )
        };
        Ok(())
    }

    fn fill_results(
        &self,
        head: usize,
        queries: &Range<usize>,
        spaces: &mut Spaces<'_, T>,
        non_finite: NonFinite,
    ) -> Result<()> {
        let (
            Plan {
                size, value_size, ..
            },
            attention,
        ) = (self.plan, self.attention);
        let width = queries.len().next_multiple_of(self.plan.lanes);
        let key_head = head / (attention.query.size_from_end(2) / attention.key.size_from_end(2));
        let (keys, values) = (self.keys.get(key_head), self.values.get(key_head));
        let seen = attention.causal_offset.map_or(self.plan.keys, |offset| {
            queries
                .end
                .saturating_add_signed(offset)
                .min(self.plan.keys)
        });

        let results = &mut spaces.results[..value_size * width];
        results.fill(T::ZERO);
        if queries.len() < width {
            spaces.queries.fill(T::ZERO);
            spaces.mask.fill(T::ZERO);
        }
        self.queries
            .get(head)
            .load(0..size, queries.clone(), spaces.queries, width);
        let mut running = Running {
            largest: [T::neg_infinity(); LANES],
            total: [T::ZERO; LANES],
        };
        for (nth, block) in pieces(0..seen, KEYS).enumerate() {
            if nth % 8 == 7 {
                self.cx.check()?;
            }
            let scores = &mut spaces.scores[..block.len() * width];
            let sums = Sums {
                data: scores,
                rows: block.len(),
                columns: width,
                stride: width,
                add: false,
            };
            let some_keys = keys.read(block.clone(), 0..size, spaces.spare);
            self.micro
                .multiply(some_keys, spaces.queries, size, sums, None);
            if let Some(mask) = &self.mask {
                mask.get(head)
                    .load(block.clone(), queries.clone(), spaces.mask, width);
            }
            self.scale_and_mask(scores, spaces.mask);
            if let Some(offset) = attention.causal_offset {
                for (key, scores) in block.clone().zip(scores.chunks_mut(width)) {
                    let blind = key as isize - offset - queries.start as isize;
                    scores[..blind.clamp(0, width as isize) as usize].fill(T::neg_infinity());
                }
            }
            self.weigh(scores, width, &mut running, results);
            let some_values = if non_finite == NonFinite::Screened {
                let staged = &mut spaces.spare[..block.len() * value_size];
                values.load(block.clone(), 0..value_size, staged, value_size);
                for (nth, row) in staged.chunks_mut(value_size).enumerate() {
                    let mask = &spaces.mask[nth * width..][..width];
                    let seeing = self.lanes_seeing(block.start + nth, queries, mask);
                    self.screen(row, seeing, &scores[nth * width..][..width], results);
                }
                Rows::dense(staged, value_size)
            } else {
                values.read(block.clone(), 0..value_size, spaces.spare)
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
        // Any other number times 0 is 0.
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
        let hiding = self.attention.mask.as_ref().map(|mask| match mask.dtype {
            DType::Bool => T::ZERO,
            _ => T::neg_infinity(),
        });
        (first..queries.len()).filter(move |&lane| Some(mask[lane]) != hiding)
    }

    /// Adds the elements of one value that are not finite to the results of the lanes that see it,
    /// and leaves zeros in their place.
    fn screen(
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
                    for (score, &seen) in pairs {
                        *score = if seen == T::ZERO {
                            T::neg_infinity()
                        } else {
                            *score * scale
                        };
                    }
                }
                Some(_) => {
                    for (score, &more) in pairs {
                        // The sum would be NaN for a hidden score of NaN or infinity.
                        let sum = *score * scale + more;
                        *score = if more == T::neg_infinity() { more } else { sum };
                    }
                }
            }
        });
    }

    /// Turns scores into weights, and brings what came before to the same footing.
    fn weigh(&self, scores: &mut [T], width: usize, running: &mut Running<T>, results: &mut [T]) {
        let (mut shifts, mut fading, mut largest) =
            ([T::ZERO; LANES], [T::ZERO; LANES], running.largest);
        vectorized!(self.cx.isa(), |simd| {
            for scores in scores.chunks_exact(width) {
                for (largest, &score) in largest.iter_mut().zip(scores) {
                    *largest = largest.or_larger(score);
                }
            }
            for lane in 0..width.min(LANES) {
                shifts[lane] = if largest[lane] == T::neg_infinity() {
                    T::ZERO
                } else {
                    largest[lane]
                };
                fading[lane] = (running.largest[lane] - shifts[lane]).exp_in(simd);
            }
            let mut totals = [T::ZERO; LANES];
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
            for lane in 0..LANES {
                running.total[lane] = running.total[lane] * fading[lane] + totals[lane];
            }
        });
        running.largest = largest;
        self.rescale(results, &fading[..width]);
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
