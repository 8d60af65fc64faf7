//! Ops that scale elements by a statistic of their row or channel.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{BinaryFn, Compute, Operand, ReduceKind, RowNorm, RowNormKind, UnaryFn};
use tenside_core::tensor::{DType, Layout, Shape};

use super::fields::fields;
use super::formula::Formula;
use super::lowering::{Class, Lowering, Operation, need_rank, need_vector};
use super::reduce;
use crate::memory_order::MemoryOrder;
use crate::value::Value;

fn check_eps(eps: f64) -> Result<()> {
    ensure!(
        eps >= 0.0,
        InvalidAttribute,
        "eps must be 0 or more, not {eps:?}"
    );
    Ok(())
}

fields! {
    pub struct Softmax {
        pub input: Value,
        pub axis: i64,
        /// Whether it gives the logarithms.
        pub log: bool,
    }
}

impl Operation for Softmax {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.typed(self.input, Class::Float)?;
        let axis = x.shape().axis(self.axis)?;
        let output = cx.output_after([x], x.dtype, x.shape().clone())?;
        cx.emit(RowNorm {
            kind: if self.log {
                RowNormKind::LogSoftmax
            } else {
                RowNormKind::Softmax
            },
            input: x.move_to_end(&[axis]),
            weight: None,
            bias: None,
            output: output.move_to_end(&[axis]),
        });
        Ok(output)
    }
}

fields! {
    pub struct LayerNorm {
        pub input: Value,
        pub weight: Option<Value>,
        pub bias: Option<Value>,
        /// The first of the normalised axes.
        pub axis: i64,
        pub eps: f64,
    }
}

impl Operation for LayerNorm {
    fn check(&self) -> Result<()> {
        check_eps(self.eps)
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.typed(self.input, Class::Float)?;
        let kind = RowNormKind::Layer { eps: self.eps };
        over_last_axes(cx, x, self.axis, [self.weight, self.bias], kind)
    }
}

fields! {
    pub struct RmsNorm {
        pub input: Value,
        pub weight: Option<Value>,
        /// The first of the normalised axes.
        pub axis: i64,
        /// `None` takes the cpu epsilon of the compute type.
        pub eps: Option<f64>,
    }
}

impl Operation for RmsNorm {
    fn check(&self) -> Result<()> {
        self.eps.map_or(Ok(()), check_eps)
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.typed(self.input, Class::Float)?;
        let eps = self.eps.unwrap_or(Compute::of(x.dtype).epsilon());
        over_last_axes(
            cx,
            x,
            self.axis,
            [self.weight, None],
            RowNormKind::Rms { eps },
        )
    }
}

fn over_last_axes(
    cx: &mut Lowering,
    x: &Operand,
    first_axis: i64,
    [weight, bias]: [Option<Value>; 2],
    kind: RowNormKind,
) -> Result<Operand> {
    let axis = x.shape().axis(first_axis)?;
    let normalised = x.shape().splice(0..axis, &[])?;
    let row = Shape::new([normalised.count()])?;
    let rows = x.shape().splice(axis..x.rank(), &row)?;
    let mut vector = |value| {
        let given = cx.optional_typed(value, Class::Float)?;
        let flat = given.map(|given| cx.reshape(&given.broadcast_to(&normalised)?, &row));
        flat.transpose()
    };
    let kernel = RowNorm {
        kind,
        weight: vector(weight)?,
        bias: vector(bias)?,
        input: cx.reshape(x, &rows)?,
        output: match cx.is_ordered(x) {
            true => cx.ordered_output(x.dtype, &rows, &MemoryOrder::row_major(rows.rank()))?,
            false => cx.output(x.dtype, rows)?,
        },
    };
    let output = kernel.output.view(Layout::contiguous(x.shape().clone()));
    cx.emit(kernel);
    Ok(output)
}

fields! {
    pub struct BatchNorm {
        pub input: Value,
        pub mean: Value,
        pub variance: Value,
        pub weight: Option<Value>,
        pub bias: Option<Value>,
        pub eps: f64,
    }
}

impl Operation for BatchNorm {
    fn check(&self) -> Result<()> {
        check_eps(self.eps)
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.typed(self.input, Class::Float)?;
        need_rank(x, 2)?;
        let per_channel = |value: Value, what| {
            let vector = cx.typed(value, Class::Float)?;
            need_vector(vector, x.shape()[1], what)?;
            Ok((2..x.rank()).fold(vector.clone(), |vector, _| vector.insert_axis(1)))
        };
        let optional = |value: Option<Value>, what| value.map(|value| per_channel(value, what));
        let mean = per_channel(self.mean, "mean")?;
        let variance = per_channel(self.variance, "variance")?;
        let weight = optional(self.weight, "weight").transpose()?;
        let bias = optional(self.bias, "bias").transpose()?;

        let mut f = Formula::new(DType::F64);
        let variance = f.input(&variance);
        let padded = f.with_constant(BinaryFn::Add, variance, self.eps);
        let inverse = f.unary(UnaryFn::Rsqrt, padded);
        if let Some(weight) = &weight {
            f.with_input(BinaryFn::Multiply, inverse, weight);
        }
        let factor = f.finish(cx, Compute::of(x.dtype).dtype())?;

        let mut f = Formula::new(x.dtype);
        let value = f.input(x);
        let centred = f.with_input(BinaryFn::Subtract, value, &mean);
        let scaled = f.with_input(BinaryFn::Multiply, centred, &factor);
        if let Some(bias) = &bias {
            f.with_input(BinaryFn::Add, scaled, bias);
        }
        f.finish(cx, x.dtype)
    }
}

fields! {
    pub struct Normalize {
        pub input: Value,
        pub axis: i64,
        pub p: f64,
        pub eps: f64,
    }
}

impl Operation for Normalize {
    fn check(&self) -> Result<()> {
        reduce::check_norm_order(self.p)?;
        check_eps(self.eps)
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.typed(self.input, Class::Float)?;
        let axis = x.shape().axis(self.axis)?;
        let compute = Compute::of(x.dtype);
        let mut eps = self.eps;
        if eps > 0.0 {
            // A smaller one would round to 0 even when scaled, and a vector of zeros would give NaN.
            eps = eps.max(compute.min_normal() * compute.min_normal());
        }
        let kind = ReduceKind::Divisor { p: self.p, eps };
        let divisors = reduce::reduce(cx, x, &[axis], kind, compute.dtype())?;
        let mut f = Formula::new(x.dtype);
        let value = f.input(x);
        f.with_input(BinaryFn::DivideByWide, value, &divisors.insert_axis(axis));
        f.finish(cx, x.dtype)
    }
}
