//! Resampling of the last two axes.

use super::{Class, Lowering, choice, need_rank};
use crate::error::{Result, bail, ensure};
use crate::kernel::{Filter, Operand, Resample};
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
    let output = cx.output(x.dtype, x.shape().splice(x.rank() - 2..x.rank(), &sizes)?)?;
    cx.emit(Resample {
        filter,
        input: x.clone(),
        steps,
        align_corners: m.align_corners,
        antialias: m.antialias,
        output: output.clone(),
    });
    Ok(output)
}
