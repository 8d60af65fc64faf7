//! Reductions, and running sums and products.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{self, Operand, ReduceKind, Scan, ScanKind};
use tenside_core::tensor::{DType, Dims, Kind, Layout, Shape};

use super::fields::fields;
use super::lowering::{Class, Lowering, Operation};
use crate::kernels::KernelGraph;
use crate::value::Value;

pub(super) fn check_norm_order(p: f64) -> Result<()> {
    ensure!(!p.is_nan(), InvalidAttribute, "p must not be NaN");
    Ok(())
}

/// The dtype of a sum or a product.
fn total_dtype(dtype: DType) -> DType {
    match dtype.kind() {
        Kind::Bool | Kind::Signed => DType::I64,
        Kind::Unsigned => DType::U64,
        _ => dtype,
    }
}

fields! {
    pub struct Reduce {
        pub kind: ReduceKind,
        pub input: Value,
        /// None reduces all.
        pub axes: Vec<i64>,
        pub keepdims: bool,
    }
}

impl Operation for Reduce {
    fn check(&self) -> Result<()> {
        match self.kind {
            ReduceKind::Var { correction } => {
                ensure!(
                    correction.is_finite(),
                    InvalidAttribute,
                    "correction must be finite"
                );
                Ok(())
            }
            ReduceKind::Norm { p } => check_norm_order(p),
            _ => Ok(()),
        }
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        use ReduceKind::*;
        let kind = self.kind;
        let of_floats = matches!(kind, Mean | Var { .. } | Norm { .. });
        let x = cx.typed(
            self.input,
            if of_floats {
                Class::Float
            } else {
                Class::Plain
            },
        )?;
        let mut axes = match self.axes[..] {
            [] => (0..x.rank()).collect(),
            _ => Shape::axes_of_rank(self.axes.iter().copied(), x.rank())?,
        };
        axes.sort_unstable();
        ensure!(
            !matches!(kind, Max | Min | ArgMax | ArgMin)
                || axes.iter().all(|&axis| x.shape()[axis] > 0),
            InvalidShape,
            "an empty axis has no extreme"
        );
        let dtype = match kind {
            Sum | Prod => total_dtype(x.dtype),
            ArgMax | ArgMin => DType::I64,
            Any | All => DType::Bool,
            _ => x.dtype,
        };
        let output = reduce(cx, x, &axes, kind, dtype)?;
        let kept = axes.iter().filter(|_| self.keepdims);
        let output = kept.fold(output, |output, &axis| output.insert_axis(axis));
        Ok(output.view(Layout::contiguous(output.shape().clone())))
    }
}

/// Reduces some axes, given in rising order, and drops them.
pub(super) fn reduce(
    kernels: &mut KernelGraph,
    x: &Operand,
    axes: &[usize],
    kind: ReduceKind,
    dtype: DType,
) -> Result<Operand> {
    let mut order = Dims::from_slice(axes);
    if !matches!(kind, ReduceKind::ArgMax | ReduceKind::ArgMin) {
        order.sort_by_key(|&axis| std::cmp::Reverse(x.layout.strides()[axis].unsigned_abs()));
    }
    let input = x.move_to_end(&order);
    let shape = input.shape().splice(x.rank() - axes.len()..x.rank(), &[])?;
    let output = kernels.output(dtype, shape)?;
    kernels.emit(kernel::Reduce {
        kind,
        axes: axes.len(),
        input,
        output: output.clone(),
    });
    Ok(output)
}

fields! {
    pub struct CumulativeSum {
        pub input: Value,
        pub axis: i64,
    }
}

impl Operation for CumulativeSum {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        scan(cx, ScanKind::Sum, self.input, self.axis)
    }
}

fields! {
    pub struct CumulativeProd {
        pub input: Value,
        pub axis: i64,
    }
}

impl Operation for CumulativeProd {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        scan(cx, ScanKind::Prod, self.input, self.axis)
    }
}

fn scan(cx: &mut Lowering, kind: ScanKind, input: Value, axis: i64) -> Result<Operand> {
    let x = cx.typed(input, Class::Plain)?;
    let axis = x.shape().axis(axis)?;
    let output = cx.output(total_dtype(x.dtype), x.shape().clone())?;
    cx.emit(Scan {
        kind,
        input: x.move_to_end(&[axis]),
        output: output.move_to_end(&[axis]),
    });
    Ok(output)
}
