//! NumPy's .npz: a zip archive of .npy files, compressed or not.

use zip::ZipArchive;
use zip::result::ZipError;

use super::entry::Place;
use super::model::Collector;
use super::npy;
use super::section::Section;
use crate::error::{Error, Result, ensure, error};

pub(super) fn zip_error(cause: ZipError) -> Error {
    error!(
        InvalidFile,
        "the zip archive is damaged, cut short or of a kind that NumPy does not write: {cause}"
    )
}

pub(super) fn read(file: Section, found: &mut Collector) -> Result<()> {
    let archive = ZipArchive::new(file).map_err(zip_error)?;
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
