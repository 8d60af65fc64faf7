//! The types that a request declares for its parameters.

use std::collections::{BTreeMap, HashMap};

use tenside_core::error::{Error, Result, bail, ensure};
use tenside_core::tensor::{DType, Shape};
use tenside_graph::Value;
use tenside_graph::ops::{AxisType, CheckSignature, Flatten, Op, Reshape, TypedParameter};

use crate::proto::size::Kind;
use crate::proto::{Size, TensorType, WireDType};

/// The op that checks arguments against these types.
pub(super) fn check_of(
    types: &BTreeMap<String, TensorType>,
    parameters: &HashMap<String, Value>,
) -> Result<CheckSignature> {
    let mut sizes = SizeNames {
        parameters,
        indices: HashMap::new(),
    };
    let mut typed = Vec::with_capacity(types.len());
    for (name, declared) in types {
        let Some(&value) = parameters.get(name) else {
            bail!(
                InvalidProgram,
                "{name:?} has a type, but is not a parameter"
            );
        };
        let in_type = |error: Error| error.context(format!("the type of {name:?}"));
        typed.push(TypedParameter {
            name: name.as_str().into(),
            value,
            dtype: DType::from_optional_wire(declared.dtype).map_err(in_type)?,
            shape: sizes.shape_of(declared).map_err(in_type)?,
        });
    }
    // Errors then name the parameters in the order in which they were declared.
    typed.sort_by_key(|parameter| parameter.value);
    let mut names: Vec<_> = sizes.indices.into_iter().collect();
    names.sort_by_key(|&(_, index)| index);
    Ok(CheckSignature {
        parameters: typed,
        size_names: names.into_iter().map(|(name, _)| name.into()).collect(),
    })
}

/// The op that makes a single string a list of one, or the reverse, if the parameter takes either.
pub(super) fn to_declared_rank(parameter: &TypedParameter) -> Option<Op> {
    let input = parameter.value;
    match (parameter.dtype?, parameter.shape.as_deref()?) {
        (DType::String, []) => Some(Op::from(Reshape {
            input,
            shape: Vec::new(),
            like: None,
        })),
        (DType::String, [_]) => Some(Op::from(Flatten {
            input,
            start_axis: 0,
            end_axis: -1,
        })),
        _ => None,
    }
}

/// Numbers the names of sizes as they are met.
struct SizeNames<'a> {
    parameters: &'a HashMap<String, Value>,
    indices: HashMap<&'a str, usize>,
}

impl<'a> SizeNames<'a> {
    fn shape_of(&mut self, declared: &'a TensorType) -> Result<Option<Vec<AxisType>>> {
        if declared.any_shape {
            ensure!(
                declared.shape.is_empty(),
                InvalidAttribute,
                "give `shape` or `any_shape`, not both"
            );
            return Ok(None);
        }
        Shape::check_rank(declared.shape.len())?;
        let axes = declared.shape.iter().map(|size| self.axis_of(size));
        axes.collect::<Result<_>>().map(Some)
    }

    fn axis_of(&mut self, size: &'a Size) -> Result<AxisType> {
        match &size.kind {
            None => Ok(AxisType::Any),
            Some(Kind::Value(len)) => Ok(AxisType::Fixed(Shape::from_wire(&[*len])?[0])),
            Some(Kind::Name(name)) => {
                ensure!(!name.is_empty(), InvalidProgram, "a size has an empty name");
                ensure!(
                    !self.parameters.contains_key(name),
                    InvalidProgram,
                    "{name:?} names both a size and a parameter"
                );
                let next = self.indices.len();
                Ok(AxisType::Named(*self.indices.entry(name).or_insert(next)))
            }
        }
    }
}
