//! Tests of the whole store, and what they share.

mod behaviour;
mod damage;
mod faults;
mod simulated_disk;

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::{Blob, Copy, InlineBlob, Record, Result, Snapshot, Store};

/// Each key's value, and the bytes of its blobs.
type Model = BTreeMap<Vec<u8>, (Bytes, Vec<Bytes>)>;
type Change = (Vec<u8>, Option<Record>);

fn noise(seed: u64, len: usize) -> Bytes {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes.into()
}

fn inline(store: &Store, bytes: &Bytes) -> Blob {
    Blob::Inline(InlineBlob {
        id: store.new_inline_id(),
        len: bytes.len() as u64,
        bytes: Some(bytes.clone()),
    })
}

fn file(store: &Store, bytes: &[u8]) -> Result<Blob> {
    let writer = store.new_file()?;
    writer.write_at(0, bytes)?;
    Ok(Blob::File(writer.finish()?))
}

fn put(key: &str, blobs: &[Blob]) -> Change {
    let record = Record {
        value: format!("value of {key}").into(),
        blobs: blobs.to_vec(),
    };
    (key.into(), Some(record))
}

fn delete(key: &str) -> Change {
    (key.into(), None)
}

fn read(store: &Store, blob: &Blob) -> Result<Bytes> {
    let mut bytes = vec![0; blob.len() as usize];
    store.read(blob, &mut bytes, 3)?;
    Ok(bytes.into())
}

fn contents(store: &Store, records: &[(Vec<u8>, Record)]) -> Result<Model> {
    assert!(records.is_sorted_by(|a, b| a.0 < b.0));
    let mut model = Model::new();
    for (key, record) in records {
        let blobs = record
            .blobs
            .iter()
            .map(|blob| read(store, blob))
            .collect::<Result<_>>()?;
        model.insert(key.clone(), (record.value.clone(), blobs));
    }
    Ok(model)
}

fn stream(snapshot: &Snapshot, blob: &Blob) -> Result<Bytes> {
    let mut reader = snapshot.reader(blob)?;
    let mut bytes = Vec::new();
    while let Some(piece) = reader.next_piece()? {
        assert!(piece.len() <= 1 << 20);
        bytes.extend_from_slice(&piece);
    }
    Ok(bytes.into())
}

fn snapshot_contents(mut snapshot: Snapshot) -> Result<Model> {
    let mut model = Model::new();
    loop {
        let records = snapshot.next_records()?;
        if records.is_empty() {
            return Ok(model);
        }
        for (key, record) in records {
            let blobs = record
                .blobs
                .iter()
                .map(|blob| stream(&snapshot, blob))
                .collect::<Result<_>>()?;
            assert!(model.insert(key, (record.value, blobs)).is_none());
        }
    }
}

fn back_up(mut snapshot: Snapshot, mut copy: Copy) -> Result<()> {
    let mut given = std::collections::HashSet::new();
    loop {
        let records = snapshot.next_records()?;
        if records.is_empty() {
            return copy.finish();
        }
        for (key, record) in records {
            for blob in record.blobs.iter().filter(|blob| given.insert(blob.id())) {
                copy.begin_blob(blob.id(), blob.len())?;
                for piece in stream(&snapshot, blob)?.chunks(100_000) {
                    copy.append(piece)?;
                }
            }
            copy.put(
                key,
                record.value,
                &record.blobs.iter().map(Blob::id).collect::<Vec<_>>(),
            )?;
        }
    }
}
