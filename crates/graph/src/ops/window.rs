//! Convolution and pooling. The one-axis forms run as two-axis ones with a height of 1.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{self, Operand, PoolKind, Window};
use tenside_core::tensor::{DType, Dims, Layout, Shape};

use super::fields::{debug_fields, fields};
use super::lowering::{Class, Lowering, Operation, need_rank, need_vector};
use super::matmul::check_weights;
use crate::value::Value;

/// Keeps every product of two attributes within an `isize`.
const MAX_ATTRIBUTE: i64 = i32::MAX as i64;

/// An attribute with one entry for each of `rank` axes.
fn per_axis(field: &str, given: &[i64], rank: usize, min: i64) -> Result<Dims> {
    ensure!(
        given.len() == 1 || given.len() == rank,
        InvalidAttribute,
        "{field} needs 1 or {rank} entries, not {}",
        given.len()
    );
    ensure!(
        given
            .iter()
            .all(|value| (min..=MAX_ATTRIBUTE).contains(value)),
        InvalidAttribute,
        "{field} must be from {min} to {MAX_ATTRIBUTE}"
    );
    Ok(given
        .iter()
        .cycle()
        .take(rank)
        .map(|&value| value as usize)
        .collect())
}

fn or<'a>(given: &'a [i64], default: &'a [i64]) -> &'a [i64] {
    if given.is_empty() { default } else { given }
}

pub(super) fn windows(
    sizes: &[usize],
    stride: &[i64],
    padding: &[i64],
    dilation: &[i64],
) -> Result<Vec<Window>> {
    let rank = sizes.len();
    let stride = per_axis("stride", or(stride, &[1]), rank, 1)?;
    let dilation = per_axis("dilation", or(dilation, &[1]), rank, 1)?;
    let ends = if padding.len() == 2 * rank { 2 } else { 1 };
    let padding = per_axis("padding", or(padding, &[0]), ends * rank, 0)?;
    let window = |axis: usize| Window {
        size: sizes[axis],
        stride: stride[axis],
        dilation: dilation[axis],
        before: padding[axis],
        after: padding[(ends - 1) * rank + axis],
    };
    Ok((0..rank).map(window).collect())
}

fn span(window: &Window) -> usize {
    window
        .dilation
        .saturating_mul(window.size - 1)
        .saturating_add(1)
}

/// How many windows fit along each of the last axes of `x`.
pub(super) fn counts(x: &Operand, windows: &[Window], ceil_mode: bool) -> Result<Dims> {
    let lengths = &x.shape()[x.rank() - windows.len()..];
    let count = |(&len, window): (&usize, &Window)| {
        let padded = len + window.before + window.after;
        let span = span(window);
        if ceil_mode && len > 0 && (1..window.stride).contains(&span.saturating_sub(padded)) {
            return Ok(1);
        }
        ensure!(
            span <= padded,
            InvalidShape,
            "a window that spans {span} does not fit in {padded}"
        );
        let count = (padded - span) / window.stride + 1;
        let overhangs = !(padded - span).is_multiple_of(window.stride);
        Ok(count
            + usize::from(ceil_mode && overhangs && count * window.stride < len + window.before))
    };
    lengths.iter().zip(windows).map(count).collect()
}

pub(super) const UNIT_WINDOW: Window = Window {
    size: 1,
    stride: 1,
    dilation: 1,
    before: 0,
    after: 0,
};

pub(super) fn two_windows(windows: &[Window]) -> [Window; 2] {
    [
        if windows.len() == 2 {
            windows[0]
        } else {
            UNIT_WINDOW
        },
        windows[windows.len() - 1],
    ]
}

/// `x` with two spatial axes, where it has `rank`.
pub(super) fn planar(x: &Operand, rank: usize) -> Operand {
    if rank == 2 {
        x.clone()
    } else {
        x.insert_axis(x.rank() - 1)
    }
}

fields! {
    pub struct Conv {
        /// How many spatial axes there are.
        pub rank: usize,
        pub input: Value,
        pub weight: Value,
        pub bias: Option<Value>,
        pub weight_scales: Option<Value>,
        pub stride: Vec<i64>,
        pub padding: Vec<i64>,
        pub dilation: Vec<i64>,
        pub groups: i64,
    }
}

