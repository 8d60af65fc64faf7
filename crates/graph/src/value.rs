//! How nodes refer to each other's results.

use std::fmt;

/// An input of a graph, or a result of one of its nodes: a tensor or a size.
///
/// A size is a number that is known when a plan is made, such as the length of an axis. It can
/// stand where a scalar or a [`Dim`] does, and is a tensor of rank 0 anywhere else.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Value(pub(crate) u32);

impl Value {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.0)
    }
}

/// A whole number that a shape depends on: a length, a bound or a count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dim {
    Fixed(i64),
    /// A size that is whole, such as a result of `ToSize` or `SizeOf`.
    Size(Value),
}

impl Dim {
    /// The number, if it is known before a plan is made.
    pub fn fixed(self) -> Option<i64> {
        match self {
            Self::Fixed(number) => Some(number),
            Self::Size(_) => None,
        }
    }
}

impl From<i64> for Dim {
    fn from(number: i64) -> Self {
        Self::Fixed(number)
    }
}
