//! Ops that make a tensor from attributes.

use tenside_core::error::{Reason, Result, bail, ensure, error};
use tenside_core::kernel::{BinaryFn, Distribution, Node, Operand, Random, Scalar};
use tenside_core::tensor::{DType, Shape};

use super::elementwise::Term;
use super::fields::fields;
use super::formula::Formula;
use super::literal::{Elements, Literal, fill, fit};
use super::lowering::{Class, Lowering, Operation, check_shape};
use crate::kernels::KernelGraph;
use crate::value::{Dim, Value};

fields! {
    /// A tensor from one of `elements` and `fill`.
    pub struct Create {
        /// `None` takes that of `like`.
        pub dtype: Option<DType>,
        pub shape: Vec<Dim>,
        pub like: Option<Value>,
        pub elements: Option<Elements>,
        pub fill: Option<Scalar>,
    }
}

impl Operation for Create {
    fn check(&self) -> Result<()> {
        ensure!(
            self.dtype.is_some() || self.like.is_some(),
            InvalidDtype,
            "a dtype is needed, such as DTYPE_F32 for floats or DTYPE_I64 for integers"
        );
        check_shape(&self.shape, self.like)?;
        ensure!(
            self.elements.is_none() || self.fill.is_none(),
            InvalidData,
            "give a fill or the elements, not both"
        );
        Ok(())
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let of_like = cx.optional(self.like).map(|like| like.dtype);
        let Some(dtype) = self.dtype.or(of_like) else {
            bail!(Internal, "the op was not checked")
        };
        let shape = cx.shape_or_like(&self.shape, self.like)?;
        if let Some(scalar) = self.fill {
            let output = cx.output(dtype, shape)?;
            fill(cx, &output, fit(scalar, dtype, Reason::InvalidData)?)?;
            return Ok(output);
        }
        let elements = self.elements.clone().unwrap_or_default();
        let given = Literal::new(dtype, shape, elements)?.as_given(cx);
        cx.cast(&given, dtype)
    }
}

/// The vector of `start + i * step`.
pub(super) fn steps(
    kernels: &mut KernelGraph,
    dtype: DType,
    [start, step]: [Scalar; 2],
    count: usize,
) -> Result<Operand> {
    let mut f = Formula::new(if dtype.is_float() {
        DType::F64
    } else {
        DType::I64
    });
    let index = f.push(Node::Position);
    let step = f.push(Node::Constant(step));
    let distance = f.binary(BinaryFn::Multiply, index, step);
    let start = f.push(Node::Constant(start));
    f.binary(BinaryFn::Add, start, distance);
    f.finish_as(kernels, dtype, Shape::new([count])?)
}

fields! {
    /// Values from `start` in steps of `step`. One of `stop` and `length` says where they end.
    pub struct Arange {
        pub dtype: DType,
        /// A scalar or a size.
        pub start: Term,
        pub step: Scalar,
        /// A scalar or a size.
        pub stop: Option<Term>,
        pub length: Option<Dim>,
    }
}

impl Operation for Arange {
    fn check(&self) -> Result<()> {
        Class::Number.check(self.dtype)?;
        let step = self.step.to_f64();
        let is_start_finite =
            !matches!(self.start, Term::Scalar(start) if !start.to_f64().is_finite());
        ensure!(
            is_start_finite && step.is_finite() && step != 0.0,
            InvalidAttribute,
            "start and step must be finite, and step must not be 0"
        );
        ensure!(
            self.stop.is_some() != self.length.is_some(),
            InvalidAttribute,
            "give one of `stop`, `int_stop`, `dynamic_stop` and `length`"
        );
        Ok(())
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let dtype = self.dtype;
        let number = |term: Term| {
            term.number(cx)
                .ok_or_else(|| error!(Internal, "a bound is no size"))
        };
        let fitted = |scalar, dtype| fit(scalar, dtype, Reason::InvalidAttribute);
        let (start, step) = match number(self.start)? {
            start if dtype.is_float() => (
                Scalar::Float(start.to_f64()),
                Scalar::Float(self.step.to_f64()),
            ),
            start => (fitted(start, dtype)?, fitted(self.step, DType::I64)?),
        };
        let count = match self.stop {
            Some(stop) => count_to(start, number(stop)?, step)?,
            None => cx.shape(self.length.as_slice())?.count(),
        };
        let output = steps(cx, dtype, [start, step], count)?;
        if let (Scalar::Int(start), Scalar::Int(step), 1..) = (start, step, count) {
            fitted(Scalar::Int(start + step * (count as i128 - 1)), dtype)?;
        }
        Ok(output)
    }
}

