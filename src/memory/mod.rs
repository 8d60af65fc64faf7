//! Who may hold how many bytes, and where the bytes come from.

mod budget;
mod buffer;
mod heap;
mod huge_pages;
mod pool;
mod transit;

pub(crate) use budget::{Budget, Reservation};
pub(crate) use buffer::{Buffer, MappedFile};
pub(crate) use heap::{bound_spare_heap, keep_freed_frames};
pub(crate) use huge_pages::advise_huge_pages;
pub(crate) use pool::Pool;
pub(crate) use transit::{Room, Transit};
