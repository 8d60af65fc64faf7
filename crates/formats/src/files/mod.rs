//! Access to files, whatever their format and wherever they are.

mod replacement;
mod root;
mod section;

pub use self::replacement::Replacement;
pub use self::root::Root;
pub use self::section::{Section, Source};
