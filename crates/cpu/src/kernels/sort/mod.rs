//! Sorts, or picks the best few, by keys that order as unsigned integers.
//!
//! A long line is sorted in segments, which are then merged. Each stage keeps only what is wanted.

mod outputs;
pub(super) mod top_k;

use std::ops::Range;

use bytemuck::{Pod, cast_slice};
use tenside_core::error::Result;
use tenside_core::kernel::{Compute, Sort};

use self::outputs::SortOutputs;
use crate::Cpu;
use crate::dtypes::cast;
use crate::operands::flat::Reader;
use crate::operands::strided::with_bits;
use crate::runtime::context::Context;
use crate::runtime::tiling::{CHUNK, lines_per_tile, piece, pieces};
use crate::simd::isa::vectorized;

const SEGMENT: usize = 32 << 10;
/// How many keys are tested at once for one that is good enough to keep.
const GLANCE: usize = 32;

/// A key and its index, which makes every order stable.
type Entry = [u64; 2];

/// Fills the places of elements that are masked out, and sorts after every other entry.
const ABSENT: Entry = [u64::MAX; 2];

struct Plan {
    lines: usize,
    len: usize,
    kept: usize,
}

impl Plan {
    fn new(sort: &Sort) -> Self {
        let len = sort.input.size_from_end(0);
        Self {
            lines: sort.input.count() / len,
            len,
            kept: sort.kept(),
        }
    }

    /// How many entries a segment gathers before it drops the worst.
    fn candidates(&self) -> usize {
        (2 * self.kept + GLANCE).min(self.len).min(SEGMENT) + GLANCE
    }

    /// The number and the length of the sorted runs before each round of merging, and at the end.
    fn rounds(&self) -> impl Iterator<Item = (usize, usize)> {
        let first = (self.len.div_ceil(SEGMENT), self.kept.min(SEGMENT));
        std::iter::successors(Some(first), |&(runs, len)| {
            (runs > 1).then(|| (runs.div_ceil(2), self.kept.min(2 * len)))
        })
    }

    fn merge_space(&self) -> usize {
        let sizes = self.rounds().map(|(runs, len)| runs * len);
        sizes.max().filter(|_| self.len > SEGMENT).unwrap_or(0)
    }
}

pub(crate) fn scratch(cpu: &Cpu, sort: &Sort) -> usize {
    let plan = Plan::new(sort);
    let workers = cpu.workers(plan.lines * plan.len.div_ceil(SEGMENT));
    (workers * plan.candidates() + 2 * plan.merge_space()).saturating_mul(size_of::<Entry>())
}

pub(crate) fn run(cx: &Context<'_>, sort: &Sort) -> Result<()> {
    let job = Job {
        cx,
        sort,
        plan: Plan::new(sort),
        input: cx.reader(&sort.input),
        mask: sort.mask.as_ref().map(|mask| cx.reader(mask)),
        outputs: SortOutputs::new(cx, sort),
    };
    if job.plan.len > SEGMENT {
        job.long_lines()
    } else {
        job.short_lines()
    }
}

struct Job<'a> {
    cx: &'a Context<'a>,
    sort: &'a Sort,
    plan: Plan,
    input: Reader<'a>,
    mask: Option<Reader<'a>>,
    outputs: SortOutputs<'a>,
}

