//! Scores a list of a segment's rows against a list of queries, and offers the good ones to `best`.
//!
//! Every score that a search returns comes from here, whichever way its row was chosen.

use std::convert::identity;
use std::ops::RangeInclusive;

use bytemuck::{Pod, cast_slice};
use tenside_core::error::Result;
use tenside_core::kernel::{Metric, Nearest, SearchedSegment, Selection};
use tenside_core::tensor::DType;

use super::best::Best;
use super::micro::{self, GROUP, MAX_STREAMED_QUERIES, MIN_WIDTH, Upcoming, max_queries, terms};
use super::queries::{self, Queries, norm};
use crate::dtypes::cast;
use crate::runtime::context::{Context, Scratch};
use crate::simd::isa::{Token, vectorized};

/// With many queries, a batch of rows stays in the L1 cache while the queries pass by.
const BATCH_BYTES: usize = 18 << 10;
const MAX_BATCH_GROUPS: usize = 4;
/// The rows that are being prefetched lie at least this far ahead.
const LOOKAHEAD_BYTES: usize = 12 << 10;
/// A sum of squares outside this range has overflowed, or may have lost terms to underflow.
const ACCURATE_SQUARES: RangeInclusive<f32> = 1e-30..=f32::MAX;

/// A query, and the rows of the segment that it sees.
#[derive(Clone, Copy)]
pub(super) struct Viewer<'a> {
    pub(super) query: usize,
    pub(super) selection: &'a Selection,
}

/// One thread's means of scoring.
pub(super) struct Scorer<'a, 'b> {
    cx: &'a Context<'a>,
    kernel: &'a Nearest,
    queries: &'a Queries<'a>,
    best: &'a Best<'b>,
    /// A batch of padded rows, and then one more row for [`Job::accurate_merit`].
    decoded: Scratch<'a, f32>,
}

fn batch_groups(kernel: &Nearest) -> usize {
    let group_bytes = GROUP * queries::stride(kernel) * size_of::<f32>();
    (BATCH_BYTES / group_bytes).clamp(1, MAX_BATCH_GROUPS)
}

fn decoded_len(kernel: &Nearest) -> usize {
    (batch_groups(kernel) * GROUP + 1) * queries::stride(kernel)
}

/// What one [`Scorer`] takes.
pub(super) fn scratch(kernel: &Nearest) -> usize {
    decoded_len(kernel) * size_of::<f32>()
}

impl<'a, 'b> Scorer<'a, 'b> {
    pub(super) fn new(
        cx: &'a Context<'a>,
        kernel: &'a Nearest,
        queries: &'a Queries<'a>,
        best: &'a Best<'b>,
    ) -> Result<Self> {
        let mut decoded = cx.scratch(decoded_len(kernel))?;
        if queries::width(kernel) < MIN_WIDTH {
            decoded.fill(0.0);
        }
        Ok(Self {
            cx,
            kernel,
            queries,
            best,
            decoded,
        })
    }

    /// Scores each of `rows`, which rise, against each viewer. A viewer is offered only the rows that
    /// it sees.
    pub(super) fn score(
        &mut self,
        segment: &SearchedSegment,
        rows: &[usize],
        viewers: &[Viewer<'_>],
    ) {
        if rows.is_empty() || viewers.is_empty() {
            return;
        }
        let kernel = self.kernel;
        let isa = self.cx.isa();
        let width = queries::width(kernel);
        let stride = queries::stride(kernel);
        let (spare, decoded) = self.decoded.split_at_mut(stride);
        let mut job = Job {
            cx: self.cx,
            kernel,
            queries: self.queries,
            best: self.best,
            vectors: &segment.vectors,
            row_bytes: kernel.dtype.bytes_for(width),
            width,
            rows,
            // Parts of an even length often start in the same sets of the L1 cache.
            groups: rows.len().div_ceil(GROUP) | usize::from(rows.len() > 64),
            viewers,
            spare,
        };
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        if width >= MIN_WIDTH && halves::score(&mut job) {
            return;
        }
        let decoded = (kernel.dtype != DType::F32 || width < MIN_WIDTH).then_some(decoded);
        vectorized!(isa, |simd| {
            // SAFETY: the rows are f32, as they are stored or once they are decoded.
            unsafe { job.run::<_, f32, _>(simd, identity, decoded) }
        });
    }
}

/// One call of [`Scorer::score`].
///
/// The rows are cut into [`GROUP`] equal parts, and each group takes one row from each. Memory is
/// read faster as several long streams than as one.
struct Job<'a, 'b> {
    cx: &'a Context<'a>,
    kernel: &'a Nearest,
    queries: &'a Queries<'a>,
    best: &'a Best<'b>,
    vectors: &'a [u8],
    row_bytes: usize,
    width: usize,
    rows: &'a [usize],
    groups: usize,
    viewers: &'a [Viewer<'a>],
    spare: &'a mut [f32],
}

