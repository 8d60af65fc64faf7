//! WebP: finds the first frame in the container, and has `image-webp` decode that alone.
//!
//! A lossy frame's alpha is a chunk of its own, which is never read. An animation's first frame lies
//! on a black canvas, with no blending.

mod code_groups;

use image_webp::{DecodingError, WebPDecoder};
use tenside_core::backend::Cancel;
use tenside_core::error::{Error, Result};
use tenside_core::kernel::PictureSize;

use crate::canvas::Region;
use crate::header::{Header, checked_size, cut_short, damaged};
use crate::orientation::{Block, Metadata};
use crate::source::Source;
use crate::{CHANNELS, RowSink, map_pixels};

const HAS_XMP: u8 = 0x04;
const HAS_EXIF: u8 = 0x08;

/// The signature, size, alpha bit and version that start a lossless frame.
const LOSSLESS_HEAD_LEN: usize = 5;
const LOSSLESS_ALPHA_BIT: u8 = 0x10;

/// The most that the library's tables take for one group of five prefix codes.
const CODE_GROUP_BYTES: usize = 28 << 10;

/// The first frame.
pub struct WebP<'a> {
    data: &'a [u8],
    is_lossless: bool,
    region: Region,
}

pub fn read_header(file: &[u8]) -> Result<Header<'_, WebP<'_>>> {
    let riff_end = 8 + little_endian(&file[4..8]);
    let mut chunks = file.get(12..riff_end.min(file.len())).unwrap_or_default();
    let mut metadata = Metadata::default();
    let mut canvas = None;
    let mut flags = 0;
    let mut frame = None;
    while chunks.len() >= 8 {
        match next_chunk(&mut chunks)? {
            (b"VP8X", content @ [first, ..]) if content.len() >= 10 && frame.is_none() => {
                flags = *first;
                let width = little_endian(&content[4..7]) + 1;
                let height = little_endian(&content[7..10]) + 1;
                canvas = Some(checked_size("WebP", width, height)?);
            }
            (b"ANMF", content) if frame.is_none() => frame = Some(read_animation_frame(content)?),
            (kind @ (b"VP8 " | b"VP8L"), data) if frame.is_none() => {
                let still = read_frame(kind, data)?;
                if canvas.is_some_and(|size| size != still.region.size) {
                    return Err(damaged("WebP", "its headers give two sizes"));
                }
                frame = Some(still);
            }
            (b"EXIF", exif) if flags & HAS_EXIF != 0 => {
                metadata.exif.get_or_insert(exif);
            }
            (b"XMP ", xmp) if flags & HAS_XMP != 0 => {
                metadata.xmp.get_or_insert(Block::Plain(xmp));
            }
            _ => {}
        }
    }
    if file.len() < riff_end {
        return Err(cut_short("WebP"));
    }
    let frame = frame.ok_or_else(|| damaged("WebP", "it has no frame"))?;
    let Region { top, left, size } = frame.region;
    let canvas = canvas.unwrap_or(size);
    if top + size.height > canvas.height || left + size.width > canvas.width {
        return Err(damaged("WebP", "its first frame lies outside the picture"));
    }
    Ok(Header {
        size: canvas,
        metadata,
        body: frame,
    })
}

/// Takes a chunk's name and content from the start of `chunks`.
fn next_chunk<'a>(chunks: &mut &'a [u8]) -> Result<(&'a [u8], &'a [u8])> {
    let label = chunks.split_off(..8).ok_or_else(|| cut_short("WebP"))?;
    let len = little_endian(&label[4..]);
    let content = chunks.split_off(..len).ok_or_else(|| cut_short("WebP"))?;
    *chunks = chunks.get(len % 2..).unwrap_or_default();
    Ok((&label[..4], content))
}

fn read_animation_frame(content: &[u8]) -> Result<WebP<'_>> {
    let mut chunks = content.get(16..).unwrap_or_default();
    loop {
        if let (kind @ (b"VP8 " | b"VP8L"), data) = next_chunk(&mut chunks)? {
            let mut frame = read_frame(kind, data)?;
            frame.region.left = 2 * little_endian(&content[..3]);
            frame.region.top = 2 * little_endian(&content[3..6]);
            return Ok(frame);
        }
    }
}

