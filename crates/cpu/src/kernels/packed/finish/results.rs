//! Applies a [`OnePass`] to a register tile, and stores it. The results have the bits that the map
//! which it stands for would give.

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
        assert!(to.covers(rows, columns) && to.row_start(1) == start.wrapping_add(columns));
        Self {
            start,
            stride: columns,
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

    /// How many rows and columns it has.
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
        for start in [Some(self.start.cast_const()), self.residual]
            .into_iter()
            .flatten()
        {
            for nth in 0..R {
                let start = start.wrapping_add((row + nth) * self.stride + column);
                for panel in 0..P {
                    prefetch(start.wrapping_add(panel * PANEL_WIDTH));
                }
            }
        }
    }

    /// Finishes a register tile, each of whose `Row`s is some vectors of sums.
    ///
    /// # Safety
    ///
    /// The tile has `count` rows, in the sense of [`tile_row`]. They lie within the rectangle from
    /// `corner` on, except that the rectangle may end within the last panel's worth of columns. The
    /// caller has exclusive access to those results.
    #[inline(always)]
    pub(in super::super) unsafe fn store<S: Panels, Row: Pod, const R: usize>(
        &self,
        simd: S,
        mut totals: [Row; R],
        count: usize,
        [first_row, first_column]: [usize; 2],
    ) {
        let vectors = size_of::<Row>() / size_of::<S::f32s>();
        let columns = self.sizes[1] - first_column;
        let corner = first_row * self.stride + first_column;
        // How many lanes of the `nth` vector of a row lie within the rectangle.
        macro_rules! lanes {
            ($nth:expr) => {
                match (vectors - $nth) * S::LANES > PANEL_WIDTH {
                    true => S::LANES,
                    false => columns.saturating_sub($nth * S::LANES).min(S::LANES),
                }
            };
        }
        macro_rules! each_vector {
            (|$nth:ident| $shared:expr, |$x:ident, $at:pat_param, $value:pat_param| $body:expr) => {
                for $nth in 0..vectors {
                    let $value = $shared;
                    for (row, total) in totals.iter_mut().enumerate() {
                        let $x = &mut *(&raw mut *total).cast::<S::f32s>().add($nth);
                        let $at =
                            corner + tile_row::<R>(row, count) * self.stride + $nth * S::LANES;
                        $body
                    }
                }
            };
        }
        const { assert!(align_of::<Row>() >= align_of::<S::f32s>()) };
        let zero = S::f32s::zeroed();
        // SAFETY: `new` checked that the bias and the residual cover the rectangle, and only lanes
        // within it are touched.
        unsafe {
            if self.adds_bias {
                // Adding 0 turns -0 into 0. So no `x` below is -0, and a bound that equals it has its bits.
                each_vector!(
                    |nth| match self.bias {
                        Some(bias) => {
                            let from = bias.wrapping_add(first_column + nth * S::LANES);
                            simd.add_f32s(load(simd, from, lanes!(nth)), zero)
                        }
                        None => zero,
                    },
                    |x, _, bias| *x = simd.add_f32s(*x, bias)
                );
            }
            if let Some(residual) = self.residual {
                each_vector!(|nth| lanes!(nth), |x, at, lanes| {
                    *x = simd.add_f32s(*x, load(simd, residual.wrapping_add(at), lanes));
                });
            }
            match self.activation {
                Activation::None => {}
                Activation::AtLeast(low) => each_vector!(|nth| (), |x, _, _| {
                    *x = simd.at_least(*x, simd.splat_f32s(low));
                }),
                Activation::Between(low, high) => each_vector!(|nth| (), |x, _, _| {
                    *x = clip(simd, *x, low, high);
                }),
                Activation::Gated([slope, offset, low, high]) => {
                    each_vector!(|nth| (), |x, _, _| {
                        let scaled = simd.mul_f32s(*x, simd.splat_f32s(slope));
                        let shifted = simd.add_f32s(scaled, simd.splat_f32s(offset));
                        *x = simd.mul_f32s(*x, clip(simd, shifted, low, high));
                    })
                }
            }
            if columns >= vectors * S::LANES {
                each_vector!(|nth| (), |x, at, _| {
                    self.start.add(at).cast::<S::f32s>().write_unaligned(*x);
                });
            } else {
                each_vector!(|nth| lanes!(nth), |x, at, lanes| {
                    if lanes > 0 {
                        let to = std::slice::from_raw_parts_mut(self.start.add(at), lanes);
                        simd.partial_store_f32s(to, *x);
                    }
                });
            }
        }
    }
}

#[inline(always)]
fn clip<S: Panels>(simd: S, x: S::f32s, low: f32, high: f32) -> S::f32s {
    simd.at_most(
        simd.at_least(x, simd.splat_f32s(low)),
        simd.splat_f32s(high),
    )
}

/// # Safety
///
/// `from` is valid for `lanes` reads, which is at most a vector's worth.
#[inline(always)]
unsafe fn load<S: Panels>(simd: S, from: *const f32, lanes: usize) -> S::f32s {
    // SAFETY: as the caller promises.
    unsafe {
        match lanes {
            _ if lanes == S::LANES => from.cast::<S::f32s>().read_unaligned(),
            0 => S::f32s::zeroed(),
            _ => simd.partial_load_f32s(std::slice::from_raw_parts(from, lanes)),
        }
    }
}
