//! Softmax and the layer norms. Rows are copied to scratch space, and read a few times from cache.
//!
//! Short rows are taken several at a time, and each pass goes over all of them, so that one row's
//! sum or square root need not wait for another's.

mod passes;
mod statistics;

use pulp::Simd;
use tenside_core::error::Result;
use tenside_core::kernel::{Compute, Operand, RowNorm, RowNormKind};

use self::passes::{Affine, PART_LEN, Passes};
use self::statistics::MAX_ROWS;
use crate::Cpu;
use crate::operands::flat::Writer;
use crate::operands::strided::outgrows_cache;
use crate::runtime::context::{Context, Scratch};
use crate::runtime::tiling::{elementwise_tile_len, piece, pieces};
use crate::simd::isa::{Isa, vectorized};
use crate::simd::number::with_float;
use crate::simd::real::Real;
use crate::simd::stream::Fence;

/// Roughly how many vector instructions each element takes.
const STEPS: usize = 10;

struct RowTiling {
    len: usize,
    rows: usize,
    /// How many rows are in scratch space at once.
    group: usize,
    tile_rows: usize,
}

impl RowTiling {
    fn new(norm: &RowNorm) -> Self {
        let len = norm.output.size_from_end(0);
        let count = norm.output.count();
        let rows = count / len;
        let group = (PART_LEN / len).clamp(1, MAX_ROWS).min(rows);
        let tile_rows = elementwise_tile_len(count, STEPS).div_ceil(len);
        Self {
            len,
            rows,
            group,
            tile_rows: tile_rows.next_multiple_of(group),
        }
    }

    fn tiles(&self) -> usize {
        self.rows.div_ceil(self.tile_rows)
    }
}

pub(crate) fn scratch(cpu: &Cpu, norm: &RowNorm) -> usize {
    let tiling = RowTiling::new(norm);
    let vectors = norm.weight.iter().chain(&norm.bias).count();
    let rows = cpu.workers(tiling.tiles()) * tiling.group + vectors;
    Compute::of(norm.input.dtype).dtype().bytes_for(tiling.len) * rows
}

pub(crate) fn run(cx: &Context<'_>, norm: &RowNorm) -> Result<()> {
    with_float!(norm.input.dtype, |T| run_in::<T>(cx, norm))
}

/// The order of a row's sum depends on the width of a vector. A quantiser often follows a layer norm,
/// and can turn its last bit into a whole step. So AVX-512 leaves these to AVX2, and the two agree.
fn isa_for(best: Isa, kind: RowNormKind) -> Isa {
    match kind {
        RowNormKind::Layer { .. } | RowNormKind::Rms { .. } => best.up_to_avx2(),
        RowNormKind::Softmax | RowNormKind::LogSoftmax => best,
    }
}

fn run_in<T: Real>(cx: &Context<'_>, norm: &RowNorm) -> Result<()> {
    let tiling = RowTiling::new(norm);
    let RowTiling {
        len,
        rows,
        group,
        tile_rows,
    } = tiling;
    let stage = |vector: &Operand| -> Result<Scratch<'_, T>> {
        let mut values = cx.scratch(len)?;
        cx.reader(vector).load(0, &mut values);
        Ok(values)
    };
    let weight = norm.weight.as_ref().map(stage).transpose()?;
    let bias = norm.bias.as_ref().map(stage).transpose()?;
    let input = cx.reader(&norm.input);
    let streams = outgrows_cache(&norm.output) && !input.is_in_place();
    let results = Results {
        weight: weight.as_deref(),
        bias: bias.as_deref(),
        // SAFETY: each thread's state has a fence, and each row is written once.
        output: unsafe { cx.writer(&norm.output).streaming(streams) },
        len,
    };
    let isa = isa_for(cx.isa(), norm.kind);
    let start = || Ok((cx.scratch::<T>(group * len)?, Fence));
    cx.tiles_with(tiling.tiles(), start, |(stage, _), tile| {
        for some_rows in pieces(piece(rows, tile_rows, tile), group) {
            let first = some_rows.start * len;
            let values = &mut stage[..some_rows.len() * len];
            for (nth, part) in values.chunks_mut(PART_LEN).enumerate() {
                cx.check_cancel_sometimes(nth)?;
                input.load(first + nth * PART_LEN, part);
            }
            let next = input.prefetch_address(first + values.len());
            let next = next.filter(|_| norm.input.dtype == T::DTYPE);
            vectorized!(isa, |simd| {
                let passes = Passes::new(simd, cx, values, next);
                let mut affines = [Affine::default(); MAX_ROWS];
                let affines = &mut affines[..some_rows.len()];
                match norm.kind {
                    RowNormKind::Softmax => passes.softmax(values, affines)?,
                    RowNormKind::LogSoftmax => passes.log_softmax(values, affines)?,
                    RowNormKind::Layer { eps } | RowNormKind::Rms { eps } => {
                        let centres = matches!(norm.kind, RowNormKind::Layer { .. });
                        passes.standardise(values, centres, eps, affines)?;
                    }
                }
                // SAFETY: each row belongs to one tile.
                unsafe { results.store(passes, first, values, affines) }
            })?;
        }
        Ok(())
    })
}

struct Results<'a, T> {
    weight: Option<&'a [T]>,
    bias: Option<&'a [T]>,
    output: Writer<'a>,
    len: usize,
}

impl<T: Real> Results<'_, T> {
    /// Takes each row's last steps, and writes the rows from the index `first` on.
    ///
    /// # Safety
    ///
    /// The caller has exclusive access to these rows of the output.
    #[inline(always)]
    unsafe fn store<S: Simd>(
        &self,
        passes: Passes<'_, S>,
        first: usize,
        values: &mut [T],
        affines: &[Affine<T>],
    ) -> Result<()> {
        // SAFETY: as the caller promises.
        let mut direct = unsafe { self.output.direct::<T>(first, values.len()) };
        for (row, (values, affine)) in values.chunks_exact_mut(self.len).zip(affines).enumerate() {
            for (nth, part) in values.chunks_mut(PART_LEN).enumerate() {
                passes.cx.check_cancel_sometimes(nth)?;
                let column = nth * PART_LEN;
                let index = row * self.len + column;
                let to = direct.as_deref_mut().map(|all| &mut all[index..]);
                let weight = self.weight.map(|all| &all[column..]);
                let bias = self.bias.map(|all| &all[column..]);
                passes.transform(part, affine, [weight, bias], to);
                if direct.is_none() {
                    // SAFETY: as the caller promises.
                    unsafe { self.output.store(first + index, part) };
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
