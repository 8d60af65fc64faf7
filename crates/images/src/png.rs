//! PNG: reads the chunks, and turns the `png` crate's rows into RGB.

use ::png::{DecodeOptions, Decoder, DecodingError};
use tenside_core::backend::Cancel;
use tenside_core::error::{Error, Result};
use tenside_core::kernel::PictureSize;

use crate::header::{Header, checked_size, cut_short, damaged};
use crate::orientation::{Block, Metadata};
use crate::source::Source;
use crate::{CHANNELS, RowSink, map_pixels};

pub const SIGNATURE: &[u8] = b"\x89PNG\r\n\x1a\n";

/// The signature and the IHDR chunk.
const HEAD_LEN: usize = 33;
const END_CHUNK: &[u8] = b"\0\0\0\0IEND\xae\x42\x60\x82";

const GREY: u8 = 0;
const RGB: u8 = 2;
const INDEXED: u8 = 3;
const GREY_ALPHA: u8 = 4;
const RGB_ALPHA: u8 = 6;

/// Each pass of an interlaced file, as its first column, first row, and the steps between columns
/// and between rows.
const ADAM7: [[usize; 4]; 7] = [
    [0, 0, 8, 8],
    [4, 0, 8, 8],
    [0, 4, 4, 8],
    [2, 0, 4, 4],
    [0, 2, 2, 4],
    [1, 0, 2, 2],
    [0, 1, 1, 2],
];

pub struct Png<'a> {
    head: &'a [u8],
    /// The run of IDAT chunks. In an animation, they hold the picture that Pillow opens.
    data: &'a [u8],
    palette: &'a [u8],
    bit_depth: usize,
    colour_type: u8,
    samples: usize,
    is_interlaced: bool,
}

pub fn read_header(file: &[u8]) -> Result<Header<'_, Png<'_>>> {
    let head = file.get(..HEAD_LEN).ok_or_else(|| cut_short("PNG"))?;
    if &head[8..16] != b"\0\0\0\x0dIHDR" {
        return Err(damaged("PNG", "it does not start with an IHDR chunk"));
    }
    let size = checked_size("PNG", be32(&head[16..]), be32(&head[20..]))?;
    let samples = match (head[25], head[24]) {
        (GREY, 1 | 2 | 4 | 8 | 16) | (INDEXED, 1 | 2 | 4 | 8) => 1,
        (GREY_ALPHA, 8 | 16) => 2,
        (RGB, 8 | 16) => 3,
        (RGB_ALPHA, 8 | 16) => 4,
        _ => return Err(damaged("PNG", "its colour type or bit depth is unknown")),
    };
    let mut png = Png {
        head,
        data: &[],
        palette: &[],
        bit_depth: head[24].into(),
        colour_type: head[25],
        samples,
        is_interlaced: head[28] != 0,
    };
    let metadata = png.read_chunks(&file[HEAD_LEN..])?;
    if png.data.is_empty() {
        return Err(cut_short("PNG"));
    } else if png.colour_type == INDEXED && png.palette.is_empty() {
        return Err(damaged("PNG", "it has no palette"));
    }
    Ok(Header {
        size,
        metadata,
        body: png,
    })
}

