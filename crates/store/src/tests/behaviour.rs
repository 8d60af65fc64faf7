//! The store's calls on a real file system that does not fail.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::tempdir;

use super::*;
use crate::folder::{CATALOGUE, FORMAT, format_text};
use crate::{BlobReader, BlobWriter, ErrorKind, FORMAT_VERSION, FileBlob, MAX_INLINE_BYTES};

fn open(path: &Path) -> Store {
    Store::open(path).unwrap().0
}

fn load(path: &Path) -> Model {
    let (store, records) = Store::open(path).unwrap();
    contents(&store, &records).unwrap()
}

fn refusal(path: &Path) -> ErrorKind {
    Store::open(path).err().unwrap().kind
}

fn files(path: &Path) -> BTreeMap<String, Vec<u8>> {
    let entries = fs::read_dir(path).unwrap().map(|entry| entry.unwrap());
    entries
        .map(|entry| {
            (
                entry.file_name().into_string().unwrap(),
                fs::read(entry.path()).unwrap(),
            )
        })
        .collect()
}

fn blob_count(store: &Store, path: &Path) -> usize {
    store.wait_for_deletions();
    files(path)
        .keys()
        .filter(|name| name.ends_with(".blob"))
        .count()
}

#[test]
fn the_types_cross_threads() {
    fn shared<T: Send + Sync + 'static>() {}
    fn sent<T: Send + 'static>() {}
    shared::<(Store, BlobWriter, FileBlob, Record, crate::Error)>();
    sent::<(Snapshot, BlobReader, Copy)>();
}

#[test]
fn records_and_shared_blobs_survive_a_restart() {
    let root = tempdir().unwrap();
    let path = root.path().join("a/b");
    let store = open(&path);
    let small = inline(&store, &noise(1, 3000));
    let large = file(&store, &noise(2, 300_000)).unwrap();
    let blobs = [
        small,
        large,
        inline(&store, &Bytes::new()),
        file(&store, &[]).unwrap(),
    ];
    store
        .commit(vec![
            put("b", &blobs),
            put("a", &blobs),
            put("c", &[]),
            delete("c"),
        ])
        .unwrap();
    store
        .commit(vec![delete("a"), delete("d"), put("d", &blobs[1..2])])
        .unwrap();
    drop(store);

    let (store, records) = Store::open(&path).unwrap();
    let b = vec![
        noise(1, 3000),
        noise(2, 300_000),
        Bytes::new(),
        Bytes::new(),
    ];
    let expected = Model::from([
        ("b".into(), ("value of b".into(), b)),
        ("d".into(), ("value of d".into(), vec![noise(2, 300_000)])),
    ]);
    assert!(contents(&store, &records).unwrap() == expected);
    assert_eq!(records[1].1.blobs[0].id(), records[0].1.blobs[1].id());
    let id = store.new_inline_id();
    assert!(blobs.iter().all(|blob| blob.id() < id));

    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(&path), 0o700);
    assert!(
        files(&path)
            .keys()
            .all(|name| mode(&path.join(name)) == 0o600)
    );
}

#[test]
fn a_file_lives_while_a_record_a_handle_or_a_snapshot_has_it() {
    let root = tempdir().unwrap();
    let store = open(root.path());
    let blob = file(&store, b"bytes").unwrap();
    store
        .commit(vec![put("a", std::slice::from_ref(&blob))])
        .unwrap();
    store.commit(vec![delete("a")]).unwrap();
    assert_eq!(blob_count(&store, root.path()), 1);
    store
        .commit(vec![put("b", &[blob, inline(&store, &noise(0, 9))])])
        .unwrap();
    let snapshot = store.snapshot().unwrap();
    store.commit(vec![delete("b")]).unwrap();
    assert_eq!(blob_count(&store, root.path()), 1);
    assert_eq!(
        snapshot_contents(snapshot).unwrap()[&b"b"[..]].1,
        [Bytes::from("bytes"), noise(0, 9)]
    );
    assert_eq!(blob_count(&store, root.path()), 0);
    drop(store.new_file().unwrap());
    assert_eq!(blob_count(&store, root.path()), 0);
}

#[test]
fn a_handle_that_outlives_its_store_deletes_nothing_of_the_next() {
    let root = tempdir().unwrap();
    let old = file(&open(root.path()), b"old").unwrap();
    assert_eq!(blob_count(&open(root.path()), root.path()), 0);
    let store = open(root.path());
    let new = file(&store, b"new").unwrap();
    assert_eq!(new.id(), old.id());
    store.commit(vec![put("a", &[new])]).unwrap();
    assert!(store.commit(vec![put("b", &[old])]).is_err());
    drop(store);
    assert_eq!(load(root.path())[&b"a"[..]].1, ["new"]);
}

