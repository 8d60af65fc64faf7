//! Compiles a variant of a template.

use tenside_core::error::Result;
use wgpu::BufferBindingType;

use super::context::Context;
use super::source;
use super::variant::{Access, Variant};

pub(super) struct Pipeline {
    pub(super) raw: wgpu::ComputePipeline,
    pub(super) layout: wgpu::BindGroupLayout,
}

pub(super) fn compile(context: &Context, variant: &Variant) -> Result<Pipeline> {
    let device = &context.raw;
    let name = source::template(variant.template).name;
    let report = variant.checks_indices.then_some(&Access::Fields);
    let storage = |access: &Access| BufferBindingType::Storage {
        read_only: *access == Access::Read,
    };
    let kinds = std::iter::once(BufferBindingType::Uniform)
        .chain(report.into_iter().chain(&variant.buffers).map(storage));
    let entry = |(binding, ty)| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer {
            ty,
            has_dynamic_offset: false,
            min_binding_size: None,
        },
        count: None,
    };
    let module = context.checked(|| module(device, name, variant))?;
    context.checked(|| {
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
            label: None,
            entries: &(0..).zip(kinds).map(entry).collect::<Vec<_>>(),
        });
        let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            bind_group_layouts: &[Some(&layout)],
            ..Default::default()
        });
        let raw = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some(name),
            layout: Some(&pipeline_layout),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        });
        Pipeline { raw, layout }
    })
}

/// Keeps wgpu's bounds checks, but not its loop counters, which stop a driver from unrolling loops.
#[allow(unsafe_code)]
fn module(device: &wgpu::Device, name: &str, variant: &Variant) -> wgpu::ShaderModule {
    let descriptor = wgpu::ShaderModuleDescriptor {
        label: Some(name),
        source: wgpu::ShaderSource::Wgsl(source::full_source(variant).into()),
    };
    let checks = wgpu::ShaderRuntimeChecks {
        force_loop_bounding: false,
        ..wgpu::ShaderRuntimeChecks::checked()
    };
    // SAFETY: each loop of the templates ends, for the sizes that `limits` lets through.
    unsafe { device.create_shader_module_trusted(descriptor, checks) }
}
