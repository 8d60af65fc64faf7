//! What the formats' writers share.

use std::io::{self, Write};

use tenside_core::error::{Error, Result, ensure, error};
use tenside_core::tensor::{DType, Kind, Shape};

use crate::{Charge, MAX_HEADER_BYTES, Quoted};

/// A tensor that is to be written.
pub struct Item {
    pub name: String,
    pub dtype: DType,
    pub shape: Shape,
}

impl Item {
    pub fn size_bytes(&self) -> u64 {
        self.dtype.bytes_for(self.shape.count()) as u64
    }
}

/// The header and the order of tensors that a format's writer has chosen. See [`crate::Outline`].
pub(crate) struct FileLayout {
    pub(crate) header: Vec<u8>,
    pub(crate) parts: Vec<(usize, usize)>,
}

/// Builds a header with `write`, padded to a multiple of `alignment`. A first call only measures
/// it, so that it is charged or refused before it is allocated.
pub(crate) fn padded_header(
    write: impl Fn(&mut dyn Write) -> io::Result<()>,
    alignment: usize,
    padding: u8,
    charge: &mut Charge,
) -> Result<Vec<u8>> {
    let failed = |cause| error!(Internal, "a header could not be laid out: {cause}");
    let mut counter = ByteCounter(0);
    write(&mut counter).map_err(failed)?;
    let len = counter.0.next_multiple_of(alignment);
    ensure!(
        len as u64 <= MAX_HEADER_BYTES,
        LimitExceeded,
        "a header of {len} bytes would be past the limit of {MAX_HEADER_BYTES}"
    );
    let mut header = Vec::new();
    charge.make_room(&mut header, len)?;
    write(&mut header).map_err(failed)?;
    header.resize(len, padding);
    Ok(header)
}

struct ByteCounter(usize);

impl Write for ByteCounter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) fn unsupported_dtype(format: &str, Item { name, dtype, .. }: &Item) -> Error {
    let other = match dtype.kind() {
        Kind::Block => "GGUF",
        Kind::String => "no format",
        _ => "safetensors",
    };
    error!(
        InvalidDtype,
        "{} is {dtype}, which {format} lacks; {other} has it",
        Quoted(name)
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use tenside_core::error::Reason;
    use tenside_core::memory::Budget;

    #[test]
    fn a_header_that_no_reader_would_take_is_refused_before_it_is_made() {
        let write = |out: &mut dyn Write| (0..100_001).try_for_each(|_| out.write_all(&[0; 1000]));
        let mut charge = Charge::new(&Budget::server(0));
        let refusal = padded_header(write, 8, 0, &mut charge).unwrap_err();
        assert_eq!(refusal.reason, Reason::LimitExceeded);
    }
}
