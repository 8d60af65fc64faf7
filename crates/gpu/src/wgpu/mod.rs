//! The portable GPU backend, on Vulkan or Metal. A driver is loaded when a GPU is first asked for.

mod adapters;
mod compiler;
mod context;
mod lane;
mod library;
mod limits;
mod memory;
mod queue;
mod source;
mod variant;

use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

pub use self::adapters::list;
use self::compiler::Pipeline;
use self::context::Context;
use self::lane::Lane;
use self::memory::Memory;
use self::queue::WgpuQueue;
use self::variant::Variant;
use crate::launches::{Abilities, Job, Variants};
use tenside_core::backend::{Backend, Compiled, Queue};
use tenside_core::error::Result;
use tenside_core::kernel::Kernel;
use tenside_core::memory::Budget;
use tenside_core::tensor::Device;

const ABILITIES: Abilities = Abilities {
    blas: false,
    quick_f64: false,
    wide_tiles: true,
};

struct Wgpu {
    context: Arc<Context>,
    budget: Arc<Budget>,
    memory: Arc<Memory>,
    pipelines: Variants<Variant, Pipeline>,
    /// There are as many in all as queues have run at once.
    idle_lanes: Mutex<Vec<Lane>>,
}

/// `lost` is set if the GPU ever fails.
pub fn open(
    ordinal: u16,
    memory_limit: Option<u64>,
    lost: CancellationToken,
) -> Result<Arc<dyn Backend>> {
    let (device, adapter) = (Device::Wgpu(ordinal), adapters::find(ordinal)?);
    let limit = memory_limit.map_or_else(|| adapters::default_memory_limit(&adapter), Ok)?;
    let context = Arc::new(Context::open(device, &adapter, lost)?);
    Ok(Arc::new(Wgpu {
        budget: Budget::device(device, limit),
        memory: Memory::new(context.clone(), limit),
        pipelines: Variants::new(),
        idle_lanes: Mutex::default(),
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

    fn compile(&self, kernel: &Kernel) -> Result<Compiled> {
        let job = Job::new(kernel, ABILITIES)?;
        let outputs = kernel.outputs();
        let sizes = outputs.iter().map(|x| x.dtype.bytes_for(x.count()));
        // What could never fit in memory is refused for that, as on any device.
        if sizes.max().unwrap_or(0) as u64 <= self.budget.limit() {
            limits::check_job(&self.context, kernel, &job)?;
        }
        Ok(job.into_compiled())
    }

    fn queue(&self) -> Result<Box<dyn Queue + '_>> {
        self.context.loss.check()?;
        Ok(Box::new(WgpuQueue::new(self)))
    }
}
