//! Kernels that read or write elements at the positions that an index tensor gives.

pub(crate) mod gather;
pub(crate) mod scatter;

#[cfg(test)]
mod tests;
