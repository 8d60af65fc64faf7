//! The loops over one row. The order of a sum depends only on the row's length.

// Loops over a few vectors must be unrolled, which the compiler does most reliably with indices.
#![allow(clippy::needless_range_loop)]

use std::cell::Cell;

use pulp::Simd;
use tenside_core::error::Result;

use crate::runtime::context::Context;
use crate::simd::prefetch::PrefetchAddress;
use crate::simd::real::Real;
use crate::simd::vector::Vector;

/// How many elements are summed in the compute type before the sum moves to f64.
pub(super) const PART_LEN: usize = 2048;
/// How many vectors a loop takes at once, each with a total of its own.
const UNROLL: usize = 4;
const CACHE_LINE: usize = 64;

/// The last step for a row: `(value - shifts[0] - shifts[1]) * scale`. The shift is in two parts,
/// so that a small part is not rounded away beside a large one.
#[derive(Clone, Copy, Default)]
pub(super) struct Affine<T> {
    pub(super) shifts: [T; 2],
    pub(super) scale: T,
}

#[derive(Clone, Copy)]
pub(super) struct Passes<'a, S> {
    pub(super) simd: S,
    pub(super) cx: &'a Context<'a>,
    /// The address of the staged rows, and that of the rows that will be staged next.
    staged: usize,
    next: Option<PrefetchAddress>,
}

impl<'a, S: Simd> Passes<'a, S> {
    #[inline(always)]
    pub(super) fn new<T>(
        simd: S,
        cx: &'a Context<'a>,
        staged: &[T],
        next: Option<PrefetchAddress>,
    ) -> Self {
        Self {
            simd,
            cx,
            staged: staged.as_ptr().addr(),
            next,
        }
    }

    /// Prefetches the input that will next be staged where `values` are.
    #[inline(always)]
    fn prefetch_after<T>(self, values: &[T]) {
        if let Some(next) = self.next {
            let next = next.skip_bytes(values.as_ptr().addr().wrapping_sub(self.staged));
            for line in 0..size_of_val(values).div_ceil(CACHE_LINE) {
                next.skip_bytes(line * CACHE_LINE).prefetch();
            }
        }
    }

    /// It may ignore a NaN.
    #[inline(always)]
    pub(super) fn largest<T: Real>(self, row: &[T]) -> T {
        let lanes = Vector::<T, S>::LANES;
        let mut all = [Vector::splat(self.simd, T::neg_infinity()); UNROLL];
        let rounds = row.chunks_exact(UNROLL * lanes);
        let vectors = rounds.remainder().chunks_exact(lanes);
        let rest = vectors.remainder().iter().copied();
        for round in rounds {
            for (nth, largest) in all.iter_mut().enumerate() {
                *largest = Vector::load(self.simd, &round[nth * lanes..]).max(*largest);
            }
        }
        let mut largest = all[0].max(all[1]).max(all[2].max(all[3]));
        for values in vectors {
            largest = Vector::load(self.simd, values).max(largest);
        }
        rest.fold(largest.largest(), T::max_ignoring_nan)
    }

    /// Takes `N` sums over a row, of the terms that `terms` gives for a vector. It may also change
    /// that vector. The row's last few elements come in a vector that is filled up with `filler`,
    /// whose terms must be 0.
    #[inline(always)]
    pub(super) fn sums<T: Real, const N: usize>(
        self,
        row: &mut [T],
        filler: T,
        prefetches: bool,
        terms: impl Fn(&mut [T]) -> [Vector<T, S>; N],
    ) -> Result<[f64; N]> {
        let lanes = Vector::<T, S>::LANES;
        let mut totals = [0.0; N];
        for (nth, part) in row.chunks_mut(PART_LEN).enumerate() {
            self.cx.check_cancel_sometimes(nth)?;
            let mut sums = [[Vector::splat(self.simd, T::ZERO); N]; UNROLL];
            let mut rounds = part.chunks_exact_mut(UNROLL * lanes);
            for round in &mut rounds {
                if prefetches {
                    self.prefetch_after(round);
                }
                for (nth, sums) in sums.iter_mut().enumerate() {
                    add_to(sums, terms(&mut round[nth * lanes..][..lanes]));
                }
            }
            let [mut sums, second, mut third, fourth] = sums;
            add_to(&mut sums, second);
            add_to(&mut third, fourth);
            add_to(&mut sums, third);
            let mut vectors = rounds.into_remainder().chunks_exact_mut(lanes);
            for values in &mut vectors {
                add_to(&mut sums, terms(values));
            }
            let rest = vectors.into_remainder();
            if !rest.is_empty() {
                let mut filled = [filler; 16];
                filled[..rest.len()].copy_from_slice(rest);
                add_to(&mut sums, terms(&mut filled[..lanes]));
                rest.copy_from_slice(&filled[..rest.len()]);
            }
            for nth in 0..N {
                totals[nth] += sums[nth].total().widen();
            }
        }
        Ok(totals)
    }

    /// Applies `affine`, the weight and the bias. The results go to `to`, or else replace `values`.
    #[inline(always)]
    pub(super) fn transform<T: Real>(
        self,
        values: &mut [T],
        affine: &Affine<T>,
        [weight, bias]: [Option<&[T]>; 2],
        to: Option<&mut [T]>,
    ) {
        let Affine { shifts, scale } = *affine;
        let len = values.len();
        let from = Cell::from_mut(values).as_slice_of_cells();
        let to = to.map_or(from, |to| {
            Cell::from_mut(&mut to[..len]).as_slice_of_cells()
        });
        let weight = weight.map(|all| &all[..len]);
        let bias = bias.map(|all| &all[..len]);
        let simd = self.simd;
        let lanes = Vector::<T, S>::LANES;
        let whole = len - len % lanes;
        let [first_shift, second_shift, factor] = [
            Vector::splat(simd, shifts[0]),
            Vector::splat(simd, shifts[1]),
            Vector::splat(simd, scale),
        ];
        for nth in 0..len / lanes {
            let part = nth * lanes..(nth + 1) * lanes;
            // SAFETY: each of the slices has `len` elements. A check would slow this short loop.
            unsafe {
                let x = Vector::get(simd, from.get_unchecked(part.clone()));
                let mut y = (x - first_shift - second_shift) * factor;
                if let Some(weight) = weight {
                    y = y * Vector::load(simd, weight.get_unchecked(part.clone()));
                }
                if let Some(bias) = bias {
                    y = y + Vector::load(simd, bias.get_unchecked(part.clone()));
                }
                y.set(to.get_unchecked(part));
            }
        }
        for at in whole..len {
            let y = (from[at].get() - shifts[0] - shifts[1]) * scale;
            let y = weight.map_or(y, |weight| y * weight[at]);
            to[at].set(bias.map_or(y, |bias| y + bias[at]));
        }
    }
}

#[inline(always)]
fn add_to<T: Real, S: Simd, const N: usize>(
    sums: &mut [Vector<T, S>; N],
    terms: [Vector<T, S>; N],
) {
    for nth in 0..N {
        sums[nth] = sums[nth] + terms[nth];
    }
}
