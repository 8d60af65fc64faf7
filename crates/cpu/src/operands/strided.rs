//! Bounds-checked reads and writes of evenly strided runs of elements, in any compute type.
//!
//! A run is given by a `start`, a `step` and a length, all in elements of the operand's dtype.

use std::marker::PhantomData;

use bytemuck::Pod;
use tenside_core::kernel::Operand;
use tenside_core::memory::Buffer;
use tenside_core::tensor::DType;

use crate::dtypes::cast;
use crate::simd::isa::Isa;
use crate::simd::number::Number;
use crate::simd::prefetch::{PrefetchAddress, prefetch};
use crate::simd::stream;
use crate::simd::transpose::matrix_span;

/// How many elements of a strided run are converted at a time.
const STAGE_LEN: usize = 128;
/// After this many bytes, the hardware prefetcher has detected the run by itself.
const MAX_PREFETCH_BYTES: usize = 2 << 10;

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

/// Whether an output is so large that it would leave the cache before it is read. It is then faster
/// to write with streaming stores, unless the kernel runs in place.
pub(crate) fn outgrows_cache(output: &Operand) -> bool {
    const MIN_BYTES: usize = if cfg!(test) { 16 << 10 } else { 16 << 20 };
    output.layout.is_contiguous()
        && output.dtype.is_plain()
        && output.dtype.bytes_for(output.count()) >= MIN_BYTES
}

/// A buffer's bytes, borrowed for one kernel.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    start: *mut u8,
    len: usize,
    writable: bool,
    borrow: PhantomData<&'a Buffer>,
}

// SAFETY: a read-only span is a `&[u8]`. A writable one is written only through `Sink`'s unsafe
// methods, whose callers have exclusive access to what they write.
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

    /// Returns the address of a run's first element. Panics unless the whole run is inside the
    /// span.
    #[inline(always)]
    fn run<T>(self, start: usize, step: isize, len: usize) -> *mut T {
        let base = self.start.cast::<T>();
        if len == 0 {
            return std::ptr::dangling_mut();
        }
        let count = self.len / size_of::<T>();
        let steps = isize::try_from(len - 1).ok();
        let last = steps.and_then(|steps| step.checked_mul(steps));
        let last = last.and_then(|reach| start.checked_add_signed(reach));
        let inside = start < count && last.is_some_and(|last| last < count);
        assert!(inside && base.is_aligned(), "a run leaves its buffer");
        base.wrapping_add(start)
    }

    /// Borrows consecutive elements.
    ///
    /// # Safety
    ///
    /// If the span is writable, the slice is dropped before the calling method returns.
    #[inline(always)]
    unsafe fn borrow<T: Pod>(self, start: usize, len: usize) -> &'a [T] {
        // SAFETY: `run` checked the bounds and alignment, and any bits are a valid `T`. A writable
        // span is borrowed only during a read, and a `Sink` never writes what is being read.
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

    /// Borrows the whole buffer as `T`. Panics if the kernel runs in place.
    pub(crate) fn all<T: Pod>(&self) -> &'a [T] {
        assert!(!self.span.writable);
        // SAFETY: the span is read-only.
        unsafe { self.span.borrow(0, self.span.len / size_of::<T>()) }
    }

    pub(crate) fn prefetch_address(&self, position: usize) -> PrefetchAddress {
        PrefetchAddress::new(self.span.start).skip_bytes(self.dtype.bytes_for(position))
    }

    /// Hints that consecutive elements will soon be read. They may be out of bounds.
    #[inline]
    pub(crate) fn prefetch(&self, start: usize, len: usize) {
        let shift = self.dtype.block_len().ilog2();
        let size = self.dtype.block_bytes();
        let [first, bytes] = [start, len].map(|count| (count >> shift).wrapping_mul(size));
        for at in (0..bytes.min(MAX_PREFETCH_BYTES)).step_by(64) {
            prefetch(self.span.start.wrapping_add(first).wrapping_add(at));
        }
    }

    /// Copies a run's bits. `T` has the size of an element.
    #[inline(always)]
    pub(crate) fn load_bits<T: Pod>(&self, start: usize, step: isize, out: &mut [T]) {
        if step == 1 {
            // SAFETY: the slice is only copied.
            return out.copy_from_slice(unsafe { self.span.borrow(start, out.len()) });
        }
        let first = self.span.run::<T>(start, step, out.len());
        for (index, value) in out.iter_mut().enumerate() {
            // SAFETY: `run` checked both ends of the run, and this element lies between them.
            *value = unsafe { first.offset(index as isize * step).read() };
        }
    }

    /// Copies a run, converted to `T`. For a block dtype, the run is whole blocks with a step of 1.
    pub(crate) fn load<T: Number>(&self, start: usize, step: isize, out: &mut [T]) {
        let isa = self.isa;
        let dtype = self.dtype;
        if step == 0 && out.len() > 1 {
            self.load(start, 1, &mut out[..1]);
            let value = out[0];
            out.fill(value);
        } else if dtype == T::DTYPE {
            self.load_bits(start, step, out);
        } else if step == 1 || out.len() <= 1 {
            let first_byte = dtype.bytes_for(start);
            // SAFETY: the slice is only decoded.
            let bytes = unsafe { self.span.borrow(first_byte, dtype.bytes_for(out.len())) };
            cast::decode(isa, dtype, bytes, out);
        } else {
            with_bits!(dtype.block_bytes(), |Bits| {
                let mut stage = [0 as Bits; STAGE_LEN];
                for (chunk, out) in out.chunks_mut(STAGE_LEN).enumerate() {
                    let start = start.wrapping_add_signed((chunk * STAGE_LEN) as isize * step);
                    let stage = &mut stage[..out.len()];
                    self.load_bits(start, step, stage);
                    cast::decode(isa, dtype, bytemuck::cast_slice(stage), out);
                }
            });
        }
    }

    /// Reads a run as long as `spare`. It is borrowed if it is stored as consecutive `T` and the
    /// kernel is not running in place, and else loaded into `spare`.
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
            // SAFETY: the span is read-only.
            return unsafe { self.span.borrow(start, spare.len()) };
        }
        self.load(start, step, spare);
        spare
    }

    /// Borrows the bits of a run, if it is consecutive and the kernel is not running in place.
    #[inline]
    pub(super) fn borrow_bits<T: Pod>(
        &self,
        start: usize,
        step: isize,
        len: usize,
    ) -> Option<&'a [T]> {
        // SAFETY: the span is read-only.
        (step == 1 && !self.span.writable).then(|| unsafe { self.span.borrow(start, len) })
    }
}

