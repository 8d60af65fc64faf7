//! Finds the rows of a table that are nearest to some queries.
//!
//! `exact` and `bits` choose the rows to score, `score` and `micro` score them, and `best` keeps the
//! winners.

mod best;
mod bits;
mod exact;
mod micro;
mod parts;
mod queries;
mod score;
#[cfg(test)]
mod tests;

use tenside_core::error::Result;
use tenside_core::kernel::Nearest;

use self::best::Best;
pub(super) use self::bits::encode;
use self::queries::Queries;
use crate::Cpu;
use crate::runtime::context::Context;

pub(super) fn scratch(cpu: &Cpu, kernel: &Nearest) -> usize {
    let needs = [
        queries::scratch(kernel),
        best::scratch(kernel),
        parts::scratch(kernel),
        exact::scratch(cpu, kernel).max(bits::search::scratch(cpu, kernel)),
    ];
    needs.into_iter().fold(0, usize::saturating_add)
}

pub(super) fn run(cx: &Context<'_>, kernel: &Nearest) -> Result<()> {
    let mut staged = queries::allocate(cx, kernel)?;
    let queries = Queries::new(cx, kernel, &mut staged)?;
    let mut entries = best::allocate(cx, kernel)?;
    let best = Best::new(cx, kernel, &mut entries)?;
    let [estimated, exact] = parts::partition(kernel, |segment, selection| {
        bits::search::suits(kernel, segment, selection)
    });
    exact::run(cx, kernel, &exact, &queries, &best)?;
    bits::search::run(cx, kernel, &estimated, &queries, &best)?;
    best.write(cx)
}
