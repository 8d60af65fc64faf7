//! Resizes a picture as its rows arrive, and computes only what the canvas shows.
//!
//! Pillow rounds to bytes after each of its two passes, so their order changes the result. That order
//! is chosen for the upright picture, and the passes then run on the picture as it is stored.

mod axis;
mod passes;

use std::ops::Range;

use tenside_core::backend::Cancel;
use tenside_core::error::Result;
use tenside_core::kernel::{Fit, PictureSize, Scaling};

use crate::CHANNELS;
use crate::canvas::{Canvas, Region};
use crate::orientation::Orientation;
use axis::{Axis, Weights};
use passes::{HALF, ROW_GROUP};

/// How many multiplications pass between checks for a cancel.
const CHECK_INTERVAL: usize = 1 << 20;

pub struct ResizePlan {
    pub region: Region,
    /// The axis along a stored row.
    x: Axis,
    y: Axis,
    is_x_first: bool,
}

impl ResizePlan {
    /// `size` is upright.
    pub fn new(size: PictureSize, orientation: Orientation, fit: &Fit) -> Self {
        let [resized_height, resized_width] = resized_size(size, fit);
        let axis = |source_len, resized_len, canvas_len| Axis {
            source_len,
            resized_len,
            canvas_len,
            filter: fit.filter,
            is_reversed: false,
        };
        let across = axis(size.width, resized_width, fit.size.width);
        let down = axis(size.height, resized_height, fit.size.height);
        let region = Region {
            top: down.padding_before(),
            left: across.padding_before(),
            size: PictureSize {
                height: down.shown_len(),
                width: across.shown_len(),
            },
        };
        // Pillow 13 goes down first if the height shrinks by more than twice what the width does.
        let shrinkage = |axis: Axis| axis.source_len as i128 - axis.resized_len as i128;
        let is_down_first = shrinkage(down) > 0.max(2 * shrinkage(across));
        let [mut x, mut y] = match orientation.transposes {
            true => [down, across],
            false => [across, down],
        };
        x.is_reversed = orientation.reverses_x;
        y.is_reversed = orientation.reverses_y;
        Self {
            region,
            x,
            y,
            is_x_first: is_down_first == orientation.transposes,
        }
    }

    pub fn working_bytes(&self) -> usize {
        let kept_row = match self.is_x_first {
            true => self.x.shown_len(),
            false => self.x.max_span(),
        };
        let rows = kept_row * (self.y.max_taps() + size_of::<i32>() + 1) + self.x.shown_len();
        self.x.working_bytes() + self.y.working_bytes() + rows * CHANNELS
    }

    pub fn start<'a>(&self, canvas: Canvas<'a>, cancel: &'a Cancel) -> Result<Resizer<'a>> {
        let x = self.x.weights(cancel)?;
        let columns = x.windows[0].start..x.windows[x.windows.len() - 1].end;
        let resized_len = x.windows.len() * CHANNELS;
        let kept_len = match self.is_x_first {
            true => resized_len,
            false => columns.len() * CHANNELS,
        };
        Ok(Resizer {
            x,
            y: self.y.weights(cancel)?,
            is_x_first: self.is_x_first,
            columns,
            kept: vec![0; self.y.max_taps() * kept_len],
            kept_rows: self.y.max_taps(),
            sums: vec![HALF; kept_len],
            blended: vec![0; kept_len],
            resized: vec![0; resized_len],
            pushed_rows: 0,
            finished_rows: 0,
            canvas,
            cancel,
            unchecked_work: 0,
        })
    }
}

/// The height and width that a picture is resized to.
fn resized_size(size: PictureSize, fit: &Fit) -> [u128; 2] {
    let sides = |size: PictureSize| [size.height as u128, size.width as u128];
    let [height, width] = sides(size);
    let [canvas_height, canvas_width] = sides(fit.size);
    let scaled = |to: u128, from: u128, rounding: u128| {
        [height, width].map(|side| (side * to + rounding) / from)
    };
    let is_wider_than_canvas = width * canvas_height > height * canvas_width;
    let resized = match fit.scaling {
        Scaling::Exact(size) => sides(size),
        Scaling::ShorterSide(len) => scaled(len as u128, height.min(width), 0),
        Scaling::Cover if is_wider_than_canvas => scaled(canvas_height, height, 0),
        Scaling::Cover => scaled(canvas_width, width, 0),
        Scaling::Inside if is_wider_than_canvas => scaled(canvas_width, width, width / 2),
        Scaling::Inside => scaled(canvas_height, height, height / 2),
    };
    resized.map(|side| side.max(1))
}

