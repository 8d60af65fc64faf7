//! Gives the fuzzer's bytes the structure that the targets need.

mod bundle;
mod protobuf;

pub use bundle::{files_of, named_files_of};
pub use protobuf::mutate_message;
