//! Turns a convolution's exact sums into its output, while they are in the L1 cache.

use std::ops::Range;

use bytemuck::Pod;
use tenside_core::kernel::{IntegerConv, Operand, ResidualSum};
use tenside_core::tensor::DType;

use super::codes::{CodeSimd, Limits, sign_bit, vector};
use super::micro::{CACHE_LINE, STRIP_LEN, StripSums};
use crate::kernels::packed::finish::{self as floats, MAX_BLOCK_LEN, Registers};
use crate::operands::flat::Writer;
use crate::operands::strided::RectangleMut;
use crate::runtime::context::Context;
use crate::runtime::tiling::pieces;
use crate::simd::isa::{Isa, vectorized};
use crate::simd::prefetch::PrefetchAddress;

/// The elements of a contiguous input.
pub(super) fn elements<'a, T: Pod>(cx: &Context<'a>, x: &Operand) -> &'a [T] {
    assert!(x.layout.is_contiguous() && x.dtype.block_bytes() == size_of::<T>());
    match x.count() {
        0 => &[],
        count => &cx.source(x).all()[x.layout.offset()..][..count],
    }
}

/// What the columns of one strip need.
#[repr(C)]
pub(super) struct Strip {
    /// What the sums start from: the offsets, less what the input's zero point adds.
    pub(super) initial: StripSums,
    weight_zero_points: [i32; STRIP_LEN],
    scales: [f32; STRIP_LEN],
    bias: [f32; STRIP_LEN],
    columns: Range<usize>,
}

