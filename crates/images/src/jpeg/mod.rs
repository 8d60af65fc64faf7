//! JPEG: reads the segments before the first scan, and turns `zune-jpeg`'s rows into RGB.

mod prepare;
mod segment;

use tenside_core::backend::Cancel;
use tenside_core::error::{Error, Result, bail};
use tenside_core::kernel::PictureSize;
use zune_core::bytestream::ZCursor;
use zune_core::colorspace::ColorSpace;
use zune_core::options::DecoderOptions;
use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::{JpegDecoder, ScanlineReadStatus, ScanlineStatus};

use crate::header::{Header, checked_size, cut_short, damaged};
use crate::orientation::{Block, Metadata};
use crate::{CHANNELS, RowSink, map_pixels};
use prepare::MAX_SCANS;
use segment::{APP1, BASELINE, EXTENDED, PROGRESSIVE, START_OF_SCAN, Segment};

pub const SIGNATURE: &[u8] = b"\xff\xd8\xff";

pub struct Jpeg<'a> {
    file: &'a [u8],
    /// Each component's id, sampling factors and quantisation table.
    components: &'a [[u8; 3]],
    is_progressive: bool,
    /// Whether the first scan leaves the picture unfinished, so that all coefficients are kept.
    has_many_scans: bool,
    /// Whether bytes that belong to no segment lie between the segments.
    has_stray_bytes: bool,
}

pub fn read_header(file: &[u8]) -> Result<Header<'_, Jpeg<'_>>> {
    let mut jpeg = Jpeg {
        file,
        components: &[],
        is_progressive: false,
        has_many_scans: false,
        has_stray_bytes: false,
    };
    let mut metadata = Metadata::default();
    let mut size = None;
    let mut rest = &file[2..];
    loop {
        let segment = Segment::take(&mut rest).ok_or_else(|| cut_short("JPEG"))?;
        jpeg.has_stray_bytes |= segment.follows_stray_bytes;
        let content = segment.content();
        match segment.marker {
            BASELINE | EXTENDED | PROGRESSIVE if size.is_some() => {
                return Err(damaged("JPEG", "it has two frame headers"));
            }
            BASELINE | EXTENDED | PROGRESSIVE => {
                size = Some(jpeg.read_frame(content)?);
                jpeg.is_progressive = segment.marker == PROGRESSIVE;
            }
            0xc3 | 0xc5..=0xc7 | 0xc9..=0xcb | 0xcd..=0xcf => bail!(
                InvalidData,
                "lossless, hierarchical and arithmetic-coded JPEG files are not supported"
            ),
            APP1 if content.starts_with(b"Exif\0\0") => {
                metadata.exif.get_or_insert(content);
            }
            APP1 if content.starts_with(b"http://ns.adobe.com/xap/1.0/\0") => {
                metadata.xmp = Some(Block::Plain(content));
            }
            START_OF_SCAN => {
                let scanned = content.first().copied().unwrap_or_default();
                jpeg.has_many_scans =
                    jpeg.is_progressive || usize::from(scanned) != jpeg.components.len();
                return Ok(Header {
                    size: size.ok_or_else(|| damaged("JPEG", "it has no frame header"))?,
                    metadata,
                    body: jpeg,
                });
            }
            _ => {}
        }
    }
}

impl<'a> Jpeg<'a> {
    fn read_frame(&mut self, content: &'a [u8]) -> Result<PictureSize> {
        let malformed = || damaged("JPEG", "its frame header is malformed");
        let (fixed, components) = content.split_first_chunk().ok_or_else(malformed)?;
        let [bits, height_high, height_low, width_high, width_low, count] = *fixed;
        let width = u16::from_be_bytes([width_high, width_low]);
        let height = u16::from_be_bytes([height_high, height_low]);
        let size = checked_size("JPEG", width.into(), height.into())?;
        if bits != 8 || !matches!(count, 1 | 3 | 4) {
            bail!(
                InvalidData,
                "a JPEG file must have 1, 3 or 4 components of 8 bits, but this has {count} of {bits}"
            );
        }
        self.components = components.as_chunks().0;
        let is_factor = |factor| (1..=4).contains(&factor);
        if self.components.len() != usize::from(count)
            || !self.sampling().all(|[x, y]| is_factor(x) && is_factor(y))
        {
            return Err(malformed());
        }
        Ok(size)
    }

    /// Each component's horizontal and vertical sampling factors.
    fn sampling(&self) -> impl Iterator<Item = [usize; 2]> {
        (self.components.iter()).map(|&[_, both, _]| [both >> 4, both & 15].map(usize::from))
    }

    /// The width and height of a minimum coded unit, in pixels.
    fn unit(&self) -> [usize; 2] {
        [0, 1].map(|axis| {
            8 * self
                .sampling()
                .fold(1, |most, factors| most.max(factors[axis]))
        })
    }

    /// How many rows are taken from the library at once.
    fn band_rows(&self, size: PictureSize) -> usize {
        match self.is_progressive {
            // To give rows a few at a time, the library would copy the coefficients for each scan.
            true => size.height,
            // Upsampling holds some rows back for the next band.
            false => self.unit()[1] / 8 * 9,
        }
    }

