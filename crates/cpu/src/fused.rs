//! A product whose sums go through a map, or are sifted for the best, while they are in cache.

use tenside_core::error::Result;
use tenside_core::kernel::Fused;

use super::flat::Writer;
use super::map::Evaluator;
use super::matmul::{self, Outlet};
use super::sift::{self, Sieve};
use super::{Context, Cpu};

pub(super) fn scratch(cpu: &Cpu, fused: &Fused) -> usize {
    matmul::scratch(cpu, &fused.matmul).saturating_add(fused.sort.as_ref().map_or(0, sift::scratch))
}

pub(super) fn run(cx: &Context<'_>, fused: &Fused) -> Result<()> {
    let (matmul, sums) = (&fused.matmul, Some(fused.matmul.output.slot));
    let map = || fused.map.as_ref().map(|map| Evaluator::new(cx, map, sums));
    let Some(sort) = &fused.sort else {
        let output = fused.map.as_ref().map_or(&matmul.output, |map| &map.output);
        return matmul::run_into(cx, matmul, map(), Outlet::Store(Writer::new(cx, output)));
    };
    let mut space = sift::space(cx, sort)?;
    let sieve = Sieve::new(cx, sort, &mut space)?;
    let offer = |index, scores: &[f32]| sieve.offer(index, scores);
    matmul::run_into(cx, matmul, map(), Outlet::Offer(&offer))?;
    sieve.write(cx)
}
