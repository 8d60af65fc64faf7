//! Finds the rows of a table that are nearest to some queries.
//!
//! `exact` chooses the rows to score, `score` and `micro` score them, and `best` keeps the winners.

mod best;
pub(super) mod encode;
mod exact;
mod micro;
mod queries;
mod score;
#[cfg(test)]
mod tests;

use tenside_core::error::Result;
use tenside_core::kernel::Nearest;

use self::best::Best;
use self::queries::Queries;
use crate::Cpu;
use crate::runtime::context::Context;

pub(super) fn scratch(cpu: &Cpu, kernel: &Nearest) -> usize {
    let parts = [
        queries::scratch(kernel),
        best::scratch(kernel),
        exact::scratch(cpu, kernel),
    ];
    parts.into_iter().fold(0, usize::saturating_add)
}

pub(super) fn run(cx: &Context<'_>, kernel: &Nearest) -> Result<()> {
    let mut staged = queries::allocate(cx, kernel)?;
    let queries = Queries::new(cx, kernel, &mut staged)?;
    let mut entries = best::allocate(cx, kernel)?;
    let best = Best::new(cx, kernel, &mut entries)?;
    exact::run(cx, kernel, &queries, &best)?;
    best.write(cx)
}
