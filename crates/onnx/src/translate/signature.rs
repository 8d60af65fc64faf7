//! The model's inputs and outputs, as the parameters and results of a program.

use std::collections::HashMap;
use std::sync::Arc;

use tenside_core::error::{Result, bail, ensure};
use tenside_core::kernel::Provenance;
use tenside_core::tensor::{DType, Shape};
use tenside_formats::Quoted;
use tenside_graph::ops::{AxisType, CheckSignature, TypedParameter};
use tenside_graph::{Dim, InputKind, Output, Value};

use crate::builder::{Builder, Tensor};
use crate::model::{Dimension, ValueInfo, ValueType};

pub struct TensorType {
    pub dtype: DType,
    pub shape: Vec<Axis>,
}

#[derive(Clone)]
pub enum Axis {
    Any,
    Fixed(usize),
    Named(String),
}

fn axis_of(dimension: &Dimension) -> Axis {
    match dimension {
        Dimension::Fixed(len) => Axis::Fixed(*len),
        // Some exporters write these for every length that is not known, equal or not.
        Dimension::Named(name) if !["", "?", "-1", "None"].contains(&name.as_str()) => {
            Axis::Named(name.clone())
        }
        _ => Axis::Any,
    }
}

pub(super) fn parameter_type(input: &ValueInfo) -> Result<TensorType> {
    match &input.value_type {
        ValueType::Tensor {
            element_type,
            shape: Some(shape),
        } => {
            Shape::check_rank(shape.len())?;
            Ok(TensorType {
                dtype: element_type.dtype()?,
                shape: shape.iter().map(axis_of).collect(),
            })
        }
        ValueType::Other(kind) => bail!(Unsupported, "it is {kind}, not a tensor"),
        _ => bail!(Unsupported, "its element type and rank must be declared"),
    }
}

/// The names of the signature's sizes.
pub(super) type SizeNames = HashMap<Value, Arc<str>>;

/// Adds the parameters to an empty graph, with the node that checks their arguments.
pub(super) fn add_parameters(
    b: &Builder,
    parameters: &[(&str, &TensorType)],
) -> Result<(Vec<Tensor>, SizeNames)> {
    let mut state = b.state();
    let mut indices = HashMap::new();
    let mut signature = CheckSignature {
        parameters: Vec::new(),
        size_names: Vec::new(),
    };
    for &(name, declared) in parameters {
        let axes = declared.shape.iter().map(|axis| match axis {
            Axis::Any => AxisType::Any,
            Axis::Fixed(len) => AxisType::Fixed(*len),
            Axis::Named(name) => AxisType::Named(*indices.entry(name).or_insert_with(|| {
                signature.size_names.push(name.as_str().into());
                signature.size_names.len() - 1
            })),
        });
        signature.parameters.push(TypedParameter {
            name: name.into(),
            value: state.graph.add_input(name, InputKind::Parameter),
            dtype: Some(declared.dtype),
            shape: Some(axes.collect()),
        });
    }
    let names = &signature.size_names;
    let sizes = (state.graph).add(signature.clone(), names, &Provenance::default())?;
    let sizes = sizes.to_vec();
    drop(state);

    let length = |axis: &AxisType| match *axis {
        AxisType::Any => None,
        AxisType::Fixed(len) => Some(Dim::Fixed(len as i64)),
        AxisType::Named(index) => Some(Dim::Size(sizes[index])),
    };
    let describe = |(parameter, (_, declared)): (&TypedParameter, &(&str, &TensorType))| {
        let lens = parameter.shape.iter().flatten().map(length).collect();
        b.describe(parameter.value, declared.dtype, lens)
    };
    let tensors = signature.parameters.iter().zip(parameters).map(describe);
    let tensors = tensors.collect::<Result<_>>()?;
    Ok((
        tensors,
        sizes.into_iter().zip(signature.size_names).collect(),
    ))
}

/// Makes a tensor one of the graph's outputs. Its type is the one that it really has, since files
/// often declare the lengths of the example that they were exported with.
pub(super) fn add_result(
    b: &Builder,
    output: &ValueInfo,
    tensor: &Tensor,
    size_names: &SizeNames,
) -> Result<TensorType> {
    if let ValueType::Tensor { element_type, .. } = &output.value_type
        && element_type.0 != 0
    {
        ensure!(
            element_type.dtype()? == tensor.dtype(),
            InvalidFile,
            "the output {} is declared as {element_type}, but is {tensor}",
            Quoted(&output.name)
        );
    }
    b.begin_step(Provenance::default());
    let value = b.place(b.value(tensor)?)?;
    let name = output.name.clone();
    b.state().graph.outputs.push(Output { name, value });
    let axis = |len: &Dim| match len {
        Dim::Fixed(len) => Axis::Fixed(*len as usize),
        Dim::Size(size) => (size_names.get(size)).map_or(Axis::Any, |x| Axis::Named(x.to_string())),
    };
    Ok(TensorType {
        dtype: tensor.dtype(),
        shape: tensor.shape().iter().map(axis).collect(),
    })
}