/// Writes an output, from many threads at once.
///
/// Its methods check bounds, but their callers must have *exclusive access* to the elements that
/// they write: nothing else reads, writes or borrows those elements while the call, or the borrow
/// that it returns, lasts. A kernel gets that by giving each tile different elements.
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

    pub(super) fn prefetch_address(&self, position: usize) -> PrefetchAddress {
        PrefetchAddress::new(self.span.start).skip_bytes(self.dtype.bytes_for(position))
    }

    /// Borrows `rows` runs of `columns` consecutive elements, which start `stride` apart.
    ///
    /// # Safety
    ///
    /// The caller has exclusive access to those runs, counted in `T`.
    pub(crate) unsafe fn rectangle<T: Pod>(
        &self,
        start: usize,
        [rows, columns]: [usize; 2],
        stride: usize,
    ) -> RectangleMut<'a, T> {
        assert!(rows > 0);
        RectangleMut {
            start: self.span.run(start, 1, matrix_span(rows, stride, columns)),
            rows,
            columns,
            stride,
            borrow: PhantomData,
        }
    }

    /// Borrows consecutive elements.
    ///
    /// # Safety
    ///
    /// The caller has exclusive access to them, counted in `T`.
    #[inline(always)]
    pub(crate) unsafe fn slice<T: Pod>(&self, start: usize, len: usize) -> &'a mut [T] {
        // SAFETY: `run` checked the bounds and alignment, and the caller has exclusive access.
        unsafe { std::slice::from_raw_parts_mut(self.span.run(start, 1, len), len) }
    }

    /// Writes a run's bits, for a `T` that has the size of an element.
    ///
    /// # Safety
    ///
    /// The caller has exclusive access to the run, counted in `T`.
    #[inline(always)]
    pub(crate) unsafe fn store_bits<T: Pod>(&self, start: usize, step: isize, values: &[T]) {
        let first = self.span.run::<T>(start, step, values.len());
        // SAFETY: `run` checked both ends of the run, and the caller has exclusive access to it.
        unsafe {
            if step == 1 {
                return first.copy_from_nonoverlapping(values.as_ptr(), values.len());
            }
            for (index, &value) in values.iter().enumerate() {
                first.offset(index as isize * step).write(value);
            }
        }
    }

    /// Like [`Self::store`] with a step of 1, but with streaming stores. The dtype is plain.
    ///
    /// # Safety
    ///
    /// The caller has exclusive access to the run, and keeps it until it drops a [`stream::Fence`].
    pub(super) unsafe fn stream<T: Number>(&self, start: usize, values: &[T]) {
        with_bits!(self.dtype.block_bytes(), |Bits| {
            let mut stage = [0 as Bits; 2 * STAGE_LEN];
            for (nth, values) in values.chunks(2 * STAGE_LEN).enumerate() {
                let stage = &mut stage[..values.len()];
                cast::encode(
                    self.isa,
                    self.dtype,
                    values,
                    bytemuck::cast_slice_mut(stage),
                );
                // SAFETY: as the caller promises.
                unsafe { self.stream_bits(start + nth * 2 * STAGE_LEN, stage) };
            }
        });
    }

    /// Like [`Self::stream`], for a `T` that has the size of an element.
    ///
    /// # Safety
    ///
    /// As for [`Self::stream`], counted in `T`.
    pub(crate) unsafe fn stream_bits<T: Pod>(&self, start: usize, values: &[T]) {
        // SAFETY: as the caller promises.
        unsafe {
            let to = bytemuck::cast_slice_mut(self.slice::<T>(start, values.len()));
            stream::copy(self.isa, bytemuck::cast_slice(values), to);
        }
    }

    /// Writes a run, converted from `T`. For a block dtype, the run is whole blocks with a step of
    /// 1.
    ///
    /// # Safety
    ///
    /// The caller has exclusive access to the run, and to every block that it touches.
    pub(crate) unsafe fn store<T: Number>(&self, start: usize, step: isize, values: &[T]) {
        let isa = self.isa;
        let dtype = self.dtype;
        // SAFETY: each branch touches only the run, to which the caller has exclusive access.
        unsafe {
            if dtype == T::DTYPE {
                self.store_bits(start, step, values);
            } else if step == 1 || values.len() <= 1 {
                let bytes = self.slice(dtype.bytes_for(start), dtype.bytes_for(values.len()));
                cast::encode(isa, dtype, values, bytes);
            } else {
                with_bits!(dtype.block_bytes(), |Bits| {
                    let mut stage = [0 as Bits; STAGE_LEN];
                    for (chunk, values) in values.chunks(STAGE_LEN).enumerate() {
                        let start = start.wrapping_add_signed((chunk * STAGE_LEN) as isize * step);
                        let stage = &mut stage[..values.len()];
                        cast::encode(isa, dtype, values, bytemuck::cast_slice_mut(stage));
                        self.store_bits(start, step, stage);
                    }
                });
            }
        }
    }
}

