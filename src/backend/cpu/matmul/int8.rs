//! Rows rounded to int8, against block or i8 weights, with AVX-512's dot-product instruction.
//!
//! Each 256 elements of a row share a scale. Rows lie side by side in the lanes, four elements to a
//! lane, and the weights' codes are broadcast four at a time.

use std::arch::x86_64::*;
use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast, cast_ref};

use super::Product;
use super::blocked::Sizes;
use super::epilogue::{BAND, Epilogue};
use super::matrix::{Matrix, Stack, strides};
use super::micro::ROWS;
use crate::backend::cpu::isa::{Isa, vectorized};
use crate::backend::cpu::narrow::{self, Codes};
use crate::backend::cpu::real::Real;
use crate::backend::cpu::tiling::{piece, pieces};
use crate::backend::cpu::{Context, Cpu, lanes};
use crate::error::Result;
use crate::kernel::Matmul;
use crate::tensor::{DType, Kind};

const DEPTH: usize = 256;
const WIDTH: usize = 32;
/// With fewer rows, decoding the weights to f32 is as quick.
const LEAST_ROWS: usize = 5;
/// How many rows meet each unpacked weight.
const MOST_ROWS: usize = 8 * WIDTH;

/// `WIDTH` rows by `DEPTH`, rounded.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Panel {
    fours: [[u32; WIDTH]; DEPTH / 4],
    /// Of the codes in each of the weights' groups.
    sums: [[f32; WIDTH]; 16],
    scales: [f32; WIDTH],
}

impl Panel {
    fn fill(
        &mut self,
        isa: Isa,
        a: &Matrix<'_>,
        rows: Range<usize>,
        depth: Range<usize>,
        group: usize,
    ) {
        *self = Self::zeroed();
        let mut values = [0f32; DEPTH];
        for (lane, row) in rows.enumerate() {
            a.load(row..row + 1, depth.clone(), &mut values, DEPTH);
            vectorized!(isa, |_| {
                let largest = lanes::fold(&values, 0.0, f32::abs, f32::or_larger);
                // Through the scale, a NaN or an infinity reaches every result of its row.
                let poison = lanes::fold(&values, 0.0, |value| value * 0.0, |a, b| a + b);
                self.scales[lane] = largest / 127.0 + poison;
                let by = (127.0 / largest).min(f32::MAX);
                let mut codes = [0i8; DEPTH];
                for (code, value) in codes.iter_mut().zip(values) {
                    // The sum is so large that its last bits are the rounded product.
                    *code = (value * by + 12_582_912.0).to_bits() as i8;
                }
                for (fours, four) in self
                    .fours
                    .iter_mut()
                    .zip(cast::<_, [u32; DEPTH / 4]>(codes))
                {
                    fours[lane] = four;
                }
                for (sums, codes) in self.sums.iter_mut().zip(codes.chunks_exact(group)) {
                    sums[lane] = codes.iter().map(|&code| i32::from(code)).sum::<i32>() as f32;
                }
            });
        }
    }
}

/// Adds `weights @ panel.T` to rows of `sums` that lie `stride` apart. A group has `FOURS` fours.
#[target_feature(enable = "avx512vnni")]
#[allow(clippy::needless_range_loop)]
fn multiply<const FOURS: usize>(
    weights: &[Codes; ROWS],
    panel: &Panel,
    groups: usize,
    sums: &mut [f32],
    stride: usize,
) {
    let mut totals = [[_mm512_setzero_ps(); 2]; ROWS];
    for group in 0..groups.min(DEPTH / 4 / FOURS) {
        let mut dots = [[_mm512_setzero_si512(); 2]; ROWS];
        for four in group * FOURS..(group + 1) * FOURS {
            let lanes: [__m512i; 2] = cast(panel.fours[four]);
            for row in 0..ROWS {
                let codes = _mm512_set1_epi32(cast_ref::<_, [i32; 96]>(&weights[row])[four]);
                for half in 0..2 {
                    dots[row][half] = _mm512_dpbusd_epi32(dots[row][half], codes, lanes[half]);
                }
            }
        }
        let code_sums: [__m512; 2] = cast(panel.sums[group]);
        for row in 0..ROWS {
            let scale = _mm512_set1_ps(weights[row].scales[group]);
            let offset = _mm512_set1_ps(weights[row].offsets[group]);
            for half in 0..2 {
                let total = _mm512_fmadd_ps(
                    _mm512_cvtepi32_ps(dots[row][half]),
                    scale,
                    totals[row][half],
                );
                totals[row][half] = _mm512_fmadd_ps(code_sums[half], offset, total);
            }
        }
    }
    let scales: [__m512; 2] = cast(panel.scales);
    for row in 0..ROWS {
        let sums = sums[row * stride..][..WIDTH].as_chunks_mut::<16>().0;
        for half in 0..2 {
            sums[half] = cast(_mm512_fmadd_ps(
                totals[row][half],
                scales[half],
                cast(sums[half]),
            ));
        }
    }
}