/// Where the results go.
enum Target<'a> {
    Sums(Writer<'a>),
    /// It adds the bias, and applies the epilogue.
    Floats(Box<floats::Finisher<'a>>),
    Codes(Writer<'a>, Requantizer),
}

#[derive(Clone, Copy)]
struct Requantizer {
    limits: Limits,
    /// With the limits of the steps that the residual is added to.
    residual: Option<(ResidualSum, Limits)>,
    sign_bit: u8,
}

pub(super) struct Finisher<'a> {
    isa: Isa,
    zero_point: i32,
    weight_sums: &'a [i32],
    weight_zero_points: Option<&'a [i32]>,
    offsets: Option<&'a [i32]>,
    scales: Option<&'a [f32]>,
    bias: Option<&'a [f32]>,
    residual: &'a [u8],
    target: Target<'a>,
    /// The output, and an input that lies as it does: where each starts, and its elements' size.
    streams: [Option<(PrefetchAddress, usize)>; 2],
}

impl<'a> Finisher<'a> {
    /// `zero_point` is that of the codes that the micro-kernel reads.
    pub(super) fn new(cx: &Context<'a>, conv: &'a IntegerConv, zero_point: i32) -> Self {
        let bias = conv.bias.as_ref().map(|x| elements(cx, x));
        let output = &conv.output;
        let target = match (output.dtype, conv.requantization) {
            (DType::U8 | DType::I8, Some(own)) => {
                let limits = |rounding| Limits::new(rounding, output.dtype);
                let requantizer = Requantizer {
                    limits: limits(own.rounding),
                    residual: own.residual.map(|sum| (sum, limits(sum.rounding))),
                    sign_bit: sign_bit(output.dtype),
                };
                Target::Codes(cx.writer(output), requantizer)
            }
            (DType::I32, None) => Target::Sums(cx.writer(output)),
            _ => {
                let finisher = floats::Finisher::new(cx, output, bias, conv.epilogue.as_deref());
                Target::Floats(Box::new(finisher))
            }
        };
        let map = conv.epilogue.as_ref().and_then(|own| own.map.as_ref());
        let results = cx.writer(map.map_or(output, |map| &map.output));
        let mut inputs = map.iter().flat_map(|map| &map.inputs).chain(&conv.residual);
        let residual = inputs.find(|x| x.slot != output.slot && x.layout.is_contiguous());
        let residual = residual.map(|x| {
            let size = x.dtype.block_bytes();
            let start = PrefetchAddress::new(cx.source(x).all::<u8>().as_ptr());
            (start.skip_bytes(x.layout.offset() * size), size)
        });
        Self {
            streams: [
                Some((results.prefetch_address(0), results.element_bytes())),
                residual,
            ],
            isa: cx.isa(),
            zero_point,
            weight_sums: elements(cx, &conv.weight_sums),
            weight_zero_points: conv.weight_zero_points.as_ref().map(|x| elements(cx, x)),
            offsets: conv.offsets.as_ref().map(|x| elements(cx, x)),
            scales: conv.scales.as_ref().map(|x| elements(cx, x)),
            bias,
            residual: conv.residual.as_ref().map_or(&[], |x| elements(cx, x)),
            target,
        }
    }

    pub(super) fn strip(&self, columns: Range<usize>) -> Strip {
        #[inline(always)]
        fn part<T: Copy>(all: Option<&[T]>, columns: &Range<usize>, default: T) -> [T; STRIP_LEN] {
            let mut own = [default; STRIP_LEN];
            if let Some(all) = all {
                own[..columns.len()].copy_from_slice(&all[columns.clone()]);
            }
            own
        }
        vectorized!(self.isa, |_| {
            let mut initial = part(self.offsets, &columns, 0);
            let weight_sums = &self.weight_sums[columns.clone()];
            for (own, sum) in initial.iter_mut().zip(weight_sums) {
                *own = own.wrapping_sub(sum.wrapping_mul(self.zero_point));
            }
            Strip {
                initial: StripSums(initial),
                weight_zero_points: part(self.weight_zero_points, &columns, 0),
                scales: part(self.scales, &columns, 1.0),
                bias: part(self.bias, &columns, 0.0),
                columns,
            }
        })
    }

    /// Lists the cache lines that finishing these rows will touch, as far as there is room. Rows lie
    /// too far apart for the CPU to foresee them.
    // Inlined, its test of an absent field is moved out of the caller's loop, which valgrind reports.
    #[inline(never)]
    pub(super) fn list_lines<'l>(
        &self,
        strip: &Strip,
        rows: Range<usize>,
        lines: &'l mut [PrefetchAddress],
    ) -> &'l [PrefetchAddress] {
        let width = self.weight_sums.len();
        let mut count = 0;
        for stream in &self.streams {
            let Some((start, size)) = *stream else {
                continue;
            };
            let first = start.skip_bytes((rows.start * width + strip.columns.start) * size);
            for line in 0..(strip.columns.len() * size).div_ceil(CACHE_LINE) {
                let Some(part) = lines.get_mut(count..count + rows.len()) else {
                    break;
                };
                let mut address = first.skip_bytes(line * CACHE_LINE);
                for own in part {
                    *own = address;
                    address = address.skip_bytes(width * size);
                }
                count += rows.len();
            }
        }
        &lines[..count]
    }

    /// Outputs a row for each of `sums`. `totals` has each row's sum of codes less zero points, if
    /// the weights have zero points.
    ///
    /// # Safety
    ///
    /// The caller has exclusive access to these rows of the strip in the output.
    // Inlined, its test of an absent field is moved out of the caller's loop, which valgrind reports.
    #[inline(never)]
    pub(super) unsafe fn finish(
        &self,
        strip: &Strip,
        first_row: usize,
        sums: &mut [StripSums],
        totals: &[i32],
        registers: &mut Registers<'_>,
    ) {
        if !totals.is_empty() {
            vectorized!(self.isa, |_| {
                for (sums, total) in sums.iter_mut().zip(totals) {
                    let zero_points = &strip.weight_zero_points;
                    for (sum, zero_point) in sums.0.iter_mut().zip(zero_points) {
                        *sum = sum.wrapping_sub(zero_point.wrapping_mul(*total));
                    }
                }
            });
        }
        let width = self.weight_sums.len();
        let first = first_row * width + strip.columns.start;
        let sizes = [sums.len(), strip.columns.len()];
        match &self.target {
            Target::Sums(output) => {
                for (sums, first) in sums.iter().zip((first..).step_by(width)) {
                    // SAFETY: the caller has exclusive access to these elements.
                    unsafe { output.store_bits(first, &sums.0[..sizes[1]]) };
                }
            }
            Target::Floats(finisher) => {
                vectorized!(self.isa, |simd| scale(simd, strip, sums));
                for rows in pieces(0..sums.len(), MAX_BLOCK_LEN / STRIP_LEN) {
                    let block = floats::Sums {
                        data: bytemuck::cast_slice_mut(&mut sums[rows.clone()]),
                        width: STRIP_LEN,
                        pixels: first_row + rows.start..first_row + rows.end,
                        columns: strip.columns.clone(),
                    };
                    // SAFETY: as the caller promises.
                    unsafe { finisher.finish(block, registers) };
                }
            }
            Target::Codes(output, requantizer) => {
                // SAFETY: the caller has exclusive access to this rectangle.
                let codes = unsafe { output.direct_bits_rectangle(first, sizes, width) };
                let codes = codes.expect("the output is contiguous");
                let residual = self.residual.get(first..).unwrap_or_default();
                vectorized!(self.isa, |simd| requantizer.apply(
                    simd,
                    strip,
                    sums,
                    (residual, width),
                    codes
                ));
            }
        }
    }
}

