//! Converts between the bytes that each dtype stores and the types in which kernels compute.

pub(crate) mod cast;
pub(crate) mod narrow;
