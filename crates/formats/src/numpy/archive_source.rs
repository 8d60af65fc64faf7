//! The bytes of a zip archive. The zip crate has no limit on its memory, so this charges for what it
//! reads while it makes its list of members.

use std::io;
use std::ops::Range;

use parking_lot::Mutex;
use tenside_core::error::{Error, Result, ensure};

use crate::files::{Section, Source};
use crate::{Charge, MAX_HEADER_BYTES};

/// The most memory that the zip crate takes for a byte of the list of members. A member's 46 bytes
/// become about 200, in a table that doubles, and an extra field's 5 bytes become about 80.
pub(super) const MEMORY_PER_LIST_BYTE: usize = 20;

pub(super) struct ArchiveSource {
    file: Section,
    state: Mutex<State>,
}

struct State {
    /// The archive's entries keep this source, so the charge lasts as long as the list of members.
    charge: Charge,
    /// The bytes read so far for that list, or `None` once it is complete.
    list_bytes: Option<u64>,
    refusal: Option<Error>,
}

impl ArchiveSource {
    pub(super) fn new(file: Section, charge: Charge) -> Self {
        let state = State {
            charge,
            list_bytes: Some(0),
            refusal: None,
        };
        Self {
            file,
            state: Mutex::new(state),
        }
    }

    /// Stops charging for reads. Fails if a read was refused, even if the zip crate ignored that
    /// error.
    pub(super) fn finish_list(&self) -> Result<()> {
        let mut state = self.state.lock();
        state.list_bytes = None;
        state.refusal.take().map_or(Ok(()), Err)
    }
}

impl State {
    fn charge_for_list(&mut self, len: usize) -> Result<()> {
        let Some(list_bytes) = &mut self.list_bytes else {
            return Ok(());
        };
        *list_bytes += len as u64;
        check_list_size(*list_bytes)?;
        self.charge.add(MEMORY_PER_LIST_BYTE * len)
    }
}

pub(super) fn check_list_size(bytes: u64) -> Result<()> {
    ensure!(
        bytes <= MAX_HEADER_BYTES,
        LimitExceeded,
        "the zip archive's list of members is past the limit of {MAX_HEADER_BYTES} bytes"
    );
    Ok(())
}

impl Source for ArchiveSource {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let mut state = self.state.lock();
        if let Err(refusal) = state.charge_for_list(buffer.len()) {
            state.refusal = Some(refusal);
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        drop(state);
        self.file.source.read_at(buffer, offset)
    }

    fn will_read(&self, range: Range<u64>) {
        self.file.source.will_read(range);
    }
}
