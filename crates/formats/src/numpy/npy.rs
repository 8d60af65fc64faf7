//! NumPy's .npy: a header that is a Python literal, then one array.

use std::io::Read;

use tenside_core::error::{Result, bail, ensure};

use super::descr::{Descr, descr_of};
use super::header::Header;
use crate::collector::Collector;
use crate::entry::{Location, check_within};
use crate::files::Section;
use crate::layout::{FileLayout, unsupported_dtype};
use crate::{Charge, Entry, Item, Metadata, file_error, shape_from};

/// NumPy's own limit when it reads.
const MAX_HEADER_BYTES: u32 = 10_000;

/// The header's text, and how many bytes come before the array.
fn read_header(reader: &mut dyn Read) -> Result<(String, u64)> {
    let mut start = Vec::new();
    reader.take(8).read_to_end(&mut start).map_err(file_error)?;
    let width = match start.strip_prefix(b"\x93NUMPY") {
        Some([1, 0]) => 2,
        Some([2 | 3, 0]) => 4,
        Some([major, minor]) => bail!(
            InvalidFile,
            "it is .npy version {major}.{minor}, and Tenside reads 1.0, 2.0 and 3.0"
        ),
        Some(_) => bail!(InvalidFile, "the file is cut short"),
        None => bail!(InvalidFile, "it is not a .npy file"),
    };
    let mut len = [0; 4];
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

/// Describes the array in a file or an archive's member of `len` bytes. `location` is given the
/// header's length.
pub(crate) fn entry(
    name: &str,
    reader: &mut dyn Read,
    len: u64,
    location: impl FnOnce(u64) -> Location,
) -> Result<Entry> {
    let (text, header_len) = read_header(reader)?;
    let Header {
        descr,
        fortran_order,
        shape,
    } = Header::parse(&text)?;
    let Descr { dtype, big_endian } = Descr::parse(descr)?;
    let shape = shape_from(shape.into_iter())?;
    check_within(header_len, dtype.size_bytes(&shape)? as u64, len)?;
    Ok(Entry {
        name: name.into(),
        dtype,
        column_major: fortran_order && shape.rank() > 1,
        shape,
        big_endian,
        location: location(header_len),
    })
}

pub(crate) fn read(file: Section, name: &str, collector: &mut Collector) -> Result<()> {
    let location = |header| Location::Plain(file.at(header));
    collector.add(name, |wanted| {
        let entry = entry(name, &mut file.clone(), file.len, location)?;
        Ok(wanted.then_some(entry))
    })
}

pub(crate) fn lay_out(
    items: &[Item],
    metadata: &Metadata,
    charge: &mut Charge,
) -> Result<FileLayout> {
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
    let descr = descr_of(item.dtype).ok_or_else(|| unsupported_dtype(".npy", item))?;
    let sizes: String = item.shape.iter().map(|size| format!("{size},")).collect();
    let text = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({sizes})}}");
    let len = (10 + text.len() + 1).next_multiple_of(64) - 10;
    let text = format!("{text:width$}\n", width = len - 1);
    charge.add_allocation(10 + len)?;
    let header = [
        b"\x93NUMPY\x01\x00",
        &(len as u16).to_le_bytes()[..],
        text.as_bytes(),
    ]
    .concat();
    Ok(FileLayout {
        header,
        parts: vec![(0, 0)],
    })
}
