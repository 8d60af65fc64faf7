//! The AVX-512 driver for `few @ many.T` in f32, where `few` has up to some dozens of rows and each
//! row of `many` is consecutive in memory, as in a linear layer or a search. `many` is read once, and
//! never packed.
//!
//! A *quad* is four neighbours along the depth. A vector holds the same quad of four of the few rows,
//! and is multiplied by one quad of a row of `many`, repeated. So the rows are padded to a multiple of
//! 4, where the blocked driver would pad them to one of 16. With AVX2, that driver is as fast.

use std::arch::x86_64::__m512;

use bytemuck::{Zeroable, cast};
use pulp::x86::V4;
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

/// With fewer rows, dot products are as fast. With more, the blocked driver is.
const ROWS: std::ops::RangeInclusive<usize> = 9..=48;
/// With less depth, totalling the four sums would take much of the time.
const MIN_DEPTH: usize = 128;
/// The few rows must stay in the L2 cache.
const MAX_STAGED_BYTES: usize = 640 << 10;
/// How many vectors of the few rows a register tile has at most.
const TILE_VECTORS: usize = 3;
const REGISTER_COLUMNS: usize = 8;
const ROWS_PER_VECTOR: usize = 4;
/// A tile's columns are a multiple of this, so that its rows are whole cache lines.
const COLUMN_UNIT: usize = 16;

pub(super) struct QuadProduct {
    sizes: Sizes,
    simd: V4,
    tile_columns: usize,
}

impl QuadProduct {
    pub(super) fn new(cpu: &Cpu, product: &Product) -> Option<Self> {
        let sizes = Sizes::of(product);
        let Isa::Avx512(simd, _) = cpu.isa else {
            return None;
        };
        let suits = [product.a.dtype, product.b.dtype] == [DType::F32; 2]
            && matches!(strides(&product.b.layout), [1, stride] if stride > 0)
            && ROWS.contains(&sizes.rows)
            && sizes.columns >= 4 * sizes.rows
            && (MIN_DEPTH..=MAX_STAGED_BYTES / size_of::<f32>() / sizes.rows)
                .contains(&sizes.depth);
        suits.then(|| Self {
            sizes,
            simd,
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
        let rows = self.sizes.rows.next_multiple_of(ROWS_PER_VECTOR);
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
                vectors: rows.div_ceil(ROWS_PER_VECTOR),
                many: many.expect("its rows are consecutive f32"),
                columns: columns.len(),
                depth,
                sums,
                stride: self.tile_columns / 4,
            };
            tile.multiply(self.simd);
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
        for vectors in tile_heights(rows.div_ceil(ROWS_PER_VECTOR)) {
            let height = vectors * ROWS_PER_VECTOR;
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

/// In each quad's place, the totals of that quad in the four vectors.
#[inline(always)]
fn totals_of(simd: V4, [a, b, c, d]: [__m512; 4]) -> [Quad; ROWS_PER_VECTOR] {
    let x = simd.avx512f;
    let first = x._mm512_add_ps(x._mm512_unpacklo_ps(a, b), x._mm512_unpackhi_ps(a, b));
    let second = x._mm512_add_ps(x._mm512_unpacklo_ps(c, d), x._mm512_unpackhi_ps(c, d));
    let low = x._mm512_shuffle_ps::<0x44>(first, second);
    cast(x._mm512_add_ps(low, x._mm512_shuffle_ps::<0xEE>(first, second)))
}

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
    /// Fills the sums.
    fn multiply(mut self, simd: V4) {
        let rows = self.vectors * ROWS_PER_VECTOR;
        assert!(rows * self.depth.div_ceil(4) <= self.staged.len() && self.many.step == 1);
        assert!(matrix_span(self.columns, self.many.stride, self.depth) <= self.many.data.len());
        assert!(self.columns.next_multiple_of(REGISTER_COLUMNS) <= 4 * self.stride);
        assert!(rows * self.stride <= self.sums.len());
        simd.vectorize(called_once(
            #[inline(always)]
            move || {
                let lines = REGISTER_COLUMNS.div_ceil(tile_heights(self.vectors).len());
                for column in
                    (0..self.columns.div_ceil(REGISTER_COLUMNS)).map(|nth| nth * REGISTER_COLUMNS)
                {
                    // The next columns are prefetched, as one run, while these are multiplied.
                    let mut ahead = (self.many.data.as_ptr())
                        .wrapping_add((column + REGISTER_COLUMNS) * self.many.stride);
                    let mut row = 0;
                    for vectors in tile_heights(self.vectors) {
                        let corner = [row, column];
                        let ahead = (&mut ahead, lines);
                        // SAFETY: the asserts above cover every row and column.
                        unsafe {
                            match vectors {
                                1 => self.multiply_in_registers::<1>(simd, corner, ahead),
                                2 => self.multiply_in_registers::<2>(simd, corner, ahead),
                                _ => {
                                    self.multiply_in_registers::<TILE_VECTORS>(simd, corner, ahead)
                                }
                            }
                        }
                        row += vectors * ROWS_PER_VECTOR;
                    }
                }
            },
        ));
    }

    /// Computes a register tile of `V` vectors of rows by [`REGISTER_COLUMNS`]. For each cache line along the
    /// depth, it prefetches `lines` lines at `ahead`.
    ///
    /// # Safety
    ///
    /// `staged` and `sums` have these rows, `many` has all the tile's columns, and `sums` has room for
    /// a register tile's columns from `column` on.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn multiply_in_registers<const V: usize>(
        &mut self,
        simd: V4,
        [row, column]: [usize; 2],
        (ahead, lines): (&mut *const f32, usize),
    ) {
        let mut starts = [self.many.data.as_ptr(); REGISTER_COLUMNS];
        for nth in 0..REGISTER_COLUMNS {
            // A column past the end repeats the last one.
            starts[nth] =
                starts[nth].wrapping_add((column + nth).min(self.columns - 1) * self.many.stride);
        }
        let staged = self.staged[row * self.depth.div_ceil(4)..].as_ptr();
        let mut staged = staged.cast::<[__m512; V]>();
        let mut totals = [[__m512::zeroed(); V]; REGISTER_COLUMNS];
        let mut at = 0;
        macro_rules! step {
            (|$start:ident| $quad:expr) => {
                // SAFETY: the quad lies within the depth, or is padded from what does.
                unsafe {
                    let vectors = staged.read_unaligned();
                    for nth in 0..REGISTER_COLUMNS {
                        let $start = starts[nth].add(at);
                        let quad = simd.avx512f._mm512_broadcast_f32x4(cast::<Quad, _>($quad));
                        for each in 0..V {
                            totals[nth][each] = simd.avx512f._mm512_fmadd_ps(
                                quad,
                                vectors[each],
                                totals[nth][each],
                            );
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
        for first in (0..REGISTER_COLUMNS / 4).map(|nth| 4 * nth) {
            for each in 0..V {
                let of = |nth: usize| totals[first + nth][each];
                let quads = totals_of(simd, [of(0), of(1), of(2), of(3)]);
                for nth in 0..ROWS_PER_VECTOR {
                    let to =
                        (row + each * ROWS_PER_VECTOR + nth) * self.stride + (column + first) / 4;
                    // SAFETY: `sums` has room for this quad.
                    unsafe { self.sums.as_mut_ptr().add(to).write(quads[nth]) };
                }
            }
        }
    }
}
