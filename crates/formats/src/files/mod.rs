//! Access to files, whatever their format and wherever they are.

mod local;
mod replacement;
mod root;
mod section;

pub use self::local::LocalFiles;
pub use self::replacement::Replacement;
pub use self::root::Root;
pub(crate) use self::section::{PIECE_BYTES, read_in_parallel};
pub use self::section::{Section, Source};
