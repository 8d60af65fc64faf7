//! Reads files that are written here a field at a time.

use std::fs;
use std::os::unix::fs::symlink;

use tenside_core::error::{Error, Reason};
use tenside_core::memory::Pool;
use tenside_core::tensor::{DType, Tensor};
use tenside_cpu::{Cpu, InstructionSet};

use super::*;
use crate::model::{Attribute, Dimension, ValueType};

fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

fn int(number: u64, value: i64) -> Vec<u8> {
    [varint(number << 3), varint(value as u64)].concat()
}

fn float(number: u64, value: f32) -> Vec<u8> {
    [varint(number << 3 | 5), value.to_le_bytes().into()].concat()
}

fn bytes(number: u64, value: impl AsRef<[u8]>) -> Vec<u8> {
    let value = value.as_ref();
    [&varint(number << 3 | 2), &varint(value.len() as u64), value].concat()
}

fn message(number: u64, fields: &[Vec<u8>]) -> Vec<u8> {
    bytes(number, fields.concat())
}

fn packed(number: u64, values: &[i64]) -> Vec<u8> {
    let items: Vec<_> = values.iter().map(|&value| varint(value as u64)).collect();
    message(number, &items)
}

fn model_of(graph: &[Vec<u8>]) -> Vec<u8> {
    [int(1, 8), message(7, graph), message(8, &[int(2, 17)])].concat()
}

fn node(inputs: &[&str], output: &str, attributes: &[Vec<u8>]) -> Vec<u8> {
    let mut fields: Vec<_> = inputs.iter().map(|name| bytes(1, name)).collect();
    fields.extend([bytes(2, output), bytes(4, "Op")]);
    fields.extend_from_slice(attributes);
    message(1, &fields)
}

fn input(name: &str) -> Vec<u8> {
    message(11, &[bytes(1, name)])
}

fn subgraph(graph: &[Vec<u8>]) -> Vec<u8> {
    message(5, &[bytes(1, "body"), message(6, graph)])
}

fn external(name: &str, count: i64, entries: &[(&str, &str)]) -> Vec<u8> {
    let mut fields = vec![int(1, count), int(2, 2), bytes(8, name), int(14, 1)];
    let entry = |(key, value): &(&str, &str)| message(13, &[bytes(1, key), bytes(2, value)]);
    fields.extend(entries.iter().map(entry));
    message(5, &fields)
}

fn read_within(path: &Path, limit: u64, max_nodes: usize, cancel: &Cancel) -> Result<Model> {
    let budget = Budget::server(limit);
    let cpu = Cpu::new(InstructionSet::Portable, 1, Pool::new(budget.clone()));
    let options = ReadOptions {
        cpu: &cpu,
        budget: &budget,
        cancel,
        max_nodes,
        threads: 2,
    };
    let outcome = read(&LocalFiles, path, &options);
    assert!(outcome.is_ok() || budget.used() == 0);
    outcome.map(|(model, _)| model)
}

fn read_path(path: &Path) -> Result<Model> {
    read_within(path, 64 << 20, MAX_NODES, &Cancel::default())
}

fn in_a_file<T>(contents: &[u8], use_path: impl FnOnce(&Path) -> T) -> T {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, contents).unwrap();
    use_path(file.path())
}

fn read_bytes(contents: &[u8]) -> Result<Model> {
    in_a_file(contents, read_path)
}

#[track_caller]
fn assert_refused(outcome: Result<impl Sized>, reason: Reason, words: &str) {
    let error: Error = outcome.err().expect("it is refused");
    assert_eq!(error.reason, reason, "{error}");
    assert!(error.message.contains(words), "{error}");
}

fn tensor_of(fields: &[Vec<u8>]) -> Result<Tensor> {
    let mut model = read_bytes(&model_of(&[message(5, fields)]))?;
    Ok(model.graph.initializers.remove(0).1.tensor.unwrap())
}

