//! Packed convolutions in a row are computed a band of pixels at a time, where what passes between
//! them is too large for the cache. That is so in the first blocks of most networks for pictures.

use tenside_core::backend::Backend;
use tenside_core::kernel::{ConvChain, Fusion, Kernel, Node, PackedConv, Window};

use super::Rule;

/// Every thread reads all the weights for each band, so they must stay in its cache.
const MAX_WEIGHT_BYTES: usize = 512 << 10;
/// Neighbouring bands both compute the rows that their windows share. This is a quarter of a band.
const MAX_SHARED_BYTES: usize = 140 << 10;
const MAX_WINDOW_SIZE: usize = 5;
const MAX_STAGES: usize = 3;

pub(super) const RULE: Rule = Rule {
    fusion: Fusion::ConvChain,
    matches: |producer, consumer| match (stages_of(producer), consumer) {
        (earlier @ [_, ..], Kernel::PackedConv(next)) => may_follow(earlier, next),
        _ => false,
    },
    pays,
    apply: |producer, consumer| {
        let mut stages = match producer {
            Kernel::ConvChain(chain) => chain.stages,
            Kernel::PackedConv(only) => vec![*only],
            _ => unreachable!("the rule matched"),
        };
        let Kernel::PackedConv(next) = consumer else {
            unreachable!("the rule matched")
        };
        stages.push(*next);
        ConvChain::new(stages).into()
    },
};

fn stages_of(kernel: &Kernel) -> &[PackedConv] {
    match kernel {
        Kernel::ConvChain(chain) => &chain.stages,
        Kernel::PackedConv(only) => std::slice::from_ref(only),
        _ => &[],
    }
}

fn pays(producer: &Kernel, backend: &dyn Backend) -> bool {
    let is_large =
        |stage: &PackedConv| stage.output.count() * size_of::<f32>() > backend.cache_bytes();
    stages_of(producer).iter().any(is_large)
}

fn may_follow(earlier: &[PackedConv], next: &PackedConv) -> bool {
    let last = &earlier[earlier.len() - 1];
    let slot = last.results().slot;
    let weights = earlier
        .iter()
        .chain([next])
        .map(|stage| stage.weight.count());
    let is_pointwise = next.windows.iter().all(|window| window.size == 1);
    next.input.slot == slot
        && next.input.shape() == last.output.shape()
        && next.map().is_none_or(|map| map.inputs.iter().all(|x| x.slot != slot))
        // A chain ends where the channels are fewest, since that is cheapest to store.
        && next.output.size_from_end(0) <= next.input.size_from_end(0)
        && earlier.len() < if is_pointwise { MAX_STAGES } else { 2 }
        && weights.sum::<usize>() * size_of::<f32>() <= MAX_WEIGHT_BYTES
        && shared_bytes(next) <= MAX_SHARED_BYTES
        && can_be_cut(last)
        && can_be_cut(next)
}

/// How much of its input two neighbouring bands both read.
fn shared_bytes(conv: &PackedConv) -> usize {
    let axis = if conv.output.shape()[1] > 1 { 1 } else { 2 };
    let window = &conv.windows[axis - 1];
    let shape = conv.input.shape();
    let each = conv.input.count() / (shape[0] * shape[axis]).max(1) * size_of::<f32>();
    window
        .size
        .saturating_sub(window.stride)
        .saturating_mul(each)
}

/// Whether it meets what [`ConvChain`] asks of each stage.
fn can_be_cut(conv: &PackedConv) -> bool {
    let is_small = |window: &Window| {
        window.dilation == 1
            && (window.before.max(window.after) + 1..=MAX_WINDOW_SIZE).contains(&window.size)
    };
    let shape = conv.output.shape();
    conv.input.count() > 0
        && conv.windows.iter().all(is_small)
        && !conv.may_use_winograd()
        && conv.map().is_none_or(|map| {
            let mut operands = map.inputs.iter().chain([&map.output]);
            !map.expr.contains(&Node::Position)
                && operands.all(|x| x.layout.reshape(shape).is_some())
        })
}
