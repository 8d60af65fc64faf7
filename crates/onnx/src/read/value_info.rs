//! Reads the name and the type of a graph's input or output.

use tenside_core::error::Result;

use super::wire::{Field, Wire};
use crate::element_type::ElementType;
use crate::model::{Dimension, ValueInfo, ValueType};

pub(super) fn read(wire: &mut Wire, message: Field) -> Result<ValueInfo> {
    let end = wire.end_of(message)?;
    let mut info = ValueInfo {
        name: String::new(),
        value_type: ValueType::Undeclared,
    };
    while let Some(field) = wire.field(end)? {
        match field.number {
            1 => info.name = wire.string(field)?,
            2 => info.value_type = value_type(wire, field)?,
            _ => wire.skip(field)?,
        }
    }
    Ok(info)
}

fn value_type(wire: &mut Wire, message: Field) -> Result<ValueType> {
    let end = wire.end_of(message)?;
    let mut found = ValueType::Undeclared;
    while let Some(field) = wire.field(end)? {
        found = match field.number {
            1 => tensor_type(wire, field)?,
            4 => ValueType::Other("a sequence"),
            5 => ValueType::Other("a map"),
            7 => ValueType::Other("an opaque value"),
            8 => ValueType::Other("a sparse tensor"),
            9 => ValueType::Other("an optional value"),
            _ => found,
        };
        wire.skip(field)?;
    }
    Ok(found)
}

fn tensor_type(wire: &mut Wire, message: Field) -> Result<ValueType> {
    let end = wire.end_of(message)?;
    let mut element_type = ElementType(0);
    let mut shape = None;
    while let Some(field) = wire.field(end)? {
        match field.number {
            1 => element_type = ElementType(wire.int(field)?),
            2 => shape = Some(dimensions(wire, field)?),
            _ => wire.skip(field)?,
        }
    }
    Ok(ValueType::Tensor {
        element_type,
        shape,
    })
}

fn dimensions(wire: &mut Wire, message: Field) -> Result<Vec<Dimension>> {
    let end = wire.end_of(message)?;
    let mut shape = Vec::new();
    while let Some(field) = wire.field(end)? {
        match field.number {
            1 => {
                let size = dimension(wire, field)?;
                wire.charge.push(&mut shape, size)?;
            }
            _ => wire.skip(field)?,
        }
    }
    Ok(shape)
}

fn dimension(wire: &mut Wire, message: Field) -> Result<Dimension> {
    let end = wire.end_of(message)?;
    let mut size = Dimension::Unknown;
    while let Some(field) = wire.field(end)? {
        match field.number {
            1 => {
                let value = usize::try_from(wire.int(field)?);
                size = value.map_or(Dimension::Unknown, Dimension::Fixed);
            }
            2 => {
                size = match wire.string(field)? {
                    name if name.is_empty() => Dimension::Unknown,
                    name => Dimension::Named(name),
                };
            }
            _ => wire.skip(field)?,
        }
    }
    Ok(size)
}
