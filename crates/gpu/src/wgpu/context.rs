//! An open adapter, and what its failures mean.

use std::sync::Arc;

use futures_util::FutureExt;
use tenside_core::error::{Error, Result, error};
use tenside_core::tensor::Device;
use tokio_util::sync::CancellationToken;
use wgpu::ErrorFilter;

use super::limits::{self, SizeLimits};
use crate::launches::{DeviceLoss, out_of_device_memory};

pub(super) struct Context {
    pub(super) device: Device,
    pub(super) raw: wgpu::Device,
    pub(super) queue: wgpu::Queue,
    pub(super) loss: Arc<DeviceLoss>,
    pub(super) size_limits: SizeLimits,
}

impl Context {
    pub(super) fn open(
        device: Device,
        adapter: &wgpu::Adapter,
        any_lost: CancellationToken,
    ) -> Result<Self> {
        let request = adapter.request_device(&wgpu::DeviceDescriptor {
            required_features: limits::FEATURES,
            required_limits: adapter.limits(),
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        });
        let (raw, queue) = (request.now_or_never())
            .expect("only a browser answers later")
            .map_err(|failure| error!(InvalidDevice, "it cannot be opened: {failure}"))?;
        let loss = Arc::new(DeviceLoss::new(device, any_lost));
        let on_loss = loss.clone();
        raw.set_device_lost_callback(move |_, cause| drop(on_loss.declare(&format!("{cause:?}"))));
        // A call that fails outside `checked` returns an invalid object, which fails the submission
        // that uses it. So logging is enough here.
        raw.on_uncaptured_error(Arc::new(move |failure| drop(to_error(device, failure))));
        Ok(Self {
            device,
            raw,
            queue,
            loss,
            size_limits: SizeLimits::new(device, &adapter.limits()),
        })
    }

    /// Runs `calls`, and returns any failure that wgpu reported through its error scopes.
    pub(super) fn checked<T>(&self, calls: impl FnOnce() -> T) -> Result<T> {
        let first = self.raw.push_error_scope(ErrorFilter::Validation);
        let second = self.raw.push_error_scope(ErrorFilter::Internal);
        let third = self.raw.push_error_scope(ErrorFilter::OutOfMemory);
        let made = calls();
        let failures = [third, second, first].map(|scope| scope.pop().now_or_never().flatten());
        self.loss.check()?;
        match failures.into_iter().flatten().next() {
            Some(failure) => Err(to_error(self.device, failure)),
            None => Ok(made),
        }
    }

    pub(super) fn buffer(&self, size: u64, usage: wgpu::BufferUsages) -> Result<wgpu::Buffer> {
        let descriptor = wgpu::BufferDescriptor {
            label: None,
            size,
            usage,
            mapped_at_creation: usage.contains(wgpu::BufferUsages::MAP_WRITE),
        };
        let buffer = self.checked(|| self.raw.create_buffer(&descriptor));
        buffer.map_err(|error| error.with_figure("wanted_bytes", size))
    }

    /// Waits for all submitted work.
    pub(super) fn wait(&self) -> Result<()> {
        // `wgpu::Device::poll` would panic at the loss of the GPU.
        let core = self.raw.as_core().expect("this is not a browser");
        let waited = core.poll(wgpu::wgt::PollType::wait_indefinitely());
        self.loss.check()?;
        waited
            .map(drop)
            .map_err(|failure| self.loss.declare(&format!("{:?}", failure.to_string())))
    }
}

fn to_error(device: Device, failure: wgpu::Error) -> Error {
    if let wgpu::Error::OutOfMemory { .. } = failure {
        return out_of_device_memory(device);
    }
    tracing::error!(%device, failure = failure.to_string(), "wgpu refused a call");
    error!(
        Internal,
        "{device} refused a call; the server's log has the details"
    )
}
