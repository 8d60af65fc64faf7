//! Takes the large codes out of rows, so that what is left can be summed in i16.
//!
//! AVX2 multiplies bytes twice as fast as words, but adds each pair of products in i16. A *run* is
//! four quads. Its first pairs go into one such sum, and its second pairs into another. Neither can
//! overflow while its eight codes add up to 256 at most, which is usual after a ReLU. A quad that
//! would pass that limit is an *outlier*: it is zeroed in the row, and multiplied apart. So the sums
//! are exact for any codes, and only the speed depends on them.

use super::micro::{Outlier, widen};
use crate::simd::isa::{Isa, Token, vectorized};

pub(super) const RUN_QUADS: usize = 4;
/// Times the lowest weight, this is the lowest i16.
pub(super) const MAX_TOTAL: u32 = 256;
/// How many runs are tested together, with no branch.
const RUNS_PER_MASK: usize = u32::BITS as usize;

/// The sum of a quad's first two codes in the low half, and of its last two in the high half.
#[inline(always)]
fn pair_totals(quad: u32) -> u32 {
    let [even, odd] = widen(u32::from_le(quad));
    even + odd
}

#[inline(always)]
fn is_too_large(totals: u32) -> bool {
    (totals + (0x7FFF - MAX_TOTAL) * 0x1_0001) & 0x8000_8000 != 0
}

/// Whether a quad is small enough to be a run by itself.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(super) fn fits_alone(quad: u32) -> bool {
    !is_too_large(pair_totals(quad))
}

/// Whether rows with this zero point can have few outliers. Most codes lie near it.
pub(super) fn may_be_few(zero_point: i32) -> bool {
    zero_point < (MAX_TOTAL / 8) as i32
}

/// How many outliers these rows may have before words are faster.
pub(super) fn capacity(rows: usize, quads: usize) -> usize {
    rows * quads.div_ceil(RUN_QUADS) * 3 / 2
}

/// Rows of quads, `stride` apart. Each has room for whole runs.
pub(super) struct QuadRows<'a> {
    pub(super) data: &'a mut [u32],
    pub(super) count: usize,
    pub(super) stride: usize,
    pub(super) quads: usize,
}

impl QuadRows<'_> {
    /// Moves the outliers to `list`, in the order of their rows, and counts them. If they do not fit,
    /// the rows keep their codes.
    pub(super) fn take_outliers(&mut self, isa: Isa, list: &mut [Outlier]) -> Option<usize> {
        assert!(self.count.max(self.quads) <= u16::MAX.into());
        let mut count = 0;
        let result = vectorized!(isa, |simd| self.try_take(simd, list, &mut count));
        if result.is_none() {
            for own in &list[..count] {
                self.data[usize::from(own.row) * self.stride + usize::from(own.quad)] = own.codes;
            }
        }
        result.map(|()| count)
    }

    #[inline(always)]
    fn try_take(
        &mut self,
        simd: impl Token,
        list: &mut [Outlier],
        count: &mut usize,
    ) -> Option<()> {
        for row in 0..self.count {
            let whole = self.quads.next_multiple_of(RUN_QUADS);
            let quads = &mut self.data[row * self.stride..][..whole];
            for past_end in &mut quads[self.quads..] {
                *past_end = 0;
            }
            let (runs, _) = quads.as_chunks_mut::<RUN_QUADS>();
            for (group, runs) in runs.chunks_mut(RUNS_PER_MASK).enumerate() {
                let mut large = large_runs(simd, runs);
                while large != 0 {
                    let nth = large.trailing_zeros() as usize;
                    large &= large - 1;
                    let first = (group * RUNS_PER_MASK + nth) * RUN_QUADS;
                    let room = list[*count..].first_chunk_mut()?;
                    *count += take_from_run(&mut runs[nth], row, first, room);
                }
            }
        }
        Some(())
    }
}

/// A bit for each run that has an outlier.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables, unused_mut))]
fn large_runs(simd: impl Token, runs: &[[u32; RUN_QUADS]]) -> u32 {
    let mut mask = 0;
    let mut done = 0;
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = simd.avx2_token() {
        for four in runs.as_chunks().0 {
            mask |= super::x86::large_runs(simd, four) << done;
            done += four.len();
        }
    }
    for (nth, &[a, b, c, d]) in runs.iter().enumerate().skip(done) {
        let totals = pair_totals(a) + pair_totals(b) + pair_totals(c) + pair_totals(d);
        mask |= u32::from(is_too_large(totals)) << nth;
    }
    mask
}

/// Keeps each quad that still fits, and counts the others. It has no branch, since none could be predicted.
#[inline(always)]
fn take_from_run(
    run: &mut [u32; RUN_QUADS],
    row: usize,
    first_quad: usize,
    room: &mut [Outlier; RUN_QUADS],
) -> usize {
    let mut count = 0;
    let mut totals = 0;
    for (nth, codes) in run.iter_mut().enumerate() {
        room[count] = Outlier {
            row: row as u16,
            quad: (first_quad + nth) as u16,
            codes: *codes,
        };
        let is_outlier = is_too_large(totals + pair_totals(*codes));
        count += usize::from(is_outlier);
        *codes = std::hint::select_unpredictable(is_outlier, 0, *codes);
        totals += pair_totals(*codes);
    }
    count
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;

    /// The outliers' places, and what is left of the row.
    fn take(quads: [[u8; 4]; 4], capacity: usize) -> (Option<Vec<u16>>, [[u8; 4]; 4]) {
        let mut data = quads.map(u32::from_ne_bytes);
        let mut list = vec![Outlier::zeroed(); capacity];
        let mut rows = QuadRows {
            data: &mut data,
            count: 1,
            stride: 4,
            quads: 4,
        };
        let count = rows.take_outliers(Isa::Portable, &mut list);
        let places = count.map(|count| list[..count].iter().map(|own| own.quad).collect());
        (places, data.map(u32::to_ne_bytes))
    }

    #[test]
    fn each_half_of_a_run_may_add_up_to_256() {
        assert_eq!(take([[32; 4]; 4], 4), (Some(vec![]), [[32; 4]; 4]));
        for last in [[33, 32, 0, 0], [0, 0, 32, 33]] {
            let (places, left) = take([[32; 4], [32; 4], [32; 4], last], 4);
            assert_eq!(places, Some(vec![3]));
            assert_eq!(left, [[32; 4], [32; 4], [32; 4], [0; 4]]);
        }
    }

    #[test]
    fn every_instruction_set_finds_the_same_runs() {
        let fitting = [u32::from_ne_bytes([32; 4]); RUN_QUADS];
        for isa in Isa::available() {
            for (run, byte) in (0..9).flat_map(|run| (0..16).map(move |byte| (run, byte))) {
                let mut runs = [fitting; 9];
                bytemuck::bytes_of_mut(&mut runs[run])[byte] += 1;
                assert_eq!(vectorized!(isa, |simd| large_runs(simd, &runs)), 1 << run);
            }
        }
    }

    #[test]
    fn a_quad_after_an_outlier_stays_if_it_fits() {
        let (places, left) = take([[255; 4], [100; 4], [100; 4], [28; 4]], 4);
        assert_eq!(places, Some(vec![0, 2]));
        assert_eq!(left, [[0; 4], [100; 4], [0; 4], [28; 4]]);
    }
}
