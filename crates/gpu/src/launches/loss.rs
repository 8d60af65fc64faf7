//! The errors for a GPU that is out of memory, or has failed permanently.

use std::sync::OnceLock;

use tenside_core::error::{Error, Result, error};
use tenside_core::tensor::Device;
use tokio_util::sync::CancellationToken;

pub(crate) fn out_of_device_memory(device: Device) -> Error {
    error!(
        MemoryLimit,
        "{device} is out of memory, though the server is within its limit there"
    )
}

/// Why a GPU can no longer be used, if it cannot.
pub(crate) struct DeviceLoss {
    device: Device,
    cause: OnceLock<Error>,
    any_lost: CancellationToken,
}

impl DeviceLoss {
    pub(crate) fn new(device: Device, any_lost: CancellationToken) -> Self {
        Self {
            device,
            cause: OnceLock::new(),
            any_lost,
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.cause.get().cloned().map_or(Ok(()), Err)
    }

    /// Marks the GPU as lost. Returns the error of the first failure, which every later call gets
    /// too.
    pub(crate) fn declare(&self, failure: &str) -> Error {
        let device = self.device;
        let cause = self.cause.get_or_init(|| {
            tracing::error!(%device, failure, "lost a GPU");
            error!(
                DeviceLost,
                "{device} has failed with {failure}; the server must be restarted"
            )
        });
        self.any_lost.cancel();
        cause.clone()
    }
}
