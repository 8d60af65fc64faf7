//! Who may hold how many bytes, and where the bytes come from.

mod budget;
mod buffer;
mod eviction;
mod footprint;
mod heap;
mod huge_pages;
mod pool;
mod transit;

pub use budget::{Budget, Reservation};
pub use buffer::{Buffer, MappedFile};
pub use eviction::{Evictable, HoldsMemory};
pub use heap::{HeapUse, measure_heap};
pub use huge_pages::advise_huge_pages;
pub use pool::Pool;
pub use transit::{CallKind, LARGE_MESSAGE_BYTES, ReplyRoom, STALL_GRACE, Transit};
