//! Bounds-checked reads and writes of evenly strided runs of elements, in any compute type.
//!
//! A run is `start`, `step` and a length, in elements of the operand's dtype.

use std::marker::PhantomData;

use bytemuck::Pod;
use tenside_core::memory::Buffer;
use tenside_core::tensor::DType;

use crate::dtypes::cast;
use crate::simd::isa::{Isa, prefetch};
use crate::simd::number::Number;

/// How many elements of a strided run are converted at a time.
const STAGE: usize = 128;
/// Past this many bytes, the hardware has found the run by itself.
const MOST_PREFETCHED: usize = 2 << 10;

/// Runs `$body` with `$bits` as the unsigned integer of `$size` bytes.
macro_rules! with_bits {
    ($size:expr, |$bits:ident| $body:expr) => {
        match $size {
            1 => {
                type $bits = u8;
                $body
            }
            2 => {
                type $bits = u16;
                $body
            }
            4 => {
                type $bits = u32;
                $body
            }
            _ => {
                type $bits = u64;
                $body
            }
        }
    };
}

pub(crate) use with_bits;

/// A buffer's bytes, borrowed for one kernel.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    start: *mut u8,
    len: usize,
    writable: bool,
    borrow: PhantomData<&'a Buffer>,
}

// SAFETY: a read-only span is a `&[u8]`. A writable one is written only through `Sink`'s unsafe
// methods, whose callers keep threads apart.
unsafe impl Send for Span<'_> {}
// SAFETY: as above.
unsafe impl Sync for Span<'_> {}

impl<'a> Span<'a> {
    pub(crate) fn read_only(buffer: &'a Buffer) -> Self {
        Self::new(buffer.bytes().as_ptr().cast_mut(), buffer.len(), false)
    }

    pub(crate) fn writable(buffer: &'a mut Buffer) -> Self {
        let len = buffer.len();
        Self::new(buffer.bytes_mut().as_mut_ptr(), len, true)
    }

    fn new(start: *mut u8, len: usize, writable: bool) -> Self {
        Self {
            start,
            len,
            writable,
            borrow: PhantomData,
        }
    }

    /// The address of a run's first element, once the whole run is known to be inside the span.
    #[inline(always)]
    fn run<T>(self, start: usize, step: isize, len: usize) -> *mut T {
        let base = self.start.cast::<T>();
        if len == 0 {
            return std::ptr::dangling_mut();
        }
        let count = self.len / size_of::<T>();
        let last = step.checked_mul(len as isize - 1);
        let last = last.and_then(|reach| start.checked_add_signed(reach));
        let inside = start < count && last.is_some_and(|last| last < count);
        assert!(inside && base.is_aligned(), "a run leaves its buffer");
        base.wrapping_add(start)
    }

    /// A view of consecutive elements that must not outlive the next write to them.
    #[inline(always)]
    fn peek<T: Pod>(self, start: usize, len: usize) -> &'a [T] {
        // SAFETY: `run` checked the bounds and alignment, and any bits are a valid `T`. Whoever
        // writes through a `Sink` promises that nobody reads those elements meanwhile.
        unsafe { std::slice::from_raw_parts(self.run(start, 1, len), len) }
    }
}

/// Reads an input.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a> {
    span: Span<'a>,
    dtype: DType,
    isa: Isa,
}

impl<'a> Source<'a> {
    pub(crate) fn new(span: Span<'a>, dtype: DType, isa: Isa) -> Self {
        Self { span, dtype, isa }
    }

    pub(crate) fn dtype(&self) -> DType {
        self.dtype
    }

    pub(crate) fn isa(&self) -> Isa {
        self.isa
    }

    pub(crate) fn is_in_place(&self) -> bool {
        self.span.writable
    }

