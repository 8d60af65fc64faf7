//! The portable GPU backend, on Vulkan or Metal. A driver is loaded when a GPU is first asked for.
//!
//! `source` generates WGSL for a launch from the files in `kernels`, with 32-bit positions, and
//! `--log-level debug` shows each variant that is compiled. The kernels handle `f16` and `f64` as
//! bits, so an adapter needs neither; `limits` has what it does need. Elements of 8 and 16 bits are
//! written with atomics, except by large elementwise ops.
//!
//! `recorder` submits a program whole, or in parts if it has more than about 2,000 launches or 4 MiB
//! of inputs.
//!
//! Metal needs two precautions. wgpu reports a command buffer that has failed there as finished,
//! which `receipt` detects. It also compiles with fast math, so the kernels hide infinities and the
//! results of subtractions from the compiler.

mod adapters;
mod compiler;
mod context;
mod library;
mod limits;
mod memory;
mod queue;
mod receipt;
mod recorder;
mod source;
mod variant;

use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

pub use self::adapters::list;
use self::compiler::Pipeline;
use self::context::Context;
use self::memory::Memory;
use self::queue::WgpuQueue;
use self::recorder::Recorder;
use self::variant::Variant;
use crate::launches::{Capabilities, KernelLaunches, VariantCache};
use tenside_core::backend::{Backend, Compiled, Queue};
use tenside_core::error::Result;
use tenside_core::kernel::{Fusion, Kernel, MAX_FUSED_NODES};
use tenside_core::memory::Budget;
use tenside_core::tensor::Device;

const CAPABILITIES: Capabilities = Capabilities {
    blas: false,
    fast_f64: false,
    wide_tiles: true,
};

struct Wgpu {
    context: Arc<Context>,
    budget: Arc<Budget>,
    memory: Arc<Memory>,
    /// How many storage buffers a shader may have.
    max_buffers: usize,
    pipelines: VariantCache<Variant, Pipeline>,
    /// Kept for later queues. Their number is the most queues that have run at once.
    idle_recorders: Mutex<Vec<Recorder>>,
}

/// Opens a GPU. `lost` is cancelled if the GPU ever fails.
pub fn open(
    ordinal: u16,
    memory_limit: Option<u64>,
    lost: CancellationToken,
) -> Result<Arc<dyn Backend>> {
    let device = Device::Wgpu(ordinal);
    let adapter = adapters::find(ordinal)?;
    let limit = memory_limit.map_or_else(|| adapters::default_memory_limit(&adapter), Ok)?;
    let context = Arc::new(Context::open(device, &adapter, lost)?);
    Ok(Arc::new(Wgpu {
        budget: Budget::device(device, limit),
        memory: Memory::new(context.clone(), limit),
        max_buffers: adapter.limits().max_storage_buffers_per_shader_stage as usize,
        pipelines: VariantCache::new(),
        idle_recorders: Mutex::default(),
        context,
    }))
}

impl Backend for Wgpu {
    fn device(&self) -> Device {
        self.context.device
    }

    fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    /// Each input of a chain is a buffer of its shader.
    fn accepts(&self, fusion: Fusion) -> bool {
        fusion == Fusion::MapChain && self.max_buffers >= MAX_FUSED_NODES
    }

    fn compile(&self, kernel: &Kernel) -> Result<Compiled> {
        let mut launches = KernelLaunches::new(kernel, CAPABILITIES)?;
        let outputs = kernel.outputs();
        let sizes = outputs.iter().map(|x| x.dtype.bytes_for(x.count()));
        if let Err(refusal) = self.context.size_limits.check_launches(kernel, &launches) {
            if sizes.max().unwrap_or(0) as u64 <= self.budget.limit() {
                return Err(refusal);
            }
            // An output that can never fit in memory should fail its reservation, as on any device.
            launches.refusal = Some(refusal);
        }
        Ok(launches.into_compiled())
    }

    fn queue(&self) -> Result<Box<dyn Queue + '_>> {
        self.context.loss.check()?;
        Ok(Box::new(WgpuQueue::new(self)))
    }
}