pub(super) struct Int8Product<'p> {
    product: &'p Product,
    sizes: Sizes,
}

impl<'p> Int8Product<'p> {
    /// `None` unless the CPU and the operands suit.
    pub(super) fn new(cpu: &Cpu, product: &'p Product, fast: bool) -> Option<Self> {
        let (Product { a, b }, sizes) = (product, product.sizes());
        let has_codes = b.dtype.kind() == Kind::Block || b.dtype == DType::I8;
        let suits = fast
            && has_codes
            && a.dtype.is_float()
            && a.dtype != DType::F64
            && strides(&b.layout)[0] == 1
            && sizes.rows >= LEAST_ROWS
            && sizes.depth >= 32;
        let has_vnni = matches!(cpu.isa, Isa::Avx512(_)) && is_x86_feature_detected!("avx512vnni");
        (suits && has_vnni).then_some(Self { product, sizes })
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

    pub(super) fn run(&self, cx: &Context<'_>, matmul: &Matmul) -> Result<()> {
        let (Product { a, b }, sizes) = (self.product, self.sizes);
        let group = narrow::group_len(b.dtype);
        let a = Stack::new(cx.source(a), &a.layout);
        let weights = Stack::new(cx.source(b), &b.layout).transposed();
        let epilogue = super::epilogue(cx, matmul, [sizes.columns, sizes.rows], true);
        let mut panels = cx.scratch::<Panel>(self.panels())?;
        for batch in 0..sizes.batches {
            for rows in pieces(0..sizes.rows, MOST_ROWS) {
                let across = rows.len().div_ceil(WIDTH);
                let panels = &mut panels[..across * sizes.depth.div_ceil(DEPTH)];
                cx.chunks_with(
                    panels,
                    across,
                    || Ok(()),
                    |(), nth, panels| {
                        for (panel, rows) in panels.iter_mut().zip(pieces(rows.clone(), WIDTH)) {
                            panel.fill(
                                cx.isa(),
                                &a.get(batch),
                                rows,
                                piece(sizes.depth, DEPTH, nth),
                                group,
                            );
                        }
                        Ok(())
                    },
                )?;
                cx.check()?;
                self.multiply_all(cx, &weights.get(batch), panels, &epilogue, batch, rows)?;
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
        let (dtype, sizes, stride) = (self.product.b.dtype, self.sizes, self.width());
        let group = narrow::group_len(dtype);
        let multiply = if group == 16 {
            multiply::<4>
        } else {
            multiply::<8>
        };
        let start = || Ok((cx.scratch::<f32>(BAND * stride)?, [Codes::zeroed(); ROWS]));
        cx.tiles_with(
            sizes.columns.div_ceil(BAND),
            start,
            |(sums, codes), tile| {
                let band = piece(sizes.columns, BAND, tile);
                sums.fill(0.0);
                for (lines, sums) in pieces(band.clone(), ROWS).zip(sums.chunks_mut(ROWS * stride))
                {
                    let by_depth = panels.chunks(rows.len().div_ceil(WIDTH));
                    for (nth, (depth, panels)) in
                        pieces(0..sizes.depth, DEPTH).zip(by_depth).enumerate()
                    {
                        cx.check_sometimes(nth)?;
                        for (line, codes) in lines.clone().zip(codes.iter_mut()) {
                            narrow::unpack(
                                cx.isa(),
                                dtype,
                                weights.bytes(line, depth.clone()),
                                codes,
                            );
                        }
                        for (nth, panel) in panels.iter().enumerate() {
                            // SAFETY: `new` found the instructions.
                            unsafe {
                                multiply(
                                    codes,
                                    panel,
                                    depth.len().div_ceil(group),
                                    &mut sums[nth * WIDTH..],
                                    stride,
                                )
                            };
                        }
                    }
                }
                // SAFETY: tiles do not overlap.
                unsafe { epilogue.finish(batch, band, rows.clone(), sums, stride) };
                Ok(())
            },
        )
    }
}
