//! Cuts a map into tiles and chunks.

use tenside_core::kernel::{Map, Node, Walk};

use crate::operands::flat::repeats;
use crate::operands::strided::outgrows_cache;
use crate::runtime::tiling::{CHUNK_LEN, STREAMED_CHUNK_LEN, TILE_LEN, elementwise_tile_len};

const MAX_WIDTH: usize = 4 * CHUNK_LEN;
/// The lanes of the widest vector of f32.
const LANES: usize = 16;

pub(super) struct MapTiling {
    /// The length of a chunk. If an input is a broadcast row, as a bias is, a chunk is whole rows.
    /// That input's register then serves one chunk after another without being loaded again.
    pub(super) width: usize,
    /// A whole number of chunks.
    pub(super) tile_len: usize,
    pub(super) tiles: usize,
}

impl MapTiling {
    pub(super) fn new(map: &Map) -> Self {
        let count = map.output.count();
        // The registers of a short expression fit in the L1 cache even at twice the length.
        // Only a large map gains enough from that to be worth the scratch space.
        let least = match count {
            _ if outgrows_cache(&map.output) => STREAMED_CHUNK_LEN,
            TILE_LEN.. if map.expr.len() <= 5 => 2 * CHUNK_LEN,
            _ => CHUNK_LEN,
        };
        let width = match count {
            ..=CHUNK_LEN => count,
            _ => whole_rows(row_len(map).unwrap_or(1), least).min(count),
        };
        let steps = |node: &Node| if let Node::Unary(..) = node { 8 } else { 1 };
        let tile_len = elementwise_tile_len(count, map.expr.iter().map(steps).sum());
        let tile_len = tile_len.next_multiple_of(width);
        Self {
            width,
            tile_len,
            tiles: count.div_ceil(tile_len),
        }
    }
}

/// The length of the first input that is a broadcast row, of those that fit in a chunk.
fn row_len(map: &Map) -> Option<usize> {
    let rows = map
        .inputs
        .iter()
        .filter_map(|x| repeats(&Walk::new(&x.layout)));
    rows.map(|[len, _]| len).find(|&len| len <= MAX_WIDTH)
}

/// A width of `least` or more that is whole rows, and of whole vectors too unless that is too wide.
fn whole_rows(len: usize, least: usize) -> usize {
    let whole_vectors = len * (LANES >> len.trailing_zeros().min(LANES.ilog2()));
    let unit = if whole_vectors <= MAX_WIDTH / 2 {
        whole_vectors
    } else {
        len
    };
    least.next_multiple_of(unit)
}
