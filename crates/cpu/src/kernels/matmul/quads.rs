//! The driver for `few @ many.T` in f32, where `few` has some dozens of rows and each row of `many`
//! is consecutive in memory, as in a linear layer or a search. `many` is read once, and never packed.
//!
//! A *quad* is four neighbours along the depth. A vector holds the same quad of several of the few
//! rows, and is multiplied by one quad of a row of `many`, repeated. So the rows are padded only to a
//! multiple of four or two. Each result is the total of four interleaved sums, however many rows
//! there are.

use std::arch::x86_64::*;

use bytemuck::{Zeroable, cast};
use pulp::Simd;
use pulp::x86::{V3, V4};
use tenside_core::error::Result;
use tenside_core::kernel::Product;
use tenside_core::tensor::DType;

use super::epilogue::Epilogue;
use super::matrix::{MatrixStack, Rows, Sizes, strides};
use crate::Cpu;
use crate::runtime::context::Context;
use crate::runtime::tiling::piece;
use crate::simd::isa::{Isa, called_once};
use crate::simd::prefetch::prefetch;
use crate::simd::transpose::matrix_span;

type Quad = [f32; 4];

/// With fewer rows, dot products are as fast. With more, packing `many` pays.
const ROWS: std::ops::RangeInclusive<usize> = 5..=64;
/// With less depth, totalling the four sums would take much of the time.
const MIN_DEPTH: usize = 128;
/// The few rows must stay in the L2 cache.
const MAX_STAGED_BYTES: usize = 640 << 10;
/// How many vectors of the few rows a register tile has at most.
const TILE_VECTORS: usize = 3;
/// A tile's columns are a multiple of this, which every register tile's divide.
const COLUMN_UNIT: usize = 16;

pub(super) struct QuadProduct {
    sizes: Sizes,
    /// How many rows a vector holds.
    rows_per_vector: usize,
    tile_columns: usize,
}

impl QuadProduct {
    pub(super) fn new(cpu: &Cpu, product: &Product) -> Option<Self> {
        let sizes = Sizes::of(product);
        let rows_per_vector = match cpu.isa {
            Isa::Avx512(..) => 4,
            Isa::Avx2(..) => 2,
            Isa::Portable => return None,
        };
        let suits = [product.a.dtype, product.b.dtype] == [DType::F32; 2]
            && matches!(strides(&product.b.layout), [1, stride] if stride > 0)
            && ROWS.contains(&sizes.rows)
            && sizes.columns >= 4 * sizes.rows
            && (MIN_DEPTH..=MAX_STAGED_BYTES / size_of::<f32>() / sizes.rows)
                .contains(&sizes.depth);
        suits.then(|| Self {
            sizes,
            rows_per_vector,
            tile_columns: ((64 << 10) / sizes.depth)
                .clamp(1, 128)
                .next_multiple_of(COLUMN_UNIT),
        })
    }

    fn tiles_across(&self) -> usize {
        self.sizes.columns.div_ceil(self.tile_columns)
    }

    /// The lengths of a worker's staged rows and sums, and of one row, in quads.
    fn buffer_lens(&self) -> [usize; 3] {
        let rows = self.sizes.rows.next_multiple_of(self.rows_per_vector);
        let quads = self.sizes.depth.div_ceil(4);
        [rows * quads, rows * self.tile_columns / 4, quads]
    }

    pub(super) fn scratch(&self, cpu: &Cpu) -> usize {
        let each = self.buffer_lens().iter().sum::<usize>() * size_of::<Quad>();
        cpu.workers(self.sizes.batches * self.tiles_across()) * each
    }