fn read_frame<'a>(kind: &[u8], data: &'a [u8]) -> Result<WebP<'a>> {
    const SIDE_MASK: usize = 0x3fff;
    let is_lossless = kind == b"VP8L";
    let (width, height) = match data {
        [0x2f, sides @ ..] if is_lossless && sides.len() >= 4 => {
            let sides = little_endian(&sides[..4]);
            ((sides & SIDE_MASK) + 1, (sides >> 14 & SIDE_MASK) + 1)
        }
        [_, _, _, 0x9d, 0x01, 0x2a, sides @ ..] if !is_lossless && sides.len() >= 4 => {
            let sides = little_endian(&sides[..4]);
            (sides & SIDE_MASK, sides >> 16 & SIDE_MASK)
        }
        _ => return Err(damaged("WebP", "its frame has no header")),
    };
    Ok(WebP {
        data,
        is_lossless,
        region: Region::whole(checked_size("WebP", width, height)?),
    })
}

impl WebP<'_> {
    fn pixel_bytes(&self) -> usize {
        CHANNELS + usize::from(self.is_lossless)
    }

    pub fn working_bytes(&self, size: PictureSize, cancel: &Cancel) -> Result<usize> {
        let PictureSize { height, width } = self.region.size;
        let library = if self.is_lossless {
            let groups =
                code_groups::count(&self.data[LOSSLESS_HEAD_LEN..], width, height, cancel)?;
            // Two transforms and the choice of codes each have a value for as few as 4×4 pixels.
            16 * height.div_ceil(4) * width.div_ceil(4) + groups * CODE_GROUP_BYTES
        } else {
            // A macroblock has 384 samples and its modes. The data is copied twice, once into a
            // growing vector. A damaged length can ask for 16 MiB more, which is never touched.
            512 * (height.div_ceil(16) + 1) * width.div_ceil(16) + 4 * self.data.len()
        };
        Ok(library + height * width * self.pixel_bytes() + size.width * CHANNELS + (256 << 10))
    }

    pub fn decode(&self, size: PictureSize, cancel: &Cancel, sink: RowSink) -> Result<()> {
        let frame = self.decode_frame(cancel)?;
        let Region { top, left, .. } = self.region;
        let width = self.region.size.width;
        let mut frame_rows = frame.chunks_exact(width * self.pixel_bytes());
        let mut row = vec![[0; CHANNELS]; size.width];
        for y in 0..size.height {
            cancel.check()?;
            let target = &mut row[left..left + width];
            match (y >= top).then(|| frame_rows.next()).flatten() {
                Some(rgba) if self.is_lossless => {
                    map_pixels(rgba, target, |[r, g, b, _]| [r, g, b])
                }
                Some(rgb) => target.as_flattened_mut().copy_from_slice(rgb),
                None => target.fill([0; CHANNELS]),
            }
            sink(row.as_flattened())?;
        }
        Ok(())
    }

    /// Gives the library the frame as a file of its own.
    fn decode_frame(&self, cancel: &Cancel) -> Result<Vec<u8>> {
        let (head, rest) = self.data.split_at(LOSSLESS_HEAD_LEN);
        let mut head = head.to_vec();
        let kind = if self.is_lossless {
            // Without this bit, the library would decode to RGBA and then make a copy in RGB.
            head[LOSSLESS_HEAD_LEN - 1] |= LOSSLESS_ALPHA_BIT;
            b"WEBPVP8L"
        } else {
            b"WEBPVP8 "
        };
        let len = self.data.len() as u32;
        let riff_len = len.saturating_add(12).to_le_bytes();
        let pieces: [&[u8]; 6] = [b"RIFF", &riff_len, kind, &len.to_le_bytes(), &head, rest];
        let mut decoder = WebPDecoder::new(Source::new(&pieces, cancel)).map_err(explain)?;
        let PictureSize { height, width } = self.region.size;
        let mut frame = vec![0; height * width * self.pixel_bytes()];
        decoder.read_image(&mut frame).map_err(explain)?;
        Ok(frame)
    }
}

fn little_endian(bytes: &[u8]) -> usize {
    (bytes.iter()).rfold(0, |number, &byte| number << 8 | usize::from(byte))
}

fn explain(cause: DecodingError) -> Error {
    damaged("WebP", cause)
}
