//! Memory for connections, calls, and the requests and replies on their way.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::footprint::Tier;
use super::{Budget, Buffer, Evictable, HoldsMemory, Pool, Reservation};
use crate::error::{Error, Reason, Result, error};

/// Smaller messages have a budget of their own, so that large ones cannot crowd out small calls.
pub const LARGE_MESSAGE_BYTES: usize = 16 << 10;
/// Roughly what a call takes of the heap: its task, its headers, and a small request and reply.
const CALL_BYTES: u64 = 32 << 10;
/// Roughly what a small piece of a stream's backlog takes besides its bytes.
const PIECE_BYTES: u64 = 256;
/// A message that makes no progress for this long may be evicted when its memory is needed.
pub const STALL_GRACE: Duration = Duration::from_secs(2);

pub struct Transit {
    pool: Arc<Pool>,
    /// Large messages as they are on the wire. This has the limit `--max-transit-size`.
    messages: Arc<Budget>,
    /// A call's other memory, such as its decoded lists and its copies of them.
    working: Arc<Budget>,
    /// The buffers of connections that may send large frames.
    large_frames: Arc<Budget>,
    /// The buffers of other connections.
    connections: Arc<Budget>,
    /// Short calls and small messages.
    small: Arc<Budget>,
    vital: Arc<Budget>,
}

/// Decides how full the server may be and still admit the call.
#[derive(Clone, Copy)]
pub enum CallKind {
    /// A call that may stay open for as long as its caller likes.
    Stream,
    Short,
    /// A call that frees memory, or asks whether the server is alive.
    Vital,
}

/// Memory for a reply that is yet to be made.
pub struct ReplyRoom {
    encoded: Reservation,
    unencoded: Reservation,
}

impl ReplyRoom {
    pub fn bytes(&self) -> u64 {
        self.encoded.bytes() + self.unencoded.bytes()
    }
}

/// Reports a temporary lack of memory as overload, and leaves other errors as they are.
fn as_overload(error: Error, what: impl FnOnce() -> String) -> Error {
    match error.is_temporary() {
        true => Error {
            reason: Reason::Overloaded,
            ..error.context(format!("there is no room for {}", what()))
        },
        false => error,
    }
}

fn reserve_in_flight(budget: &Arc<Budget>, bytes: usize) -> Result<Reservation> {
    let what = || format!("{bytes} more bytes of requests and replies in flight");
    let reserved = budget.reserve_pooled(bytes as u64);
    reserved.map_err(|error| as_overload(error, what))
}

impl Transit {
    pub fn new(limit: u64, pool: Arc<Pool>) -> Self {
        let server = pool.budget();
        let large_frames_limit = (server.limit() / 64).max(4 << 20);
        Self {
            messages: server.sibling(limit, Tier::LargeMessages),
            working: server.sibling(u64::MAX, Tier::LargeMessages),
            large_frames: server.sibling(large_frames_limit, Tier::Tensors),
            connections: server.sibling(u64::MAX, Tier::Connections),
            small: server.sibling(u64::MAX, Tier::ShortCalls),
            vital: server.sibling(u64::MAX, Tier::VitalCalls),
            pool,
        }
    }

    /// The bytes that large messages use.
    pub fn used(&self) -> u64 {
        self.messages.used()
    }

    /// Reserves a connection's buffers. Only a few connections get large frames, and only while
    /// there is room.
    pub fn reserve_connection(&self, bytes: u64, has_large_frames: bool) -> Option<Reservation> {
        let budget = match has_large_frames {
            true => &self.large_frames,
            false => &self.connections,
        };
        let mut reservation = budget.reserve(bytes).ok()?;
        reservation.set_lasting(true);
        Some(reservation)
    }

    /// Refuses a call, or a stream's next request, for which the heap has no room. What it then takes
    /// is measured as overhead.
    pub fn admit_call(&self, kind: CallKind) -> Result<()> {
        let budget = match kind {
            CallKind::Stream => &self.working,
            CallKind::Short => &self.small,
            CallKind::Vital => &self.vital,
        };
        match budget.reserve(CALL_BYTES) {
            Ok(_) => Ok(()),
            Err(_) => Err(error!(Overloaded, "there is no memory for another call")),
        }
    }

