//! Writes rows that come in stored order to their upright place in the result.

use tenside_core::backend::Cancel;
use tenside_core::error::Result;
use tenside_core::kernel::PictureSize;

use crate::CHANNELS;
use crate::orientation::Orientation;

type Pixel = [u8; CHANNELS];

/// Rows that become columns are written this many at a time, so that they fill whole cache lines.
const BAND_ROWS: usize = 32;

/// The part of the canvas that the picture covers.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub top: usize,
    pub left: usize,
    pub size: PictureSize,
}

impl Region {
    pub fn whole(size: PictureSize) -> Self {
        Self {
            top: 0,
            left: 0,
            size,
        }
    }
}

pub struct Canvas<'a> {
    pixels: &'a mut [Pixel],
    width: usize,
    region: Region,
    orientation: Orientation,
    pushed_rows: usize,
    /// Rows that wait to be written as columns.
    band: Vec<Pixel>,
}

impl<'a> Canvas<'a> {
    pub fn working_bytes(region: Region, orientation: Orientation) -> usize {
        let PictureSize { height, width } = region.size;
        usize::from(orientation.transposes) * width.min(BAND_ROWS) * height * CHANNELS
    }

    pub fn new(
        pixels: &'a mut [u8],
        width: usize,
        region: Region,
        orientation: Orientation,
    ) -> Self {
        Self {
            pixels: pixels.as_chunks_mut().0,
            width,
            region,
            orientation,
            pushed_rows: 0,
            band: Vec::with_capacity(Self::working_bytes(region, orientation) / CHANNELS),
        }
    }

    /// Fills everything outside the region.
    pub fn pad(&mut self, fill: u8, cancel: &Cancel) -> Result<()> {
        let Region { top, left, size } = self.region;
        for (y, row) in self.pixels.chunks_exact_mut(self.width).enumerate() {
            if y % 64 == 0 {
                cancel.check()?;
            }
            if (top..top + size.height).contains(&y) {
                row[..left].as_flattened_mut().fill(fill);
                row[left + size.width..].as_flattened_mut().fill(fill);
            } else {
                row.as_flattened_mut().fill(fill);
            }
        }
        Ok(())
    }

    /// Takes the next of the rows that make up the region.
    pub fn push(&mut self, row: &[u8]) {
        let row: &[Pixel] = row.as_chunks().0;
        self.pushed_rows += 1;
        if !self.orientation.transposes {
            return self.write_row(row);
        }
        self.band.extend_from_slice(row);
        if self.pushed_rows.is_multiple_of(BAND_ROWS) || self.pushed_rows == self.region.size.width
        {
            self.write_band();
        }
    }

    fn write_row(&mut self, row: &[Pixel]) {
        let Region { top, left, size } = self.region;
        let y = match self.orientation.reverses_y {
            true => size.height - self.pushed_rows,
            false => self.pushed_rows - 1,
        };
        let target = &mut self.pixels[(top + y) * self.width + left..][..size.width];
        match self.orientation.reverses_x {
            true => copy(target.iter_mut().rev(), row.iter()),
            false => target.copy_from_slice(row),
        }
    }

    fn write_band(&mut self) {
        let Region { top, left, size } = self.region;
        let columns = self.band.len() / size.height;
        let first_column = match self.orientation.reverses_y {
            true => left + size.width - self.pushed_rows,
            false => left + self.pushed_rows - columns,
        };
        for x in 0..size.height {
            let y = match self.orientation.reverses_x {
                true => size.height - 1 - x,
                false => x,
            };
            let target = &mut self.pixels[(top + y) * self.width + first_column..][..columns];
            let source = self.band[x..].iter().step_by(size.height);
            match self.orientation.reverses_y {
                true => copy(target.iter_mut().rev(), source),
                false => copy(target.iter_mut(), source),
            }
        }
        self.band.clear();
    }
}

fn copy<'a>(
    targets: impl Iterator<Item = &'a mut Pixel>,
    sources: impl Iterator<Item = &'a Pixel>,
) {
    for (target, source) in targets.zip(sources) {
        *target = *source;
    }
}
