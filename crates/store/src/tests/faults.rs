//! Histories on a disk that loses power, fills up and fails, checked against a plain model.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;

use super::simulated_disk::{Fault, SimulatedDisk};
use super::*;
use crate::ErrorKind;
use crate::reserve::RESERVE_BYTES;
use crate::store::Records;

fn open(disk: &Arc<SimulatedDisk>) -> Result<(Store, Records)> {
    Store::open_on(disk.clone(), Path::new("/store"))
}

fn load(disk: &Arc<SimulatedDisk>) -> Model {
    let (store, records) = open(disk).unwrap();
    contents(&store, &records).unwrap()
}

/// Ends the process with no chance to tidy up, and cuts the power if asked to.
fn crash(disk: &SimulatedDisk, store: Store, cut_power: bool) {
    store.wait_for_deletions();
    disk.machine().inject(Fault::Dead, 0);
    drop(store);
    if cut_power {
        disk.machine().cut_power();
    }
    disk.machine().recover();
}

struct History {
    seed: u64,
    rng: Rng,
    disk: Arc<SimulatedDisk>,
    store: Store,
    model: Model,
    /// What a restart may find instead: commits that failed on a disk that then took no write to undo them.
    uncertain: Vec<Model>,
    /// Blobs to use again, whether or not a record still refers to them.
    handles: Vec<(Blob, Bytes)>,
}

impl History {
    fn new(seed: u64) -> Self {
        let disk = SimulatedDisk::new(seed);
        let store = open(&disk).unwrap().0;
        Self {
            seed,
            rng: Rng::with_seed(!seed),
            disk,
            store,
            model: Model::new(),
            uncertain: Vec::new(),
            handles: Vec::new(),
        }
    }

    fn blob(&mut self) -> Result<(Blob, Bytes)> {
        let kind = self.rng.u8(..12);
        if kind < 3 && !self.handles.is_empty() {
            return Ok(self.handles[self.rng.usize(..self.handles.len())].clone());
        }
        let bytes = noise(
            self.rng.u64(..),
            self.rng.usize(..if kind == 11 { 250_000 } else { 6000 }),
        );
        let blob = if kind < 6 {
            file(&self.store, &bytes)?
        } else {
            inline(&self.store, &bytes)
        };
        if self.rng.bool() {
            self.handles.push((blob.clone(), bytes.clone()));
        }
        Ok((blob, bytes))
    }

    fn try_commit(&mut self, next: &mut Model) -> Result<()> {
        let mut changes = Vec::new();
        let only_deletes = self.rng.u8(..5) == 0;
        for _ in 0..self.rng.usize(1..6) {
            let key = vec![self.rng.u8(..10)];
            if only_deletes || self.rng.u8(..4) == 0 {
                next.remove(&key);
                changes.push((key, None));
            } else {
                let value = noise(self.rng.u64(..), self.rng.usize(..1500));
                let (blobs, bytes) = (0..self.rng.usize(..3))
                    .map(|_| self.blob())
                    .collect::<Result<_>>()?;
                next.insert(key.clone(), (value.clone(), bytes));
                changes.push((key, Some(Record { value, blobs })));
            }
        }
        self.store.commit(changes)
    }

    /// Makes a random commit. If it fails, `undone` says whether the store has the means to undo it at once.
    fn commit(&mut self, undone: bool) -> Result<()> {
        let mut next = self.model.clone();
        let result = self.try_commit(&mut next);
        match &result {
            Ok(()) => {
                self.model = next;
                self.uncertain.clear();
            }
            Err(error) => {
                assert!(
                    matches!(error.kind, ErrorKind::Io | ErrorKind::Full),
                    "seed {}: {error}",
                    self.seed
                );
                self.uncertain.extend((!undone).then_some(next));
            }
        }
        self.handles.retain(|_| self.rng.u8(..4) > 0);
        self.store.wait_for_deletions();
        result
    }

    fn commit_on_a_good_disk(&mut self) {
        self.disk.machine().recover();
        for _ in 0..self.rng.usize(..3) {
            self.commit(true)
                .unwrap_or_else(|error| panic!("seed {}: {error}", self.seed));
        }
    }

