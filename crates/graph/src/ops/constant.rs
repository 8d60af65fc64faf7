//! A tensor that belongs to the graph, such as a weight of an imported model.

use std::fmt::{self, Write};

use tenside_core::error::Result;
use tenside_core::kernel::Operand;
use tenside_core::tensor::Tensor;

use super::fields::Field;
use super::lowering::{Lowering, Operation};

/// Its storage is paid for by itself, and a run reads it in place.
#[derive(Clone)]
pub struct Constant {
    pub tensor: Tensor,
}

impl fmt::Debug for Constant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.tensor.dtype, self.tensor.layout.shape())
    }
}

/// The text leaves out the elements, so constants are never compared by it.
impl Field for Constant {
    fn print(&self, text: &mut String) -> fmt::Result {
        write!(text, "({self:?})")
    }
}

impl Operation for Constant {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        Ok(cx.resident(self.tensor.clone()))
    }
}
