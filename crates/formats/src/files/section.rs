//! Readers that each have their own position, so that many can share one file.

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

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