fn elements(model: &Model, index: usize) -> &[u8] {
    let tensor = model.graph.initializers[index].1.tensor.as_ref();
    tensor.unwrap().storage.buffer().bytes()
}

#[test]
fn each_typed_field_gives_the_bytes_of_raw_data_in_any_order() {
    let floats = [1.5f32.to_le_bytes(), (-2f32).to_le_bytes()].concat();
    let doubles = [1.5f64.to_le_bytes(), (-2f64).to_le_bytes()].concat();
    let longs = [1i64.to_le_bytes(), (-2i64).to_le_bytes()].concat();
    let cases = [
        (1, vec![bytes(9, &floats)], floats.clone()),
        (1, vec![bytes(4, &floats)], floats.clone()),
        (1, vec![float(4, 1.5), float(4, -2.0)], floats.clone()),
        (11, vec![bytes(10, &doubles)], doubles.clone()),
        (7, vec![packed(7, &[1, -2])], longs.clone()),
        (7, vec![int(7, 1), packed(7, &[-2])], longs.clone()),
        (3, vec![packed(5, &[1, -2])], vec![1, 254]),
        (10, vec![packed(5, &[0x3c00, 2])], vec![0, 0x3c, 2, 0]),
        (12, vec![packed(11, &[1, 2])], vec![1, 0, 0, 0, 2, 0, 0, 0]),
        (9, vec![bytes(9, [0, 7])], vec![0, 1]),
        (22, vec![bytes(9, [0x7e])], vec![254, 7]),
        (21, vec![packed(5, &[0x7e])], vec![14, 7]),
    ];
    for (data_type, data, expected) in cases {
        let head = [int(1, 2), int(2, data_type)].concat();
        for fields in [[head.clone(), data.concat()], [data.concat(), head]] {
            let tensor = tensor_of(&fields).unwrap();
            assert_eq!(tensor.storage.buffer().bytes(), expected, "{data_type}");
        }
    }
}

#[test]
fn a_large_tensor_needs_memory_for_one_copy() {
    let data: Vec<_> = (0..9_000_000u32).map(|at| (at % 251) as u8).collect();
    let file = model_of(&[message(5, &[int(1, 9_000_000), int(2, 2), bytes(9, &data)])]);
    let within = |limit| {
        in_a_file(&file, |path| {
            read_within(path, limit, 1, &Cancel::default())
        })
    };
    assert!(elements(&within(9_200_000).unwrap(), 0) == data);
    assert_refused(within(8_000_000), Reason::MemoryLimit, "9000000 bytes");
}

#[test]
fn elements_that_do_not_fit_the_type_and_shape_are_refused() {
    let cases = [
        (vec![int(1, 3), int(2, 1), bytes(9, [0; 8])], "takes 12"),
        (vec![int(1, 1 << 50), int(2, 7), int(7, 1)], "has 8 bytes"),
        (vec![int(1, -1), int(2, 1)], "negative size"),
        (vec![int(2, 1), int(5, 1)], "another type"),
        (vec![int(2, 1), float(4, 1.0), bytes(9, [0; 4])], "two of"),
        (vec![bytes(9, [0; 4])], "no element type"),
    ];
    for (fields, words) in cases {
        assert_refused(tensor_of(&fields), Reason::InvalidFile, words);
    }
}

#[test]
fn a_sparse_tensor_is_made_dense() {
    let sparse = |dims: &[i64], indices: &[i64]| {
        let values = message(1, &[int(1, 2), int(2, 2), bytes(9, [5, 6])]);
        let indices = message(2, &[packed(1, dims), int(2, 7), packed(7, indices)]);
        read_bytes(&model_of(&[message(
            15,
            &[values, indices, packed(3, &[2, 3])],
        )]))
    };
    for model in [sparse(&[2], &[1, 5]), sparse(&[2, 2], &[0, 1, 1, 2])] {
        assert_eq!(elements(&model.unwrap(), 0), [0, 5, 0, 0, 0, 6]);
    }
    let outside = sparse(&[2, 2], &[0, 3, 1, 2]);
    assert_refused(outside, Reason::InvalidFile, "index 3 is outside");
}

