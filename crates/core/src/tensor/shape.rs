//! Sizes of axes, checked once so that later arithmetic on them cannot overflow.

use std::fmt;
use std::ops::Deref;

use smallvec::SmallVec;

use crate::error::{Result, bail, ensure, error};

/// The most axes that a caller's tensor has. Views inside an op may have more.
pub const MAX_RANK: usize = 16;

/// Leaves room to count any tensor's bytes, and to add such counts, in an `isize`.
const MAX_COUNT: usize = 1 << 59;

/// Sizes or axis numbers. Small ranks need no heap.
pub type Dims = SmallVec<[usize; 4]>;

/// Sizes, outermost first. The product of those that are not 0 is at most 2⁵⁹.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shape(Dims);

impl Shape {
    pub fn new(sizes: impl IntoIterator<Item = usize>) -> Result<Self> {
        let shape = Self(sizes.into_iter().collect());
        let mut sizes = shape.iter();
        let count = sizes.try_fold(1usize, |count, &size| count.checked_mul(size.max(1)));
        ensure!(
            count.is_some_and(|count| count <= MAX_COUNT),
            InvalidShape,
            "shape {shape} has too many elements"
        );
        Ok(shape)
    }

    pub fn from_wire(sizes: &[i64]) -> Result<Self> {
        Self::check_rank(sizes.len())?;
        if let Some(size) = sizes.iter().find(|&&size| size < 0) {
            bail!(InvalidShape, "shape {sizes:?} has the negative size {size}");
        }
        Self::new(sizes.iter().map(|&size| size as usize))
    }

    pub fn check_rank(rank: usize) -> Result<()> {
        ensure!(
            rank <= MAX_RANK,
            LimitExceeded,
            "rank {rank} is past the limit of {MAX_RANK}"
        );
        Ok(())
    }

    pub fn to_wire(&self) -> Vec<i64> {
        self.iter().map(|&size| size as i64).collect()
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.0.len()
    }

    /// The number of elements.
    #[inline]
    pub fn count(&self) -> usize {
        self.iter().product()
    }

    /// Resolves an axis number, which counts from the end when negative.
    pub fn axis(&self, axis: i64) -> Result<usize> {
        Self::axis_of_rank(axis, self.rank())
    }

    pub fn axis_of_rank(axis: i64, rank: usize) -> Result<usize> {
        let from_start = if axis < 0 { axis + rank as i64 } else { axis };
        usize::try_from(from_start)
            .ok()
            .filter(|&index| index < rank)
            .ok_or_else(|| error!(InvalidAttribute, "rank {rank} has no axis {axis}"))
    }

    /// Resolves several axis numbers, in the caller's order. Refuses a repeat.
    pub fn axes_of_rank(axes: impl IntoIterator<Item = i64>, rank: usize) -> Result<Dims> {
        let mut found = Dims::new();
        for axis in axes {
            let index = Self::axis_of_rank(axis, rank)?;
            ensure!(
                !found.contains(&index),
                InvalidAttribute,
                "axis {axis} is given twice"
            );
            found.push(index);
        }
        Ok(found)
    }

    /// This shape with `sizes` in place of the axes in `range`.
    pub fn splice(&self, range: std::ops::Range<usize>, sizes: &[usize]) -> Result<Self> {
        let before = &self[..range.start];
        let after = &self[range.end..];
        Self::new(before.iter().chain(sizes).chain(after).copied())
    }

    /// This shape with another size on one axis.
    pub fn with(&self, axis: usize, size: usize) -> Result<Self> {
        self.splice(axis..axis + 1, &[size])
    }

    /// The shape that both broadcast to, by NumPy's rules.
    pub fn broadcast(a: &[usize], b: &[usize]) -> Result<Self> {
        let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
        let mut sizes = Dims::from_slice(long);
        for (size, &other) in sizes.iter_mut().rev().zip(short.iter().rev()) {
            match (*size, other) {
                (1, _) => *size = other,
                (_, 1) => {}
                _ if *size == other => {}
                _ => bail!(InvalidShape, "sizes {size} and {other} do not broadcast"),
            }
        }
        Self::new(sizes)
    }

    /// Skips the overflow check. The sizes must come from a shape, by reordering, shrinking or
    /// adding ones.
    pub(super) fn no_larger(sizes: Dims) -> Self {
        Self(sizes)
    }
}

impl Deref for Shape {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.0
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes: Vec<_> = self.iter().map(usize::to_string).collect();
        write!(f, "[{}]", sizes.join(","))
    }
}
