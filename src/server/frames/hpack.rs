//! Finds the `:authority` values in HPACK header blocks (RFC 7541).
//!
//! A full decoder would copy every field of every call, and would not say where a value lies. This
//! reader keeps only the sizes of the dynamic table's entries and which of them name the authority.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::ops::Range;

use httlib_huffman::DecoderSpeed;

const AUTHORITY: &str = ":authority";
/// HTTP/2's default, which the server keeps.
const MAX_TABLE_SIZE: usize = 4096;
/// The bytes that HPACK adds to an entry's size, beyond its name and value.
const ENTRY_OVERHEAD: usize = 32;
/// h2 takes no more bytes than this after an integer's prefix.
const MAX_INTEGER_BYTES: usize = 4;

/// The names in the static table, from index 1.
#[rustfmt::skip]
const STATIC_NAMES: [&str; 61] = [
    AUTHORITY, ":method", ":method", ":path", ":path", ":scheme", ":scheme", ":status", ":status",
    ":status", ":status", ":status", ":status", ":status", "accept-charset", "accept-encoding",
    "accept-language", "accept-ranges", "accept", "access-control-allow-origin", "age", "allow",
    "authorization", "cache-control", "content-disposition", "content-encoding", "content-language",
    "content-length", "content-location", "content-range", "content-type", "cookie", "date", "etag",
    "expect", "expires", "from", "host", "if-match", "if-modified-since", "if-none-match",
    "if-range", "if-unmodified-since", "last-modified", "link", "location", "max-forwards",
    "proxy-authenticate", "proxy-authorization", "range", "referer", "refresh", "retry-after",
    "server", "set-cookie", "strict-transport-security", "transfer-encoding", "user-agent", "vary",
    "via", "www-authenticate",
];

/// A header block that is not valid HPACK.
pub(super) struct Malformed;

#[derive(Clone, Copy)]
struct Name {
    len: usize,
    is_authority: bool,
}

impl Name {
    fn new(name: &[u8]) -> Self {
        Self {
            len: name.len(),
            is_authority: name == AUTHORITY.as_bytes(),
        }
    }
}

struct Entry {
    name: Name,
    size: usize,
}

/// Reads one connection's header blocks, in order.
pub(super) struct FieldReader {
    /// The dynamic table, newest entry first.
    entries: VecDeque<Entry>,
    size: usize,
    max_size: usize,
}

impl Default for FieldReader {
    fn default() -> Self {
        Self {
            entries: VecDeque::new(),
            size: 0,
            max_size: MAX_TABLE_SIZE,
        }
    }
}

impl FieldReader {
    /// Calls `found` for each literal authority, with its range in `block` and its decoded value.
    /// The range includes the string's length prefix.
    pub(super) fn find_authorities(
        &mut self,
        block: &[u8],
        mut found: impl FnMut(Range<usize>, &[u8]),
    ) -> Result<(), Malformed> {
        let mut input = block;
        while let Some(&first) = input.first() {
            let is_added_to_table = match first.leading_zeros() {
                // A whole field from a table.
                0 => {
                    read_integer(&mut input, 7)?;
                    continue;
                }
                1 => true,
                2 => {
                    self.resize(read_integer(&mut input, 5)?)?;
                    continue;
                }
                _ => false,
            };
            let prefix_bits = if is_added_to_table { 6 } else { 4 };
            let name = match read_integer(&mut input, prefix_bits)? {
                0 => Name::new(&read_string(&mut input)?.decode()?),
                index => self.name_at(index)?,
            };
            let start = block.len() - input.len();
            let value = read_string(&mut input)?;
            if !name.is_authority && !is_added_to_table {
                continue;
            }
            let value = value.decode()?;
            if name.is_authority {
                found(start..block.len() - input.len(), &value);
            }
            if is_added_to_table {
                self.insert(name, value.len());
            }
        }
        Ok(())
    }

    /// `index` counts from 1, through the static table and then the dynamic one.
    fn name_at(&self, index: usize) -> Result<Name, Malformed> {
        if let Some(name) = STATIC_NAMES.get(index - 1) {
            return Ok(Name::new(name.as_bytes()));
        }
        let entry = self.entries.get(index - 1 - STATIC_NAMES.len());
        entry.map(|entry| entry.name).ok_or(Malformed)
    }

    fn insert(&mut self, name: Name, value_len: usize) {
        let size = name.len + value_len + ENTRY_OVERHEAD;
        self.entries.push_front(Entry { name, size });
        self.size += size;
        self.evict();
    }

    fn resize(&mut self, max_size: usize) -> Result<(), Malformed> {
        if max_size > MAX_TABLE_SIZE {
            return Err(Malformed);
        }
        self.max_size = max_size;
        self.evict();
        Ok(())
    }

    fn evict(&mut self) {
        while self.size > self.max_size
            && let Some(oldest) = self.entries.pop_back()
        {
            self.size -= oldest.size;
        }
    }
}

struct EncodedString<'a> {
    bytes: &'a [u8],
    is_huffman: bool,
}

impl<'a> EncodedString<'a> {
    fn decode(&self) -> Result<Cow<'a, [u8]>, Malformed> {
        if !self.is_huffman {
            return Ok(Cow::Borrowed(self.bytes));
        }
        // The shortest code has five bits.
        let mut decoded = Vec::with_capacity(self.bytes.len() * 8 / 5);
        httlib_huffman::decode(self.bytes, &mut decoded, DecoderSpeed::FourBits)
            .map_err(|_| Malformed)?;
        Ok(Cow::Owned(decoded))
    }
}

fn read_string<'a>(input: &mut &'a [u8]) -> Result<EncodedString<'a>, Malformed> {
    let is_huffman = input.first().is_some_and(|first| first & 0x80 != 0);
    let len = read_integer(input, 7)?;
    let bytes = input.split_off(..len).ok_or(Malformed)?;
    Ok(EncodedString { bytes, is_huffman })
}

/// Reads an integer that starts in the low `prefix_bits` of the next byte.
fn read_integer(input: &mut &[u8], prefix_bits: u32) -> Result<usize, Malformed> {
    let mut next_byte = || input.split_off_first().map(|&byte| usize::from(byte));
    let full_prefix = (1 << prefix_bits) - 1;
    let mut value = next_byte().ok_or(Malformed)? & full_prefix;
    if value < full_prefix {
        return Ok(value);
    }
    for index in 0..MAX_INTEGER_BYTES {
        let byte = next_byte().ok_or(Malformed)?;
        value += (byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            return Ok(value);
        }
    }
    Err(Malformed)
}

/// Writes a string without Huffman coding.
pub(super) fn write_string(string: &[u8], out: &mut Vec<u8>) {
    const FULL_PREFIX: usize = 0x7f;
    out.push(string.len().min(FULL_PREFIX) as u8);
    if let Some(mut rest) = string.len().checked_sub(FULL_PREFIX) {
        while rest >= 0x80 {
            out.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        out.push(rest as u8);
    }
    out.extend_from_slice(string);
}
