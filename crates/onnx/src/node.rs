//! A node as a translation sees it. It notes which inputs and attributes are read, so that none is
//! ignored in silence.

use std::cell::Cell;

use tenside_core::error::{Error, Result, bail, ensure, error};
use tenside_core::tensor::DType;

use crate::builder::Tensor;
use crate::element_type::ElementType;
use crate::model::{Attribute, Constant};

pub(crate) struct Node<'a> {
    /// The version of the op's domain that the model uses.
    pub(crate) opset: i64,
    inputs: Vec<Noted<Option<Tensor>>>,
    attributes: Vec<(&'a str, Noted<&'a Attribute>)>,
    outputs: &'a [String],
}

struct Noted<T> {
    item: T,
    is_read: Cell<bool>,
}

impl<T> Noted<T> {
    fn new(item: T) -> Self {
        Self {
            item,
            is_read: Cell::new(false),
        }
    }

    fn read(&self) -> &T {
        self.is_read.set(true);
        &self.item
    }
}

/// The error for a value of an attribute that a translation does not know.
pub(crate) fn unsupported_setting(name: &str, value: impl std::fmt::Debug) -> Error {
    error!(Unsupported, "{name} = {value:?} is not supported")
}

pub(crate) fn tensor_of(constant: &Constant) -> Result<Tensor> {
    let element_type = constant.element_type;
    let Some(tensor) = constant.tensor.clone().map(Tensor::from_constant) else {
        bail!(
            Unsupported,
            "the element type {element_type} is not supported"
        );
    };
    Ok(match element_type {
        ElementType::INT4 | ElementType::UINT4 => tensor.into_four_bit(),
        _ => tensor,
    })
}

impl<'a> Node<'a> {
    pub(crate) fn new(
        opset: i64,
        inputs: Vec<Option<Tensor>>,
        attributes: &[(&'a str, &'a Attribute)],
        outputs: &'a [String],
    ) -> Self {
        let note = |&(name, attribute)| (name, Noted::new(attribute));
        Self {
            opset,
            inputs: inputs.into_iter().map(Noted::new).collect(),
            attributes: attributes.iter().map(note).collect(),
            outputs,
        }
    }

    /// Refuses the node if its translation left an input or an attribute unread.
    pub(crate) fn check_all_read(&self) -> Result<()> {
        for (name, attribute) in &self.attributes {
            ensure!(
                attribute.is_read.get(),
                Unsupported,
                "the attribute {name:?} is not supported"
            );
        }
        for (index, input) in self.inputs.iter().enumerate() {
            ensure!(
                input.is_read.get() || input.item.is_none(),
                Unsupported,
                "input {index} is not supported"
            );
        }
        Ok(())
    }

    pub(crate) fn input(&self, index: usize) -> Result<&Tensor> {
        (self.optional(index)).ok_or_else(|| error!(InvalidFile, "input {index} is missing"))
    }

    pub(crate) fn optional(&self, index: usize) -> Option<&Tensor> {
        self.inputs.get(index)?.read().as_ref()
    }

    /// All of the inputs, of which none may be left out.
    pub(crate) fn inputs(&self) -> Result<Vec<Tensor>> {
        let indices = 0..self.inputs.len().max(1);
        indices.map(|index| self.input(index).cloned()).collect()
    }

    /// How many outputs it lists, named or not.
    pub(crate) fn output_count(&self) -> usize {
        self.outputs.len()
    }

    /// Whether an optional output is asked for.
    pub(crate) fn wants(&self, output: usize) -> bool {
        (self.outputs.get(output)).is_some_and(|name| !name.is_empty())
    }

    pub(crate) fn attribute(&self, name: &str) -> Option<&'a Attribute> {
        let found = self.attributes.iter().find(|(own, _)| *own == name);
        found.map(|(_, attribute)| *attribute.read())
    }

    /// Accepts an attribute that has no effect on inference, whatever its value.
    pub(crate) fn has_no_effect(&self, name: &str) {
        self.attribute(name);
    }

    fn typed<T>(
        &self,
        name: &str,
        kind: &str,
        convert: impl FnOnce(&'a Attribute) -> Option<T>,
    ) -> Result<Option<T>> {
        let wrong_kind = || error!(InvalidFile, "the attribute {name:?} must be {kind}");
        let converted = self.attribute(name).map(convert);
        converted.map(|own| own.ok_or_else(wrong_kind)).transpose()
    }

    /// The attribute that `read` gives, which must be there: `node.required("to", Node::int)`.
    pub(crate) fn required<T>(
        &self,
        name: &str,
        read: impl FnOnce(&Self, &str) -> Result<Option<T>>,
    ) -> Result<T> {
        read(self, name)?.ok_or_else(|| error!(InvalidFile, "the attribute {name:?} is missing"))
    }

    pub(crate) fn int(&self, name: &str) -> Result<Option<i64>> {
        self.typed(name, "an integer", |attribute| match attribute {
            Attribute::Int(number) => Some(*number),
            _ => None,
        })
    }

    pub(crate) fn int_or(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.int(name)?.unwrap_or(default))
    }

    /// Accepts an integer attribute only where it is absent or has this value.
    pub(crate) fn only_supports(&self, name: &str, supported: i64) -> Result<()> {
        match self.int_or(name, supported)? {
            given if given == supported => Ok(()),
            other => Err(unsupported_setting(name, other)),
        }
    }

    pub(crate) fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int(name)?.map_or(default, |number| number != 0))
    }

    pub(crate) fn float(&self, name: &str) -> Result<Option<f64>> {
        self.typed(name, "a float", |attribute| match attribute {
            Attribute::Float(number) => Some(f64::from(*number)),
            _ => None,
        })
    }

    /// A default is an f32, as the attribute would be.
    pub(crate) fn float_or(&self, name: &str, default: f32) -> Result<f64> {
        Ok(self.float(name)?.unwrap_or(default.into()))
    }

    pub(crate) fn string(&self, name: &str) -> Result<Option<&'a str>> {
        self.typed(name, "a string", |attribute| match attribute {
            Attribute::String(text) => Some(text.as_str()),
            _ => None,
        })
    }

    pub(crate) fn string_or(&self, name: &str, default: &'a str) -> Result<&'a str> {
        Ok(self.string(name)?.unwrap_or(default))
    }

    pub(crate) fn ints(&self, name: &str) -> Result<Option<&'a [i64]>> {
        self.typed(name, "a list of integers", |attribute| match attribute {
            Attribute::Ints(numbers) => Some(&numbers[..]),
            _ => None,
        })
    }

    pub(crate) fn floats(&self, name: &str) -> Result<Option<Vec<f64>>> {
        self.typed(name, "a list of floats", |attribute| match attribute {
            Attribute::Floats(numbers) => Some(numbers.iter().copied().map(f64::from).collect()),
            _ => None,
        })
    }

    pub(crate) fn strings(&self, name: &str) -> Result<Option<&'a [String]>> {
        self.typed(name, "a list of strings", |attribute| match attribute {
            Attribute::Strings(texts) => Some(&texts[..]),
            _ => None,
        })
    }

    pub(crate) fn tensor(&self, name: &str) -> Result<Option<Tensor>> {
        let constant = self.typed(name, "a tensor", |attribute| match attribute {
            Attribute::Tensor(constant) => Some(constant),
            _ => None,
        });
        constant?.map(tensor_of).transpose()
    }

    /// An attribute that holds an element type's number.
    pub(crate) fn dtype(&self, name: &str) -> Result<Option<DType>> {
        let number = self.int(name)?;
        number.map(|own| ElementType(own).dtype()).transpose()
    }
}
