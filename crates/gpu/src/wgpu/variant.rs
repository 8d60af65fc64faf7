//! Splits a launch into a variant, which is compiled, and the arguments that are passed to it.

use std::borrow::Cow;

use tenside_core::memory::Buffer;
use tenside_core::tensor::{DType, Kind};

use crate::launches::{Argument, Elements, Launch, SlotBuffers, Template, Value, View};

/// All that a kernel's source depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Variant {
    pub(super) template: Template,
    pub(super) defines: Vec<(&'static str, String)>,
    pub(super) formula: Vec<Value>,
    /// Each parameter's name, the index of its first argument, and its kind.
    pub(super) parameters: Vec<(Cow<'static, str>, usize, Parameter)>,
    pub(super) argument_count: usize,
    /// Whether the buffer that reports a bad index is bound, ahead of `buffers`.
    pub(super) checks_indices: bool,
    pub(super) buffers: Vec<Access>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Access {
    Read,
    Words,
    /// Threads write parts of words, and so need atomics.
    Fields,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Parameter {
    Number,
    Fixed(i64),
    View(ViewForm),
}

/// A view's arguments are its offset, dtype and ranks, and then each outer and each inner axis.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ViewForm {
    pub(super) stored: Stored,
    /// An index into the variant's `buffers`.
    pub(super) buffer: usize,
    pub(super) outer: Indexing,
    pub(super) inner: Indexing,
    /// How many consecutive elements are known to fill each 32-bit word, starting from the first.
    pub(super) per_word: usize,
}

/// What a variant knows of a view's dtype. A small launch knows only the family, and passes the
/// dtype as an argument.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Stored {
    Absent,
    Constant,
    Known(DType),
    /// f16, bf16 or f32.
    Floats,
    /// bool, or any integer but u64.
    Integers,
}

/// How an index becomes a position. The number is how many axes the arguments hold.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Indexing {
    Dense,
    Unrolled(usize),
    Looped(usize),
}

impl Indexing {
    fn new(axes: &[(usize, isize)], specialised: bool) -> Self {
        match axes {
            [(_, 1)] if specialised => Self::Dense,
            _ if specialised || axes.len() == 1 => Self::Unrolled(axes.len()),
            _ => Self::Looped(axes.len()),
        }
    }

    pub(super) fn axis_count(self) -> usize {
        match self {
            Self::Dense => 1,
            Self::Unrolled(count) | Self::Looped(count) => count,
        }
    }
}

/// A variant, and what to run it with.
pub(super) struct Dispatch<'a> {
    pub(super) variant: Variant,
    pub(super) arguments: Vec<[u32; 4]>,
    pub(super) buffers: Vec<&'a Buffer>,
}

/// Packs a number as an argument: its 64 bits, and then its value as an f32 if they are an f64.
fn number(bits: u64) -> [u32; 4] {
    let single = f64::from_bits(bits) as f32;
    [bits as u32, (bits >> 32) as u32, single.to_bits(), 0]
}

impl<'a> Dispatch<'a> {
    pub(super) fn new(
        launch: &Launch,
        slot_buffers: &'a SlotBuffers<'_>,
        ticket: Option<u64>,
    ) -> Self {
        let mut dispatch = Self {
            variant: Variant {
                template: launch.template,
                defines: launch.defines.clone(),
                formula: launch.formula.clone(),
                parameters: Vec::with_capacity(launch.arguments.len() + 2),
                argument_count: 0,
                checks_indices: ticket.is_some(),
                buffers: Vec::new(),
            },
            arguments: Vec::with_capacity(64),
            buffers: Vec::new(),
        };
        dispatch.bind_written(launch, slot_buffers);
        let own = [
            ("blocks", launch.blocks as u64),
            ("ticket", ticket.unwrap_or(0)),
        ];
        let own = own.map(|(name, value)| (name.into(), Argument::Integer(value as i64)));
        for (name, argument) in own.iter().chain(&launch.arguments) {
            let at = dispatch.arguments.len();
            let mut pass = |bits| {
                dispatch.arguments.push(number(bits));
                Parameter::Number
            };
            let parameter = match *argument {
                Argument::Setting(value) if launch.specialised => Parameter::Fixed(value),
                Argument::Setting(value) | Argument::Integer(value) => pass(value as u64),
                Argument::Float(value) => pass(value.to_bits()),
                Argument::View(ref view) => {
                    Parameter::View(dispatch.view(view, slot_buffers, launch.specialised))
                }
            };
            dispatch
                .variant
                .parameters
                .push((name.clone(), at, parameter));
        }
        dispatch.variant.argument_count = dispatch.arguments.len();
        dispatch
    }

