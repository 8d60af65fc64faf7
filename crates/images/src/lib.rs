//! Decodes JPEG, PNG and WebP files to upright RGB, and resizes them, with the same results as Pillow.
//!
//! A decoder hands over rows in the order that the file stores them. They are resized as they come,
//! and only the result is turned upright, so most files are never held at full size.
//! A picture of 12 megapixels takes about 1.5 MB as a PNG, 11 MB as a baseline JPEG, 60 MB as a WebP and
//! 85 MB as a progressive JPEG.
//!
//! A cancel is seen within about 10 ms. But a lossy WebP is first decoded to its end, and a lossless one
//! may go on for 0.1 s.

mod canvas;
mod format;
mod header;
mod jpeg;
mod orientation;
mod png;
mod resize;
mod source;
mod webp;

#[cfg(test)]
mod samples;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use tenside_core::backend::Cancel;
use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{Fit, PictureSize};
use tenside_core::memory::{Budget, HeapCharge};

use canvas::{Canvas, Region};
use format::Body;
use header::Header;
use orientation::Orientation;
use resize::ResizePlan;

/// The most pixels in one picture.
pub const MAX_PIXELS: u64 = 100_000_000;

/// The most pixels along one side of a picture.
pub const MAX_SIDE: usize = 1_000_000;

/// The bytes in an RGB pixel.
const CHANNELS: usize = 3;

/// Takes a picture's rows of RGB, one at a time, in the order that the file stores them.
type RowSink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

/// The upright size, from the headers alone.
pub fn read_size(file: &[u8]) -> Result<PictureSize> {
    let header = Header::read(file)?;
    Ok(header.metadata.orientation().turn(header.size))
}

/// Writes upright RGB, `u8[height, width, 3]`, over all of `pixels`, which has the size that
/// [`read_size`] gives.
pub fn decode(file: &[u8], pixels: &mut [u8], budget: &Arc<Budget>, cancel: &Cancel) -> Result<()> {
    let Opened {
        header,
        orientation,
        decoder_bytes,
    } = open(file, budget, cancel)?;
    let size = orientation.turn(header.size);
    check_len(pixels, size)?;
    let region = Region::whole(size);
    let _held = HeapCharge::new(
        budget,
        decoder_bytes + Canvas::working_bytes(region, orientation),
    )?;
    let mut canvas = Canvas::new(pixels, size.width, region, orientation);
    header.decode(cancel, &mut |row| {
        canvas.push(row);
        Ok(())
    })
}

/// Decodes, resizes, and crops or pads, over all of `pixels`, which is `u8[height, width, 3]` of
/// `fit.size`. Gives the picture's own upright size.
pub fn decode_fitted(
    file: &[u8],
    fit: &Fit,
    pixels: &mut [u8],
    budget: &Arc<Budget>,
    cancel: &Cancel,
) -> Result<PictureSize> {
    check_len(pixels, fit.size)?;
    let Opened {
        header,
        orientation,
        decoder_bytes,
    } = open(file, budget, cancel)?;
    let size = orientation.turn(header.size);
    let plan = ResizePlan::new(size, orientation, fit);
    let _held = HeapCharge::new(
        budget,
        decoder_bytes + plan.working_bytes() + Canvas::working_bytes(plan.region, orientation),
    )?;
    let mut canvas = Canvas::new(pixels, fit.size.width, plan.region, orientation);
    canvas.pad(fit.fill, cancel)?;
    let mut resizer = plan.start(canvas, cancel)?;
    header.decode(cancel, &mut |row| resizer.push(row))?;
    Ok(size)
}

struct Opened<'a> {
    header: Header<'a, Body<'a>>,
    orientation: Orientation,
    decoder_bytes: usize,
}

fn open<'a>(file: &'a [u8], budget: &Arc<Budget>, cancel: &Cancel) -> Result<Opened<'a>> {
    /// Enough for the prefix codes that are read to size a lossless WebP's decoder.
    const SIZING_BYTES: usize = 32 << 10;
    cancel.check()?;
    let header = Header::read(file)?;
    let _held = HeapCharge::new(budget, header.metadata.working_bytes() + SIZING_BYTES)?;
    Ok(Opened {
        orientation: header.metadata.orientation(),
        decoder_bytes: header.working_bytes(cancel)?,
        header,
    })
}

fn check_len(pixels: &[u8], size: PictureSize) -> Result<()> {
    let PictureSize { height, width } = size;
    let len = height.saturating_mul(width).saturating_mul(CHANNELS);
    ensure!(
        len > 0 && pixels.len() == len,
        Internal,
        "a buffer of {} bytes does not fit a picture {width} wide and {height} high",
        pixels.len()
    );
    Ok(())
}

/// Converts a row with `N` bytes to a pixel.
fn map_pixels<const N: usize>(
    row: &[u8],
    rgb: &mut [[u8; CHANNELS]],
    convert: impl Fn([u8; N]) -> [u8; CHANNELS],
) {
    for (target, pixel) in rgb.iter_mut().zip(row.as_chunks().0) {
        *target = convert(*pixel);
    }
}
