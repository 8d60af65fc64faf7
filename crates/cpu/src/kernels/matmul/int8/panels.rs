//! The int8 driver for many rows.
//!
//! Each vector lane holds a *quad*, four consecutive codes of one row. The weights' codes are
//! unpacked once for all the rows, and broadcast a quad at a time.

use std::arch::x86_64::*;
use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast, cast_ref, cast_slice, cast_slice_mut};
use pulp::Simd;
use pulp::x86::{V3, V4};
use tenside_core::error::Result;
use tenside_core::tensor::DType;

use super::{PART_LEN, QuantizedRow, decode_f16s, stored};
use crate::Cpu;
use crate::dtypes::narrow::blocks::{Scheme, Unpacked, exact_block, with_block_type};
use crate::kernels::matmul::epilogue::{BAND_ROWS, Epilogue};
use crate::kernels::matmul::matrix::{Matrix, MatrixStack, Rows, Sizes};
use crate::kernels::matmul::micro::REGISTER_ROWS;
use crate::runtime::context::Context;
use crate::runtime::tiling::{piece, pieces};
use crate::simd::isa::Isa;
use crate::simd::prefetch::prefetch;

const PANEL_ROWS: usize = 32;
/// With fewer rows, decoding the weights to f32 is as quick.
const MIN_ROWS: usize = 5;
/// How many rows share one unpacking of the weights.
const MAX_ROWS: usize = 8 * PANEL_ROWS;

/// `PANEL_ROWS` quantised rows, interleaved so that each has its own lane.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Panel {
    quads: [[u32; PANEL_ROWS]; PART_LEN / 4],
    sums: [[f32; PANEL_ROWS]; 16],
    scales: [f32; PANEL_ROWS],
}

impl Panel {
    fn fill(&mut self, rows: impl Iterator<Item = QuantizedRow>) {
        *self = Self::zeroed();
        for (lane, row) in rows.enumerate() {
            self.scales[lane] = row.scale[0];
            for (quads, &quad) in self.quads.iter_mut().zip(cast_slice(&row.codes)) {
                quads[lane] = quad;
            }
            for (sums, sum) in self.sums.iter_mut().zip(row.sums) {
                sums[lane] = sum;
            }
        }
    }
}

/// Unpacks `depth` weights from each of some lines, so that a value is `scale * code + offset`.
#[target_feature(enable = "avx2,fma,f16c")]
fn unpack(simd: V3, dtype: DType, lines: Rows<'_, u8>, depth: usize, out: &mut [Unpacked]) {
    with_block_type!(dtype, I8, |DTYPE| {
        const SCHEME: Scheme = Scheme::of(DTYPE);
        for (nth, out) in out.iter_mut().enumerate() {
            let mut bytes = &lines.data[nth * lines.stride..][..DTYPE.bytes_for(depth)];
            for at in (0..DTYPE.bytes_for(PART_LEN)).step_by(64) {
                prefetch(
                    bytes
                        .as_ptr()
                        .wrapping_add(REGISTER_ROWS * lines.stride + at),
                );
            }
            let mut padded;
            if DTYPE == DType::I8 && depth < PART_LEN {
                padded = [0; PART_LEN];
                padded[..depth].copy_from_slice(bytes);
                bytes = &padded;
            }
            out.unpack(
                simd,
                DTYPE,
                exact_block(DTYPE, bytes),
                #[inline(always)]
                |bits| decode_f16s(bits),
            );
            if !SCHEME.has_offsets {
                for nth in 0..16 {
                    out.groups.offsets[nth] = -SCHEME.zero() * out.groups.scales[nth];
                }
            }
        }
    });
}

/// The arguments for adding `weights @ panel.T` to `sums`, whose rows start `stride` apart.
struct PanelProduct<'a> {
    weights: &'a [Unpacked; REGISTER_ROWS],
    panel: &'a Panel,
    /// How many of the panel's rows and of the weights' groups are in use.
    rows: usize,
    groups: usize,
    sums: &'a mut [f32],
    stride: usize,
}