    pub(super) fn run(
        &self,
        cx: &Context<'_>,
        [few, many]: [&MatrixStack<'_>; 2],
        epilogue: &Epilogue<'_>,
    ) -> Result<()> {
        let Sizes { rows, depth, .. } = self.sizes;
        let across = self.tiles_across();
        let [staged, sums, row] = self.buffer_lens();
        let start = || {
            let buffers = (
                cx.scratch(staged)?,
                cx.scratch::<Quad>(sums)?,
                cx.scratch(row)?,
            );
            Ok((buffers, None))
        };
        let tiles = self.sizes.batches * across;
        cx.tiles_with(tiles, start, |((staged, sums, row), staged_batch), tile| {
            let batch = tile / across;
            if staged_batch.replace(batch) != Some(batch) {
                self.stage(few, batch, row, staged);
            }
            let columns = piece(self.sizes.columns, self.tile_columns, tile % across);
            let many = many.get(batch).borrow(&columns, &(0..depth));
            let tile = Tile {
                staged,
                vectors: rows.div_ceil(self.rows_per_vector),
                many: many.expect("its rows are consecutive f32"),
                columns: columns.len(),
                depth,
                sums,
                stride: self.tile_columns / 4,
            };
            match cx.isa() {
                Isa::Avx512(simd, _) => simd.vectorize(tile.multiplying::<_, 8>(simd)),
                Isa::Avx2(simd, _) => simd.vectorize(tile.multiplying::<_, 4>(simd)),
                Isa::Portable => unreachable!("`new` found AVX2"),
            }
            let sums = sums.as_flattened_mut();
            // SAFETY: tiles do not overlap.
            unsafe { epilogue.finish(batch, 0..rows, columns, sums, self.tile_columns) };
            Ok(())
        })
    }

    /// Lays the few rows out as `[register tiles, quads, the tile's rows]`, padded with zeros.
    fn stage(&self, few: &MatrixStack<'_>, batch: usize, row: &mut [Quad], staged: &mut [Quad]) {
        let Sizes { rows, depth, .. } = self.sizes;
        let mut first = 0;
        for vectors in tile_heights(rows.div_ceil(self.rows_per_vector)) {
            let height = vectors * self.rows_per_vector;
            let own = &mut staged[first * row.len()..][..height * row.len()];
            for nth in 0..height {
                let filled = if first + nth < rows { depth } else { 0 };
                let (values, padding) = row.as_flattened_mut().split_at_mut(filled);
                few.get(batch)
                    .load(first + nth..first + nth + 1, 0..filled, values, depth);
                padding.fill(0.0);
                for (quads, &quad) in own.chunks_exact_mut(height).zip(&*row) {
                    quads[nth] = quad;
                }
            }
            first += height;
        }
    }
}

/// Shares some vectors evenly among as few register tiles as possible.
#[inline(always)]
fn tile_heights(vectors: usize) -> impl ExactSizeIterator<Item = usize> {
    let tiles = vectors.div_ceil(TILE_VECTORS);
    let (each, spare) = (vectors / tiles, vectors % tiles);
    (0..tiles).map(move |nth| each + usize::from(nth < spare))
}

/// The instructions that work on each quad of a vector.
trait Quads: Simd {
    fn repeat(self, quad: Quad) -> Self::f32s;

    /// In each quad's place, the totals of that quad in the four vectors.
    fn totals(self, vectors: [Self::f32s; 4]) -> Self::f32s;
}

macro_rules! quads {
    ($token:ident, $repeat:expr, $low:ident, $high:ident, $shuffle:ident, $add:ident) => {
        impl Quads for $token {
            #[inline(always)]
            fn repeat(self, quad: Quad) -> Self::f32s {
                // SAFETY: the token proves that the CPU has these instructions.
                cast(unsafe { $repeat(cast(quad)) })
            }

            #[inline(always)]
            fn totals(self, vectors: [Self::f32s; 4]) -> Self::f32s {
                let [a, b, c, d] = cast::<_, [_; 4]>(vectors);
                // SAFETY: as above.
                cast(unsafe {
                    let first = $add($low(a, b), $high(a, b));
                    let second = $add($low(c, d), $high(c, d));
                    $add(
                        $shuffle::<0x44>(first, second),
                        $shuffle::<0xEE>(first, second),
                    )
                })
            }
        }
    };
}

/// # Safety
///
/// The CPU has AVX.
#[inline(always)]
unsafe fn repeat_twice(quad: __m128) -> __m256 {
    // SAFETY: as the caller promises.
    unsafe { _mm256_set_m128(quad, quad) }
}

quads!(
    V3,
    repeat_twice,
    _mm256_unpacklo_ps,
    _mm256_unpackhi_ps,
    _mm256_shuffle_ps,
    _mm256_add_ps
);
quads!(
    V4,
    _mm512_broadcast_f32x4,
    _mm512_unpacklo_ps,
    _mm512_unpackhi_ps,
    _mm512_shuffle_ps,
    _mm512_add_ps
);

/// All of the few rows by some of the many.
struct Tile<'t> {
    staged: &'t [Quad],
    /// How many vectors hold one quad of all the few rows.
    vectors: usize,
    many: Rows<'t, f32>,
    columns: usize,
    depth: usize,
    /// It has a row for each staged row, and they lie `stride` apart.
    sums: &'t mut [Quad],
    stride: usize,
}

