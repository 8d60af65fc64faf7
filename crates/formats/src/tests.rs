//! Checks the writers against the readers, on files in memory.

use std::ffi::OsString;
use std::io::{self, Cursor, Read, Write};
use std::path::Path;
use std::sync::Arc;

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tenside_core::error::{Reason, Result};
use tenside_core::memory::Budget;
use tenside_core::tensor::{DType, Kind, Shape};

use crate::{Charge, Item, Metadata, Model, Outline, Root, Section, Source};

/// One file, which every path names.
#[derive(Clone)]
struct MemoryFile(Vec<u8>);

impl Source for MemoryFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.0
            .get(offset as usize..)
            .unwrap_or_default()
            .read(buffer)
    }
}

impl Root for MemoryFile {
    fn open(&self, _: &Path) -> Result<Section> {
        Ok(Section::new(Arc::new(self.clone()), self.0.len() as u64))
    }

    fn list(&self, _: &Path, _: &mut Charge) -> Result<Option<Vec<OsString>>> {
        Ok(None)
    }
}

#[derive(Clone, Debug, PartialEq)]
struct Tensor {
    name: String,
    dtype: DType,
    shape: Shape,
    bytes: Vec<u8>,
}

impl Tensor {
    fn new(name: &str, dtype: DType, sizes: &[usize]) -> Self {
        let shape = Shape::new(sizes.iter().copied()).unwrap();
        let seed: usize = name.bytes().map(usize::from).sum();
        let bytes = (0..dtype.size_bytes(&shape).unwrap()).map(|i| (seed + 7 * i) as u8);
        Self {
            name: name.into(),
            dtype,
            shape,
            bytes: bytes.collect(),
        }
    }
}

fn write(path: &str, tensors: &[Tensor], metadata: &Metadata) -> Result<Vec<u8>> {
    let item = |tensor: &Tensor| Item {
        name: tensor.name.clone(),
        dtype: tensor.dtype,
        shape: tensor.shape.clone(),
    };
    let items: Vec<_> = tensors.iter().map(item).collect();
    let charge = Charge::new(&Budget::server(1 << 20));
    let outline = Outline::new(Path::new(path), &items, metadata, charge)?;
    let mut file = outline.header;
    for (index, padding) in outline.parts {
        file.extend(&tensors[index].bytes);
        file.resize(file.len() + padding, 0);
    }
    Ok(file)
}

/// The tensors by name, and the metadata. Also checks that all reserved memory is given back.
fn read(file: &[u8]) -> Result<(Vec<Tensor>, Metadata)> {
    let budget = Budget::server(16 << 20);
    let root = MemoryFile(file.into());
    let result = Model::open(&root, Path::new("w"), &[], &budget).and_then(|model| {
        let mut tensors = Vec::new();
        for entry in &model.entries {
            let mut bytes = vec![0; entry.size_bytes()];
            entry.read_into(&mut bytes, 1, || Ok(()))?;
            tensors.push(Tensor {
                name: entry.name.clone(),
                dtype: entry.dtype,
                shape: entry.shape.clone(),
                bytes,
            });
        }
        tensors.sort_by(|a, b| a.name.cmp(&b.name));
        Ok((tensors, model.metadata))
    });
    assert_eq!(budget.used(), 0);
    result
}

