//! Reads a `TensorProto` or a `SparseTensorProto`.

use tenside_core::error::{Error, Reason, Result, bail, ensure, error};
use tenside_core::tensor::{DType, Layout, Shape};
use tenside_formats::{Quoted, shape_heap_bytes};

use super::elements::{Description, Elements};
use super::external::{ExternalData, Place};
use super::options::ReadOptions;
use super::sparse;
use super::wire::{Field, Value, Wire};
use crate::element_type::ElementType;
use crate::model::Constant;

/// What a tensor's storage takes on the heap besides its elements, and their padding.
const STORAGE_BYTES: usize = 256;
/// The value of `data_location` that means another file.
const EXTERNAL: i64 = 1;

/// A field of `TensorProto` that holds numbers.
#[derive(Clone, Copy, PartialEq)]
enum DataField {
    Raw,
    Float,
    Double,
    Int32,
    Int64,
    Uint64,
}

impl DataField {
    fn of_number(number: u64) -> Option<Self> {
        Some(match number {
            4 => Self::Float,
            5 => Self::Int32,
            7 => Self::Int64,
            9 => Self::Raw,
            10 => Self::Double,
            11 => Self::Uint64,
            _ => return None,
        })
    }

    /// Where a dtype's elements are, if not in `raw_data`. Small floats are there as their bits.
    fn of_dtype(dtype: DType) -> Self {
        match dtype {
            DType::F32 => Self::Float,
            DType::F64 => Self::Double,
            DType::I64 => Self::Int64,
            DType::U32 | DType::U64 => Self::Uint64,
            _ => Self::Int32,
        }
    }

    fn item_bytes(self) -> usize {
        match self {
            Self::Raw => 1,
            Self::Float | Self::Int32 => 4,
            Self::Double | Self::Int64 | Self::Uint64 => 8,
        }
    }

    fn has_varints(self) -> bool {
        matches!(self, Self::Int32 | Self::Int64 | Self::Uint64)
    }
}

struct Data {
    field: DataField,
    /// How many bytes of each item `elements` holds.
    item_bytes: usize,
    elements: Elements,
}

/// The fields of a `TensorProto`, which may come in any order.
#[derive(Default)]
struct TensorFields {
    name: String,
    dims: Vec<i64>,
    data_type: Option<ElementType>,
    data: Option<Data>,
    place: Place,
    is_external: bool,
}

pub(super) struct TensorReader<'r, 'a> {
    pub(super) wire: &'r mut Wire<'a>,
    pub(super) external: &'r mut ExternalData<'a>,
    pub(super) options: &'a ReadOptions<'a>,
}

impl TensorReader<'_, '_> {
    /// The tensor and its name.
    pub(super) fn dense(&mut self, message: Field) -> Result<(String, Constant)> {
        self.tensor(message, false)
    }

    pub(super) fn sparse(&mut self, message: Field) -> Result<(String, Constant)> {
        let end = self.wire.end_of(message)?;
        let mut values = None;
        let mut indices = None;
        let mut dims = Vec::new();
        while let Some(field) = self.wire.field(end)? {
            match field.number {
                1 => values = Some(self.tensor(field, true)?),
                2 => indices = self.tensor(field, true)?.1.tensor,
                3 => self.wire.push_ints(field, &mut dims)?,
                _ => self.wire.skip(field)?,
            }
        }
        let Some((name, mut constant)) = values else {
            return Err(self.wire.damaged("a sparse tensor has no values"));
        };
        if let Some(values) = &constant.tensor {
            // A tensor that is all zeros may leave its indices out.
            let mut no_indices = values.clone();
            no_indices.dtype = DType::I64;
            no_indices.layout = Layout::contiguous(Shape::new([0])?);
            let indices = indices.unwrap_or(no_indices);
            let dense = shape_of(&dims)
                .and_then(|shape| sparse::to_dense(values, &indices, shape, self.options));
            constant.tensor = Some(dense.map_err(|error| in_tensor(error, &name))?);
        }
        Ok((name, constant))
    }

    /// External data is left until later, unless `is_needed_now`.
    fn tensor(&mut self, message: Field, is_needed_now: bool) -> Result<(String, Constant)> {
        let mut fields = TensorFields::default();
        let constant = self
            .read_fields(message, &mut fields)
            .and_then(|()| self.constant(&mut fields, is_needed_now));
        let constant = constant.map_err(|error| in_tensor(error, &fields.name))?;
        Ok((fields.name, constant))
    }

    fn read_fields(&mut self, message: Field, fields: &mut TensorFields) -> Result<()> {
        let end = self.wire.end_of(message)?;
        while let Some(field) = self.wire.field(end)? {
            if let Some(data_field) = DataField::of_number(field.number) {
                self.read_data(field, data_field, end, fields)?;
                continue;
            }
            match field.number {
                1 => {
                    self.wire.push_ints(field, &mut fields.dims)?;
                    Shape::check_rank(fields.dims.len())?;
                }
                2 => fields.data_type = Some(ElementType(self.wire.int(field)?)),
                3 => bail!(Unsupported, "it is stored in segments"),
                8 => fields.name = self.wire.string(field)?,
                13 => self.read_place_entry(field, &mut fields.place)?,
                14 => fields.is_external = self.wire.int(field)? == EXTERNAL,
                _ => self.wire.skip(field)?,
            }
        }
        Ok(())
    }

    fn read_place_entry(&mut self, message: Field, place: &mut Place) -> Result<()> {
        let end = self.wire.end_of(message)?;
        let mut key = String::new();
        let mut value = String::new();
        while let Some(field) = self.wire.field(end)? {
            match field.number {
                1 => key = self.wire.string(field)?,
                2 => value = self.wire.string(field)?,
                _ => self.wire.skip(field)?,
            }
        }
        place.set(&key, value)
    }

