//! Sends each kernel to the module that implements it.
//!
//! Each module has a `run`, and most have a `scratch` that says how many bytes of scratch space it needs.
//! Matmul and convolution have a `compile` instead of `scratch`, which also keeps their choices.

mod attention;
mod convert;
mod det;
mod embedding_bag;
mod index;
mod map;
mod matmul;
mod nearest;
mod nms;
mod packed;
mod pictures;
mod quantized;
mod random;
mod reduce;
mod row_norm;
mod scan;
mod search;
mod sort;
mod strings;
mod text;
mod window;

use tenside_core::backend::{Compiled, CompiledKernel};
use tenside_core::error::Result;
use tenside_core::kernel::Kernel;

use self::index::{gather, scatter};
use self::window::{conv, pool, resample};
use crate::Cpu;
use crate::runtime::context::Context;

pub(crate) fn compile(cpu: &Cpu, kernel: &Kernel) -> Compiled {
    let scratch = match kernel {
        Kernel::Map(k) => map::scratch(cpu, k),
        Kernel::Convert(k) => convert::scratch(cpu, k),
        Kernel::Reduce(k) => reduce::scratch(cpu, k),
        Kernel::Scan(k) => scan::scratch(cpu, k),
        Kernel::Gather(k) => gather::scratch(cpu, k),
        Kernel::Scatter(k) => scatter::scratch(cpu, k),
        Kernel::Sort(k) => sort::scratch(cpu, k),
        Kernel::Nms(k) => nms::scratch(cpu, k),
        Kernel::Nearest(k) => nearest::scratch(cpu, k),
        Kernel::EncodeBits(k) => nearest::encode::scratch(cpu, k),
        Kernel::Det(k) => det::scratch(cpu, k),
        Kernel::Matmul(k) => return matmul::compile(cpu, k),
        Kernel::RowNorm(k) => row_norm::scratch(cpu, k),
        Kernel::Attention(k) => attention::scratch(cpu, k),
        Kernel::Conv(k) => return conv::compile(cpu, k),
        Kernel::PackedConv(k) => return packed::compile(cpu, k),
        Kernel::ConvChain(k) => return packed::chain::compile(cpu, k),
        Kernel::Pool(k) => pool::scratch(cpu, k),
        Kernel::Resample(k) => resample::scratch(cpu, k),
        Kernel::Random(k) => random::scratch(cpu, k),
        Kernel::IntegerConv(k) => return quantized::conv::compile(cpu, k),
        Kernel::DynamicQuantize(_) => 0,
        Kernel::Search(_) | Kernel::EmbeddingBag(_) | Kernel::Transfer(_) => 0,
        // These reserve what they need as they run.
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
        | Kernel::FitPictures(_) => 0,
    };
    Compiled::with_scratch(scratch)
}

pub(crate) fn run(cx: &Context<'_>, kernel: &CompiledKernel) -> Result<()> {
    match &kernel.kernel {
        Kernel::Map(k) => map::run(cx, k),
        Kernel::Convert(k) => convert::run(cx, k),
        Kernel::Reduce(k) => reduce::run(cx, k),
        Kernel::Scan(k) => scan::run(cx, k),
        Kernel::Gather(k) => gather::run(cx, k),
        Kernel::Scatter(k) => scatter::run(cx, k),
        Kernel::Sort(k) => sort::run(cx, k),
        Kernel::Search(k) => search::run(cx, k),
        Kernel::EmbeddingBag(k) => embedding_bag::run(cx, k),
        Kernel::Nms(k) => nms::run(cx, k),
        Kernel::Nearest(k) => nearest::run(cx, k),
        Kernel::EncodeBits(k) => nearest::encode::run(cx, k),
        Kernel::Det(k) => det::run(cx, k),
        Kernel::Matmul(k) => matmul::run(cx, k, kernel.compiled.choices()),
        Kernel::RowNorm(k) => row_norm::run(cx, k),
        Kernel::Attention(k) => attention::run(cx, k),
        Kernel::Conv(k) => conv::run(cx, k, kernel.compiled.choices()),
        Kernel::PackedConv(k) => packed::run(cx, k, kernel.compiled.choices()),
        Kernel::ConvChain(k) => packed::chain::run(cx, k, kernel.compiled.choices()),
        Kernel::Pool(k) => pool::run(cx, k),
        Kernel::Resample(k) => resample::run(cx, k),
        Kernel::Random(k) => random::run(cx, k),
        Kernel::IntegerConv(k) => quantized::conv::run(cx, k, kernel.compiled.choices()),
        Kernel::DynamicQuantize(k) => quantized::dynamic::run(cx, k),
        Kernel::JoinStrings(k) => strings::join(cx, k),
        Kernel::PickStrings(k) => strings::pick(cx, k),
        Kernel::EqualStrings(k) => strings::equal(cx, k),
        Kernel::FindStrings(k) => strings::find(cx, k),
        Kernel::Tokenize(k) => text::tokenize(cx, k),
        Kernel::PadTokens(k) => text::pad(cx, k),
        Kernel::GroupTokens(k) => text::groups::group(cx, k),
        Kernel::UnpackGroup(k) => text::groups::unpack(cx, k),
        Kernel::Detokenize(k) => text::detokenize(cx, k),
        Kernel::MeasurePicture(k) => pictures::measure(cx, k),
        Kernel::DecodePicture(k) => pictures::decode(cx, k),
        Kernel::FitPictures(k) => pictures::fit(cx, k),
        Kernel::Transfer(_) => unreachable!("a transfer is made of reads and writes"),
    }
}
