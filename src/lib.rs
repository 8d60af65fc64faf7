//! Tenside is a gRPC tensor-compute service that runs as a sidecar beside model servers.

// From the top layer down. A layer imports only from those below it.

mod backend;

mod ops;

mod kernel;

mod tensor;

mod memory;

pub mod proto;

mod error;
