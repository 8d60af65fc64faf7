//! Queues a program's work on a stream of its own, and waits for it once.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUdeviceptr};
use tenside_core::backend::{Buffers, Cancel, CompiledKernel, Queue, Read};
use tenside_core::error::Result;
use tenside_core::kernel::{Provenance, Slot};
use tenside_core::memory::Buffer;

use super::compiler::Module;
use super::lane::Lane;
use super::memory::{InFlight, address_of};
use super::{Cuda, source};
use crate::launches::{Bounds, Guards, Job, Launch, Report, Step, THREADS};

/// More blocks than this would only add to the cost of starting them.
const MOST_BLOCKS: usize = 1 << 20;

pub(super) struct CudaQueue<'a> {
    cuda: &'a Cuda,
    /// Taken only as the queue drops.
    lane: Option<Lane>,
    in_flight: Arc<InFlight>,
    is_idle: bool,
    /// Those of the launches in flight, which must stay loaded.
    modules: Vec<Arc<Module>>,
    report: Option<Buffer>,
    guards: Guards,
}

impl<'a> CudaQueue<'a> {
    pub(super) fn new(cuda: &'a Cuda) -> Result<Self> {
        cuda.context.bind()?;
        let idle = cuda.idle_lanes.lock().pop();
        let lane = idle.map_or_else(|| Lane::new(cuda.context.clone()), Ok)?;
        Ok(Self {
            cuda,
            in_flight: Arc::new(InFlight(lane.stream)),
            lane: Some(lane),
            is_idle: true,
            modules: Vec::new(),
            report: None,
            guards: Guards::default(),
        })
    }

    /// Comes before anything is queued.
    fn begin(&mut self) -> Result<&mut Lane> {
        self.is_idle = false;
        self.cuda.context.bind()?;
        Ok(self.lane.as_mut().expect("the queue has not dropped"))
    }

    /// Where a launch reports a bad index, and the ticket that it leaves there.
    fn guard(&mut self, bounds: Bounds, provenance: &Provenance) -> Result<[u64; 2]> {
        let report = match self.report.take() {
            Some(report) => report,
            None => {
                let mut report = self.allocate(size_of::<Report>())?;
                self.write(&mut report, 0, &[0; size_of::<Report>()])?;
                report
            }
        };
        Ok([
            address_of(self.report.insert(report)),
            self.guards.ticket(bounds, provenance),
        ])
    }

    fn launch(
        &mut self,
        launch: &Launch,
        locate: &dyn Fn(Slot) -> CUdeviceptr,
        provenance: &Provenance,
    ) -> Result<()> {
        let module = self.cuda.compiler.module(launch)?;
        let mut arguments = source::arguments(launch, locate);
        if let Some(bounds) = launch.bounds {
            arguments.extend(self.guard(bounds, provenance)?);
        }
        let (function, stream) = (module.function.0, self.in_flight.0.0);
        self.modules.push(module);
        let (blocks, threads) = (launch.blocks.clamp(1, MOST_BLOCKS) as u32, THREADS as u32);
        let (mut parameters, none) = ([arguments.as_mut_ptr().cast()], std::ptr::null_mut());
        // SAFETY: the arguments are laid out as the module's source declares them, and their views
        // lie within buffers that last until the stream has done this.
        self.cuda.context.check(unsafe {
            sys::cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream,
                parameters.as_mut_ptr(),
                none,
            )
        })
    }
}

impl Queue for CudaQueue<'_> {
    fn allocate(&mut self, bytes: usize) -> Result<Buffer> {
        self.begin()?;
        self.cuda.memory.allocate(bytes, &self.in_flight)
    }

    fn write(&mut self, buffer: &mut Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        assert!(offset + bytes.len() <= buffer.len());
        // SAFETY: the bytes fit.
        unsafe {
            self.begin()?
                .write(address_of(buffer) + offset as u64, bytes)
        }
    }

    fn run(&mut self, kernel: &CompiledKernel, buffers: Buffers<'_>, _: &Cancel) -> Result<()> {
        let job: &Job = kernel.compiled.choices();
        let provenance = &kernel.provenance;
        self.begin()?;
        let places = job.place(self, buffers)?;
        let locate = |slot| address_of(places.find(slot));
        for step in &job.steps {
            match step {
                Step::Gemm(gemm, _)
                    if self.cuda.blas.multiply(gemm, &locate, self.in_flight.0)? => {}
                Step::Gemm(_, launch) | Step::Launch(launch) => {
                    self.launch(launch, &locate, provenance)?
                }
            }
        }
        Ok(())
    }

    fn finish(&mut self, reads: &mut [Read<'_>]) -> Result<()> {
        if self.is_idle && reads.is_empty() {
            return Ok(());
        }
        let (mut report, address) = (Report::default(), self.report.as_ref().map(address_of));
        let reads = reads.iter_mut().map(
            |Read {
                 buffer,
                 offset,
                 into,
             }| {
                assert!(*offset + into.len() <= buffer.len());
                (address_of(buffer) + *offset as u64, &mut **into)
            },
        );
        let of_report = address.map(|address| (address, bytemuck::bytes_of_mut(&mut report)));
        // SAFETY: each read lies within its buffer.
        unsafe { self.begin()?.finish(reads.chain(of_report)) }?;
        self.is_idle = true;
        self.modules.clear();
        self.guards.judge(report)
    }
}

impl Drop for CudaQueue<'_> {
    fn drop(&mut self) {
        // The call has failed already, if anything is left.
        drop(self.finish(&mut []));
        // From here on the stream may be another queue's, so buffers must not be freed on it.
        self.in_flight = Arc::new(InFlight(self.in_flight.0));
        self.cuda.idle_lanes.lock().extend(self.lane.take());
    }
}