    fn check_reads(&self) {
        let found = self.store.snapshot().and_then(snapshot_contents);
        let found = found.unwrap_or_else(|error| panic!("seed {}: {error}", self.seed));
        assert!(
            found == self.model,
            "seed {}: a snapshot differs from the model",
            self.seed
        );
    }

    fn restart(self) -> Self {
        let Self {
            seed,
            mut rng,
            disk,
            store,
            model,
            uncertain,
            ..
        } = self;
        crash(&disk, store, rng.u8(..4) > 0);
        if rng.u8(..3) == 0 {
            // The next start meets a fault too.
            let fault = rng
                .choice([Fault::Dead, Fault::Writes, Fault::Once])
                .unwrap();
            disk.machine().inject(fault, rng.u32(..8));
            match open(&disk) {
                Ok((store, _)) => crash(&disk, store, rng.bool()),
                Err(error) => assert_eq!(error.kind, ErrorKind::Io, "seed {seed}: {error}"),
            }
            disk.machine().recover();
        }
        let (store, records) = open(&disk).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        let found =
            contents(&store, &records).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        assert!(
            found == model || uncertain.contains(&found),
            "seed {seed}: a restart differs from the model"
        );

        let blobs = || records.iter().flat_map(|(_, record)| &record.blobs);
        let count = |is_file| {
            let of_kind = blobs().filter(|blob| matches!(blob, Blob::File(_)) == is_file);
            of_kind.map(Blob::id).collect::<HashSet<_>>().len()
        };
        assert_eq!(disk.machine().blob_count(), count(true), "seed {seed}");
        assert_eq!(store.inline_count(), count(false) as u64, "seed {seed}");
        let with_bytes = |blob: &Blob| {
            let bytes = read(&store, blob).unwrap();
            let mut blob = blob.clone();
            if let Blob::Inline(inline) = &mut blob {
                inline.bytes = Some(bytes.clone());
            }
            (blob, bytes)
        };
        let handles = blobs().take(3).map(with_bytes).collect();
        Self {
            seed,
            rng,
            disk,
            store,
            model: found,
            uncertain: Vec::new(),
            handles,
        }
    }
}

#[test]
fn a_power_cut_loses_no_acknowledged_commit_and_halves_none() {
    for seed in 0..120 {
        let mut history = History::new(seed);
        for _ in 0..6 {
            let delay = history.rng.u32(..120);
            history.disk.machine().inject(Fault::Dead, delay);
            for _ in 0..history.rng.usize(1..8) {
                if history.commit(false).is_err() {
                    break;
                }
            }
            history = history.restart();
        }
    }
}

#[test]
fn a_failing_disk_changes_nothing_and_may_recover() {
    let mut failures = 0;
    for seed in 1000..1080 {
        let mut history = History::new(seed);
        for _ in 0..10 {
            let fault = history
                .rng
                .choice([Fault::Once, Fault::Writes, Fault::Flaky])
                .unwrap();
            let delay = history.rng.u32(..40);
            history.disk.machine().inject(fault, delay);
            for _ in 0..history.rng.usize(1..4) {
                failures += history.commit(fault == Fault::Once).is_err() as u32;
                if fault != Fault::Flaky {
                    history.check_reads();
                }
            }
            if history.rng.bool() {
                history.commit_on_a_good_disk();
                history.check_reads();
            }
            if history.rng.bool() {
                history = history.restart();
            }
        }
    }
    assert!(failures > 400, "{failures}");
}

#[test]
fn a_full_disk_changes_nothing_and_still_takes_deletions() {
    let mut failures = 0;
    for seed in 2000..2040 {
        let mut history = History::new(seed);
        for _ in 0..6 {
            history.commit_on_a_good_disk();
            let room = history.rng.u64(..100_000);
            history.disk.machine().leave_room(room);
            for _ in 0..5 {
                if let Err(error) = history.commit(true) {
                    assert_eq!(error.kind, ErrorKind::Full, "seed {seed}: {error}");
                    failures += 1;
                }
                history.check_reads();
            }
            history.disk.machine().leave_room(0);
            while history.rng.u8(..3) > 0
                && let Some((key, _)) = history.model.pop_first()
            {
                history
                    .store
                    .commit(vec![(key, None)])
                    .unwrap_or_else(|error| panic!("seed {seed}: {error}"));
            }
            if history.rng.bool() {
                history = history.restart();
            }
        }
    }
    assert!(failures > 200, "{failures}");
}

