//! What a running kernel can use: its operands' bytes, threads and scratch space.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytemuck::Pod;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tenside_core::backend::{Buffers, Cancel, CompiledKernel, UnplannedMemory};
use tenside_core::error::Result;
use tenside_core::kernel::{Operand, Slot};
use tenside_core::memory::{Buffer, Place, Workspace};

use super::aliasing::{has_distinct_positions, may_donate};
use super::tile_queue::TileQueue;
use super::workers::on_workers;
use crate::Cpu;
use crate::operands::flat::{Reader, Writer};
use crate::operands::strided::{Sink, Source, Span};
use crate::simd::isa::Isa;

pub(crate) struct Context<'a> {
    cpu: &'a Cpu,
    cancel: &'a Cancel,
    inputs: &'a [(Slot, Span<'a>)],
    outputs: &'a [(Slot, Span<'a>)],
    workspace: Option<&'a Arc<Workspace>>,
    unplanned: Option<&'a UnplannedMemory>,
    /// The pool's thread that runs the program.
    main_thread: Option<usize>,
    /// What is left of the scratch space that the kernel declared. Only debug builds keep track.
    scratch_left: AtomicUsize,
}

impl<'a> Context<'a> {
    /// Calls `run` with the context for one run of `kernel`.
    pub(crate) fn enter(
        cpu: &Cpu,
        kernel: &CompiledKernel,
        buffers: Buffers<'_>,
        cancel: &Cancel,
        run: impl FnOnce(&Context<'_>) -> Result<()>,
    ) -> Result<()> {
        assert!(
            buffers
                .donor
                .is_none_or(|donor| may_donate(&kernel.kernel, donor)),
            "this kernel cannot run in place"
        );
        let outputs = buffers.outputs.into_iter();
        let outputs = outputs.map(|(slot, buffer)| (slot, Span::writable(buffer)));
        let outputs: SmallVec<[_; 2]> = outputs.collect();
        let inputs = buffers.inputs.into_iter();
        let inputs = inputs.map(|(slot, buffer)| (slot, Span::read_only(buffer)));
        let donor = buffers.donor.map(|slot| (slot, outputs[0].1));
        let inputs: SmallVec<[_; 4]> = donor.into_iter().chain(inputs).collect();
        run(&Context {
            cpu,
            cancel,
            inputs: &inputs,
            outputs: &outputs,
            workspace: buffers.scratch,
            unplanned: buffers.unplanned,
            main_thread: rayon::current_thread_index(),
            scratch_left: AtomicUsize::new(kernel.compiled.scratch_bytes),
        })
    }

    /// Calls `run` with a context for one step of a tile, which has `scratch_bytes` of this kernel's
    /// scratch space. It has this kernel's buffers, but may read one slot from scratch space, and write
    /// another to it.
    ///
    /// # Safety
    ///
    /// The caller has exclusive access to what `run` writes of this kernel's output.
    pub(crate) unsafe fn nested<T>(
        &self,
        cpu: &Cpu,
        input: Option<(Slot, &Scratch<'_, T>)>,
        output: Option<(Slot, &mut Scratch<'_, T>)>,
        scratch_bytes: usize,
        run: impl FnOnce(&Context<'_>) -> Result<()>,
    ) -> Result<()> {
        let input = input.map(|(slot, from)| (slot, Span::read_only(&from.buffer)));
        let inputs: SmallVec<[_; 12]> = input.iter().chain(self.inputs).copied().collect();
        let output = output.map(|(slot, to)| [(slot, Span::writable(&mut to.buffer))]);
        run(&Context {
            cpu,
            inputs: &inputs,
            outputs: output.as_ref().map_or(self.outputs, |only| only),
            scratch_left: AtomicUsize::new(scratch_bytes),
            ..*self
        })
    }

    pub(crate) fn cpu(&self) -> &Cpu {
        self.cpu
    }

    pub(crate) fn cancel(&self) -> &'a Cancel {
        self.cancel
    }

    pub(crate) fn unplanned(&self) -> &'a UnplannedMemory {
        self.unplanned.expect("the kernel reads or writes strings")
    }

    pub(crate) fn isa(&self) -> Isa {
        self.cpu.isa
    }

    pub(crate) fn source(&self, input: &Operand) -> Source<'a> {
        Source::new(span_of(self.inputs, input), input.dtype, self.isa())
    }

    pub(crate) fn sink(&self, output: &Operand) -> Sink<'a> {
        assert!(
            has_distinct_positions(&output.layout),
            "an output visits a position twice"
        );
        Sink::new(span_of(self.outputs, output), output.dtype, self.isa())
    }

