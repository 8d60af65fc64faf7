//! Ops that work on each element. Operands broadcast, and a number takes the tensor's dtype.

use tenside_core::error::{Result, ensure, error};
use tenside_core::kernel::{BinaryFn, Scalar, UnaryFn};
use tenside_core::tensor::DType;
use tenside_graph::Dim;
use tenside_graph::ops::{self, Predicate, Term};

use super::sizes::term_of;
use super::state::Builder;
use super::tensor::{Source, Tensor};

/// Arithmetic on sizes is tracked only with numbers below this, which cannot make it overflow.
const MAX_TRACKED_MAGNITUDE: u64 = 1 << 31;

/// A tensor, a number or a size.
#[derive(Clone)]
pub(crate) enum Arg {
    Tensor(Tensor),
    Number(Scalar),
    Size(Dim),
}

impl From<Tensor> for Arg {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl From<&Tensor> for Arg {
    fn from(tensor: &Tensor) -> Self {
        Self::Tensor(tensor.clone())
    }
}

impl From<Scalar> for Arg {
    fn from(number: Scalar) -> Self {
        Self::Number(number)
    }
}

impl From<f64> for Arg {
    fn from(number: f64) -> Self {
        Self::Number(number.into())
    }
}

impl From<i64> for Arg {
    fn from(number: i64) -> Self {
        Self::Number(number.into())
    }
}

impl From<Dim> for Arg {
    fn from(size: Dim) -> Self {
        Self::Size(size)
    }
}

impl Arg {
    fn tensor(&self) -> Option<&Tensor> {
        match self {
            Self::Tensor(tensor) => Some(tensor),
            _ => None,
        }
    }
}

/// The dtype of the tensors among two operands.
fn common_dtype(a: &Arg, b: &Arg) -> Result<DType> {
    if let (Some(a), Some(b)) = (a.tensor(), b.tensor()) {
        ensure!(
            a.dtype() == b.dtype(),
            InvalidDtype,
            "{a} and {b} must have one element type"
        );
    }
    let tensor = a.tensor().or(b.tensor());
    (tensor.map(Tensor::dtype)).ok_or_else(|| error!(Internal, "neither operand is a tensor"))
}

macro_rules! binary_methods {
    ($($(#[$doc:meta])* $name:ident = $method:ident($function:ident);)+) => {
        $($(#[$doc])*
        pub(crate) fn $name(&self, a: impl Into<Arg>, b: impl Into<Arg>) -> Result<Tensor> {
            self.$method(BinaryFn::$function, a, b)
        })+
    };
}

impl Builder<'_> {
    binary_methods! {
        add = arithmetic(Add);
        sub = arithmetic(Subtract);
        mul = arithmetic(Multiply);
        /// For floats.
        div = arithmetic(Divide);
        floor_div = arithmetic(FloorDivide);
        /// Has the sign of `b`.
        remainder = arithmetic(Remainder);
        pow = arithmetic(Pow);
        maximum = arithmetic(Maximum);
        minimum = arithmetic(Minimum);
        equal = compare(Equal);
        not_equal = compare(NotEqual);
        less = compare(Less);
        less_equal = compare(LessEqual);
        and = compare(And);
        or = compare(Or);
    }

    /// At least one operand is a tensor.
    pub(crate) fn arithmetic(
        &self,
        function: BinaryFn,
        a: impl Into<Arg>,
        b: impl Into<Arg>,
    ) -> Result<Tensor> {
        use BinaryFn::*;
        let [a, b] = [a.into(), b.into()];
        let dtype = common_dtype(&a, &b)?;
        let on_sizes = |[a, b]: [Dim; 2]| match function {
            Remainder => self.size_sub(a, self.size_mul(self.size_div(a, b)?, b)?),
            _ => self.combine_sizes(function, a, b),
        };
        if matches!(
            function,
            Add | Subtract | Multiply | FloorDivide | Remainder | Maximum | Minimum
        ) && let Some(sizes) = self.map_sizes(dtype, [&a, &b], on_sizes)?
        {
            return Ok(sizes);
        }
        let shape = self.common_shape(&[&a, &b])?;
        let [a, b] = self.terms(&a, &b)?;
        self.emit(ops::Arithmetic { function, a, b }, dtype, shape)
    }

    /// A comparison or a logical function. At least one operand is a tensor.
    pub(crate) fn compare(
        &self,
        function: BinaryFn,
        a: impl Into<Arg>,
        b: impl Into<Arg>,
    ) -> Result<Tensor> {
        let [a, b] = [a.into(), b.into()];
        let is_on_bools = common_dtype(&a, &b)? == DType::Bool;
        let on_sizes = |[a, b]: [Dim; 2]| match function {
            BinaryFn::Equal => self.size_equal(a, b),
            BinaryFn::Less => self.size_less(a, b),
            BinaryFn::LessEqual => self.size_sub(1, self.size_less(b, a)?),
            BinaryFn::And => self.size_min(a, b),
            BinaryFn::Or => self.size_max(a, b),
            _ => self.size_sub(1, self.size_equal(a, b)?),
        };
        let is_logical = matches!(function, BinaryFn::And | BinaryFn::Or | BinaryFn::Xor);
        if (is_on_bools || !is_logical)
            && let Some(sizes) = self.map_sizes(DType::Bool, [&a, &b], on_sizes)?
        {
            return Ok(sizes);
        }
        let shape = self.common_shape(&[&a, &b])?;
        let [a, b] = self.terms(&a, &b)?;
        let compare = ops::Compare {
            function,
            a,
            b,
            swapped: false,
        };
        self.emit(compare, DType::Bool, shape)
    }

    /// `a` where the condition holds, and `b` elsewhere. At least one of those is a tensor.
    pub(crate) fn select(
        &self,
        condition: &Tensor,
        a: impl Into<Arg>,
        b: impl Into<Arg>,
    ) -> Result<Tensor> {
        ensure!(
            condition.dtype() == DType::Bool,
            InvalidDtype,
            "the condition {condition} must be of bools"
        );
        let [a, b] = [a.into(), b.into()];
        let dtype = common_dtype(&a, &b)?;
        let operands = [&condition.into(), &a, &b];
        let on_sizes = |[condition, a, b]: [Dim; 3]| self.size_select(condition, a, b);
        if let Some(sizes) = self.map_sizes(dtype, operands, on_sizes)? {
            return Ok(sizes);
        }
        let shape = self.common_shape(&operands)?;
        let [a, b] = self.terms(&a, &b)?;
        let condition = self.value(condition)?;
        self.emit(ops::Where { condition, a, b }, dtype, shape)
    }

    pub(crate) fn unary(&self, function: UnaryFn, x: &Tensor) -> Result<Tensor> {
        if let (UnaryFn::Negative, Source::Sizes(_)) = (function, x.source()) {
            return self.sub(0, x);
        }
        let input = self.value(x)?;
        self.emit_like(ops::Unary { function, input }, x)
    }

    pub(crate) fn classify(&self, predicate: Predicate, x: &Tensor) -> Result<Tensor> {
        let input = self.value(x)?;
        let classify = ops::Classify { predicate, input };
        self.emit(classify, DType::Bool, x.shape().to_vec())
    }

    pub(crate) fn not(&self, x: &Tensor) -> Result<Tensor> {
        self.equal(x, 0)
    }

    /// `minimum(maximum(x, min), max)`
    pub(crate) fn clip(
        &self,
        x: &Tensor,
        min: impl Into<Arg>,
        max: impl Into<Arg>,
    ) -> Result<Tensor> {
        self.minimum(self.maximum(x, min)?, max)
    }

    /// Converts as `to_dtype` does.
    pub(crate) fn cast(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        match (x.source(), dtype) {
            _ if x.dtype() == dtype => Ok(x.clone()),
            (Source::Sizes(_), DType::Bool) => self.not_equal(x, 0),
            (Source::Sizes(sizes), DType::I32 | DType::I64) if are_small(sizes) => {
                self.tensor_of_sizes(dtype, x.shape().to_vec(), sizes.clone())
            }
            _ => self.convert(x, dtype),
        }
    }

    /// The tensor in a dtype that arithmetic loses nothing in: f32 for narrower floats.
    pub(crate) fn widen(&self, x: &Tensor) -> Result<Tensor> {
        match x.dtype() {
            dtype if dtype.holds_floats() && dtype != DType::F64 => self.cast(x, DType::F32),
            _ => Ok(x.clone()),
        }
    }

    fn common_shape(&self, operands: &[&Arg]) -> Result<Vec<Dim>> {
        let mut tensors = operands.iter().filter_map(|x| x.tensor());
        tensors.try_fold(Vec::new(), |shape, x| {
            self.broadcast_shapes(&shape, x.shape())
        })
    }

    /// A constant with one element becomes a scalar, where that leaves the result's shape as it is.
    fn terms(&self, a: &Arg, b: &Arg) -> Result<[Term; 2]> {
        let term = |own: &Arg, other: &Arg| match own {
            Arg::Number(number) => Ok(Term::Scalar(*number)),
            Arg::Size(size) => Ok(term_of(*size)),
            Arg::Tensor(x) => {
                let other = other.tensor().filter(|other| other.as_constant().is_none());
                if other.is_some_and(|other| other.rank() >= x.rank())
                    && let Some(number) = self.known_scalar(x)?
                {
                    return Ok(Term::Scalar(number));
                }
                self.value(x).map(Term::Value)
            }
        };
        Ok([term(a, b)?, term(b, a)?])
    }

    /// Applies a function to each element, if the operands are sizes and the result can be too.
    fn map_sizes<const N: usize>(
        &self,
        dtype: DType,
        operands: [&Arg; N],
        function: impl Fn([Dim; N]) -> Result<Dim>,
    ) -> Result<Option<Tensor>> {
        let tensors: Vec<_> = operands.iter().filter_map(|x| x.tensor()).collect();
        let Some(tracked) = self.tracked_sizes(&tensors)? else {
            return Ok(None);
        };
        let mut tracked = tracked.into_iter();
        let columns: Option<Vec<_>> = (operands.iter())
            .map(|operand| match operand {
                Arg::Tensor(_) => tracked.next(),
                Arg::Number(Scalar::Int(number)) => Some(vec![i64::try_from(*number).ok()?.into()]),
                Arg::Number(Scalar::Float(_)) => None,
                Arg::Size(size) => Some(vec![*size]),
            })
            .collect();
        let shape = self.common_shape(&operands)?;
        let lens = shape.iter().filter_map(|len| len.fixed());
        let count = lens.fold(1, i64::saturating_mul) as usize;
        let suits = |column: &Vec<Dim>| [1, count].contains(&column.len()) && are_small(column);
        let Some(columns) = columns.filter(|all| all.iter().all(suits)) else {
            return Ok(None);
        };
        if !matches!(dtype, DType::Bool | DType::I32 | DType::I64) {
            return Ok(None);
        }
        let element = |index: usize| {
            function(std::array::from_fn(|nth| {
                columns[nth][index % columns[nth].len()]
            }))
        };
        let sizes = (0..count).map(element).collect::<Result<_>>()?;
        self.tensor_of_sizes(dtype, shape, sizes).map(Some)
    }
}

fn are_small(sizes: &[Dim]) -> bool {
    let mut numbers = sizes.iter().filter_map(|size| size.fixed());
    numbers.all(|number| number.unsigned_abs() < MAX_TRACKED_MAGNITUDE)
}
