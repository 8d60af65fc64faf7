//! What the passes need from every op: its operands, its size, and its text.
//!
//! The `fields!` macro derives all three from a struct's fields.

use std::fmt::{self, Write};
use std::sync::Arc;

use tenside_core::kernel::{BinaryFn, Filter, ReduceKind, RowNormKind, Scalar, UnaryFn};
use tenside_core::tensor::{DType, Device};

use crate::value::{Dim, Value};

/// A field of an op. The defaults suit an attribute that has no heap memory.
pub(crate) trait Field {
    /// Calls `visit` with each value in the field, and the name of the innermost field that has it.
    fn visit(&self, _name: &'static str, _visit: &mut dyn FnMut(&'static str, Value)) {}

    fn visit_mut(&mut self, _visit: &mut dyn FnMut(&mut Value)) {}

    fn heap_bytes(&self) -> usize {
        0
    }

    /// Whether the text leaves it out.
    fn is_absent(&self) -> bool {
        false
    }

    /// Two fields have the same text only if they are equal, since that is how equal ops are found.
    fn print(&self, text: &mut String) -> fmt::Result;
}

/// Declares a struct whose fields are all [`Field`]s, and makes it one.
macro_rules! fields {
    ($(#[$doc:meta])* pub struct $name:ident {
        $($(#[$field_doc:meta])* pub $field:ident: $type:ty,)+
    }) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $type,)+
        }

        impl $crate::ops::fields::Field for $name {
            fn visit(&self, _: &'static str, visit: &mut dyn FnMut(&'static str, $crate::value::Value)) {
                $($crate::ops::fields::Field::visit(&self.$field, stringify!($field), visit);)+
            }

            fn visit_mut(&mut self, visit: &mut dyn FnMut(&mut $crate::value::Value)) {
                $($crate::ops::fields::Field::visit_mut(&mut self.$field, visit);)+
            }

            fn heap_bytes(&self) -> usize {
                0 $(+ $crate::ops::fields::Field::heap_bytes(&self.$field))+
            }

            fn print(&self, text: &mut String) -> std::fmt::Result {
                $crate::ops::fields::print_struct(&[$((stringify!($field), &self.$field),)+], text)
            }
        }
    };
}

/// Makes attributes of types whose `Debug` text says all about them.
macro_rules! debug_fields {
    ($($type:ty),+) => {
        $(impl $crate::ops::fields::Field for $type {
            fn print(&self, text: &mut String) -> std::fmt::Result {
                std::fmt::Write::write_fmt(text, format_args!("{self:?}"))
            }
        })+
    };
}

pub(super) use {debug_fields, fields};

pub(super) fn print_struct(fields: &[(&str, &dyn Field)], text: &mut String) -> fmt::Result {
    text.push('(');
    let given = fields.iter().filter(|(_, field)| !field.is_absent());
    for (nth, (name, field)) in given.enumerate() {
        write!(text, "{}{name}=", if nth == 0 { "" } else { ", " })?;
        field.print(text)?;
    }
    text.write_char(')')
}

debug_fields!(i64, u64, usize);
debug_fields!(UnaryFn, BinaryFn, ReduceKind, RowNormKind, Filter);

impl Field for DType {
    fn print(&self, text: &mut String) -> fmt::Result {
        write!(text, "{self}")
    }
}

impl Field for Device {
    fn print(&self, text: &mut String) -> fmt::Result {
        write!(text, "{self}")
    }
}

impl Field for bool {
    fn is_absent(&self) -> bool {
        !self
    }

    fn print(&self, text: &mut String) -> fmt::Result {
        write!(text, "{self}")
    }
}

impl Field for f64 {
    fn print(&self, text: &mut String) -> fmt::Result {
        match self.is_nan() {
            true => write!(text, "NaN:{:x}", self.to_bits()),
            false => write!(text, "{self:?}"),
        }
    }
}

impl Field for Scalar {
    fn print(&self, text: &mut String) -> fmt::Result {
        match self {
            Self::Float(value) => value.print(text),
            Self::Int(value) => write!(text, "{value}"),
        }
    }
}

impl Field for Arc<str> {
    fn heap_bytes(&self) -> usize {
        2 * size_of::<usize>() + self.len()
    }

    fn print(&self, text: &mut String) -> fmt::Result {
        write!(text, "{self:?}")
    }
}

impl Field for Value {
    fn visit(&self, name: &'static str, visit: &mut dyn FnMut(&'static str, Value)) {
        visit(name, *self);
    }

    fn visit_mut(&mut self, visit: &mut dyn FnMut(&mut Value)) {
        visit(self);
    }

    fn print(&self, text: &mut String) -> fmt::Result {
        write!(text, "{self}")
    }
}

/// Makes a field of an enum with two cases, each of which holds a field.
macro_rules! either_field {
    ($type:ty: $first:ident | $second:ident) => {
        impl $crate::ops::fields::Field for $type {
            fn visit(
                &self,
                name: &'static str,
                visit: &mut dyn FnMut(&'static str, $crate::value::Value),
            ) {
                match self {
                    Self::$first(field) => $crate::ops::fields::Field::visit(field, name, visit),
                    Self::$second(field) => $crate::ops::fields::Field::visit(field, name, visit),
                }
            }

            fn visit_mut(&mut self, visit: &mut dyn FnMut(&mut $crate::value::Value)) {
                match self {
                    Self::$first(field) => $crate::ops::fields::Field::visit_mut(field, visit),
                    Self::$second(field) => $crate::ops::fields::Field::visit_mut(field, visit),
                }
            }

            fn print(&self, text: &mut String) -> std::fmt::Result {
                match self {
                    Self::$first(field) => $crate::ops::fields::Field::print(field, text),
                    Self::$second(field) => $crate::ops::fields::Field::print(field, text),
                }
            }
        }
    };
}

pub(super) use either_field;

either_field!(Dim: Fixed | Size);

impl<T: Field> Field for Option<T> {
    fn visit(&self, name: &'static str, visit: &mut dyn FnMut(&'static str, Value)) {
        self.iter().for_each(|field| field.visit(name, visit));
    }

    fn visit_mut(&mut self, visit: &mut dyn FnMut(&mut Value)) {
        self.iter_mut().for_each(|field| field.visit_mut(visit));
    }

    fn heap_bytes(&self) -> usize {
        self.as_ref().map_or(0, Field::heap_bytes)
    }

    fn is_absent(&self) -> bool {
        self.is_none()
    }

    fn print(&self, text: &mut String) -> fmt::Result {
        match self {
            Some(field) => field.print(text),
            None => text.write_char('_'),
        }
    }
}

impl<T: Field> Field for Vec<T> {
    fn visit(&self, name: &'static str, visit: &mut dyn FnMut(&'static str, Value)) {
        self.iter().for_each(|field| field.visit(name, visit));
    }

    fn visit_mut(&mut self, visit: &mut dyn FnMut(&mut Value)) {
        self.iter_mut().for_each(|field| field.visit_mut(visit));
    }

    fn heap_bytes(&self) -> usize {
        self.capacity() * size_of::<T>() + self.iter().map(Field::heap_bytes).sum::<usize>()
    }

    fn is_absent(&self) -> bool {
        self.is_empty()
    }

    fn print(&self, text: &mut String) -> fmt::Result {
        text.push('[');
        for (nth, field) in self.iter().enumerate() {
            text.push_str(if nth == 0 { "" } else { ", " });
            field.print(text)?;
        }
        text.write_char(']')
    }
}
