//! The CUDA backend. NVIDIA's libraries are loaded when a GPU is first asked for, and `cuda:N` counts
//! the GPUs that `CUDA_VISIBLE_DEVICES` leaves visible.
//!
//! `source` generates CUDA C++ for a launch from the files in `kernels`, with 64-bit positions.
//! `blas` gives float products to cuBLASLt, and a template takes whatever that refuses.
//!
//! A run that is like an earlier one repeats little of the host's work:
//!
//! - `prepared` keeps a kernel's packed arguments and cuBLASLt's choice, by its dtypes and layouts.
//!   A model's layers share them, as do plans for other lengths.
//! - `memory` keeps freed blocks, and gives a tensor that grows from run to run a quarter to spare.
//!   Each tensor is still an allocation of its own, so that a sanitizer sees its bounds.
//! - In a long plan, `group` makes one launch of small ones that are independent. `graphs` replays a
//!   sequence of launches from its second run on. A cuBLASLt product or an upload ends a sequence.

#![allow(unsafe_code)]

mod blas;
mod compiler;
mod context;
mod graphs;
mod group;
mod memory;
mod prepared;
mod queue;
mod sequence;
mod signature;
mod source;
mod staged_stream;

use std::sync::Arc;

use parking_lot::Mutex;
use tenside_core::backend::{Backend, Compiled, DeviceInfo, Queue};
use tenside_core::error::Result;
use tenside_core::kernel::{Fusion, Kernel};
use tenside_core::memory::Budget;
use tenside_core::tensor::Device;
use tokio_util::sync::CancellationToken;

use self::blas::Blas;
use self::compiler::Compiler;
use self::context::Context;
use self::memory::Memory;
use self::prepared::PreparedKernels;
use self::queue::{CudaQueue, StreamState};
use crate::launches::Capabilities;

const CAPABILITIES: Capabilities = Capabilities {
    blas: true,
    fast_f64: true,
    wide_tiles: false,
};

struct Cuda {
    context: Arc<Context>,
    budget: Arc<Budget>,
    memory: Arc<Memory>,
    compiler: Compiler,
    prepared: PreparedKernels,
    blas: Blas,
    /// Kept for later queues. Their number is the most queues that have run at once.
    idle_streams: Mutex<Vec<StreamState>>,
}

pub fn list() -> impl Iterator<Item = DeviceInfo> {
    let names = context::names().unwrap_or_default();
    (0..).zip(names).map(|(ordinal, description)| DeviceInfo {
        device: Device::Cuda(ordinal),
        description,
        ..DeviceInfo::default()
    })
}

/// Opens a GPU. `lost` is cancelled if the GPU ever fails.
pub fn open(
    ordinal: u16,
    memory_limit: Option<u64>,
    lost: CancellationToken,
) -> Result<Arc<dyn Backend>> {
    let context = Arc::new(Context::open(ordinal, lost)?);
    // Leaves a fifth of the free memory to other processes on the card, such as a model server.
    let limit = memory_limit.map_or_else(|| context.free_bytes().map(|free| free / 5 * 4), Ok)?;
    let cuda = Cuda {
        budget: Budget::device(context.device, limit),
        memory: Memory::new(context.clone(), limit)?,
        compiler: Compiler::new(context.clone())?,
        prepared: PreparedKernels::new(),
        blas: Blas::new()?,
        idle_streams: Mutex::default(),
        context,
    };
    Ok(Arc::new(cuda))
}

impl Backend for Cuda {
    fn device(&self) -> Device {
        self.context.device
    }

    fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    fn accepts(&self, fusion: Fusion) -> bool {
        matches!(fusion, Fusion::MapChain | Fusion::MatmulMap)
    }

    fn compile(&self, kernel: &Kernel) -> Result<Compiled> {
        self.prepared.compile(kernel, &self.compiler)
    }

    fn queue(&self) -> Result<Box<dyn Queue + '_>> {
        Ok(Box::new(CudaQueue::new(self)?))
    }
}
