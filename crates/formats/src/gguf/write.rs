//! Lays out a GGUF file, and refuses what ggml could not read back.

use std::io::{self, Write};

use tenside_core::error::{Result, ensure};

use super::ggml_type::GgmlType;
use super::header::STRING;
use super::parts::SPLIT_KEYS;
use super::{ALIGNMENT_KEY, DEFAULT_ALIGNMENT};
use crate::layout::{FileLayout, padded_header, unsupported_dtype};
use crate::{Charge, Item, Metadata, Quoted};

/// ggml's limits. Only the writer enforces them, since Tenside can read a file that exceeds them.
const MAX_RANK: usize = 4;
const MAX_NAME_BYTES: usize = 63;
/// The `gguf` package keeps the header's own numbers under these keys, and refuses a file with one.
const RESERVED_KEYS: [&str; 3] = ["GGUF.version", "GGUF.tensor_count", "GGUF.kv_count"];

pub(crate) fn lay_out(
    items: &[Item],
    metadata: &Metadata,
    charge: &mut Charge,
) -> Result<FileLayout> {
    // Keys that describe the layout are dropped. The writer chooses the layout, and readers expect
    // numbers under those keys, not strings.
    let values = || {
        let is_layout = |key: &str| key == ALIGNMENT_KEY || SPLIT_KEYS.contains(&key);
        metadata.iter().filter(move |(key, _)| !is_layout(key))
    };
    values().try_for_each(|(key, _)| check_key(key))?;
    let mut kinds = Vec::new();
    let mut parts = Vec::new();
    for (index, item) in items.iter().enumerate() {
        charge.push(&mut kinds, check_item(item)?)?;
        let padding = padded_size(item) - item.size_bytes();
        charge.push(&mut parts, (index, padding as usize))?;
    }

    let write = |out: &mut dyn Write| {
        out.write_all(b"GGUF")?;
        out.write_all(&3u32.to_le_bytes())?;
        write_size(out, items.len())?;
        write_size(out, values().count())?;
        for (key, value) in values() {
            write_string(out, key)?;
            out.write_all(&STRING.to_le_bytes())?;
            write_string(out, value)?;
        }
        let mut offset = 0u64;
        for (item, kind) in items.iter().zip(&kinds) {
            write_string(out, &item.name)?;
            out.write_all(&(item.shape.rank() as u32).to_le_bytes())?;
            for &size in item.shape.iter().rev() {
                write_size(out, size)?;
            }
            out.write_all(&kind.0.to_le_bytes())?;
            out.write_all(&offset.to_le_bytes())?;
            offset = offset.saturating_add(padded_size(item));
        }
        Ok(())
    };
    let header = padded_header(write, DEFAULT_ALIGNMENT as usize, 0, charge)?;
    Ok(FileLayout { header, parts })
}

fn padded_size(item: &Item) -> u64 {
    item.size_bytes().next_multiple_of(DEFAULT_ALIGNMENT)
}

/// ggml takes a key to end at a NUL, and aborts on an empty one.
fn check_key(key: &str) -> Result<()> {
    ensure!(
        !key.is_empty() && !key.contains('\0') && !RESERVED_KEYS.contains(&key),
        InvalidRequest,
        "GGUF's readers cannot take the metadata key {}; safetensors has no such limit",
        Quoted(key)
    );
    Ok(())
}

/// Refuses a tensor that ggml could not read.
fn check_item(item: &Item) -> Result<GgmlType> {
    let name = Quoted(&item.name);
    let len = item.name.len();
    ensure!(
        len <= MAX_NAME_BYTES,
        InvalidName,
        "the name {name} has {len} bytes, and GGUF allows {MAX_NAME_BYTES}; safetensors has no such limit"
    );
    ensure!(
        !item.name.contains('\0'),
        InvalidName,
        "the name {name} has a NUL, at which ggml would end it; safetensors has no such limit"
    );
    let rank = item.shape.rank();
    ensure!(
        rank <= MAX_RANK,
        InvalidShape,
        "{name} has rank {rank}, and GGUF allows {MAX_RANK}; safetensors has no such limit"
    );
    // ggml's reader divides by each size but the last.
    ensure!(
        !item.shape[..rank.saturating_sub(1)].contains(&0),
        InvalidShape,
        "{name} has the shape {}, and ggml crashes on a 0 before the last axis; safetensors has no such limit",
        item.shape
    );
    GgmlType::of(item.dtype).ok_or_else(|| unsupported_dtype("GGUF", item))
}

fn write_size(out: &mut dyn Write, size: usize) -> io::Result<()> {
    out.write_all(&(size as u64).to_le_bytes())
}

fn write_string(out: &mut dyn Write, text: &str) -> io::Result<()> {
    write_size(out, text.len())?;
    out.write_all(text.as_bytes())
}
