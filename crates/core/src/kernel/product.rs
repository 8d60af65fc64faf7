//! Folds a matmul's batch into its rows where possible.

use super::{Matmul, Operand};
use crate::tensor::Shape;

/// The operands, as a single pair of matrices where a whole batch shares `b`.
pub struct Product {
    pub a: Operand,
    pub b: Operand,
}

impl Matmul {
    pub fn product(&self) -> Product {
        let Self { a, b, .. } = self;
        let batch = a.rank() - 2;
        let is_shared = b
            .layout
            .axes()
            .take(batch)
            .all(|(size, stride)| size == 1 || stride == 0);
        let folded = || {
            let rows = a.shape()[..=batch].iter().product();
            let tall = a
                .layout
                .reshape(&Shape::new([rows, a.size_from_end(0)]).ok()?)?;
            let single = (0..batch).fold(b.layout.clone(), |layout, _| layout.remove_axis(0));
            Some(Product {
                a: a.view(tall),
                b: b.view(single),
            })
        };
        let folded = (batch > 0 && is_shared).then(folded).flatten();
        folded.unwrap_or_else(|| Product {
            a: a.clone(),
            b: b.clone(),
        })
    }
}