pub struct Resizer<'a> {
    x: Weights,
    y: Weights,
    is_x_first: bool,
    /// The source columns that show.
    columns: Range<usize>,
    /// A ring of the latest rows, after the pass along x if that is first.
    kept: Vec<u8>,
    kept_rows: usize,
    sums: Vec<i32>,
    /// One row after the pass along y.
    blended: Vec<u8>,
    /// That row after the pass along x, if that is second.
    resized: Vec<u8>,
    pushed_rows: usize,
    finished_rows: usize,
    canvas: Canvas<'a>,
    cancel: &'a Cancel,
    unchecked_work: usize,
}

impl Resizer<'_> {
    /// Takes the next source row, and writes every row of the result that it completes.
    pub fn push(&mut self, row: &[u8]) -> Result<()> {
        let y = self.pushed_rows;
        self.pushed_rows += 1;
        if self.next_window().is_none_or(|window| y < window.start) {
            return Ok(());
        }
        let len = self.sums.len();
        let slot = &mut self.kept[y % self.kept_rows * len..][..len];
        if self.is_x_first {
            passes::resample_row(row, 0, &self.x, slot);
            self.count_work(self.x.values.len())?;
        } else {
            slot.copy_from_slice(&row[self.columns.start * CHANNELS..][..len]);
        }
        while let Some(window) = self.next_window().filter(|window| window.end == y + 1) {
            self.finish_row(window)?;
        }
        Ok(())
    }

    /// The source rows of the first row of the result that is not yet written.
    fn next_window(&self) -> Option<Range<usize>> {
        self.y.windows.get(self.finished_rows).cloned()
    }

    fn finish_row(&mut self, window: Range<usize>) -> Result<()> {
        let len = self.sums.len();
        for tap in (0..window.len()).step_by(ROW_GROUP) {
            // Past the window's end the weights are 0, so any row will do.
            let rows = std::array::from_fn(|nth| {
                &self.kept[(window.start + tap + nth) % self.kept_rows * len..][..len]
            });
            let weights = &self.y.values[self.finished_rows * self.y.stride + tap..];
            passes::add_rows(
                &mut self.sums,
                rows,
                std::array::from_fn(|nth| weights[nth]),
            );
            self.count_work(ROW_GROUP * len)?;
        }
        passes::take_sums(&mut self.sums, &mut self.blended);
        self.finished_rows += 1;
        if self.is_x_first {
            self.canvas.push(&self.blended);
            return Ok(());
        }
        passes::resample_row(
            &self.blended,
            self.columns.start,
            &self.x,
            &mut self.resized,
        );
        self.canvas.push(&self.resized);
        self.count_work(self.x.values.len())
    }

    fn count_work(&mut self, multiplications: usize) -> Result<()> {
        self.unchecked_work += multiplications;
        if self.unchecked_work >= CHECK_INTERVAL {
            self.unchecked_work = 0;
            self.cancel.check()?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tenside_core::kernel::PictureFilter;

    use super::*;
    use crate::samples::size;

    fn fit(scaling: Scaling) -> Fit {
        Fit {
            scaling,
            filter: PictureFilter::Bilinear,
            size: size(10, 20),
            fill: 0,
        }
    }

    #[test]
    fn each_scaling_rounds_as_it_says() {
        let resized = |picture, scaling| resized_size(picture, &fit(scaling));
        assert_eq!(
            resized(size(500, 333), Scaling::ShorterSide(256)),
            [256, 384]
        );
        assert_eq!(resized(size(4, 3), Scaling::Cover), [20, 26]);
        assert_eq!(resized(size(3, 8), Scaling::Cover), [26, 10]);
        assert_eq!(resized(size(4, 1), Scaling::Inside), [3, 10]);
        assert_eq!(resized(size(1, 6), Scaling::Inside), [20, 3]);
        assert_eq!(resized(size(900, 1), Scaling::Inside), [1, 10]);
    }

    #[test]
    fn a_much_larger_loss_of_height_goes_first() {
        let is_across_first = |picture| {
            let fit = fit(Scaling::Exact(size(10, 20)));
            ResizePlan::new(picture, Orientation::default(), &fit).is_x_first
        };
        assert!(is_across_first(size(15, 30)));
        assert!(!is_across_first(size(15, 31)));
        assert!(is_across_first(size(5, 20)));
    }
}
