//! The raw form of a BYTES tensor: each string is its length in four little-endian bytes, and then
//! its bytes.

use bytes::Bytes;
use tenside_core::error::{Result, ensure, error};

pub(super) const LENGTH_BYTES: usize = size_of::<u32>();

/// Reads exactly `count` strings, as slices of `raw`.
pub(crate) fn split_strings(raw: &Bytes, count: usize) -> Result<Vec<Bytes>> {
    ensure!(
        count <= raw.len() / LENGTH_BYTES,
        InvalidData,
        "{} bytes are too few for {count} strings, each of which starts with its length in four bytes",
        raw.len()
    );
    let mut strings = Vec::with_capacity(count);
    let mut rest = &raw[..];
    for index in 0..count {
        let split = (rest.split_first_chunk())
            .and_then(|(len, after)| after.split_at_checked(u32::from_le_bytes(*len) as usize));
        let (string, after) = split.ok_or_else(|| {
            error!(
                InvalidData,
                "the bytes end within string {index} of {count}; each starts with its length in four bytes"
            )
        })?;
        strings.push(raw.slice_ref(string));
        rest = after;
    }
    ensure!(
        rest.is_empty(),
        InvalidData,
        "{} bytes follow the last of the shape's {count} strings",
        rest.len()
    );
    Ok(strings)
}

pub(super) fn joined_len(strings: &[Bytes]) -> usize {
    let lens = strings.iter().map(|string| LENGTH_BYTES + string.len());
    lens.sum()
}

/// Gives `write` the raw form, a piece at a time. No tensor has a string of 4 GiB.
pub(crate) fn join_strings(strings: &[Bytes], mut write: impl FnMut(&[u8])) {
    for string in strings {
        write(&(string.len() as u32).to_le_bytes());
        write(string);
    }
}

#[cfg(test)]
mod tests {
    use tenside_core::error::Reason;

    use super::*;

    const RAW: Bytes = Bytes::from_static(b"\x02\0\0\0hi\0\0\0\0\x03\0\0\0\xff\0\0");

    #[test]
    fn strings_are_split_and_joined_again() {
        let strings = split_strings(&RAW, 3).unwrap();
        assert_eq!(strings, [&b"hi"[..], b"", b"\xff\0\0"]);
        let mut joined = Vec::new();
        join_strings(&strings, |piece| joined.extend_from_slice(piece));
        assert_eq!(joined, RAW);
        assert_eq!(joined_len(&strings), RAW.len());
    }

    #[test]
    fn any_other_length_or_count_is_refused() {
        let cut_short = (0..RAW.len()).map(|len| (RAW.slice(..len), 3));
        let miscounted = [0, 2, 4, usize::MAX].map(|count| (RAW, count));
        let too_long = (Bytes::from_static(b"\xff\xff\xff\xffa"), 1);
        for (raw, count) in cut_short.chain(miscounted).chain([too_long]) {
            let reason = split_strings(&raw, count).unwrap_err().reason;
            assert_eq!(reason, Reason::InvalidData, "{count} in {raw:?}");
        }
    }
}