#[target_feature(enable = "avx512vnni,avx512dq,avx512vl")]
fn multiply_vnni<const QUADS: usize>(simd: V4, product: PanelProduct<'_>) {
    let dot = |sum, codes, x| cast(_mm512_dpbusd_epi32(cast(sum), cast(codes), cast(x)));
    let float = |dots| cast(_mm512_cvtepi32_ps(cast(dots)));
    match product.rows {
        ..=16 => multiply::<_, QUADS, REGISTER_ROWS, 1>(simd, product, dot, float),
        _ => multiply::<_, QUADS, REGISTER_ROWS, 2>(simd, product, dot, float),
    }
}

/// A sum of two products must fit in 16 bits, so the weights' codes must have under eight bits.
#[target_feature(enable = "avx2,fma")]
fn multiply_avx2<const QUADS: usize>(simd: V3, product: PanelProduct<'_>) {
    let dot = |sum, codes, x| {
        let pairs = _mm256_maddubs_epi16(cast(codes), cast(x));
        let dots = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
        cast(_mm256_add_epi32(cast(sum), dots))
    };
    let float = |dots| cast(_mm256_cvtepi32_ps(cast(dots)));
    match product.rows {
        ..=8 => multiply::<_, QUADS, REGISTER_ROWS, 1>(simd, product, dot, float),
        _ => multiply::<_, QUADS, 3, 2>(simd, product, dot, float),
    }
}

