//! Softmax and the norms.

use tenside_core::kernel::{Compute, RowNorm, RowNormKind};

use super::{Launch, THREADS, Template, lines_of};

/// The most elements that one thread keeps in registers.
const MAX_HELD: usize = 32;

pub(super) fn row_norm(norm: &RowNorm) -> Launch {
    let (lines, length) = lines_of(&norm.input, 1);
    let (name, eps) = match norm.kind {
        RowNormKind::Softmax => ("softmax", 0.0),
        RowNormKind::LogSoftmax => ("log_softmax", 0.0),
        RowNormKind::Layer { eps } => ("layer_norm", eps),
        RowNormKind::Rms { eps } => ("rms_norm", eps),
    };
    let group = match length {
        ..=8 => 1,
        9..=1024 => 32,
        _ => THREADS,
    };
    let launch = Launch::new(Template::RowNorm, norm.input.count());
    let held = match launch.specialised {
        true => length.div_ceil(group).next_power_of_two().min(MAX_HELD),
        false => 2,
    };
    let is_exact = launch.specialised && length == held * group;
    let compute = Compute::of(norm.input.dtype);
    // A rescaled constant row gives zeros only while `eps` stays positive.
    let min_eps = if eps > 0.0 { compute.min_normal() } else { 0.0 };
    // A row is rescaled if its variance plus `eps` overflows, or is less than this. The factor would
    // then magnify a subnormal's rounding error into a normal number.
    let min_variance = compute.epsilon() * compute.epsilon();
    launch
        .define("EXACT", is_exact)
        .define("T", compute.dtype())
        .define("NORM", name)
        .define("HELD", held)
        .rows("input", &norm.input)
        .rows("output", &norm.output)
        .flat("weight", &norm.weight)
        .flat("bias", &norm.bias)
        .size("lines", lines)
        .size("length", length)
        .float("eps", eps)
        .float("min_eps", min_eps)
        .float("min_variance", min_variance)
        .setting("group", group)
        .threads(lines * group)
}
