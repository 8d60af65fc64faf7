//! Finds in a file's EXIF or XMP which way up its picture is stored.

use std::borrow::Cow;

use tenside_core::kernel::PictureSize;

/// The most that compressed metadata may inflate to, which is also Pillow's limit.
const MAX_INFLATED_BYTES: usize = 1 << 20;

const ORIENTATION_TAG: u32 = 0x0112;

/// What makes a stored picture upright: first the reversals, and then the transposition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Orientation {
    pub reverses_x: bool,
    pub reverses_y: bool,
    pub transposes: bool,
}

impl Orientation {
    /// From the value of EXIF's tag. Values other than 2 to 8 change nothing.
    pub fn from_code(code: u32) -> Self {
        Self {
            reverses_x: matches!(code, 2 | 3 | 7 | 8),
            reverses_y: matches!(code, 3 | 4 | 6 | 7),
            transposes: matches!(code, 5..=8),
        }
    }

    /// The upright size from the stored one, or the reverse.
    pub fn turn(self, size: PictureSize) -> PictureSize {
        match self.transposes {
            true => PictureSize {
                height: size.width,
                width: size.height,
            },
            false => size,
        }
    }
}

/// Metadata as it lies in a file.
#[derive(Clone, Copy)]
pub enum Block<'a> {
    Plain(&'a [u8]),
    Zlib(&'a [u8]),
}

impl<'a> Block<'a> {
    fn bytes(self) -> Option<Cow<'a, [u8]>> {
        match self {
            Self::Plain(bytes) => Some(bytes.into()),
            Self::Zlib(bytes) => fdeflate::decompress_to_vec_bounded(bytes, MAX_INFLATED_BYTES)
                .ok()
                .map(Cow::from),
        }
    }
}

/// The places that may give an orientation. The first that does wins, and a damaged one is passed over.
#[derive(Default)]
pub struct Metadata<'a> {
    pub exif: Option<&'a [u8]>,
    /// EXIF in hexadecimal after three lines of heading, as ImageMagick writes it in a PNG.
    pub hex_exif: Option<Block<'a>>,
    pub xmp: Option<Block<'a>>,
}

impl Metadata<'_> {
    /// The most heap memory that [`Self::orientation`] holds at once.
    pub fn working_bytes(&self) -> usize {
        let allocates = self.hex_exif.is_some() || matches!(self.xmp, Some(Block::Zlib(_)));
        usize::from(allocates) * 4 * MAX_INFLATED_BYTES
    }

    pub fn orientation(&self) -> Orientation {
        let from_exif = match self.exif {
            Some(exif) => exif_code(exif),
            None => (self.hex_exif).and_then(|block| exif_code(&from_hex(&block.bytes()?))),
        };
        let code = from_exif.or_else(|| xmp_code(&self.xmp?.bytes()?));
        Orientation::from_code(code.unwrap_or(1))
    }
}

/// Reads the tag from the first directory of the TIFF structure that EXIF is.
fn exif_code(mut tiff: &[u8]) -> Option<u32> {
    while let Some(rest) = tiff.strip_prefix(b"Exif\0\0") {
        tiff = rest;
    }
    let is_big_endian = match tiff.get(..2)? {
        b"MM" => true,
        b"II" => false,
        _ => return None,
    };
    let number = |at: usize, len: usize| {
        let bytes = tiff.get(at..)?.get(..len)?.iter();
        let append = |number: u32, &byte: &u8| number << 8 | u32::from(byte);
        Some(match is_big_endian {
            true => bytes.fold(0, append),
            false => bytes.rfold(0, append),
        })
    };
    let directory = number(4, 4)? as usize;
    let entries = (0..number(directory, 2)? as usize).map(|nth| directory + 2 + 12 * nth);
    let mut entries = entries.filter(|&entry| entry + 12 <= tiff.len());
    let entry = entries.rfind(|&entry| number(entry, 2) == Some(ORIENTATION_TAG))?;
    // The standard asks for a SHORT, but some programs write a LONG, or a signed type.
    match number(entry + 2, 2)? {
        3 | 8 => number(entry + 8, 2),
        4 | 9 => number(entry + 8, 4),
        _ => Some(1),
    }
}

/// Finds the property as an attribute or as an element.
fn xmp_code(xmp: &[u8]) -> Option<u32> {
    (0..xmp.len()).find_map(|at| match xmp[at..].strip_prefix(b"tiff:Orientation")? {
        [b'=', b'"', digit, ..] | [b'>', digit, ..] => char::from(*digit).to_digit(10),
        _ => None,
    })
}

fn from_hex(profile: &[u8]) -> Vec<u8> {
    let body = profile.splitn(4, |&byte| byte == b'\n').nth(3);
    let letters = body.unwrap_or_default().iter().take(MAX_INFLATED_BYTES);
    let mut digits = letters.filter_map(|&letter| char::from(letter).to_digit(16));
    std::iter::from_fn(|| Some((digits.next()? << 4 | digits.next()?) as u8)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::exif;

    const XMP: Option<Block> = Some(Block::Plain(b"tiff:Orientation x tiff:Orientation=\"8\""));

    fn code_of(exif: Option<&[u8]>, hex_exif: Option<Block>, xmp: Option<Block>) -> u32 {
        let found = Metadata {
            exif,
            hex_exif,
            xmp,
        }
        .orientation();
        (1..=8)
            .find(|&code| Orientation::from_code(code) == found)
            .unwrap()
    }

    #[test]
    fn exif_is_read_in_both_byte_orders() {
        let little = b"Exif\0\0II*\0\x08\0\0\0\x01\0\x12\x01\x04\0\x01\0\0\0\x06\0\0\0";
        assert_eq!(code_of(Some(little), None, None), 6);
        assert_eq!(code_of(Some(&exif(5)), None, None), 5);
    }

    #[test]
    fn exif_is_read_from_hexadecimal() {
        let digits: String = exif(3).iter().map(|byte| format!("{byte:02x}\n")).collect();
        let profile = fdeflate::compress_to_vec(format!("\nexif\n  26\n{digits}").as_bytes());
        assert_eq!(code_of(None, Some(Block::Zlib(&profile)), XMP), 3);
    }

    #[test]
    fn xmp_counts_only_where_exif_says_nothing() {
        assert_eq!(code_of(None, None, XMP), 8);
        assert_eq!(code_of(Some(&exif(1)), None, XMP), 1);
        for len in 0..22 {
            assert_eq!(code_of(Some(&exif(3)[..len]), None, XMP), 8);
        }
    }
}
