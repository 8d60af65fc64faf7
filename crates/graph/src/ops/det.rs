//! Determinants.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{self, Operand, Scalar};

use super::fields::fields;
use super::literal::fill;
use super::lowering::{Class, Lowering, Operation, need_rank};
use crate::value::Value;

fields! {
    /// The determinant of each matrix in the last two axes.
    pub struct Det {
        pub input: Value,
    }
}

impl Operation for Det {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.typed(self.input, Class::Float)?;
        need_rank(x, 2)?;
        ensure!(
            x.size_from_end(0) == x.size_from_end(1),
            InvalidShape,
            "it needs square matrices"
        );
        let output = cx.output(x.dtype, x.shape().splice(x.rank() - 2..x.rank(), &[])?)?;
        match x.size_from_end(0) {
            0 => fill(cx, &output, Scalar::Int(1))?,
            _ => cx.emit(kernel::Det {
                input: x.clone(),
                output: output.clone(),
            }),
        }
        Ok(output)
    }
}
