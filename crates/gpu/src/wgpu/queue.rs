//! Records a program's work, submits it whole, and waits for it once.

use std::sync::Arc;

use tenside_core::backend::{Buffers, Cancel, CompiledKernel, Queue, Read};
use tenside_core::error::{Reason, Result};
use tenside_core::kernel::Provenance;
use tenside_core::memory::Buffer;

use super::memory::{Allocation, QueueMemory, raw_of};
use super::recorder::{Recorder, WORD};
use super::variant::Dispatch;
use super::{Wgpu, compiler, limits, source};
use crate::launches::{
    IndexChecks, IndexReport, KernelLaunches, Launch, SlotBuffers, Step, assert_within,
};

/// A queue that holds more dropped buffers than this submits its work before it allocates again, so
/// that other queues can reuse them.
const MAX_DROPPED_BYTES: u64 = 64 << 20;

pub(super) struct WgpuQueue<'a> {
    gpu: &'a Wgpu,
    /// Taken from the idle recorders when it is first needed.
    recorder: Option<Recorder>,
    queue_memory: Arc<QueueMemory>,
    /// Memory from other queues that the recorded work uses, which must not be reused yet.
    retained: Vec<Arc<Allocation>>,
    index_checks: Option<IndexChecks>,
}

impl<'a> WgpuQueue<'a> {
    pub(super) fn new(gpu: &'a Wgpu) -> Self {
        Self {
            gpu,
            recorder: None,
            queue_memory: QueueMemory::new(gpu.memory.clone()),
            retained: Vec::new(),
            index_checks: None,
        }
    }

    /// Runs `work` on the queue's recorder. If `work` fails, the recorder is discarded.
    fn with_recorder(&mut self, work: impl FnOnce(&mut Recorder) -> Result<()>) -> Result<()> {
        let context = &self.gpu.context;
        let memory = &self.gpu.memory;
        context.loss.check()?;
        let idle = self
            .recorder
            .take()
            .or_else(|| self.gpu.idle_recorders.lock().pop());
        let new = || Recorder::new(context.clone());
        let mut recorder = idle.map_or_else(new, Ok).or_else(|_| {
            memory.trim();
            new()
        })?;
        work(&mut recorder)?;
        self.recorder = Some(recorder);
        Ok(())
    }

    /// Frees every buffer that is not in use.
    fn make_room(&mut self) -> Result<()> {
        self.release_dropped()?;
        self.gpu.memory.trim();
        Ok(())
    }

    /// Submits the recorded work, if dropped buffers are waiting for it, and releases them.
    fn release_dropped(&mut self) -> Result<()> {
        if self.queue_memory.dropped_bytes() > 0 {
            self.with_recorder(|recorder| recorder.finish(std::iter::empty()))?;
            self.queue_memory.release_dropped();
        }
        Ok(())
    }

    fn create(&mut self, size: u64) -> Result<wgpu::Buffer> {
        let memory = &self.gpu.memory;
        if memory.would_exceed_limit(size) {
            self.make_room()?;
        } else if self.queue_memory.dropped_bytes() > MAX_DROPPED_BYTES {
            self.release_dropped()?;
        }
        match memory.create(size) {
            Err(error) if error.reason == Reason::MemoryLimit => {
                self.make_room().and_then(|()| memory.create(size))
            }
            made => made,
        }
    }

