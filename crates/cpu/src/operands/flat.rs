//! Reads and writes an operand's elements by their row-major index, whatever its strides.

use bytemuck::Pod;
use tenside_core::kernel::Walk;
use tenside_core::tensor::Layout;

use super::strided::{Sink, Source};
use crate::simd::number::Number;

pub(crate) struct Reader<'a> {
    source: Source<'a>,
    walk: Walk,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(source: Source<'a>, layout: &Layout) -> Self {
        let walk = Walk::new(layout);
        Self { source, walk }
    }

    /// Whether the output has taken over this input's buffer.
    pub(crate) fn is_in_place(&self) -> bool {
        self.source.is_in_place()
    }

    /// Copies the elements from this index on, converted to `T`.
    pub(crate) fn load<T: Number>(&self, index: usize, out: &mut [T]) {
        let step = self.walk.step();
        self.walk.runs(index, out.len(), |start, part| {
            self.source.load(start, step, &mut out[part]);
        });
    }

    /// As [`Self::load`], for a `T` that has the size of an element and takes its bits.
    pub(crate) fn load_bits<T: Pod>(&self, index: usize, out: &mut [T]) {
        let step = self.walk.step();
        self.walk.runs(index, out.len(), |start, part| {
            self.source.load_bits(start, step, &mut out[part]);
        });
    }

    /// As many elements as `spare` holds: borrowed where possible, else loaded there.
    #[inline]
    pub(crate) fn read<'s, T: Number>(&'s self, index: usize, spare: &'s mut [T]) -> &'s [T] {
        match self.walk.single_run(index, spare.len()) {
            Some(start) => self.source.read(start, self.walk.step(), spare),
            None => {
                self.load(index, spare);
                spare
            }
        }
    }
}

/// The unsafe methods ask what those of [`Sink`] ask.
pub(crate) struct Writer<'a> {
    sink: Sink<'a>,
    walk: Walk,
}

impl<'a> Writer<'a> {
    pub(crate) fn new(sink: Sink<'a>, layout: &Layout) -> Self {
        let walk = Walk::new(layout);
        Self { sink, walk }
    }

    /// An element's address and size.
    pub(crate) fn address(&self, index: usize) -> (*mut u8, usize) {
        let size = self.sink.dtype().block_bytes();
        (
            self.sink
                .address()
                .wrapping_add(self.walk.position(index) * size),
            size,
        )
    }

    /// Writes the elements from this index on, converted from `T`.
    pub(crate) unsafe fn store<T: Number>(&self, index: usize, values: &[T]) {
        self.walk.runs(index, values.len(), |start, part| {
            // SAFETY: the run is among the elements that the caller has to itself.
            unsafe { self.sink.store(start, self.walk.step(), &values[part]) }
        });
    }

    /// As [`Self::store`], for a `T` that has the size of an element and gives its bits.
    pub(crate) unsafe fn store_bits<T: Pod>(&self, index: usize, values: &[T]) {
        self.walk.runs(index, values.len(), |start, part| {
            // SAFETY: the run is among the elements that the caller has to itself.
            unsafe { self.sink.store_bits(start, self.walk.step(), &values[part]) }
        });
    }

    /// The elements themselves, if they are consecutive and `T` has their size.
    #[inline]
    pub(crate) unsafe fn direct_bits<T: Pod>(
        &self,
        index: usize,
        len: usize,
    ) -> Option<&'a mut [T]> {
        let start = self.walk.single_run(index, len)?;
        // SAFETY: the caller has these elements to itself.
        (self.walk.step() == 1).then(|| unsafe { self.sink.slice(start, len) })
    }

    /// Whether [`Self::direct`] would give these elements.
    #[inline]
    pub(crate) fn is_direct<T: Number>(&self, index: usize, len: usize) -> bool {
        self.sink.dtype() == T::DTYPE
            && self.walk.step() == 1
            && self.walk.single_run(index, len).is_some()
    }

    /// The elements themselves, if they are consecutive and of type `T`.
    #[inline]
    pub(crate) unsafe fn direct<T: Number>(&self, index: usize, len: usize) -> Option<&'a mut [T]> {
        if self.sink.dtype() != T::DTYPE {
            return None;
        }
        // SAFETY: the caller has these elements to itself.
        unsafe { self.direct_bits(index, len) }
    }
}
