//! Kernels that slide a window over the last two axes.

pub(crate) mod conv;
mod images;
pub(crate) mod pool;
pub(crate) mod resample;

#[cfg(test)]
mod tests;