    fn launch(
        &mut self,
        launch: &Launch,
        slot_buffers: &SlotBuffers<'_>,
        provenance: &Provenance,
    ) -> Result<()> {
        let is_first_check = launch.bounds.is_some() && self.index_checks.is_none();
        let ticket = (launch.bounds).map(|bounds| {
            self.index_checks
                .get_or_insert_default()
                .ticket(bounds, provenance)
        });
        let gpu = self.gpu;
        let dispatch = Dispatch::new(launch, slot_buffers, ticket);
        let compile = || {
            let template = source::template(launch.template).name;
            tracing::debug!(template, launch.specialised, "compiling a kernel");
            compiler::compile(&gpu.context, &dispatch.variant)
        };
        let pipeline = gpu.pipelines.get(&dispatch.variant, compile)?;
        self.with_recorder(|recorder| {
            if is_first_check {
                recorder.clear_report();
            }
            let report = ticket.map(|_| recorder.report.clone());
            let buffers = dispatch.buffers.iter().map(|buffer| raw_of(buffer));
            let buffers: Vec<_> = report.iter().chain(buffers).collect();
            let arguments = bytemuck::cast_slice(&dispatch.arguments);
            recorder.dispatch(&pipeline, arguments, &buffers, launch.blocks as u32)
        })
    }
}

impl Queue for WgpuQueue<'_> {
    fn allocate(&mut self, bytes: usize) -> Result<Buffer> {
        self.gpu
            .context
            .size_limits
            .check_bytes("a tensor", bytes)?;
        let size = (bytes.max(1) as u64).next_multiple_of(limits::BUFFER_SIZE_MULTIPLE);
        let raw = self
            .queue_memory
            .reuse(size)
            .map_or_else(|| self.create(size), Ok)?;
        Ok(self.queue_memory.wrap(raw, bytes))
    }

    fn write(&mut self, buffer: &mut Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        assert_within(buffer, offset, bytes.len());
        self.retained.extend(self.queue_memory.retain(buffer));
        let raw = raw_of(buffer);
        let known = offset % WORD;
        self.with_recorder(|recorder| {
            if known == 0 {
                return recorder.write(raw, offset, bytes);
            }
            // The last write ended within this word.
            let start = offset - known;
            let mut word = [0; WORD];
            let (head, rest) = bytes.split_at(bytes.len().min(WORD - known));
            recorder.finish([(raw, start, &mut word[..known])].into_iter())?;
            word[known..][..head.len()].copy_from_slice(head);
            recorder.write(raw, start, &word)?;
            recorder.write(raw, start + WORD, rest)
        })
    }

    fn run(&mut self, kernel: &CompiledKernel, buffers: Buffers<'_>, _: &Cancel) -> Result<()> {
        let launches: &KernelLaunches = kernel.compiled.choices();
        let provenance = &kernel.provenance;
        let slot_buffers = launches.gather_buffers(self, buffers)?;
        let foreign = slot_buffers
            .operands()
            .filter_map(|buffer| self.queue_memory.retain(buffer));
        self.retained.extend(foreign);
        for Step::Launch(launch) | Step::Gemm(_, launch) in &launches.steps {
            self.launch(launch, &slot_buffers, provenance)?;
        }
        Ok(())
    }

    fn finish(&mut self, reads: &mut [Read<'_>]) -> Result<()> {
        if self.recorder.is_none() && reads.is_empty() {
            return Ok(());
        }
        let mut report = IndexReport::default();
        let index_checks = self.index_checks.take();
        self.with_recorder(|recorder| {
            let reads = reads.iter_mut().map(|read| {
                assert_within(read.buffer, read.offset, read.into.len());
                (raw_of(read.buffer), read.offset, &mut *read.into)
            });
            let from = index_checks.as_ref().map(|_| recorder.report.clone());
            let of_report =
                (from.as_ref()).map(|from| (from, 0, bytemuck::bytes_of_mut(&mut report)));
            recorder.finish(reads.chain(of_report))
        })?;
        self.retained.clear();
        self.queue_memory.release_dropped();
        index_checks.map_or(Ok(()), |index_checks| index_checks.check_report(report))
    }
}

/// Every submission has been waited for, so nothing is in flight. Work that is still unsubmitted
/// belongs to a failed call, and is discarded.
impl Drop for WgpuQueue<'_> {
    fn drop(&mut self) {
        if let Some(mut recorder) = self.recorder.take() {
            recorder.abandon();
            self.gpu.idle_recorders.lock().push(recorder);
        }
    }
}
