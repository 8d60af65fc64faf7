//! Ops that compute each element from the operands' elements at the same place.

use tenside_core::error::{Reason, Result, ensure};
use tenside_core::kernel::{BinaryFn, Compute, Node, NodeId, Operand, Scalar, UnaryFn};
use tenside_core::tensor::DType;

use super::fields::{debug_fields, either_field, fields};
use super::formula::Formula;
use super::literal::fit;
use super::lowering::{Class, Lowered, Lowering, Operation, compare_as_i64, same_dtype};
use super::size;
use super::strings;
use crate::kernels::KernelGraph;
use crate::value::Value;

/// Evaluates a formula of one operand.
fn map_one(
    kernels: &mut KernelGraph,
    x: &Operand,
    dtype: DType,
    build: impl FnOnce(&mut Formula, NodeId) -> NodeId,
) -> Result<Operand> {
    let mut f = Formula::new(x.dtype);
    let element = f.input(x);
    build(&mut f, element);
    f.finish(kernels, dtype)
}

fields! {
    /// A function whose result has the dtype of its input.
    pub struct Unary {
        pub function: UnaryFn,
        pub input: Value,
    }
}

impl Operation for Unary {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let rounds = matches!(
            self.function,
            UnaryFn::Floor | UnaryFn::Ceil | UnaryFn::Round
        );
        let class = match self.function {
            UnaryFn::Negative | UnaryFn::Sign => Class::Number,
            UnaryFn::Abs => Class::Plain,
            _ if rounds => Class::Plain,
            _ => Class::Float,
        };
        let x = cx.typed(self.input, class)?;
        if rounds && !x.dtype.is_float() {
            return Ok(x.clone());
        }
        map_one(cx, x, x.dtype, |f, x| f.unary(self.function, x))
    }
}

fields! {
    /// Flips each bit of an integer, or negates a bool.
    pub struct BitwiseInvert {
        pub input: Value,
    }
}

impl Operation for BitwiseInvert {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.typed(self.input, Class::Bits)?;
        let ones = Scalar::Int(if x.dtype == DType::Bool { 1 } else { -1 });
        map_one(cx, x, x.dtype, |f, x| {
            let ones = f.push(Node::Constant(ones));
            f.binary(BinaryFn::Subtract, ones, x)
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Predicate {
    IsNan,
    IsFinite,
    IsZero,
    IsNonzero,
}

debug_fields!(Predicate);

fields! {
    /// Whether each element passes a test.
    pub struct Classify {
        pub predicate: Predicate,
        pub input: Value,
    }
}

impl Operation for Classify {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.typed(self.input, Class::Plain)?;
        map_one(cx, x, DType::Bool, |f, x| match self.predicate {
            Predicate::IsNan => f.binary(BinaryFn::NotEqual, x, x),
            Predicate::IsFinite => f.unary(UnaryFn::IsFinite, x),
            Predicate::IsZero => f.with_constant(BinaryFn::Equal, x, 0.0),
            Predicate::IsNonzero => f.with_constant(BinaryFn::NotEqual, x, 0.0),
        })
    }
}

fields! {
    pub struct Relu {
        pub input: Value,
    }
}

impl Operation for Relu {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.typed(self.input, Class::Number)?;
        map_one(cx, x, x.dtype, |f, x| {
            f.with_constant(BinaryFn::Maximum, x, 0.0)
        })
    }
}

fields! {
    /// x where it is positive, else `curve(x) * factor`: `leaky_relu` and `elu`.
    pub struct Rectifier {
        pub input: Value,
        pub curve: Option<UnaryFn>,
        pub factor: f64,
    }
}

impl Operation for Rectifier {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let Self { curve, factor, .. } = *self;
        let x = cx.typed(self.input, Class::Float)?;
        map_one(cx, x, x.dtype, |f, x| {
            let mut curved = curve.map_or(x, |curve| f.unary(curve, x));
            if factor == 0.0 || (f.compute() == Compute::F32 && factor as f32 == 0.0) {
                // The limit at -infinity is 0, where the product would be NaN.
                curved = f.with_constant(BinaryFn::Maximum, curved, -1.0);
            }
            let scaled = f.with_constant(BinaryFn::Multiply, curved, factor);
            let low = f.with_constant(BinaryFn::LessEqual, x, 0.0);
            f.push(Node::Select(low, scaled, x))
        })
    }
}

