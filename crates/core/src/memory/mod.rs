//! Memory limits, reservations against them, and the allocation of buffers.

mod budget;
mod buffer;
mod evictable;
mod eviction;
mod footprint;
mod free_list;
mod heap;
mod heap_charge;
mod huge_pages;
mod idle_trimmer;
mod pool;
mod transit;
mod workspace;

pub use budget::{Budget, Reservation};
pub use buffer::{Buffer, MappedFile};
pub use evictable::{Evictable, HoldsMemory};
pub use heap::{HeapUse, measure_heap};
pub use heap_charge::HeapCharge;
pub use huge_pages::advise_huge_pages;
pub use idle_trimmer::IdleTrimmer;
pub use pool::Pool;
pub use transit::{CallKind, LARGE_MESSAGE_BYTES, ReplyRoom, STALL_GRACE, Transit};
pub use workspace::{Occupancy, PART_ALIGNMENT, Place, Workspace};
