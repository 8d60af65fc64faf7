//! gRPC messages on an HTTP/2 stream.
//!
//! tonic's server is not used for `TensorService`. It keeps a buffer of a stream's largest message
//! until the stream ends, and hyper hides the bytes that have come and not been read, so neither could
//! be held to the memory limit.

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
