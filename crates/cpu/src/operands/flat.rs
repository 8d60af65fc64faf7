//! Reads and writes an operand's elements by their row-major index, whatever its strides.

use bytemuck::Pod;
use tenside_core::kernel::Walk;
use tenside_core::tensor::Layout;

use super::strided::{RectangleMut, Sink, Source};
use crate::simd::number::Number;
use crate::simd::prefetch::PrefetchAddress;
use crate::simd::transpose::matrix_span;

/// As [`Reader::repeats`].
#[inline]
pub(crate) fn repeats(walk: &Walk) -> Option<[usize; 2]> {
    match *walk.axes() {
        [(period, _), (times, 0), ..] => Some([period, period * times]),
        _ => None,
    }
}

/// Reads an input by row-major index.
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
        let loaded = self.period(index, out.len()).unwrap_or(out.len());
        self.walk.runs(index, loaded, |start, part| {
            self.source.load(start, step, &mut out[part]);
        });
        let mut done = loaded;
        while done < out.len() {
            let more = done.min(out.len() - done);
            out.copy_within(..more, done);
            done += more;
        }
    }

    /// If the input is a broadcast row: the row's length, and how many elements repeat that row.
    #[inline]
    pub(crate) fn repeats(&self) -> Option<[usize; 2]> {
        repeats(&self.walk).filter(|_| self.source.dtype().block_len() == 1)
    }

    /// After how many elements these repeat, if they do so several times.
    #[inline]
    fn period(&self, index: usize, len: usize) -> Option<usize> {
        let [period, span] = self.repeats()?;
        (len > 2 * period && index % span + len <= span).then_some(period)
    }

    /// The address of an element, if the next ones follow it. The index may be out of bounds.
    pub(crate) fn prefetch_address(&self, index: usize) -> Option<PrefetchAddress> {
        let is_dense = self.walk.step() == 1;
        is_dense.then(|| self.source.prefetch_address(self.walk.position(index)))
    }

    /// Prefetches for a reader that takes these elements now, and goes on in order.
    #[inline]
    pub(crate) fn read_ahead(&self, index: usize, len: usize) {
        if let [(_, 1)] = self.walk.axes() {
            let start = self.source.prefetch_address(self.walk.position(index));
            start.read_ahead(self.source.dtype().bytes_for(len));
        }
    }

    /// Like [`Self::load`], but copies the bits into a `T` that has the size of an element.
    pub(crate) fn load_bits<T: Pod>(&self, index: usize, out: &mut [T]) {
        let step = self.walk.step();
        self.walk.runs(index, out.len(), |start, part| {
            self.source.load_bits(start, step, &mut out[part]);
        });
    }

    /// Like [`Self::read`], but gives the bits as a `T` that has the size of an element.
    #[inline]
    pub(crate) fn read_bits<'s, T: Pod>(&'s self, index: usize, spare: &'s mut [T]) -> &'s [T] {
        let len = spare.len();
        let start = self.walk.single_run(index, len);
        let borrowed =
            start.and_then(|start| self.source.borrow_bits(start, self.walk.step(), len));
        borrowed.unwrap_or_else(|| {
            self.load_bits(index, spare);
            spare
        })
    }

    /// Reads as many elements as `spare` holds. They are borrowed if possible, and else loaded into
    /// `spare`.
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

/// Writes an output by row-major index. [`Sink`] says what exclusive access means.
pub(crate) struct Writer<'a> {
    sink: Sink<'a>,
    walk: Walk,
    count: usize,
    streams: bool,
}

impl<'a> Writer<'a> {
    pub(crate) fn new(sink: Sink<'a>, layout: &Layout) -> Self {
        Self {
            sink,
            walk: Walk::new(layout),
            count: layout.count(),
            streams: false,
        }
    }

    /// If `streams` is set, consecutive elements are written with streaming stores, and are never
    /// lent.
    ///
    /// # Safety
    ///
    /// Each thread that writes drops a [`Fence`](crate::simd::stream::Fence) before the kernel ends,
    /// and the kernel touches no element again once it has written it.
    pub(crate) unsafe fn streaming(self, streams: bool) -> Self {
        let streams = streams && self.walk.step() == 1;
        Self { streams, ..self }
    }

    pub(crate) fn element_bytes(&self) -> usize {
        self.sink.dtype().block_bytes()
    }

    pub(crate) fn prefetch_address(&self, index: usize) -> PrefetchAddress {
        self.sink.prefetch_address(self.walk.position(index))
    }

    /// An index past the end could stay inside the buffer, and land on another tile's element.
    #[inline(always)]
    fn assert_within(&self, index: usize, len: usize) {
        assert!(
            index.saturating_add(len) <= self.count,
            "a write leaves its output"
        );
    }

