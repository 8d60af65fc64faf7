//! Readers that each have their own position, so that many can share one file.

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;
use tenside_core::error::{Error, Result};

use crate::file_error;

/// One huge page.
pub(crate) const PIECE_BYTES: usize = 2 << 20;

/// A file's bytes, wherever the file is.
pub trait Source: Send + Sync {
    /// Reads some bytes from `offset` on. It reads none only at the end of the file.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;

    /// A hint that a range will be read, after the ranges of earlier hints.
    fn will_read(&self, _range: Range<u64>) {}

    /// The file, if it is on this machine.
    fn local_file(&self) -> Option<&File> {
        None
    }

    /// Whether the file has been written to since it was opened. For a file that a client serves,
    /// the client checks this itself.
    fn has_changed(&self) -> io::Result<bool> {
        Ok(false)
    }
}

struct LocalFile {
    file: File,
    when_opened: Metadata,
}

impl Source for LocalFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.file.read_at(buffer, offset)
    }

    fn local_file(&self) -> Option<&File> {
        Some(&self.file)
    }

    fn has_changed(&self) -> io::Result<bool> {
        let before = &self.when_opened;
        let now = self.file.metadata()?;
        Ok(now.len() != before.len() || now.modified()? != before.modified()?)
    }
}

#[derive(Clone)]
pub struct Section {
    pub(crate) source: Arc<dyn Source>,
    /// The length of the whole file when it was opened.
    pub(crate) len: u64,
    pub(crate) position: u64,
}

impl Section {
    pub fn new(source: Arc<dyn Source>, len: u64) -> Self {
        Self {
            source,
            len,
            position: 0,
        }
    }

    pub fn local(file: File) -> io::Result<Self> {
        let when_opened = file.metadata()?;
        let len = when_opened.len();
        Ok(Self::new(Arc::new(LocalFile { file, when_opened }), len))
    }

    pub(crate) fn at(&self, position: u64) -> Self {
        Self {
            position,
            ..self.clone()
        }
    }

    pub fn source(&self) -> &Arc<dyn Source> {
        &self.source
    }

    pub fn file_len(&self) -> u64 {
        self.len
    }

    /// Fills `buffer` from `offset` on, and stops if `check` fails between pieces. A file on this
    /// machine is read on several threads.
    pub fn read_into(
        &self,
        offset: u64,
        buffer: &mut [u8],
        threads: usize,
        check: impl Fn() -> Result<()> + Sync,
    ) -> Result<()> {
        if let Some(file) = self.source.local_file() {
            return read_in_parallel(file, offset, buffer, threads, check);
        }
        let mut reader = self.at(offset);
        buffer.chunks_mut(PIECE_BYTES).try_for_each(|piece| {
            check()?;
            reader.read_exact(piece).map_err(file_error)
        })
    }
}

/// Threads help because a new buffer's page faults take as long as the copy.
pub(crate) fn read_in_parallel(
    file: &File,
    start: u64,
    buffer: &mut [u8],
    threads: usize,
    check: impl Fn() -> Result<()> + Sync,
) -> Result<()> {
    let helpers = threads.min(buffer.len() / PIECE_BYTES).saturating_sub(1);
    let pieces = buffer.chunks_mut(PIECE_BYTES);
    let pieces = Mutex::new(pieces.zip((start..).step_by(PIECE_BYTES)));
    let work = || {
        std::iter::from_fn(|| pieces.lock().next()).try_for_each(|(piece, offset)| {
            check()?;
            file.read_exact_at(piece, offset).map_err(file_error)
        })
    };
    thread::scope(|scope| {
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
        let helpers: Vec<_> = (0..helpers).filter_map(spawn).collect();
        work()?;
        let mut outcomes = helpers.into_iter().map(|helper| helper.join());
        outcomes.try_for_each(|outcome| outcome.unwrap_or_else(|_| Err(Error::panicked())))
    })
}

impl Read for Section {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read_at(buffer, self.position)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Section {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(by) => self.len.checked_add_signed(by),
            SeekFrom::Current(by) => self.position.checked_add_signed(by),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
