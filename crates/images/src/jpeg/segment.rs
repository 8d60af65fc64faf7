//! Splits a JPEG file into its marked segments.

pub const BASELINE: u8 = 0xc0;
pub const EXTENDED: u8 = 0xc1;
pub const PROGRESSIVE: u8 = 0xc2;
pub const END_OF_IMAGE: u8 = 0xd9;
pub const START_OF_SCAN: u8 = 0xda;
pub const RESTART_INTERVAL: u8 = 0xdd;
pub const APP1: u8 = 0xe1;

pub struct Segment<'a> {
    pub marker: u8,
    /// From the marker's 0xFF to the end of the content.
    pub bytes: &'a [u8],
    pub follows_stray_bytes: bool,
}

impl<'a> Segment<'a> {
    /// Takes the next segment from the start of `rest`, or gives `None` if the picture ends first.
    pub fn take(rest: &mut &'a [u8]) -> Option<Self> {
        let start = find_marker(rest)?;
        let [_, marker, high, low] = *rest[start..].first_chunk()?;
        if marker == END_OF_IMAGE {
            return None;
        }
        let end = start + 2 + usize::from(u16::from_be_bytes([high, low]).max(2));
        let bytes = &rest.split_off(..end)?[start..];
        Some(Self {
            marker,
            bytes,
            follows_stray_bytes: start > 0,
        })
    }

    pub fn content(&self) -> &'a [u8] {
        &self.bytes[4..]
    }
}

/// Where the next segment or the end marker starts. Restart markers and the like are passed over.
pub fn find_marker(bytes: &[u8]) -> Option<usize> {
    let is_marker = |&at: &usize| matches!(bytes.get(at + 1), Some(0x02..=0xcf | 0xd9..=0xfe));
    memchr::memchr_iter(0xff, bytes).find(is_marker)
}