    /// The whole buffer as `T`, for a kernel that never runs in place.
    pub(crate) fn all<T: Pod>(&self) -> &'a [T] {
        assert!(!self.span.writable);
        self.span.peek(0, self.span.len / size_of::<T>())
    }

    /// Hints that consecutive elements, which need not be there, will soon be read.
    #[inline]
    pub(crate) fn prefetch(&self, start: usize, len: usize) {
        let (shift, size) = (self.dtype.block_len().ilog2(), self.dtype.block_bytes());
        let [first, bytes] = [start, len].map(|count| (count >> shift).wrapping_mul(size));
        for at in (0..bytes.min(MOST_PREFETCHED)).step_by(64) {
            prefetch(self.span.start.wrapping_add(first).wrapping_add(at));
        }
    }

    /// Copies a run's bits. `T` has the size of an element.
    #[inline(always)]
    pub(crate) fn load_bits<T: Pod>(&self, start: usize, step: isize, out: &mut [T]) {
        if step == 1 {
            return out.copy_from_slice(self.span.peek(start, out.len()));
        }
        let first = self.span.run::<T>(start, step, out.len());
        for (index, value) in out.iter_mut().enumerate() {
            // SAFETY: `run` checked both ends of the run, and this element lies between them.
            *value = unsafe { first.offset(index as isize * step).read() };
        }
    }

    /// Copies a run, converted to `T`. A run of blocks is whole ones, with step 1.
    pub(crate) fn load<T: Number>(&self, start: usize, step: isize, out: &mut [T]) {
        let (isa, dtype) = (self.isa, self.dtype);
        if step == 0 && out.len() > 1 {
            self.load(start, 1, &mut out[..1]);
            let value = out[0];
            out.fill(value);
        } else if dtype == T::DTYPE {
            self.load_bits(start, step, out);
        } else if step == 1 || out.len() <= 1 {
            let (start, len) = (dtype.bytes_for(start), dtype.bytes_for(out.len()));
            cast::decode(isa, dtype, self.span.peek(start, len), out);
        } else {
            with_bits!(dtype.block_bytes(), |Bits| {
                let mut stage = [0 as Bits; STAGE];
                for (chunk, out) in out.chunks_mut(STAGE).enumerate() {
                    let start = start.wrapping_add_signed((chunk * STAGE) as isize * step);
                    let stage = &mut stage[..out.len()];
                    self.load_bits(start, step, stage);
                    cast::decode(isa, dtype, bytemuck::cast_slice(stage), out);
                }
            });
        }
    }

    /// A run as long as `spare`: borrowed where it already is consecutive `T`, else loaded there.
    #[inline]
    pub(crate) fn read<'s, T: Number>(
        &self,
        start: usize,
        step: isize,
        spare: &'s mut [T],
    ) -> &'s [T]
    where
        'a: 's,
    {
        if self.dtype == T::DTYPE && step == 1 && !self.span.writable {
            return self.span.peek(start, spare.len());
        }
        self.load(start, step, spare);
        spare
    }
}

/// Writes an output, from many threads at once.
///
/// # Safety
///
/// For each unsafe method, nothing else may read or write the run's elements while the call, or the
/// slice that it returns, lasts. Tiles that cover different elements of the output ensure that.
#[derive(Clone, Copy)]
pub(crate) struct Sink<'a> {
    span: Span<'a>,
    dtype: DType,
    isa: Isa,
}

impl<'a> Sink<'a> {
    pub(crate) fn new(span: Span<'a>, dtype: DType, isa: Isa) -> Self {
        assert!(span.writable);
        Self { span, dtype, isa }
    }

    pub(crate) fn dtype(&self) -> DType {
        self.dtype
    }

    pub(crate) fn address(&self) -> *mut u8 {
        self.span.start
    }

    /// Consecutive elements, counted in `T`. See [`Sink`] for safety.
    #[inline(always)]
    pub(crate) unsafe fn slice<T: Pod>(&self, start: usize, len: usize) -> &'a mut [T] {
        // SAFETY: `run` checked the bounds and alignment, and the caller has the run to itself.
        unsafe { std::slice::from_raw_parts_mut(self.span.run(start, 1, len), len) }
    }

    /// Writes a run's bits. `T` has the size of an element. See [`Sink`] for safety.
    #[inline(always)]
    pub(crate) unsafe fn store_bits<T: Pod>(&self, start: usize, step: isize, values: &[T]) {
        let first = self.span.run::<T>(start, step, values.len());
        // SAFETY: `run` checked both ends of the run, and the caller has it to itself.
        unsafe {
            if step == 1 {
                return first.copy_from_nonoverlapping(values.as_ptr(), values.len());
            }
            for (index, &value) in values.iter().enumerate() {
                first.offset(index as isize * step).write(value);
            }
        }
    }

    /// Writes a run, converted from `T`. Blocks are as in [`Source::load`]. See [`Sink`] for safety.
    pub(crate) unsafe fn store<T: Number>(&self, start: usize, step: isize, values: &[T]) {
        let (isa, dtype) = (self.isa, self.dtype);
        // SAFETY: each branch touches only the run, which the caller has to itself.
        unsafe {
            if dtype == T::DTYPE {
                self.store_bits(start, step, values);
            } else if step == 1 || values.len() <= 1 {
                let bytes = self.slice(dtype.bytes_for(start), dtype.bytes_for(values.len()));
                cast::encode(isa, dtype, values, bytes);
            } else {
                with_bits!(dtype.block_bytes(), |Bits| {
                    let mut stage = [0 as Bits; STAGE];
                    for (chunk, values) in values.chunks(STAGE).enumerate() {
                        let start = start.wrapping_add_signed((chunk * STAGE) as isize * step);
                        let stage = &mut stage[..values.len()];
                        cast::encode(isa, dtype, values, bytemuck::cast_slice_mut(stage));
                        self.store_bits(start, step, stage);
                    }
                });
            }
        }
    }
}
