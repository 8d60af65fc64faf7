//! Ops that decode the bytes of picture files.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{self, Fit, Operand, PictureFilter, PictureSize, Scaling};
use tenside_core::tensor::{DType, Shape};

use super::fields::{debug_fields, fields};
use super::lowering::{Class, Lowering, Operation};
use super::strings::{as_list, as_single};
use crate::value::{Dim, Value};

const CHANNELS: i64 = 3;
/// The longest side that a picture may be resized to.
const MAX_SIDE: i64 = 1 << 16;

fields! {
    /// A picture's upright height and width, as `i64[2]`.
    pub struct MeasurePicture {
        pub file: Value,
    }
}

impl Operation for MeasurePicture {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let file = as_single(cx.typed(self.file, Class::String)?)?;
        let size = cx.output(DType::I64, Shape::new([2])?)?;
        cx.emit(kernel::MeasurePicture {
            file,
            size: size.clone(),
        });
        Ok(size)
    }
}

fields! {
    /// The height and the width come from [`MeasurePicture`].
    pub struct DecodePicture {
        pub file: Value,
        pub height: Dim,
        pub width: Dim,
    }
}

impl Operation for DecodePicture {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let shape = cx.shape(&[self.height, self.width, Dim::Fixed(CHANNELS)])?;
        let pixels = cx.output(DType::U8, shape)?;
        let file = cx.input(self.file).clone();
        cx.emit(kernel::DecodePicture {
            file,
            pixels: pixels.clone(),
        });
        Ok(pixels)
    }
}

/// How a picture is scaled to the canvas, unless `resize_to` says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FitMode {
    Stretch,
    Crop,
    Letterbox,
}

debug_fields!(FitMode, PictureFilter, u8);

fields! {
    /// Gives `u8[pictures, height, width, 3]`, and then, if it has two results, each picture's own
    /// height and width.
    pub struct FitPictures {
        pub files: Value,
        /// The height and the width. One entry is both.
        pub size: Vec<Dim>,
        pub mode: FitMode,
        /// With `Crop`, the length of the shorter side before the crop, or else the height and the width.
        pub resize_to: Vec<Dim>,
        pub filter: PictureFilter,
        pub fill: u8,
        pub result_count: usize,
    }
}

fn side(length: i64) -> Result<usize> {
    ensure!(
        (1..=MAX_SIDE).contains(&length),
        InvalidAttribute,
        "a side must be from 1 to {MAX_SIDE} pixels, not {length}"
    );
    Ok(length as usize)
}

/// `sides` has one entry or two.
fn picture_size(sides: &[i64]) -> Result<PictureSize> {
    Ok(PictureSize {
        height: side(sides[0])?,
        width: side(sides[sides.len() - 1])?,
    })
}

impl Operation for FitPictures {
    fn check(&self) -> Result<()> {
        ensure!(
            (1..=2).contains(&self.result_count),
            InvalidProgram,
            "it has 1 or 2 results, but the step names {} outputs",
            self.result_count
        );
        ensure!(
            (1..=2).contains(&self.size.len()) && self.resize_to.len() <= 2,
            InvalidAttribute,
            "`size` needs one entry or two, and `resize_to` at most two"
        );
        ensure!(
            self.resize_to.is_empty() || self.mode == FitMode::Crop,
            InvalidAttribute,
            "`resize_to` is for a crop"
        );
        let sides = self.size.iter().chain(&self.resize_to);
        (sides.filter_map(|dim| dim.fixed())).try_for_each(|length| side(length).map(drop))
    }

    fn result_count(&self) -> usize {
        self.result_count
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Vec<Operand>> {
        let files = as_list(cx, self.files)?;
        let size = picture_size(&cx.dims(&self.size))?;
        let scaling = match (self.mode, &cx.dims(&self.resize_to)[..]) {
            (FitMode::Stretch, _) => Scaling::Exact(size),
            (FitMode::Letterbox, _) => Scaling::Inside,
            (FitMode::Crop, []) => Scaling::Cover,
            (FitMode::Crop, &[shorter]) => Scaling::ShorterSide(side(shorter)?),
            (FitMode::Crop, sides) => Scaling::Exact(picture_size(sides)?),
        };
        let shape = Shape::new([files.count(), size.height, size.width, CHANNELS as usize])?;
        let pixels = cx.output(DType::U8, shape)?;
        let sizes = cx.output(DType::I64, Shape::new([files.count(), 2])?)?;
        let mut results = vec![pixels.clone(), sizes.clone()];
        results.truncate(self.result_count);
        let fit = Fit {
            scaling,
            filter: self.filter,
            size,
            fill: self.fill,
        };
        cx.emit(kernel::FitPictures {
            files,
            fit,
            pixels,
            sizes,
        });
        Ok(results)
    }
}
