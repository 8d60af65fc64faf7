//! The steps that commands put in their requests.

use tenside_core::tensor::DType;

use crate::proto::step::Op;
use crate::proto::{Step, ToDtype, Transpose, WireDType};

pub(super) fn step(output: &str, op: Op) -> Step {
    Step {
        outputs: vec![output.into()],
        op: Some(op),
        ..Step::default()
    }
}

/// Reverses a tensor's axes, as one from a file in Fortran order needs.
pub(super) fn reverse_axes(name: &str, rank: usize) -> Step {
    let input = name.into();
    let axes = (0..rank as i64).rev().collect();
    step(name, Op::Transpose(Transpose { input, axes }))
}

pub(super) fn to_dtype(name: &str, dtype: DType) -> Step {
    let conversion = ToDtype {
        input: name.into(),
        dtype: dtype.to_wire().into(),
        ..ToDtype::default()
    };
    step(name, Op::ToDtype(conversion))
}
