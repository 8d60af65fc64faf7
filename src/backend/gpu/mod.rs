//! What every GPU API shares: each kernel as launches of a few templates, with its scratch space.

mod attention;
mod fold;
mod index;
mod launch;
mod map;
mod matmul;
mod random;
mod row_norm;
mod sort;
mod window;

pub(super) use self::launch::{Argument, Bounds, Elements, Launch, THREADS, TILE, Template, View};
pub(super) use self::matmul::{Gemm, Matrices};
use crate::error::Result;
use crate::kernel::{Compute, Kernel, Operand, Slot};
use crate::tensor::{DType, Layout, Shape};

pub(super) enum Step {
    Launch(Launch),
    /// For the vendor's library, with a launch that does the same where that has no way to.
    Gemm(Box<Gemm>, Launch),
}

/// The steps of one kernel, in order.
#[derive(Default)]
pub(super) struct Job {
    pub(super) steps: Vec<Step>,
    /// Buffers that last for the job, and their sizes. Their slots count down from the top.
    pub(super) scratch: Vec<(Slot, usize)>,
}

impl Job {
    pub(super) fn new(kernel: &Kernel) -> Result<Self> {
        let mut job = Self::default();
        match kernel {
            Kernel::Map(k) => job.launch(map::map(k)),
            Kernel::Convert(k) => job.launch(map::convert(&k.input, &k.output, k.saturate)),
            Kernel::Reduce(k) => fold::reduce(&mut job, k)?,
            Kernel::Scan(k) => fold::scan(&mut job, &k.input, &k.output)?,
            Kernel::Gather(k) => job.launch(index::gather(k)),
            Kernel::Scatter(k) => job.launch(index::scatter(k)),
            Kernel::Sort(k) => sort::sort(&mut job, k)?,
            Kernel::Matmul(k) => matmul::matmul(&mut job, k)?,
            Kernel::RowNorm(k) => job.launch(row_norm::row_norm(k)),
            Kernel::Attention(k) => job.launch(attention::attention(k)),
            Kernel::Conv(k) => job.launch(window::conv(k)?),
            Kernel::Pool(k) => job.launch(window::pool(k)),
            Kernel::Resample(k) => job.launch(window::resample(k)),
            Kernel::Random(k) => job.launch(random::random(k)),
            Kernel::Fused(_) => unreachable!("only the CPU's kernels are fused"),
            Kernel::Transfer(_) => unreachable!("a transfer is made of reads and writes"),
        }
        Ok(job)
    }

    pub(super) fn scratch_bytes(&self) -> usize {
        let sizes = self.scratch.iter().map(|&(_, size)| size);
        sizes.fold(0, usize::saturating_add)
    }

    fn launch(&mut self, launch: Launch) {
        self.steps.push(Step::Launch(launch));
    }

    /// A contiguous tensor with unknown contents.
    fn temporary(&mut self, dtype: DType, sizes: &[usize]) -> Result<Operand> {
        let shape = Shape::new(sizes.iter().copied())?;
        let slot = Slot(usize::MAX - self.scratch.len());
        self.scratch.push((slot, dtype.size_bytes(&shape)?));
        Ok(Operand {
            slot,
            dtype,
            layout: Layout::contiguous(shape),
        })
    }
}

/// The 64-bit type that holds every value of a dtype.
fn wide(dtype: DType) -> DType {
    match Compute::of(dtype) {
        Compute::F32 => DType::F64,
        other => other.dtype(),
    }
}

/// The same elements as integers, which pass through an `i64` unchanged.
fn bits(operand: &Operand) -> Operand {
    let dtype = match operand.dtype.block_bytes() {
        1 => DType::U8,
        2 => DType::U16,
        4 => DType::U32,
        _ => DType::I64,
    };
    Operand {
        dtype,
        ..operand.clone()
    }
}

/// How many lines there are along the last `axes` axes, and how long they are.
fn lines_of(operand: &Operand, axes: usize) -> (usize, usize) {
    let (outer, inner) = operand.shape().split_at(operand.rank() - axes);
    (outer.iter().product(), inner.iter().product())
}
