//! Joins kernels by rules, so that what passes between them is never stored.
//!
//! This file finds pairs in which one kernel's whole output goes only to the other. Each rule's file
//! says which of those pairs it joins, and how.

mod conv_chain;
mod epilogue_map;
mod map_chain;
mod matmul_top_k;

use std::sync::Arc;

use tenside_core::backend::{Backend, Backends};
use tenside_core::kernel::{Fusion, Kernel, Operand, Slot};

use crate::kernels::KernelGraph;

/// How many kernels a product may be moved past to reach its consumer, such as those that work out
/// a mask.
const MAX_KERNELS_PASSED: usize = 8;

struct Rule {
    fusion: Fusion,
    /// Whether it could join these two, of which the producer has one output. The caller checks
    /// afterwards that one feeds the other.
    matches: fn(producer: &Kernel, consumer: &Kernel) -> bool,
    /// Whether joining this producer to a consumer saves time on the backend.
    pays: fn(producer: &Kernel, backend: &dyn Backend) -> bool,
    /// Joins a pair that it matches.
    apply: fn(producer: Kernel, consumer: Kernel) -> Kernel,
}

const RULES: &[Rule] = &[
    map_chain::RULE,
    epilogue_map::MATMUL_RULE,
    epilogue_map::CONV_RULE,
    matmul_top_k::RULE,
];

/// `results` are the slots that outlive the kernels. Errors in a fused kernel name the step of its
/// last part.
pub(crate) fn fuse(
    graph: &mut KernelGraph,
    results: impl Iterator<Item = Slot> + Clone,
    backends: &dyn Backends,
) {
    apply_rules(RULES, graph, results.clone(), backends);
    // A chain takes no epilogue, so its stages must have theirs first.
    let is_packed = |(kernel, _): &(Kernel, _)| matches!(kernel, Kernel::PackedConv(_));
    if graph.kernels.iter().any(is_packed) {
        apply_rules(&[conv_chain::RULE], graph, results, backends);
    }
}

fn apply_rules(
    rules: &[Rule],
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
        while let Some((place, rule)) = find_producer(rules, graph, &consumer, ends_here, backends)
        {
            consumer = (rule.apply)(graph.kernels.remove(place).0, consumer);
        }
        graph.kernels.push((consumer, provenance));
    }
}

/// The place of a kernel so far that a rule joins to `consumer`: the last kernel, or a matmul or a
/// convolution that the kernels after it do not depend on.
fn find_producer<'r>(
    rules: &'r [Rule],
    graph: &KernelGraph,
    consumer: &Kernel,
    ends_here: impl Fn(Slot) -> bool,
    backends: &dyn Backends,
) -> Option<(usize, &'r Rule)> {
    let latest_first = graph.kernels.iter().enumerate().rev();
    let mut candidates = latest_first.take(1 + MAX_KERNELS_PASSED);
    candidates.find_map(|(place, (producer, _))| {
        let passed = &graph.kernels[place + 1..];
        let may_move = matches!(
            producer,
            Kernel::Matmul(_) | Kernel::Conv(_) | Kernel::PackedConv(_) | Kernel::IntegerConv(_)
        );
        if !passed.is_empty() && !may_move {
            return None;
        }
        let intermediate = producer.outputs()[0].slot;
        let rule = rules.iter().find(|rule| {
            // A device that cannot be opened is reported when the plan is made.
            let accepts = |backend: Arc<dyn Backend>| {
                backend.accepts(rule.fusion) && (rule.pays)(producer, &*backend)
            };
            (rule.matches)(producer, consumer)
                && backends
                    .open(graph.device_of(intermediate))
                    .is_ok_and(accepts)
        })?;
        let may_join = ends_here(intermediate)
            && feeds_whole(graph, producer, consumer)
            && passed
                .iter()
                .all(|(other, _)| are_independent(producer, other));
        may_join.then_some((place, rule))
    })
}

