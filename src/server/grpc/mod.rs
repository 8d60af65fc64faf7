//! Reads and writes gRPC messages on an HTTP/2 stream.
//!
//! `TensorService` does not use tonic's server, because two kinds of memory would escape the memory
//! limit. tonic keeps a buffer the size of a stream's largest message until the stream ends, and
//! hyper hides the bytes that have arrived but not been read.

mod decode;
mod gzip;
mod inbox;
mod outbox;
#[cfg(any(test, fuzzing))]
mod replay;
mod reply;
mod requests;

#[cfg(fuzzing)]
pub(crate) use self::decode::decode_within;
pub(super) use self::inbox::Inbox;
pub(super) use self::outbox::Outbox;
#[cfg(fuzzing)]
pub(crate) use self::replay::BodyReader;
pub(super) use self::reply::{Outgoing, Reply};
pub(super) use self::requests::Requests;
