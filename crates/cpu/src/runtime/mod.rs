//! Runs a kernel: finds its buffers, gives it scratch space, and shares its tiles among threads.

mod aliasing;
pub(crate) mod context;
mod tile_queue;
pub(crate) mod tiling;
pub(crate) mod workers;

#[cfg(test)]
mod tests;