/// The rows that are scored at once.
#[derive(Clone, Copy)]
struct Group<E> {
    index: usize,
    starts: [*const E; GROUP],
    upcoming: Upcoming,
    /// For the cosine: the reciprocal of each row's norm, or NaN if that is not accurate.
    scales: [f32; GROUP],
}

impl<'a> Job<'a, '_> {
    /// A row's bytes. Places past the end of the list repeat the last row.
    #[inline(always)]
    fn stored(&self, group: usize, lane: usize) -> &'a [u8] {
        let row = self.rows[(lane * self.groups + group).min(self.rows.len() - 1)];
        &self.vectors[row * self.row_bytes..][..self.row_bytes]
    }

    /// Rows are decoded into `decoded`, if that is given.
    ///
    /// # Safety
    ///
    /// If `decoded` is given, `E` is f32. If not, the rows are stored as at least [`MIN_WIDTH`] of `E`.
    #[inline(always)]
    unsafe fn run<S: Token, E: Copy, Narrow: Pod>(
        &mut self,
        simd: S,
        widen: impl Fn(Narrow) -> S::f32s + Copy,
        mut decoded: Option<&mut [f32]>,
    ) {
        let metric = self.kernel.metric;
        let [first_terms, later_terms] = match metric {
            Metric::Dot => [terms::PRODUCTS; 2],
            Metric::Cosine => [terms::PRODUCTS_AND_SQUARES, terms::PRODUCTS],
            Metric::L2 => [terms::SQUARED_DIFFERENCES; 2],
        };
        let first_len = max_queries::<S>(first_terms).min(self.viewers.len());
        let later_len = max_queries::<S>(later_terms);
        let passes = 1 + (self.viewers.len() - first_len).div_ceil(later_len);
        let batch_len = match passes {
            1 => 1,
            _ => batch_groups(self.kernel),
        };
        let lookahead = batch_len.max(LOOKAHEAD_BYTES.div_ceil(GROUP * self.row_bytes));
        let stride = queries::stride(self.kernel);
        let span = self.rows[self.rows.len() - 1] - self.rows[0];
        let is_streamed = self.rows.len() > span - span / 16 && self.kernel.dtype == DType::F32;
        let wants_prefetch = !is_streamed || self.viewers.len() > MAX_STREAMED_QUERIES;
        // The passes share the prefetching, so that memory is kept evenly busy. They take each part's
        // bytes in order, so that the hardware's own prefetcher joins in.
        let share_bytes = self.row_bytes.div_ceil(passes);
        let step = share_bytes.div_ceil(self.width.max(MIN_WIDTH) / MIN_WIDTH);
        let step = if wants_prefetch { step } else { 0 };
        let mut batch = [Group {
            index: 0,
            starts: [std::ptr::null::<E>(); GROUP],
            upcoming: Upcoming {
                rows: [std::ptr::null(); GROUP],
                offset: 0,
                step,
            },
            scales: [1.0; GROUP],
        }; MAX_BATCH_GROUPS];
        for first in (0..self.groups).step_by(batch_len) {
            let batch = &mut batch[..batch_len.min(self.groups - first)];
            let mut upcoming = [[std::ptr::null(); GROUP]; MAX_BATCH_GROUPS];
            for (nth, group) in batch.iter_mut().enumerate() {
                group.index = first + nth;
                for lane in 0..GROUP {
                    let stored = self.stored(group.index, lane);
                    group.starts[lane] = stored.as_ptr().cast();
                    if wants_prefetch {
                        upcoming[nth][lane] = self.stored(group.index + lookahead, lane).as_ptr();
                    }
                    if let Some(decoded) = &mut decoded {
                        let row = &mut decoded[(nth * GROUP + lane) * stride..][..stride];
                        let values = &mut row[..self.width];
                        cast::decode(self.cx.isa(), self.kernel.dtype, stored, values);
                    }
                }
            }
            if let Some(decoded) = &decoded {
                for (nth, group) in batch.iter_mut().enumerate() {
                    for lane in 0..GROUP {
                        let row = &decoded[(nth * GROUP + lane) * stride..][..stride];
                        group.starts[lane] = row.as_ptr().cast();
                    }
                }
            }
            let mut viewers = self.viewers;
            let mut next_group = 0;
            let mut next_share = 0;
            for pass in 0..passes {
                let (terms, len) = match pass {
                    0 => (first_terms, first_len),
                    // One query alone would leave the multipliers idle, so the last two passes share.
                    _ if viewers.len() == later_len + 1 && later_len > 2 => {
                        (later_terms, later_len - 1)
                    }
                    _ => (later_terms, later_len.min(viewers.len())),
                };
                let (some, rest) = viewers.split_at(len);
                viewers = rest;
                for group in batch.iter_mut() {
                    group.upcoming.rows = upcoming[next_group];
                    group.upcoming.offset = next_share * share_bytes;
                    next_share += 1;
                    if next_share == passes {
                        next_group += 1;
                        next_share = 0;
                    }
                }
                macro_rules! pass {
                    ($($terms:ident),+) => {
                        match (terms, len) {
                            $((terms::$terms, 1) => pass!(@ $terms, 1),
                            (terms::$terms, 2) => pass!(@ $terms, 2),
                            (terms::$terms, 3) if const { max_queries::<S>(terms::$terms) >= 3 } => {
                                pass!(@ $terms, 3)
                            }
                            (terms::$terms, 4) if const { max_queries::<S>(terms::$terms) >= 4 } => {
                                pass!(@ $terms, 4)
                            })+
                            _ => unreachable!("a pass fits in registers"),
                        }
                    };
                    (@ $terms:ident, $len:literal) => {
                        // SAFETY: each start is that of a whole row, as the caller promises.
                        unsafe { self.pass::<S, E, Narrow, { terms::$terms }, $len>(simd, widen, batch, some) }
                    };
                }
                pass!(PRODUCTS, PRODUCTS_AND_SQUARES, SQUARED_DIFFERENCES);
            }
        }
    }

    /// Scores a batch against `Q` viewers.
    ///
    /// # Safety
    ///
    /// Each row of the batch has as many elements as the width, and at least [`MIN_WIDTH`].
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn pass<S: Token, E: Copy, Narrow: Pod, const TERMS: u8, const Q: usize>(
        &mut self,
        simd: S,
        widen: impl Fn(Narrow) -> S::f32s + Copy,
        batch: &mut [Group<E>],
        viewers: &[Viewer<'_>],
    ) {
        let width = self.width.max(MIN_WIDTH);
        let mut queries = [std::ptr::null(); Q];
        for nth in 0..Q {
            queries[nth] = self.queries.get(viewers[nth].query).as_ptr();
        }
        let accurate_root = |sum: f32| match ACCURATE_SQUARES.contains(&sum) {
            true => sum.sqrt(),
            false => f32::NAN,
        };
        for group in batch {
            // SAFETY: as the caller promises, and the queries are padded as far.
            let sums = unsafe {
                micro::sums::<S, E, Narrow, TERMS, Q>(
                    simd,
                    widen,
                    group.starts,
                    queries,
                    width,
                    group.upcoming,
                )
            };
            if TERMS == terms::PRODUCTS_AND_SQUARES {
                for lane in 0..GROUP {
                    group.scales[lane] = accurate_root(sums.squares[lane]).recip();
                }
            }
            for nth in 0..Q {
                let threshold = self.best.threshold(viewers[nth].query);
                let mut merits = sums.pairs[nth];
                let mut all_lose = true;
                for lane in 0..GROUP {
                    merits[lane] = match TERMS {
                        terms::SQUARED_DIFFERENCES => -accurate_root(merits[lane]),
                        _ => merits[lane] * group.scales[lane],
                    };
                    all_lose &= merits[lane] < threshold;
                }
                if !all_lose {
                    self.offer(&viewers[nth], group.index, merits);
                }
            }
        }
    }

    /// Offers those of a group's rows that the viewer sees, and that may be among its best.
    #[cold]
    #[inline(never)]
    fn offer(&mut self, viewer: &Viewer<'_>, group: usize, merits: [f32; GROUP]) {
        let Viewer { query, selection } = *viewer;
        let threshold = self.best.threshold(query);
        let mut offers = [(0.0, 0); GROUP];
        let mut len = 0;
        for (lane, merit) in merits.into_iter().enumerate() {
            let Some(&row) = self.rows.get(lane * self.groups + group) else {
                break;
            };
            let is_hidden = |words: &[u64]| words[row / 64] >> (row % 64) & 1 == 0;
            if merit < threshold || selection.rows.as_deref().is_some_and(is_hidden) {
                continue;
            }
            let merit = match merit.is_nan() && self.kernel.metric != Metric::Dot {
                true => self.accurate_merit(query, self.stored(group, lane)),
                false => merit,
            };
            offers[len] = (merit, selection.first_position + row as u64);
            len += 1;
        }
        if len > 0 {
            self.best.offer(query, &offers[..len]);
        }
    }

    /// A cosine or a negated distance in f64, for a row whose squares do not fit in f32.
    fn accurate_merit(&mut self, query: usize, stored: &[u8]) -> f32 {
        let isa = self.cx.isa();
        let row: &[f32] = match self.kernel.dtype {
            DType::F32 => cast_slice(stored),
            dtype => {
                cast::decode(isa, dtype, stored, &mut self.spare[..self.width]);
                &self.spare[..self.width]
            }
        };
        let query = &self.queries.get(query)[..row.len()];
        let is_cosine = self.kernel.metric == Metric::Cosine;
        vectorized!(isa, |_| {
            if is_cosine {
                match norm(row) {
                    0.0 => 0.0,
                    norm => (sum_pairs(row, query, |x, y| x * y) / norm) as f32,
                }
            } else {
                -sum_pairs(row, query, |x, y| (x - y) * (x - y)).sqrt() as f32
            }
        })
    }
}

