//! Bounds-checked access to the elements of a kernel's inputs and outputs.

pub(crate) mod flat;
pub(crate) mod strided;
