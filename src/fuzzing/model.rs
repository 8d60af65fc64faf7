//! Imports a folder of files in memory, and runs its program on zeros or on sample strings.

use std::path::Path;
use std::time::{Duration, Instant};

use tenside_core::backend::{Backend, Cancel};
use tenside_core::error::{Result, ensure};
use tenside_core::tensor::{DType, Device, Shape};
use tenside_graph::ops::{Elements, Literal};
use tenside_graph::{Argument, passes};
use tenside_onnx::{Axis, Options, TensorType};

use super::expect_no_bug;
use super::files::Folder;
use super::program::{DEVICES, evaluate, literal};
use crate::proto::{TensorData, WireDType};

/// Functions that call each other can expand to far more nodes than a file has.
const MAX_NODES: usize = 1000;
const MAX_ARGUMENT_BYTES: usize = 64 << 10;
/// The length of each axis that the model leaves open.
const OPEN_LEN: usize = 2;
/// A translation that never looks at its deadline shows as a hang.
const IMPORT_TIME: Duration = Duration::from_millis(50);

const SAMPLE_TEXT: &[u8] = "The ferry [PAD] één  山 ".as_bytes();
/// A PNG file of one pixel.
const SAMPLE_PICTURE: &[u8] = b"\
    \x89\x50\x4e\x47\x0d\x0a\x1a\x0a\x00\x00\x00\x0d\x49\x48\x44\x52\x00\x00\x00\x01\x00\x00\x00\
    \x01\x08\x02\x00\x00\x00\x90\x77\x53\xde\x00\x00\x00\x0c\x49\x44\x41\x54\x78\x9c\x63\x60\x64\
    \x62\x06\x00\x00\x0e\x00\x07\xd7\x6f\xe4\x78\x00\x00\x00\x00\x49\x45\x4e\x44\xae\x42\x60\x82";

/// Imports the folder that has these named files.
pub fn import(files: &[(&str, &[u8])]) {
    expect_no_bug(import_and_run(&Folder(files)));
    assert_eq!(DEVICES.cpu.budget().used(), 0, "memory is still reserved");
}

fn import_and_run(folder: &Folder) -> Result<()> {
    let options = Options {
        dtype: None,
        device: Device::Cpu,
        max_nodes: MAX_NODES,
        backends: &*DEVICES,
        budget: DEVICES.cpu.budget(),
        cancel: &Cancel::at(Some(Instant::now() + IMPORT_TIME)),
    };
    let mut imported = tenside_folders::import(folder, Path::new(""), &options)?;
    passes::optimise(&mut imported.graph, &*DEVICES, options.budget);
    let names = (imported.graph.inputs.iter()).map(|input| imported.graph.name_of(input.value));
    let parameters = names.zip(&imported.parameter_types);
    let arguments = parameters.map(|(name, declared)| argument(name, declared));
    let arguments = arguments.collect::<Result<_>>()?;
    evaluate(imported.graph, arguments)
}

fn argument(name: &str, declared: &TensorType) -> Result<Argument> {
    let shape = Shape::new(declared.shape.iter().map(|axis| match axis {
        Axis::Fixed(len) => *len,
        Axis::Any | Axis::Named(_) => OPEN_LEN,
    }))?;
    if declared.dtype == DType::String {
        let sample = match name {
            "images" => SAMPLE_PICTURE,
            "prompt_name" => b"",
            _ => SAMPLE_TEXT,
        };
        let strings = Elements::from_strings(&vec![sample; shape.count()])?;
        return Literal::new(DType::String, shape, strings).map(Argument::Literal);
    }
    let size = declared.dtype.size_bytes(&shape)?;
    ensure!(size <= MAX_ARGUMENT_BYTES, LimitExceeded, "it is too large");
    let data = TensorData {
        dtype: declared.dtype.to_wire().into(),
        shape: shape.to_wire(),
        data: vec![0; size].into(),
        ..TensorData::default()
    };
    literal(data).map(Argument::Literal)
}