/// Whether the consumer reads all of the producer's output in order, and overwrites nothing that the
/// producer uses.
fn feeds_whole(graph: &KernelGraph, producer: &Kernel, consumer: &Kernel) -> bool {
    let intermediate = producer.outputs()[0];
    let is_whole = |view: &Operand| view.dtype == intermediate.dtype && graph.is_whole_slot(view);
    let inputs = consumer.inputs();
    let mut reads = inputs
        .iter()
        .filter(|x| x.slot == intermediate.slot)
        .peekable();
    let producer_inputs = producer.inputs();
    let is_used =
        |slot: Slot| slot == intermediate.slot || producer_inputs.iter().any(|x| x.slot == slot);
    is_whole(intermediate)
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

#[cfg(test)]
mod tests {
    use tenside_core::kernel::{BinaryFn, UnaryFn};
    use tenside_core::tensor::DType;

    use super::*;
    use crate::testing::{TestCpu, sample};
    use crate::{Argument, Graph, Mode, Program, ops};

    /// The kernels that a graph runs as. Their results must have the bits that they have unfused.
    fn kernels(cpu: &TestCpu, graph: Graph, shapes: &[&[usize]]) -> Vec<String> {
        let program = Arc::new(Program::new(graph));
        let arguments: Vec<Argument> = shapes.iter().map(|shape| sample(shape)).collect();
        // A timed run is not fused.
        let [fused, apart] =
            [Mode::Fast, Mode::Timed].map(|mode| cpu.run(&program, &arguments, mode).unwrap());
        assert_eq!(fused, apart);
        let describe = |kernel: &Kernel| {
            let text = format!("{kernel:?}");
            let mut name = text[..text.find('(').unwrap()].to_owned();
            if let Some(epilogue) = kernel.epilogue() {
                name += if epilogue.map.is_some() { "+map" } else { "" };
                name += if epilogue.top_k.is_some() {
                    "+top_k"
                } else {
                    ""
                };
            }
            name
        };
        let plan = cpu.plan(&program, &arguments).unwrap().plan;
        plan.executable.kernels().map(describe).collect()
    }

    /// A product, two maps and a `top_k`.
    fn search(k: i64) -> Graph {
        let mut graph = Graph::default();
        let [query, table] = ["query", "table"].map(|name| graph.parameter(name));
        let scores = graph.matmul(query, table);
        let scaled = graph.binary(BinaryFn::Multiply, scores, 0.5);
        let squashed = graph.unary(UnaryFn::Tanh, scaled);
        let best = graph.top_k(squashed, k);
        graph.returning(&best)
    }

    const SEARCH_SHAPES: [&[usize]; 2] = [&[3, 8], &[8, 200]];

    #[test]
    fn a_backend_gets_only_the_fusions_that_it_accepts() {
        use Fusion::*;
        for (accepted, want) in [
            (&[][..], &["Matmul", "Map", "Map", "Sort"][..]),
            (&[MapChain], &["Matmul", "Map", "Sort"]),
            (&[MatmulMap], &["Matmul+map", "Sort"]),
            (&[MatmulMap, MatmulTopK], &["Matmul+map+top_k"]),
        ] {
            assert_eq!(
                kernels(&TestCpu::accepting(accepted), search(2), &SEARCH_SHAPES),
                want
            );
        }
    }

    #[test]
    fn a_top_k_that_keeps_much_stays_apart() {
        assert_eq!(
            kernels(&TestCpu::new(), search(50), &SEARCH_SHAPES),
            ["Matmul+map", "Sort"]
        );
    }

    #[test]
    fn a_value_that_is_also_a_result_is_stored() {
        let graph = search(2);
        let results = [graph.nodes[0].results[0], graph.outputs[0].value];
        assert_eq!(
            kernels(&TestCpu::new(), graph.returning(&results), &SEARCH_SHAPES),
            ["Matmul", "Map", "Sort"]
        );
    }

    #[test]
    fn a_product_moves_past_a_kernel_that_does_not_need_it() {
        let mut graph = Graph::default();
        let [a, b, input] = ["a", "b", "c"].map(|name| graph.parameter(name));
        let product = graph.matmul(a, b);
        let weights = graph.step(ops::Softmax {
            input,
            axis: -1,
            log: false,
        });
        let weighted = graph.binary(BinaryFn::Multiply, product, weights);
        let shapes: [&[usize]; 3] = [&[3, 8], &[8, 5], &[5]];
        assert_eq!(
            kernels(&TestCpu::new(), graph.returning(&[weighted]), &shapes),
            ["RowNorm", "Matmul+map"]
        );
    }

    #[test]
    fn a_convolution_takes_a_residual_and_an_activation() {
        let mut graph = Graph::default();
        let [input, weight, bias] = ["x", "w", "b"].map(|name| graph.parameter(name));
        let features = graph.step(ops::Conv {
            rank: 2,
            input,
            weight,
            bias: Some(bias),
            weight_scales: None,
            stride: Vec::new(),
            padding: vec![1],
            dilation: Vec::new(),
            groups: 2,
        });
        let input = graph.binary(BinaryFn::Add, features, input);
        let active = graph.step(ops::Relu { input });
        let shapes: [&[usize]; 3] = [&[2, 6, 9, 31], &[6, 3, 3, 3], &[6]];
        assert_eq!(
            kernels(&TestCpu::new(), graph.returning(&[active]), &shapes),
            ["Conv+map"]
        );
    }

    #[test]
    fn maps_stay_apart_where_storing_would_round() {
        let mut graph = Graph::default();
        let input = graph.parameter("x");
        let half = graph.step(ops::ToDtype {
            input,
            dtype: Some(DType::F16),
            like: None,
            saturate: false,
        });
        let grown = graph.unary(UnaryFn::Exp, half);
        let wave = graph.unary(UnaryFn::Sin, grown);
        assert_eq!(
            kernels(&TestCpu::new(), graph.returning(&[wave]), &[&[7]]),
            ["Convert", "Map", "Map"]
        );
    }

    /// A packed convolution whose weights are a new parameter. It is depthwise if `filters` is 0.
    fn packed_conv(
        graph: &mut Graph,
        shapes: &mut Vec<Vec<usize>>,
        input: crate::Value,
        [channels, filters, size, stride]: [usize; 4],
    ) -> crate::Value {
        shapes.push(match filters {
            0 => vec![size, size, channels],
            _ => vec![1, filters.div_ceil(16), size * size * channels, 16],
        });
        let weight = graph.parameter(&format!("w{}", shapes.len()));
        graph.step(ops::PackedConv {
            input,
            weight,
            bias: None,
            channels,
            filters: if filters == 0 { channels } else { filters },
            kernel_size: vec![size; 2],
            stride: vec![stride as i64],
            padding: vec![size as i64 / 2],
            dilation: Vec::new(),
        })
    }

    #[test]
    fn an_inverted_residual_block_is_one_chain_that_is_cut_into_bands() {
        // Each takes several bands. The last is cut along its width.
        for (sizes, size, stride) in [
            ([2, 37, 50], 3, 1),
            ([1, 46, 50], 5, 2),
            ([1, 1, 3000], 3, 1),
        ] {
            let [batch, height, width] = sizes;
            let mut shapes = vec![vec![batch, 16, height, width]];
            let mut graph = Graph::default();
            let x = graph.parameter("x");
            let first = packed_conv(&mut graph, &mut shapes, x, [16, 20, 1, 1]);
            let wide = packed_conv(&mut graph, &mut shapes, first, [20, 100, 1, 1]);
            let wide = graph.binary(BinaryFn::Maximum, wide, 0.0);
            let mixed = packed_conv(&mut graph, &mut shapes, wide, [100, 0, size, stride]);
            let mixed = graph.unary(UnaryFn::Gelu, mixed);
            let mut y = packed_conv(&mut graph, &mut shapes, mixed, [100, 20, 1, 1]);
            if stride == 1 {
                y = graph.binary(BinaryFn::Add, y, first);
            }
            let shapes: Vec<_> = shapes.iter().map(Vec::as_slice).collect();
            let found = kernels(&TestCpu::new(), graph.returning(&[y]), &shapes);
            assert_eq!(found, ["Convert", "PackedConv", "ConvChain", "Convert"]);
        }
    }

    #[test]
    fn rows_so_long_that_bands_would_mostly_overlap_are_not_chained() {
        for (width, is_chained) in [(200, true), (1200, false)] {
            let mut shapes = vec![vec![1, 16, 4, width]];
            let mut graph = Graph::default();
            let x = graph.parameter("x");
            let first = packed_conv(&mut graph, &mut shapes, x, [16, 16, 1, 1]);
            let y = packed_conv(&mut graph, &mut shapes, first, [16, 0, 3, 1]);
            let shapes: Vec<_> = shapes.iter().map(Vec::as_slice).collect();
            let found = kernels(&TestCpu::new(), graph.returning(&[y]), &shapes);
            assert_eq!(found.contains(&"ConvChain".into()), is_chained);
        }
    }

    #[test]
    fn a_convolution_is_not_chained_to_one_that_also_adds_its_input() {
        let mut shapes = vec![vec![1, 16, 3, 3]];
        let mut graph = Graph::default();
        let x = graph.parameter("x");
        let first = packed_conv(&mut graph, &mut shapes, x, [16, 16, 1, 1]);
        let second = packed_conv(&mut graph, &mut shapes, first, [16, 16, 1, 1]);
        let y = graph.binary(BinaryFn::Add, second, first);
        let shapes: Vec<_> = shapes.iter().map(Vec::as_slice).collect();
        let found = kernels(&TestCpu::new(), graph.returning(&[y]), &shapes);
        assert_eq!(
            found,
            ["Convert", "PackedConv", "PackedConv+map", "Convert"]
        );
    }
}