#[test]
fn a_file_is_written_in_any_order_and_read_in_parallel() {
    let root = tempdir().unwrap();
    let store = open(root.path());
    let bytes = noise(3, (17 << 20) + 5);
    let writer = store.new_file().unwrap();
    writer.write_at(0, &[7; 2000]).unwrap();
    writer.write_at(1000, &bytes[1000..2000]).unwrap();
    writer.write_at(0, &bytes[..1000]).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| writer.write_at(9 << 20, &bytes[9 << 20..]).unwrap());
        writer.write_at(2000, &bytes[2000..9 << 20]).unwrap();
    });
    let handle = writer.finish().unwrap();
    handle.verify().unwrap();
    assert_eq!(
        handle.open().unwrap().metadata().unwrap().len(),
        bytes.len() as u64
    );
    let blob = Blob::File(handle.clone());
    assert!(read(&store, &blob).unwrap() == bytes);
    assert!(stream(&store.snapshot().unwrap(), &blob).unwrap() == bytes);

    let mut damaged = bytes.to_vec();
    damaged[10 << 20] ^= 1;
    fs::write(handle.file.path(), damaged).unwrap();
    assert_eq!(handle.verify().unwrap_err().kind, ErrorKind::Damaged);
    assert_eq!(read(&store, &blob).err().unwrap().kind, ErrorKind::Damaged);
    assert_eq!(
        stream(&store.snapshot().unwrap(), &blob)
            .err()
            .unwrap()
            .kind,
        ErrorKind::Damaged
    );
}

#[test]
fn nothing_is_made_before_the_first_write() {
    let root = tempdir().unwrap();
    let path = root.path().join("store");
    let store = open(&path);
    store.commit(vec![delete("a")]).unwrap();
    assert!(
        snapshot_contents(store.snapshot().unwrap())
            .unwrap()
            .is_empty()
    );
    assert!(!path.exists());
}

#[test]
fn one_process_has_a_folder() {
    let root = tempdir().unwrap();
    let holder = open(root.path());
    assert_eq!(refusal(root.path()), ErrorKind::InUse);
    drop(holder);

    let path = root.path().join("store");
    let late = open(&path);
    let early = open(&path);
    early.commit(vec![put("early", &[])]).unwrap();
    assert_eq!(
        late.commit(vec![put("late", &[])]).unwrap_err().kind,
        ErrorKind::InUse
    );
    drop(early);
    assert_eq!(late.new_file().err().unwrap().kind, ErrorKind::InUse);
    assert_eq!(load(&path).into_keys().collect::<Vec<_>>(), [b"early"]);
}

#[test]
fn a_folder_of_other_files_is_refused() {
    let root = tempdir().unwrap();
    fs::create_dir(root.path().join("lost+found")).unwrap();
    fs::write(root.path().join(".keep"), "").unwrap();
    assert!(load(root.path()).is_empty());
    fs::write(root.path().join("notes.txt"), "").unwrap();
    assert_eq!(refusal(root.path()), ErrorKind::NotAStore);
    assert_eq!(
        refusal(&root.path().join("notes.txt")),
        ErrorKind::NotAStore
    );
    assert_eq!(
        Copy::create(root.path()).err().unwrap().kind,
        ErrorKind::NotAStore
    );
}

#[test]
fn a_store_that_is_refused_is_not_touched() {
    let root = tempdir().unwrap();
    let store = open(root.path());
    let blobs = [file(&store, b"one").unwrap(), file(&store, b"two").unwrap()];
    let unused = file(&store, b"unused").unwrap();
    store.commit(vec![put("a", &blobs)]).unwrap();
    drop(store);
    drop(unused);
    let whole = files(root.path());
    let blob_name = format!("{:016x}.blob", blobs[1].id());
    let newer = format_text(FORMAT_VERSION + 1) + "more\n";
    for (name, replacement, kind) in [
        (FORMAT, Some(&newer[..]), ErrorKind::TooNew),
        (FORMAT, Some(""), ErrorKind::Damaged),
        (FORMAT, None, ErrorKind::Damaged),
        (CATALOGUE, Some(""), ErrorKind::Damaged),
        (CATALOGUE, None, ErrorKind::Damaged),
        (&blob_name, Some("tw"), ErrorKind::Damaged),
        (&blob_name, None, ErrorKind::Damaged),
    ] {
        let path = root.path().join(name);
        match replacement {
            Some(text) => fs::write(&path, text).unwrap(),
            None => fs::remove_file(&path).unwrap(),
        }
        let before = files(root.path());
        let error = Store::open(root.path()).err().unwrap();
        assert_eq!(error.kind, kind, "{error}");
        assert!(
            kind == ErrorKind::TooNew || error.to_string().contains(name),
            "{error}"
        );
        assert!(files(root.path()) == before, "{error}");
        fs::write(&path, &whole[name]).unwrap();
    }
    assert_eq!(load(root.path()).len(), 1);
}

