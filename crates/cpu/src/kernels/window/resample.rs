//! Resizes images, one output row at a time: first filters vertically, and then horizontally.

use bytemuck::{Pod, Zeroable};
use tenside_core::error::Result;
use tenside_core::kernel::{Filter, Resample};

use super::images::Images;
use crate::Cpu;
use crate::operands::strided::with_bits;
use crate::runtime::context::Context;
use crate::runtime::tiling::{CHUNK_LEN, lines_per_tile, piece, pieces};
use crate::simd::isa::vectorized;

/// An input index, and its weight in one result.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Tap {
    index: usize,
    weight: f64,
}

/// How one axis is resampled, from `from` elements to `to`.
struct Axis<'k> {
    resample: &'k Resample,
    from: usize,
    to: usize,
    step: f64,
}

impl<'k> Axis<'k> {
    /// The vertical axis, then the horizontal one.
    fn both(resample: &'k Resample) -> [Self; 2] {
        [0, 1].map(|axis| {
            let from = resample.input.size_from_end(1 - axis);
            let to = resample.output.size_from_end(1 - axis);
            let step = resample.step(axis);
            Self {
                resample,
                from,
                to,
                step,
            }
        })
    }

    /// How far the filter reaches to each side, in input elements.
    fn radius(&self) -> f64 {
        let radius = if self.resample.filter == Filter::Cubic {
            2.0
        } else {
            1.0
        };
        radius
            * if self.resample.antialias {
                self.step.max(1.0)
            } else {
                1.0
            }
    }

    fn max_taps(&self) -> usize {
        match self.resample.filter {
            Filter::Nearest | Filter::NearestExact => 1,
            _ if self.resample.antialias => ((2.0 * self.radius()) as usize).min(self.from) + 2,
            _ => 2 * self.radius() as usize,
        }
    }

    fn nearest(&self, nth: usize) -> usize {
        let half = if self.resample.filter == Filter::NearestExact {
            0.5
        } else {
            0.0
        };
        // The step has a rounding error. The nudge keeps a whole position from flooring to the one
        // below.
        let position = (nth as f64 + half) * self.step * (1.0 + 4.0 * f64::EPSILON);
        (position as usize).min(self.from - 1)
    }

    /// Fills `taps` for the `nth` result, and returns how many it filled.
    fn taps(&self, nth: usize, taps: &mut [Tap]) -> usize {
        let Resample {
            filter,
            antialias,
            align_corners,
            ..
        } = *self.resample;
        let centre = (nth as f64 + 0.5) * self.step;
        if antialias {
            let first = ((centre - self.radius() + 0.5) as usize).min(self.from - 1);
            let end = ((centre + self.radius() + 0.5) as usize).clamp(first + 1, self.from);
            let taps = &mut taps[..end - first];
            for (tap, index) in taps.iter_mut().zip(first..) {
                let distance = (index as f64 + 0.5 - centre) / self.step.max(1.0);
                *tap = Tap {
                    index,
                    weight: weight(filter, distance, -0.5),
                };
            }
            let total: f64 = taps.iter().map(|tap| tap.weight).sum();
            if total != 0.0 {
                taps.iter_mut().for_each(|tap| tap.weight /= total);
            }
            return taps.len();
        }
        let position = if align_corners {
            nth as f64 * self.step
        } else {
            centre - 0.5
        };
        let position = if filter == Filter::Linear {
            position.max(0.0)
        } else {
            position
        };
        for (nth, tap) in taps.iter_mut().enumerate() {
            let at = position.floor() + 1.0 - self.radius() + nth as f64;
            let index = (at as usize).min(self.from - 1);
            *tap = Tap {
                index,
                weight: weight(filter, at - position, -0.75),
            };
        }
        taps.len()
    }
}

/// The triangle filter, or Keys's cubic filter with the given slope at distance 1.
fn weight(filter: Filter, distance: f64, slope: f64) -> f64 {
    let x = distance.abs();
    match filter {
        Filter::Linear => (1.0 - x).max(0.0),
        _ if x < 1.0 => ((slope + 2.0) * x - (slope + 3.0)) * x * x + 1.0,
        _ if x < 2.0 => slope * (((x - 5.0) * x + 8.0) * x - 4.0),
        _ => 0.0,
    }
}

pub(crate) fn scratch(cpu: &Cpu, resample: &Resample) -> usize {
    let [vertical, horizontal] = Axis::both(resample);
    let table = horizontal
        .to
        .saturating_mul(horizontal.max_taps() * size_of::<Tap>() + size_of::<usize>());
    let channels = Images::new(&resample.input, &resample.output).channels;
    let elements = horizontal.from * channels + CHUNK_LEN.max(channels);
    let each = elements * size_of::<u64>() + vertical.max_taps() * size_of::<Tap>();
    let rows = resample.output.count() / (horizontal.to * channels);
    table.saturating_add(cpu.workers(rows).saturating_mul(each))
}

pub(crate) fn run(cx: &Context<'_>, resample: &Resample) -> Result<()> {
    match resample.filter {
        Filter::Linear | Filter::Cubic => resample_filtered(cx, resample),
        _ => with_bits!(
            resample.input.dtype.block_bytes(),
            |Bits| resample_nearest::<Bits>(cx, resample)
        ),
    }
}

