//! The CPU backend. Each kernel's module has a `scratch` that says how many bytes it needs, and a
//! `run`.

#![allow(unsafe_code)]

mod access;
mod attention;
mod cast;
mod context;
mod conv;
mod convert;
mod flat;
mod gather;
mod isa;
mod lanes;
mod map;
mod math;
mod matmul;
mod narrow;
mod number;
mod pooling;
mod random;
mod real;
mod reduce;
mod resample;
mod row_norm;
mod scan;
mod scatter;
mod shares;
mod sift;
mod sort;
mod tiling;
mod transpose;
mod workers;

use std::sync::Arc;

use self::context::Context;
pub use self::isa::InstructionSet;
use self::isa::Isa;
pub use self::workers::linger;
use tenside_core::backend::{Backend, Buffers, Cancel, Compiled, CompiledKernel, Queue, Read};
use tenside_core::error::Result;
use tenside_core::kernel::{Fusion, Kernel};
use tenside_core::memory::{Budget, Buffer, Pool};
use tenside_core::tensor::Device;

pub struct Cpu {
    isa: Isa,
    threads: usize,
    pool: Arc<Pool>,
}

impl Cpu {
    /// Kernels share their tiles among `threads` threads of the rayon pool that they are run on.
    pub fn new(cap: InstructionSet, threads: usize, pool: Arc<Pool>) -> Self {
        let isa = Isa::detect(cap);
        Self { isa, threads, pool }
    }

    pub fn instruction_set(&self) -> &'static str {
        self.isa.name()
    }

    /// The most workers that share this many tiles.
    fn workers(&self, tiles: usize) -> usize {
        self.threads.min(tiles)
    }
}

impl Backend for Cpu {
    fn device(&self) -> Device {
        Device::Cpu
    }

    fn budget(&self) -> &Arc<Budget> {
        self.pool.budget()
    }

    fn queue(&self) -> Result<Box<dyn Queue + '_>> {
        Ok(Box::new(self))
    }

    fn accepts(&self, fusion: Fusion) -> bool {
        matches!(
            fusion,
            Fusion::MapChain | Fusion::MatmulMap | Fusion::MatmulTopK | Fusion::ConvMap
        )
    }

    fn compile(&self, kernel: &Kernel) -> Result<Compiled> {
        Ok(Compiled::with_scratch(match kernel {
            Kernel::Map(k) => map::scratch(self, k),
            Kernel::Convert(k) => convert::scratch(self, k),
            Kernel::Reduce(k) => reduce::scratch(self, k),
            Kernel::Scan(k) => scan::scratch(self, k),
            Kernel::Gather(k) => gather::scratch(self, k),
            Kernel::Scatter(k) => scatter::scratch(self, k),
            Kernel::Sort(k) => sort::scratch(self, k),
            Kernel::Matmul(k) => matmul::scratch(self, k),
            Kernel::RowNorm(k) => row_norm::scratch(self, k),
            Kernel::Attention(k) => attention::scratch(self, k),
            Kernel::Conv(k) => conv::scratch(self, k),
            Kernel::Pool(k) => pooling::scratch(self, k),
            Kernel::Resample(k) => resample::scratch(self, k),
            Kernel::Random(k) => random::scratch(self, k),
            Kernel::Transfer(_) => 0,
        }))
    }
}

/// Does each thing at once.
impl Queue for &Cpu {
    fn allocate(&mut self, bytes: usize) -> Result<Buffer> {
        self.pool.allocate(bytes)
    }

    fn write(&mut self, buffer: &mut Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        buffer.bytes_mut()[offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn finish(&mut self, reads: &mut [Read<'_>]) -> Result<()> {
        for Read {
            buffer,
            offset,
            into,
        } in reads
        {
            into.copy_from_slice(&buffer.bytes()[*offset..][..into.len()]);
        }
        Ok(())
    }

    fn run(
        &mut self,
        kernel: &CompiledKernel,
        buffers: Buffers<'_>,
        cancel: &Cancel,
    ) -> Result<()> {
        let declared = kernel.compiled.scratch_bytes;
        Context::enter(self, buffers, cancel, declared, |cx| match &kernel.kernel {
            Kernel::Map(k) => map::run(cx, k),
            Kernel::Convert(k) => convert::run(cx, k),
            Kernel::Reduce(k) => reduce::run(cx, k),
            Kernel::Scan(k) => scan::run(cx, k),
            Kernel::Gather(k) => gather::run(cx, k),
            Kernel::Scatter(k) => scatter::run(cx, k),
            Kernel::Sort(k) => sort::run(cx, k),
            Kernel::Matmul(k) => matmul::run(cx, k),
            Kernel::RowNorm(k) => row_norm::run(cx, k),
            Kernel::Attention(k) => attention::run(cx, k),
            Kernel::Conv(k) => conv::run(cx, k),
            Kernel::Pool(k) => pooling::run(cx, k),
            Kernel::Resample(k) => resample::run(cx, k),
            Kernel::Random(k) => random::run(cx, k),
            Kernel::Transfer(_) => unreachable!("a transfer is made of reads and writes"),
        })
    }
}