#[test]
fn a_node_has_a_limit_on_attributes() {
    let with_attributes = |count: usize| {
        let attribute = |nth: usize| message(5, &[bytes(1, nth.to_string()), int(3, 1)]);
        let attributes: Vec<_> = (0..count).map(attribute).collect();
        read_bytes(&model_of(&[node(&[], "y", &attributes)]))
    };
    assert!(with_attributes(256).is_ok());
    assert_refused(with_attributes(257), Reason::LimitExceeded, "limit of 256");
}

#[test]
fn an_attribute_needs_its_type_or_its_value() {
    let attributes = [
        message(5, &[bytes(1, "a"), int(3, -4)]),
        message(5, &[bytes(1, "b"), int(20, 2)]),
        message(5, &[bytes(1, "c"), int(8, 1), packed(8, &[2, 3])]),
        message(5, &[bytes(1, "d"), int(20, 1), bytes(21, "outer")]),
        message(5, &[bytes(1, "e"), bytes(4, b"a\xff")]),
    ];
    let model = read_bytes(&model_of(&[node(&[], "y", &attributes)])).unwrap();
    let values: Vec<_> = model.graph.nodes[0].attributes.iter().collect();
    assert!(matches!(values[0].1, Attribute::Int(-4)));
    assert!(matches!(values[1].1, Attribute::Int(0)));
    assert!(matches!(&values[2].1, Attribute::Ints(ints) if *ints == [1, 2, 3]));
    assert!(matches!(&values[3].1, Attribute::Reference(name) if name == "outer"));
    assert!(matches!(&values[4].1, Attribute::String(text) if text == "a\\xff"));

    let twice = node(&[], "y", &[attributes[0].clone(), attributes[0].clone()]);
    let outcome = read_bytes(&model_of(&[twice]));
    assert_refused(outcome, Reason::InvalidFile, "attribute \"a\" twice");
}

#[test]
fn an_input_has_its_declared_type() {
    let sizes = [int(1, 3), bytes(2, "n"), int(1, -1)].map(|size| bytes(1, size));
    let declared = message(2, &[message(1, &[int(1, 1), message(2, &sizes)])]);
    let model = read_bytes(&model_of(&[message(11, &[bytes(1, "x"), declared])])).unwrap();
    let ValueType::Tensor {
        element_type,
        shape: Some(shape),
    } = &model.graph.inputs[0].value_type
    else {
        panic!("the input is a tensor with a shape");
    };
    assert_eq!(element_type.dtype().unwrap(), DType::F32);
    assert!(matches!(
        &shape[..],
        [Dimension::Fixed(3), Dimension::Named(name), Dimension::Unknown] if name == "n"
    ));
}

#[test]
fn nodes_are_sorted_by_what_they_and_their_subgraphs_read() {
    let inner = subgraph(&[node(&[], "deep", &[subgraph(&[node(&["b"], "e", &[])])])]);
    let graph = [
        node(&["x"], "c", &[inner]),
        node(&["a", ""], "b", &[]),
        node(&["x"], "a", &[]),
        input("x"),
    ];
    let nodes = read_bytes(&model_of(&graph)).unwrap().graph.nodes;
    let outputs: Vec<_> = nodes.iter().map(|node| &node.outputs[0]).collect();
    assert_eq!(outputs, ["a", "b", "c"]);
}

#[test]
fn a_long_chain_in_reverse_is_sorted_without_recursion() {
    let link = |nth: usize| node(&[&nth.to_string()], &(nth + 1).to_string(), &[]);
    let mut graph: Vec<_> = (0..30_000).rev().map(link).collect();
    graph.push(input("0"));
    let nodes = read_bytes(&model_of(&graph)).unwrap().graph.nodes;
    assert!(
        nodes
            .iter()
            .zip(0..)
            .all(|(node, nth)| node.inputs[0] == nth.to_string())
    );
}

