//! Sorts lines, or selects their first few elements, by keys that compare as unsigned integers.
//!
//! A long line is sorted in segments, which are then merged. Each step drops the entries that can
//! no longer be among those kept.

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
use crate::runtime::tiling::{CHUNK_LEN, lines_per_tile, piece, pieces};
use crate::simd::isa::vectorized;

const SEGMENT_LEN: usize = 32 << 10;
/// How many keys are compared with the threshold at once.
const GROUP_LEN: usize = 32;

/// A key and its index. The index breaks ties, which makes the sort stable.
type Entry = [u64; 2];

/// Stands in for an element that is masked out, and sorts after every other entry.
const ABSENT: Entry = [u64::MAX; 2];

struct SortSizes {
    lines: usize,
    len: usize,
    kept: usize,
}

impl SortSizes {
    fn new(sort: &Sort) -> Self {
        let len = sort.input.size_from_end(0);
        Self {
            lines: sort.input.count() / len,
            len,
            kept: sort.kept(),
        }
    }

    /// How many entries a segment collects before it drops the worst ones.
    fn candidates(&self) -> usize {
        (2 * self.kept + GROUP_LEN).min(self.len).min(SEGMENT_LEN) + GROUP_LEN
    }

    /// The number and the length of the sorted runs before each round of merging, and at the end.
    fn rounds(&self) -> impl Iterator<Item = (usize, usize)> {
        let first = (self.len.div_ceil(SEGMENT_LEN), self.kept.min(SEGMENT_LEN));
        std::iter::successors(Some(first), |&(runs, len)| {
            (runs > 1).then(|| (runs.div_ceil(2), self.kept.min(2 * len)))
        })
    }

    fn merge_space(&self) -> usize {
        let lens = self.rounds().map(|(runs, len)| runs * len);
        lens.max().filter(|_| self.len > SEGMENT_LEN).unwrap_or(0)
    }
}

pub(crate) fn scratch(cpu: &Cpu, sort: &Sort) -> usize {
    let sizes = SortSizes::new(sort);
    let workers = cpu.workers(sizes.lines * sizes.len.div_ceil(SEGMENT_LEN));
    (workers * sizes.candidates() + 2 * sizes.merge_space()).saturating_mul(size_of::<Entry>())
}

pub(crate) fn run(cx: &Context<'_>, sort: &Sort) -> Result<()> {
    let sorter = Sorter {
        cx,
        sort,
        sizes: SortSizes::new(sort),
        input: cx.reader(&sort.input),
        mask: sort.mask.as_ref().map(|mask| cx.reader(mask)),
        outputs: SortOutputs::new(cx, sort),
    };
    if sorter.sizes.len > SEGMENT_LEN {
        sorter.long_lines()
    } else {
        sorter.short_lines()
    }
}

struct Sorter<'a> {
    cx: &'a Context<'a>,
    sort: &'a Sort,
    sizes: SortSizes,
    input: Reader<'a>,
    mask: Option<Reader<'a>>,
    outputs: SortOutputs<'a>,
}

