//! What every other part of Tenside builds on: errors, memory, tensors, kernels, and the interface
//! that a backend implements.

// From the top layer down. A layer imports only from those below it.

pub mod backend;

pub mod strings;

pub mod kernel;

pub mod tensor;

pub mod memory;

mod cancel;

pub mod error;

#[cfg(test)]
mod testing;
