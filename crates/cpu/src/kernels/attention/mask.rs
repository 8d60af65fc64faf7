//! Tells a mask that is the same for every query from one that is not.

use tenside_core::error::Result;
use tenside_core::kernel::{Operand, Walk};

use crate::kernels::matmul::MatrixStack;
use crate::runtime::context::Context;

pub(super) enum Mask<'a> {
    None,
    /// It is the same for every query, as a mask of padding is, so only its first row is read.
    ByKey(MatrixStack<'a>),
    /// Is transposed, to have a row for each key.
    ByQuery(MatrixStack<'a>),
}

impl<'a> Mask<'a> {
    pub(super) fn new(cx: &Context<'a>, mask: Option<&Operand>) -> Result<Self> {
        let Some(mask) = mask else {
            return Ok(Self::None);
        };
        let stack = MatrixStack::new(cx.source(mask), &mask.layout);
        Ok(match has_equal_rows(cx, mask)? {
            true => Self::ByKey(stack),
            false => Self::ByQuery(stack.transposed()),
        })
    }
}

/// Exported models often store a mask of padding with a row for each query. Comparing those rows
/// once costs much less than transposing them for each head.
fn has_equal_rows(cx: &Context<'_>, mask: &Operand) -> Result<bool> {
    let leading = mask.rank() - 2;
    let [queries, keys] = [mask.size_from_end(1), mask.size_from_end(0)];
    let strides = mask.layout.strides();
    if queries == 1 || strides[leading] == 0 || mask.count() == 0 {
        return Ok(true);
    }
    if strides[leading + 1] != 1 {
        return Ok(false);
    }
    let repeated = (0..leading).filter(|&axis| strides[axis] == 0);
    let distinct = repeated.fold(mask.layout.clone(), |layout, axis| {
        layout.narrow(axis, 0, 1)
    });
    let matrices = Walk::over(&distinct, 0..leading);
    let bytes = cx.source(mask).all::<u8>();
    let row = |start| &bytes[mask.dtype.bytes_for(start)..][..mask.dtype.bytes_for(keys)];
    for matrix in 0..distinct.count() / (queries * keys) {
        let first = matrices.position(matrix);
        for query in 1..queries {
            cx.check_cancel_sometimes(matrix * (queries - 1) + query)?;
            if row(first.wrapping_add_signed(query as isize * strides[leading])) != row(first) {
                return Ok(false);
            }
        }
    }
    Ok(true)
}