#[test]
fn a_commit_with_a_bad_blob_changes_nothing() {
    let root = tempdir().unwrap();
    let store = open(root.path());
    let stored = file(&store, b"abc").unwrap();
    store
        .commit(vec![put("a", std::slice::from_ref(&stored))])
        .unwrap();
    let id = store.new_inline_id();
    for (id, len, bytes) in [
        (id, 3, None),
        (id, 4, Some("abc")),
        (stored.id(), 3, Some("abc")),
        (u64::MAX, 0, Some("")),
    ] {
        let blob = Blob::Inline(InlineBlob {
            id,
            len,
            bytes: bytes.map(Bytes::from),
        });
        assert_eq!(
            store
                .commit(vec![delete("a"), put("b", &[blob])])
                .unwrap_err()
                .kind,
            ErrorKind::Io
        );
    }
    drop(store);
    assert_eq!(load(root.path()).into_keys().collect::<Vec<_>>(), [b"a"]);
}

#[test]
fn the_catalogue_shrinks_after_a_large_release() {
    let root = tempdir().unwrap();
    let len = || fs::metadata(root.path().join(CATALOGUE)).unwrap().len();
    let bytes = noise(4, 250_000);
    let fill_and_release = |store: &Store, count: usize| {
        let blobs: Vec<_> = (0..count).map(|_| inline(store, &bytes)).collect();
        store.commit(vec![put("large", &blobs)]).unwrap();
        store
            .commit(vec![put("last", &[inline(store, &bytes)])])
            .unwrap();
        assert!(len() > count as u64 * 250_000);
        store.commit(vec![delete("large")]).unwrap();
    };
    fill_and_release(&open(root.path()), 40);
    let store = open(root.path());
    assert!(len() < 2 << 20, "{}", len());
    fill_and_release(&store, 280);
    assert!(len() < 2 << 20, "{}", len());
    drop(store);
    assert!(load(root.path())[&b"last"[..]].1 == [bytes]);
}

#[test]
fn a_backup_holds_its_snapshot() {
    let root = tempdir().unwrap();
    let store = open(&root.path().join("source"));
    let blobs = [
        inline(&store, &noise(5, MAX_INLINE_BYTES)),
        file(&store, &noise(6, 2_500_000)).unwrap(),
        file(&store, &[]).unwrap(),
    ];
    let mut changes: Vec<_> = (0..20_000)
        .map(|index| put(&format!("key {index}"), &[]))
        .collect();
    changes.extend([put("a", &blobs), put("z", &blobs)]);
    store.commit(changes).unwrap();
    drop(blobs);
    assert!(store.snapshot().unwrap().next_records().unwrap().len() < 20_000);
    let expected = snapshot_contents(store.snapshot().unwrap()).unwrap();
    assert_eq!(expected.len(), 20_002);
    let snapshot = store.snapshot().unwrap();
    store
        .commit(vec![delete("a"), delete("z"), put("later", &[])])
        .unwrap();
    drop(store);
    let path = root.path().join("backup");
    back_up(snapshot, Copy::create(&path).unwrap()).unwrap();
    assert!(load(&path) == expected);
}

#[test]
fn a_backup_with_a_gap_cannot_be_finished_or_opened() {
    let gaps: [fn(&mut Copy) -> Result<()>; 5] = [
        |copy| {
            copy.begin_blob(2, 1)
                .and_then(|()| copy.put("a".into(), Bytes::new(), &[2]))
        },
        |copy| copy.put("a".into(), Bytes::new(), &[2]),
        |copy| copy.append(b"c"),
        |copy| copy.begin_blob(1, 0),
        |copy| copy.begin_blob(u64::MAX, 0),
    ];
    for gap in gaps {
        let root = tempdir().unwrap();
        let mut copy = Copy::create(root.path()).unwrap();
        copy.begin_blob(1, 2).unwrap();
        copy.append(b"ab").unwrap();
        assert!(gap(&mut copy).is_err());
        assert!(copy.finish().is_err());
        assert!(
            Store::open(root.path())
                .err()
                .unwrap()
                .to_string()
                .ends_with("is an unfinished backup")
        );
    }
}