fn resample_nearest<T: Pod + Send>(cx: &Context<'_>, resample: &Resample) -> Result<()> {
    let [vertical, horizontal] = Axis::both(resample);
    let images = Images::new(&resample.input, &resample.output);
    let channels = images.channels;
    let input = cx.reader(&images.input);
    let output = cx.sink(&images.output);
    let mut positions = cx.scratch::<usize>(horizontal.to)?;
    positions
        .iter_mut()
        .enumerate()
        .for_each(|(x, position)| *position = horizontal.nearest(x));
    let positions = &*positions;
    let [row_len, out_row_len] = [horizontal.from, horizontal.to].map(|width| width * channels);
    let rows = resample.output.count() / out_row_len;
    let group = lines_per_tile(row_len + out_row_len);
    let start = || cx.scratch::<T>(row_len);
    cx.tiles_with(rows.div_ceil(group), start, |spare, tile| {
        for row in piece(rows, group, tile) {
            let y = row / vertical.to * vertical.from + vertical.nearest(row % vertical.to);
            let line = input.read_bits(y * row_len, spare);
            // SAFETY: each row belongs to one tile.
            let results = unsafe { output.slice::<T>(row * out_row_len, out_row_len) };
            if channels == 1 {
                for (result, &position) in results.iter_mut().zip(positions) {
                    *result = line[position];
                }
            } else {
                for (pixel, &position) in results.chunks_exact_mut(channels).zip(positions) {
                    pixel.copy_from_slice(&line[position * channels..][..channels]);
                }
            }
        }
        Ok(())
    })
}

fn resample_filtered(cx: &Context<'_>, resample: &Resample) -> Result<()> {
    let [vertical, horizontal] = Axis::both(resample);
    let images = Images::new(&resample.input, &resample.output);
    let channels = images.channels;
    let input = cx.reader(&images.input);
    let output = cx.writer(&images.output);
    let max_taps = horizontal.max_taps();
    let mut table = cx.scratch::<Tap>(horizontal.to * max_taps)?;
    let mut counts = cx.scratch(horizontal.to)?;
    for (x, (taps, count)) in table
        .chunks_mut(max_taps)
        .zip(counts.iter_mut())
        .enumerate()
    {
        cx.check_cancel_sometimes(x)?;
        *count = horizontal.taps(x, taps);
    }
    let table = &*table;
    let counts = &*counts;
    let row_len = horizontal.from * channels;
    let rows = resample.output.count() / (horizontal.to * channels);
    let reads = horizontal.from.saturating_mul(vertical.max_taps());
    let group = lines_per_tile(reads.saturating_add(table.len()).saturating_mul(channels));
    let start = || {
        Ok((
            cx.scratch::<f64>(row_len + CHUNK_LEN.max(channels))?,
            cx.scratch::<Tap>(vertical.max_taps())?,
        ))
    };
    cx.tiles_with(rows.div_ceil(group), start, |(space, taps), tile| {
        let (line, stage) = space.split_at_mut(row_len);
        for row in piece(rows, group, tile) {
            line.fill(0.0);
            let count = vertical.taps(row % vertical.to, taps);
            for (turn, tap) in taps[..count].iter().enumerate() {
                let first = (row / vertical.to * vertical.from + tap.index) * row_len;
                for (nth, sums) in line.chunks_mut(CHUNK_LEN).enumerate() {
                    cx.check_cancel_sometimes(turn + nth)?;
                    let values = input.read(first + nth * CHUNK_LEN, &mut stage[..sums.len()]);
                    vectorized!(cx.isa(), |_| {
                        for (sum, &value) in sums.iter_mut().zip(values) {
                            *sum += value * tap.weight;
                        }
                    });
                }
            }
            for (nth, chunk) in pieces(0..horizontal.to, (CHUNK_LEN / channels).max(1)).enumerate()
            {
                cx.check_cancel_sometimes(nth)?;
                let results = &mut stage[..chunk.len() * channels];
                vectorized!(cx.isa(), |_| {
                    for (x, pixel) in chunk.clone().zip(results.chunks_exact_mut(channels)) {
                        filter_pixel(line, &table[x * max_taps..][..counts[x]], pixel);
                    }
                });
                // SAFETY: each row belongs to one tile.
                unsafe { output.store((row * horizontal.to + chunk.start) * channels, results) };
            }
        }
        Ok(())
    })
}

/// Sets each channel of `pixel` to the weighted sum of the pixels of `line` that the taps name.
#[inline(always)]
fn filter_pixel(line: &[f64], taps: &[Tap], pixel: &mut [f64]) {
    const LANES: usize = 8;
    let channels = pixel.len();
    let (groups, rest) = pixel.as_chunks_mut::<LANES>();
    for (nth, group) in groups.iter_mut().enumerate() {
        let mut sums = [-0.0; LANES];
        for tap in taps {
            let values = &line[tap.index * channels + nth * LANES..][..LANES];
            for (sum, value) in sums.iter_mut().zip(values) {
                *sum += value * tap.weight;
            }
        }
        *group = sums;
    }
    for (result, channel) in rest.iter_mut().zip(groups.len() * LANES..) {
        let term = |tap: &Tap| line[tap.index * channels + channel] * tap.weight;
        *result = taps.iter().map(term).sum();
    }
}