    /// Reads one item, or a packed run of them. The tensor's message ends at `tensor_end`.
    fn read_data(
        &mut self,
        field: Field,
        data_field: DataField,
        tensor_end: u64,
        fields: &mut TensorFields,
    ) -> Result<()> {
        let is_empty = matches!(field.value, Value::Bytes { end } if end == self.wire.position());
        let has_no_dtype = (fields.data_type).is_some_and(|known| known.stored_dtype().is_none());
        if is_empty || has_no_dtype {
            return self.wire.skip(field);
        }
        let data = match fields.data.take() {
            Some(data) => data,
            None => self.start_data(field, data_field, tensor_end, fields)?,
        };
        let data = fields.data.insert(data);
        ensure!(
            data.field == data_field,
            InvalidFile,
            "it has elements in two of its fields"
        );
        let options = self.options;
        let item_bytes = data.item_bytes;
        let mut push = |item: u64| {
            let slot = data.elements.extend(item_bytes, options)?;
            slot.copy_from_slice(&item.to_le_bytes()[..item_bytes]);
            Ok(())
        };
        match (field.value, data_field) {
            (Value::Fixed32(bits), DataField::Float) => push(bits.into()),
            (Value::Fixed64(bits), DataField::Double) => push(bits),
            (Value::Varint(item), _) if data_field.has_varints() => push(item),
            (Value::Bytes { end }, _) if data_field.has_varints() => {
                while self.wire.has_more(end)? {
                    push(self.wire.varint()?)?;
                }
                Ok(())
            }
            (Value::Bytes { end }, _) => {
                let len = (end - self.wire.position()) as usize;
                self.wire.fill(data.elements.extend(len, options)?)
            }
            _ => Err(self.wire.wrong_type(field)),
        }
    }

    /// Writers put the type and the sizes before the elements, and then the buffer never grows.
    fn start_data(
        &self,
        field: Field,
        data_field: DataField,
        tensor_end: u64,
        fields: &TensorFields,
    ) -> Result<Data> {
        let description = describe(fields).ok().flatten();
        let item_bytes = match &description {
            Some(known) if data_field.has_varints() => known.dtype.block_bytes(),
            _ => data_field.item_bytes(),
        };
        let capacity = match field.value {
            Value::Bytes { end } if !data_field.has_varints() => end - self.wire.position(),
            _ => {
                // Each item that is still to come takes a byte or more of the message.
                let most_items = tensor_end.saturating_sub(self.wire.position()) + 1;
                let expected = description.map_or(0, |known| known.packed_bytes());
                most_items
                    .saturating_mul(item_bytes as u64)
                    .min(expected as u64)
            }
        };
        Ok(Data {
            field: data_field,
            item_bytes,
            elements: Elements::with_capacity(capacity as usize, self.options)?,
        })
    }

    fn constant(&mut self, fields: &mut TensorFields, is_needed_now: bool) -> Result<Constant> {
        let Some(element_type) = fields.data_type else {
            bail!(InvalidFile, "it has no element type");
        };
        let Some(description) = describe(fields)? else {
            return Ok(Constant {
                element_type,
                tensor: None,
            });
        };
        let heap_bytes = STORAGE_BYTES + shape_heap_bytes(&description.shape);
        self.wire.charge.add(heap_bytes)?;
        let place = std::mem::take(&mut fields.place);
        let tensor = match (fields.is_external, fields.data.take()) {
            (true, Some(_)) => bail!(InvalidFile, "it has both external data and its own"),
            (true, None) if is_needed_now => self.external.read_now(&place, &description)?,
            (true, None) => self.external.read_later(&fields.name, place, description)?,
            (false, Some(data)) => {
                as_raw(data, &description)?.into_tensor(&description, self.options)?
            }
            (false, None) => {
                Elements::with_capacity(0, self.options)?.into_tensor(&description, self.options)?
            }
        };
        Ok(Constant {
            element_type,
            tensor: Some(tensor),
        })
    }
}

/// `None` unless the element type is known, and has a dtype.
fn describe(fields: &TensorFields) -> Result<Option<Description>> {
    let Some(element_type) = fields.data_type else {
        return Ok(None);
    };
    let Some(dtype) = element_type.stored_dtype() else {
        return Ok(None);
    };
    Ok(Some(Description {
        element_type,
        dtype,
        shape: shape_of(&fields.dims)?,
    }))
}

fn shape_of(dims: &[i64]) -> Result<Shape> {
    Shape::from_wire(dims).map_err(|error| match error.reason {
        Reason::InvalidShape => error!(InvalidFile, "{error}"),
        _ => error,
    })
}

/// The bytes that `raw_data` would have.
fn as_raw(mut data: Data, description: &Description) -> Result<Elements> {
    if data.field == DataField::Raw {
        return Ok(data.elements);
    }
    let element_bytes = description.dtype.block_bytes();
    ensure!(
        data.field == DataField::of_dtype(description.dtype) && data.item_bytes >= element_bytes,
        InvalidFile,
        "its elements are in the field of another type than {}",
        description.element_type
    );
    if data.item_bytes > element_bytes {
        data.elements.narrow(data.item_bytes, element_bytes);
    }
    Ok(data.elements)
}

fn in_tensor(error: Error, name: &str) -> Error {
    match name {
        "" => error.context("a tensor"),
        _ => error.context(format!("tensor {}", Quoted(name))),
    }
}