/// Multiplies `R` lines of weights by `W` vectors of rows at a time. A group has `QUADS` quads.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn multiply<S: Simd, const QUADS: usize, const R: usize, const W: usize>(
    simd: S,
    product: PanelProduct<'_>,
    dot: impl Fn(S::u32s, S::u32s, S::u32s) -> S::u32s,
    float: impl Fn(S::u32s) -> S::f32s,
) {
    let panel = product.panel;
    let width = W * S::F32_LANES;
    for first in (0..product.rows.min(PANEL_ROWS)).step_by(width) {
        let first = first.min(PANEL_ROWS - width);
        let floats = |lanes: &[f32; PANEL_ROWS]| -> [S::f32s; W] {
            bytemuck::pod_read_unaligned(cast_slice(&lanes[first..][..width]))
        };
        for (nth, weights) in product.weights.as_chunks::<R>().0.iter().enumerate() {
            let mut totals = [[S::f32s::zeroed(); W]; R];
            for group in 0..product.groups.min(PART_LEN / 4 / QUADS) {
                let mut dots = [[S::u32s::zeroed(); W]; R];
                for quad in group * QUADS..(group + 1) * QUADS {
                    let x: [S::u32s; W] = bytemuck::pod_read_unaligned(cast_slice(
                        &panel.quads[quad][first..][..width],
                    ));
                    for row in 0..R {
                        let codes = simd.splat_u32s(cast_ref::<_, [u32; 96]>(&weights[row])[quad]);
                        for part in 0..W {
                            dots[row][part] = dot(dots[row][part], codes, x[part]);
                        }
                    }
                }
                let x_sums = floats(&panel.sums[group]);
                for row in 0..R {
                    let scale = simd.splat_f32s(weights[row].groups.scales[group]);
                    let offset = simd.splat_f32s(weights[row].groups.offsets[group]);
                    for part in 0..W {
                        let total = &mut totals[row][part];
                        *total = simd.mul_add_f32s(float(dots[row][part]), scale, *total);
                        *total = simd.mul_add_f32s(x_sums[part], offset, *total);
                    }
                }
            }
            let scales = floats(&panel.scales);
            for row in 0..R {
                let sums = &mut product.sums[(nth * R + row) * product.stride + first..][..width];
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
    pub(super) fn new(cpu: &Cpu, dtype: DType, sizes: Sizes) -> Option<Self> {
        let vnni = match cpu.isa {
            Isa::Avx512(simd, _) if cpu.extensions.has_vnni() => Some(simd),
            _ if Scheme::of(dtype).levels < 256 => None,
            _ => return None,
        };
        let simd = cpu.isa.avx2().filter(|_| sizes.rows >= MIN_ROWS)?;
        Some(Self {
            simd,
            vnni,
            dtype,
            sizes,
        })
    }

    fn width(&self) -> usize {
        self.sizes.rows.min(MAX_ROWS).next_multiple_of(PANEL_ROWS)
    }

    fn panels(&self) -> usize {
        self.width() / PANEL_ROWS * self.sizes.depth.div_ceil(PART_LEN)
    }

    pub(super) fn scratch(&self, cpu: &Cpu) -> usize {
        let sums = cpu.workers(self.sizes.columns.div_ceil(BAND_ROWS)) * BAND_ROWS * self.width();
        self.panels()
            .saturating_mul(size_of::<Panel>())
            .saturating_add(sums * size_of::<f32>())
    }

    /// The epilogue is given `weights @ a.T`.
    pub(super) fn run(
        &self,
        cx: &Context<'_>,
        a: &MatrixStack<'_>,
        weights: &MatrixStack<'_>,
        epilogue: &Epilogue<'_>,
    ) -> Result<()> {
        let sizes = self.sizes;
        let group = Scheme::of(self.dtype).group;
        let mut panels = cx.scratch::<Panel>(self.panels())?;
        for batch in 0..sizes.batches {
            let a = a.get(batch);
            for rows in pieces(0..sizes.rows, MAX_ROWS) {
                let across = rows.len().div_ceil(PANEL_ROWS);
                let panels = &mut panels[..across * sizes.depth.div_ceil(PART_LEN)];
                cx.chunks_with(
                    panels,
                    across,
                    || Ok(()),
                    |(), nth, panels| {
                        let depth = || piece(sizes.depth, PART_LEN, nth);
                        for (panel, rows) in panels.iter_mut().zip(pieces(rows.clone(), PANEL_ROWS))
                        {
                            panel.fill(
                                rows.map(|row| {
                                    QuantizedRow::new(cx.isa(), &a, row, depth(), group)
                                }),
                            );
                        }
                        Ok(())
                    },
                )?;
                cx.check_cancel()?;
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
        let sizes = self.sizes;
        let stride = self.width();
        let group = Scheme::of(self.dtype).group;
        let start = || {
            Ok((
                cx.scratch::<f32>(BAND_ROWS * stride)?,
                [Unpacked::zeroed(); REGISTER_ROWS],
            ))
        };
        let tiles = sizes.columns.div_ceil(BAND_ROWS);
        cx.tiles_with(tiles, start, |(sums, codes), tile| {
            let band = piece(sizes.columns, BAND_ROWS, tile);
            sums.fill(0.0);
            for (lines, sums) in
                pieces(band.clone(), REGISTER_ROWS).zip(sums.chunks_mut(REGISTER_ROWS * stride))
            {
                for (nth, panels) in panels.chunks(rows.len().div_ceil(PANEL_ROWS)).enumerate() {
                    cx.check_cancel_sometimes(nth)?;
                    let depth = piece(sizes.depth, PART_LEN, nth);
                    let stored = stored(weights, lines.start, depth.start);
                    let out = &mut codes[..lines.len()];
                    // SAFETY: `new` got `simd` from an `Isa`, so the CPU has AVX2, FMA and F16C.
                    unsafe { unpack(self.simd, self.dtype, stored, depth.len(), out) };
                    for (nth, panel) in panels.iter().enumerate() {
                        let product = PanelProduct {
                            weights: codes,
                            panel,
                            rows: rows.len() - nth * PANEL_ROWS,
                            groups: depth.len().div_ceil(group),
                            sums: &mut sums[nth * PANEL_ROWS..],
                            stride,
                        };
                        // SAFETY: `new` found the instructions.
                        unsafe {
                            match (self.vnni, group) {
                                (Some(simd), 16) => multiply_vnni::<4>(simd, product),
                                (Some(simd), _) => multiply_vnni::<8>(simd, product),
                                (None, 16) => multiply_avx2::<4>(self.simd, product),
                                (None, _) => multiply_avx2::<8>(self.simd, product),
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
