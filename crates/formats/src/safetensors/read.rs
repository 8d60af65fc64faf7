//! Reads a safetensors header, and checks it against the file.

use std::borrow::Cow;
use std::io::Read;

use tenside_core::error::{Result, bail, ensure, error};

use super::{DTYPES, Description, LENGTH_BYTES, METADATA_KEY};
use crate::collector::Collector;
use crate::entry::check_within;
use crate::{Charge, Entry, MAX_HEADER_BYTES, Quoted, Section, file_error, json, shape_from};

/// Limits one tensor's JSON, since parsing takes several times its size. A tensor of the highest
/// rank needs about 400 bytes.
const MAX_DESCRIPTION_BYTES: usize = 4 << 10;

/// A key of the header, with the JSON of its value.
type Member<'a> = (Cow<'a, str>, &'a str);

/// Where a tensor lies, from the start of the data.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Extent<'a> {
    start: u64,
    end: u64,
    name: &'a str,
}

pub(crate) fn read(mut file: Section, collector: &mut Collector) -> Result<()> {
    let mut charge = collector.model_charge.sibling();
    let header = read_header(&mut file, &mut charge)?;
    let members = members_by_name(&header, &mut charge)?;
    let mut extents = Vec::new();
    charge.make_room(&mut extents, members.len())?;
    for (name, value) in &members {
        if name == METADATA_KEY {
            read_metadata(value, collector).map_err(|error| error.context("the metadata"))?;
            continue;
        }
        collector.add(name, |wanted| {
            let description = Description::parse(value)?;
            let [start, end] = description.data_offsets;
            extents.push(Extent { start, end, name });
            description.entry(name, wanted, &file)
        })?;
    }
    check_layout(&mut extents, file.len - file.position)
}

/// Leaves the file at the start of the data.
fn read_header(file: &mut Section, charge: &mut Charge) -> Result<String> {
    let mut len = [0; LENGTH_BYTES];
    file.read_exact(&mut len).map_err(file_error)?;
    let len = u64::from_le_bytes(len);
    ensure!(
        len <= MAX_HEADER_BYTES,
        LimitExceeded,
        "a header of {len} bytes is past the limit of {MAX_HEADER_BYTES}"
    );
    check_within(file.position, len, file.len).map_err(|error| error.context("the header"))?;
    let mut header = charge.zeros(len as usize)?;
    file.read_exact(&mut header).map_err(file_error)?;
    String::from_utf8(header).map_err(|cause| error!(InvalidFile, "the header is damaged: {cause}"))
}

fn members_by_name<'a>(header: &'a str, charge: &mut Charge) -> Result<Vec<Member<'a>>> {
    let mut members = Vec::new();
    json::for_each_member(header, charge, |name, value, charge| {
        charge.push(&mut members, (name, value))
    })
    .map_err(|error| error.context("the header"))?;
    members.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
    if let Some(pair) = members.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        bail!(
            InvalidFile,
            "there is more than one tensor {}",
            Quoted(&pair[0].0)
        );
    }
    Ok(members)
}

fn read_metadata(object: &str, collector: &mut Collector) -> Result<()> {
    if object == "null" {
        return Ok(());
    }
    json::for_each_member(
        object,
        &mut collector.model_charge.sibling(),
        |key, value, charge| {
            let key = collector.model_charge.copy(&key)?;
            let value = collector.model_charge.copy(&json::string(value, charge)?)?;
            collector.add_metadata(key, value)
        },
    )
}

impl Description {
    fn parse(text: &str) -> Result<Self> {
        ensure!(
            text.len() <= MAX_DESCRIPTION_BYTES,
            LimitExceeded,
            "its description of {} bytes is past the limit of {MAX_DESCRIPTION_BYTES}",
            text.len()
        );
        serde_json::from_str(text)
            .map_err(|cause| error!(InvalidFile, "its description is damaged: {cause}"))
    }

    /// Checks what it can of a tensor that is not wanted, and gives no entry for it.
    fn entry(self, name: &str, wanted: bool, data: &Section) -> Result<Option<Entry>> {
        let [start, end] = self.data_offsets;
        check_within(data.position, start.max(end), data.len)?;
        ensure!(
            start <= end,
            InvalidFile,
            "its offsets, {start} and {end}, run backwards"
        );
        let Some(&(dtype, _)) = DTYPES.iter().find(|(_, name)| *name == self.dtype) else {
            ensure!(
                !wanted,
                InvalidFile,
                "Tenside lacks its dtype {:?}; a name filter can leave it out",
                self.dtype
            );
            return Ok(None);
        };
        let shape = shape_from(self.shape.into_iter())?;
        let size = dtype
            .size_bytes(&shape)
            .map_err(|error| error!(InvalidFile, "{error}"))?;
        ensure!(
            end - start == size as u64,
            InvalidFile,
            "{dtype}{shape} takes {size} bytes, but its offsets are {start} and {end}"
        );
        let section = data.at(data.position + start);
        Ok(wanted.then(|| Entry::plain(name.into(), dtype, shape, section)))
    }
}

/// Checks that the tensors cover the data exactly, as the format requires.
fn check_layout(extents: &mut [Extent<'_>], data_len: u64) -> Result<()> {
    extents.sort_unstable();
    let mut covered = 0;
    let mut previous = "";
    for &Extent { start, end, name } in extents.iter() {
        ensure!(
            start >= covered,
            InvalidFile,
            "tensor {}: it overlaps the tensor {}",
            Quoted(name),
            Quoted(previous)
        );
        ensure!(
            start == covered,
            InvalidFile,
            "tensor {}: there is a hole of {} bytes before it",
            Quoted(name),
            start - covered
        );
        covered = end;
        previous = name;
    }
    ensure!(
        covered == data_len,
        InvalidFile,
        "there are {} trailing bytes after the last tensor",
        data_len - covered
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn covers(ranges: &[(u64, u64)], data_len: u64) -> bool {
        let extent = |&(start, end)| Extent {
            start,
            end,
            name: "w",
        };
        let mut extents: Vec<_> = ranges.iter().map(extent).collect();
        check_layout(&mut extents, data_len).is_ok()
    }

    #[test]
    fn an_empty_tensor_may_lie_between_others_but_not_inside_one() {
        assert!(covers(&[(4, 8), (8, 8), (4, 4), (0, 4), (0, 0)], 8));
        assert!(!covers(&[(0, 8), (4, 4)], 8));
    }

    #[test]
    fn every_byte_belongs_to_one_tensor() {
        assert!(covers(&[], 0));
        for ranges in [&[][..], &[(0, 4)], &[(4, 8)], &[(0, 8), (0, 8)]] {
            assert!(!covers(ranges, 8), "{ranges:?}");
        }
    }
}
