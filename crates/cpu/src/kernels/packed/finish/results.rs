//! Applies a [`OnePass`] to a register tile, and stores it. The results have the bits that the map
//! which it stands for would give.

// The loops have fixed lengths, and their arrays must become registers.
#![allow(clippy::needless_range_loop)]

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use tenside_core::kernel::PANEL_WIDTH;

use super::super::panel::{Panels, tile_row};
use super::one_pass::{Activation, OnePass};
use crate::operands::strided::RectangleMut;
use crate::simd::prefetch::{PrefetchAddress, prefetch};

/// A rectangle of results that are still to be written, with what they are made from.
pub(in super::super) struct Results<'a> {
    /// The first result. Rows lie `stride` apart, here and in the residual.
    start: *mut f32,
    stride: usize,
    sizes: [usize; 2],
    bias: Option<*const f32>,
    residual: Option<*const f32>,
    activation: Activation,
    adds_bias: bool,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: results are written only by `store`, whose callers have exclusive access to what they write.
unsafe impl Sync for Results<'_> {}

impl<'a> Results<'a> {
    /// `to` is all of the output, whose sizes are pixels by filters.
    pub(super) fn whole(
        steps: &OnePass<'a>,
        mut to: RectangleMut<'a, f32>,
        sizes: [usize; 2],
    ) -> Self {
        let [rows, columns] = sizes;
        let start = to.row_start(0);
        assert!(to.covers(rows, columns) && (steps.residual.is_none() || to.stride() == columns));
        Self {
            start,
            stride: to.stride(),
            sizes,
            bias: steps.bias.map(|all| all[..columns].as_ptr()),
            residual: steps.residual.map(|all| all[..rows * columns].as_ptr()),
            activation: steps.activation,
            adds_bias: steps.adds_bias,
            borrow: PhantomData,
        }
    }

    /// # Safety
    ///
    /// The caller has exclusive access to this part for as long as it keeps the result.
    #[inline(always)]
    pub(super) unsafe fn part(&self, rows: &Range<usize>, columns: &Range<usize>) -> Self {
        assert!(rows.end <= self.sizes[0] && columns.end <= self.sizes[1]);
        let first = rows.start * self.stride + columns.start;
        Self {
            start: self.start.wrapping_add(first),
            sizes: [rows.len(), columns.len()],
            bias: self.bias.map(|all| all.wrapping_add(columns.start)),
            residual: self.residual.map(|all| all.wrapping_add(first)),
            ..*self
        }
    }

    pub(super) fn address(&self) -> PrefetchAddress {
        PrefetchAddress::new(self.start.cast_const().cast())
    }

    pub(super) fn stride(&self) -> usize {
        self.stride
    }

    /// How many rows and columns it has.
    #[inline(always)]
    pub(in super::super) fn sizes(&self) -> [usize; 2] {
        self.sizes
    }

    /// Hints that `R` rows of `P` panels will soon be stored. They may be out of bounds.
    #[inline(always)]
    pub(in super::super) fn prefetch<const R: usize, const P: usize>(
        &self,
        row: usize,
        column: usize,
    ) {
        let stride = self.stride;
        let corner = row.wrapping_mul(stride).wrapping_add(column);
        prefetch_tile::<R, P>(self.start.wrapping_add(corner), stride);
        if let Some(residual) = self.residual {
            prefetch_tile::<R, P>(residual.wrapping_add(corner), stride);
        }
    }

