//! Ops that compute each element from the operands' elements at the same place.

use tenside_core::error::{Reason, Result, bail, error};
use tenside_core::kernel::{BinaryFn, Compute, Graph, Node, NodeId, Operand, Scalar, UnaryFn};
use tenside_core::tensor::DType;

use super::formula::Formula;
use super::literal::fit;
use super::{Class, Lowering, same_dtype, size};
use crate::proto::{self, binary, clip, step::Op, r#where};

pub(super) fn lower(cx: &mut Lowering, op: &Op) -> Result<Operand> {
    use {BinaryFn as B, Class::*, UnaryFn as U};
    match op {
        Op::Negative(m) => unary(cx, &m.input, Number, U::Negative),
        Op::Abs(m) => unary(cx, &m.input, Plain, U::Abs),
        Op::Sign(m) => unary(cx, &m.input, Number, U::Sign),
        Op::Sqrt(m) => unary(cx, &m.input, Float, U::Sqrt),
        Op::Rsqrt(m) => unary(cx, &m.input, Float, U::Rsqrt),
        Op::Reciprocal(m) => unary(cx, &m.input, Float, U::Reciprocal),
        Op::Exp(m) => unary(cx, &m.input, Float, U::Exp),
        Op::Expm1(m) => unary(cx, &m.input, Float, U::Expm1),
        Op::Log(m) => unary(cx, &m.input, Float, U::Log),
        Op::Log1p(m) => unary(cx, &m.input, Float, U::Log1p),
        Op::Sin(m) => unary(cx, &m.input, Float, U::Sin),
        Op::Cos(m) => unary(cx, &m.input, Float, U::Cos),
        Op::Tanh(m) => unary(cx, &m.input, Float, U::Tanh),
        Op::Erf(m) => unary(cx, &m.input, Float, U::Erf),
        Op::Sigmoid(m) => unary(cx, &m.input, Float, U::Sigmoid),
        Op::Silu(m) => unary(cx, &m.input, Float, U::Silu),
        Op::Gelu(m) if m.approximate => unary(cx, &m.input, Float, U::GeluTanh),
        Op::Gelu(m) => unary(cx, &m.input, Float, U::Gelu),
        Op::Floor(m) => rounding(cx, &m.input, U::Floor),
        Op::Ceil(m) => rounding(cx, &m.input, U::Ceil),
        Op::Round(m) => rounding(cx, &m.input, U::Round),
        Op::Isnan(m) => test(cx, &m.input, |f, x| f.binary(B::NotEqual, x, x)),
        Op::Isfinite(m) => test(cx, &m.input, |f, x| f.unary(U::IsFinite, x)),
        Op::LogicalNot(m) => test(cx, &m.input, |f, x| f.with_constant(B::Equal, x, 0.0)),
        Op::Relu(m) => of_one(cx, &m.input, Number, |f, x| {
            f.with_constant(B::Maximum, x, 0.0)
        }),
        Op::LeakyRelu(m) => rectifier(cx, &m.input, None, m.negative_slope.unwrap_or(0.01)),
        Op::Elu(m) => rectifier(cx, &m.input, Some(U::Expm1), m.alpha.unwrap_or(1.0)),

        Op::Add(m) => arithmetic(cx, m, Number, B::Add),
        Op::Subtract(m) => arithmetic(cx, m, Number, B::Subtract),
        Op::Multiply(m) => arithmetic(cx, m, Number, B::Multiply),
        Op::Divide(m) => arithmetic(cx, m, Float, B::Divide),
        Op::FloorDivide(m) => arithmetic(cx, m, Number, B::FloorDivide),
        Op::Remainder(m) => arithmetic(cx, m, Number, B::Remainder),
        Op::Pow(m) => arithmetic(cx, m, Number, B::Pow),
        Op::Maximum(m) => arithmetic(cx, m, Plain, B::Maximum),
        Op::Minimum(m) => arithmetic(cx, m, Plain, B::Minimum),
        Op::Equal(m) => relation(cx, m, |f, a, b| f.binary(B::Equal, a, b)),
        Op::NotEqual(m) => relation(cx, m, |f, a, b| f.binary(B::NotEqual, a, b)),
        Op::Less(m) => relation(cx, m, |f, a, b| f.binary(B::Less, a, b)),
        Op::LessEqual(m) => relation(cx, m, |f, a, b| f.binary(B::LessEqual, a, b)),
        Op::Greater(m) => relation(cx, m, |f, a, b| f.binary(B::Less, b, a)),
        Op::GreaterEqual(m) => relation(cx, m, |f, a, b| f.binary(B::LessEqual, b, a)),
        Op::LogicalAnd(m) => relation(cx, m, |f, a, b| f.binary(B::And, a, b)),
        Op::LogicalOr(m) => relation(cx, m, |f, a, b| f.binary(B::Or, a, b)),
        Op::LogicalXor(m) => relation(cx, m, |f, a, b| f.binary(B::Xor, a, b)),
        Op::Where(m) => choose(cx, m),
        Op::Clip(m) => clip(cx, m),
        _ => bail!(Internal, "this op has no lowering"),
    }
}

fn of_one(
    cx: &mut Lowering,
    name: &str,
    class: Class,
    build: impl FnOnce(&mut Formula, NodeId) -> NodeId,
) -> Result<Operand> {
    let x = cx.typed(name, class)?;
    let mut f = Formula::new(x.dtype);
    let value = f.input(x);
    build(&mut f, value);
    f.finish(cx, x.dtype)
}

fn unary(cx: &mut Lowering, name: &str, class: Class, function: UnaryFn) -> Result<Operand> {
    of_one(cx, name, class, |f, x| f.unary(function, x))
}

fn rounding(cx: &mut Lowering, name: &str, function: UnaryFn) -> Result<Operand> {
    match cx.typed(name, Class::Plain)? {
        x if x.dtype.is_float() => unary(cx, name, Class::Float, function),
        whole => Ok(whole.clone()),
    }
}

fn test(
    cx: &mut Lowering,
    name: &str,
    build: fn(&mut Formula, NodeId) -> NodeId,
) -> Result<Operand> {
    let x = cx.typed(name, Class::Plain)?;
    let mut f = Formula::new(x.dtype);
    let value = f.input(x);
    build(&mut f, value);
    f.finish(cx, DType::Bool)
}

/// x where it is positive, else `curve(x) * factor`.
fn rectifier(
    cx: &mut Lowering,
    name: &str,
    curve: Option<UnaryFn>,
    factor: f64,
) -> Result<Operand> {
    of_one(cx, name, Class::Float, |f, x| {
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

/// An operand that may be a scalar.
#[derive(Clone, Copy)]
enum Term<'a> {
    Tensor(&'a Operand),
    Scalar(Scalar),
    Size(Scalar),
}

/// Reads a oneof of a name, a double and an integer.
macro_rules! term {
    ($cx:ident, $field:expr, $oneof:ty { $tensor:ident, $float:ident, $int:ident }) => {{
        type OneOf = $oneof;
        match &$field {
            None => None,
            Some(OneOf::$tensor(name)) => Some(Term::named($cx, name)?),
            Some(OneOf::$float(value)) => Some(Term::Scalar(Scalar::Float(*value))),
            Some(OneOf::$int(value)) => Some(Term::Scalar(Scalar::Int((*value).into()))),
        }
    }};
}

impl<'a> Term<'a> {
    fn named(cx: &Lowering<'a>, name: &str) -> Result<Self> {
        let tensor = cx.input(name)?;
        let size = cx.sizes.get(name);
        Ok(size.map_or(Self::Tensor(tensor), |&size| Self::Size(size)))
    }

    fn scalar(self) -> Option<Scalar> {
        match self {
            Self::Tensor(_) => None,
            Self::Scalar(value) | Self::Size(value) => Some(value),
        }
    }

    fn both(a: Option<Self>, b: Option<Self>) -> Result<(Self, Self)> {
        let both = a.zip(b);
        both.ok_or_else(|| error!(InvalidProgram, "it needs both a and b"))
    }

    /// The dtype of the tensors among two terms.
    fn dtype_of(a: Self, b: Self) -> Result<Option<DType>> {
        Ok(match (a, b) {
            (Self::Tensor(a), Self::Tensor(b)) => same_dtype(a, b).map(|()| Some(a.dtype))?,
            (Self::Tensor(x), _) | (_, Self::Tensor(x)) => Some(x.dtype),
            _ => None,
        })
    }

    fn dtype_of_scalars(a: Self, b: Self, float: DType) -> DType {
        match (a.scalar(), b.scalar()) {
            (Some(Scalar::Int(_)), Some(Scalar::Int(_))) => DType::I64,
            _ => float,
        }
    }

    fn node(self, f: &mut Formula, dtype: DType) -> Result<NodeId> {
        Ok(match self {
            Self::Tensor(x) => f.input(x),
            Self::Scalar(x) | Self::Size(x) => {
                f.push(Node::Constant(fit(x, dtype, Reason::InvalidAttribute)?))
            }
        })
    }
}

fn terms<'a>(cx: &Lowering<'a>, m: &proto::Binary) -> Result<(Term<'a>, Term<'a>)> {
    let a = term!(
        cx,
        m.left,
        binary::Left {
            A,
            AValue,
            AIntValue
        }
    );
    let b = term!(
        cx,
        m.right,
        binary::Right {
            B,
            BValue,
            BIntValue
        }
    );
    match Term::both(a, b)? {
        (Term::Scalar(_), Term::Scalar(_)) => {
            bail!(InvalidProgram, "at least one operand must be a tensor")
        }
        terms => Ok(terms),
    }
}

/// A formula that holds a binary op's operands, their dtype, and their nodes.
fn of_two((a, b): (Term, Term), class: Class) -> Result<(Formula, DType, [NodeId; 2])> {
    let dtype = Term::dtype_of(a, b)?.unwrap_or(Term::dtype_of_scalars(a, b, DType::F64));
    let mut f = Formula::new(class.check(dtype)?);
    let nodes = [a.node(&mut f, dtype)?, b.node(&mut f, dtype)?];
    Ok((f, dtype, nodes))
}

fn arithmetic(
    cx: &mut Lowering,
    m: &proto::Binary,
    class: Class,
    function: BinaryFn,
) -> Result<Operand> {
    let (a, b) = terms(cx, m)?;
    if let (Some(a), Some(b)) = (a.scalar(), b.scalar()) {
        return Ok(cx.give_size(size::combine(function, a, b)?));
    }
    let (mut f, dtype, [a, b]) = of_two((a, b), class)?;
    f.binary(function, a, b);
    f.finish(cx, dtype)
}

fn relation(
    cx: &mut Lowering,
    m: &proto::Binary,
    build: fn(&mut Formula, NodeId, NodeId) -> NodeId,
) -> Result<Operand> {
    let (mut f, _, [a, b]) = of_two(terms(cx, m)?, Class::Plain)?;
    build(&mut f, a, b);
    f.finish(cx, DType::Bool)
}

fn choose(cx: &mut Lowering, m: &proto::Where) -> Result<Operand> {
    let condition = cx.typed(&m.condition, Class::Bool)?;
    let a = term!(
        cx,
        m.if_true,
        r#where::IfTrue {
            A,
            AValue,
            AIntValue
        }
    );
    let b = term!(
        cx,
        m.if_false,
        r#where::IfFalse {
            B,
            BValue,
            BIntValue
        }
    );
    let (a, b) = Term::both(a, b)?;
    let dtype = Term::dtype_of(a, b)?.unwrap_or(Term::dtype_of_scalars(a, b, DType::F32));
    let mut f = Formula::new(Class::Plain.check(dtype)?);
    if let (Term::Tensor(a), Term::Tensor(b)) = (a, b) {
        return select(cx, condition, a, b);
    }
    let node = Node::Select(
        f.input(condition),
        a.node(&mut f, dtype)?,
        b.node(&mut f, dtype)?,
    );
    f.push(node);
    f.finish(cx, dtype)
}

/// Chooses between the bits of two tensors of one plain dtype.
pub(super) fn select(
    graph: &mut Graph,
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
    let (condition, if_true) = (f.input(condition), f.input(&a.bitcast(bits)?));
    let if_false = f.input(&b.bitcast(bits)?);
    f.push(Node::Select(condition, if_true, if_false));
    f.finish(graph, bits)?.bitcast(a.dtype)
}

fn clip(cx: &mut Lowering, m: &proto::Clip) -> Result<Operand> {
    let x = cx.typed(&m.input, Class::Plain)?;
    let lower = term!(
        cx,
        m.lower,
        clip::Lower {
            Min,
            MinValue,
            MinIntValue
        }
    );
    let upper = term!(
        cx,
        m.upper,
        clip::Upper {
            Max,
            MaxValue,
            MaxIntValue
        }
    );
    let mut f = Formula::new(x.dtype);
    let mut value = f.input(x);
    for (bound, limit) in [(lower, BinaryFn::Maximum), (upper, BinaryFn::Minimum)] {
        if let Some(bound) = bound {
            Term::dtype_of(Term::Tensor(x), bound)?;
            let bound = bound.node(&mut f, x.dtype)?;
            value = f.binary(limit, value, bound);
        }
    }
    f.finish(cx, x.dtype)
}