#[test]
fn a_crash_at_any_point_of_the_first_write_leaves_all_or_nothing() {
    let mut finished = false;
    for delay in 0.. {
        for seed in 0..4 {
            let disk = SimulatedDisk::new(delay as u64 * 4 + seed);
            let store = open(&disk).unwrap().0;
            disk.machine().inject(Fault::Dead, delay);
            finished = file(&store, b"abc")
                .and_then(|blob| store.commit(vec![put("a", &[blob])]))
                .is_ok();
            crash(&disk, store, true);
            let found = load(&disk);
            assert!((found.is_empty() && !finished) || found[&b"a"[..]].1 == ["abc"]);
            open(&disk).unwrap().0.commit(vec![put("b", &[])]).unwrap();
        }
        if finished {
            break;
        }
    }
}

#[test]
fn a_failed_commit_is_undone_or_keeps_its_files() {
    let mut found_failed_commit = false;
    for seed in 0..240 {
        let disk = SimulatedDisk::new(seed);
        let store = open(&disk).unwrap().0;
        store
            .commit(vec![put("old", &[file(&store, b"old").unwrap()])])
            .unwrap();
        let changes = vec![delete("old"), put("new", &[file(&store, b"new").unwrap()])];
        disk.machine().inject(Fault::Writes, seed as u32 % 12);
        let committed = store.commit(changes).is_ok();
        let closes = seed / 12 % 2 == 0;
        if closes {
            disk.machine().recover();
            drop(store);
            disk.machine().cut_power();
        } else {
            crash(&disk, store, true);
        }
        let is_new = load(&disk).contains_key(&b"new"[..]);
        assert!(is_new == committed || (is_new && !closes), "seed {seed}");
        found_failed_commit |= is_new && !committed;
    }
    assert!(found_failed_commit);
}

#[test]
fn a_crash_during_compaction_loses_nothing() {
    let bytes = noise(0, 60_000);
    for delay in 0..60 {
        let disk = SimulatedDisk::new(delay.into());
        let store = open(&disk).unwrap().0;
        let blobs: Vec<_> = (0..30).map(|_| inline(&store, &bytes)).collect();
        store.commit(vec![put("gone", &blobs)]).unwrap();
        store
            .commit(vec![put("kept", &[inline(&store, &bytes)])])
            .unwrap();
        store.commit(vec![delete("gone")]).unwrap();
        drop(store);
        disk.machine().inject(
            if delay % 2 == 0 {
                Fault::Dead
            } else {
                Fault::Once
            },
            delay,
        );
        if let Ok((store, _)) = open(&disk) {
            crash(&disk, store, true);
        }
        disk.machine().recover();
        let found = load(&disk);
        assert!(found.len() == 1 && found[&b"kept"[..]].1 == [bytes.clone()]);
        assert!(disk.machine().used_bytes() < RESERVE_BYTES + (1 << 20));
    }
}

#[test]
fn deleting_scattered_blobs_makes_room_on_a_full_disk() {
    let disk = SimulatedDisk::new(0);
    let store = open(&disk).unwrap().0;
    let bytes = noise(0, 1500);
    // Each page holds a blob of each record, and together they are larger than the reserve.
    let (even, odd): (Vec<_>, Vec<_>) = (0..3000)
        .map(|_| (inline(&store, &bytes), inline(&store, &bytes)))
        .unzip();
    store
        .commit(vec![put("even", &even), put("odd", &odd)])
        .unwrap();
    drop(store);
    disk.machine().leave_room(0);
    let store = open(&disk).unwrap().0;
    let write = || store.commit(vec![put("new", &[inline(&store, &noise(1, 200_000))])]);
    assert_eq!(write().unwrap_err().kind, ErrorKind::Full);

    // While the disk stays full, a write neither reopens the catalogue nor disturbs a snapshot.
    let snapshot = store.snapshot().unwrap();
    let bytes_read = disk.machine().bytes_read;
    assert_eq!(write().unwrap_err().kind, ErrorKind::Full);
    assert_eq!(disk.machine().bytes_read, bytes_read);
    assert_eq!(snapshot_contents(snapshot).unwrap().len(), 2);

    store.commit(vec![delete("even")]).unwrap();
    assert_eq!(store.inline_count(), 3000);
    store.commit(vec![delete("odd")]).unwrap();
    write().unwrap();
}