/// An operand that may be a scalar.
#[derive(Clone, Copy, Debug)]
pub enum Term {
    Value(Value),
    Scalar(Scalar),
}

either_field!(Term: Value | Scalar);

impl Term {
    /// The number, if this is a scalar or a size.
    pub(super) fn number(self, cx: &Lowering) -> Option<Scalar> {
        match self {
            Self::Value(value) => cx.size(value),
            Self::Scalar(number) => Some(number),
        }
    }

    /// The tensor, if this is neither a scalar nor a size.
    fn tensor<'a>(self, cx: &Lowering<'a>) -> Option<&'a Operand> {
        match self {
            Self::Value(value) if cx.size(value).is_none() => Some(cx.input(value)),
            _ => None,
        }
    }

    /// Adds the term to a formula on elements of `dtype`.
    fn add_to(self, f: &mut Formula, cx: &Lowering, dtype: DType) -> Result<NodeId> {
        let number = match self {
            Self::Scalar(number) => number,
            Self::Value(value) => match cx.size(value) {
                Some(number) => number,
                None => return Ok(f.input(cx.input(value))),
            },
        };
        Ok(f.push(Node::Constant(fit(
            number,
            dtype,
            Reason::InvalidAttribute,
        )?)))
    }
}

/// The dtype of the tensors among two terms. Two integers give i64, and other numbers `float`.
fn common_dtype(cx: &Lowering, a: Term, b: Term, float: DType) -> Result<DType> {
    match (a.tensor(cx), b.tensor(cx)) {
        (Some(a), Some(b)) => same_dtype(a, b).map(|()| a.dtype),
        (Some(x), None) | (None, Some(x)) => Ok(x.dtype),
        (None, None) => Ok(match (a.number(cx), b.number(cx)) {
            (Some(Scalar::Int(_)), Some(Scalar::Int(_))) => DType::I64,
            _ => float,
        }),
    }
}

fn need_one_value(a: Term, b: Term) -> Result<()> {
    ensure!(
        !matches!((a, b), (Term::Scalar(_), Term::Scalar(_))),
        InvalidProgram,
        "at least one operand must be a tensor"
    );
    Ok(())
}

/// A formula that holds two terms, with their dtype and their nodes.
fn formula_of_two(
    cx: &Lowering,
    a: Term,
    b: Term,
    class: Class,
) -> Result<(Formula, DType, [NodeId; 2])> {
    let dtype = class.check(common_dtype(cx, a, b, DType::F64)?)?;
    let mut f = Formula::new(dtype);
    let nodes = [a.add_to(&mut f, cx, dtype)?, b.add_to(&mut f, cx, dtype)?];
    Ok((f, dtype, nodes))
}

fields! {
    /// A function whose result has the dtype of its operands. Sizes and scalars give a size.
    pub struct Arithmetic {
        pub function: BinaryFn,
        pub a: Term,
        pub b: Term,
    }
}

