//! The classes of work, each with `--max-queue` places.

/// Work of fewer nanoseconds than this takes less time than handing it over would.
pub(super) const INLINE_COST: f64 = 30e3;
const SHORT_COST: f64 = 20e6;
const MEDIUM_COST: f64 = 1e9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lane {
    Short,
    Medium,
    Long,
    Gpu,
}

impl Lane {
    pub(super) const COUNT: usize = 4;

    /// For work of about `cost` nanoseconds on one CPU core.
    pub(super) fn of(cost: f64) -> Self {
        match cost {
            ..SHORT_COST => Self::Short,
            SHORT_COST..MEDIUM_COST => Self::Medium,
            _ => Self::Long,
        }
    }

    /// As errors and the metrics give it.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Short => "short",
            Self::Medium => "medium",
            Self::Long => "long",
            Self::Gpu => "gpu",
        }
    }
}
