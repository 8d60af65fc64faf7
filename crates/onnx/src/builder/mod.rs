//! Builds a graph from tensors whose dtypes and ranks are known, so that a translation reads like
//! NumPy code. Constants are folded as they are met, and work on shapes becomes work on sizes.

// From the top layer down. A layer imports only from those below it.

mod control;
mod dequantized;
mod elementwise;
mod index;
mod packed_codes;
mod reduce;

mod views;

mod sizes;

mod constants;

mod state;

mod facts;
mod tensor;

pub(crate) use self::control::{Arm, Trip};
pub(crate) use self::elementwise::Arg;
pub(crate) use self::packed_codes::packed_shape;
pub(crate) use self::reduce::total_dtype;
pub(crate) use self::state::Builder;
pub(crate) use self::tensor::{Quantized, Tensor};
pub(crate) use self::views::{REST, known_shape};