fn count_to(start: Scalar, stop: Scalar, step: Scalar) -> Result<usize> {
    ensure!(
        stop.to_f64().is_finite(),
        InvalidAttribute,
        "stop must be finite"
    );
    Ok(match (start, stop, step) {
        (Scalar::Int(start), Scalar::Int(stop), Scalar::Int(step)) => {
            let distance = ((stop - start) * step.signum()).max(0);
            let count = distance.unsigned_abs().div_ceil(step.unsigned_abs());
            count.try_into().unwrap_or(usize::MAX)
        }
        _ => ((stop.to_f64() - start.to_f64()) / step.to_f64()).ceil() as usize,
    })
}

fields! {
    pub struct Linspace {
        pub dtype: DType,
        pub start: f64,
        pub stop: f64,
        pub count: Dim,
        pub exclude_stop: bool,
    }
}

impl Operation for Linspace {
    fn check(&self) -> Result<()> {
        Class::Float.check(self.dtype)?;
        check_shape(&[self.count], None)
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let count = cx.shape(&[self.count])?.count();
        let ends_at_stop = !self.exclude_stop && count > 1;
        let step = (self.stop - self.start) / (count - usize::from(ends_at_stop)) as f64;
        let output = steps(cx, self.dtype, [self.start, step].map(Scalar::Float), count)?;
        if ends_at_stop {
            fill(
                cx,
                &output.narrow(0, count - 1, 1),
                Scalar::Float(self.stop),
            )?;
        }
        Ok(output)
    }
}

/// Views of each element's row plus `diagonal`, and of its column, for a matrix of this size.
pub(super) fn coordinates(
    kernels: &mut KernelGraph,
    [rows, columns]: [usize; 2],
    diagonal: i64,
) -> Result<[Operand; 2]> {
    let diagonal = diagonal.clamp(-(rows as i64), columns as i64);
    let mut counting = |start: i64, count| {
        let numbers = [start.into(), 1].map(Scalar::Int);
        steps(kernels, DType::I64, numbers, count)
    };
    Ok([
        counting(diagonal, rows)?.insert_axis(1),
        counting(0, columns)?,
    ])
}

fields! {
    pub struct Eye {
        pub dtype: DType,
        pub rows: Dim,
        pub columns: Dim,
        pub diagonal: i64,
    }
}

impl Operation for Eye {
    fn check(&self) -> Result<()> {
        Class::Plain.check(self.dtype)?;
        check_shape(&[self.rows, self.columns], None)
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let shape = cx.shape(&[self.rows, self.columns])?;
        let [row, column] = coordinates(cx, [shape[0], shape[1]], self.diagonal)?;
        let mut f = Formula::new(DType::I64);
        let row = f.input(&row);
        f.with_input(BinaryFn::Equal, row, &column);
        f.finish(cx, self.dtype)
    }
}

fields! {
    pub struct RandomUniform {
        pub dtype: DType,
        pub shape: Vec<Dim>,
        pub seed: u64,
        pub low: f64,
        pub high: f64,
    }
}

impl Operation for RandomUniform {
    fn check(&self) -> Result<()> {
        let Self { low, high, .. } = *self;
        ensure!(
            low <= high && (high - low).is_finite(),
            InvalidAttribute,
            "{low:?} to {high:?} is not a finite range"
        );
        Class::Float.check(self.dtype)?;
        check_shape(&self.shape, None)
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let Self { low, high, .. } = *self;
        random(
            cx,
            self.dtype,
            &self.shape,
            self.seed,
            Distribution::Uniform { low, high },
        )
    }
}

fields! {
    pub struct RandomNormal {
        pub dtype: DType,
        pub shape: Vec<Dim>,
        pub seed: u64,
        pub mean: f64,
        pub std: f64,
    }
}

impl Operation for RandomNormal {
    fn check(&self) -> Result<()> {
        ensure!(
            self.mean.is_finite() && self.std.is_finite() && self.std >= 0.0,
            InvalidAttribute,
            "mean and std must be finite, and std must not be negative"
        );
        Class::Float.check(self.dtype)?;
        check_shape(&self.shape, None)
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let Self { mean, std, .. } = *self;
        random(
            cx,
            self.dtype,
            &self.shape,
            self.seed,
            Distribution::Normal { mean, std },
        )
    }
}

fn random(
    cx: &mut Lowering,
    dtype: DType,
    shape: &[Dim],
    seed: u64,
    distribution: Distribution,
) -> Result<Operand> {
    let shape = cx.shape(shape)?;
    let output = cx.output(dtype, shape)?;
    cx.emit(Random {
        distribution,
        seed,
        output: output.clone(),
    });
    Ok(output)
}
