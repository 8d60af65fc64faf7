//! Sizes: numbers that are known once shapes are, and so can stand where a scalar does.

use tenside_core::error::{Result, error};
use tenside_core::kernel::{BinaryFn, Graph, Operand, Scalar};
use tenside_core::tensor::{DType, Shape};

/// A size as a tensor, for the ops that take no scalars.
pub(crate) fn size_tensor(graph: &mut Graph, size: Scalar) -> Operand {
    let (dtype, bytes) = match size {
        Scalar::Int(value) => (DType::I64, (value as i64).to_le_bytes()),
        Scalar::Float(value) => (DType::F64, value.to_le_bytes()),
    };
    graph.constant(dtype, Shape::default(), bytes.to_vec().into())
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
    let (x, y) = (a.to_f64(), b.to_f64());
    let is_inverse = function == Pow && y < 0.0;
    if (matches!(function, Divide | FloorDivide | Remainder) && y == 0.0)
        || (is_inverse && x == 0.0)
    {
        return Err(fault("divides by zero"));
    }
    match (a, b) {
        (Scalar::Int(a), Scalar::Int(b)) if function != Divide && !is_inverse => {
            let value = whole(function, a, b).filter(|&value| i64::try_from(value).is_ok());
            value.map(Scalar::Int).ok_or_else(|| fault("overflows i64"))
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
        // Past 128 only the parity matters, if the answer fits at all.
        BinaryFn::Pow => a.checked_pow(b.min(128 + b % 2) as u32)?,
        BinaryFn::Maximum => a.max(b),
        _ => a.min(b),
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
        BinaryFn::Pow => a.powf(b),
        _ if a.is_nan() || b.is_nan() => f64::NAN,
        BinaryFn::Maximum => a.max(b),
        _ => a.min(b),
    }
}
