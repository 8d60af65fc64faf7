//! Resampling of the last two axes.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{Filter, Operand, Resample};
use tenside_core::tensor::DType;

use super::fields::fields;
use super::lowering::{Class, Lowering, Operation, need_rank};
use crate::value::{Dim, Value};

fields! {
    /// Resizes to `size` or by `scale_factor`. One entry serves for both axes.
    pub struct Resize {
        pub input: Value,
        pub size: Vec<Dim>,
        pub scale_factor: Vec<f64>,
        pub filter: Filter,
        pub align_corners: bool,
        pub antialias: bool,
    }
}

impl Operation for Resize {
    fn check(&self) -> Result<()> {
        ensure!(
            self.interpolates() || !(self.align_corners || self.antialias),
            InvalidAttribute,
            "align_corners and antialias are for the bilinear and bicubic modes"
        );
        ensure!(
            matches!(
                (self.size.len(), self.scale_factor.len()),
                (1 | 2, 0) | (0, 1 | 2)
            ),
            InvalidAttribute,
            "give 1 or 2 entries of either `size` or `scale_factor`"
        );
        ensure!(
            self.scale_factor.iter().all(|&factor| factor > 0.0),
            InvalidAttribute,
            "scale_factor must be positive"
        );
        Ok(())
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let filter = self.filter;
        let class = if self.interpolates() {
            Class::Float
        } else {
            Class::Plain
        };
        let x = cx.typed(self.input, class)?;
        need_rank(x, 2)?;
        let old = [x.size_from_end(1), x.size_from_end(0)];
        ensure!(!old.contains(&0), InvalidShape, "the image is empty");
        let mut sizes = [0; 2];
        let mut steps = [0.0; 2];
        for axis in 0..2 {
            (sizes[axis], steps[axis]) = self.size_and_step(cx, axis, old[axis])?;
        }
        // PyTorch leaves an axis alone if a factor keeps its size, though only for these filters.
        let keeps = self.antialias || matches!(filter, Filter::Nearest | Filter::Linear);
        let steps = [0, 1].map(|axis| {
            if keeps && sizes[axis] == old[axis] {
                1.0
            } else {
                steps[axis]
            }
        });
        let mut pass = |input: &Operand, dtype, sizes: [usize; 2], steps| {
            let shape = x.shape().splice(x.rank() - 2..x.rank(), &sizes)?;
            let output = cx.window_output(input, 2, dtype, shape)?;
            cx.emit(Resample {
                filter,
                input: input.clone(),
                steps,
                align_corners: self.align_corners,
                antialias: self.antialias,
                output: output.clone(),
            });
            Ok(output)
        };
        let Some(axis) = shrinks_first(old, sizes) else {
            return pass(x, x.dtype, sizes, steps);
        };
        let mut between = old;
        let mut first = [1.0; 2];
        let mut second = steps;
        (between[axis], first[axis], second[axis]) = (sizes[axis], steps[axis], 1.0);
        let dtype = if self.interpolates() {
            DType::F64
        } else {
            x.dtype
        };
        let shrunk = pass(x, dtype, between, first)?;
        pass(&shrunk, x.dtype, sizes, second)
    }
}

impl Resize {
    fn interpolates(&self) -> bool {
        matches!(self.filter, Filter::Linear | Filter::Cubic)
    }

    /// The new length of an axis, and how many input elements there are for each output element.
    fn size_and_step(&self, cx: &Lowering, axis: usize, old: usize) -> Result<(usize, f64)> {
        if self.size.is_empty() {
            let factor = self.scale_factor[axis % self.scale_factor.len()];
            return Ok(((old as f64 * factor) as usize, 1.0 / factor));
        }
        let size = cx.dim(self.size[axis % self.size.len()]);
        ensure!(size >= 0, InvalidAttribute, "size must not be negative");
        Ok((size as usize, old as f64 / size as f64))
    }
}

/// One pass reads an axis whole for each step along the other. If it shrinks while that one grows, as
/// from a row to a column, the work would be far more than both images.
fn shrinks_first(old: [usize; 2], new: [usize; 2]) -> Option<usize> {
    let area = |height: usize, width: usize| height as f64 * width as f64;
    let both = area(old[0], old[1]) + area(new[0], new[1]);
    (0..2).find(|&axis| area(old[axis], new[1 - axis]) > 16.0 * both)
}
