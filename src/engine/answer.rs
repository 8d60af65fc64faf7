//! A call's reply, before it is encoded.

use tenside_core::memory::ReplyRoom;

/// The largest message that stock gRPC clients accept.
pub(crate) const STOCK_CLIENT_MAX_BYTES: usize = 4 << 20;

/// A reply, and the memory that was reserved for encoding it before the call took effect.
pub(crate) struct Answer<T> {
    pub(crate) message: T,
    pub(crate) room: Option<ReplyRoom>,
}

impl<T> Answer<T> {
    pub(crate) fn map<U>(self, change: impl FnOnce(T) -> U) -> Answer<U> {
        Answer {
            message: change(self.message),
            room: self.room,
        }
    }
}

impl<T> From<T> for Answer<T> {
    fn from(message: T) -> Self {
        Self {
            message,
            room: None,
        }
    }
}
