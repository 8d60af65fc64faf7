//! NumPy's .npz: a zip archive of .npy files, compressed or not.

use std::io::Read;
use std::sync::Arc;

use bytemuck::pod_read_unaligned;
use tenside_core::error::{Error, Reason, Result, ensure};
use zip::ZipArchive;
use zip::read::{ArchiveOffset, Config};

use super::archive_source::{ArchiveSource, MEMORY_PER_LIST_BYTE, check_list_size};
use super::npy;
use crate::collector::Collector;
use crate::entry::Location;
use crate::files::Section;
use crate::{Charge, file_error, zip_error};

/// A member's record in the list of members, without its name, extra fields and comment.
const RECORD_BYTES: usize = 46;
const RECORD_MAGIC: &[u8] = b"PK\x01\x02";
/// The offsets in a record of the lengths of the name, the extra fields and the comment.
const RECORD_LENGTHS: [usize; 3] = [28, 30, 32];
const FIRST_MEMBER_MAGIC: &[u8] = b"PK\x03\x04";
/// For the tables and buffers with which one member at a time is inflated.
const INFLATE_BYTES: usize = 128 << 10;

pub(crate) fn read(file: Section, collector: &mut Collector) -> Result<()> {
    let archive = open(file, collector.model_charge.sibling())?;
    ensure!(
        !archive.file_names_raw().any(|name| name.ends_with(b".pkl")),
        InvalidFile,
        "it is a PyTorch pickle, which could run code and is never read; convert it to safetensors"
    );
    let mut opened = archive.clone();
    for (member, file_name) in archive.file_names().enumerate() {
        let file_name = file_name.map_err(zip_error)?;
        let size = archive.by_index_data(member).map_err(zip_error)?.size();
        let is_folder = file_name.ends_with('/') && size == 0;
        if is_folder {
            continue;
        }
        // As in NumPy, a member is an array if it starts as one does, whatever its name.
        let name = file_name.strip_suffix(".npy").unwrap_or(&file_name);
        collector.add(name, |wanted| {
            if !wanted {
                return Ok(None);
            }
            let mut reader = opened.by_index(member).map_err(zip_error)?;
            let location = |header| Location::Zipped {
                archive: archive.clone(),
                member,
                header,
            };
            let entry = npy::entry(name, &mut reader, size, location).map_err(suggest_filter)?;
            Ok(Some(entry))
        })?;
    }
    Ok(())
}

fn suggest_filter(mut error: Error) -> Error {
    if error.reason == Reason::InvalidFile {
        error.message += "; a name filter can leave this member out";
    }
    error
}

fn open(file: Section, mut charge: Charge) -> Result<ZipArchive<Section>> {
    charge.add(INFLATE_BYTES)?;
    // The zip crate allocates for all that a footer claims before it reads any of it, and a failed
    // allocation would abort the process. That memory stays untouched until charged reads fill it,
    // so here it is enough to check that the budget has room.
    let claimed_bytes = claimed_list_size(&file, &mut charge.sibling())?;
    charge
        .sibling()
        .add(MEMORY_PER_LIST_BYTE * claimed_bytes as usize)?;

    let source = Arc::new(ArchiveSource::new(file.clone(), charge));
    let charged = Section::new(source.clone(), file.len);
    // The archive starts at byte 0, so the zip crate need not search for it.
    let archive_offset = ArchiveOffset::Known(0);
    let archive = ZipArchive::with_config(Config { archive_offset }, charged);
    source.finish_list()?;
    let archive = archive.map_err(zip_error)?;
    check_every_member_is_listed(&archive, &file)?;
    Ok(archive)
}

/// The largest list of members that any zip64 footer near the end claims. The zip crate may try
/// each footer.
fn claimed_list_size(file: &Section, charge: &mut Charge) -> Result<u64> {
    // A comment of up to 64 KiB may follow the records that lead to the footer.
    const TAIL_BYTES: u64 = 65 << 10;
    let number = |record: &[u8], at: usize| pod_read_unaligned::<u64>(&record[at..at + 8]);
    let tail_len = TAIL_BYTES.min(file.len);
    let mut tail = charge.zeros(tail_len as usize)?;
    file.at(file.len - tail_len)
        .read_exact(&mut tail)
        .map_err(file_error)?;
    let locators = tail
        .windows(16)
        .filter(|bytes| bytes.starts_with(b"PK\x06\x07"));
    let mut largest = 0;
    for locator in locators {
        let mut footer = [0; 40];
        let is_there = file.at(number(locator, 8)).read_exact(&mut footer).is_ok();
        if is_there && footer.starts_with(b"PK\x06\x06") {
            let footer_bytes = number(&footer, 4);
            let record_bytes = number(&footer, 32).saturating_mul(RECORD_BYTES as u64);
            largest = largest.max(record_bytes.saturating_add(footer_bytes));
        }
    }
    check_list_size(largest)?;
    Ok(largest)
}

/// Refuses members that the zip crate would skip silently: it keeps one member of each name, and
/// stops at the count that the footer gives.
fn check_every_member_is_listed(archive: &ZipArchive<Section>, file: &Section) -> Result<()> {
    ensure!(
        !archive.has_duplicate_names(),
        InvalidFile,
        "the zip archive has more than one member of the same name"
    );
    let has_magic = |offset: u64, magic: &[u8]| -> Result<bool> {
        let mut found = [0; 4];
        file.at(offset).read_exact(&mut found).map_err(file_error)?;
        Ok(found == magic)
    };
    let has_more = match archive.len().checked_sub(1) {
        None => has_magic(0, FIRST_MEMBER_MAGIC)?,
        Some(last) => {
            let last = archive.by_index_data(last).map_err(zip_error)?;
            let mut reader = file.at(last.central_header_start());
            let mut record = [0; RECORD_BYTES];
            reader.read_exact(&mut record).map_err(file_error)?;
            let length = |at: usize| u64::from(u16::from_le_bytes([record[at], record[at + 1]]));
            let rest: u64 = RECORD_LENGTHS.into_iter().map(length).sum();
            has_magic(reader.position + rest, RECORD_MAGIC)?
        }
    };
    ensure!(
        !has_more,
        InvalidFile,
        "the zip archive is damaged: it has more members than the {} that its footer counts",
        archive.len()
    );
    Ok(())
}
