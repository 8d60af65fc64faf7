//! Gather and scatter, whose launches report an index that is out of range.

use tenside_core::kernel::{Compute, Gather, Operand, Scatter, ScatterMode};

use super::{Argument, Bounds, Launch, THREADS, Template, bits, lines_of};

fn with_index_check(template: Template, indices: &Operand, length: usize) -> Launch {
    let mut launch = Launch::new(template, indices.count()).size("length", length);
    let dtype = indices.dtype;
    launch.bounds = Some(Bounds { dtype, length });
    launch
}

pub(super) fn gather(gather: &Gather) -> Launch {
    let count = gather.output.count();
    with_index_check(Template::Gather, &gather.indices, gather.length)
        .flat("table", &bits(&gather.table))
        .flat("indices", &gather.indices)
        .flat("output", &bits(&gather.output))
        .with("stride", Argument::Integer(gather.stride as i64))
        .size("count", count)
        .threads(count)
}

pub(super) fn scatter(scatter: &Scatter) -> Launch {
    let adds = scatter.mode == ScatterMode::Add;
    let [updates, target] =
        [&scatter.updates, &scatter.target].map(|x| if adds { x.clone() } else { bits(x) });
    let (lines, count) = lines_of(&updates, 1);
    // Every thread of a group reads every index, which pays only for a few long lines.
    let group = if lines < THREADS && count >= THREADS {
        THREADS
    } else {
        1
    };
    with_index_check(Template::Scatter, &scatter.indices, target.size_from_end(0))
        .define("T", Compute::of(target.dtype).dtype())
        .rows("updates", &updates)
        .rows("indices", &scatter.indices)
        .rows("target", &target)
        .size("lines", lines)
        .size("count", count)
        .setting("group", group)
        .setting("adds", adds)
        .threads(lines * group)
}
