//! JPEG: reads the segments before the first scan, and turns `zune-jpeg`'s rows into RGB.

use std::borrow::Cow;

use tenside_core::backend::Cancel;
use tenside_core::error::{Error, Result, bail};
use tenside_core::kernel::PictureSize;
use zune_core::bytestream::ZCursor;
use zune_core::colorspace::ColorSpace;
use zune_core::options::DecoderOptions;
use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::{JpegDecoder, ScanlineReadStatus, ScanlineStatus};

use crate::header::{Body, Header, checked_size, cut_short, damaged};
use crate::orientation::{Block, Metadata};
use crate::{CHANNELS, RowSink, map_pixels};

pub const SIGNATURE: &[u8] = b"\xff\xd8\xff";

/// The most scans in a progressive file. Each may cost a pass over the whole picture.
const MAX_SCANS: usize = 100;

const BASELINE: u8 = 0xc0;
const EXTENDED: u8 = 0xc1;
const PROGRESSIVE: u8 = 0xc2;
const START_OF_SCAN: u8 = 0xda;
const APP1: u8 = 0xe1;

pub struct Jpeg<'a> {
    file: &'a [u8],
    /// Each component's id, sampling factors and quantisation table.
    components: &'a [[u8; 3]],
    /// Whether the first scan leaves the picture unfinished, so that all coefficients are kept.
    has_many_scans: bool,
    /// Whether bytes that belong to no segment lie between the segments.
    has_stray_bytes: bool,
}

struct Segment<'a> {
    marker: u8,
    /// From the marker's 0xFF to the end of the content.
    bytes: &'a [u8],
    follows_stray_bytes: bool,
}

impl<'a> Segment<'a> {
    /// Takes the next segment from the start of `rest`, or gives `None` if the file ends first.
    fn take(rest: &mut &'a [u8]) -> Option<Self> {
        // Restart markers and the like have no content, and mean nothing here.
        let is_marker = |pair: &[u8]| matches!(pair, [0xff, 0x02..=0xcf | 0xda..=0xfe]);
        let start = rest.windows(2).position(is_marker)?;
        let [_, marker, high, low] = *rest[start..].first_chunk()?;
        let end = start + 2 + usize::from(u16::from_be_bytes([high, low]).max(2));
        let bytes = &rest.split_off(..end)?[start..];
        Some(Self {
            marker,
            bytes,
            follows_stray_bytes: start > 0,
        })
    }

    fn content(&self) -> &'a [u8] {
        &self.bytes[4..]
    }
}

pub fn read_header(file: &[u8]) -> Result<Header<'_>> {
    let mut jpeg = Jpeg {
        file,
        components: &[],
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
                jpeg.has_many_scans = segment.marker == PROGRESSIVE;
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
                jpeg.has_many_scans |= usize::from(scanned) != jpeg.components.len();
                return Ok(Header {
                    size: size.ok_or_else(|| damaged("JPEG", "it has no frame header"))?,
                    metadata,
                    body: Body::Jpeg(jpeg),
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

    /// The most rows that the library gives at once. Upsampling holds some back for the next band.
    fn band_rows(&self) -> usize {
        self.unit()[1] / 8 * 9
    }

    pub fn working_bytes(&self, size: PictureSize) -> usize {
        let [unit_width, unit_height] = self.unit();
        let units = size.width.div_ceil(unit_width) * size.height.div_ceil(unit_height);
        let unit_blocks: usize = self.sampling().map(|[x, y]| x * y).sum();
        let coefficients = usize::from(self.has_many_scans) * units * unit_blocks * 64;
        // Each component has a band of 16-bit samples before upsampling and after it, and spare rows.
        let band_pixels = size.width.next_multiple_of(unit_width) * self.band_rows();
        let bands = band_pixels * (8 * self.components.len() + 8);
        // The library copies metadata, which may be most of the file.
        let copies = (3 + usize::from(self.has_stray_bytes)) * self.file.len();
        coefficients * size_of::<i16>() + bands + copies + (256 << 10)
    }

    /// Pillow passes over stray bytes. The library's strict mode, which is what reports damaged
    /// scans, refuses them.
    fn without_stray_bytes(&self) -> Cow<'a, [u8]> {
        if !self.has_stray_bytes {
            return self.file.into();
        }
        let (start, mut rest) = self.file.split_at(2);
        let mut clean = Vec::with_capacity(self.file.len());
        clean.extend_from_slice(start);
        while let Some(segment) = Segment::take(&mut rest) {
            clean.extend_from_slice(segment.bytes);
            if segment.marker == START_OF_SCAN {
                break;
            }
        }
        clean.extend_from_slice(rest);
        clean.into()
    }

    pub fn decode(&self, size: PictureSize, cancel: &Cancel, sink: RowSink) -> Result<()> {
        let file = self.without_stray_bytes();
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
        // The library's own conversion of inks is not Pillow's.
        let colours = match decoder.input_colorspace() {
            Some(inks @ (ColorSpace::CMYK | ColorSpace::YCCK)) => inks,
            _ => ColorSpace::RGB,
        };
        decoder.set_options(options.jpeg_set_out_colorspace(colours));

        let row_len = size.width * colours.num_components();
        let mut band = vec![0; self.band_rows() * row_len];
        let mut rgb = vec![[0; CHANNELS]; size.width];
        let mut scanlines = decoder.scanline_output();
        while scanlines.output_scanline() < size.height {
            cancel.check()?;
            let status = scanlines.read_scanlines(&mut band, row_len);
            let ScanlineReadStatus::RowsProcessed { rows: rows @ 1.. } = status.map_err(explain)?
            else {
                return Err(cut_short("JPEG"));
            };
            for row in band.chunks_exact(row_len).take(rows) {
                match colours {
                    ColorSpace::CMYK => map_pixels(row, &mut rgb, from_cmyk),
                    ColorSpace::YCCK => map_pixels(row, &mut rgb, from_ycck),
                    _ => {
                        sink(row)?;
                        continue;
                    }
                }
                sink(rgb.as_flattened())?;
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