impl<'a> Png<'a> {
    fn read_chunks(&mut self, chunks: &'a [u8]) -> Result<Metadata<'a>> {
        let mut metadata = Metadata::default();
        let mut data = 0..0;
        let mut at = 0;
        while let Some(label) = chunks.get(at..at + 8) {
            let kind = &label[4..];
            let is_name = kind.iter().all(u8::is_ascii_alphanumeric);
            if !data.is_empty() && (!is_name || kind == b"IEND" || kind == b"fcTL") {
                break;
            } else if !is_name {
                return Err(damaged("PNG", "a chunk has no name"));
            }
            let end = at + 12 + be32(label);
            let chunk = chunks.get(at..end).ok_or_else(|| cut_short("PNG"))?;
            let content = &chunk[8..chunk.len() - 4];
            match kind {
                b"IDAT" if data.is_empty() => data = at..end,
                b"IDAT" if data.end == at => data.end = end,
                b"PLTE"
                    if crc32fast::hash(&chunk[4..chunk.len() - 4]) as usize
                        != be32(&chunk[chunk.len() - 4..]) =>
                {
                    return Err(damaged("PNG", "its palette has the wrong checksum"));
                }
                b"PLTE" if data.is_empty() => self.palette = content,
                b"eXIf" => metadata.exif = Some(content),
                b"tEXt" | b"zTXt" | b"iTXt" => match read_text(kind, content) {
                    Some((b"exif", Block::Plain(exif))) => metadata.exif = Some(exif),
                    Some((b"Raw profile type exif", text)) => metadata.hex_exif = Some(text),
                    Some((b"XML:com.adobe.xmp", text)) => metadata.xmp = Some(text),
                    _ => {}
                },
                _ => {}
            }
            at = end;
        }
        self.data = &chunks[data];
        Ok(metadata)
    }

    pub fn working_bytes(&self, size: PictureSize) -> usize {
        // The library inflates into a vector of several rows, or of 128 KiB and a window, which
        // grows by doubling.
        let stored_row = (size.width * self.samples * self.bit_depth).div_ceil(8) + 1;
        let library = 24 * stored_row + (1 << 20);
        let rgb_rows = 1 + usize::from(self.is_interlaced) * size.height;
        library + rgb_rows * size.width * CHANNELS
    }

    pub fn decode(&self, size: PictureSize, cancel: &Cancel, sink: RowSink) -> Result<()> {
        // The library sees no other chunks, so it neither stores them nor refuses a flaw in them.
        let pieces = [self.head, self.data, END_CHUNK];
        let mut options = DecodeOptions::default();
        options.set_ignore_adler32(false);
        let decoder = Decoder::new_with_options(Source::new(&pieces, cancel), options);
        let mut reader = decoder.read_info().map_err(explain)?;
        let colours = self.colours();
        let mut read_row = |rgb: &mut [u8]| {
            let row = reader.next_row().map_err(explain)?;
            let row = row.ok_or_else(|| cut_short("PNG"))?;
            self.convert(row.data(), &colours, rgb.as_chunks_mut().0);
            Ok::<_, Error>(())
        };
        let mut row = vec![0; size.width * CHANNELS];
        if self.is_interlaced {
            let picture = deinterlace(size, &mut row, &mut read_row, cancel)?;
            for row in picture.chunks_exact(row.len()) {
                cancel.check()?;
                sink(row)?;
            }
        } else {
            for _ in 0..size.height {
                cancel.check()?;
                read_row(&mut row)?;
                sink(&row)?;
            }
        }
        // This reads the last chunk's checksum.
        reader.next_row().map_err(explain)?;
        Ok(())
    }

    /// The colour of each value of a lone sample of up to 8 bits.
    fn colours(&self) -> [[u8; CHANNELS]; 256] {
        let palette = self.palette.as_chunks().0;
        std::array::from_fn(|value| match self.colour_type {
            INDEXED => palette.get(value).copied().unwrap_or_default(),
            _ => [(value * 255 / ((1 << self.bit_depth) - 1)) as u8; CHANNELS],
        })
    }

    /// Drops alpha, and the low byte of a 16-bit sample.
    fn convert(&self, row: &[u8], colours: &[[u8; CHANNELS]; 256], rgb: &mut [[u8; CHANNELS]]) {
        match (self.samples, self.bit_depth) {
            (1, 8) => map_pixels(row, rgb, |[value]| colours[usize::from(value)]),
            // Pillow clips 16-bit grey to 255, where it scales every other kind.
            (1, 16) => map_pixels(row, rgb, |grey| {
                [u16::from_be_bytes(grey).min(255) as u8; 3]
            }),
            (1, bits) => {
                for (x, pixel) in rgb.iter_mut().enumerate() {
                    let value = row[x * bits / 8] << (x * bits % 8) >> (8 - bits);
                    *pixel = colours[usize::from(value)];
                }
            }
            (2, 8) => map_pixels(row, rgb, |[grey, _]| [grey; 3]),
            (2, _) => map_pixels(row, rgb, |[grey, _, _, _]| [grey; 3]),
            (3, 8) => rgb.as_flattened_mut().copy_from_slice(row),
            (3, _) => map_pixels(row, rgb, |[r, _, g, _, b, _]| [r, g, b]),
            (_, 8) => map_pixels(row, rgb, |[r, g, b, _]| [r, g, b]),
            (_, _) => map_pixels(row, rgb, |[r, _, g, _, b, _, _, _]| [r, g, b]),
        }
    }
}

/// Reads all seven passes into one picture, through the buffer `row`.
fn deinterlace(
    size: PictureSize,
    row: &mut [u8],
    read_row: &mut dyn FnMut(&mut [u8]) -> Result<()>,
    cancel: &Cancel,
) -> Result<Vec<u8>> {
    let mut picture = vec![0; size.height * size.width * CHANNELS];
    let pixels = picture.as_chunks_mut::<CHANNELS>().0;
    for [left, top, x_step, y_step] in ADAM7 {
        if left >= size.width {
            continue;
        }
        let row = &mut row[..(size.width - left).div_ceil(x_step) * CHANNELS];
        for y in (top..size.height).step_by(y_step) {
            cancel.check()?;
            read_row(row)?;
            let targets = pixels[y * size.width + left..].iter_mut().step_by(x_step);
            for (target, pixel) in targets.zip(row.as_chunks().0) {
                *target = *pixel;
            }
        }
    }
    Ok(picture)
}

/// A text chunk's keyword and text.
fn read_text<'a>(kind: &[u8], content: &'a [u8]) -> Option<(&'a [u8], Block<'a>)> {
    let split = |bytes: &'a [u8]| {
        let end = bytes.iter().position(|&byte| byte == 0)?;
        Some((&bytes[..end], &bytes[end + 1..]))
    };
    let (keyword, rest) = split(content)?;
    let text = match (kind, rest) {
        (b"tEXt", text) => Block::Plain(text),
        (b"zTXt", [0, text @ ..]) => Block::Zlib(text),
        (b"iTXt", [is_compressed, _, rest @ ..]) => {
            let (_language, rest) = split(rest)?;
            let (_translated_keyword, text) = split(rest)?;
            match is_compressed {
                0 => Block::Plain(text),
                _ => Block::Zlib(text),
            }
        }
        _ => return None,
    };
    Some((keyword, text))
}

fn be32(bytes: &[u8]) -> usize {
    u32::from_be_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]) as usize
}

fn explain(cause: DecodingError) -> Error {
    damaged("PNG", cause)
}
