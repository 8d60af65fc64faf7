//! Resampling of the last two axes.

use tenside_core::error::{Result, bail, ensure};
use tenside_core::kernel::{Filter, Operand, Resample};
use tenside_core::tensor::DType;

use super::{Class, Lowering, choice, need_rank};
use crate::proto::{self, ResizeMode};

pub(super) fn resize(cx: &mut Lowering, m: &proto::Resize) -> Result<Operand> {
    let (filter, class) = match choice(m.mode, "resize mode")? {
        ResizeMode::Unspecified => bail!(InvalidAttribute, "choose a `mode`"),
        ResizeMode::Nearest => (Filter::Nearest, Class::Plain),
        ResizeMode::NearestExact => (Filter::NearestExact, Class::Plain),
        ResizeMode::Bilinear => (Filter::Linear, Class::Float),
        ResizeMode::Bicubic => (Filter::Cubic, Class::Float),
    };
    let x = cx.typed(&m.input, class)?;
    ensure!(
        matches!(class, Class::Float) || !(m.align_corners || m.antialias),
        InvalidAttribute,
        "align_corners and antialias are for the bilinear and bicubic modes"
    );
    need_rank(x, 2)?;
    let old = [x.size_from_end(1), x.size_from_end(0)];
    ensure!(!old.contains(&0), InvalidShape, "the image is empty");
    let mut sizes = [0; 2];
    let mut steps = [0.0; 2];
    for axis in 0..2 {
        (sizes[axis], steps[axis]) = match (&m.size[..], &m.scale_factor[..]) {
            (given @ ([_] | [_, _]), []) => {
                let size = given[axis % given.len()];
                ensure!(size >= 0, InvalidAttribute, "size must not be negative");
                (size as usize, old[axis] as f64 / size as f64)
            }
            ([], given @ ([_] | [_, _])) => {
                let factor = given[axis % given.len()];
                ensure!(
                    factor > 0.0,
                    InvalidAttribute,
                    "scale_factor must be positive"
                );
                ((old[axis] as f64 * factor) as usize, 1.0 / factor)
            }
            _ => bail!(
                InvalidAttribute,
                "give 1 or 2 entries of either `size` or `scale_factor`"
            ),
        };
    }
    // PyTorch leaves an axis alone if a factor keeps its size, though only for these filters.
    let keeps = m.antialias || matches!(filter, Filter::Nearest | Filter::Linear);
    let steps = [0, 1].map(|axis| {
        if keeps && sizes[axis] == old[axis] {
            1.0
        } else {
            steps[axis]
        }
    });
    let mut pass = |input: &Operand, dtype, sizes: [usize; 2], steps| {
        let output = cx.output(dtype, x.shape().splice(x.rank() - 2..x.rank(), &sizes)?)?;
        cx.emit(Resample {
            filter,
            input: input.clone(),
            steps,
            align_corners: m.align_corners,
            antialias: m.antialias,
            output: output.clone(),
        });
        Ok(output)
    };
    let Some(axis) = shrinks_first(old, sizes) else {
        return pass(x, x.dtype, sizes, steps);
    };
    let (mut between, mut first, mut second) = (old, [1.0; 2], steps);
    (between[axis], first[axis], second[axis]) = (sizes[axis], steps[axis], 1.0);
    let dtype = if matches!(class, Class::Float) {
        DType::F64
    } else {
        x.dtype
    };
    let shrunk = pass(x, dtype, between, first)?;
    pass(&shrunk, x.dtype, sizes, second)
}

/// One pass reads an axis whole for each step along the other. If it shrinks while that one grows, as
/// from a row to a column, the work would be far more than both images.
fn shrinks_first(old: [usize; 2], new: [usize; 2]) -> Option<usize> {
    let area = |height: usize, width: usize| height as f64 * width as f64;
    let both = area(old[0], old[1]) + area(new[0], new[1]);
    (0..2).find(|&axis| area(old[axis], new[1 - axis]) > 16.0 * both)
}