/// An exclusive borrow of a rectangle of an output. It cannot be a slice, because other threads
/// write the elements between its rows.
pub(crate) struct RectangleMut<'a, T> {
    start: *mut T,
    rows: usize,
    columns: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [T]>,
}

impl<T> RectangleMut<'_, T> {
    pub(crate) fn stride(&self) -> usize {
        self.stride
    }

    /// Whether it has at least this many rows and columns.
    #[inline(always)]
    pub(crate) fn covers(&self, rows: usize, columns: usize) -> bool {
        rows <= self.rows && columns <= self.columns
    }

    /// Reborrows it without its first `rows` rows and its first `columns` columns.
    #[inline(always)]
    pub(crate) fn skip(&mut self, rows: usize, columns: usize) -> RectangleMut<'_, T> {
        assert!(self.covers(rows, columns), "a part leaves its rectangle");
        RectangleMut {
            start: self.row_start(rows).wrapping_add(columns),
            rows: self.rows - rows,
            columns: self.columns - columns,
            stride: self.stride,
            borrow: PhantomData,
        }
    }

    #[inline(always)]
    pub(crate) fn row(&mut self, row: usize) -> &mut [T] {
        assert!(row < self.rows, "a row leaves its rectangle");
        // SAFETY: the rectangle borrows this row, and is itself borrowed for as long.
        unsafe { std::slice::from_raw_parts_mut(self.row_start(row), self.columns) }
    }

    /// The address of a row. It is valid for writes as far as [`Self::covers`] says.
    #[inline(always)]
    pub(crate) fn row_start(&mut self, row: usize) -> *mut T {
        self.start.wrapping_add(row.wrapping_mul(self.stride))
    }
}
