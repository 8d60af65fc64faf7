//! What the GPU backends share, with no GPU API. Each kernel becomes launches of a few templates,
//! which are GPU functions that each backend has the source of.
//!
//! A template is compiled into a *variant* when a launch first needs it. A launch of fewer than
//! 65,536 elements takes dtypes and strides as arguments, so that few variants are compiled. A larger
//! one is *specialised*: those are compiled in.
//!
//! Norms, float sums and attention check their own results within the launch. Threads repeat their
//! part if their total overflowed or underflowed, or if a masked NaN or infinity reached their sums.
//! So the common case needs no further launch.
//!
//! The product template gives each block a tile, with the sums in registers. A product of up to eight
//! rows instead reads each weight once for all the rows. Both decode narrow weights as they read them.

mod attention;
mod extents;
mod fold;
mod footprint;
mod index_checks;

mod index;
mod launch;
mod loss;
mod map;
mod matmul;
mod random;
mod row_norm;
mod sort;
mod variants;
mod window;

pub(super) use self::extents::{assert_within, check_buffer_size};
pub(super) use self::footprint::Footprint;
pub(super) use self::index_checks::{IndexChecks, IndexReport};

pub(super) use self::launch::{
    Argument, Bounds, Elements, Launch, THREADS, TILE, Template, Value, View,
};
pub(super) use self::loss::{DeviceLoss, out_of_device_memory};
pub(super) use self::map::simplest_launch;
pub(super) use self::matmul::{Gemm, Matrices};
pub(super) use self::variants::VariantCache;
use tenside_core::backend::{Buffers, Compiled, Queue};
use tenside_core::error::{Error, Result, error};
use tenside_core::kernel::{Compute, Kernel, Operand, ScanKind, ScatterMode, Slot};
use tenside_core::memory::Buffer;
use tenside_core::tensor::{DType, Layout, Shape};

/// Roughly what a step takes on the heap, with its arguments and views.
pub(super) const BYTES_PER_STEP: usize = 3 << 10;

/// What a backend can do, where that changes which launches are chosen.
#[derive(Clone, Copy)]
pub(super) struct Capabilities {
    /// Whether it has a library for [`Step::Gemm`].
    pub(super) blas: bool,
    /// Whether f64 is fast enough to hold the totals of narrower floats.
    pub(super) fast_f64: bool,
    /// Whether its product template takes a `SIDE` of twice [`TILE`].
    pub(super) wide_tiles: bool,
}

pub(super) enum Step {
    Launch(Launch),
    /// A product for the vendor's library, and a launch to fall back on if the library refuses
    /// it.
    Gemm(Box<Gemm>, Launch),
}

/// The launches that run one kernel, in order. `Backend::compile` works them out once.
pub(super) struct KernelLaunches {
    capabilities: Capabilities,
    pub(super) steps: Vec<Step>,
    /// The slot and the size of each scratch buffer. Their slots count down from `usize::MAX`.
    pub(super) scratch: Vec<(Slot, usize)>,
    pub(super) min_buffer_sizes: Vec<(Slot, u128)>,
    /// The error that every run gives, if the launches are unfit to run.
    pub(super) refusal: Option<Error>,
}

impl KernelLaunches {
    pub(super) fn new(kernel: &Kernel, capabilities: Capabilities) -> Result<Self> {
        let mut launches = Self {
            capabilities,
            steps: Vec::new(),
            scratch: Vec::new(),
            min_buffer_sizes: extents::min_buffer_sizes(kernel),
            refusal: None,
        };
        match kernel {
            Kernel::Map(k) => launches.launch(map::map(k)?),
            Kernel::Convert(k) => launches.launch(map::convert(&k.input, &k.output, k.saturate)),
            Kernel::Reduce(k) => fold::reduce(&mut launches, k)?,
            Kernel::Scan(k) => match k.kind {
                ScanKind::Sum => fold::scan(&mut launches, &k.input, &k.output)?,
                ScanKind::Prod => return Err(cpu_only("a cumulative product")),
            },
            Kernel::Gather(k) => launches.launch(index::gather(k)),
            Kernel::Scatter(k) => match k.mode {
                ScatterMode::Set | ScatterMode::Add => launches.launch(index::scatter(k)),
                _ => return Err(cpu_only("a scatter that neither sets nor adds")),
            },
            Kernel::Search(_) => return Err(cpu_only("binary search")),
            Kernel::EmbeddingBag(_) => return Err(cpu_only("embedding_bag")),
            Kernel::Nearest(_) | Kernel::EncodeBits(_) => {
                return Err(cpu_only("the search of a table"));
            }
            Kernel::Nms(_) => return Err(cpu_only("nms")),
            Kernel::IntegerConv(_) | Kernel::DynamicQuantize(_) => {
                return Err(cpu_only("a quantised model that was imported for the CPU"));
            }
            Kernel::JoinStrings(_)
            | Kernel::PickStrings(_)
            | Kernel::EqualStrings(_)
            | Kernel::FindStrings(_)
            | Kernel::Tokenize(_)
            | Kernel::PadTokens(_)
            | Kernel::GroupTokens(_)
            | Kernel::UnpackGroup(_)
            | Kernel::Detokenize(_)
            | Kernel::MeasurePicture(_)
            | Kernel::DecodePicture(_)
            | Kernel::FitPictures(_) => return Err(cpu_only("work on strings")),
            Kernel::Attention(k) if k.segments.is_some() => {
                return Err(cpu_only("attention on packed texts"));
            }
            Kernel::Det(_) => return Err(cpu_only("det")),
            Kernel::PackedConv(_) | Kernel::ConvChain(_) => {
                return Err(cpu_only("a product with packed weights"));
            }
            Kernel::Sort(k) => sort::sort(&mut launches, k)?,
            Kernel::Matmul(k) => matmul::matmul(&mut launches, k)?,
            Kernel::RowNorm(k) => launches.launch(row_norm::row_norm(k)),
            Kernel::Attention(k) => launches.launch(attention::attention(k)),
            Kernel::Conv(k) => launches.launch(window::conv(k)?),
            Kernel::Pool(k) => launches.launch(window::pool(k, launches.wide(k.input.dtype))),
            Kernel::Resample(k) => launches.launch(window::resample(k)),
            Kernel::Random(k) => launches.launch(random::random(k)),
            Kernel::Transfer(_) => unreachable!("a transfer is made of reads and writes"),
        }
        Ok(launches)
    }

