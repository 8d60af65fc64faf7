//! What the kernels need of an adapter, and the sizes that an adapter cannot take.

use tenside_core::error::{Result, error};
use tenside_core::kernel::Kernel;
use tenside_core::tensor::Device;

use crate::launches::{Argument, Elements, KernelLaunches, Step, THREADS, View};

/// Buffers' sizes are multiples of this.
pub(super) const BUFFER_SIZE_MULTIPLE: u64 = 256;
/// The most rows or columns in an operand. Kernels count in 32 bits.
const MAX_ELEMENTS: u64 = i32::MAX as u64;
/// The workgroup memory that the sort needs, rounded up.
const SHARED_BYTES: u32 = 25 << 10;
const BUFFERS: u32 = 8;

pub(super) const FEATURES: wgpu::Features = wgpu::Features::SHADER_INT64;

/// The first thing that keeps an adapter from running the kernels.
pub(super) fn missing_capability(adapter: &wgpu::Adapter) -> Option<String> {
    let limits = adapter.limits();
    let threads =
        (limits.max_compute_invocations_per_workgroup).min(limits.max_compute_workgroup_size_x);
    if !adapter.features().contains(FEATURES) {
        Some("64-bit integers (shaderInt64)".into())
    } else if (threads as usize) < THREADS {
        Some(format!("workgroups of {THREADS} threads"))
    } else if limits.max_compute_workgroup_storage_size < SHARED_BYTES {
        Some(format!("{SHARED_BYTES} bytes of workgroup memory"))
    } else if limits.max_storage_buffers_per_shader_stage < BUFFERS {
        Some(format!("{BUFFERS} storage buffers in a shader"))
    } else {
        None
    }
}

/// A tensor is one buffer, which is bound whole. Its bytes are counted in 32 bits.
pub(super) fn max_tensor_bytes(limits: &wgpu::Limits) -> u64 {
    let bound = limits.max_storage_buffer_binding_size;
    bound.min(limits.max_buffer_size).min(1 << 31) / BUFFER_SIZE_MULTIPLE * BUFFER_SIZE_MULTIPLE
}

/// The sizes that one adapter can take.
pub(super) struct SizeLimits {
    device: Device,
    max_tensor_bytes: u64,
}

impl SizeLimits {
    pub(super) fn new(device: Device, limits: &wgpu::Limits) -> Self {
        Self {
            device,
            max_tensor_bytes: max_tensor_bytes(limits),
        }
    }

    pub(super) fn check_bytes(&self, what: &str, bytes: usize) -> Result<()> {
        let device = self.device;
        let limit = self.max_tensor_bytes;
        if bytes as u64 <= limit {
            return Ok(());
        }
        let error = error!(
            LimitExceeded,
            "{what} of {bytes} bytes is past the {limit} that {device} can bind (max_tensor_bytes)"
        );
        Err(error
            .with_figure("wanted_bytes", bytes as u64)
            .with_figure("allowed_bytes", limit))
    }

    pub(super) fn check_launches(&self, kernel: &Kernel, launches: &KernelLaunches) -> Result<()> {
        for output in kernel.outputs() {
            self.check_bytes("a tensor", output.dtype.bytes_for(output.count()))?;
        }
        for &(_, bytes) in &launches.scratch {
            self.check_bytes("scratch space", bytes)?;
        }
        let is_countable = |(Step::Launch(launch) | Step::Gemm(_, launch)): &Step| {
            let mut arguments = launch.arguments.iter();
            let indexed = launch.bounds.map_or(0, |bounds| bounds.length);
            indexed as u64 <= MAX_ELEMENTS
                && arguments.all(|(_, argument)| match argument {
                    Argument::View(view) => is_countable(view),
                    _ => true,
                })
        };
        if launches.steps.iter().all(is_countable) {
            return Ok(());
        }
        Err(error!(
            LimitExceeded,
            "an operand is past the {MAX_ELEMENTS} elements that {} can count", self.device
        ))
    }
}

/// Only a broadcast, or a dtype of under 8 bits, has so many elements in a buffer.
fn is_countable(view: &View) -> bool {
    let count =
        |axes: &[(usize, isize)]| axes.iter().map(|&(size, _)| size as u64).product::<u64>();
    let reach =
        |&(size, stride): &(usize, isize)| size.saturating_sub(1) as i64 * stride.max(0) as i64;
    let last = || view.offset + view.outer.iter().chain(&view.inner).map(reach).sum::<i64>();
    match (view.elements, count(&view.outer), count(&view.inner)) {
        (Elements::Absent | Elements::Constant, ..) | (_, 0, _) | (.., 0) => true,
        (_, rows, columns) => rows.max(columns) <= MAX_ELEMENTS && last() <= u32::MAX.into(),
    }
}
