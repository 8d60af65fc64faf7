//! The server's devices. A GPU is opened when it is first asked for.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use tenside_core::backend::{Backend, Backends, DeviceInfo};
use tenside_core::error::{Result, error};
use tenside_core::tensor::Device;
use tenside_cpu::Cpu;
use tokio_util::sync::CancellationToken;

pub(crate) struct Devices {
    pub(crate) cpu: Arc<Cpu>,
    /// Set for good once a GPU has failed.
    pub(crate) lost: CancellationToken,
    /// For each GPU; by default a share of its memory.
    #[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), expect(dead_code))]
    memory_limit: Option<u64>,
    gpus: RwLock<BTreeMap<Device, Arc<dyn Backend>>>,
    /// Opening takes up to seconds, during which the other GPUs stay within reach.
    opening: Mutex<()>,
}

impl Devices {
    pub(crate) fn new(cpu: Cpu, memory_limit: Option<u64>) -> Self {
        Self {
            cpu: Arc::new(cpu),
            lost: CancellationToken::new(),
            memory_limit,
            gpus: RwLock::default(),
            opening: Mutex::default(),
        }
    }

    /// `None` for a GPU that has not been opened.
    pub(crate) fn if_open(&self, device: Device) -> Option<Arc<dyn Backend>> {
        match device {
            Device::Cpu => Some(self.cpu.clone()),
            _ => self.gpus.read().get(&device).cloned(),
        }
    }

    pub(crate) fn open_gpus(&self) -> Vec<Arc<dyn Backend>> {
        self.gpus.read().values().cloned().collect()
    }

    /// Every device that could be asked for. This starts the GPU drivers, but opens no GPU.
    pub(crate) fn list(&self) -> Vec<DeviceInfo> {
        let all = std::iter::once(DeviceInfo::default());
        #[cfg(feature = "cuda")]
        let all = all.chain(tenside_gpu::cuda::list());
        #[cfg(feature = "wgpu")]
        let all = all.chain(tenside_gpu::wgpu::list());
        all.collect()
    }
}

impl Backends for Devices {
    fn open(&self, device: Device) -> Result<Arc<dyn Backend>> {
        if let Some(backend) = self.if_open(device) {
            return Ok(backend);
        }
        let _turn = self.opening.lock();
        if let Some(backend) = self.if_open(device) {
            return Ok(backend);
        }
        let opened: Result<Arc<dyn Backend>> = match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(nth) => tenside_gpu::cuda::open(nth, self.memory_limit, self.lost.clone()),
            #[cfg(feature = "wgpu")]
            Device::Wgpu(nth) => tenside_gpu::wgpu::open(nth, self.memory_limit, self.lost.clone()),
            _ => Err(error!(
                InvalidDevice,
                "this server was built without that backend"
            )),
        };
        let backend = opened.map_err(|error| error.context(device))?;
        tracing::info!(%device, memory_limit = backend.budget().limit(), "opened a GPU");
        self.gpus.write().insert(device, backend.clone());
        Ok(backend)
    }
}