impl Tile<'_> {
    /// The work of filling the sums, with register tiles of `C` columns.
    fn multiplying<S: Quads, const C: usize>(mut self, simd: S) -> impl FnOnce() {
        let rows_per_vector = size_of::<S::f32s>() / size_of::<Quad>();
        let rows = self.vectors * rows_per_vector;
        assert!(rows * self.depth.div_ceil(4) <= self.staged.len() && self.many.step == 1);
        assert!(matrix_span(self.columns, self.many.stride, self.depth) <= self.many.data.len());
        assert!(self.columns.next_multiple_of(C) <= 4 * self.stride);
        assert!(rows * self.stride <= self.sums.len());
        called_once(
            #[inline(always)]
            move || {
                let lines = C.div_ceil(tile_heights(self.vectors).len());
                for column in (0..self.columns.div_ceil(C)).map(|nth| nth * C) {
                    // The next columns are prefetched, as one run, while these are multiplied.
                    let mut ahead =
                        (self.many.data.as_ptr()).wrapping_add((column + C) * self.many.stride);
                    let mut row = 0;
                    for vectors in tile_heights(self.vectors) {
                        let corner = [row, column];
                        let ahead = (&mut ahead, lines);
                        // SAFETY: the asserts above cover every row and column.
                        unsafe {
                            match vectors {
                                1 => self.multiply::<S, 1, C>(simd, corner, ahead),
                                2 => self.multiply::<S, 2, C>(simd, corner, ahead),
                                _ => self.multiply::<S, TILE_VECTORS, C>(simd, corner, ahead),
                            }
                        }
                        row += vectors * rows_per_vector;
                    }
                }
            },
        )
    }

    /// Computes a register tile of `V` vectors of rows by `C` columns. For each cache line along the
    /// depth, it prefetches `lines` lines at `ahead`.
    ///
    /// # Safety
    ///
    /// `staged` and `sums` have these rows, `many` has all the tile's columns, and `sums` has room for
    /// `C` columns from `column` on.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn multiply<S: Quads, const V: usize, const C: usize>(
        &mut self,
        simd: S,
        [row, column]: [usize; 2],
        (ahead, lines): (&mut *const f32, usize),
    ) {
        let rows_per_vector = size_of::<S::f32s>() / size_of::<Quad>();
        let mut starts = [self.many.data.as_ptr(); C];
        for nth in 0..C {
            // A column past the end repeats the last one.
            starts[nth] =
                starts[nth].wrapping_add((column + nth).min(self.columns - 1) * self.many.stride);
        }
        let staged = self.staged[row * self.depth.div_ceil(4)..].as_ptr();
        let mut staged = staged.cast::<[S::f32s; V]>();
        let mut totals = [[S::f32s::zeroed(); V]; C];
        let mut at = 0;
        macro_rules! step {
            (|$start:ident| $quad:expr) => {
                // SAFETY: the quad lies within the depth, or is padded from what does.
                unsafe {
                    let vectors = staged.read_unaligned();
                    for nth in 0..C {
                        let $start = starts[nth].add(at);
                        let quad = simd.repeat($quad);
                        for each in 0..V {
                            totals[nth][each] =
                                simd.mul_add_e_f32s(quad, vectors[each], totals[nth][each]);
                        }
                    }
                    staged = staged.add(1);
                }
                at = at.wrapping_add(4);
            };
            () => {
                step!(|start| start.cast::<Quad>().read());
            };
        }
        for _ in 0..self.depth / 16 {
            for _ in 0..lines {
                prefetch(*ahead);
                *ahead = ahead.wrapping_add(16);
            }
            step!();
            step!();
            step!();
            step!();
        }
        for _ in 0..self.depth % 16 / 4 {
            step!();
        }
        if let len @ 1.. = self.depth % 4 {
            step!(|start| [
                start.read(),
                if len > 1 { start.add(1).read() } else { 0.0 },
                if len > 2 { start.add(2).read() } else { 0.0 },
                0.0
            ]);
        }
        let _ = (staged, at);
        for first in (0..C / 4).map(|nth| 4 * nth) {
            for each in 0..V {
                let of = |nth: usize| totals[first + nth][each];
                let quads = simd.totals([of(0), of(1), of(2), of(3)]);
                for nth in 0..rows_per_vector {
                    let to =
                        (row + each * rows_per_vector + nth) * self.stride + (column + first) / 4;
                    // SAFETY: the vector has this quad, and `sums` has room for it.
                    unsafe {
                        let quad = (&raw const quads).cast::<Quad>().add(nth).read();
                        self.sums.as_mut_ptr().add(to).write(quad);
                    }
                }
            }
        }
    }
}
