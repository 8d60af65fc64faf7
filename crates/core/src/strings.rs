//! How a tensor of strings lies in its buffer.
//!
//! The buffer starts with a span of eight bytes for each string, which says where in the buffer its
//! bytes are. A layout counts in spans, so a view of strings is like any other view. The strings' bytes
//! follow. The last eight bytes hold the length of the longest string, which bounds a kernel's cost.

use std::ops::Range;

use crate::error::{Result, ensure};
use crate::kernel::Walk;
use crate::tensor::Layout;

pub const SPAN_BYTES: usize = 8;
/// A span has a `u32` start and a `u32` length.
pub const MAX_BUFFER_BYTES: usize = u32::MAX as usize;

/// The size of a buffer for `count` strings with `total_len` bytes in all.
pub fn buffer_len(count: usize, total_len: usize) -> Result<usize> {
    let words = count.saturating_add(total_len.div_ceil(SPAN_BYTES));
    let len = words.saturating_add(1).saturating_mul(SPAN_BYTES);
    ensure!(
        len <= MAX_BUFFER_BYTES,
        LimitExceeded,
        "these strings would take {len} bytes, past the limit of {MAX_BUFFER_BYTES} for one tensor"
    );
    Ok(len)
}

/// The length of the longest string in a buffer.
pub fn longest_len(buffer: &[u8]) -> usize {
    buffer
        .last_chunk()
        .map_or(0, |&word| u64::from_le_bytes(word) as usize)
}

/// Reads a view's strings by their row-major index.
#[derive(Clone)]
pub struct Strings<'a> {
    spans: &'a [[u8; SPAN_BYTES]],
    walk: Walk,
    count: usize,
    buffer: &'a [u8],
}

impl<'a> Strings<'a> {
    pub fn new(buffer: &'a [u8], layout: &Layout) -> Self {
        Self::with_spans(buffer, buffer, layout)
    }

    /// The layout is a view of `spans`, which have been copied out of `buffer`.
    pub fn with_spans(buffer: &'a [u8], spans: &'a [u8], layout: &Layout) -> Self {
        Self {
            spans: spans.as_chunks().0,
            walk: Walk::new(layout),
            count: layout.count(),
            buffer,
        }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// Where a string lies in the buffer.
    #[inline]
    pub fn range(&self, index: usize) -> Range<usize> {
        let span = u64::from_le_bytes(self.spans[self.walk.position(index)]);
        let start = span as u32 as usize;
        start..start + (span >> 32) as usize
    }

    #[inline]
    pub fn get(&self, index: usize) -> &'a [u8] {
        &self.buffer[self.range(index)]
    }

    /// Refuses a string that is not UTF-8.
    pub fn text(&self, index: usize) -> Result<&'a str> {
        str::from_utf8(self.get(index)).map_err(|cause| {
            let place = cause.valid_up_to();
            crate::error!(InvalidData, "byte {place} is not valid UTF-8")
        })
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &'a [u8]> + Clone {
        (0..self.count).map(|index| self.get(index))
    }
}

/// Fills a buffer whose size came from [`buffer_len`].
pub struct StringsWriter<'a> {
    buffer: &'a mut [u8],
    /// Where the next string's bytes go.
    end: usize,
    longest: usize,
}

impl<'a> StringsWriter<'a> {
    pub fn new(buffer: &'a mut [u8], count: usize) -> Self {
        Self {
            buffer,
            end: count * SPAN_BYTES,
            longest: 0,
        }
    }

    /// Gives the space for the string at this position. Each position gets one string.
    #[inline]
    pub fn place(&mut self, position: usize, len: usize) -> &mut [u8] {
        let start = self.end;
        let span = start as u64 | (len as u64) << 32;
        self.buffer.as_chunks_mut().0[position] = span.to_le_bytes();
        self.end += len;
        self.longest = self.longest.max(len);
        &mut self.buffer[start..self.end]
    }

    pub fn finish(self) {
        let (gap, last) = self.buffer[self.end..]
            .split_last_chunk_mut()
            .expect("the buffer has room for the longest length");
        gap.fill(0);
        *last = (self.longest as u64).to_le_bytes();
    }
}

/// The size of the buffer that [`write_all`] fills.
pub fn len_for<S: AsRef<[u8]>>(strings: &[S]) -> Result<usize> {
    let lens = strings.iter().map(|string| string.as_ref().len());
    buffer_len(strings.len(), lens.fold(0, usize::saturating_add))
}

pub fn write_all<S: AsRef<[u8]>>(strings: &[S], buffer: &mut [u8]) {
    let mut writer = StringsWriter::new(buffer, strings.len());
    for (position, string) in strings.iter().map(S::as_ref).enumerate() {
        writer.place(position, string.len()).copy_from_slice(string);
    }
    writer.finish();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Reason;
    use crate::tensor::Shape;

    #[test]
    fn strings_are_read_back_through_any_view_and_no_old_byte_stays() {
        let all = ["", "één", "two", "a longer one"];
        let mut buffer = vec![0xFF; len_for(&all).unwrap()];
        write_all(&all, &mut buffer);
        assert!(!buffer.contains(&0xFF));
        assert_eq!(longest_len(&buffer), 12);
        let columns = Layout::contiguous(Shape::new([2, 2]).unwrap()).swap(0, 1);
        let strings = Strings::new(&buffer, &columns);
        let texts: Vec<_> = (0..4).map(|index| strings.text(index).unwrap()).collect();
        assert_eq!(texts, ["", "two", "één", "a longer one"]);
    }

    #[test]
    fn a_tensor_whose_spans_would_not_fit_in_32_bits_is_refused() {
        for (count, total_len) in [(1, 1 << 32), (1 << 29, 0), (usize::MAX, usize::MAX)] {
            let refusal = buffer_len(count, total_len).unwrap_err();
            assert_eq!(refusal.reason, Reason::LimitExceeded);
        }
    }
}
