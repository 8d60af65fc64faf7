//! Shows that every part of a submission has run.
//!
//! On Metal, wgpu takes a command buffer that has failed for one that has finished. The buffers that
//! it should have written then hold what an earlier call left there.
//!
//! A submission is runs of copies and compute passes in turn, each of which may be a command buffer
//! of its own. So each ends by handing on a receipt, which has the submission's serial number and a
//! count of the passes so far. The host gets the right one back only if none of them was dropped.

use tenside_core::error::Result;
use wgpu::BufferUsages as Usage;

use super::context::Context;

pub(super) const RECEIPT_BYTES: usize = size_of::<[u32; 2]>();

const SOURCE: &str = "
@group(0) @binding(0) var<storage, read> before: vec2<u32>;
@group(0) @binding(1) var<storage, read_write> after: vec2<u32>;
@compute @workgroup_size(1) fn main() { after = before + vec2(0u, 1u); }
";

pub(super) struct Receipt {
    /// The serial number and the count that the submission so far should give.
    expected: [u32; 2],
    /// A pass reads this, and writes `latest`.
    before_pass: wgpu::Buffer,
    latest: wgpu::Buffer,
    pipeline: wgpu::ComputePipeline,
    group: wgpu::BindGroup,
}

impl Receipt {
    pub(super) fn new(context: &Context) -> Result<Self> {
        let usage = Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST;
        let before_pass = context.buffer(RECEIPT_BYTES as u64, usage)?;
        let latest = context.buffer(RECEIPT_BYTES as u64, usage)?;
        let device = &context.raw;
        context.checked(|| {
            let module = device.create_shader_module(wgpu::ShaderModuleDescriptor {
                label: Some("receipt"),
                source: wgpu::ShaderSource::Wgsl(SOURCE.into()),
            });
            let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: Some("receipt"),
                layout: None,
                module: &module,
                entry_point: None,
                compilation_options: Default::default(),
                cache: None,
            });
            let entries = [(0, &before_pass), (1, &latest)];
            let group = device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout: &pipeline.get_bind_group_layout(0),
                entries: &entries.map(|(binding, buffer)| wgpu::BindGroupEntry {
                    binding,
                    resource: buffer.as_entire_binding(),
                }),
            });
            Self {
                expected: [1, 0],
                before_pass,
                latest,
                pipeline,
                group,
            }
        })
    }

    /// The bytes that a submission starts from.
    pub(super) fn blank(&self) -> [u8; RECEIPT_BYTES] {
        bytemuck::cast([self.expected[0], 0])
    }

    /// Records the submission's first step, which reads [`Self::blank`] from a buffer. Only
    /// [`Self::end_copies`] hands that to a pass, or the loss of the first copies would go unseen.
    pub(super) fn open(&self, encoder: &mut wgpu::CommandEncoder, from: &wgpu::Buffer, at: usize) {
        encoder.copy_buffer_to_buffer(from, at as u64, &self.latest, 0, RECEIPT_BYTES as u64);
    }

    /// Ends a run of copies that a pass follows.
    pub(super) fn end_copies(&self, encoder: &mut wgpu::CommandEncoder) {
        self.copy_out(encoder, &self.before_pass, 0);
    }

    pub(super) fn end_pass(&mut self, mut pass: wgpu::ComputePass<'_>) {
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.group, &[]);
        pass.dispatch_workgroups(1, 1, 1);
        self.expected[1] += 1;
    }

    pub(super) fn copy_out(
        &self,
        encoder: &mut wgpu::CommandEncoder,
        to: &wgpu::Buffer,
        at: usize,
    ) {
        encoder.copy_buffer_to_buffer(&self.latest, 0, to, at as u64, RECEIPT_BYTES as u64);
    }

    pub(super) fn matches(&self, returned: &[u8]) -> bool {
        returned == bytemuck::bytes_of(&self.expected)
    }

    /// Moves on to the next submission.
    pub(super) fn renew(&mut self) {
        self.expected = [self.expected[0].checked_add(1).unwrap_or(1), 0];
    }
}
