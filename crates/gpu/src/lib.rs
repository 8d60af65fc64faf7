//! The GPU backends. `launches` turns each kernel into launches of a few templates, and `cuda` and
//! `wgpu` compile and run those. The features of those two names leave either out.
//!
//! `Backend::compile` works out a kernel's launches and scratch space once, when a plan is made. A
//! run only allocates, checks that the operands fit their buffers, and queues the launches. It waits
//! once, or once for each 4 MiB that it reads back, and for each tensor that the CPU works on.
//!
//! A buffer may be dropped while work on it is still queued. If the same queue made it, that queue
//! can reuse the memory at once, because its work runs in order. A queue keeps any other buffer's
//! memory alive until it finishes.
//!
//! No text from a request reaches a compiler, and no sum depends on timing. No driver is loaded
//! until a GPU is listed or opened. `tests/python/gpu/README.md` says how to check the backends.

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
