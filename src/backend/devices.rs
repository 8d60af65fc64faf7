//! The server's devices. A GPU is opened when it is first asked for.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use tokio_util::sync::CancellationToken;

use super::Backend;
use super::cpu::Cpu;
use super::cuda;
use crate::error::Result;
use crate::tensor::Device;

pub(crate) struct Devices {
    pub(crate) cpu: Arc<Cpu>,
    /// Set for good once a GPU has failed.
    pub(crate) lost: CancellationToken,
    /// For each GPU; by default a share of what is free when it is opened.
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

    pub(crate) fn open(&self, device: Device) -> Result<Arc<dyn Backend>> {
        if let Some(backend) = self.if_open(device) {
            return Ok(backend);
        }
        let _turn = self.opening.lock();
        let (None, Device::Cuda(ordinal)) = (self.if_open(device), device) else {
            return self.open(device);
        };
        let opened = cuda::open(ordinal, self.memory_limit, self.lost.clone());
        let backend = opened.map_err(|error| error.context(device))?;
        self.gpus.write().insert(device, backend.clone());
        Ok(backend)
    }

    /// Each that could be asked for, with what its maker calls it. This starts the GPU drivers, but
    /// opens no GPU.
    pub(crate) fn list(&self) -> Vec<(Device, String)> {
        let gpus = (0..)
            .map(Device::Cuda)
            .zip(cuda::names().unwrap_or_default());
        [(Device::Cpu, String::new())]
            .into_iter()
            .chain(gpus)
            .collect()
    }
}
