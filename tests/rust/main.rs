//! The one integration binary: the Rust client against an embedded server, and the crate's layers.

mod client;
mod layers;