    pub fn working_bytes(&self, size: PictureSize) -> usize {
        // A block has 64 coefficients, and a mask of those that are not zero.
        const BLOCK_BYTES: usize = 64 * size_of::<i16>() + size_of::<u64>();
        let [unit_width, unit_height] = self.unit();
        let units = size.width.div_ceil(unit_width) * size.height.div_ceil(unit_height);
        let unit_blocks: usize = self.sampling().map(|[x, y]| x * y).sum();
        // The library was measured to take twice that for a sequential file of several scans.
        let stores = usize::from(self.has_many_scans) * if self.is_progressive { 1 } else { 2 };
        let coefficients = stores * units * unit_blocks * BLOCK_BYTES;
        // Each component has a row of units in 16-bit samples, before upsampling and after it.
        let unit_row = size.width.next_multiple_of(unit_width) * unit_height;
        let samples = unit_row * (8 * self.components.len() + 4);
        let band = (self.band_rows(size) + 1) * size.width * self.components.len().max(CHANNELS);
        // The library copies metadata, which may be most of the file.
        let copies = 3 * self.file.len() + prepare::working_bytes(self);
        coefficients + samples + band + copies + (256 << 10)
    }

    pub fn decode(&self, size: PictureSize, cancel: &Cancel, sink: RowSink) -> Result<()> {
        let file = prepare::prepare(self, size)?;
        let options = DecoderOptions::new_fast()
            .set_strict_mode(true)
            .set_max_width(size.width)
            .set_max_height(size.height)
            .jpeg_set_max_scans(MAX_SCANS);
        let mut decoder = JpegDecoder::new_with_options(ZCursor::new(&*file), options);
        // SAFETY: only `decoder` keeps the reference, and it drops before this function returns.
        #[allow(unsafe_code)]
        let lasting_cancel: &'static Cancel = unsafe { &*std::ptr::from_ref(cancel) };
        decoder.set_cancel(|| lasting_cancel.check().is_err());
        decoder.decode_headers().map_err(explain)?;
        if decoder.dimensions() != Some((size.width, size.height)) {
            return Err(damaged("JPEG", "its headers give two sizes"));
        }
        // The library's own conversion of inks is not Pillow's.
        let colours = match decoder.input_colorspace() {
            Some(inks @ (ColorSpace::CMYK | ColorSpace::YCCK)) => inks,
            _ => ColorSpace::RGB,
        };
        decoder.set_options(options.jpeg_set_out_colorspace(colours));

        let row_len = size.width * colours.num_components();
        let mut band = vec![0; self.band_rows(size) * row_len];
        let mut rgb = vec![[0; CHANNELS]; size.width];
        let mut give_rows = |rows: &[u8]| {
            rows.chunks_exact(row_len).try_for_each(|row| {
                cancel.check()?;
                match colours {
                    ColorSpace::CMYK => map_pixels(row, &mut rgb, from_cmyk),
                    ColorSpace::YCCK => map_pixels(row, &mut rgb, from_ycck),
                    _ => return sink(row),
                }
                sink(rgb.as_flattened())
            })
        };
        if self.is_progressive {
            decoder.decode_into(&mut band).map_err(explain)?;
            return give_rows(&band);
        }
        let mut scanlines = decoder.scanline_output();
        while scanlines.output_scanline() < size.height {
            match scanlines
                .read_scanlines(&mut band, row_len)
                .map_err(explain)?
            {
                ScanlineReadStatus::RowsProcessed { rows: rows @ 1.. } => {
                    give_rows(&band[..rows * row_len])?;
                }
                _ => return Err(cut_short("JPEG")),
            }
        }
        match scanlines.finish().map_err(explain)? {
            ScanlineStatus::Complete => Ok(()),
            _ => Err(cut_short("JPEG")),
        }
    }
}

/// Pillow takes every such file to follow Adobe, where 255 means no ink.
fn from_cmyk([cyan, magenta, yellow, black]: [u8; 4]) -> [u8; CHANNELS] {
    [cyan, magenta, yellow].map(|ink| ((u32::from(ink) * u32::from(black) + 127) / 255) as u8)
}

/// The first three components are JFIF's YCbCr of the inks, here in 16-bit fixed point.
fn from_ycck([luma, blue, red, black]: [u8; 4]) -> [u8; CHANNELS] {
    let blue = i32::from(blue) - 128;
    let red = i32::from(red) - 128;
    let offsets = [91_881 * red, -22_554 * blue - 46_802 * red, 116_130 * blue];
    let [cyan, magenta, yellow] = offsets
        .map(|offset| 255 - (i32::from(luma) + ((offset + (1 << 15)) >> 16)).clamp(0, 255) as u8);
    from_cmyk([cyan, magenta, yellow, black])
}

fn explain(cause: DecodeErrors) -> Error {
    match cause.is_recoverable_eof() {
        true => cut_short("JPEG"),
        false => damaged("JPEG", cause),
    }
}