impl Sorter<'_> {
    fn short_lines(&self) -> Result<()> {
        let SortSizes { lines, len, kept } = self.sizes;
        let group = lines_per_tile(len);
        let start = || self.cx.scratch::<Entry>(self.sizes.candidates());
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
        let cx = self.cx;
        let sizes = &self.sizes;
        let mut from = cx.scratch::<Entry>(sizes.merge_space())?;
        let mut to = cx.scratch::<Entry>(sizes.merge_space())?;
        for line in 0..sizes.lines {
            let mut rounds = sizes.rounds();
            let (mut runs, mut len) = rounds.next().unwrap_or_default();
            let start = || cx.scratch::<Entry>(sizes.candidates());
            cx.chunks_with(&mut from[..runs * len], len, start, |entries, nth, run| {
                run.copy_from_slice(self.best_of(
                    line,
                    piece(sizes.len, SEGMENT_LEN, nth),
                    len,
                    entries,
                ));
                Ok(())
            })?;
            for (merged_runs, merged_len) in rounds {
                let sorted = &from[..runs * len];
                let run = |nth| &sorted[piece(sorted.len(), len, nth)];
                cx.chunks_with(
                    &mut to[..merged_runs * merged_len],
                    merged_len,
                    || Ok(()),
                    |(), nth, merged| merge(cx, run(2 * nth), run(2 * nth + 1), merged),
                )?;
                std::mem::swap(&mut from, &mut to);
                runs = merged_runs;
                len = merged_len;
            }
            cx.chunks_with(
                &mut from[..sizes.kept],
                SEGMENT_LEN,
                || Ok(()),
                |(), nth, best| {
                    // SAFETY: tiles do not overlap.
                    unsafe { self.write(line, nth * SEGMENT_LEN, best) }
                },
            )?;
        }
        Ok(())
    }

    /// Returns the best `kept` entries of part of a line, sorted.
    fn best_of<'e>(
        &self,
        line: usize,
        part: Range<usize>,
        kept: usize,
        entries: &'e mut [Entry],
    ) -> &'e [Entry] {
        let mut keys = [0u64; CHUNK_LEN];
        let mut unmasked = [1u8; CHUNK_LEN];
        // Keys above the threshold cannot be among the best.
        let mut count = 0;
        let mut threshold = u64::MAX;
        for chunk in pieces(part, CHUNK_LEN) {
            let first = line * self.sizes.len + chunk.start;
            let keys = &mut keys[..chunk.len()];
            self.load_keys(first, keys);
            if let Some(mask) = &self.mask {
                mask.load_bits(first, &mut unmasked[..chunk.len()]);
            }
            let mut next = 0;
            while let Some(group) = self.next_candidate_group(keys, next, threshold) {
                if count + GROUP_LEN > entries.len() {
                    threshold =
                        entries[..count].select_nth_unstable(kept - 1).1[0].saturating_sub(1);
                    count = kept;
                }
                next = group.end;
                for nth in group {
                    entries[count] = [keys[nth], (chunk.start + nth) as u64];
                    count += usize::from((keys[nth] <= threshold) & (unmasked[nth] != 0));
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

    /// Finds the next group of keys in which some key is at or below the threshold.
    fn next_candidate_group(
        &self,
        keys: &[u64],
        from: usize,
        threshold: u64,
    ) -> Option<Range<usize>> {
        vectorized!(self.cx.isa(), |_| {
            let mut start = from;
            while start < keys.len() {
                let group = start..keys.len().min(start + GROUP_LEN);
                if keys[group.clone()]
                    .iter()
                    .fold(false, |any, &key| any | (key <= threshold))
                {
                    return Some(group);
                }
                start = group.end;
            }
            None
        })
    }

    /// Loads elements as keys whose unsigned order is the order of the sort.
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
                // Adding 0 turns -0 into 0, so that the two tie.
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
        let dtype = self.sort.input.dtype;
        let first = line * self.sizes.kept + first;
        for (nth, best) in best.chunks(GROUP_LEN).enumerate() {
            // In a strided output each write may fault in a new page, which is slow.
            if nth > 0 {
                self.cx.check_cancel()?;
            }
            let first = first + nth * GROUP_LEN;
            if let Some(output) = &self.outputs.indices {
                let mut indices = [0u64; GROUP_LEN];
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

    fn values_of<T: Pod>(&self, line: usize, best: &[Entry]) -> [T; GROUP_LEN] {
        let mut values = [T::zeroed(); GROUP_LEN];
        for (value, &entry) in values.chunks_mut(1).zip(best) {
            if entry == ABSENT {
                let worst =
                    cast::extreme_bits(self.cx.isa(), self.sort.input.dtype, !self.sort.descending);
                value[0] = cast_slice(&worst)[0];
            } else {
                self.input
                    .load_bits(line * self.sizes.len + entry[1] as usize, value);
            }
        }
        values
    }
}

fn merge(cx: &Context<'_>, a: &[Entry], b: &[Entry], merged: &mut [Entry]) -> Result<()> {
    let mut in_a = 0;
    let mut in_b = 0;
    for part in merged.chunks_mut(SEGMENT_LEN) {
        cx.check_cancel()?;
        for entry in part {
            let a = *a.get(in_a).unwrap_or(&ABSENT);
            let b = *b.get(in_b).unwrap_or(&ABSENT);
            *entry = a.min(b);
            in_a += usize::from(a <= b);
            in_b += usize::from(a > b);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests;
