//! How a picture of any size is brought to one size.

/// A picture is resized, and then centred on a canvas, which crops it or pads it on each axis.
///
/// Where the two lengths differ by an odd number, the extra row or column is cropped or added at the
/// bottom or on the right.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fit {
    pub scaling: Scaling,
    pub filter: PictureFilter,
    /// The canvas, which is not empty.
    pub size: PictureSize,
    /// The value of every channel of the padding.
    pub fill: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PictureSize {
    pub height: usize,
    pub width: usize,
}

/// The size that a picture is resized to. No length is below 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scaling {
    /// This size, whatever the picture's proportions.
    Exact(PictureSize),
    /// The shorter side gets this length. The longer one keeps the proportions, rounded down.
    ShorterSide(usize),
    /// The smallest size with the picture's proportions that covers the canvas, rounded down.
    Cover,
    /// The largest size with the picture's proportions that fits on the canvas, rounded to the nearest
    /// length, with halves up.
    Inside,
}

/// Pillow's filters of these names. All but `Nearest` widen when they shrink a picture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PictureFilter {
    Nearest,
    Bilinear,
    Bicubic,
    Lanczos,
}
