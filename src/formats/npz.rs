//! NumPy's .npz: a zip archive of .npy files, compressed or not.

use std::io::Read;

use bytemuck::pod_read_unaligned;
use zip::ZipArchive;
use zip::read::{ArchiveOffset, Config};
use zip::result::ZipError;

use super::entry::Place;
use super::model::Collector;
use super::section::Section;
use super::{MAX_HEADER_BYTES, file_error, npy};
use crate::error::{Error, Result, ensure, error};

pub(super) fn zip_error(cause: ZipError) -> Error {
    error!(
        InvalidFile,
        "the zip archive is damaged, cut short or of a kind that NumPy does not write: {cause}"
    )
}

/// The zip crate makes room for all that a 64-bit footer claims before it reads any of it, and a
/// refusal of that much memory would end the process. It may try any footer near the end.
fn check_footers(file: &Section) -> Result<()> {
    // A comment of up to 64 KiB may follow the records that lead to the footer.
    const TAIL_BYTES: u64 = 65 << 10;
    const LEAST_MEMBER_BYTES: u64 = 46;
    let number = |record: &[u8], at: usize| pod_read_unaligned::<u64>(&record[at..at + 8]);
    let mut tail = Vec::new();
    let end = file.at(file.len.saturating_sub(TAIL_BYTES));
    end.take(TAIL_BYTES)
        .read_to_end(&mut tail)
        .map_err(file_error)?;
    for locator in tail
        .windows(16)
        .filter(|bytes| bytes.starts_with(b"PK\x06\x07"))
    {
        let mut footer = [0; 40];
        let is_there = file.at(number(locator, 8)).read_exact(&mut footer).is_ok();
        if is_there && footer.starts_with(b"PK\x06\x06") {
            let (own_bytes, members) = (number(&footer, 4), number(&footer, 32));
            ensure!(
                members
                    .saturating_mul(LEAST_MEMBER_BYTES)
                    .saturating_add(own_bytes)
                    <= MAX_HEADER_BYTES,
                LimitExceeded,
                "the zip archive's list of members is past the limit of {MAX_HEADER_BYTES} bytes"
            );
        }
    }
    Ok(())
}

pub(super) fn read(file: Section, found: &mut Collector) -> Result<()> {
    check_footers(&file)?;
    // The file starts with the archive, so nothing needs to be looked for elsewhere than it says.
    let archive_offset = ArchiveOffset::Known(0);
    let archive = ZipArchive::with_config(Config { archive_offset }, file).map_err(zip_error)?;
    let names: Vec<_> = archive
        .file_names()
        .collect::<Result<_, _>>()
        .map_err(zip_error)?;
    ensure!(
        !names.iter().any(|name| name.ends_with(".pkl")),
        InvalidFile,
        "it is a PyTorch pickle, which could run code and is never read; convert it to safetensors"
    );
    let mut opened = archive.clone();
    for (member, name) in names.iter().enumerate() {
        let Some(name) = name.strip_suffix(".npy") else {
            continue;
        };
        found.add(name, |wanted| {
            if !wanted {
                return Ok(None);
            }
            let mut reader = opened.by_index(member).map_err(zip_error)?;
            let (len, archive) = (reader.size(), archive.clone());
            npy::entry(name, &mut reader, len, |header| Place::Zipped {
                archive,
                member,
                header,
            })
            .map(Some)
        })?;
    }
    let has_arrays = names.is_empty() || names.iter().any(|name| name.ends_with(".npy"));
    ensure!(
        has_arrays,
        InvalidFile,
        "it is a zip archive with no .npy file in it"
    );
    Ok(())
}
