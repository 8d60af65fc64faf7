//! Convolutions and products with packed weights, on pixels whose channels are last.
//!
//! There are three drivers: `direct` for any window, `winograd` for most windows of 3 by 3, and
//! `depthwise`. Each computes a small block of sums in the L1 cache, and hands it to a `Finisher`.

pub(super) mod chain;
mod depthwise;
mod direct;
pub(super) mod finish;
mod image;
mod micro;
mod panel;
mod winograd;

use tenside_core::backend::Compiled;
use tenside_core::error::Result;
use tenside_core::kernel::{Operand, PackedConv};

use self::finish::Finisher;
use self::image::Images;
use crate::Cpu;
use crate::runtime::context::Context;

/// What [`compile`] decides: the driver, and how it cuts the work into tiles.
pub(super) enum Driver {
    Direct(direct::Tiling),
    Winograd(winograd::Tiling),
    Depthwise(depthwise::Tiling),
}

/// One run of a kernel, as every driver sees it.
struct Job<'a> {
    cx: &'a Context<'a>,
    conv: &'a PackedConv,
    images: Images<'a, f32>,
    weights: &'a [f32],
    finisher: Finisher<'a>,
}

impl Driver {
    fn choose(cpu: &Cpu, conv: &PackedConv) -> Self {
        if conv.is_depthwise() {
            Self::Depthwise(depthwise::Tiling::new(cpu, conv))
        } else if winograd::suits(conv) {
            Self::Winograd(winograd::Tiling::new(cpu, conv))
        } else {
            Self::Direct(direct::Tiling::new(cpu, conv))
        }
    }
}

pub(super) fn compile(cpu: &Cpu, conv: &PackedConv) -> Compiled {
    let driver = Driver::choose(cpu, conv);
    let scratch = match &driver {
        Driver::Direct(tiling) => tiling.scratch(cpu, conv),
        Driver::Winograd(tiling) => tiling.scratch(cpu, conv),
        Driver::Depthwise(tiling) => tiling.scratch(cpu, conv),
    };
    Compiled::with_scratch(scratch).with_choices(driver, 0)
}

pub(super) fn run(cx: &Context<'_>, conv: &PackedConv, driver: &Driver) -> Result<()> {
    let elements = |x: &Operand| &cx.source(x).all::<f32>()[x.layout.offset()..][..x.count()];
    let bias = conv.bias.as_ref().map(elements);
    let job = Job {
        cx,
        conv,
        images: Images::new(cx, &conv.input, conv.windows, &conv.output),
        weights: elements(&conv.weight),
        finisher: Finisher::new(cx, &conv.output, bias, conv.epilogue.as_deref()),
    };
    match driver {
        Driver::Direct(tiling) => tiling.run(&job),
        Driver::Winograd(tiling) => tiling.run(&job),
        Driver::Depthwise(tiling) => tiling.run(&job),
    }
}

#[cfg(test)]
mod tests;
