//! How the kernels on strings read their inputs, and make their outputs.

use std::sync::OnceLock;

use bytemuck::Pod;
use parking_lot::Mutex;
use tenside_core::error::{Error, Reason, Result};
use tenside_core::kernel::Operand;
use tenside_core::memory::HeapCharge;
use tenside_core::strings::{Strings, StringsWriter, buffer_len};
use tenside_core::tensor::{Device, Storage};

use crate::runtime::context::Context;
use crate::runtime::tiling::piece;

/// The most strings that one tile of [`collect_strings`] makes.
const MAX_TILE_STRINGS: usize = 64;
/// A batch is cut into at least this many tiles for each thread, if it has enough strings.
const TILES_PER_THREAD: usize = 4;
/// A thread may hold one string of this size without a reservation, while it copies it.
const MAX_UNCHARGED_BYTES: usize = 64 << 10;
/// Strings are copied in pieces of this size, between checks for a cancel.
const COPY_PIECE_BYTES: usize = 4 << 20;

pub(crate) fn read_strings<'a>(cx: &Context<'a>, input: &Operand) -> Strings<'a> {
    Strings::new(cx.source(input).all(), &input.layout)
}

/// All of a contiguous output.
///
/// # Safety
///
/// The kernel has no other access to the output while the result lives.
pub(crate) unsafe fn whole_output<'a, T: Pod>(cx: &Context<'a>, output: &Operand) -> &'a mut [T] {
    assert!(output.layout.is_contiguous());
    // SAFETY: the caller guarantees it.
    unsafe {
        cx.sink(output)
            .slice(output.layout.offset(), output.count())
    }
}

/// Names the item that an error is about, unless the call as a whole was stopped.
pub(crate) fn in_item(error: Error, index: usize) -> Error {
    match error.reason {
        Reason::Cancelled | Reason::RunTimeLimit => error,
        _ => (error.context(format!("item {index}"))).with_figure("item", index as u64),
    }
}

/// Finds the first item that fails, in whatever order the threads come to the items.
pub(crate) struct FirstFailure(Mutex<Option<(usize, Error)>>);

impl FirstFailure {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(None))
    }

    /// Does an item's work, unless an earlier item has failed.
    pub(crate) fn attempt<T>(&self, index: usize, work: impl FnOnce() -> Result<T>) -> Option<T> {
        let is_first = |found: &Option<(usize, Error)>| found.as_ref().is_none_or(|x| index < x.0);
        if !is_first(&self.0.lock()) {
            return None;
        }
        let note = |error| {
            let mut found = self.0.lock();
            if is_first(&found) {
                *found = Some((index, error));
            }
        };
        work().map_err(note).ok()
    }

    pub(crate) fn into_result(self) -> Result<()> {
        match self.0.into_inner() {
            Some((index, error)) => Err(in_item(error, index)),
            None => Ok(()),
        }
    }
}

/// Pays for `count` of `T` on the heap.
pub(crate) fn charge<T>(cx: &Context<'_>, count: usize) -> Result<HeapCharge> {
    HeapCharge::new(&cx.unplanned().budget, count.saturating_mul(size_of::<T>()))
}

/// Makes the kernel's output of strings. `write` must place `count` strings of `total_len` bytes.
pub(crate) fn write_strings(
    cx: &Context<'_>,
    count: usize,
    total_len: usize,
    write: impl FnOnce(&mut StringsWriter<'_>) -> Result<()>,
) -> Result<()> {
    let memory = cx.unplanned();
    let len = buffer_len(count, total_len)?;
    let reservation = memory.strings_budget.reserve_pooled(len as u64)?;
    let mut buffer = cx.cpu().pool.allocate(len)?;
    let mut writer = StringsWriter::new(buffer.bytes_mut(), count);
    write(&mut writer)?;
    writer.finish();
    let storage = Storage::unnamed(Device::Cpu, buffer, reservation);
    assert!(
        memory.strings.set(storage).is_ok(),
        "one output has strings"
    );
    Ok(())
}

/// Copies a string that may be long.
pub(crate) fn copy_string(cx: &Context<'_>, from: &[u8], to: &mut [u8]) -> Result<()> {
    let pieces = from.chunks(COPY_PIECE_BYTES);
    for (from, to) in pieces.zip(to.chunks_mut(COPY_PIECE_BYTES)) {
        if from.len() >= super::LONG_STRING_BYTES {
            cx.check_cancel()?;
        }
        to.copy_from_slice(from);
    }
    Ok(())
}

/// The strings of one tile, end to end.
#[derive(Default)]
struct Collected {
    bytes: Vec<u8>,
    lens: Vec<usize>,
    charge: Option<HeapCharge>,
}

impl Collected {
    /// `string` is on the heap, and whoever made it no longer pays for it.
    fn push(&mut self, cx: &Context<'_>, string: &[u8]) -> Result<()> {
        let is_large = string.len() > MAX_UNCHARGED_BYTES;
        let _original = (is_large.then(|| charge::<u8>(cx, string.len()))).transpose()?;
        let len = self.bytes.len() + string.len();
        if len > self.bytes.capacity() {
            let capacity = len.max(2 * self.bytes.capacity());
            let charge = charge::<u8>(cx, capacity)?;
            self.bytes.reserve_exact(capacity - self.bytes.len());
            self.charge = Some(charge);
        }
        self.bytes.extend_from_slice(string);
        self.lens.push(string.len());
        Ok(())
    }
}

/// Makes the kernel's output from strings whose lengths are known only once `make` has given them. The
/// threads share the work. Gives the length of the longest.
pub(crate) fn collect_strings<T: Pod>(
    cx: &Context<'_>,
    count: usize,
    make: impl Fn(usize) -> Result<Vec<T>> + Sync,
) -> Result<usize> {
    buffer_len(count, 0)?;
    // This covers the lengths, and the list of tiles.
    let _lens = charge::<[usize; 2]>(cx, count)?;
    let tile_len = (count / (TILES_PER_THREAD * cx.cpu().threads)).clamp(1, MAX_TILE_STRINGS);
    let tiles = Vec::from_iter((0..count.div_ceil(tile_len)).map(|_| OnceLock::new()));
    let failure = FirstFailure::new();
    cx.tiles(tiles.len(), |tile| {
        let mut collected = Collected::default();
        for index in piece(count, tile_len, tile) {
            let Some(string) = failure.attempt(index, || make(index)) else {
                break;
            };
            collected.push(cx, bytemuck::cast_slice(&string))?;
        }
        tiles[tile].get_or_init(|| collected);
        Ok(())
    })?;
    failure.into_result()?;

    let all = || tiles.iter().filter_map(OnceLock::get);
    let total_len = all().map(|tile| tile.bytes.len()).sum();
    write_strings(cx, count, total_len, |writer| {
        let mut positions = 0..;
        for tile in all() {
            cx.check_cancel()?;
            let mut rest = &tile.bytes[..];
            for (&len, position) in tile.lens.iter().zip(&mut positions) {
                let (string, later) = rest.split_at(len);
                copy_string(cx, string, writer.place(position, len))?;
                rest = later;
            }
        }
        Ok(())
    })?;
    let longest = all().flat_map(|tile| &tile.lens).max();
    Ok(longest.copied().unwrap_or(0))
}
