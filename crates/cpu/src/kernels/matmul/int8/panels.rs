//! Many rows, side by side in the lanes with four elements to a lane. The weights' codes are
//! unpacked once for all of them, and broadcast four at a time.

use std::arch::x86_64::*;
use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast, cast_ref, cast_slice, cast_slice_mut};
use pulp::Simd;
use pulp::x86::{V3, V4};
use tenside_core::error::Result;
use tenside_core::tensor::DType;

use super::{DEPTH, Rounded, halves, stored};
use crate::Cpu;
use crate::dtypes::narrow::blocks::{Codes, Scheme, whole, with_block_type};
use crate::kernels::matmul::epilogue::{BAND, Epilogue};
use crate::kernels::matmul::matrix::{Matrix, Rows, Sizes, Stack};
use crate::kernels::matmul::micro::ROWS;
use crate::runtime::context::Context;
use crate::runtime::tiling::{piece, pieces};
use crate::simd::isa::Isa;
use crate::simd::prefetch::prefetch;

const WIDTH: usize = 32;
/// With fewer rows, decoding the weights to f32 is as quick.
const LEAST_ROWS: usize = 5;
/// How many rows meet each unpacked weight.
const MOST_ROWS: usize = 8 * WIDTH;

/// `WIDTH` of [`Rounded`], side by side.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Panel {
    fours: [[u32; WIDTH]; DEPTH / 4],
    sums: [[f32; WIDTH]; 16],
    scales: [f32; WIDTH],
}

impl Panel {
    fn fill(&mut self, rows: impl Iterator<Item = Rounded>) {
        *self = Self::zeroed();
        for (lane, row) in rows.enumerate() {
            self.scales[lane] = row.scale[0];
            for (fours, &four) in self.fours.iter_mut().zip(cast_slice(&row.codes)) {
                fours[lane] = four;
            }
            for (sums, sum) in self.sums.iter_mut().zip(row.sums) {
                sums[lane] = sum;
            }
        }
    }
}

/// Unpacks `depth` elements of some lines, so that a value is `scale * code + offset`.
#[target_feature(enable = "avx2,fma,f16c")]
fn unpack(simd: V3, dtype: DType, lines: Rows<'_, u8>, depth: usize, out: &mut [Codes]) {
    with_block_type!(dtype, I8, |DTYPE| {
        const SCHEME: Scheme = Scheme::of(DTYPE);
        for (nth, out) in out.iter_mut().enumerate() {
            let mut bytes = &lines.data[nth * lines.stride..][..DTYPE.bytes_for(depth)];
            for at in (0..DTYPE.bytes_for(DEPTH)).step_by(64) {
                prefetch(bytes.as_ptr().wrapping_add(ROWS * lines.stride + at));
            }
            let mut padded;
            if DTYPE == DType::I8 && depth < DEPTH {
                padded = [0; DEPTH];
                padded[..depth].copy_from_slice(bytes);
                bytes = &padded;
            }
            out.unpack(
                simd,
                DTYPE,
                whole(DTYPE, bytes),
                #[inline(always)]
                |bits| halves(bits),
            );
            if !SCHEME.has_offsets {
                for nth in 0..16 {
                    out.steps.offsets[nth] = -SCHEME.zero() * out.steps.scales[nth];
                }
            }
        }
    });
}

/// What to add to rows of `sums` that lie `stride` apart: `weights @ panel.T`.
struct Task<'a> {
    weights: &'a [Codes; ROWS],
    panel: &'a Panel,
    /// How many of the panel's rows and of the weights' groups are in use.
    rows: usize,
    groups: usize,
    sums: &'a mut [f32],
    stride: usize,
}

#[target_feature(enable = "avx512vnni,avx512dq,avx512vl")]
fn multiply_vnni<const FOURS: usize>(simd: V4, task: Task<'_>) {
    let dot = |sum, codes, x| cast(_mm512_dpbusd_epi32(cast(sum), cast(codes), cast(x)));
    let float = |dots| cast(_mm512_cvtepi32_ps(cast(dots)));
    match task.rows {
        ..=16 => multiply::<_, FOURS, ROWS, 1>(simd, task, dot, float),
        _ => multiply::<_, FOURS, ROWS, 2>(simd, task, dot, float),
    }
}

