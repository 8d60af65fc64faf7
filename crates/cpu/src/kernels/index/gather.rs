//! Gathers elements from a table by index.

use bytemuck::Pod;
use tenside_core::backend::index_out_of_range;
use tenside_core::error::{Error, Result};
use tenside_core::kernel::{Gather, Operand, Walk};
use tenside_core::tensor::DType;

use crate::Cpu;
use crate::operands::flat::Reader;
use crate::operands::strided::with_bits;
use crate::runtime::context::Context;
use crate::runtime::tiling::{CHUNK_LEN, TILE_LEN, piece, pieces};

/// Reads indices into an axis. It checks their range, and makes negative ones count from the end.
pub(crate) struct Indices<'a> {
    reader: Reader<'a>,
    is_u64: bool,
    length: i64,
}

impl<'a> Indices<'a> {
    pub(crate) fn new(cx: &Context<'a>, indices: &Operand, length: usize) -> Self {
        Self {
            reader: cx.reader(indices),
            is_u64: indices.dtype == DType::U64,
            length: length as i64,
        }
    }

    pub(crate) fn load(&self, first: usize, out: &mut [i64]) -> Result<()> {
        self.reader.load(first, out);
        let lowest = if self.is_u64 { 0 } else { -self.length };
        for index in out {
            if !(lowest..self.length).contains(index) {
                return Err(self.out_of_range(*index));
            }
            *index += if *index < 0 { self.length } else { 0 };
        }
        Ok(())
    }

    #[cold]
    fn out_of_range(&self, index: i64) -> Error {
        let index = if self.is_u64 {
            i128::from(index as u64)
        } else {
            index.into()
        };
        index_out_of_range(index, self.length)
    }
}

pub(crate) fn scratch(_: &Cpu, _: &Gather) -> usize {
    0
}

pub(crate) fn run(cx: &Context<'_>, gather: &Gather) -> Result<()> {
    with_bits!(gather.output.dtype.block_bytes(), |Bits| run_on::<Bits>(
        cx, gather
    ))
}

fn run_on<T: Pod + Sync>(cx: &Context<'_>, gather: &Gather) -> Result<()> {
    let table = cx.source(&gather.table);
    let walk = Walk::new(&gather.table.layout);
    let indices = Indices::new(cx, &gather.indices, gather.length);
    let index_walk = Walk::new(&gather.indices.layout);
    let row = Some(index_walk.run_len()).filter(|&len| len >= 8 && index_walk.step() == 0);
    let output = cx.sink(&gather.output);
    let count = gather.output.count();
    let shifted =
        |start: usize, index: i64| start.wrapping_add_signed(index as isize * gather.stride);
    cx.tiles(count.div_ceil(TILE_LEN), |nth| {
        let tile = piece(count, TILE_LEN, nth);
        // SAFETY: tiles do not overlap.
        let out = unsafe { output.slice::<T>(tile.start, tile.len()) };
        if let Some(row) = row {
            // The index is broadcast along a row, so the row is copied in whole runs.
            let mut first = tile.start;
            while first < tile.end {
                let end = tile.end.min((first / row + 1) * row);
                let out = &mut out[first - tile.start..];
                let index = &mut [0];
                indices.load(first, index)?;
                walk.runs(first, end - first, |start, part| {
                    table.load_bits(shifted(start, index[0]), walk.step(), &mut out[part]);
                });
                first = end;
            }
            return Ok(());
        }
        let elements = table.all::<T>();
        let mut stage = [0; CHUNK_LEN];
        for (chunk, out) in pieces(tile, CHUNK_LEN).zip(out.chunks_mut(CHUNK_LEN)) {
            indices.load(chunk.start, &mut stage[..chunk.len()])?;
            walk.runs(chunk.start, chunk.len(), |mut start, part| {
                for nth in part {
                    out[nth] = elements[shifted(start, stage[nth])];
                    start = start.wrapping_add_signed(walk.step());
                }
            });
        }
        Ok(())
    })
}