/// Replaces each sum by the bits of the f32 that it stands for.
#[inline(always)]
fn scale<S: CodeSimd>(simd: S, strip: &Strip, sums: &mut [StripSums]) {
    for sums in sums {
        for nth in 0..STRIP_LEN / S::F32_LANES {
            let scaled = simd.mul_f32s(simd.sums_as_f32s(&sums.0, nth), vector(&strip.scales, nth));
            // SAFETY: the row has this vector, and is aligned for it.
            unsafe { sums.0.as_mut_ptr().cast::<S::f32s>().add(nth).write(scaled) };
        }
    }
}

impl Requantizer {
    /// The residual's rows start `stride` apart.
    #[inline(always)]
    fn apply<S: CodeSimd>(
        self,
        simd: S,
        strip: &Strip,
        sums: &[StripSums],
        (residual, stride): (&[u8], usize),
        mut codes: RectangleMut<'_, u8>,
    ) {
        let Some((sum, first_limits)) = self.residual else {
            for (row, sums) in sums.iter().enumerate() {
                let results = simd.codes(
                    &self.limits,
                    #[inline(always)]
                    |nth| steps(simd, strip, sums, nth),
                );
                store_strip(results, codes.row(row));
            }
            return;
        };
        let zero_point = f32::from(sum.zero_point) + f32::from(self.sign_bit);
        let factor = simd.splat_f32s(sum.factor);
        let residual_factor = simd.splat_f32s(sum.residual_factor);
        for (row, sums) in sums.iter().enumerate() {
            let padded;
            let others = match residual[row * stride..].first_chunk() {
                Some(whole) => whole,
                None => {
                    padded = whole_strip(&residual[row * stride..]);
                    &padded
                }
            };
            let results = simd.codes(
                &self.limits,
                #[inline(always)]
                |nth| {
                    let own = simd.rounded(steps(simd, strip, sums, nth), &first_limits);
                    let other = simd.centered(others, nth, self.sign_bit, zero_point);
                    simd.mul_add_f32s(own, factor, simd.mul_f32s(other, residual_factor))
                },
            );
            store_strip(results, codes.row(row));
        }
    }
}

#[inline(always)]
fn steps<S: CodeSimd>(simd: S, strip: &Strip, sums: &StripSums, nth: usize) -> S::f32s {
    let sums = simd.sums_as_f32s(&sums.0, nth);
    simd.mul_add_f32s(sums, vector(&strip.scales, nth), vector(&strip.bias, nth))
}

/// The first elements, and zeros if there are too few.
#[inline(always)]
pub(super) fn whole_strip<T: Pod>(all: &[T]) -> [T; STRIP_LEN] {
    all.first_chunk().copied().unwrap_or_else(|| {
        let mut padded = [T::zeroed(); STRIP_LEN];
        copy_partial(all, &mut padded[..all.len()]);
        padded
    })
}

/// Is kept apart, or the compiler would copy whole strips with a call too.
#[inline(never)]
fn copy_partial<T: Copy>(from: &[T], to: &mut [T]) {
    to.copy_from_slice(&from[..to.len()]);
}

/// Stores as much of a strip as there is room for.
#[inline(always)]
pub(super) fn store_strip(codes: [u8; STRIP_LEN], to: &mut [u8]) {
    match to.first_chunk_mut() {
        Some(whole) => *whole = codes,
        None => copy_partial(&{ codes }, to),
    }
}
