//! Reads a model from files that exist only in memory.

use std::ffi::OsString;
use std::fs::File;
use std::io::{ErrorKind, Seek, Write};
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{MemfdFlags, memfd_create};
use tenside_core::error::{Reason, Result};
use tenside_core::memory::Budget;
use tenside_formats::{Charge, Model, Root, Section, file_error};

use super::expect_no_bug;

/// A larger tensor is left unread, as it would be under a memory limit.
const MAX_TENSOR_BYTES: usize = 1 << 20;
const MEMORY_LIMIT: u64 = 64 << 20;

/// Whatever path an index of shards names, it leads to one of these or nowhere. A name may start
/// with subfolders.
pub(super) struct Folder<'a>(pub(super) &'a [(&'a str, &'a [u8])]);

impl Root for Folder<'_> {
    fn open(&self, path: &Path) -> Result<Section> {
        let found = self.0.iter().find(|(name, _)| path == Path::new(name));
        let (_, bytes) = found.ok_or_else(|| file_error(ErrorKind::NotFound.into()))?;
        let mut file = File::from(memfd_create("sample", MemfdFlags::CLOEXEC).unwrap());
        file.write_all(bytes).and_then(|()| file.rewind()).unwrap();
        Section::local(file).map_err(file_error)
    }

    fn list(&self, path: &Path, _: &mut Charge) -> Result<Option<Vec<OsString>>> {
        let first_part = |(name, _): &(&str, &[u8])| {
            let rest = Path::new(name).strip_prefix(path).ok()?;
            rest.iter().next().map(OsString::from)
        };
        let mut names: Vec<_> = self.0.iter().filter_map(first_part).collect();
        names.sort_unstable();
        names.dedup();
        Ok((path.as_os_str().is_empty() || !names.is_empty()).then_some(names))
    }
}

/// Reads one of these named files, or with an empty path their folder, with a filter and without.
pub fn load(files: &[(&str, &[u8])], path: &str) {
    for include in [&[][..], &["*w?".into()]] {
        let budget = Budget::server(MEMORY_LIMIT);
        let outcome = read(&Folder(files), Path::new(path), include, &budget);
        assert_eq!(budget.used(), 0);
        if let Err(error) = &outcome {
            // Memory can always be read, so the fault is the file's.
            assert_ne!(error.reason, Reason::FileAccessFailed, "{error}");
        }
        expect_no_bug(outcome);
    }
}

fn read(folder: &Folder, path: &Path, include: &[String], budget: &Arc<Budget>) -> Result<()> {
    for entry in Model::open(folder, path, include, budget)?.entries {
        let size = entry.size_bytes();
        assert_eq!(entry.dtype.size_bytes(&entry.shape).ok(), Some(size));
        if let Some((file, start)) = entry.local_range() {
            assert!(start + size as u64 <= file.metadata().unwrap().len());
        }
        if size <= MAX_TENSOR_BYTES {
            entry.read_into(&mut vec![0; size], 1, || Ok(()))?;
        }
    }
    Ok(())
}
