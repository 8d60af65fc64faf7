//! A store with a flipped byte or a truncated file is refused as damaged, or gives exactly what was written.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fastrand::Rng;

use super::simulated_disk::SimulatedDisk;
use super::*;
use crate::ErrorKind;
use crate::backend::SLOT_BYTE;
use crate::catalogue::Catalogue;
use crate::disk::{Access, Disk};
use crate::folder::{CATALOGUE, FORMAT, Folder, RESERVE};

const FOLDER: &str = "/store";

/// The files of a store as a crash leaves them, right after a commit.
struct Image {
    files: BTreeMap<PathBuf, Vec<u8>>,
    model: Model,
}

impl Image {
    fn new() -> Self {
        let disk = SimulatedDisk::new(0);
        let store = Store::open_on(disk.clone(), Path::new(FOLDER)).unwrap().0;
        for round in 0..4 {
            let blobs = [
                inline(&store, &noise(round, 3000)),
                file(&store, &noise(round, 5000)).unwrap(),
            ];
            let mut changes: Vec<_> = (0..60)
                .map(|index| put(&format!("{round} {index}"), &[]))
                .collect();
            changes.push(put(&format!("blobs {round}"), &blobs));
            store.commit(changes).unwrap();
        }
        let model = snapshot_contents(store.snapshot().unwrap()).unwrap();
        let mut files = BTreeMap::new();
        for name in disk
            .list(Path::new(FOLDER))
            .unwrap()
            .into_iter()
            .filter(|name| name != RESERVE)
        {
            let file = disk.open(name.as_ref(), Access::Read).unwrap();
            let mut bytes = vec![0; file.len().unwrap() as usize];
            file.read_at(0, &mut bytes).unwrap();
            files.insert(name.into(), bytes);
        }
        Self { files, model }
    }

    fn disk(&self) -> Arc<SimulatedDisk> {
        let disk = SimulatedDisk::new(0);
        disk.create_folder(Path::new(FOLDER)).unwrap();
        for (name, bytes) in &self.files {
            disk.open(name, Access::Create)
                .unwrap()
                .write_at(0, bytes)
                .unwrap();
        }
        disk
    }

    /// Whether the damage was refused. Damage that is not must have done no harm.
    fn check(&self, name: &Path, result: Result<Model>) -> bool {
        match result {
            Ok(found) => assert!(
                found == self.model,
                "damage to {name:?} changed the contents"
            ),
            Err(ref error) => {
                assert_eq!(error.kind, ErrorKind::Damaged, "{error}");
                assert!(
                    error.to_string().contains(name.to_str().unwrap()),
                    "{error}"
                );
                return true;
            }
        }
        false
    }

    fn flip(&self, disk: &SimulatedDisk, name: &Path, offset: usize, mask: u8) {
        let file = disk.open(name, Access::Write).unwrap();
        file.write_at(offset as u64, &[self.files[name][offset] ^ mask])
            .unwrap();
    }

    fn refuses(&self, name: &Path, damage: impl FnOnce(&SimulatedDisk)) -> bool {
        let disk = self.disk();
        damage(&disk);
        let opened = Store::open_on(disk, Path::new(FOLDER));
        self.check(
            name,
            opened.and_then(|(store, records)| contents(&store, &records)),
        )
    }

    /// Half of these are near the start of a page, where redb keeps its lengths and offsets.
    fn offset(&self, name: &Path, rng: &mut Rng) -> usize {
        let offset = rng.usize(..self.files[name].len());
        if rng.bool() {
            offset
        } else {
            offset / 4096 * 4096 + offset % 32
        }
    }
}

#[test]
fn damage_is_refused_or_harmless() {
    let image = Image::new();
    let mut rng = Rng::with_seed(0);
    let mut refused = 0;
    for _ in 0..1500 {
        let any = rng.choice(image.files.keys()).unwrap();
        let name = if rng.u8(..4) > 0 {
            Path::new(CATALOGUE)
        } else {
            any
        };
        let offset = image.offset(name, &mut rng);
        let was_refused = image.refuses(name, |disk| match rng.u8(..8) {
            0 => disk
                .open(name, Access::Write)
                .unwrap()
                .set_len(offset as u64)
                .unwrap(),
            1 => disk
                .open(name, Access::Write)
                .unwrap()
                .set_len(offset as u64 / 4096 * 4096)
                .unwrap(),
            _ => image.flip(disk, name, offset, rng.u8(1..)),
        });
        assert!(was_refused || name == Path::new(CATALOGUE));
        refused += (was_refused && name == Path::new(CATALOGUE)) as u32;
    }
    assert!(refused > 200, "{refused}");
}

#[test]
fn a_flipped_bit_neither_brings_back_an_older_commit_nor_changes_the_version() {
    let image = Image::new();
    let format_offsets = (0..image.files[Path::new(FORMAT)].len()).map(|offset| (FORMAT, offset));
    for (name, offset) in format_offsets.chain([(CATALOGUE, SLOT_BYTE)]) {
        for bit in 0..8 {
            assert!(image.refuses(name.as_ref(), |disk| image.flip(
                disk,
                name.as_ref(),
                offset,
                1 << bit
            )));
        }
    }
}

#[test]
fn damage_to_the_last_commit_is_not_taken_for_a_torn_write() {
    let image = Image::new();
    let name = Path::new(CATALOGUE);
    let blob = noise(3, 3000);
    let offset = image.files[name]
        .windows(blob.len())
        .position(|window| window == blob)
        .unwrap();
    assert!(image.refuses(name, |disk| image.flip(disk, name, offset, 1)));
}

#[test]
fn damage_after_the_open_reaches_no_snapshot() {
    let image = Image::new();
    let name = Path::new(CATALOGUE);
    let (_store, records) = Store::open_on(image.disk(), Path::new(FOLDER)).unwrap();
    let blobs = records.iter().flat_map(|(_, record)| &record.blobs);
    let files: HashMap<_, _> = blobs
        .filter_map(|blob| match blob {
            Blob::File(file) => Some((blob.id(), file.clone())),
            Blob::Inline(_) => None,
        })
        .collect();
    let mut rng = Rng::with_seed(1);
    let mut refused = 0;
    for _ in 0..1500 {
        // A store would read its records into redb's cache, where the damage does not reach them.
        let disk = image.disk();
        let folder = Folder::new(disk.clone(), Path::new(FOLDER)).unwrap();
        let mut catalogue = Catalogue::open(&folder).unwrap();
        drop(catalogue.view().unwrap());
        image.flip(&disk, name, image.offset(name, &mut rng), rng.u8(1..));
        let snapshot = Snapshot::new(catalogue.view().unwrap(), files.clone(), Arc::new(()));
        refused += image.check(name, snapshot_contents(snapshot)) as u32;
    }
    assert!(refused > 50, "{refused}");
}
