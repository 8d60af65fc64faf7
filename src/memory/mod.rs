//! Who may hold how many bytes, and where the bytes come from.

mod budget;
mod buffer;
mod eviction;
mod footprint;
mod heap;
mod huge_pages;
mod pool;
mod transit;

pub(crate) use budget::{Budget, Reservation};
pub(crate) use buffer::{Buffer, MappedFile};
pub(crate) use eviction::{Evictable, HoldsMemory};
pub(crate) use heap::{HeapUse, keep_freed_frames, measure_heap};
pub(crate) use huge_pages::advise_huge_pages;
pub(crate) use pool::Pool;
pub(crate) use transit::{CallKind, LARGE_MESSAGE_BYTES, ReplyRoom, STALL_GRACE, Transit};