#[test]
fn a_graph_whose_names_make_no_sense_is_refused() {
    let through_body = node(&[], "a", &[subgraph(&[node(&["a"], "b", &[])])]);
    let cases = [
        (
            vec![node(&["b"], "a", &[]), node(&["a"], "b", &[])],
            "cycle through the \"Op\" node that gives \"a\"",
        ),
        (vec![through_body], "cycle"),
        (vec![node(&[], "a", &[]), node(&[], "a", &[])], "twice"),
        (vec![node(&[], "x", &[]), input("x")], "twice"),
        (vec![input("x"), input("x")], "twice"),
        (vec![node(&["x"], "a", &[])], "\"x\", which nothing defines"),
        (vec![message(12, &[bytes(1, "y")])], "nothing defines \"y\""),
    ];
    for (graph, words) in cases {
        assert_refused(read_bytes(&model_of(&graph)), Reason::InvalidFile, words);
    }
}

#[test]
fn nesting_and_nodes_have_limits_and_reading_can_be_cancelled() {
    let nested = |depth| {
        let wrap = |inner, _| node(&[], "a", &[subgraph(&[inner])]);
        model_of(&[(0..depth).fold(node(&[], "a", &[]), wrap)])
    };
    read_bytes(&nested(32)).unwrap();
    assert_refused(read_bytes(&nested(33)), Reason::LimitExceeded, "of 32");
    in_a_file(&nested(5), |path| {
        let cancel = Cancel::default();
        read_within(path, 1 << 20, 6, &cancel).unwrap();
        let outcome = read_within(path, 1 << 20, 5, &cancel);
        assert_refused(outcome, Reason::LimitExceeded, "limit of 5");
        cancel.stop();
        let outcome = read_within(path, 1 << 20, 6, &cancel);
        assert_refused(outcome, Reason::Cancelled, "cancelled");
    });
}

#[test]
fn empty_messages_are_charged_for_what_they_become() {
    let file = model_of(&vec![message(1, &[]); 100_000]);
    let outcome = in_a_file(&file, |path| {
        read_within(path, 4 << 20, MAX_NODES, &Cancel::default())
    });
    assert_refused(outcome, Reason::MemoryLimit, "bytes wanted");
}

#[test]
fn every_shorter_file_is_cut_short_and_no_changed_byte_panics() {
    let weights = message(
        5,
        &[int(1, 2), int(2, 7), packed(7, &[1, -1]), bytes(8, "w")],
    );
    let file = model_of(&[node(&["w"], "y", &[subgraph(&[])]), weights]);
    read_bytes(&file).unwrap();
    for len in 1..file.len() {
        assert_refused(read_bytes(&file[..len]), Reason::InvalidFile, "cut short");
    }
    for at in 0..file.len() {
        for byte in [0, 1, 0x7f, 0xff, file[at] ^ 2] {
            let mut changed = file.clone();
            changed[at] = byte;
            drop(read_bytes(&changed));
        }
    }
}

#[test]
fn a_file_of_another_kind_is_named() {
    let cases: [(&[u8], &str); 9] = [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\x80\x04\x95\x00", "pickle"),
        (b"PK\x03\x04\x00", "PyTorch"),
        (b"\x08\0\0\0\0\0\0\0{}      ", "safetensors"),
        (b"GGUF\x03\0\0\0", "GGUF"),
        (b"\x14\0\0\0ORTM", "ORT format"),
        (b"<!DOCTYPE html>\n", "text"),
        (b"\xff\xd8\xff\xe0\0\x10", "not an ONNX model"),
    ];
    for (contents, words) in cases {
        assert_refused(read_bytes(contents), Reason::InvalidFile, words);
    }
}