    /// Allocates for a message whose call can still be refused as overload.
    pub fn message_buffer(&self, len: usize) -> Result<MessageBuffer> {
        self.buffer(reserve_in_flight(self.budget_for(len), len)?, len)
    }

    fn budget_for(&self, len: usize) -> &Arc<Budget> {
        match len < LARGE_MESSAGE_BYTES {
            true => &self.small,
            false => &self.messages,
        }
    }

    /// Allocates for bytes that a stream has sent and its call has not yet read. `waiting` such
    /// bytes are already buffered.
    pub fn backlog_buffer(&self, len: usize, waiting: usize) -> Result<MessageBuffer> {
        let budget = self.budget_for(waiting + len);
        self.buffer(reserve_in_flight(budget, len + PIECE_BYTES as usize)?, len)
    }

    /// Reserves heap that a call is about to use, such as for the lists that its request decodes
    /// to.
    pub fn reserve_working(&self, bytes: usize) -> Result<Reservation> {
        let reservation = reserve_in_flight(&self.working, bytes)?;
        self.pool.reclaim();
        Ok(reservation)
    }

    /// Reserves for a reply of up to `encoded` bytes, which takes `unencoded` more while it is
    /// built. A small reply needs no reservation.
    pub fn reserve_reply(&self, encoded: usize, unencoded: usize) -> Result<Option<ReplyRoom>> {
        if encoded < LARGE_MESSAGE_BYTES {
            return Ok(None);
        }
        let encoded = reserve_in_flight(&self.messages, encoded)?;
        let unencoded = match unencoded {
            0 => self.working.reserve_pooled(0),
            _ => self.reserve_working(unencoded),
        };
        Ok(Some(ReplyRoom {
            unencoded: unencoded.map_err(|error| error.while_holding(encoded.bytes()))?,
            encoded,
        }))
    }

    /// Allocates for a large reply that has been built. No limit refuses it, because its call may
    /// already have taken effect.
    pub fn reply_buffer(&self, room: Option<&mut ReplyRoom>, len: usize) -> Result<MessageBuffer> {
        let mut reservation = match room {
            Some(room) => room.encoded.split_off(room.encoded.bytes()),
            None => self.messages.reserve_pooled(0)?,
        };
        reservation.force_to(len as u64);
        self.buffer(reservation, len)
    }

    fn buffer(&self, reservation: Reservation, len: usize) -> Result<MessageBuffer> {
        Ok(MessageBuffer {
            buffer: self.pool.allocate(len)?,
            filled: 0,
            reservation,
        })
    }

    /// Holds large messages that wait for a caller, and lets them be evicted if the caller stalls.
    pub fn evictable<T: HoldsMemory>(&self, value: T) -> Evictable<T> {
        Evictable::new(value, &self.messages, STALL_GRACE)
    }
}

/// A message's bytes, which count against the limits for as long as any slice of them lives.
pub struct MessageBuffer {
    // Declared first so that it is freed before its reservation is.
    buffer: Buffer,
    /// How many bytes have been written. The rest may hold stale data, and is never exposed.
    filled: usize,
    reservation: Reservation,
}

impl MessageBuffer {
    pub fn missing(&self) -> usize {
        self.buffer.len() - self.filled
    }

    /// Panics if `bytes` is longer than [`Self::missing`].
    pub fn append(&mut self, bytes: &[u8]) {
        self.buffer.bytes_mut()[self.filled..][..bytes.len()].copy_from_slice(bytes);
        self.filled += bytes.len();
    }

    /// Passes the unfilled part to `write`, which returns how many bytes it wrote there.
    pub fn fill<E>(
        &mut self,
        write: impl FnOnce(&mut [u8]) -> Result<usize, E>,
    ) -> Result<usize, E> {
        let count = write(&mut self.buffer.bytes_mut()[self.filled..])?;
        self.filled += count;
        Ok(count)
    }

    pub fn into_bytes(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

impl AsRef<[u8]> for MessageBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.buffer.bytes()[..self.filled]
    }
}

impl HoldsMemory for MessageBuffer {
    fn held_bytes(&self) -> u64 {
        self.reservation.bytes()
    }
}
