//! Chooses the dtype that each of a file's tensors is converted to as it is loaded.

use tenside_core::error::{Result, bail, ensure};
use tenside_core::tensor::DType;

use crate::Entry;

pub struct Conversion {
    dtype: Option<DType>,
    /// Used for a tensor whose rows are not whole blocks of `dtype`.
    fallback: Option<DType>,
}

impl Conversion {
    pub fn new(dtype: Option<DType>, fallback: Option<DType>) -> Result<Self> {
        ensure!(
            dtype.is_some() || fallback.is_none(),
            InvalidRequest,
            "a fallback dtype needs a dtype to fall back from"
        );
        for dtype in dtype.into_iter().chain(fallback) {
            ensure!(
                dtype.holds_floats(),
                InvalidDtype,
                "weights convert to floats or blocks on their way in, not to {dtype}"
            );
        }
        Ok(Self { dtype, fallback })
    }

    /// Integers stay as they are. Vectors, which are biases and norms, are never made small floats
    /// or blocks, since no op would take them.
    pub fn dtype_for(&self, entry: &Entry) -> Result<DType> {
        let Entry { name, shape, .. } = entry;
        let applies =
            |dtype: &DType| entry.dtype.holds_floats() && (dtype.is_plain() || shape.rank() > 1);
        let Some(dtype) = self.dtype.filter(applies) else {
            return Ok(entry.dtype);
        };
        match [Some(dtype), self.fallback]
            .into_iter()
            .flatten()
            .find(|dtype| dtype.size_bytes(shape).is_ok())
        {
            Some(dtype) => Ok(dtype),
            None => bail!(
                InvalidShape,
                "the rows of the tensor {name:?}, {shape}, are not whole {dtype} blocks of {}; give a fallback dtype that fits, such as f16",
                dtype.block_len()
            ),
        }
    }
}