/// Pairs of products must fit in 16 bits, so the codes have fewer than eight.
#[target_feature(enable = "avx2,fma")]
fn multiply_avx2<const FOURS: usize>(simd: V3, task: Task<'_>) {
    let dot = |sum, codes, x| {
        let pairs = _mm256_maddubs_epi16(cast(codes), cast(x));
        let dots = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
        cast(_mm256_add_epi32(cast(sum), dots))
    };
    let float = |dots| cast(_mm256_cvtepi32_ps(cast(dots)));
    match task.rows {
        ..=8 => multiply::<_, FOURS, ROWS, 1>(simd, task, dot, float),
        _ => multiply::<_, FOURS, 3, 2>(simd, task, dot, float),
    }
}

/// Goes `R` lines of weights by `W` vectors at a time. A group has `FOURS` fours.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn multiply<S: Simd, const FOURS: usize, const R: usize, const W: usize>(
    simd: S,
    task: Task<'_>,
    dot: impl Fn(S::u32s, S::u32s, S::u32s) -> S::u32s,
    float: impl Fn(S::u32s) -> S::f32s,
) {
    let (panel, width) = (task.panel, W * S::F32_LANES);
    for first in (0..task.rows.min(WIDTH)).step_by(width) {
        let first = first.min(WIDTH - width);
        let floats = |lanes: &[f32; WIDTH]| -> [S::f32s; W] {
            bytemuck::pod_read_unaligned(cast_slice(&lanes[first..][..width]))
        };
        for (nth, weights) in task.weights.as_chunks::<R>().0.iter().enumerate() {
            let mut totals = [[S::f32s::zeroed(); W]; R];
            for group in 0..task.groups.min(DEPTH / 4 / FOURS) {
                let mut dots = [[S::u32s::zeroed(); W]; R];
                for four in group * FOURS..(group + 1) * FOURS {
                    let x: [S::u32s; W] = bytemuck::pod_read_unaligned(cast_slice(
                        &panel.fours[four][first..][..width],
                    ));
                    for row in 0..R {
                        let codes = simd.splat_u32s(cast_ref::<_, [u32; 96]>(&weights[row])[four]);
                        for part in 0..W {
                            dots[row][part] = dot(dots[row][part], codes, x[part]);
                        }
                    }
                }
                let x_sums = floats(&panel.sums[group]);
                for row in 0..R {
                    let scale = simd.splat_f32s(weights[row].steps.scales[group]);
                    let offset = simd.splat_f32s(weights[row].steps.offsets[group]);
                    for part in 0..W {
                        let total = &mut totals[row][part];
                        *total = simd.mul_add_f32s(float(dots[row][part]), scale, *total);
                        *total = simd.mul_add_f32s(x_sums[part], offset, *total);
                    }
                }
            }
            let scales = floats(&panel.scales);
            for row in 0..R {
                let sums = &mut task.sums[(nth * R + row) * task.stride + first..][..width];
                let sums: &mut [S::f32s] = cast_slice_mut(sums);
                for part in 0..W {
                    sums[part] = simd.mul_add_f32s(totals[row][part], scales[part], sums[part]);
                }
            }
        }
    }
}

pub(crate) struct Panels {
    simd: V3,
    /// Set if the CPU has AVX512-VNNI.
    vnni: Option<V4>,
    dtype: DType,
    sizes: Sizes,
}

impl Panels {
    pub(super) fn new(isa: Isa, dtype: DType, sizes: Sizes) -> Option<Self> {
        let vnni = match isa {
            Isa::Avx512(simd, _) if is_x86_feature_detected!("avx512vnni") => Some(simd),
            Isa::Avx2(..) if Scheme::of(dtype).levels < 256 => None,
            _ => return None,
        };
        let simd = isa.avx2().filter(|_| sizes.rows >= LEAST_ROWS)?;
        Some(Self {
            simd,
            vnni,
            dtype,
            sizes,
        })
    }

    fn width(&self) -> usize {
        self.sizes.rows.min(MOST_ROWS).next_multiple_of(WIDTH)
    }

