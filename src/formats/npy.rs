//! NumPy's .npy: a header that is a Python literal, then one array.

use std::io::Read;

use super::entry::{Place, check_within};
use super::model::Collector;
use super::npy_header::Header;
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

/// The header's text, and how many bytes come before the array.
fn read_header(reader: &mut dyn Read) -> Result<(String, u64)> {
    let (mut start, mut len) = ([0; 8], [0; 4]);
    reader.read_exact(&mut start).map_err(file_error)?;
    let width = match start.strip_prefix(b"\x93NUMPY") {
        Some([1, 0]) => 2,
        Some([2 | 3, 0]) => 4,
        Some([major, minor]) => bail!(
            InvalidFile,
            "it is .npy version {major}.{minor}, and Tenside reads 1.0, 2.0 and 3.0"
        ),
        _ => bail!(InvalidFile, "it is not a .npy file"),
    };
    reader.read_exact(&mut len[..width]).map_err(file_error)?;
    let len = u32::from_le_bytes(len);
    ensure!(
        len <= MAX_HEADER_BYTES,
        LimitExceeded,
        "a header of {len} bytes is past the limit of {MAX_HEADER_BYTES}"
    );
    let mut text = vec![0; len as usize];
    reader.read_exact(&mut text).map_err(file_error)?;
    let end = start.len() + width + text.len();
    Ok((String::from_utf8_lossy(&text).into(), end as u64))
}

/// Describes the array in a file or an archive's member of `len` bytes. `place` is given the
/// header's length.
pub(super) fn entry(
    name: &str,
    reader: &mut dyn Read,
    len: u64,
    place: impl FnOnce(u64) -> Place,
) -> Result<Entry> {
    let (text, header_len) = read_header(reader)?;
    let Header {
        descr,
        fortran_order,
        shape,
    } = Header::parse(&text)?;
    let kind = descr.strip_prefix(['<', '>', '|', '=']).unwrap_or(descr);
    ensure!(
        !kind.starts_with('O'),
        InvalidFile,
        "it is an object array, which is a pickle and is never read"
    );
    let is_it = |dtype: &&DType| code(**dtype).is_some_and(|code| code == kind);
    let dtype = DType::ALL.iter().find(is_it);
    let dtype = *dtype.ok_or_else(|| error!(InvalidFile, "Tenside lacks its dtype {descr:?}"))?;
    let shape = shape_from(shape.into_iter())?;
    check_within(header_len, dtype.size_bytes(&shape)? as u64, len)?;
    Ok(Entry {
        name: name.into(),
        dtype,
        column_major: fortran_order && shape.rank() > 1,
        shape,
        big_endian: descr.starts_with('>'),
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
