//! Non-maximum suppression. One thread goes through each line, and compares each box with those
//! that the line has kept.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::Nms;

use crate::Cpu;
use crate::operands::flat::Reader;
use crate::runtime::context::{Context, Scratch};
use crate::runtime::tiling::{CHUNK_LEN, lines_per_tile, piece, pieces};
use crate::simd::isa::vectorized;
use crate::simd::number::{Number, with_float};
use crate::simd::real::Real;

/// How many kept boxes a box is compared with at once.
const GROUP_LEN: usize = 256;

/// How many lines there are, how long they are, and how many of them make a tile.
fn sizes(nms: &Nms) -> [usize; 3] {
    let len = nms.output.size_from_end(0);
    let group = lines_per_tile(len.saturating_mul(len));
    [nms.output.count() / len, len, group]
}

pub(crate) fn scratch(cpu: &Cpu, nms: &Nms) -> usize {
    let [lines, len, group] = sizes(nms);
    let box_bytes = with_float!(nms.boxes.dtype, |T| 4 * size_of::<T>() + size_of::<i64>());
    len.saturating_mul(cpu.workers(lines.div_ceil(group)) * box_bytes)
}

pub(crate) fn run(cx: &Context<'_>, nms: &Nms) -> Result<()> {
    with_float!(nms.boxes.dtype, |T| run_in::<T>(cx, nms))
}

fn run_in<T: Real>(cx: &Context<'_>, nms: &Nms) -> Result<()> {
    let [lines, len, group] = sizes(nms);
    let threshold: f64 = element(&cx.reader(&nms.iou_threshold), 0);
    ensure!(
        (0.0..=1.0).contains(&threshold),
        InvalidData,
        "iou_threshold must be from 0 to 1"
    );
    let max_count = nms.max_count.as_ref();
    let max_count = max_count.map_or(i64::MAX, |count| element(&cx.reader(count), 0));
    let max_count = max_count.max(0) as usize;
    let boxes = cx.reader(&nms.boxes);
    let classes = nms.classes.as_ref().map(|classes| cx.reader(classes));
    let order = cx.reader(&nms.order);
    let output = cx.writer(&nms.output);
    let start = || Kept::<T>::new(cx, len);
    cx.tiles_with(lines.div_ceil(group), start, |kept, tile| {
        for line in piece(lines, group, tile) {
            let first_box = line / nms.output.size_from_end(1) * len;
            kept.count = 0;
            for nth in 0..len {
                let index: i64 = element(&order, line * len + nth);
                if index < 0 || kept.count == max_count {
                    break;
                }
                let place = first_box + index as usize;
                let mut corners = [T::ZERO; 4];
                boxes.load(4 * place, &mut corners);
                let class = classes.as_ref().map_or(0, |all| element(all, place));
                let candidate = ordered(corners);
                if !kept.suppresses(cx, candidate, class, threshold)? {
                    // SAFETY: each line belongs to one tile.
                    unsafe { output.store(line * len + kept.count, &[index]) };
                    kept.push(candidate, class);
                }
            }
            for (nth, rest) in pieces(kept.count..len, CHUNK_LEN).enumerate() {
                cx.check_cancel_sometimes(nth)?;
                // SAFETY: each line belongs to one tile.
                unsafe { output.store(line * len + rest.start, &[-1i64; CHUNK_LEN][..rest.len()]) };
            }
        }
        Ok(())
    })
}

fn element<T: Number>(reader: &Reader<'_>, index: usize) -> T {
    let mut one = [T::ZERO];
    reader.load(index, &mut one);
    one[0]
}

/// A box as its low corner, then its high corner.
fn ordered<T: Real>([x1, y1, x2, y2]: [T; 4]) -> [T; 4] {
    let low = [x1.min_or_nan(x2), y1.min_or_nan(y2)];
    [low[0], low[1], x1.max_or_nan(x2), y1.max_or_nan(y2)]
}

/// It is NaN for two boxes with no area, and for a box that has a NaN.
#[inline(always)]
fn intersection_over_union<T: Real>(a: [T; 4], b: [T; 4]) -> T {
    let area = |[x1, y1, x2, y2]: [T; 4]| (x2 - x1) * (y2 - y1);
    let shared = |axis: usize| {
        let len = a[axis + 2].min_or_nan(b[axis + 2]) - a[axis].max_ignoring_nan(b[axis]);
        T::ZERO.max_ignoring_nan(len)
    };
    let intersection = shared(0) * shared(1);
    intersection / (area(a) + area(b) - intersection)
}

/// The boxes that a line has kept.
struct Kept<'a, T> {
    /// Four runs of one length, one for each coordinate.
    coordinates: Scratch<'a, T>,
    classes: Scratch<'a, i64>,
    count: usize,
    /// How many groups this thread has compared a box with.
    groups_done: usize,
}

impl<'a, T: Real> Kept<'a, T> {
    fn new(cx: &'a Context<'_>, capacity: usize) -> Result<Self> {
        Ok(Self {
            coordinates: cx.scratch(4 * capacity)?,
            classes: cx.scratch(capacity)?,
            count: 0,
            groups_done: 0,
        })
    }

    fn push(&mut self, corners: [T; 4], class: i64) {
        let runs = self.coordinates.chunks_mut(self.classes.len());
        for (run, coordinate) in runs.zip(corners) {
            run[self.count] = coordinate;
        }
        self.classes[self.count] = class;
        self.count += 1;
    }

    fn suppresses(
        &mut self,
        cx: &Context<'_>,
        candidate: [T; 4],
        class: i64,
        threshold: f64,
    ) -> Result<bool> {
        let capacity = self.classes.len();
        for group in pieces(0..self.count, GROUP_LEN) {
            cx.check_cancel_sometimes(self.groups_done)?;
            self.groups_done += 1;
            let len = group.len();
            let run = |nth: usize| &self.coordinates[nth * capacity + group.start..][..len];
            let [x1, y1, x2, y2] = [0, 1, 2, 3].map(run);
            let classes = &self.classes[group.start..][..len];
            let overlaps = vectorized!(cx.isa(), |_| {
                let mut any = false;
                for nth in 0..len {
                    let other = [x1[nth], y1[nth], x2[nth], y2[nth]];
                    let overlap = intersection_over_union(other, candidate).widen();
                    any |= (overlap > threshold) & (classes[nth] == class);
                }
                any
            });
            if overlaps {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

#[cfg(test)]
mod tests;
