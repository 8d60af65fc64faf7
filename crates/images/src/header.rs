//! What every format's header says, and the errors for a file that is not as it should be.

use std::fmt::Display;

use tenside_core::error::{Error, Result, ensure, error};
use tenside_core::kernel::PictureSize;

use crate::orientation::Metadata;
use crate::{MAX_PIXELS, MAX_SIDE};

pub struct Header<'a, B> {
    /// The size as stored, before the picture is turned upright.
    pub size: PictureSize,
    pub metadata: Metadata<'a>,
    /// What the format's decoder needs.
    pub body: B,
}

impl<'a, B> Header<'a, B> {
    pub fn map_body<C>(self, wrap: impl FnOnce(B) -> C) -> Header<'a, C> {
        Header {
            size: self.size,
            metadata: self.metadata,
            body: wrap(self.body),
        }
    }
}

/// A size from a header, if it is within the limits.
pub fn checked_size(format: &str, width: usize, height: usize) -> Result<PictureSize> {
    if width == 0 || height == 0 {
        return Err(damaged(format, "its header gives a width or height of 0"));
    }
    ensure!(
        width as u64 * height as u64 <= MAX_PIXELS,
        LimitExceeded,
        "the picture is {width} pixels wide and {height} high, but at most {MAX_PIXELS} pixels are allowed"
    );
    ensure!(
        width.max(height) <= MAX_SIDE,
        LimitExceeded,
        "the picture is {width} pixels wide and {height} high, but at most {MAX_SIDE} are allowed on a side"
    );
    Ok(PictureSize { height, width })
}

pub fn damaged(format: &str, cause: impl Display) -> Error {
    // A library's message may quote bytes of the file.
    let cause = cause.to_string();
    let words = cause.trim().trim_matches('"').chars().take(160);
    let cause: String = words
        .map(|letter| if letter.is_control() { ' ' } else { letter })
        .collect();
    error!(InvalidData, "the {format} file is damaged: {cause}")
}

pub fn cut_short(format: &str) -> Error {
    error!(InvalidData, "the {format} file is cut short")
}