fn npz(tensors: &[Tensor], method: zip::CompressionMethod) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let options = zip::write::SimpleFileOptions::default().compression_method(method);
    for tensor in tensors {
        let member = write("w.npy", std::slice::from_ref(tensor), &Metadata::new());
        archive
            .start_file(format!("{}.npy", tensor.name), options)
            .unwrap();
        archive.write_all(&member.unwrap()).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

/// Up to three tensors, sorted by name, of the dtypes that `is_supported` accepts.
fn tensors(is_supported: fn(&DType) -> bool) -> impl Strategy<Value = Vec<Tensor>> {
    let dtypes: Vec<_> = DType::ALL.iter().copied().filter(is_supported).collect();
    let description = (
        prop::sample::select(dtypes),
        vec(1..4usize, 0..3),
        0..4usize,
    );
    btree_map("[a-cé.\" ]{1,8}", description, 1..4).prop_map(|descriptions| {
        let mut tensors = Vec::new();
        for (name, (dtype, mut sizes, blocks)) in descriptions {
            let is_scalar = sizes.is_empty() && blocks == 1 && dtype.block_len() == 1;
            if !is_scalar {
                sizes.push(blocks * dtype.block_len());
            }
            tensors.push(Tensor::new(&name, dtype, &sizes));
        }
        tensors
    })
}

fn metadata() -> impl Strategy<Value = Metadata> {
    btree_map("[a-z]{1,6}", "[a-cé\"\n]{0,8}", 0..3)
}

fn in_gguf(dtype: &DType) -> bool {
    matches!(dtype.kind(), Kind::Signed | Kind::Float | Kind::Block)
}

fn in_numpy(dtype: &DType) -> bool {
    dtype.is_plain() && *dtype != DType::Bf16
}

/// Two tensors of 32 bytes each, so that no format pads the end of the file.
fn pair() -> [Tensor; 2] {
    ["a", "b"].map(|name| Tensor::new(name, DType::F32, &[8]))
}

fn sample_files() -> [Vec<u8>; 4] {
    let none = Metadata::new();
    [
        write("w.safetensors", &pair(), &none).unwrap(),
        write("w.gguf", &pair(), &none).unwrap(),
        write("w.npy", &pair()[..1], &none).unwrap(),
        npz(&pair(), zip::CompressionMethod::Stored),
    ]
}

/// Overwrites the first occurrence of `old` with `new`, and expects a refusal that says `message`.
fn assert_refused(file: &[u8], old: &[u8], new: &[u8], message: &str) {
    let start = file.windows(old.len()).position(|bytes| bytes == old);
    let mut damaged = file.to_vec();
    damaged[start.unwrap()..][..old.len()].copy_from_slice(new);
    let refusal = read(&damaged).unwrap_err();
    assert_eq!(refusal.reason, Reason::InvalidFile);
    assert!(refusal.message.contains(message), "{refusal}");
}

#[test]
fn a_file_that_is_cut_short_anywhere_is_refused() {
    for file in sample_files() {
        for len in 0..file.len() {
            let refusal = read(&file[..len]).unwrap_err();
            assert_eq!(refusal.reason, Reason::InvalidFile, "{len}: {refusal}");
        }
    }
}

#[test]
fn damaged_layouts_are_refused_with_the_cause() {
    let [safetensors, gguf, npy, npz] = sample_files();
    assert_refused(&safetensors, b"[32,64]", b"[28,60]", "overlaps");
    assert_refused(&safetensors, b"[32,64]", b"[64,32]", "run backwards");
    assert_refused(&safetensors, b"[8]", b"[7]", "takes 28 bytes");
    assert_refused(&safetensors, b"\"b\"", b"\"a\"", "more than one tensor");
    let longer = [&safetensors[..], &[0]].concat();
    assert!(read(&longer).unwrap_err().message.contains("trailing"));

    let second_offset = 32u64.to_le_bytes();
    assert_refused(&gguf, &second_offset, &0u64.to_le_bytes(), "overlaps");
    assert_refused(&gguf, &second_offset, &4u64.to_le_bytes(), "alignment");
    assert_refused(&gguf, b"GGUF\x03", b"GGUF\x01", "version 1");

    assert_refused(&npy, b"(8,)", b"(9,)", "cut short");
    assert_refused(&npy, b"<f4", b"|O8", "pickle");
    assert_refused(&npz, &pair()[0].bytes, &[0; 32], "damaged");
}

#[test]
fn a_writer_refuses_a_dtype_that_its_format_lacks() {
    for (path, dtype) in [
        ("w.safetensors", DType::Q8_0),
        ("w.gguf", DType::U8),
        ("w.npy", DType::Bf16),
    ] {
        let refusal = write(path, &[Tensor::new("a", dtype, &[32])], &Metadata::new());
        assert_eq!(refusal.unwrap_err().reason, Reason::InvalidDtype, "{path}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn safetensors_is_read_back(
        tensors in tensors(|dtype| !matches!(dtype.kind(), Kind::Block | Kind::String)),
        metadata in metadata(),
    ) {
        let file = write("w.safetensors", &tensors, &metadata)?;
        prop_assert_eq!(read(&file)?, (tensors, metadata));
    }

    #[test]
    fn gguf_is_read_back(tensors in tensors(in_gguf), metadata in metadata()) {
        let file = write("w.gguf", &tensors, &metadata)?;
        prop_assert_eq!(read(&file)?, (tensors, metadata));
    }

    #[test]
    fn npy_is_read_back_under_the_name_of_its_file(tensors in tensors(in_numpy)) {
        let file = write("w.npy", &tensors[..1], &Metadata::new())?;
        let expected = Tensor { name: "w".into(), ..tensors[0].clone() };
        prop_assert_eq!(read(&file)?.0, [expected]);
    }

    #[test]
    fn npz_is_read_back(tensors in tensors(in_numpy), is_compressed in any::<bool>()) {
        let method = match is_compressed {
            true => zip::CompressionMethod::Deflated,
            false => zip::CompressionMethod::Stored,
        };
        prop_assert_eq!(read(&npz(&tensors, method))?.0, tensors);
    }

    #[test]
    fn a_changed_byte_causes_no_panic_or_leak(position in 0..1000usize, byte in any::<u8>()) {
        for mut file in sample_files() {
            let position = position % file.len();
            file[position] = byte;
            if let Err(refusal) = read(&file) {
                prop_assert_ne!(refusal.reason, Reason::Internal);
            }
        }
    }
}