impl Operation for Conv {
    fn check(&self) -> Result<()> {
        per_axis("groups", &[self.groups], 1, 1)?;
        let any_sizes = &[1; 2][..self.rank];
        windows(any_sizes, &self.stride, &self.padding, &self.dilation).map(drop)
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let rank = self.rank;
        let x = cx.typed(self.input, Class::Float)?;
        let weight = cx.typed(self.weight, Class::Number)?;
        let scales = cx.optional_typed(self.weight_scales, Class::Float)?;
        let bias = cx.optional_typed(self.bias, Class::Float)?;
        check_weights(weight, scales, "weight_scales")?;
        ensure!(
            (rank + 1..=rank + 2).contains(&x.rank()) && weight.rank() == rank + 2,
            InvalidShape,
            "it needs an input of rank {} or {}, and a weight of rank {1}",
            rank + 1,
            rank + 2
        );
        let groups = self.groups as usize;
        let channels = x.size_from_end(rank);
        let filters = weight.shape()[0];
        ensure!(
            weight.shape()[1].checked_mul(groups) == Some(channels)
                && filters.is_multiple_of(groups),
            InvalidShape,
            "the weight does not fit {channels} channels in {groups} groups"
        );
        let sizes = &weight.shape()[2..];
        ensure!(!sizes.contains(&0), InvalidShape, "the kernel is empty");
        for vector in scales.into_iter().chain(bias) {
            need_vector(vector, filters, "a bias or scales")?;
        }
        let windows = windows(sizes, &self.stride, &self.padding, &self.dilation)?;
        let mut sizes = counts(x, &windows, false)?;
        sizes.insert(0, filters);
        let shape = x.shape().splice(x.rank() - rank - 1..x.rank(), &sizes)?;
        let output = cx.output(x.dtype, shape)?;
        let batched = |y: &Operand| {
            let y = planar(y, rank);
            if y.rank() == 4 { y } else { y.insert_axis(0) }
        };
        let weight = planar(&cx.contiguous(weight)?, rank);
        cx.emit(kernel::Conv {
            input: batched(x),
            weight,
            scales: scales.cloned(),
            bias: bias.cloned(),
            windows: two_windows(&windows),
            groups,
            output: batched(&output),
            epilogue: None,
        });
        Ok(output)
    }
}

debug_fields!(PoolKind);

fields! {
    pub struct Pool {
        pub kind: PoolKind,
        /// How many spatial axes there are.
        pub rank: usize,
        pub input: Value,
        pub kernel_size: Vec<i64>,
        /// None takes `kernel_size`.
        pub stride: Vec<i64>,
        pub padding: Vec<i64>,
        pub dilation: Vec<i64>,
        pub ceil_mode: bool,
    }
}

impl Operation for Pool {
    fn check(&self) -> Result<()> {
        let fits = |window: &Window| window.before.max(window.after) < span(window);
        ensure!(
            self.windows()?.iter().all(fits),
            InvalidAttribute,
            "padding must be less than the window spans"
        );
        Ok(())
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let Self {
            kind,
            rank,
            ceil_mode,
            ..
        } = *self;
        let class = match kind {
            PoolKind::Max => Class::Number,
            PoolKind::Mean { .. } => Class::Float,
        };
        let x = cx.typed(self.input, class)?;
        let windows = &self.windows()?;
        need_rank(x, rank)?;
        let sizes = counts(x, windows, ceil_mode)?;
        let shape: Shape = x.shape().splice(x.rank() - rank..x.rank(), &sizes)?;
        let output = cx.window_output(x, rank, x.dtype, shape)?;
        // Every window meets only padding, however long the input's other axes are.
        if x.count() == 0 {
            let value = match kind {
                PoolKind::Max => f64::NEG_INFINITY,
                PoolKind::Mean { exclude_padding } if exclude_padding => f64::NAN,
                PoolKind::Mean { .. } => 0.0,
            };
            let element = cx.constant(
                DType::F64,
                Shape::default(),
                value.to_le_bytes().to_vec().into(),
            );
            cx.assign(&output, &element.broadcast_to(output.shape())?)?;
            return Ok(output);
        }
        let mut planes = planar(&output, rank);
        if planes.layout.is_contiguous() {
            planes.layout = Layout::contiguous(planes.shape().clone());
        }
        cx.emit(kernel::Pool {
            kind,
            input: planar(x, rank),
            windows: two_windows(windows),
            output: planes,
        });
        Ok(output)
    }
}

impl Pool {
    fn windows(&self) -> Result<Vec<Window>> {
        let sizes = per_axis("kernel_size", &self.kernel_size, self.rank, 1)?;
        let stride = or(&self.stride, &self.kernel_size);
        windows(&sizes, stride, &self.padding, &self.dilation)
    }
}
