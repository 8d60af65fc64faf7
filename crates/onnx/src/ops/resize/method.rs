//! The attributes that say how an axis is resampled.

use tenside_core::error::Result;

use crate::node::{Node, unsupported_setting};
use crate::ops::interpolation::Filter;

/// How an output's index becomes a position in the input.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Transformation {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    AlignCorners,
    Asymmetric,
    TfHalfPixelForNn,
    TfCropAndResize,
}

/// How a position becomes the index of the nearest element.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rounding {
    PreferFloor,
    PreferCeil,
    Floor,
    Ceil,
    /// Before opset 11: up on an axis that shrinks, and otherwise down.
    ByDirection,
}

pub(super) struct Method {
    pub(super) filter: Filter,
    pub(super) transformation: Transformation,
    pub(super) rounding: Rounding,
    pub(super) antialias: bool,
    pub(super) exclude_outside: bool,
    pub(super) extrapolation_value: f64,
}

impl Method {
    pub(super) fn of(node: &Node) -> Result<Self> {
        let slope = node.float_or("cubic_coeff_a", -0.75)?;
        let filter = match node.string_or("mode", "nearest")? {
            "nearest" => Filter::Nearest,
            "linear" | "bilinear" => Filter::Linear,
            "cubic" => Filter::Cubic(slope),
            other => return Err(unsupported_setting("mode", other)),
        };
        let name = "coordinate_transformation_mode";
        let transformation = match node.string(name)? {
            None if node.opset < 11 => Transformation::Asymmetric,
            None | Some("half_pixel") => Transformation::HalfPixel,
            Some("half_pixel_symmetric") => Transformation::HalfPixelSymmetric,
            Some("pytorch_half_pixel") => Transformation::PytorchHalfPixel,
            Some("align_corners") => Transformation::AlignCorners,
            Some("asymmetric") => Transformation::Asymmetric,
            Some("tf_half_pixel_for_nn") => Transformation::TfHalfPixelForNn,
            Some("tf_crop_and_resize") => Transformation::TfCropAndResize,
            Some(other) => return Err(unsupported_setting(name, other)),
        };
        let rounding = match node.string("nearest_mode")? {
            None if node.opset < 11 => Rounding::ByDirection,
            None | Some("round_prefer_floor") => Rounding::PreferFloor,
            Some("round_prefer_ceil") => Rounding::PreferCeil,
            Some("floor") => Rounding::Floor,
            Some("ceil") => Rounding::Ceil,
            Some(other) => return Err(unsupported_setting("nearest_mode", other)),
        };
        Ok(Self {
            filter,
            transformation,
            rounding,
            antialias: node.flag("antialias", false)? && filter != Filter::Nearest,
            exclude_outside: node.flag("exclude_outside", false)?,
            extrapolation_value: node.float_or("extrapolation_value", 0.0)?,
        })
    }
}
