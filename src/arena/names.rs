//! One namespace: a session's, or the server's.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use tenside_core::error::{Result, bail};
use tenside_core::memory::{HeapUse, Reservation};
use tenside_core::tensor::{Storage, Tensor};

use crate::stored_program::StoredProgram;

pub(crate) fn is_shared(name: &str) -> bool {
    name.starts_with("shared/")
}

#[derive(Clone)]
pub(crate) enum Value {
    Tensor(Tensor),
    Program(Arc<StoredProgram>),
}

impl Value {
    /// A tensor's storage, or a model's.
    fn storage(&self) -> &[Arc<Storage>] {
        match self {
            Self::Tensor(tensor) => std::slice::from_ref(&tensor.storage),
            Self::Program(program) => program.weights(),
        }
    }
}

/// One version of a name's value.
#[derive(Clone)]
pub(crate) struct Binding {
    pub(crate) version: u64,
    pub(crate) value: Value,
}

impl Binding {
    pub(crate) fn tensor(&self, name: &str) -> Result<&Tensor> {
        match &self.value {
            Value::Tensor(tensor) => Ok(tensor),
            Value::Program(_) => bail!(WrongKind, "{name:?} is a program, not a tensor"),
        }
    }

    pub(crate) fn program(&self, name: &str) -> Result<&Arc<StoredProgram>> {
        match &self.value {
            Value::Program(program) => Ok(program),
            Value::Tensor(_) => bail!(WrongKind, "{name:?} is a tensor, not a program"),
        }
    }
}

pub(super) struct Entry {
    pub(super) binding: Binding,
    /// Reserves the memory of the name, and of the tensor's layout or the program.
    _bookkeeping: Reservation,
    _on_heap: HeapUse,
}

impl Drop for Entry {
    fn drop(&mut self) {
        for storage in self.binding.value.storage() {
            storage.remove_name();
        }
    }
}

impl Entry {
    pub(super) fn new(binding: Binding, mut bookkeeping: Reservation) -> Self {
        for storage in binding.value.storage() {
            storage.add_name();
        }
        bookkeeping.set_lasting(true);
        Self {
            binding,
            _on_heap: HeapUse::new(bookkeeping.bytes()),
            _bookkeeping: bookkeeping,
        }
    }

    /// Whether dropping it may take long enough to hold up other calls.
    pub(super) fn is_slow_to_free(&self) -> bool {
        match &self.binding.value {
            Value::Tensor(tensor) => !tensor.storage.buffer().is_on_heap(),
            Value::Program(_) => true,
        }
    }

    /// Roughly the memory that an entry holds, apart from its storage.
    pub(super) fn size_bytes(name: &str, value: &Value) -> u64 {
        let own = match value {
            Value::Tensor(tensor) => 256 + 16 * tensor.layout.rank(),
            Value::Program(program) => program.size_bytes(),
        };
        (2 * size_of::<(String, Self)>() + name.len() + own) as u64
    }
}

pub(super) type Names = BTreeMap<String, Entry>;

/// In order, the names that start with `prefix` and come after `after`.
pub(super) fn under<'a>(
    names: &'a Names,
    prefix: &'a str,
    after: &str,
) -> impl Iterator<Item = (&'a String, &'a Binding)> + use<'a> {
    let start = if after < prefix {
        Bound::Included(prefix)
    } else {
        Bound::Excluded(after)
    };
    let entries = names.range::<str, _>((start, Bound::Unbounded));
    let entries = entries.take_while(move |(name, _)| name.starts_with(prefix));
    entries.map(|(name, entry)| (name, &entry.binding))
}

/// Removes the names that start with `prefix`, one at a time as the iterator advances.
pub(super) fn remove_under<'a>(
    names: &'a mut Names,
    prefix: &str,
) -> impl Iterator<Item = Entry> + use<'a> {
    let last = under(names, prefix, "")
        .last()
        .map(|(name, _)| name.clone());
    let start = Bound::Included(prefix.to_owned());
    let end = last.map_or_else(|| Bound::Excluded(prefix.to_owned()), Bound::Included);
    let removed = names.extract_if((start, end), |_, _| true);
    removed.map(|(_, entry)| entry)
}
