//! Tells a file's format from its first bytes, and hands the file to that format's decoder.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tenside_core::backend::Cancel;
use tenside_core::error::{Result, bail};

use crate::header::{Header, damaged};
use crate::{RowSink, jpeg, png, webp};

/// What a format's decoder needs.
pub enum Body<'a> {
    Jpeg(jpeg::Jpeg<'a>),
    Png(png::Png<'a>),
    WebP(webp::WebP<'a>),
}

impl<'a> Header<'a, Body<'a>> {
    pub fn read(file: &'a [u8]) -> Result<Self> {
        if file.starts_with(jpeg::SIGNATURE) {
            Ok(jpeg::read_header(file)?.map_body(Body::Jpeg))
        } else if file.starts_with(png::SIGNATURE) {
            Ok(png::read_header(file)?.map_body(Body::Png))
        } else if file.starts_with(b"RIFF") && file.get(8..12) == Some(b"WEBP") {
            Ok(webp::read_header(file)?.map_body(Body::WebP))
        } else {
            let found = describe(file);
            bail!(
                InvalidData,
                "a picture must be the bytes of a JPEG, PNG or WebP file, but this {found}"
            )
        }
    }

    /// The most heap memory that [`Self::decode`] holds at once.
    pub fn working_bytes(&self, cancel: &Cancel) -> Result<usize> {
        match &self.body {
            Body::Jpeg(jpeg) => Ok(jpeg.working_bytes(self.size)),
            Body::Png(png) => Ok(png.working_bytes(self.size)),
            Body::WebP(webp) => webp.working_bytes(self.size, cancel),
        }
    }

    /// Gives `sink` every row, or fails.
    pub fn decode(&self, cancel: &Cancel, sink: RowSink) -> Result<()> {
        let decoded = catch_unwind(AssertUnwindSafe(|| match &self.body {
            Body::Jpeg(jpeg) => jpeg.decode(self.size, cancel, sink),
            Body::Png(png) => png.decode(self.size, cancel, sink),
            Body::WebP(webp) => webp.decode(self.size, cancel, sink),
        }));
        let decoded = decoded.unwrap_or_else(|_| Err(damaged("picture", "its decoder gave up")));
        // A library that is stopped by a cancel reports an error of its own.
        decoded.map_err(|error| cancel.check().err().unwrap_or(error))
    }
}

/// Says what a file in none of the three formats is, to follow "this".
fn describe(file: &[u8]) -> String {
    let start = &file[..file.len().min(512)];
    let text = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(start);
    let text = text.trim_ascii_start();
    let text = text.strip_prefix(b"\"").unwrap_or(text);
    let opens = |signatures: &[&[u8]]| signatures.iter().any(|bytes| start.starts_with(bytes));
    let text_opens = |words: &[&str]| words.iter().any(|word| text.starts_with(word.as_bytes()));
    let has = |word: &[u8]| start.windows(word.len()).any(|bytes| bytes == word);
    let has_brands = start.get(4..8) == Some(b"ftyp");

    let name = if file.is_empty() {
        "empty"
    } else if opens(&[b"GIF87a", b"GIF89a"]) {
        "a GIF file"
    } else if opens(&[b"BM"]) && start.get(6..10) == Some(&[0; 4]) {
        "a BMP file"
    } else if opens(&[b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"]) {
        "a TIFF file"
    } else if has_brands && (has(b"avif") || has(b"avis")) {
        "an AVIF file"
    } else if has_brands && (has(b"heic") || has(b"heix") || has(b"mif1")) {
        "a HEIC file"
    } else if opens(&[b"\xff\x0a", b"\0\0\0\x0cJXL "]) {
        "a JPEG XL file"
    } else if opens(&[b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP  "]) {
        "a JPEG 2000 file"
    } else if opens(&[b"%PDF-"]) {
        "a PDF file"
    } else if opens(&[
        b"\x89PNG",
        b"\xef\xbf\xbd",
        b"\xc2\x89PNG",
        b"\xc3\xbf\xc3\x98",
    ]) {
        "a file that was cut short, or changed by being handled as text"
    } else if text_opens(&["<"]) && has(b"<svg") {
        "an SVG file"
    } else if text_opens(&["<"]) {
        "HTML or XML"
    } else if text_opens(&["data:"]) {
        "a data: URL; decode the base64 after its comma"
    } else if text_opens(&["/9j/", "_9j_", "iVBORw0KGg", "UklGR", "R0lGOD"]) {
        "base64 text; decode it first"
    } else if text_opens(&["version https://git-lfs"]) {
        "a Git LFS pointer; fetch the file with `git lfs pull`"
    } else if text_opens(&["http://", "https://"]) {
        "a URL, which the server does not fetch"
    } else {
        let first = &start[..start.len().min(24)];
        return format!("starts with \"{}\"", first.escape_ascii());
    };
    format!("is {name}")
}