#[test]
fn external_data_is_read_from_its_offset_and_tied_weights_share_storage() {
    let folder = tempfile::tempdir().unwrap();
    let at = |offset| [("location", "./data/all.bin"), ("offset", offset)];
    let graph = [
        external("a", 2, &at("3")),
        external("b", 3, &[("location", "data/all.bin"), ("length", "3")]),
        external("c", 2, &at("3")),
    ];
    fs::create_dir(folder.path().join("data")).unwrap();
    fs::write(folder.path().join("data/all.bin"), [0, 1, 2, 3, 4]).unwrap();
    fs::write(folder.path().join("model.onnx"), model_of(&graph)).unwrap();
    let model = read_path(folder.path()).unwrap();
    assert_eq!(elements(&model, 0), [3, 4]);
    assert_eq!(elements(&model, 1), [0, 1, 2]);
    assert!(std::ptr::eq(elements(&model, 0), elements(&model, 2)));
}

#[test]
fn external_data_must_be_whole_and_inside_the_folder() {
    let top = tempfile::tempdir().unwrap();
    let folder = top.path().join("model");
    let outside = top.path().join("outside");
    fs::create_dir(&folder).unwrap();
    fs::write(&outside, [0; 4]).unwrap();
    fs::write(folder.join("short"), [0; 3]).unwrap();
    fs::write(folder.join("pointer"), "version https://git-lfs").unwrap();
    symlink(&outside, folder.join("link")).unwrap();
    let cases = [
        ("absent", Reason::FileNotFound, "\"absent\" is missing"),
        ("short", Reason::InvalidFile, "cut short at 3"),
        ("pointer", Reason::InvalidFile, "Git LFS"),
        ("", Reason::InvalidFile, "no path"),
        ("../outside", Reason::PathOutsideVolume, "outside the"),
        (
            outside.to_str().unwrap(),
            Reason::PathOutsideVolume,
            "outside the",
        ),
        ("link", Reason::PathOutsideVolume, "a link that leads"),
    ];
    for (location, reason, words) in cases {
        let file = model_of(&[external("w", 4, &[("location", location)])]);
        fs::write(folder.join("model.onnx"), file).unwrap();
        assert_refused(read_path(&folder), reason, words);
    }
}

#[test]
fn a_model_and_its_data_may_be_links_into_one_folder() {
    let top = tempfile::tempdir().unwrap();
    let [blobs, snapshot] = ["blobs", "snapshot"].map(|name| top.path().join(name));
    fs::create_dir(&blobs).unwrap();
    fs::create_dir(&snapshot).unwrap();
    let file = model_of(&[external("w", 1, &[("location", "data")])]);
    fs::write(blobs.join("1"), file).unwrap();
    fs::write(blobs.join("2"), [9]).unwrap();
    symlink("../blobs/1", snapshot.join("model.onnx")).unwrap();
    symlink("../blobs/2", snapshot.join("data")).unwrap();
    assert_eq!(elements(&read_path(&snapshot).unwrap(), 0), [9]);
}

#[test]
fn a_folder_stands_for_its_usual_file_or_its_only_one() {
    let chosen = |files: &[&str]| {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("onnx")).unwrap();
        for file in files {
            fs::write(folder.path().join(file), model_of(&[input(file)])).unwrap();
        }
        read_path(folder.path()).map(|mut model| model.graph.inputs.remove(0).name)
    };
    for files in [
        ["model.onnx", "onnx/model.onnx"],
        ["onnx/model.onnx", "a.onnx"],
        ["a.onnx", "._a.onnx"],
        ["onnx/a.onnx", "config.json"],
    ] {
        assert_eq!(chosen(&files).unwrap(), files[0]);
    }
    let several = chosen(&["b.onnx", "a.onnx"]);
    assert_refused(several, Reason::InvalidRequest, "\"a.onnx\", \"b.onnx\"");
    assert_refused(chosen(&["a.bin"]), Reason::FileNotFound, "no .onnx file");
}
