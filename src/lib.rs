//! Tenside is a gRPC tensor-compute service that runs as a sidecar beside model servers.
//!
//! This library has the [`client`], the [`proto`] messages, and a way to embed the [`server`].

#![warn(missing_docs)]

// From the top layer down. A layer imports only from those below it.

// The ways in for the targets in `fuzz/`. Only cargo-fuzz builds it.
#[cfg(fuzzing)]
pub mod fuzzing;

// Not part of the library's API: it is here for `main.rs` alone.
#[doc(hidden)]
pub mod cli;

pub mod server;

pub mod client;

mod engine;

mod store;

mod arena;

mod stored_program;

mod devices;

mod wire;

mod transport;

pub mod proto;
