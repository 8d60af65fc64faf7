//! A folder in memory that knows what has been synced, and that can fill up, fail and lose power.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;
use parking_lot::{Mutex, MutexGuard};

use crate::disk::{Access, Disk, DiskFile, FolderLock};

const PAGE: u64 = 4096;
/// A write is torn only between sectors.
const SECTOR: u64 = 512;

/// A sparse file. A page that is `None` takes room and holds zeros.
#[derive(Clone, Default)]
struct Content {
    len: u64,
    pages: BTreeMap<u64, Option<Arc<[u8; PAGE as usize]>>>,
}

/// Splits a range at each multiple of `unit`.
fn split(range: Range<u64>, unit: u64) -> impl Iterator<Item = Range<u64>> {
    (range.start / unit..range.end.div_ceil(unit))
        .map(move |index| (index * unit).max(range.start)..((index + 1) * unit).min(range.end))
}

fn relative(range: &Range<u64>, origin: u64) -> Range<usize> {
    (range.start - origin) as usize..(range.end - origin) as usize
}

impl Content {
    fn write(&mut self, offset: u64, bytes: &[u8]) {
        for part in split(offset..offset + bytes.len() as u64, PAGE) {
            let index = part.start / PAGE;
            let page = self
                .pages
                .entry(index)
                .or_default()
                .get_or_insert_with(|| Arc::new([0; _]));
            Arc::make_mut(page)[relative(&part, index * PAGE)]
                .copy_from_slice(&bytes[relative(&part, offset)]);
            self.len = self.len.max(part.end);
        }
    }

    fn apply(&mut self, change: &FileChange) {
        match *change {
            FileChange::Write(offset, ref bytes) => self.write(offset, bytes),
            FileChange::SetLen(len) => {
                self.pages.split_off(&len.div_ceil(PAGE));
                if let Some(Some(page)) = self.pages.get_mut(&(len / PAGE)) {
                    Arc::make_mut(page)[(len % PAGE) as usize..].fill(0);
                }
                self.len = len;
            }
            FileChange::Allocate(ref range) => {
                for part in split(range.clone(), PAGE) {
                    self.pages.entry(part.start / PAGE).or_default();
                }
                self.len = self.len.max(range.end);
            }
        }
    }

    /// Applies a change wholly, in part, or not at all.
    fn apply_by_chance(&mut self, change: &FileChange, rng: &mut Rng) {
        match (rng.u8(..4), change) {
            (0, _) => {}
            (1, FileChange::Write(offset, bytes)) => {
                for part in
                    split(*offset..offset + bytes.len() as u64, SECTOR).filter(|_| rng.bool())
                {
                    self.write(part.start, &bytes[relative(&part, *offset)]);
                }
            }
            _ => self.apply(change),
        }
    }
}

enum FileChange {
    Write(u64, Vec<u8>),
    SetLen(u64),
    Allocate(Range<u64>),
}

#[derive(Default)]
struct Inode {
    cached: Content,
    durable: Content,
    unsynced: Vec<FileChange>,
}

/// Takes a name away, gives a name to an inode, or does both at once.
struct EntryChange {
    remove: Option<OsString>,
    add: Option<(OsString, usize)>,
}

