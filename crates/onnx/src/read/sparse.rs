//! Makes a sparse tensor dense.

use tenside_core::error::{Result, bail, ensure};
use tenside_core::tensor::{DType, Layout, Shape, Tensor};

use super::elements::Elements;
use super::options::ReadOptions;

/// `indices` has a position in row-major order for each value, or a row of coordinates.
pub(super) fn to_dense(
    values: &Tensor,
    indices: &Tensor,
    shape: Shape,
    options: &ReadOptions,
) -> Result<Tensor> {
    let count = values.layout.count();
    let whole = [shape.count()];
    let bounds: &[usize] = match indices.layout.shape()[..] {
        [rows] if rows == count => &whole,
        [rows, rank] if rows == count && rank == shape.rank() && rank > 0 => &shape,
        _ => bail!(
            InvalidFile,
            "it has {count} values for the shape {shape}, but indices of shape {}",
            indices.layout.shape()
        ),
    };
    let is_index_type = matches!(
        indices.dtype,
        DType::I8 | DType::I16 | DType::I32 | DType::I64
    );
    ensure!(
        is_index_type,
        InvalidFile,
        "its indices are {}, not signed integers",
        indices.dtype
    );
    let index_bytes = indices.dtype.block_bytes();
    let value_bytes = values.dtype.block_bytes();
    let size = values.dtype.bytes_for(shape.count());
    let mut elements = Elements::with_capacity(size, options)?;
    let dense = elements.extend(size, options)?;
    dense.fill(0);
    let rows = indices.storage.buffer().bytes();
    let rows = rows.chunks_exact(index_bytes * bounds.len());
    for (row, value) in rows.zip(values.storage.buffer().bytes().chunks_exact(value_bytes)) {
        let mut position = 0;
        for (index, &bound) in row.chunks_exact(index_bytes).map(signed).zip(bounds) {
            ensure!(
                (0..bound as i64).contains(&index),
                InvalidFile,
                "its index {index} is outside the shape {shape}"
            );
            position = position * bound + index as usize;
        }
        dense[position * value_bytes..][..value_bytes].copy_from_slice(value);
    }
    Ok(Tensor {
        storage: elements.into_storage(options)?,
        dtype: values.dtype,
        layout: Layout::contiguous(shape),
    })
}

/// A little-endian integer of up to eight bytes.
fn signed(bytes: &[u8]) -> i64 {
    let mut wide = [0; 8];
    wide[8 - bytes.len()..].copy_from_slice(bytes);
    i64::from_le_bytes(wide) >> (64 - 8 * bytes.len())
}
