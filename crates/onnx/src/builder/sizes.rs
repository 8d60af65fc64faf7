//! Arithmetic on sizes, and the small tensors that hold them. None of it needs a kernel, so a
//! model's work on shapes is done when a plan is made.

use tenside_core::error::{Result, ensure, error};
use tenside_core::kernel::BinaryFn;
use tenside_core::tensor::DType;
use tenside_graph::Dim;
use tenside_graph::ops::{self, Rounding, Term};

use super::facts::Facts;
use super::state::Builder;
use super::tensor::{Source, Tensor};

/// A tensor with more elements than this is not tracked as sizes.
const MAX_TRACKED_SIZES: i64 = 64;
/// The most sizes that are read from one tensor.
const MAX_READ_SIZES: i64 = 1 << 16;

pub(super) fn term_of(size: Dim) -> Term {
    match size {
        Dim::Fixed(number) => Term::Scalar(number.into()),
        Dim::Size(value) => Term::Value(value),
    }
}

fn compute(function: BinaryFn, a: i64, b: i64) -> Option<i64> {
    match function {
        BinaryFn::Add => a.checked_add(b),
        BinaryFn::Subtract => a.checked_sub(b),
        BinaryFn::Multiply => a.checked_mul(b),
        BinaryFn::Maximum => Some(a.max(b)),
        BinaryFn::Minimum => Some(a.min(b)),
        _ => {
            let rounds_up = a.checked_rem(b)? != 0 && (a < 0) != (b < 0);
            Some(a / b - i64::from(rounds_up))
        }
    }
}