    /// Binds the buffers that the launch writes. Each is bound once for all of its views, since a
    /// shader may assume that bindings do not overlap.
    fn bind_written(&mut self, launch: &Launch, slot_buffers: &'a SlotBuffers<'_>) {
        let written = launch.template.written_views();
        for (name, argument) in &launch.arguments {
            if let Argument::View(view) = argument
                && let Elements::Stored(slot, dtype) = view.elements
                && written.contains(&&**name)
            {
                let access = match stored(dtype, launch.specialised) {
                    Stored::Known(dtype) if dtype.block_bytes() >= 4 => Access::Words,
                    _ => Access::Fields,
                };
                let nth = self.bind(slot_buffers.find(slot));
                self.variant.buffers[nth] = self.variant.buffers[nth].max(access);
            }
        }
    }

    fn bind(&mut self, buffer: &'a Buffer) -> usize {
        let mut bound = self.buffers.iter().zip(&self.variant.buffers);
        let found = bound
            .position(|(&other, &access)| std::ptr::eq(other, buffer) && access != Access::Read);
        found.unwrap_or_else(|| {
            self.buffers.push(buffer);
            self.variant.buffers.push(Access::Read);
            self.buffers.len() - 1
        })
    }

    fn view(
        &mut self,
        view: &View,
        slot_buffers: &'a SlotBuffers<'_>,
        specialised: bool,
    ) -> ViewForm {
        let mut form = ViewForm {
            stored: Stored::Absent,
            buffer: 0,
            outer: Indexing::Dense,
            inner: Indexing::Dense,
            per_word: 1,
        };
        let Elements::Stored(slot, dtype) = view.elements else {
            if let Elements::Constant = view.elements {
                form.stored = Stored::Constant;
            }
            self.arguments.push(number(view.offset as u64));
            return form;
        };
        form.stored = stored(dtype, specialised);
        form.buffer = self.bind(slot_buffers.find(slot));
        [form.outer, form.inner] =
            [&view.outer, &view.inner].map(|axes| Indexing::new(axes, specialised));
        let per_word = (4 / dtype.block_bytes()).max(1);
        if form.inner == Indexing::Dense && view.offset % per_word as i64 == 0 {
            form.per_word = per_word;
        }
        let [outer, inner] = [&view.outer, &view.inner].map(|axes| {
            let last = axes.iter().rposition(|&(size, _)| size != 1);
            last.unwrap_or(0) as u32
        });
        self.arguments
            .push([view.offset as u32, code_of(dtype), outer, inner]);
        let axis = |&(size, stride): &(usize, isize)| [size as u32, stride as u32, 0, 0];
        self.arguments
            .extend(view.outer.iter().chain(&view.inner).map(axis));
        form
    }
}

fn stored(dtype: DType, specialised: bool) -> Stored {
    match dtype {
        _ if specialised || !dtype.is_plain() => Stored::Known(dtype),
        DType::F64 | DType::U64 => Stored::Known(dtype),
        _ if dtype.is_float() => Stored::Floats,
        _ => Stored::Integers,
    }
}

/// The code by which families.wgsl identifies a dtype: its size in bytes, with flags in the high
/// half.
fn code_of(dtype: DType) -> u32 {
    let flags = match (dtype, dtype.kind()) {
        (_, Kind::Signed) => 1,
        (DType::Bool, _) => 2,
        (DType::Bf16, _) => 4,
        _ => 0,
    };
    dtype.block_bytes() as u32 | flags << 16
}
