//! Resizes images, a row of results at a time: first blending rows, then along the blend.

use bytemuck::{Pod, Zeroable};
use tenside_core::error::Result;
use tenside_core::kernel::{Filter, Resample};

use crate::Cpu;
use crate::operands::strided::with_bits;
use crate::runtime::context::Context;
use crate::runtime::tiling::{CHUNK, lines_per_tile, piece, pieces};
use crate::simd::isa::vectorized;

/// An input index and its share of a result.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Tap {
    index: usize,
    weight: f64,
}

/// How the results along one axis come from the input.
struct Axis<'k> {
    resample: &'k Resample,
    from: usize,
    to: usize,
    step: f64,
}

impl<'k> Axis<'k> {
    /// Down, then along.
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
    fn reach(&self) -> f64 {
        let reach = if self.resample.filter == Filter::Cubic {
            2.0
        } else {
            1.0
        };
        reach
            * if self.resample.antialias {
                self.step.max(1.0)
            } else {
                1.0
            }
    }

    fn most_taps(&self) -> usize {
        match self.resample.filter {
            Filter::Nearest | Filter::NearestExact => 1,
            _ if self.resample.antialias => ((2.0 * self.reach()) as usize).min(self.from) + 2,
            _ => 2 * self.reach() as usize,
        }
    }

    fn nearest(&self, nth: usize) -> usize {
        let half = if self.resample.filter == Filter::NearestExact {
            0.5
        } else {
            0.0
        };
        // The step is rounded, which must not take a whole number to the one below.
        let place = (nth as f64 + half) * self.step * (1.0 + 4.0 * f64::EPSILON);
        (place as usize).min(self.from - 1)
    }

    /// Fills `taps` for the `nth` result, and says how many it used.
    fn taps(&self, nth: usize, taps: &mut [Tap]) -> usize {
        let Resample {
            filter,
            antialias,
            align_corners,
            ..
        } = *self.resample;
        let centre = (nth as f64 + 0.5) * self.step;
        if antialias {
            let first = ((centre - self.reach() + 0.5) as usize).min(self.from - 1);
            let end = ((centre + self.reach() + 0.5) as usize).clamp(first + 1, self.from);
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
        let place = if align_corners {
            nth as f64 * self.step
        } else {
            centre - 0.5
        };
        let place = if filter == Filter::Linear {
            place.max(0.0)
        } else {
            place
        };
        for (nth, tap) in taps.iter_mut().enumerate() {
            let at = place.floor() + 1.0 - self.reach() + nth as f64;
            let index = (at as usize).min(self.from - 1);
            *tap = Tap {
                index,
                weight: weight(filter, at - place, -0.75),
            };
        }
        taps.len()
    }
}

/// The triangle, or Keys's cubic with the given slope at distance 1.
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
    let [down, along] = Axis::both(resample);
    let table = along
        .to
        .saturating_mul(along.most_taps() * size_of::<Tap>() + size_of::<usize>());
    let each = (along.from + CHUNK) * size_of::<u64>() + down.most_taps() * size_of::<Tap>();
    table.saturating_add(
        cpu.workers(resample.output.count() / along.to)
            .saturating_mul(each),
    )
}

pub(crate) fn run(cx: &Context<'_>, resample: &Resample) -> Result<()> {
    match resample.filter {
        Filter::Linear | Filter::Cubic => blend(cx, resample),
        _ => with_bits!(resample.input.dtype.block_bytes(), |Bits| pick::<Bits>(
            cx, resample
        )),
    }
}

fn pick<T: Pod + Send>(cx: &Context<'_>, resample: &Resample) -> Result<()> {
    let [down, along] = Axis::both(resample);
    let (input, output) = (cx.reader(&resample.input), cx.sink(&resample.output));
    let mut places = cx.scratch::<usize>(along.to)?;
    places
        .iter_mut()
        .enumerate()
        .for_each(|(x, place)| *place = along.nearest(x));
    let places = &*places;
    let (rows, group) = (
        resample.output.count() / along.to,
        lines_per_tile(along.to + along.from),
    );
    cx.tiles_with(
        rows.div_ceil(group),
        || cx.scratch::<T>(along.from),
        |line, tile| {
            for row in piece(rows, group, tile) {
                let y = row / down.to * down.from + down.nearest(row % down.to);
                input.load_bits(y * along.from, line);
                // SAFETY: each row belongs to one tile.
                let results = unsafe { output.slice::<T>(row * along.to, along.to) };
                for (result, &place) in results.iter_mut().zip(places) {
                    *result = line[place];
                }
            }
            Ok(())
        },
    )
}

fn blend(cx: &Context<'_>, resample: &Resample) -> Result<()> {
    let [down, along] = Axis::both(resample);
    let (input, output) = (cx.reader(&resample.input), cx.writer(&resample.output));
    let most = along.most_taps();
    let (mut table, mut counts) = (cx.scratch::<Tap>(along.to * most)?, cx.scratch(along.to)?);
    for (x, (taps, count)) in table.chunks_mut(most).zip(counts.iter_mut()).enumerate() {
        cx.check_sometimes(x)?;
        *count = along.taps(x, taps);
    }
    let (table, counts) = (&*table, &*counts);
    let rows = resample.output.count() / along.to;
    let group = lines_per_tile(
        along
            .from
            .saturating_mul(down.most_taps())
            .saturating_add(table.len()),
    );
    let start = || {
        Ok((
            cx.scratch::<f64>(along.from + CHUNK)?,
            cx.scratch::<Tap>(down.most_taps())?,
        ))
    };
    cx.tiles_with(rows.div_ceil(group), start, |(space, taps), tile| {
        let (line, stage) = space.split_at_mut(along.from);
        for row in piece(rows, group, tile) {
            line.fill(0.0);
            let count = down.taps(row % down.to, taps);
            for (turn, tap) in taps[..count].iter().enumerate() {
                let first = (row / down.to * down.from + tap.index) * along.from;
                for (nth, sums) in line.chunks_mut(CHUNK).enumerate() {
                    cx.check_sometimes(turn + nth)?;
                    let values = input.read(first + nth * CHUNK, &mut stage[..sums.len()]);
                    vectorized!(cx.isa(), |_| {
                        for (sum, &value) in sums.iter_mut().zip(values) {
                            *sum += value * tap.weight;
                        }
                    });
                }
            }
            for (nth, chunk) in pieces(0..along.to, CHUNK).enumerate() {
                cx.check_sometimes(nth)?;
                for (x, result) in chunk.clone().zip(stage.iter_mut()) {
                    let taps = &table[x * most..][..counts[x]];
                    *result = taps.iter().map(|tap| line[tap.index] * tap.weight).sum();
                }
                // SAFETY: each row belongs to one tile.
                unsafe { output.store(row * along.to + chunk.start, &stage[..chunk.len()]) };
            }
        }
        Ok(())
    })
}