#[test]
fn a_catalogue_that_may_not_double_still_takes_deletions() {
    let disk = SimulatedDisk::new(0);
    disk.machine().max_file_len = Some(1_500_000);
    let store = open(&disk).unwrap().0;
    let mut count = 0;
    for len in [50_000, 3000, 10] {
        let write = |count| {
            store.commit(vec![put(
                &format!("{count}"),
                &[inline(&store, &noise(0, len))],
            )])
        };
        while write(count)
            .inspect_err(|error| assert_eq!(error.kind, ErrorKind::Full))
            .is_ok()
        {
            count += 1;
        }
    }
    store
        .commit(
            (0..count)
                .step_by(2)
                .map(|index| delete(&format!("{index}")))
                .collect(),
        )
        .unwrap();
    store
        .commit(vec![put("new", &[inline(&store, &noise(0, 50_000))])])
        .unwrap();
    crash(&disk, store, true);
    assert_eq!(load(&disk).len(), count / 2 + 1);
}

#[test]
fn a_read_only_disk_is_read_even_after_a_crash() {
    let disk = SimulatedDisk::new(0);
    let store = open(&disk).unwrap().0;
    store
        .commit(vec![put(
            "a",
            &[
                file(&store, b"file").unwrap(),
                inline(&store, &"inline".into()),
            ],
        )])
        .unwrap();
    crash(&disk, store, true);
    disk.machine().inject(Fault::ReadOnly, 0);
    let (store, records) = open(&disk).unwrap();
    assert_eq!(
        store.commit(vec![delete("a")]).unwrap_err().kind,
        ErrorKind::Io
    );
    assert_eq!(
        store.commit(vec![put("b", &[])]).unwrap_err().kind,
        ErrorKind::Io
    );
    assert_eq!(store.new_file().err().unwrap().kind, ErrorKind::Io);
    assert_eq!(
        contents(&store, &records).unwrap()[&b"a"[..]].1,
        ["file", "inline"]
    );
    disk.machine().recover();
    store.commit(vec![put("b", &[])]).unwrap();
    crash(&disk, store, true);
    assert_eq!(load(&disk).len(), 2);
}

#[test]
fn a_backup_that_meets_a_fault_is_whole_or_refused() {
    let source = SimulatedDisk::new(0);
    let store = open(&source).unwrap().0;
    let blobs = [
        file(&store, &noise(0, 270_000)).unwrap(),
        inline(&store, &noise(1, 5000)),
    ];
    store
        .commit(vec![put("a", &blobs), put("b", &blobs)])
        .unwrap();
    let expected = snapshot_contents(store.snapshot().unwrap()).unwrap();
    let mut finished = 0;
    for seed in 0..400 {
        let disk = SimulatedDisk::new(seed);
        disk.machine().inject(
            if seed % 4 == 0 {
                Fault::Once
            } else {
                Fault::Dead
            },
            seed as u32 / 4,
        );
        let Ok(copy) = Copy::create_on(disk.clone(), Path::new("/store")) else {
            continue;
        };
        let result = back_up(store.snapshot().unwrap(), copy);
        finished += result.is_ok() as u32;
        disk.machine().cut_power();
        disk.machine().recover();
        match open(&disk) {
            Ok((store, records)) => assert!(
                contents(&store, &records).unwrap() == expected,
                "seed {seed}"
            ),
            Err(error) => assert!(
                result.is_err() && error.to_string().ends_with("unfinished backup"),
                "{error}"
            ),
        }
    }
    assert!((1..300).contains(&finished), "{finished}");
}

#[test]
fn a_typical_commit_takes_two_syncs() {
    let disk = SimulatedDisk::new(0);
    let store = open(&disk).unwrap().0;
    let commit = || {
        store
            .commit(vec![
                put("a", &[inline(&store, &noise(0, 3000))]),
                put("b", &[]),
                delete("c"),
            ])
            .unwrap()
    };
    (0..20).for_each(|_| commit());
    let before = disk.machine().syncs;
    (0..100).for_each(|_| commit());
    assert_eq!(disk.machine().syncs - before, 200);
}
