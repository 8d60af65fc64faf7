//! Sorting and top-k: sorted runs, merged in pairs, of which only as much as is wanted is kept.

use tenside_core::error::Result;
use tenside_core::kernel::Sort;
use tenside_core::tensor::DType;

use super::{KernelLaunches, Launch, Template, bits, lines_of};

/// How many entries fit in a block's shared memory. A block that keeps at most half as many can
/// scan a segment of any length.
const CAPACITY: usize = 2048;
const TARGET_BLOCKS: usize = 512;

pub(super) fn sort(launches: &mut KernelLaunches, sort: &Sort) -> Result<()> {
    let input = &sort.input;
    let (lines, length) = lines_of(input, 1);
    let outputs = sort.values.iter().chain(&sort.indices);
    let wanted = outputs.map(|x| x.size_from_end(0)).max().unwrap_or(0);
    let span = match wanted <= CAPACITY / 2 {
        true => length
            .div_ceil(TARGET_BLOCKS.div_ceil(lines))
            .max(4 * CAPACITY),
        false => CAPACITY,
    };

    // Each round's number of runs and their length. Two buffers take turns to hold them.
    let rounds = std::iter::successors(
        Some((length.div_ceil(span), wanted.min(span))),
        |&(count, kept)| (count > 1).then(|| (count.div_ceil(2), wanted.min(2 * kept))),
    );
    let rounds: Vec<_> = rounds.collect();
    let mut buffer = |first: usize| {
        let sizes = rounds.iter().skip(first).step_by(2);
        let entries = sizes.map(|(count, kept)| count * kept).max().unwrap_or(0);
        launches.temporary(DType::U64, &[lines, entries, 2])
    };
    let mut buffers = [buffer(0)?, buffer(1)?];

    let (segments, kept) = rounds[0];
    let runs = Launch::new(Template::SortRuns, input.count())
        .define("T", launches.wide(input.dtype))
        .define("CAPACITY", CAPACITY)
        .rows("input", input)
        .rows("mask", &sort.mask)
        .flat("runs", &buffers[0])
        .size("lines", lines)
        .size("length", length)
        .size("segments", segments)
        .size("span", span)
        .size("kept", kept)
        .setting("descending", sort.descending);
    launches.launch(runs.blocks(lines * segments));

    for (&(count, length), &(pairs, kept)) in rounds.iter().zip(&rounds[1..]) {
        let merge = Launch::new(Template::SortMerge, 0)
            .flat("runs", &buffers[0])
            .flat("merged", &buffers[1])
            .size("lines", lines)
            .size("count", count)
            .size("length", length)
            .size("kept", kept);
        launches.launch(merge.threads(lines * pairs * 2 * length));
        buffers.reverse();
    }

    let worst = match (sort.descending, input.dtype) {
        (true, DType::Bool) => 0.0,
        (true, _) => f64::NEG_INFINITY,
        (false, _) => f64::INFINITY,
    };
    let emit = Launch::new(Template::SortEmit, lines * wanted)
        .flat("runs", &buffers[0])
        .rows("input_bits", &bits(input))
        .rows("value_bits", &sort.values.as_ref().map(bits))
        .rows("values", &sort.values)
        .rows("indices", &sort.indices)
        .size("lines", lines)
        .size("kept", wanted)
        .float("worst", worst);
    launches.launch(emit.threads(lines * wanted));
    Ok(())
}
