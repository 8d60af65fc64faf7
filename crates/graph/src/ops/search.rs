//! Ops that find values by binary search.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{self, Operand, Search, SearchKind};
use tenside_core::tensor::{DType, Shape};

use super::fields::fields;
use super::lowering::{Class, Lowering, Operation, compare_as_i64, same_dtype};
use super::strings;
use crate::kernels::KernelGraph;
use crate::value::Value;

fn search(
    kernels: &mut KernelGraph,
    kind: SearchKind,
    sorted: &Operand,
    values: &Operand,
) -> Result<Operand> {
    let dtype = match kind {
        SearchKind::Contains => DType::Bool,
        SearchKind::Left | SearchKind::Right => DType::I64,
    };
    let output = kernels.output(dtype, values.shape().clone())?;
    kernels.emit(Search {
        kind,
        sorted: sorted.clone(),
        values: values.clone(),
        output: output.clone(),
    });
    Ok(output)
}

fields! {
    /// For each value, the index at which it would go in a vector that is in rising order.
    pub struct SearchSorted {
        pub sorted: Value,
        pub values: Value,
        /// Whether a value goes after the elements that equal it, rather than before them.
        pub right: bool,
    }
}

impl Operation for SearchSorted {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let sorted = cx.typed(self.sorted, Class::Plain)?;
        let values = cx.input(self.values);
        same_dtype(sorted, values)?;
        ensure!(
            sorted.rank() == 1,
            InvalidShape,
            "the sorted tensor must have rank 1"
        );
        let kind = match self.right {
            true => SearchKind::Right,
            false => SearchKind::Left,
        };
        search(cx, kind, sorted, values)
    }
}

fields! {
    /// Whether each element of the input equals one of `members`, which has any shape.
    pub struct IsIn {
        pub input: Value,
        pub members: Value,
    }
}

impl Operation for IsIn {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let x = cx.input(self.input);
        let members = cx.input(self.members);
        if x.dtype == DType::String {
            return strings::is_in(cx, x, members);
        }
        Class::Plain.check(x.dtype)?;
        let dtype = match compare_as_i64(x, members) {
            true => DType::I64,
            false => same_dtype(x, members).map(|()| x.dtype)?,
        };
        let x = &cx.cast(x, dtype)?;
        let members = &cx.cast(members, dtype)?;
        let members = cx.reshape(members, &Shape::new([members.count()])?)?;
        let sorted = cx.output(x.dtype, members.shape().clone())?;
        cx.emit(kernel::Sort {
            input: members,
            mask: None,
            descending: false,
            values: Some(sorted.clone()),
            indices: None,
        });
        search(cx, SearchKind::Contains, &sorted, x)
    }
}
