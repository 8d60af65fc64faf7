//! Kernels on 8-bit codes.
//!
//! A convolution is computed as a matrix product, with a *row* for each output pixel and a *column*
//! for each filter. A *strip* is the columns whose sums are finished together.
//!
//! Sums are exact in `i32`, so every instruction set gives the same bits. The importer's rules move
//! scales, a bias, a residual and the next quantisation into the kernel.

mod codes;
pub(super) mod conv;
pub(super) mod dynamic;
mod finish;
mod micro;
#[cfg(target_arch = "aarch64")]
mod neon;
mod outliers;
mod patches;
#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(test)]
mod tests;
