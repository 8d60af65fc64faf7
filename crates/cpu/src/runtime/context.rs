//! What a running kernel has to hand: its operands' bytes, threads and scratch space.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytemuck::Pod;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tenside_core::backend::{Buffers, Cancel, CompiledKernel};
use tenside_core::error::Result;
use tenside_core::kernel::{Operand, Slot};
use tenside_core::memory::Buffer;

use super::aliasing::{has_distinct_positions, may_donate};
use super::tile_queue::Shares;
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
            scratch_left: AtomicUsize::new(kernel.compiled.scratch_bytes),
        })
    }

    pub(crate) fn isa(&self) -> Isa {
        self.cpu.isa
    }

    pub(crate) fn source(&self, input: &Operand) -> Source<'a> {
        Source::new(find(self.inputs, input), input.dtype, self.isa())
    }

    pub(crate) fn sink(&self, output: &Operand) -> Sink<'a> {
        assert!(
            has_distinct_positions(&output.layout),
            "an output visits a position twice"
        );
        Sink::new(find(self.outputs, output), output.dtype, self.isa())
    }

    pub(crate) fn reader(&self, input: &Operand) -> Reader<'a> {
        Reader::new(self.source(input), &input.layout)
    }

    pub(crate) fn writer(&self, output: &Operand) -> Writer<'a> {
        Writer::new(self.sink(output), &output.layout)
    }

    /// For a tile that cannot be kept to a millisecond or two.
    pub(crate) fn check(&self) -> Result<()> {
        self.cancel.check()
    }

    /// For the `nth` turn of a loop whose turns take a microsecond or so.
    #[inline]
    pub(crate) fn check_sometimes(&self, nth: usize) -> Result<()> {
        if nth % 256 == 255 {
            self.check()
        } else {
            Ok(())
        }
    }

    /// Runs `body` on each of `0..count`, in any order and on any thread, until one fails or the
    /// call is cancelled. A tile should take between about 20 µs and 2 ms. A thread mostly gets
    /// consecutive ones.
    pub(crate) fn tiles(
        &self,
        count: usize,
        body: impl Fn(usize) -> Result<()> + Sync,
    ) -> Result<()> {
        self.tiles_with(count, || Ok(()), |(), tile| body(tile))
    }

    /// As [`Self::tiles`], with state that each worker makes once.
    pub(crate) fn tiles_with<S>(
        &self,
        count: usize,
        start: impl Fn() -> Result<S> + Sync,
        body: impl Fn(&mut S, usize) -> Result<()> + Sync,
    ) -> Result<()> {
        if count == 1 {
            return body(&mut start()?, 0);
        }
        let workers = self.cpu.workers(count);
        let shares = Shares::new(count, workers);
        let work = || {
            let mut tiles = shares.join().peekable();
            if tiles.peek().is_none() {
                return Ok(());
            }
            let mut state = start()?;
            tiles.try_for_each(|tile| self.check().and_then(|()| body(&mut state, tile)))
        };
        on_workers(workers, &|| work().inspect_err(|_| shares.clear()))
    }

    /// As [`Self::tiles_with`], with a tile for each `len` elements of `data`.
    pub(crate) fn chunks_with<T: Send, S>(
        &self,
        data: &mut [T],
        len: usize,
        start: impl Fn() -> Result<S> + Sync,
        body: impl Fn(&mut S, usize, &mut [T]) -> Result<()> + Sync,
    ) -> Result<()> {
        let count = data.len().div_ceil(len);
        let chunks = Mutex::new(data.chunks_mut(len).enumerate());
        self.tiles_with(count, start, |state, _| {
            let next = chunks.lock().next();
            next.map_or(Ok(()), |(tile, chunk)| body(state, tile, chunk))
        })
    }

    /// Space with unknown contents, on a cache line, out of what the kernel declared.
    pub(crate) fn scratch<T: Pod>(&self, len: usize) -> Result<Scratch<'_, T>> {
        let bytes = len * size_of::<T>();
        if cfg!(debug_assertions) {
            let left = self.scratch_left.fetch_sub(bytes, Relaxed);
            assert!(bytes <= left, "a kernel took more scratch than it declared");
        }
        Ok(Scratch {
            buffer: self.cpu.pool.allocate(bytes)?,
            left: &self.scratch_left,
            element: PhantomData,
        })
    }
}

fn find<'a>(spans: &[(Slot, Span<'a>)], operand: &Operand) -> Span<'a> {
    let found = spans.iter().find(|(slot, _)| *slot == operand.slot);
    found.expect("every operand has a buffer").1
}

pub(crate) struct Scratch<'a, T> {
    buffer: Buffer,
    left: &'a AtomicUsize,
    element: PhantomData<T>,
}

impl<T> Scratch<'_, T> {
    /// Reads it as an operand would be read.
    #[cfg(target_arch = "x86_64")]
    pub(crate) fn source(&self, dtype: tenside_core::tensor::DType, isa: Isa) -> Source<'_> {
        Source::new(Span::read_only(&self.buffer), dtype, isa)
    }
}

impl<T: Pod> Deref for Scratch<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(self.buffer.bytes())
    }
}

impl<T: Pod> DerefMut for Scratch<'_, T> {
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