impl EntryChange {
    fn apply(&self, entries: &mut BTreeMap<OsString, usize>) {
        entries.retain(|name, _| Some(name) != self.remove.as_ref());
        entries.extend(self.add.clone());
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Fault {
    #[default]
    None,
    /// One write or sync fails.
    Once,
    /// Every write and sync fails.
    Writes,
    /// A third of all calls fail, reads included.
    Flaky,
    /// The process is gone: no call has any effect.
    Dead,
    ReadOnly,
}

#[derive(Default)]
pub struct Machine {
    rng: Rng,
    exists: bool,
    inodes: Vec<Inode>,
    entries: BTreeMap<OsString, usize>,
    durable_entries: BTreeMap<OsString, usize>,
    unsynced_entries: Vec<EntryChange>,
    fault: Fault,
    /// So many writes and syncs succeed before the fault begins.
    delay: u32,
    capacity: Option<u64>,
    pub max_file_len: Option<u64>,
    pub syncs: u32,
    pub bytes_read: u64,
}

impl Machine {
    pub fn inject(&mut self, fault: Fault, delay: u32) {
        self.fault = fault;
        self.delay = delay;
    }

    pub fn recover(&mut self) {
        self.fault = Fault::None;
        self.capacity = None;
    }

    pub fn used_bytes(&self) -> u64 {
        self.entries
            .values()
            .map(|&inode| self.inodes[inode].cached.pages.len() as u64 * PAGE)
            .sum()
    }

    pub fn leave_room(&mut self, bytes: u64) {
        self.capacity = Some(self.used_bytes() + bytes);
    }

    pub fn blob_count(&self) -> usize {
        self.entries
            .keys()
            .filter(|name| name.as_encoded_bytes().ends_with(b".blob"))
            .count()
    }

    /// Keeps a random part of all that was not synced.
    pub fn cut_power(&mut self) {
        for change in std::mem::take(&mut self.unsynced_entries) {
            if self.rng.bool() {
                change.apply(&mut self.durable_entries);
            }
        }
        self.entries = self.durable_entries.clone();
        for inode in &mut self.inodes {
            for change in std::mem::take(&mut inode.unsynced) {
                inode.durable.apply_by_chance(&change, &mut self.rng);
            }
            inode.cached = inode.durable.clone();
        }
    }

    fn active_fault(&self) -> Fault {
        if self.delay == 0 {
            self.fault
        } else {
            Fault::None
        }
    }

    fn check_read(&mut self) -> io::Result<()> {
        match self.active_fault() {
            Fault::Dead => Err(io::Error::other("injected")),
            Fault::Flaky if self.rng.u8(..3) == 0 => Err(io::Error::other("injected")),
            _ => Ok(()),
        }
    }

    fn check_write(&mut self) -> io::Result<()> {
        let result = match self.active_fault() {
            Fault::Once => {
                self.fault = Fault::None;
                Err(io::Error::other("injected"))
            }
            Fault::Writes => Err(io::Error::other("injected")),
            Fault::ReadOnly => Err(ErrorKind::ReadOnlyFilesystem.into()),
            _ => self.check_read(),
        };
        self.delay = self.delay.saturating_sub(1);
        result
    }

    /// Whether a call that failed takes effect all the same.
    fn takes_effect(&mut self, fault: Fault) -> bool {
        !matches!(fault, Fault::Dead | Fault::ReadOnly) && self.rng.bool()
    }

    fn change_entries(&mut self, change: EntryChange) {
        change.apply(&mut self.entries);
        self.unsynced_entries.push(change);
    }

    fn change_file(&mut self, inode: usize, change: FileChange) -> io::Result<()> {
        let fault = self.active_fault();
        let result = self.check_write();
        if result.is_err() && !self.takes_effect(fault) {
            return result;
        }
        let range = match &change {
            FileChange::Write(offset, bytes) => *offset..offset + bytes.len() as u64,
            FileChange::Allocate(range) => range.clone(),
            FileChange::SetLen(len) => len / PAGE * PAGE..len / PAGE * PAGE,
        };
        if self.max_file_len.is_some_and(|max| range.end > max) {
            return Err(ErrorKind::FileTooLarge.into());
        }
        if let Some(capacity) = self.capacity {
            let pages = &self.inodes[inode].cached.pages;
            let holes = split(range, PAGE).filter(|part| !pages.contains_key(&(part.start / PAGE)));
            if holes.count() as u64 * PAGE > capacity.saturating_sub(self.used_bytes()) {
                return Err(ErrorKind::StorageFull.into());
            }
        }
        self.inodes[inode].cached.apply(&change);
        self.inodes[inode].unsynced.push(change);
        result
    }
}

#[derive(Clone)]
pub struct SimulatedDisk(Arc<Mutex<Machine>>);

impl SimulatedDisk {
    pub fn new(seed: u64) -> Arc<Self> {
        Arc::new(Self(Arc::new(Mutex::new(Machine {
            rng: Rng::with_seed(seed),
            ..Machine::default()
        }))))
    }

    pub fn machine(&self) -> MutexGuard<'_, Machine> {
        self.0.lock()
    }
}

fn name(path: &Path) -> OsString {
    path.file_name().unwrap().into()
}

impl Disk for SimulatedDisk {
    fn create_folder(&self, _: &Path) -> io::Result<()> {
        self.machine().check_write()?;
        self.machine().exists = true;
        Ok(())
    }

    fn lock_folder(&self, _: &Path) -> io::Result<FolderLock> {
        if self.machine().exists {
            Ok(Box::new(()))
        } else {
            Err(ErrorKind::NotFound.into())
        }
    }