    fn panels(&self) -> usize {
        self.width() / WIDTH * self.sizes.depth.div_ceil(DEPTH)
    }

    pub(super) fn scratch(&self, cpu: &Cpu) -> usize {
        let sums = cpu.workers(self.sizes.columns.div_ceil(BAND)) * BAND * self.width();
        self.panels()
            .saturating_mul(size_of::<Panel>())
            .saturating_add(sums * size_of::<f32>())
    }

    /// The epilogue is given `weights @ a.T`.
    pub(super) fn run(
        &self,
        cx: &Context<'_>,
        a: &Stack<'_>,
        weights: &Stack<'_>,
        epilogue: &Epilogue<'_>,
    ) -> Result<()> {
        let (sizes, group) = (self.sizes, Scheme::of(self.dtype).group);
        let mut panels = cx.scratch::<Panel>(self.panels())?;
        for batch in 0..sizes.batches {
            let a = a.get(batch);
            for rows in pieces(0..sizes.rows, MOST_ROWS) {
                let across = rows.len().div_ceil(WIDTH);
                let panels = &mut panels[..across * sizes.depth.div_ceil(DEPTH)];
                cx.chunks_with(
                    panels,
                    across,
                    || Ok(()),
                    |(), nth, panels| {
                        let depth = || piece(sizes.depth, DEPTH, nth);
                        for (panel, rows) in panels.iter_mut().zip(pieces(rows.clone(), WIDTH)) {
                            panel.fill(
                                rows.map(|row| Rounded::new(cx.isa(), &a, row, depth(), group)),
                            );
                        }
                        Ok(())
                    },
                )?;
                cx.check()?;
                self.multiply_all(cx, &weights.get(batch), panels, epilogue, batch, rows)?;
            }
        }
        Ok(())
    }

    fn multiply_all(
        &self,
        cx: &Context<'_>,
        weights: &Matrix<'_>,
        panels: &[Panel],
        epilogue: &Epilogue<'_>,
        batch: usize,
        rows: Range<usize>,
    ) -> Result<()> {
        let (sizes, stride, group) = (self.sizes, self.width(), Scheme::of(self.dtype).group);
        let start = || Ok((cx.scratch::<f32>(BAND * stride)?, [Codes::zeroed(); ROWS]));
        let tiles = sizes.columns.div_ceil(BAND);
        cx.tiles_with(tiles, start, |(sums, codes), tile| {
            let band = piece(sizes.columns, BAND, tile);
            sums.fill(0.0);
            for (lines, sums) in pieces(band.clone(), ROWS).zip(sums.chunks_mut(ROWS * stride)) {
                for (nth, panels) in panels.chunks(rows.len().div_ceil(WIDTH)).enumerate() {
                    cx.check_sometimes(nth)?;
                    let depth = piece(sizes.depth, DEPTH, nth);
                    let (stored, out) = (
                        stored(weights, lines.start, depth.start),
                        &mut codes[..lines.len()],
                    );
                    // SAFETY: `new` got `simd` from an `Isa`, so the CPU has AVX2, FMA and F16C.
                    unsafe { unpack(self.simd, self.dtype, stored, depth.len(), out) };
                    for (nth, panel) in panels.iter().enumerate() {
                        let task = Task {
                            weights: codes,
                            panel,
                            rows: rows.len() - nth * WIDTH,
                            groups: depth.len().div_ceil(group),
                            sums: &mut sums[nth * WIDTH..],
                            stride,
                        };
                        // SAFETY: `new` found the instructions.
                        unsafe {
                            match (self.vnni, group) {
                                (Some(simd), 16) => multiply_vnni::<4>(simd, task),
                                (Some(simd), _) => multiply_vnni::<8>(simd, task),
                                (None, 16) => multiply_avx2::<4>(self.simd, task),
                                (None, _) => multiply_avx2::<8>(self.simd, task),
                            }
                        }
                    }
                }
            }
            // SAFETY: tiles do not overlap.
            unsafe { epilogue.finish(batch, band, rows.clone(), sums, stride) };
            Ok(())
        })
    }
}
