//! Joins kernels by rules, so that what passes between them is never stored.
//!
//! This file finds pairs in which one kernel's whole output goes only to the other. Each rule's file
//! says which of those pairs it joins, and how.

mod epilogue_map;
mod map_chain;
mod matmul_top_k;

use tenside_core::backend::Backends;
use tenside_core::kernel::{Fusion, Kernel, Operand, Slot};

use crate::kernels::KernelGraph;

/// How many kernels a product may be moved past to reach its consumer, such as those that work out
/// a mask.
const MAX_KERNELS_PASSED: usize = 8;

struct Rule {
    fusion: Fusion,
    /// Whether it can join a producer to the only consumer of the producer's one output.
    matches: fn(producer: &Kernel, consumer: &Kernel) -> bool,
    /// Joins a pair that it matches.
    apply: fn(producer: Kernel, consumer: Kernel) -> Kernel,
}

const RULES: [Rule; 4] = [
    map_chain::RULE,
    epilogue_map::MATMUL_RULE,
    epilogue_map::CONV_RULE,
    matmul_top_k::RULE,
];

/// `results` are the slots that outlive the kernels. A fused kernel counts as its last part's step.
pub(crate) fn fuse(
    graph: &mut KernelGraph,
    results: impl Iterator<Item = Slot>,
    backends: &dyn Backends,
) {
    if graph.kernels.len() < 2 {
        return;
    }
    let mut last_use = vec![0; graph.slots.len()];
    for (index, (kernel, _)) in graph.kernels.iter().enumerate() {
        for operand in kernel.inputs().into_iter().chain(kernel.outputs()) {
            last_use[operand.slot.0] = index;
        }
    }
    results.for_each(|slot| last_use[slot.0] = usize::MAX);

    let unfused = std::mem::take(&mut graph.kernels);
    for (index, (mut consumer, provenance)) in unfused.into_iter().enumerate() {
        let ends_here = |slot: Slot| last_use[slot.0] <= index;
        while let Some((place, rule)) = find_producer(graph, &consumer, ends_here, backends) {
            consumer = (rule.apply)(graph.kernels.remove(place).0, consumer);
        }
        graph.kernels.push((consumer, provenance));
    }
}

/// The place of a kernel so far that a rule joins to `consumer`: the last kernel, or a matmul or a
/// convolution that the kernels after it do not depend on.
fn find_producer(
    graph: &KernelGraph,
    consumer: &Kernel,
    ends_here: impl Fn(Slot) -> bool,
    backends: &dyn Backends,
) -> Option<(usize, &'static Rule)> {
    let latest_first = graph.kernels.iter().enumerate().rev();
    let mut candidates = latest_first.take(1 + MAX_KERNELS_PASSED);
    candidates.find_map(|(place, (producer, _))| {
        let passed = &graph.kernels[place + 1..];
        if !passed.is_empty() && !matches!(producer, Kernel::Matmul(_) | Kernel::Conv(_)) {
            return None;
        }
        let rules: &'static [Rule] = &RULES;
        let rule = rules
            .iter()
            .find(|rule| (rule.matches)(producer, consumer))?;
        let link = producer.outputs()[0].slot;
        // A device that cannot be opened is reported when the plan is made.
        let is_accepted = || {
            let backend = backends.open(graph.device_of(link));
            backend.is_ok_and(|backend| backend.accepts(rule.fusion))
        };
        let may_join = ends_here(link)
            && feeds_whole(graph, producer, consumer)
            && passed
                .iter()
                .all(|(other, _)| are_independent(producer, other))
            && is_accepted();
        may_join.then_some((place, rule))
    })
}

/// Whether the consumer reads all of the producer's output in order, and overwrites nothing that the
/// producer uses.
fn feeds_whole(graph: &KernelGraph, producer: &Kernel, consumer: &Kernel) -> bool {
    let link = producer.outputs()[0];
    let is_whole = |view: &Operand| view.dtype == link.dtype && graph.is_whole_slot(view);
    let inputs = consumer.inputs();
    let mut reads = inputs.iter().filter(|x| x.slot == link.slot).peekable();
    let producer_inputs = producer.inputs();
    let is_used = |slot: Slot| slot == link.slot || producer_inputs.iter().any(|x| x.slot == slot);
    is_whole(link)
        && reads.peek().is_some()
        && reads.all(|view| is_whole(view))
        && !consumer.outputs().iter().any(|output| is_used(output.slot))
}

/// Whether neither kernel touches a slot that the other writes.
fn are_independent(first: &Kernel, second: &Kernel) -> bool {
    let avoids_writes_of = |one: &Kernel, other: &Kernel| {
        let written = other.outputs();
        let mut touched = one.inputs().into_iter().chain(one.outputs());
        touched.all(|x| written.iter().all(|y| y.slot != x.slot))
    };
    avoids_writes_of(first, second) && avoids_writes_of(second, first)
}
