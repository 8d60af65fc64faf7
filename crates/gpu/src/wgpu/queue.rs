//! Records a program's work, submits it whole, and waits for it once.

use std::sync::Arc;

use tenside_core::backend::{Buffers, Cancel, CompiledKernel, Queue, Read};
use tenside_core::error::{Reason, Result};
use tenside_core::kernel::Provenance;
use tenside_core::memory::Buffer;

use super::lane::{Lane, WORD};
use super::memory::{Share, raw_of};
use super::variant::Call;
use super::{Wgpu, compiler, limits, source};
use crate::launches::{Guards, Job, Launch, Places, Report, Step};

/// How much a queue may have dropped, and be keeping from other queues, as it takes more.
const MOST_DROPPED_BYTES: u64 = 64 << 20;

pub(super) struct WgpuQueue<'a> {
    gpu: &'a Wgpu,
    /// Taken when it is first needed.
    lane: Option<Lane>,
    share: Arc<Share>,
    guards: Option<Guards>,
}

impl<'a> WgpuQueue<'a> {
    pub(super) fn new(gpu: &'a Wgpu) -> Self {
        Self {
            gpu,
            lane: None,
            share: Share::new(gpu.memory.clone()),
            guards: None,
        }
    }

    /// A lane on which something fails is dropped.
    fn on_lane(&mut self, work: impl FnOnce(&mut Lane) -> Result<()>) -> Result<()> {
        let (context, memory) = (&self.gpu.context, &self.gpu.memory);
        context.loss.check()?;
        let idle = self
            .lane
            .take()
            .or_else(|| self.gpu.idle_lanes.lock().pop());
        let new = || Lane::new(context.clone());
        let mut lane = idle.map_or_else(new, Ok).or_else(|_| {
            memory.trim();
            new()
        })?;
        work(&mut lane)?;
        self.lane = Some(lane);
        Ok(())
    }

    /// Gives the driver back all that is not in use.
    fn make_room(&mut self) -> Result<()> {
        self.settle()?;
        self.gpu.memory.trim();
        Ok(())
    }

    /// Does the work so far, if that frees buffers.
    fn settle(&mut self) -> Result<()> {
        if self.share.dropped_bytes() > 0 {
            self.on_lane(|lane| lane.finish(std::iter::empty()))?;
            self.share.settle();
        }
        Ok(())
    }

    fn create(&mut self, size: u64) -> Result<wgpu::Buffer> {
        let memory = &self.gpu.memory;
        if memory.is_short_of(size) {
            self.make_room()?;
        } else if self.share.dropped_bytes() > MOST_DROPPED_BYTES {
            self.settle()?;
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
        places: &Places<'_>,
        provenance: &Provenance,
    ) -> Result<()> {
        let is_first_guard = launch.bounds.is_some() && self.guards.is_none();
        let ticket = (launch.bounds).map(|bounds| {
            self.guards
                .get_or_insert_default()
                .ticket(bounds, provenance)
        });
        let (gpu, call) = (self.gpu, Call::new(launch, places, ticket));
        let compile = || {
            let template = source::template(launch.template).name;
            tracing::debug!(template, launch.specialised, "compiling a kernel");
            compiler::compile(&gpu.context, &call.variant)
        };
        let pipeline = gpu.pipelines.get(&call.variant, compile)?;
        self.on_lane(|lane| {
            if is_first_guard {
                lane.clear_report();
            }
            let report = ticket.map(|_| lane.report.clone());
            let buffers = call.buffers.iter().map(|buffer| raw_of(buffer));
            let buffers: Vec<_> = report.iter().chain(buffers).collect();
            let arguments = bytemuck::cast_slice(&call.arguments);
            lane.dispatch(&pipeline, arguments, &buffers, launch.blocks as u32)
        })
    }
}

impl Queue for WgpuQueue<'_> {
    fn allocate(&mut self, bytes: usize) -> Result<Buffer> {
        limits::check_bytes(&self.gpu.context, "a tensor", bytes)?;
        let size = (bytes.max(1) as u64).next_multiple_of(limits::GRAIN);
        let raw = self
            .share
            .reuse(size)
            .map_or_else(|| self.create(size), Ok)?;
        Ok(self.share.lend(raw, bytes))
    }

    fn write(&mut self, buffer: &mut Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        assert!(offset + bytes.len() <= buffer.len());
        let (raw, known) = (raw_of(buffer), offset % WORD);
        self.on_lane(|lane| {
            if known == 0 {
                return lane.write(raw, offset, bytes);
            }
            // The last write ended within this word.
            let (start, mut word) = (offset - known, [0; WORD]);
            let (head, rest) = bytes.split_at(bytes.len().min(WORD - known));
            lane.finish([(raw, start, &mut word[..known])].into_iter())?;
            word[known..][..head.len()].copy_from_slice(head);
            lane.write(raw, start, &word)?;
            lane.write(raw, start + WORD, rest)
        })
    }

    fn run(&mut self, kernel: &CompiledKernel, buffers: Buffers<'_>, _: &Cancel) -> Result<()> {
        let job: &Job = kernel.compiled.choices();
        let provenance = &kernel.provenance;
        let places = job.place(self, buffers)?;
        for Step::Launch(launch) | Step::Gemm(_, launch) in &job.steps {
            self.launch(launch, &places, provenance)?;
        }
        Ok(())
    }

    fn finish(&mut self, reads: &mut [Read<'_>]) -> Result<()> {
        if self.lane.is_none() && reads.is_empty() {
            return Ok(());
        }
        let (mut report, guards) = (Report::default(), self.guards.take());
        self.on_lane(|lane| {
            let reads = reads.iter_mut().map(|read| {
                assert!(read.offset + read.into.len() <= read.buffer.len());
                (raw_of(read.buffer), read.offset, &mut *read.into)
            });
            let from = guards.as_ref().map(|_| lane.report.clone());
            let of_report =
                (from.as_ref()).map(|from| (from, 0, bytemuck::bytes_of_mut(&mut report)));
            lane.finish(reads.chain(of_report))
        })?;
        self.share.settle();
        guards.map_or(Ok(()), |guards| guards.judge(report))
    }
}

/// Nothing is in flight, as each submission is waited for. The call has failed if anything is left.
impl Drop for WgpuQueue<'_> {
    fn drop(&mut self) {
        if let Some(mut lane) = self.lane.take() {
            lane.abandon();
            self.gpu.idle_lanes.lock().push(lane);
        }
    }
}
