//! Sizes: numbers that are known when a plan is made, so that shapes can depend on them.

use tenside_core::error::{Result, bail, ensure, error};
use tenside_core::kernel::{BinaryFn, Compute, Operand, Scalar};
use tenside_core::tensor::{DType, Layout, Shape};

use super::fields::{debug_fields, fields};
use super::lowering::{Class, Lowered, Lowering, Operation};
use crate::value::Value;

fields! {
    /// The length of an axis.
    pub struct SizeOf {
        pub input: Value,
        pub axis: i64,
    }
}

impl Operation for SizeOf {
    fn lower(&self, cx: &mut Lowering) -> Result<Lowered> {
        let shape = cx.input(self.input).shape();
        let len = shape[shape.axis(self.axis)?];
        Ok(Lowered::size(cx, Scalar::Int(len as i128)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    /// A number that is not whole is refused.
    Exact,
    Floor,
    Ceil,
    /// Ties go to the even number.
    Nearest,
    Truncate,
}

debug_fields!(Rounding);

fields! {
    /// A whole size from any size, or from a tensor with one element. A tensor is read between two
    /// stages, so by the time that this op is lowered its input is a size.
    pub struct ToSize {
        pub input: Value,
        pub rounding: Rounding,
    }
}

impl Operation for ToSize {
    fn lower(&self, cx: &mut Lowering) -> Result<Lowered> {
        let number = match cx.size(self.input) {
            Some(Scalar::Int(whole)) if i64::try_from(whole).is_ok() => {
                return Ok(Lowered::size(cx, Scalar::Int(whole)));
            }
            Some(number) => number.to_f64(),
            None => bail!(Internal, "the tensor was not read in an earlier stage"),
        };
        let rounded = match self.rounding {
            Rounding::Exact => number,
            Rounding::Floor => number.floor(),
            Rounding::Ceil => number.ceil(),
            Rounding::Nearest => number.round_ties_even(),
            Rounding::Truncate => number.trunc(),
        };
        ensure!(
            (i64::MIN as f64..i64::MAX as f64).contains(&rounded),
            InvalidAttribute,
            "a size must be finite and fit in i64"
        );
        ensure!(
            rounded.fract() == 0.0,
            InvalidAttribute,
            "a size must be whole; round it with to_size"
        );
        Ok(Lowered::size(cx, Scalar::Int(rounded as i128)))
    }
}

fields! {
    /// The one element of a tensor, as an i64, a u64 or an f64, which becomes a size in later stages.
    pub struct ReadNumber {
        pub input: Value,
    }
}

impl Operation for ReadNumber {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.typed(self.input, Class::Plain)?;
        ensure!(
            x.count() == 1,
            InvalidShape,
            "a size is one number, not {}",
            x.count()
        );
        let dtype = match Compute::of(x.dtype) {
            Compute::F32 => DType::F64,
            wide => wide.dtype(),
        };
        let number = cx.copy_as(x, dtype)?;
        Ok(number.view(Layout::contiguous(Shape::default())))
    }
}

/// Arithmetic as Python does it, where an answer that would be wrong is an error.
pub(super) fn combine(function: BinaryFn, a: Scalar, b: Scalar) -> Result<Scalar> {
    use BinaryFn::*;
    let fault = |what| {
        error!(
            InvalidAttribute,
            "this arithmetic on sizes, {a} and {b}, {what}"
        )
    };
    let x = a.to_f64();
    let y = b.to_f64();
    let is_inverse = function == Pow && y < 0.0;
    if (matches!(function, Divide | FloorDivide | Remainder | Fmod) && y == 0.0)
        || (is_inverse && x == 0.0)
    {
        return Err(fault("divides by zero"));
    }
    let is_shift = matches!(function, ShiftLeft | ShiftRight);
    if is_shift && y < 0.0 {
        return Err(fault("shifts by a negative count"));
    }
    match (a, b) {
        (Scalar::Int(a), Scalar::Int(b)) if !matches!(function, Divide | Atan2) && !is_inverse => {
            let value = whole(function, a, b).filter(|&value| i64::try_from(value).is_ok());
            value.map(Scalar::Int).ok_or_else(|| fault("overflows i64"))
        }
        _ if is_shift || matches!(function, BitwiseAnd | BitwiseOr | BitwiseXor) => {
            Err(fault("needs integers"))
        }
        _ => match real(function, x, y) {
            value if function == Pow && !value.is_finite() && (x + y).is_finite() => {
                Err(fault("has no finite real result"))
            }
            value => Ok(Scalar::Float(value)),
        },
    }
}

/// Both fit in an i64.
fn whole(function: BinaryFn, a: i128, b: i128) -> Option<i128> {
    let quotient = || (a * b.signum()).div_euclid(b.abs());
    Some(match function {
        BinaryFn::Add => a + b,
        BinaryFn::Subtract => a - b,
        BinaryFn::Multiply => a * b,
        BinaryFn::FloorDivide => quotient(),
        BinaryFn::Remainder => a - quotient() * b,
        BinaryFn::Fmod => a % b,
        // Past 128 only the parity matters, if the answer fits at all.
        BinaryFn::Pow => a.checked_pow(b.min(128 + b % 2) as u32)?,
        BinaryFn::Maximum => a.max(b),
        BinaryFn::Minimum => a.min(b),
        BinaryFn::BitwiseAnd => a & b,
        BinaryFn::BitwiseOr => a | b,
        BinaryFn::BitwiseXor => a ^ b,
        // A longer shift changes neither whether the answer fits nor, if it does, what it is.
        BinaryFn::ShiftLeft => a << b.min(64),
        BinaryFn::ShiftRight => a >> b.min(64),
        _ => unreachable!("{function:?} is not arithmetic on whole sizes"),
    })
}

fn real(function: BinaryFn, a: f64, b: f64) -> f64 {
    let remainder = || match a % b {
        rest if rest != 0.0 && (rest < 0.0) != (b < 0.0) => rest + b,
        rest => rest.abs().copysign(b),
    };
    match function {
        BinaryFn::Add => a + b,
        BinaryFn::Subtract => a - b,
        BinaryFn::Multiply => a * b,
        BinaryFn::Divide => a / b,
        BinaryFn::FloorDivide => ((a - remainder()) / b).round(),
        BinaryFn::Remainder => remainder(),
        BinaryFn::Fmod => a % b,
        BinaryFn::Pow => a.powf(b),
        BinaryFn::Atan2 => a.atan2(b),
        _ if a.is_nan() || b.is_nan() => f64::NAN,
        BinaryFn::Maximum => a.max(b),
        BinaryFn::Minimum => a.min(b),
        _ => unreachable!("{function:?} is not arithmetic on real sizes"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_sizes_divide_as_in_python() {
        for (a, b, quotient, remainder) in [
            (7, 2, 3, 1),
            (-7, 2, -4, 1),
            (7, -2, -4, -1),
            (-7, -2, 3, -1),
        ] {
            let of = |function| combine(function, Scalar::Int(a), Scalar::Int(b)).unwrap();
            assert_eq!(of(BinaryFn::FloorDivide), Scalar::Int(quotient));
            assert_eq!(of(BinaryFn::Remainder), Scalar::Int(remainder));
            assert_eq!(of(BinaryFn::Divide), Scalar::Float(a as f64 / b as f64));
        }
    }

    #[test]
    fn whole_sizes_have_bits_as_in_python() {
        for (function, a, b, wanted) in [
            (BinaryFn::BitwiseAnd, -3, 6, 4),
            (BinaryFn::BitwiseOr, -8, 3, -5),
            (BinaryFn::BitwiseXor, 5, 6, 3),
            (BinaryFn::ShiftLeft, -3, 2, -12),
            (BinaryFn::ShiftLeft, 0, 1000, 0),
            (BinaryFn::ShiftRight, -3, 1000, -1),
            (BinaryFn::Fmod, -7, 2, -1),
        ] {
            let got = combine(function, Scalar::Int(a), Scalar::Int(b)).unwrap();
            assert_eq!(got, Scalar::Int(wanted), "{function:?}");
        }
        assert!(combine(BinaryFn::BitwiseOr, Scalar::Int(1), Scalar::Float(2.0)).is_err());
    }

    #[test]
    fn an_answer_that_would_be_wrong_is_an_error() {
        let large = i64::MAX.into();
        for (function, a, b) in [
            (BinaryFn::Add, large, 1),
            (BinaryFn::Pow, 2, large),
            (BinaryFn::Remainder, 1, 0),
            (BinaryFn::Pow, 0, -1),
            (BinaryFn::Fmod, 1, 0),
            (BinaryFn::ShiftLeft, 1, 63),
            (BinaryFn::ShiftLeft, -1, large),
            (BinaryFn::ShiftRight, 1, -1),
        ] {
            assert!(
                combine(function, Scalar::Int(a), Scalar::Int(b)).is_err(),
                "{function:?}"
            );
        }
    }
}