#[inline(always)]
fn sum_pairs(a: &[f32], b: &[f32], term: impl Fn(f64, f64) -> f64) -> f64 {
    let mut lanes = [0.0; 16];
    let (a_rounds, a_tail) = a.as_chunks::<16>();
    let (b_rounds, b_tail) = b.as_chunks::<16>();
    for (a, b) in a_rounds.iter().zip(b_rounds) {
        for lane in 0..16 {
            lanes[lane] += term(a[lane].into(), b[lane].into());
        }
    }
    let tail = a_tail.iter().zip(b_tail);
    let tail = tail.map(|(&a, &b)| term(a.into(), b.into()));
    lanes.into_iter().chain(tail).sum()
}

/// Widens f16 and bf16 rows as they are loaded, which beats decoding them if each is used only once
/// or twice.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod halves {
    #[cfg(target_arch = "x86_64")]
    use std::arch::x86_64::*;

    #[cfg(target_arch = "x86_64")]
    use bytemuck::cast;
    #[cfg(target_arch = "aarch64")]
    use pulp::aarch64::Neon;
    #[cfg(target_arch = "x86_64")]
    use pulp::x86::{V3, V4};

    use super::{DType, Job};
    use crate::simd::isa::Isa;
    #[cfg(target_arch = "aarch64")]
    use crate::simd::neon::{widen_bf16, widen_f16};

    const MAX_VIEWERS: usize = 6;

    /// Returns false if the job is not of that kind. Its rows are at least `MIN_WIDTH` wide.
    pub(super) fn score(job: &mut Job<'_, '_>) -> bool {
        if !matches!(job.kernel.dtype, DType::F16 | DType::Bf16) || job.viewers.len() > MAX_VIEWERS
        {
            return false;
        }
        match job.cx.isa() {
            // SAFETY: `simd` proves NEON.
            #[cfg(target_arch = "aarch64")]
            Isa::Neon(simd) => unsafe { score_neon(simd, job) },
            // SAFETY: each variant carries proof of its instructions and of F16C.
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(simd, _) => unsafe { score_avx512(simd, job) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(simd, _) => unsafe { score_avx2(simd, job) },
            Isa::Portable => return false,
        }
        true
    }

    #[cfg(target_arch = "aarch64")]
    #[target_feature(enable = "neon")]
    fn score_neon(simd: Neon, job: &mut Job<'_, '_>) {
        // SAFETY: `score` checked that the elements have 16 bits.
        unsafe {
            match job.kernel.dtype {
                DType::Bf16 => job.run::<_, u16, _>(simd, |bits| widen_bf16(simd, bits), None),
                _ => job.run::<_, u16, _>(simd, |bits| widen_f16(simd, bits), None),
            }
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f,avx512dq,avx512vl,avx512bw")]
    fn score_avx512(simd: V4, job: &mut Job<'_, '_>) {
        let bf16 = |bits| cast(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(bits)));
        let f16 = |bits| cast(_mm512_cvtph_ps(bits));
        // SAFETY: `score` checked that the elements have 16 bits.
        unsafe {
            match job.kernel.dtype {
                DType::Bf16 => job.run::<_, u16, _>(simd, bf16, None),
                _ => job.run::<_, u16, _>(simd, f16, None),
            }
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn score_avx2(simd: V3, job: &mut Job<'_, '_>) {
        let bf16 = |bits| cast(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(bits)));
        let f16 = |bits| cast(_mm256_cvtph_ps(bits));
        // SAFETY: `score` checked that the elements have 16 bits.
        unsafe {
            match job.kernel.dtype {
                DType::Bf16 => job.run::<_, u16, _>(simd, bf16, None),
                _ => job.run::<_, u16, _>(simd, f16, None),
            }
        }
    }
}
