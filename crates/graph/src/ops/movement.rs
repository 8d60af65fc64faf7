//! Ops that copy, convert, join, pad or repeat elements.

use tenside_core::error::{Reason, Result, bail, ensure};
use tenside_core::kernel::{BinaryFn, Operand, Scalar};
use tenside_core::tensor::{DType, Device, Layout, Shape};

use super::create::coordinates;
use super::elementwise;
use super::fields::{debug_fields, fields};
use super::formula::Formula;
use super::literal::{fill, fit};
use super::lowering::{Class, Lowering, Operation, need_rank, same_dtype};
use crate::kernels::KernelGraph;
use crate::value::{Dim, Value};

fields! {
    /// A contiguous copy in storage of its own.
    pub struct Copy {
        pub input: Value,
        /// Whether an input that is contiguous already will do.
        pub unless_contiguous: bool,
    }
}

impl Operation for Copy {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.input(self.input);
        let result = match self.unless_contiguous {
            true => cx.contiguous(x)?,
            false => cx.copy_as(x, x.dtype)?,
        };
        cx.forget_order(&result);
        Ok(result)
    }
}

fields! {
    /// Converts to `dtype`, or to that of `like`.
    pub struct ToDtype {
        pub input: Value,
        pub dtype: Option<DType>,
        pub like: Option<Value>,
        pub saturate: bool,
    }
}

impl Operation for ToDtype {
    fn check(&self) -> Result<()> {
        match (self.dtype, self.like) {
            (Some(_), Some(_)) => bail!(InvalidAttribute, "give `dtype` or `like`, not both"),
            (None, None) => bail!(
                InvalidDtype,
                "a dtype is needed, such as DTYPE_F32 for floats or DTYPE_I64 for integers"
            ),
            _ => Ok(()),
        }
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.input(self.input);
        let of_like = cx.optional(self.like).map(|like| like.dtype);
        let dtype = self.dtype.or(of_like).unwrap_or(x.dtype);
        ensure!(
            !self.saturate || matches!(dtype, DType::F8E4M3 | DType::F8E5M2),
            InvalidAttribute,
            "`saturate` is for 8-bit float results, not {dtype}"
        );
        if x.dtype == dtype && !self.saturate {
            return Ok(x.clone());
        }
        let crosses = |axis| axis + 1 != x.rank() && dtype.block_len() > 1;
        let x = match x.block_axis()? {
            Some(axis) if crosses(axis) => cx.copy_as(x, DType::F32)?,
            _ => x.clone(),
        };
        let plain = dtype.is_plain().then_some(&x);
        let output = cx.output_after(plain, dtype, x.shape().clone())?;
        cx.convert(&output, &x, self.saturate)?;
        Ok(output)
    }
}

fields! {
    pub struct ToDevice {
        pub input: Value,
        pub device: Device,
    }
}

impl Operation for ToDevice {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.input(self.input);
        cx.transfer(x, self.device)
    }
}

fields! {
    /// `concat` and `stack`.
    pub struct Join {
        pub inputs: Vec<Value>,
        pub axis: i64,
        pub on_new_axis: bool,
    }
}

impl Operation for Join {
    fn check(&self) -> Result<()> {
        ensure!(!self.inputs.is_empty(), InvalidProgram, "it has no inputs");
        Ok(())
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let mut parts: Vec<_> = self.inputs.iter().map(|&x| cx.input(x).clone()).collect();
        if !self.on_new_axis {
            return join(cx, &parts, parts[0].shape().axis(self.axis)?);
        }
        let shape = parts[0].shape().clone();
        let axis = Shape::axis_of_rank(self.axis, shape.rank() + 1)?;
        for part in &mut parts {
            let other = part.shape();
            ensure!(*other == shape, InvalidShape, "{shape} and {other} differ");
            *part = part.insert_axis(axis);
        }
        join(cx, &parts, axis)
    }
}

