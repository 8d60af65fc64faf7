//! Who may hold how many bytes, and where the bytes come from.

mod budget;
mod buffer;
mod pool;

pub(crate) use budget::{Budget, Reservation};
pub(crate) use buffer::{Buffer, MappedFile};
pub(crate) use pool::Pool;