impl Operation for Arithmetic {
    fn check(&self) -> Result<()> {
        need_one_value(self.a, self.b)
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Lowered> {
        if let (Some(a), Some(b)) = (self.a.number(cx), self.b.number(cx)) {
            return Ok(Lowered::size(cx, size::combine(self.function, a, b)?));
        }
        let class = match self.function {
            BinaryFn::Divide | BinaryFn::Atan2 => Class::Float,
            BinaryFn::BitwiseAnd | BinaryFn::BitwiseOr | BinaryFn::BitwiseXor => Class::Bits,
            BinaryFn::ShiftLeft | BinaryFn::ShiftRight => Class::Integer,
            BinaryFn::Maximum | BinaryFn::Minimum => Class::Plain,
            _ => Class::Number,
        };
        let (mut f, dtype, [a, b]) = formula_of_two(cx, self.a, self.b, class)?;
        // Every backend has the logical functions, which give the same for bools.
        let function = match (self.function, dtype) {
            (BinaryFn::BitwiseAnd, DType::Bool) => BinaryFn::And,
            (BinaryFn::BitwiseOr, DType::Bool) => BinaryFn::Or,
            (BinaryFn::BitwiseXor, DType::Bool) => BinaryFn::Xor,
            (function, _) => function,
        };
        f.binary(function, a, b);
        Ok(f.finish(cx, dtype)?.into())
    }
}

fields! {
    /// A comparison or a logical function, which gives bools.
    pub struct Compare {
        pub function: BinaryFn,
        pub a: Term,
        pub b: Term,
        /// Whether the function takes `b` first.
        pub swapped: bool,
    }
}

impl Operation for Compare {
    fn check(&self) -> Result<()> {
        need_one_value(self.a, self.b)
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        if let (Some(a), Some(b)) = (self.a.tensor(cx), self.b.tensor(cx))
            && a.dtype == DType::String
        {
            return strings::equal(cx, a, b, self.function == BinaryFn::NotEqual);
        }
        let is_logical = matches!(self.function, BinaryFn::And | BinaryFn::Or | BinaryFn::Xor);
        let (mut f, [a, b]) = match (self.a.tensor(cx), self.b.tensor(cx)) {
            (Some(a), Some(b)) if !is_logical && compare_as_i64(a, b) => {
                let mut f = Formula::new(DType::I64);
                let wide = [cx.cast(a, DType::I64)?, cx.cast(b, DType::I64)?];
                let nodes = wide.map(|operand| f.input(&operand));
                (f, nodes)
            }
            _ => {
                formula_of_two(cx, self.a, self.b, Class::Plain).map(|(f, _, nodes)| (f, nodes))?
            }
        };
        match self.swapped {
            true => f.binary(self.function, b, a),
            false => f.binary(self.function, a, b),
        };
        f.finish(cx, DType::Bool)
    }
}

fields! {
    pub struct Where {
        pub condition: Value,
        pub a: Term,
        pub b: Term,
    }
}

impl Operation for Where {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let condition = cx.typed(self.condition, Class::Bool)?;
        let dtype = Class::Plain.check(common_dtype(cx, self.a, self.b, DType::F32)?)?;
        if let (Some(a), Some(b)) = (self.a.tensor(cx), self.b.tensor(cx)) {
            return select(cx, condition, a, b);
        }
        let mut f = Formula::new(dtype);
        let node = Node::Select(
            f.input(condition),
            self.a.add_to(&mut f, cx, dtype)?,
            self.b.add_to(&mut f, cx, dtype)?,
        );
        f.push(node);
        f.finish(cx, dtype)
    }
}

/// Chooses between the bits of two tensors of one plain dtype.
pub(super) fn select(
    kernels: &mut KernelGraph,
    condition: &Operand,
    a: &Operand,
    b: &Operand,
) -> Result<Operand> {
    // Widening a half would change a NaN's payload, but f32 holds any 16 bits as an integer.
    let (bits, compute) = match a.dtype.block_bytes() {
        2 => (DType::U16, DType::F32),
        _ => (a.dtype, a.dtype),
    };
    let mut f = Formula::new(compute);
    let condition = f.input(condition);
    let if_true = f.input(&a.bitcast(bits)?);
    let if_false = f.input(&b.bitcast(bits)?);
    f.push(Node::Select(condition, if_true, if_false));
    f.finish(kernels, bits)?.bitcast(a.dtype)
}

fields! {
    pub struct Clip {
        pub input: Value,
        pub min: Option<Term>,
        pub max: Option<Term>,
    }
}

impl Operation for Clip {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.typed(self.input, Class::Plain)?;
        let mut f = Formula::new(x.dtype);
        let mut value = f.input(x);
        for (bound, limit) in [(self.min, BinaryFn::Maximum), (self.max, BinaryFn::Minimum)] {
            let Some(bound) = bound else { continue };
            if let Some(tensor) = bound.tensor(cx) {
                same_dtype(x, tensor)?;
            }
            let bound = bound.add_to(&mut f, cx, x.dtype)?;
            value = f.binary(limit, value, bound);
        }
        f.finish(cx, x.dtype)
    }
}