    /// Writes the elements from this index on, converted from `T`.
    ///
    /// # Safety
    ///
    /// The caller has exclusive access to those elements, and to every block that they touch.
    pub(crate) unsafe fn store<T: Number>(&self, index: usize, values: &[T]) {
        if self.sink.dtype() == T::DTYPE {
            // SAFETY: as the caller promises.
            return unsafe { self.store_bits(index, values) };
        }
        self.assert_within(index, values.len());
        self.walk.runs(index, values.len(), |start, part| {
            // SAFETY: the run is among the caller's elements.
            unsafe {
                match self.streams {
                    true => self.sink.stream(start, &values[part]),
                    false => self.sink.store(start, self.walk.step(), &values[part]),
                }
            }
        });
    }

    /// Like [`Self::store`], but copies the bits of a `T` that has the size of an element.
    ///
    /// # Safety
    ///
    /// The caller has exclusive access to those elements, counted in `T`.
    pub(crate) unsafe fn store_bits<T: Pod>(&self, index: usize, values: &[T]) {
        self.assert_within(index, values.len());
        self.walk.runs(index, values.len(), |start, part| {
            // SAFETY: the run is among the caller's elements.
            unsafe {
                match self.streams {
                    true => self.sink.stream_bits(start, &values[part]),
                    false => self.sink.store_bits(start, self.walk.step(), &values[part]),
                }
            }
        });
    }

    /// Borrows the elements if they are consecutive, as a `T` that has the size of an element.
    ///
    /// # Safety
    ///
    /// The caller has exclusive access to those elements, counted in `T`.
    #[inline]
    pub(crate) unsafe fn direct_bits<T: Pod>(
        &self,
        index: usize,
        len: usize,
    ) -> Option<&'a mut [T]> {
        self.assert_within(index, len);
        let start = self.walk.single_run(index, len)?;
        // SAFETY: the caller has exclusive access to these elements.
        (self.walk.step() == 1 && !self.streams).then(|| unsafe { self.sink.slice(start, len) })
    }

    /// Whether [`Self::direct`] can borrow these elements.
    #[inline]
    pub(crate) fn is_direct<T: Number>(&self, index: usize, len: usize) -> bool {
        self.sink.dtype() == T::DTYPE
            && self.walk.step() == 1
            && !self.streams
            && self.walk.single_run(index, len).is_some()
    }

    /// Borrows the elements if they are consecutive and of type `T`.
    ///
    /// # Safety
    ///
    /// The caller has exclusive access to those elements.
    #[inline]
    pub(crate) unsafe fn direct<T: Number>(&self, index: usize, len: usize) -> Option<&'a mut [T]> {
        if self.sink.dtype() != T::DTYPE {
            return None;
        }
        // SAFETY: the caller has exclusive access to these elements.
        unsafe { self.direct_bits(index, len) }
    }

    /// Like [`Self::direct_bits`], for a rectangle whose rows start `stride` indices apart.
    ///
    /// # Safety
    ///
    /// The caller has exclusive access to the rectangle, counted in `T`.
    #[inline]
    pub(crate) unsafe fn direct_bits_rectangle<T: Pod>(
        &self,
        index: usize,
        [rows, columns]: [usize; 2],
        stride: usize,
    ) -> Option<RectangleMut<'a, T>> {
        let span = matrix_span(rows, stride, columns);
        self.assert_within(index, span);
        let start = self.walk.single_run(index, span)?;
        // SAFETY: the whole span is consecutive, so the rows lie `stride` apart in storage too.
        (self.walk.step() == 1)
            .then(|| unsafe { self.sink.rectangle(start, [rows, columns], stride) })
    }

    /// Borrows the whole output as rows of `columns`, if they are evenly spaced runs of `T`.
    ///
    /// # Safety
    ///
    /// The caller has exclusive access to whatever it writes.
    pub(crate) unsafe fn direct_rows<T: Number>(
        &self,
        columns: usize,
    ) -> Option<RectangleMut<'a, T>> {
        let stride = match *self.walk.axes() {
            [(_, 1)] => columns,
            [(len, 1), (_, stride @ 1..)] if len == columns => stride as usize,
            _ => return None,
        };
        let sizes = [self.count / columns, columns];
        // SAFETY: as the caller promises.
        let borrow = || unsafe { self.sink.rectangle(self.walk.position(0), sizes, stride) };
        (self.sink.dtype() == T::DTYPE).then(borrow)
    }

    /// Like [`Self::direct`], for a rectangle whose rows start `stride` indices apart.
    ///
    /// # Safety
    ///
    /// The caller has exclusive access to the rectangle.
    pub(crate) unsafe fn direct_rectangle<T: Number>(
        &self,
        index: usize,
        [rows, columns]: [usize; 2],
        stride: usize,
    ) -> Option<RectangleMut<'a, T>> {
        let span = matrix_span(rows, stride, columns);
        self.assert_within(index, span);
        let start = self.walk.position(index);
        // SAFETY: the whole span is consecutive, so the rows lie `stride` apart in storage too.
        let borrow = || unsafe { self.sink.rectangle(start, [rows, columns], stride) };
        self.is_direct::<T>(index, span).then(borrow)
    }
}