impl Job<'_> {
    fn short_lines(&self) -> Result<()> {
        let Plan { lines, len, kept } = self.plan;
        let group = lines_per_tile(len);
        let start = || self.cx.scratch::<Entry>(self.plan.candidates());
        self.cx
            .tiles_with(lines.div_ceil(group), start, |entries, tile| {
                for line in piece(lines, group, tile) {
                    let best = self.best_of(line, 0..len, kept, entries);
                    // SAFETY: each line belongs to one tile.
                    unsafe { self.write(line, 0, best) }?;
                }
                Ok(())
            })
    }

    fn long_lines(&self) -> Result<()> {
        let (cx, plan) = (self.cx, &self.plan);
        let mut from = cx.scratch::<Entry>(plan.merge_space())?;
        let mut to = cx.scratch::<Entry>(plan.merge_space())?;
        for line in 0..plan.lines {
            let mut rounds = plan.rounds();
            let (mut runs, mut len) = rounds.next().unwrap_or_default();
            let start = || cx.scratch::<Entry>(plan.candidates());
            cx.chunks_with(&mut from[..runs * len], len, start, |entries, nth, run| {
                run.copy_from_slice(self.best_of(
                    line,
                    piece(plan.len, SEGMENT, nth),
                    len,
                    entries,
                ));
                Ok(())
            })?;
            for (fewer, longer) in rounds {
                let sorted = &from[..runs * len];
                let run = |nth| &sorted[piece(sorted.len(), len, nth)];
                cx.chunks_with(
                    &mut to[..fewer * longer],
                    longer,
                    || Ok(()),
                    |(), nth, merged| merge(cx, run(2 * nth), run(2 * nth + 1), merged),
                )?;
                std::mem::swap(&mut from, &mut to);
                (runs, len) = (fewer, longer);
            }
            cx.chunks_with(
                &mut from[..plan.kept],
                SEGMENT,
                || Ok(()),
                |(), nth, best| {
                    // SAFETY: tiles do not overlap.
                    unsafe { self.write(line, nth * SEGMENT, best) }
                },
            )?;
        }
        Ok(())
    }

    /// The first `kept` entries of part of a line, in order.
    fn best_of<'e>(
        &self,
        line: usize,
        part: Range<usize>,
        kept: usize,
        entries: &'e mut [Entry],
    ) -> &'e [Entry] {
        let (mut keys, mut seen) = ([0u64; CHUNK], [1u8; CHUNK]);
        // Keys above the bar cannot be among the best.
        let (mut count, mut bar) = (0, u64::MAX);
        for chunk in pieces(part, CHUNK) {
            let (first, keys) = (line * self.plan.len + chunk.start, &mut keys[..chunk.len()]);
            self.load_keys(first, keys);
            if let Some(mask) = &self.mask {
                mask.load_bits(first, &mut seen[..chunk.len()]);
            }
            let mut next = 0;
            while let Some(glance) = self.next_hopeful(keys, next, bar) {
                if count + GLANCE > entries.len() {
                    bar = entries[..count].select_nth_unstable(kept - 1).1[0].saturating_sub(1);
                    count = kept;
                }
                next = glance.end;
                for nth in glance {
                    entries[count] = [keys[nth], (chunk.start + nth) as u64];
                    count += usize::from((keys[nth] <= bar) & (seen[nth] != 0));
                }
            }
        }
        if count > kept {
            entries[..count].select_nth_unstable(kept - 1);
        }
        let (found, absent) = entries[..kept].split_at_mut(count.min(kept));
        found.sort_unstable_by_key(|&[key, index]| (u128::from(key) << 64) | u128::from(index));
        absent.fill(ABSENT);
        &entries[..kept]
    }

    fn next_hopeful(&self, keys: &[u64], from: usize, bar: u64) -> Option<Range<usize>> {
        vectorized!(self.cx.isa(), |_| {
            let mut start = from;
            while start < keys.len() {
                let glance = start..keys.len().min(start + GLANCE);
                if keys[glance.clone()]
                    .iter()
                    .fold(false, |any, &key| any | (key <= bar))
                {
                    return Some(glance);
                }
                start = glance.end;
            }
            None
        })
    }

    fn load_keys(&self, first: usize, keys: &mut [u64]) {
        const SIGN: u64 = 1 << 63;
        let flip = if self.sort.descending { u64::MAX } else { 0 };
        let compute = Compute::of(self.sort.input.dtype);
        if matches!(compute, Compute::I64 | Compute::U64) {
            self.input.load(first, keys);
            let flip = if compute == Compute::I64 {
                flip ^ SIGN
            } else {
                flip
            };
            return keys.iter_mut().for_each(|key| *key ^= flip);
        }
        self.input
            .load::<f64>(first, bytemuck::cast_slice_mut(keys));
        vectorized!(self.cx.isa(), |_| {
            for key in keys.iter_mut() {
                // Adding 0 makes -0 equal to it.
                let value = f64::from_bits(*key) + 0.0;
                let ordered = value.to_bits() ^ if value < 0.0 { u64::MAX } else { SIGN };
                *key = flip ^ if value.is_nan() { u64::MAX } else { ordered };
            }
        });
    }

    /// Writes a line's results, from its position `first` on.
    ///
    /// # Safety
    ///
    /// The caller has exclusive access to those positions of both outputs.
    unsafe fn write(&self, line: usize, first: usize, best: &[Entry]) -> Result<()> {
        let (dtype, first) = (self.sort.input.dtype, line * self.plan.kept + first);
        for (nth, best) in best.chunks(GLANCE).enumerate() {
            // Down a column, each element may be the first on its page.
            if nth > 0 {
                self.cx.check()?;
            }
            let first = first + nth * GLANCE;
            if let Some(output) = &self.outputs.indices {
                let mut indices = [0u64; GLANCE];
                indices
                    .iter_mut()
                    .zip(best)
                    .for_each(|(index, entry)| *index = entry[1]);
                // SAFETY: the caller has exclusive access to these positions.
                unsafe { output.store_bits(first, &indices[..best.len()]) };
            }
            if let Some(output) = &self.outputs.values {
                with_bits!(dtype.block_bytes(), |Bits| {
                    let values = self.values_of::<Bits>(line, best);
                    // SAFETY: the caller has exclusive access to these positions.
                    unsafe { output.store_bits(first, &values[..best.len()]) };
                });
            }
        }
        Ok(())
    }

    fn values_of<T: Pod>(&self, line: usize, best: &[Entry]) -> [T; GLANCE] {
        let mut values = [T::zeroed(); GLANCE];
        for (value, &entry) in values.chunks_mut(1).zip(best) {
            if entry == ABSENT {
                let worst =
                    cast::extreme(self.cx.isa(), self.sort.input.dtype, !self.sort.descending);
                value[0] = cast_slice(&worst)[0];
            } else {
                self.input
                    .load_bits(line * self.plan.len + entry[1] as usize, value);
            }
        }
        values
    }
}

fn merge(cx: &Context<'_>, a: &[Entry], b: &[Entry], merged: &mut [Entry]) -> Result<()> {
    let (mut in_a, mut in_b) = (0, 0);
    for part in merged.chunks_mut(SEGMENT) {
        cx.check()?;
        for entry in part {
            let (a, b) = (
                *a.get(in_a).unwrap_or(&ABSENT),
                *b.get(in_b).unwrap_or(&ABSENT),
            );
            *entry = a.min(b);
            in_a += usize::from(a <= b);
            in_b += usize::from(a > b);
        }
    }
    Ok(())
}
