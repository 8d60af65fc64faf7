//! Finds the machine's adapters, and says what each has and lacks.

use std::sync::OnceLock;

use futures_util::FutureExt;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};
use tenside_core::backend::DeviceInfo;
use tenside_core::error::{Result, bail, error};
use tenside_core::tensor::Device;
use wgpu::{Adapter, Backends, DeviceType};

use super::limits;

/// Every adapter, the fastest kinds first, so that a software adapter is never ahead of a GPU.
fn all() -> Vec<Adapter> {
    let backends = Backends::VULKAN | Backends::METAL;
    if !wgpu::Instance::enabled_backend_features().intersects(backends) {
        return Vec::new();
    }
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends,
        flags: wgpu::InstanceFlags::DISCARD_HAL_LABELS,
        // Without a threshold, a driver would page out other processes' memory instead of refusing.
        memory_budget_thresholds: wgpu::MemoryBudgetThresholds {
            for_resource_creation: Some(99),
            for_device_loss: None,
        },
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let adapters = instance.enumerate_adapters(backends).now_or_never();
    let mut adapters = adapters.unwrap_or_default();
    adapters.sort_by_cached_key(|adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu | DeviceType::Other => 2,
        DeviceType::Cpu => 3,
    });
    adapters
}

fn describe(ordinal: u16, adapter: &Adapter) -> DeviceInfo {
    let info = adapter.get_info();
    let lack = limits::missing_capability(adapter);
    let is_software = info.device_type == DeviceType::Cpu;
    let mut description = format!("{} on {:?}", info.name, info.backend);
    if is_software {
        description += ", in software";
    }
    if let Some(lack) = &lack {
        description += &format!(", which lacks {lack}");
    }
    DeviceInfo {
        device: Device::Wgpu(ordinal),
        description,
        is_unusable: lack.is_some(),
        is_software,
        max_tensor_bytes: Some(limits::max_tensor_bytes(&adapter.limits())),
    }
}

/// Lists the adapters. The drivers are unloaded afterwards, since some are large. An empty list is
/// not cached, since a driver's failure to load may be temporary.
pub fn list() -> Vec<DeviceInfo> {
    static LISTINGS: OnceLock<Vec<DeviceInfo>> = OnceLock::new();
    if let Some(listings) = LISTINGS.get() {
        return listings.clone();
    }
    let describe = |(ordinal, adapter)| describe(ordinal, &adapter);
    let listings: Vec<_> = (0..).zip(all()).map(describe).collect();
    if !listings.is_empty() {
        LISTINGS.get_or_init(|| listings.clone());
    }
    listings
}

/// Finds an adapter, and refuses it if it cannot run the kernels.
pub(super) fn find(ordinal: u16) -> Result<Adapter> {
    let adapters = all();
    let Some(adapter) = adapters.get(usize::from(ordinal)) else {
        match adapters.len() {
            0 => bail!(
                InvalidDevice,
                "there is no Vulkan or Metal adapter here; Vulkan needs libvulkan.so.1 and a driver"
            ),
            count => bail!(
                InvalidDevice,
                "the drivers show {count} adapters, which count from wgpu:0"
            ),
        }
    };
    let listing = describe(ordinal, adapter);
    if listing.is_unusable {
        bail!(InvalidDevice, "it is {}", listing.description);
    }
    if listing.is_software {
        tracing::warn!(device = %listing.device, adapter = listing.description, "this adapter is no GPU, and slower than `cpu`");
    }
    Ok(adapter.clone())
}

/// The limit is a share of the total memory, because wgpu cannot say how much is free.
pub(super) fn default_memory_limit(adapter: &Adapter) -> Result<u64> {
    if let Some(bytes) = own_memory(adapter) {
        return Ok(bytes / 5 * 4);
    }
    let ram = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    let system = System::new_with_specifics(ram).map_err(|cause| {
        error!(
            InvalidDevice,
            "cannot tell how much memory there is ({cause}); give --device-memory-limit"
        )
    })?;
    Ok(system.total_memory() / 2)
}

/// The size of a discrete card's largest heap.
#[cfg(not(target_vendor = "apple"))]
#[allow(unsafe_code)]
fn own_memory(adapter: &Adapter) -> Option<u64> {
    const DEVICE_LOCAL: u32 = 1;
    // SAFETY: the handles are used for one read-only query, which the adapter outlives.
    let memory = unsafe {
        let adapter = adapter.as_hal::<wgpu::hal::api::Vulkan>()?;
        let instance = adapter.shared_instance().raw_instance();
        instance.get_physical_device_memory_properties(adapter.raw_physical_device())
    };
    let heaps = memory.memory_heaps_as_slice().iter();
    let own = heaps.filter(|heap| heap.flags.as_raw() & DEVICE_LOCAL != 0);
    let is_discrete = adapter.get_info().device_type == DeviceType::DiscreteGpu;
    own.map(|heap| heap.size).max().filter(|_| is_discrete)
}

#[cfg(target_vendor = "apple")]
fn own_memory(_: &Adapter) -> Option<u64> {
    None
}