    /// Finishes a register tile, each of whose `Row`s is some vectors of sums.
    ///
    /// # Safety
    ///
    /// The tile has `count` rows, in the sense of [`tile_row`]. They lie within the rectangle from
    /// `corner` on, except that the rectangle may end before the rows do. The caller has exclusive
    /// access to those results.
    #[inline(always)]
    pub(in super::super) unsafe fn store<S: Panels, Row: Pod, const R: usize>(
        &self,
        simd: S,
        totals: [Row; R],
        count: usize,
        [row, column]: [usize; 2],
    ) {
        let columns = self.sizes[1] - column;
        let vectors = size_of::<Row>() / size_of::<S::f32s>();
        // SAFETY: as the caller promises.
        unsafe {
            if columns >= vectors * S::LANES {
                return self.store_vectors(simd, totals, count, [row, column], Whole);
            }
            // This copy is indexed in a loop, so that the tile itself can stay in registers.
            let stored = std::hint::black_box(totals);
            let mut first = 0;
            while first < columns {
                let mut strip = [S::f32s::zeroed(); R];
                for nth in 0..R {
                    let from = (&raw const stored[nth]).cast::<f32>().add(first);
                    strip[nth] = from.cast::<S::f32s>().read_unaligned();
                }
                let corner = [row, column + first];
                // A masked store is slow on AMD's CPUs, even if it takes every lane.
                match columns - first {
                    left if left >= S::LANES => {
                        self.store_vectors(simd, strip, count, corner, Whole)
                    }
                    left => self.store_vectors(simd, strip, count, corner, Partial(left)),
                }
                first += S::LANES;
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::store`], but the `lanes` of every vector lie within the rectangle.
    #[inline(always)]
    unsafe fn store_vectors<S: Panels, Row: Pod, const R: usize>(
        &self,
        simd: S,
        mut totals: [Row; R],
        count: usize,
        [first_row, first_column]: [usize; 2],
        lanes: impl Lanes,
    ) {
        const { assert!(align_of::<Row>() >= align_of::<S::f32s>()) };
        let (start, stride) = (self.start, self.stride);
        let corner = first_row.wrapping_mul(stride).wrapping_add(first_column);
        // `x` is a vector of the tile, `column` its place in the row, and `at` its place in the results.
        macro_rules! each_vector {
            (|$x:ident, $column:pat_param, $at:pat_param| $body:expr) => {
                for row in 0..R {
                    let first = corner.wrapping_add(tile_row::<R>(row, count).wrapping_mul(stride));
                    for nth in 0..size_of::<Row>() / size_of::<S::f32s>() {
                        let $x = &mut *(&raw mut totals[row]).cast::<S::f32s>().add(nth);
                        let ($column, $at) = (nth * S::LANES, first.wrapping_add(nth * S::LANES));
                        $body;
                    }
                }
            };
        }
        let zero = S::f32s::zeroed();
        // SAFETY: `whole` checked that the bias and the residual cover the rectangle, and only lanes
        // within it are touched.
        unsafe {
            // Adding 0 turns -0 into 0. So no `x` below is -0, and a bound that equals it has its bits.
            match self.bias {
                Some(bias) => each_vector!(|x, column, _| {
                    let bias = lanes.load(simd, bias.add(first_column).add(column));
                    *x = simd.add_f32s(*x, simd.add_f32s(bias, zero));
                }),
                None if self.adds_bias => each_vector!(|x, _, _| *x = simd.add_f32s(*x, zero)),
                None => {}
            }
            if let Some(residual) = self.residual {
                each_vector!(|x, _, at| *x = simd.add_f32s(*x, lanes.load(simd, residual.add(at))));
            }
            match self.activation {
                Activation::None => {}
                Activation::AtLeast(low) => {
                    each_vector!(|x, _, _| *x = simd.at_least(*x, simd.splat_f32s(low)));
                }
                Activation::Between(low, high) => {
                    each_vector!(|x, _, _| *x = clip(simd, *x, low, high))
                }
                Activation::Gated([slope, offset, low, high]) => each_vector!(|x, _, _| {
                    let scaled = simd.mul_f32s(*x, simd.splat_f32s(slope));
                    let shifted = simd.add_f32s(scaled, simd.splat_f32s(offset));
                    *x = simd.mul_f32s(*x, clip(simd, shifted, low, high));
                }),
            }
            each_vector!(|x, _, at| lanes.store(simd, start.add(at), *x));
        }
    }
}

#[inline(always)]
fn prefetch_tile<const R: usize, const P: usize>(mut row: *const f32, stride: usize) {
    for _ in 0..R {
        for panel in 0..P {
            prefetch(row.wrapping_add(panel * PANEL_WIDTH));
        }
        row = row.wrapping_add(stride);
    }
}

#[inline(always)]
fn clip<S: Panels>(simd: S, x: S::f32s, low: f32, high: f32) -> S::f32s {
    simd.at_most(
        simd.at_least(x, simd.splat_f32s(low)),
        simd.splat_f32s(high),
    )
}

/// Which lanes of a vector are read and written. Each method needs its pointer to be valid for those.
trait Lanes: Copy {
    unsafe fn load<S: Panels>(self, simd: S, from: *const f32) -> S::f32s;
    unsafe fn store<S: Panels>(self, simd: S, to: *mut f32, vector: S::f32s);
}

#[derive(Clone, Copy)]
struct Whole;

/// This many lanes, from the first on.
#[derive(Clone, Copy)]
struct Partial(usize);

impl Lanes for Whole {
    #[inline(always)]
    unsafe fn load<S: Panels>(self, _: S, from: *const f32) -> S::f32s {
        // SAFETY: as the caller promises.
        unsafe { from.cast::<S::f32s>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store<S: Panels>(self, _: S, to: *mut f32, vector: S::f32s) {
        // SAFETY: as the caller promises.
        unsafe { to.cast::<S::f32s>().write_unaligned(vector) }
    }
}

impl Lanes for Partial {
    #[inline(always)]
    unsafe fn load<S: Panels>(self, simd: S, from: *const f32) -> S::f32s {
        // SAFETY: as the caller promises.
        simd.partial_load_f32s(unsafe { std::slice::from_raw_parts(from, self.0) })
    }

    #[inline(always)]
    unsafe fn store<S: Panels>(self, simd: S, to: *mut f32, vector: S::f32s) {
        // SAFETY: as the caller promises.
        simd.partial_store_f32s(
            unsafe { std::slice::from_raw_parts_mut(to, self.0) },
            vector,
        );
    }
}