pub(super) fn join(kernels: &mut KernelGraph, parts: &[Operand], axis: usize) -> Result<Operand> {
    let first = parts[0].shape();
    let mut len = 0usize;
    for part in parts {
        same_dtype(&parts[0], part)?;
        let shape = part.shape();
        ensure!(
            shape.rank() == first.rank() && shape.with(axis, 0)? == first.with(axis, 0)?,
            InvalidShape,
            "{first} and {shape} differ on more than axis {axis}"
        );
        len = len.saturating_add(shape[axis]);
    }
    let shape = first.with(axis, len)?;
    if parts[0].dtype == DType::String {
        return Ok(kernels.join_strings(parts, shape, Some(axis)));
    }
    let output = kernels.output_after(parts, parts[0].dtype, shape)?;
    let mut start = 0;
    for part in parts {
        let place = output.narrow(axis, start, part.shape()[axis]);
        if part.dtype == DType::F32 && kernels.is_ordered(part) {
            // As a map, the copy can be fused with the kernel that computes the part.
            let mut f = Formula::new(DType::F32);
            f.input(part);
            f.write(kernels, &place)?;
        } else {
            kernels.assign(&place, part)?;
        }
        start += part.shape()[axis];
    }
    Ok(output)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PadMode {
    Constant,
    Reflect,
    Edge,
    Wrap,
}

debug_fields!(PadMode);

fields! {
    /// How much is added before and after an axis.
    pub struct Border {
        pub axis: i64,
        pub before: Dim,
        pub after: Dim,
    }
}

/// A border's axis, and its widths before and after.
type Widths = (usize, usize, usize);

fn border_width(width: i64) -> Result<usize> {
    ensure!(
        width >= 0,
        InvalidAttribute,
        "a border must not be negative"
    );
    Ok(width as usize)
}

fields! {
    pub struct Pad {
        pub input: Value,
        pub borders: Vec<Border>,
        pub mode: PadMode,
        pub fill: Scalar,
    }
}

impl Operation for Pad {
    fn check(&self) -> Result<()> {
        let widths = self
            .borders
            .iter()
            .flat_map(|border| [border.before, border.after]);
        widths
            .filter_map(Dim::fixed)
            .try_for_each(|width| border_width(width).map(drop))
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.typed(self.input, Class::Plain)?;
        let axes = Shape::axes_of_rank(self.borders.iter().map(|border| border.axis), x.rank())?;
        let mut borders = Vec::new();
        for (axis, border) in axes.into_iter().zip(&self.borders) {
            let before = border_width(cx.dim(border.before))?;
            let after = border_width(cx.dim(border.after))?;
            borders.push((axis, before, after));
        }
        match self.mode {
            PadMode::Constant => {
                let scalar = fit(self.fill, x.dtype, Reason::InvalidAttribute)?;
                pad_with(cx, x, &borders, scalar)
            }
            mode => {
                let mut borders = borders.into_iter();
                borders.try_fold(x.clone(), |x, border| extend(cx, &x, border, mode))
            }
        }
    }
}

fn pad_with(
    kernels: &mut KernelGraph,
    x: &Operand,
    borders: &[Widths],
    scalar: Scalar,
) -> Result<Operand> {
    let mut shape = x.shape().clone();
    for &(axis, before, after) in borders {
        shape = shape.with(axis, shape[axis].saturating_add(before + after))?;
    }
    if shape == *x.shape() && kernels.is_ordered(x) {
        return Ok(x.clone());
    }
    let output = kernels.output_after([x], x.dtype, shape)?;
    let mut inside = output.clone();
    for &(axis, before, after) in borders {
        let len = x.shape()[axis];
        fill(kernels, &inside.narrow(axis, 0, before), scalar)?;
        fill(kernels, &inside.narrow(axis, before + len, after), scalar)?;
        inside = inside.narrow(axis, before, len);
    }
    kernels.assign(&inside, x)?;
    Ok(output)
}

/// Pads one axis with the tensor's own elements.
fn extend(
    kernels: &mut KernelGraph,
    x: &Operand,
    border: Widths,
    mode: PadMode,
) -> Result<Operand> {
    let (axis, before, after) = border;
    let len = x.shape()[axis];
    let widest = before.max(after);
    let fits = match mode {
        PadMode::Reflect => widest < len,
        PadMode::Wrap => widest <= len,
        _ => len > 0,
    };
    if widest == 0 {
        return Ok(x.clone());
    }
    ensure!(
        fits,
        InvalidShape,
        "an axis of {len} is too short for a border of {widest} in this mode"
    );
    let mirrored = |start, count| x.view(x.layout.stride_through(axis, start, count, -1));
    let edge = |at, count| {
        x.narrow(axis, at, 1)
            .broadcast_to(&x.shape().with(axis, count)?)
    };
    let (head, tail) = match mode {
        PadMode::Reflect => (mirrored(before, before), mirrored(len - 2, after)),
        PadMode::Wrap => (
            x.narrow(axis, len - before, before),
            x.narrow(axis, 0, after),
        ),
        _ => (edge(0, before)?, edge(len - 1, after)?),
    };
    join(kernels, &[head, x.clone(), tail], axis)
}

fields! {
    pub struct Tile {
        pub input: Value,
        pub repetitions: Vec<Dim>,
    }
}

impl Operation for Tile {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.input(self.input);
        let repetitions = cx.dims(&self.repetitions);
        ensure!(
            repetitions.iter().all(|&times| times >= 0),
            InvalidAttribute,
            "repetitions must not be negative"
        );
        let repetitions = Shape::from_wire(&repetitions)?;
        let ones = vec![1; x.rank().max(repetitions.rank())];
        let repetitions = Shape::broadcast(&repetitions, &ones)?;
        let shape = Shape::broadcast(x.shape(), &ones)?;
        // Before each axis goes one along which the tensor repeats.
        let axes = 0..ones.len();
        let spaced = axes.fold(x.broadcast_to(&shape)?, |x, axis| x.insert_axis(2 * axis));
        let pairs = || repetitions.iter().zip(shape.iter());
        let repeated = Shape::new(pairs().flat_map(|(&times, &size)| [times, size]))?;
        let tiled = Shape::new(pairs().map(|(times, size)| times * size))?;
        let copy = cx.copy_as(&spaced.broadcast_to(&repeated)?, x.dtype)?;
        Ok(copy.view(Layout::contiguous(tiled)))
    }
}

fields! {
    /// `tril` and `triu`.
    pub struct Triangle {
        pub input: Value,
        pub diagonal: i64,
        pub keeps_lower: bool,
    }
}

impl Operation for Triangle {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.typed(self.input, Class::Plain)?;
        need_rank(x, 2)?;
        let size = [x.size_from_end(1), x.size_from_end(0)];
        let [row, column] = coordinates(cx, size, self.diagonal)?;
        let (less, more) = if self.keeps_lower {
            (column, row)
        } else {
            (row, column)
        };
        let mut f = Formula::new(DType::I64);
        let less = f.input(&less);
        f.with_input(BinaryFn::LessEqual, less, &more);
        let kept = f.finish(cx, DType::Bool)?;
        let zero = cx.output(x.dtype, Shape::default())?;
        fill(cx, &zero, Scalar::Int(0))?;
        elementwise::select(cx, &kept, x, &zero)
    }
}