macro_rules! size_arithmetic {
    ($($(#[$doc:meta])* $name:ident $function:ident)+) => {
        $($(#[$doc])*
        pub(crate) fn $name(&self, a: impl Into<Dim>, b: impl Into<Dim>) -> Result<Dim> {
            self.combine_sizes(BinaryFn::$function, a.into(), b.into())
        })+
    };
}

impl Builder<'_> {
    size_arithmetic! {
        size_add Add
        size_sub Subtract
        size_mul Multiply
        /// Rounds down.
        size_div FloorDivide
        size_max Maximum
        size_min Minimum
    }

    /// `a / b`, rounded up.
    pub(crate) fn size_div_ceil(&self, a: impl Into<Dim>, b: impl Into<Dim>) -> Result<Dim> {
        let [a, b] = [a.into(), b.into()];
        match b {
            Dim::Fixed(divisor @ 1..) if a.fixed().is_none() => {
                self.size_div(self.size_add(a, divisor - 1)?, b)
            }
            _ => self.size_sub(0, self.size_div(self.size_sub(0, a)?, b)?),
        }
    }

    /// `size * factor`, rounded first as an f32 product is, and then down.
    pub(crate) fn size_scale(&self, size: Dim, factor: f32) -> Result<Dim> {
        if let Dim::Fixed(number) = size {
            return Ok(Dim::Fixed((number as f32 * factor) as i64));
        }
        let real = |function, a, b| {
            let size = self.emit_size(ops::Arithmetic { function, a, b });
            size.map(Term::Value)
        };
        let times = |a, b: f64| real(BinaryFn::Multiply, a, Term::Scalar(b.into()));
        let product = times(term_of(size), factor.into())?;
        // Veltkamp's splitting rounds an f64 to its first 24 bits.
        let shifted = times(product, f64::from((1 << 29) + 1))?;
        let rounded = ops::Arithmetic {
            function: BinaryFn::Subtract,
            a: shifted,
            b: real(BinaryFn::Subtract, shifted, product)?,
        };
        self.round_size(rounded, Rounding::Floor)
    }

    /// The square root, rounded up.
    pub(crate) fn size_sqrt_ceil(&self, size: Dim) -> Result<Dim> {
        if let Dim::Fixed(number) = size {
            return Ok(Dim::Fixed((number as f64).sqrt().ceil() as i64));
        }
        let root = ops::Arithmetic {
            function: BinaryFn::Pow,
            a: term_of(size),
            b: Term::Scalar(0.5.into()),
        };
        self.round_size(root, Rounding::Ceil)
    }

    fn round_size(&self, real: ops::Arithmetic, rounding: Rounding) -> Result<Dim> {
        let input = self.emit_size(real)?;
        self.emit_size(ops::ToSize { input, rounding })
            .map(Dim::Size)
    }

    pub(crate) fn size_product(&self, sizes: &[Dim]) -> Result<Dim> {
        (sizes.iter()).try_fold(Dim::Fixed(1), |product, &size| self.size_mul(product, size))
    }

    /// 1 if `a < b`, or else 0.
    pub(crate) fn size_less(&self, a: impl Into<Dim>, b: impl Into<Dim>) -> Result<Dim> {
        let [a, b] = [a.into(), b.into()];
        if a == b || (self.is_never_negative(a) && matches!(b, Dim::Fixed(..=0))) {
            return Ok(Dim::Fixed(0));
        }
        if self.is_never_negative(b) && matches!(a, Dim::Fixed(..0)) {
            return Ok(Dim::Fixed(1));
        }
        self.size_min(self.size_sub(self.size_max(a, b)?, a)?, 1)
    }

    /// 1 if they are equal, or else 0.
    pub(crate) fn size_equal(&self, a: impl Into<Dim>, b: impl Into<Dim>) -> Result<Dim> {
        let [a, b] = [a.into(), b.into()];
        let differs = self.size_max(self.size_less(a, b)?, self.size_less(b, a)?)?;
        self.size_sub(1, differs)
    }

    /// `a` if the condition is 1, and `b` if it is 0.
    pub(crate) fn size_select(
        &self,
        condition: Dim,
        a: impl Into<Dim>,
        b: impl Into<Dim>,
    ) -> Result<Dim> {
        let [a, b] = [a.into(), b.into()];
        if a == b {
            return Ok(a);
        }
        let otherwise = self.size_mul(self.size_sub(1, condition)?, b)?;
        let chosen = self.size_add(self.size_mul(condition, a)?, otherwise)?;
        if let Dim::Size(value) = chosen
            && self.is_never_negative(a)
            && self.is_never_negative(b)
        {
            self.state().lengths.learn(value, ());
        }
        Ok(chosen)
    }

    pub(crate) fn is_never_negative(&self, size: Dim) -> bool {
        match size {
            Dim::Fixed(number) => number >= 0,
            Dim::Size(value) => self.state().lengths.get(&value).is_some(),
        }
    }

    pub(super) fn combine_sizes(&self, function: BinaryFn, a: Dim, b: Dim) -> Result<Dim> {
        use BinaryFn::*;
        use Dim::Fixed;
        let are_natural = [a, b].map(|size| self.is_never_negative(size));
        match (function, a, b) {
            (_, Fixed(a), Fixed(b)) => {
                return compute(function, a, b).map(Fixed).ok_or_else(|| {
                    error!(
                        InvalidShape,
                        "arithmetic on the sizes {a} and {b} overflows, or divides by zero"
                    )
                });
            }
            (Add | Multiply | Maximum | Minimum, Fixed(_), _) => {
                return self.combine_sizes(function, b, a);
            }
            (Add | Subtract, _, Fixed(0)) | (Multiply | FloorDivide, _, Fixed(1)) => return Ok(a),
            (Multiply, _, Fixed(0)) => return Ok(b),
            (Maximum, _, Fixed(..=0)) if are_natural[0] => return Ok(a),
            (Maximum | Minimum, ..) if a == b => return Ok(a),
            (Subtract, ..) if a == b => return Ok(Fixed(0)),
            _ => {}
        }
        let key = (function, a, b);
        if let Some(&earlier) = self.state().computed_sizes.get(&key) {
            return Ok(Dim::Size(earlier));
        }
        let size = self.emit_size(ops::Arithmetic {
            function,
            a: term_of(a),
            b: term_of(b),
        })?;
        let is_natural = match function {
            Subtract => false,
            Maximum => are_natural.contains(&true),
            _ => !are_natural.contains(&false),
        };
        let mut state = self.state();
        state.computed_sizes.learn(key, size);
        if is_natural {
            state.lengths.learn(size, ());
        }
        Ok(Dim::Size(size))
    }

    /// Adds nodes among earlier ones, where a size that has been computed may not exist yet.
    pub(crate) fn without_computed_sizes<T>(&self, build: impl FnOnce() -> T) -> T {
        let computed = std::mem::replace(&mut self.state().computed_sizes, Facts::new());
        let built = build();
        self.state().computed_sizes = computed;
        built
    }

    /// An i64 vector of sizes.
    pub(crate) fn size_vector(&self, sizes: &[Dim]) -> Result<Tensor> {
        let shape = vec![Dim::Fixed(sizes.len() as i64)];
        self.tensor_of_sizes(DType::I64, shape, sizes.to_vec())
    }

    /// An i64 tensor of rank 0.
    pub(crate) fn size_scalar(&self, size: Dim) -> Result<Tensor> {
        self.tensor_of_sizes(DType::I64, Vec::new(), vec![size])
    }

    /// The shape is fixed, and has room for exactly these sizes.
    pub(super) fn tensor_of_sizes(
        &self,
        dtype: DType,
        shape: Vec<Dim>,
        sizes: Vec<Dim>,
    ) -> Result<Tensor> {
        let Some(numbers) = sizes.iter().map(|size| size.fixed()).collect() else {
            return Ok(Tensor::new(dtype, shape, Source::Sizes(sizes)));
        };
        let reshape = ops::Reshape {
            input: self.value(&self.convert(&self.int_vector(DType::I64, numbers)?, dtype)?)?,
            shape: shape.clone(),
            like: None,
        };
        self.emit(reshape, dtype, shape)
    }

    /// The elements of each tensor, if one of them holds sizes and the others can be taken as such.
    pub(super) fn tracked_sizes(&self, tensors: &[&Tensor]) -> Result<Option<Vec<Vec<Dim>>>> {
        let holds_sizes = |x: &&Tensor| matches!(x.source(), Source::Sizes(_));
        let mut counts = tensors.iter().map(|x| x.fixed_count());
        let total = counts.try_fold(0i64, |total, count| total.checked_add(count?));
        if !tensors.iter().any(holds_sizes) || total.is_none_or(|all| all > MAX_TRACKED_SIZES) {
            return Ok(None);
        }
        tensors.iter().map(|x| self.known_sizes(x)).collect()
    }

    /// The elements of an integer or bool tensor, if they are known when a plan is made.
    pub(crate) fn known_sizes(&self, x: &Tensor) -> Result<Option<Vec<Dim>>> {
        match x.source() {
            Source::Sizes(sizes) => Ok(Some(sizes.clone())),
            _ if x.dtype().holds_floats() || x.dtype() == DType::U64 => Ok(None),
            _ => Ok((self.known_ints(x)?).map(|all| all.into_iter().map(Dim::Fixed).collect())),
        }
    }

    /// The elements of a tensor of whole numbers, whose count must be known. If they depend on what
    /// kernels compute, a stage of the run ends here.
    pub(crate) fn sizes(&self, x: &Tensor) -> Result<Vec<Dim>> {
        if let Some(sizes) = self.known_sizes(x)? {
            return Ok(sizes);
        }
        let count = x.fixed_count().ok_or_else(|| {
            error!(
                Unsupported,
                "the length of {x} must be known before a run, since it decides a rank"
            )
        })?;
        ensure!(
            count <= MAX_READ_SIZES,
            LimitExceeded,
            "{x} is past the limit of {MAX_READ_SIZES} sizes"
        );
        if let Some(numbers) = self.known_floats(x)?
            && numbers.iter().all(|number| number.fract() == 0.0)
        {
            return Ok(numbers.iter().map(|&x| Dim::Fixed(x as i64)).collect());
        }
        if count == 0 {
            return Ok(Vec::new());
        }
        let flatten = ops::Reshape {
            input: self.value(x)?,
            shape: vec![Dim::Fixed(count)],
            like: None,
        };
        let split = ops::Split {
            input: self.value(&self.emit(flatten, x.dtype(), [Dim::Fixed(count)])?)?,
            axis: 0,
            parts: count as usize,
            sizes: Vec::new(),
        };
        let types = vec![(x.dtype(), vec![Some(Dim::Fixed(1))]); count as usize];
        let read = |element: &Tensor| {
            let to_size = ops::ToSize {
                input: self.value(element)?,
                rounding: Rounding::Exact,
            };
            self.emit_size(to_size).map(Dim::Size)
        };
        self.emit_all(split, types)?.iter().map(read).collect()
    }

    /// As [`Self::sizes`], for a tensor with one element.
    pub(crate) fn size(&self, x: &Tensor) -> Result<Dim> {
        if x.fixed_count().is_none() {
            let to_size = ops::ToSize {
                input: self.value(x)?,
                rounding: Rounding::Exact,
            };
            return self.emit_size(to_size).map(Dim::Size);
        }
        ensure!(
            x.fixed_count() == Some(1),
            InvalidShape,
            "{x} must have one element"
        );
        Ok(self.sizes(x)?[0])
    }
}