    pub(crate) fn reader(&self, input: &Operand) -> Reader<'a> {
        Reader::new(self.source(input), &input.layout)
    }

    pub(crate) fn writer(&self, output: &Operand) -> Writer<'a> {
        Writer::new(self.sink(output), &output.layout)
    }

    /// Fails if the call was cancelled or is past its deadline. That is checked between tiles
    /// anyway, so only a tile that may take over a millisecond or two needs to call this.
    pub(crate) fn check_cancel(&self) -> Result<()> {
        self.cancel.check()
    }

    /// Calls [`Self::check_cancel`] once in 256 iterations, for a loop whose iterations take about
    /// a microsecond. `nth` counts them.
    #[inline]
    pub(crate) fn check_cancel_sometimes(&self, nth: usize) -> Result<()> {
        if nth % 256 == 255 {
            self.check_cancel()
        } else {
            Ok(())
        }
    }

    /// Runs `body` on each tile in `0..count`, in any order and on any thread, until one fails or
    /// the call is cancelled. A tile should take between about 20 µs and 2 ms. A thread mostly gets
    /// consecutive tiles.
    pub(crate) fn tiles(
        &self,
        count: usize,
        body: impl Fn(usize) -> Result<()> + Sync,
    ) -> Result<()> {
        self.tiles_with(count, || Ok(()), |(), tile| body(tile))
    }

    /// Like [`Self::tiles`], with state that each thread makes once and reuses for all its tiles.
    pub(crate) fn tiles_with<S>(
        &self,
        count: usize,
        new_state: impl Fn() -> Result<S> + Sync,
        body: impl Fn(&mut S, usize) -> Result<()> + Sync,
    ) -> Result<()> {
        if count == 1 {
            return body(&mut new_state()?, 0);
        }
        let workers = self.cpu.workers(count);
        let queue = TileQueue::new(count, workers);
        let work = || {
            let mut tiles = queue.join().peekable();
            if tiles.peek().is_none() {
                return Ok(());
            }
            let mut state = new_state()?;
            tiles.try_for_each(|tile| self.check_cancel().and_then(|()| body(&mut state, tile)))
        };
        on_workers(workers, &|| {
            let outcome = work();
            if outcome.is_err() {
                queue.clear();
            }
            outcome
        })
    }

    /// Like [`Self::tiles_with`], with a tile for each `len` elements of `data`.
    pub(crate) fn chunks_with<T: Send, S>(
        &self,
        data: &mut [T],
        len: usize,
        new_state: impl Fn() -> Result<S> + Sync,
        body: impl Fn(&mut S, usize, &mut [T]) -> Result<()> + Sync,
    ) -> Result<()> {
        let count = data.len().div_ceil(len);
        let chunks = Mutex::new(data.chunks_mut(len).enumerate());
        self.tiles_with(count, new_state, |state, _| {
            let next = chunks.lock().next();
            next.map_or(Ok(()), |(tile, chunk)| body(state, tile, chunk))
        })
    }

    /// Allocates scratch space, which starts on a cache line and has unknown contents. It must fit
    /// in what the kernel declared.
    pub(crate) fn scratch<T: Pod>(&self, len: usize) -> Result<Scratch<'_, T>> {
        let bytes = len * size_of::<T>();
        if cfg!(debug_assertions) {
            let left = self.scratch_left.fetch_sub(bytes, Relaxed);
            assert!(bytes <= left, "a kernel took more scratch than it declared");
        }
        // The main thread and its helpers keep to different ends, and so to their own caches.
        let place = match rayon::current_thread_index() == self.main_thread {
            true => Place::Lowest,
            false => Place::Highest,
        };
        let part = self
            .workspace
            .and_then(|all| Buffer::part_of(all, bytes, place));
        let mut buffer = part.map_or_else(|| self.cpu.pool.allocate(bytes), Ok)?;
        if cfg!(test) {
            // New memory is mostly zeros, which would hide a read before the first write.
            buffer.bytes_mut().fill(0xFF);
        }
        Ok(Scratch {
            buffer,
            left: &self.scratch_left,
            element: PhantomData,
        })
    }
}

fn span_of<'a>(spans: &[(Slot, Span<'a>)], operand: &Operand) -> Span<'a> {
    let found = spans.iter().find(|(slot, _)| *slot == operand.slot);
    found.expect("every operand has a buffer").1
}

/// A temporary slice, which counts against the declared scratch space until it is dropped.
pub(crate) struct Scratch<'a, T> {
    buffer: Buffer,
    left: &'a AtomicUsize,
    element: PhantomData<T>,
}

impl<T> Scratch<'_, T> {
    /// Lets a kernel read this space as if it were an input.
    #[cfg(target_arch = "x86_64")]
    pub(crate) fn source(&self, dtype: tenside_core::tensor::DType, isa: Isa) -> Source<'_> {
        Source::new(Span::read_only(&self.buffer), dtype, isa)
    }
}

impl<T: Pod> Deref for Scratch<'_, T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(self.buffer.bytes())
    }
}

impl<T: Pod> DerefMut for Scratch<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self.buffer.bytes_mut())
    }
}

impl<T> Drop for Scratch<'_, T> {
    fn drop(&mut self) {
        if cfg!(debug_assertions) {
            self.left.fetch_add(self.buffer.len(), Relaxed);
        }
    }
}
