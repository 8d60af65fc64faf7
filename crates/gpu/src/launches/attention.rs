//! Attention.

use tenside_core::kernel::{Attention, Compute};

use super::{Argument, Launch, TILE, Template, lines_of};

pub(super) fn attention(k: &Attention) -> Launch {
    let queries = k.query.size_from_end(1);
    let keys = k.key.size_from_end(1);
    let heads = lines_of(&k.output, 2).0;
    let value_size = k.output.size_from_end(0);
    let offset = k.causal_offset.unwrap_or(keys as isize);
    Launch::new(
        Template::Attention,
        k.output.count().saturating_mul(keys) / TILE,
    )
    .define("T", Compute::of(k.query.dtype).dtype())
    .rows("query", &k.query)
    .rows("key", &k.key)
    .rows("value", &k.value)
    .rows("mask", &k.mask)
    .rows("output", &k.output)
    .size("heads", heads)
    .size("sharing", k.query.size_from_end(2) / k.key.size_from_end(2))
    .size("queries", queries)
    .size("keys", keys)
    .size("size", k.query.size_from_end(0))
    .size("value_size", value_size)
    .with("causal_offset", Argument::Integer(offset as i64))
    .float("scale", k.scale)
    .blocks(heads * queries.div_ceil(TILE) * value_size.div_ceil(TILE))
}
