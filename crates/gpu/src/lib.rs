//! The GPU backends. `launches` turns each kernel into launches of a few templates, and `cuda` and
//! `wgpu` compile and run those.

#![cfg_attr(
    not(all(feature = "cuda", feature = "wgpu")),
    allow(dead_code, unused_imports)
)]

#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(any(test, feature = "cuda", feature = "wgpu"))]
mod launches;
#[cfg(feature = "wgpu")]
pub mod wgpu;
