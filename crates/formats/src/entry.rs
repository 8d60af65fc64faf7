//! One tensor in a file, and how to read its bytes.

use std::fs::File;
use std::io::{self, Read};

use tenside_core::error::{Error, Result, ensure};
use tenside_core::tensor::{DType, Shape};
use zip::ZipArchive;

use crate::files::{PIECE_BYTES, Section, read_in_parallel};
use crate::{file_error, zip_error};

pub struct Entry {
    pub name: String,
    pub dtype: DType,
    pub shape: Shape,
    /// Whether the bytes are those of the tensor with its axes reversed, as in Fortran.
    pub column_major: bool,
    pub(crate) big_endian: bool,
    pub(crate) location: Location,
}

pub(crate) enum Location {
    /// From the section's position on.
    Plain(Section),
    /// In a member of an archive, after a header of this many bytes.
    Zipped {
        archive: ZipArchive<Section>,
        member: usize,
        header: u64,
    },
}

impl Entry {
    /// A row-major, little-endian tensor from the section's position on.
    pub(crate) fn plain(name: String, dtype: DType, shape: Shape, section: Section) -> Self {
        Self {
            name,
            dtype,
            shape,
            column_major: false,
            big_endian: false,
            location: Location::Plain(section),
        }
    }

    pub fn size_bytes(&self) -> usize {
        self.dtype.bytes_for(self.shape.count())
    }

    /// The shape whose row-major order the bytes follow.
    pub fn stored_shape(&self) -> Result<Shape> {
        match self.column_major {
            true => Shape::new(self.shape.iter().rev().copied()),
            false => Ok(self.shape.clone()),
        }
    }

    /// The file and the offset at which the bytes lie, if they are on this machine and need no
    /// decoding.
    pub fn local_range(&self) -> Option<(&File, u64)> {
        match &self.location {
            Location::Plain(section) if !self.big_endian => {
                Some((section.source.local_file()?, section.position))
            }
            _ => None,
        }
    }

    /// Hints that this tensor will be read, so that a remote file can send it ahead.
    pub fn prefetch(&self) -> Result<()> {
        match &self.location {
            Location::Plain(section) => {
                let end = section.position + self.size_bytes() as u64;
                section.source.will_read(section.position..end);
            }
            Location::Zipped {
                archive, member, ..
            } => {
                let mut archive = archive.clone();
                let raw = archive.by_index_raw(*member).map_err(zip_error)?;
                let start = raw.data_start().unwrap_or(raw.header_start());
                let end = start.saturating_add(raw.compressed_size());
                drop(raw);
                archive.into_inner().source.will_read(start..end);
            }
        }
        Ok(())
    }

    /// Reads all of the tensor's bytes as little-endian, and stops if `check` fails between pieces.
    /// Bytes that need no decoding are read on several threads.
    pub fn read_into(
        &self,
        buffer: &mut [u8],
        threads: usize,
        check: impl Fn() -> Result<()> + Sync,
    ) -> Result<()> {
        let Some((file, start)) = self.local_range() else {
            let mut pieces = buffer.chunks_mut(PIECE_BYTES);
            return self.read(|elements| {
                pieces.try_for_each(|piece| check().and_then(|()| elements.fill(piece)))
            });
        };
        let outcome = read_in_parallel(file, start, buffer, threads, check);
        outcome.map_err(|error| self.name_in_error(error))
    }

    fn name_in_error(&self, error: Error) -> Error {
        error.context(format!("tensor {:?}", self.name))
    }

    /// Passes `use_bytes` a reader of the tensor's little-endian bytes. It must read all of them.
    pub fn read(&self, use_bytes: impl FnOnce(&mut Elements<'_>) -> Result<()>) -> Result<()> {
        let swapped = Some(self.dtype.block_bytes()).filter(|_| self.big_endian);
        let outcome = match &self.location {
            Location::Plain(section) => use_bytes(&mut Elements {
                reader: &mut section.clone(),
                swapped,
            }),
            Location::Zipped {
                archive,
                member,
                header,
            } => (|| {
                let mut archive = archive.clone();
                let mut member = archive.by_index(*member).map_err(zip_error)?;
                io::copy(&mut member.by_ref().take(*header), &mut io::sink())
                    .map_err(file_error)?;
                use_bytes(&mut Elements {
                    reader: &mut member,
                    swapped,
                })?;
                // The member's checksum is tested at its end.
                let more = member.read(&mut [0]).map_err(file_error)?;
                ensure!(
                    more == 0,
                    InvalidFile,
                    "it has more bytes than its shape calls for"
                );
                Ok(())
            })(),
        };
        outcome.map_err(|error| self.name_in_error(error))
    }
}

pub struct Elements<'a> {
    reader: &'a mut dyn Read,
    /// The element size, if the bytes of each element must be reversed.
    swapped: Option<usize>,
}

impl Elements<'_> {
    /// Reads the next bytes. The buffer's length must be a multiple of 8, except in the last call.
    pub fn fill(&mut self, buffer: &mut [u8]) -> Result<()> {
        self.reader.read_exact(buffer).map_err(file_error)?;
        if let Some(size) = self.swapped {
            buffer.chunks_exact_mut(size).for_each(<[u8]>::reverse);
        }
        Ok(())
    }
}

/// Refuses a tensor whose bytes would pass the end of its file.
pub(crate) fn check_within(start: u64, size: u64, file_len: u64) -> Result<()> {
    let end = u128::from(start) + u128::from(size);
    ensure!(
        end <= file_len.into(),
        InvalidFile,
        "it ends at byte {end}, but the file is cut short at {file_len}"
    );
    Ok(())
}
