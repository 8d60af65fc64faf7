//! How much of the server an identity may have.

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Share {
    /// Identities that all want compute get it in the ratio of their weights.
    pub(crate) weight: f64,
    /// This and the rest are fractions of the server's limits.
    pub(crate) memory: f64,
    pub(crate) sessions: f64,
    pub(crate) connections: f64,
    pub(crate) calls: f64,
    pub(crate) queue: f64,
}

impl Share {
    pub(crate) const WHOLE: Self = Self::of_each(1.0);

    pub(crate) const fn of_each(fraction: f64) -> Self {
        Self {
            weight: 1.0,
            memory: fraction,
            sessions: fraction,
            connections: fraction,
            calls: fraction,
            queue: fraction,
        }
    }
}

/// A fraction of a limit, rounded down, and at least one.
pub(crate) fn part_of(limit: usize, fraction: f64) -> usize {
    // 29% of 100 is a little under 29 in binary.
    ((limit as f64 * fraction + 1e-6) as usize).max(1)
}
