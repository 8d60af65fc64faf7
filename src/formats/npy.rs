//! NumPy's .npy: a header that is a Python literal, then one array.

use std::io::Read;

use npyz::{Endianness, NpyHeader, Order};

use super::entry::{Place, check_within};
use super::model::Collector;
use super::outline::lacks;
use super::section::Section;
use super::{Entry, Item, Metadata, Outline, file_error, shape_from};
use crate::error::{Result, bail, ensure, error};
use crate::tensor::{DType, Kind};

/// NumPy's own limit when it reads.
const MAX_HEADER_BYTES: u32 = 10_000;

/// Such as "f4", for a dtype that NumPy has.
fn code(dtype: DType) -> Option<String> {
    let letter = match dtype.kind() {
        Kind::Bool => 'b',
        Kind::Unsigned => 'u',
        Kind::Signed => 'i',
        Kind::Float if dtype != DType::Bf16 => 'f',
        _ => return None,
    };
    Some(format!("{letter}{}", dtype.block_bytes()))
}

fn read_header(reader: &mut dyn Read) -> Result<(NpyHeader, u64)> {
    let mut bytes = vec![0; 12];
    reader.read_exact(&mut bytes).map_err(file_error)?;
    let len = match bytes[6..] {
        [1, _, low, high, ..] => u32::from_le_bytes([low, high, 0, 0]) + 10,
        _ => bytemuck::pod_read_unaligned::<u32>(&bytes[8..]).saturating_add(12),
    };
    ensure!(
        len <= MAX_HEADER_BYTES,
        LimitExceeded,
        "a header of {len} bytes is past the limit of {MAX_HEADER_BYTES}"
    );
    bytes.resize((len as usize).max(12), 0);
    reader.read_exact(&mut bytes[12..]).map_err(file_error)?;
    // A plain array's header has two brackets, and the parser is slow on nested ones.
    let brackets = bytes[10..]
        .iter()
        .filter(|byte| b"([{".contains(byte))
        .count();
    ensure!(
        brackets <= 3,
        InvalidFile,
        "it is a structured array; save each field as an array of its own"
    );
    Ok((
        NpyHeader::from_reader(&bytes[..]).map_err(file_error)?,
        len.into(),
    ))
}

/// Describes the array in a file or an archive's member of `len` bytes. `place` is given the
/// header's length.
pub(super) fn entry(
    name: &str,
    reader: &mut dyn Read,
    len: u64,
    place: impl FnOnce(u64) -> Place,
) -> Result<Entry> {
    let (header, header_len) = read_header(reader)?;
    ensure!(
        !header.uses_pickled_array(),
        InvalidFile,
        "it is an object array, which is a pickle and is never read"
    );
    let npyz::DType::Plain(kind) = header.dtype() else {
        bail!(InvalidFile, "it is a structured array")
    };
    let wanted = Some(format!("{}{}", kind.type_char(), kind.size_field()));
    let dtype = DType::ALL.iter().find(|&&dtype| code(dtype) == wanted);
    let dtype = *dtype.ok_or_else(|| error!(InvalidFile, "Tenside lacks its dtype {kind}"))?;
    let shape = shape_from(header.shape().iter().copied())?;
    check_within(header_len, dtype.size_bytes(&shape)? as u64, len)?;
    Ok(Entry {
        name: name.into(),
        dtype,
        column_major: header.order() == Order::Fortran && shape.rank() > 1,
        shape,
        big_endian: kind.endianness() == Endianness::Big,
        place: place(header_len),
    })
}

pub(super) fn read(file: Section, name: &str, found: &mut Collector) -> Result<()> {
    let place = |header| Place::Plain(file.at(header));
    found.add(name, |_| {
        entry(name, &mut file.clone(), file.len, place).map(Some)
    })
}

pub(super) fn outline(items: &[Item], metadata: &Metadata) -> Result<Outline> {
    let [item] = items else {
        bail!(
            InvalidRequest,
            "a .npy file holds one tensor, not {}; safetensors and GGUF hold any number",
            items.len()
        );
    };
    ensure!(
        metadata.is_empty(),
        InvalidRequest,
        "a .npy file has no place for metadata; safetensors and GGUF have"
    );
    let code = code(item.dtype).ok_or_else(|| lacks(".npy", item))?;
    let order = if item.dtype.block_bytes() == 1 {
        '|'
    } else {
        '<'
    };
    let sizes: String = item.shape.iter().map(|size| format!("{size},")).collect();
    let text = format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({sizes})}}");
    let len = (10 + text.len() + 1).next_multiple_of(64) - 10;
    let text = format!("{text:width$}\n", width = len - 1);
    let header = [
        b"\x93NUMPY\x01\x00",
        &(len as u16).to_le_bytes()[..],
        text.as_bytes(),
    ]
    .concat();
    Ok(Outline {
        header,
        parts: vec![(0, 0)],
    })
}
