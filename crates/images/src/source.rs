//! The reader that the PNG and WebP libraries pull from: chosen pieces of a file, until a cancel.

use std::io::{self, BufRead, Read, Seek, SeekFrom};

use tenside_core::backend::Cancel;

/// How much is read between checks for a cancel.
const CHECK_INTERVAL: usize = 16 << 10;

/// Reads its pieces as one file.
pub struct Source<'a> {
    pieces: &'a [&'a [u8]],
    cancel: &'a Cancel,
    /// What may be read before the next check.
    window: &'a [u8],
    /// Where the window ends in the file.
    window_end: usize,
}

impl<'a> Source<'a> {
    pub fn new(pieces: &'a [&'a [u8]], cancel: &'a Cancel) -> Self {
        Self {
            pieces,
            cancel,
            window: &[],
            window_end: 0,
        }
    }

    #[cold]
    fn move_window(&mut self) -> io::Result<()> {
        self.cancel.check().map_err(io::Error::other)?;
        let mut offset = self.window_end;
        for piece in self.pieces {
            if offset < piece.len() {
                self.window = &piece[offset..piece.len().min(offset + CHECK_INTERVAL)];
                self.window_end += self.window.len();
                break;
            }
            offset -= piece.len();
        }
        Ok(())
    }
}

impl BufRead for Source<'_> {
    #[inline]
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.window.is_empty() {
            self.move_window()?;
        }
        Ok(self.window)
    }

    #[inline]
    fn consume(&mut self, len: usize) {
        self.window = &self.window[len..];
    }
}

impl Read for Source<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?;
        self.window.read(buffer)
    }
}

impl Seek for Source<'_> {
    fn seek(&mut self, from: SeekFrom) -> io::Result<u64> {
        let (base, offset) = match from {
            SeekFrom::Start(position) => (position as usize, 0),
            SeekFrom::Current(offset) => (self.window_end - self.window.len(), offset),
            SeekFrom::End(offset) => (self.pieces.iter().map(|piece| piece.len()).sum(), offset),
        };
        let position = base.checked_add_signed(offset as isize);
        self.window_end = position.ok_or(io::ErrorKind::InvalidInput)?;
        self.window = &[];
        Ok(self.window_end as u64)
    }
}