    fn sync_folder(&self, _: &Path) -> io::Result<()> {
        let machine = &mut *self.machine();
        machine.syncs += 1;
        let fault = machine.active_fault();
        let result = machine.check_write();
        if result.is_ok() || machine.takes_effect(fault) {
            machine.unsynced_entries.clear();
            machine.durable_entries = machine.entries.clone();
        }
        result
    }

    fn list(&self, _: &Path) -> io::Result<Vec<OsString>> {
        self.machine().check_read()?;
        Ok(self.machine().entries.keys().cloned().collect())
    }

    fn open(&self, path: &Path, access: Access) -> io::Result<Arc<dyn DiskFile>> {
        let machine = &mut *self.machine();
        if access == Access::Read {
            machine.check_read()?
        } else {
            machine.check_write()?
        }
        if access == Access::Create && !machine.entries.contains_key(&name(path)) {
            machine.change_entries(EntryChange {
                remove: None,
                add: Some((name(path), machine.inodes.len())),
            });
            machine.inodes.push(Inode::default());
        }
        let inode = *machine
            .entries
            .get(&name(path))
            .ok_or(ErrorKind::NotFound)?;
        Ok(Arc::new(SimulatedFile {
            disk: self.clone(),
            inode,
            writable: access != Access::Read,
        }))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let machine = &mut *self.machine();
        let fault = machine.active_fault();
        let result = machine.check_write();
        if result.is_ok() || machine.takes_effect(fault) {
            let inode = *machine
                .entries
                .get(&name(from))
                .ok_or(ErrorKind::NotFound)?;
            machine.change_entries(EntryChange {
                remove: Some(name(from)),
                add: Some((name(to), inode)),
            });
        }
        result
    }

    /// This runs on a background thread. It draws no random number and counts as no write, so that a seed repeats.
    fn remove(&self, path: &Path) -> io::Result<()> {
        let machine = &mut *self.machine();
        if matches!(machine.active_fault(), Fault::Dead | Fault::ReadOnly) {
            return Err(io::Error::other("injected"));
        }
        machine.change_entries(EntryChange {
            remove: Some(name(path)),
            add: None,
        });
        Ok(())
    }
}

struct SimulatedFile {
    disk: SimulatedDisk,
    inode: usize,
    writable: bool,
}

impl SimulatedFile {
    fn change(&self, change: FileChange) -> io::Result<()> {
        if !self.writable {
            return Err(ErrorKind::PermissionDenied.into());
        }
        self.disk.machine().change_file(self.inode, change)
    }
}

impl DiskFile for SimulatedFile {
    fn len(&self) -> io::Result<u64> {
        Ok(self.disk.machine().inodes[self.inode].cached.len)
    }

    fn allocated_bytes(&self) -> io::Result<u64> {
        Ok(self.disk.machine().inodes[self.inode].cached.pages.len() as u64 * PAGE)
    }

    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let machine = &mut *self.disk.machine();
        machine.check_read()?;
        machine.bytes_read += into.len() as u64;
        let content = &machine.inodes[self.inode].cached;
        let end = offset + into.len() as u64;
        if end > content.len {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        for part in split(offset..end, PAGE) {
            let index = part.start / PAGE;
            let into = &mut into[relative(&part, offset)];
            match content.pages.get(&index) {
                Some(Some(page)) => into.copy_from_slice(&page[relative(&part, index * PAGE)]),
                _ => into.fill(0),
            }
        }
        Ok(())
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.change(FileChange::Write(offset, bytes.to_vec()))
    }

    fn set_len(&self, len: u64) -> io::Result<()> {
        self.change(FileChange::SetLen(len))
    }

    fn allocate(&self, range: Range<u64>) -> io::Result<()> {
        self.change(FileChange::Allocate(range))
    }

    /// A sync that fails may write all, or nothing yet, or, as on Linux, a part and then forget the rest.
    fn sync(&self) -> io::Result<()> {
        let machine = &mut *self.disk.machine();
        machine.syncs += 1;
        let fault = machine.active_fault();
        let result = machine.check_write();
        if result.is_ok() || machine.takes_effect(fault) {
            let forgets = result.is_err() && machine.rng.bool();
            let inode = &mut machine.inodes[self.inode];
            for change in std::mem::take(&mut inode.unsynced) {
                match change {
                    FileChange::Write(..) if forgets => {
                        inode.durable.apply_by_chance(&change, &mut machine.rng)
                    }
                    _ => inode.durable.apply(&change),
                }
            }
        }
        result
    }
}
