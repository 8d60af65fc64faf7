//! Reads an ONNX model from files in memory, translates it, and runs it on zeros.

use std::path::Path;
use std::time::{Duration, Instant};

use tenside_core::backend::{Backend, Cancel};
use tenside_core::error::{Result, ensure};
use tenside_core::tensor::{Device, Shape};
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
    let mut imported = tenside_folders::import(folder, Path::new(""), 1, &options)?;
    passes::optimise(&mut imported.graph, &*DEVICES, options.budget);
    let arguments = imported.parameter_types.iter().map(zeros);
    evaluate(imported.graph, arguments.collect::<Result<_>>()?)
}

fn zeros(declared: &TensorType) -> Result<Argument> {
    let shape = Shape::new(declared.shape.iter().map(|axis| match axis {
        Axis::Fixed(len) => *len,
        Axis::Any | Axis::Named(_) => OPEN_LEN,
    }))?;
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
