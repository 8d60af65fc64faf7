//! The folders that the operator has opened to Load, Import and Save. No path or link leads out of
//! one.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use cap_std::fs::Dir;
use tenside_core::error::{Error, Result, bail, ensure, error};
use tenside_formats::{Charge, Root, Section, file_error};

use crate::proto::VolumeInfo;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Access {
    Read,
    Map,
    Write,
}

/// `NAME=PATH`, then `,rw` or `,mmap` if either is wanted.
#[derive(Clone, Debug)]
pub(crate) struct VolumeSpec {
    name: String,
    path: PathBuf,
    access: Access,
}

impl FromStr for VolumeSpec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some((name, rest)) = text
            .split_once('=')
            .filter(|(name, rest)| !name.is_empty() && !rest.is_empty())
        else {
            bail!(
                InvalidRequest,
                "a volume is NAME=PATH, NAME=PATH,rw or NAME=PATH,mmap"
            );
        };
        let split = |text| {
            let marks = [
                (",rw", Access::Write),
                (",mmap", Access::Map),
                (",ro", Access::Read),
            ];
            marks
                .into_iter()
                .find_map(|(mark, access)| Some((str::strip_suffix(text, mark)?, access)))
        };
        let (path, access) = split(rest).unwrap_or((rest, Access::Read));
        ensure!(
            split(path).is_none(),
            InvalidRequest,
            "a volume is rw or mmap, never both: a mapped file must not change"
        );
        Ok(Self {
            name: name.into(),
            path: path.into(),
            access,
        })
    }
}

pub(super) struct Volume {
    folder: Dir,
    access: Access,
}

pub(crate) struct Volumes(BTreeMap<String, Arc<Volume>>);

impl Volumes {
    pub(crate) fn open(specs: Vec<VolumeSpec>) -> Result<Self> {
        let mut volumes = BTreeMap::new();
        for VolumeSpec { name, path, access } in specs {
            let folder = Dir::open_ambient_dir(&path, cap_std::ambient_authority());
            let folder = folder.map_err(|cause| {
                error!(
                    FileAccessFailed,
                    "the volume {name:?} cannot open {path:?}: {cause}"
                )
            })?;
            ensure!(
                !volumes.contains_key(&name),
                InvalidRequest,
                "the volume {name:?} is given twice"
            );
            volumes.insert(name, Arc::new(Volume { folder, access }));
        }
        Ok(Self(volumes))
    }

    pub(super) fn find(&self, name: &str) -> Result<Arc<Volume>> {
        self.0.get(name).cloned().ok_or_else(|| {
            let names: Vec<_> = self.0.keys().collect();
            error!(
                VolumeNotFound,
                "there is no volume {name:?}; the server's --volume flags name {names:?}"
            )
        })
    }

    pub(crate) fn describe(&self) -> Vec<VolumeInfo> {
        let describe = |(name, volume): (&String, &Arc<Volume>)| VolumeInfo {
            name: name.clone(),
            writable: volume.access == Access::Write,
            mapped: volume.is_mapped(),
        };
        self.0.iter().map(describe).collect()
    }
}

fn volume_error(cause: io::Error) -> Error {
    // When cap-std refuses a path that leaves the folder, the error has no system error number.
    if cause.kind() == io::ErrorKind::PermissionDenied && cause.raw_os_error().is_none() {
        return error!(
            PathOutsideVolume,
            "the path, or a link on it, is absolute or leads out of the volume; for a Hugging Face cache, mount the cache's root, which holds `blobs`"
        );
    }
    file_error(cause)
}

/// The empty path is the volume itself.
fn or_here(path: &Path) -> &Path {
    if path.as_os_str().is_empty() {
        Path::new(".")
    } else {
        path
    }
}

impl Volume {
    pub(super) fn is_mapped(&self) -> bool {
        self.access == Access::Map
    }

    pub(super) fn check_writable(&self, name: &str) -> Result<()> {
        ensure!(
            self.access == Access::Write,
            VolumeReadOnly,
            "the volume {name:?} is not marked rw"
        );
        Ok(())
    }

    /// Opens a folder, creating it if it is missing.
    pub(super) fn folder_to_write(&self, path: &Path) -> Result<Dir> {
        let open = || self.folder.open_dir(or_here(path));
        let opened = open().or_else(|cause| match cause.kind() {
            io::ErrorKind::NotFound => self.folder.create_dir_all(path).and_then(|()| open()),
            _ => Err(cause),
        });
        opened.map_err(volume_error)
    }
}

impl Root for Volume {
    fn open(&self, path: &Path) -> Result<Section> {
        // Opening a pipe would wait for ever.
        let kind = self.folder.metadata(path).map_err(volume_error)?;
        ensure!(kind.is_file(), InvalidFile, "it is not a regular file");
        let file = self.folder.open(path).map_err(volume_error)?;
        Section::local(file.into_std()).map_err(file_error)
    }

    fn list(&self, path: &Path, charge: &mut Charge) -> Result<Option<Vec<OsString>>> {
        let path = or_here(path);
        if !self.folder.metadata(path).map_err(volume_error)?.is_dir() {
            return Ok(None);
        }
        let mut names = Vec::new();
        for entry in self.folder.read_dir(path).map_err(volume_error)? {
            let name = entry.map_err(volume_error)?.file_name();
            charge.add_allocation(name.capacity())?;
            charge.push(&mut names, name)?;
        }
        Ok(Some(names))
    }

    /// The result starts with `/`, which stands for the volume.
    fn follow_links(&self, path: &Path) -> Result<PathBuf> {
        let target = self.folder.canonicalize(or_here(path));
        Ok(Path::new("/").join(target.map_err(volume_error)?))
    }
}