    /// The queue gets the launches back from [`Compiled::choices`].
    pub(super) fn into_compiled(self) -> Compiled {
        let sizes = self.scratch.iter().map(|&(_, size)| size);
        let heap_bytes = self.steps.len() * BYTES_PER_STEP;
        Compiled::with_scratch(sizes.fold(0, usize::saturating_add)).with_choices(self, heap_bytes)
    }

    /// Allocates the scratch space, and adds it to the kernel's buffers. Refuses a buffer that is too
    /// short for its operand.
    pub(super) fn gather_buffers<'a>(
        &self,
        queue: &mut dyn Queue,
        buffers: Buffers<'a>,
    ) -> Result<SlotBuffers<'a>> {
        if let Some(refusal) = &self.refusal {
            return Err(refusal.clone());
        }
        let make = |&(slot, bytes): &(Slot, usize)| Ok((slot, queue.allocate(bytes)?));
        let scratch = self.scratch.iter().map(make).collect::<Result<_>>()?;
        let slot_buffers = SlotBuffers { buffers, scratch };
        for &(slot, min_size) in &self.min_buffer_sizes {
            check_buffer_size(slot_buffers.find(slot), min_size)?;
        }
        Ok(slot_buffers)
    }

    /// The type in which totals of a dtype are accumulated. It holds every value of the dtype.
    fn wide(&self, dtype: DType) -> DType {
        match Compute::of(dtype) {
            Compute::F32 if self.capabilities.fast_f64 => DType::F64,
            other => other.dtype(),
        }
    }

    fn launch(&mut self, launch: Launch) {
        self.steps.push(Step::Launch(launch));
    }

    /// Adds a contiguous scratch tensor, with unspecified contents.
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

/// The buffer behind each slot of one kernel run.
pub(super) struct SlotBuffers<'a> {
    buffers: Buffers<'a>,
    scratch: Vec<(Slot, Buffer)>,
}

impl SlotBuffers<'_> {
    /// The buffers of the kernel's operands, without the scratch space.
    pub(super) fn operands(&self) -> impl Iterator<Item = &Buffer> {
        let inputs = self.buffers.inputs.iter().map(|(_, buffer)| &**buffer);
        inputs.chain(self.buffers.outputs.iter().map(|(_, buffer)| &**buffer))
    }

    pub(super) fn find(&self, slot: Slot) -> &Buffer {
        let mut scratch = self.scratch.iter();
        let in_scratch = || Some(&scratch.find(|(other, _)| *other == slot)?.1);
        let found = operand_buffer(&self.buffers, slot).or_else(in_scratch);
        found.expect("every operand has a buffer")
    }
}

/// The buffer of an input or an output.
pub(super) fn operand_buffer<'a>(buffers: &'a Buffers<'_>, slot: Slot) -> Option<&'a Buffer> {
    if buffers.donor == Some(slot) {
        return Some(buffers.outputs[0].1);
    }
    let outputs = buffers
        .outputs
        .iter()
        .map(|(slot, buffer)| (*slot, &**buffer));
    let mut all = outputs.chain(buffers.inputs.iter().copied());
    Some(all.find(|(other, _)| *other == slot)?.1)
}

/// The refusal of work that no GPU backend has a kernel for.
fn cpu_only(work: &str) -> Error {
    error!(
        Unsupported,
        "{work} runs only on the CPU; move its operands there with to_device"
    )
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
