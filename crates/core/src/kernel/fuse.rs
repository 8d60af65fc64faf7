//! Joins CPU kernels, so that what passes between them is never stored.
//!
//! Nothing is rounded sooner or later than it was, so every number has the same bits.

use smallvec::SmallVec;

use super::{
    BinaryFn, Compute, Expr, Graph, Kernel, Map, Matmul, Node, Operand, Scalar, Slot, Sort,
};
use crate::tensor::{DType, Device};

/// Keeps an expression's registers in the L1 cache.
pub const MOST_NODES: usize = 16;
/// The most that a fused sort keeps of a line.
const MOST_KEPT: usize = 4096;
/// A line is worth sifting if it is this many times longer than what is kept of it.
const LEAST_SIFTING: usize = 32;
/// How many kernels a product may be put off for, such as those that work out a mask.
const MOST_PASSED: usize = 8;

/// A product in f32 that goes through a map, a sort that keeps little, or both. Each reads all that
/// the one before gives, in order, and the slots between them have no buffers. Only the CPU gets one.
#[derive(Debug)]
pub struct Fused {
    pub matmul: Matmul,
    pub map: Option<Map>,
    pub sort: Option<Sort>,
    pub(super) inputs: SmallVec<[Operand; 2]>,
    pub(super) outputs: SmallVec<[Operand; 2]>,
}

impl Graph {
    /// `results` outlive the program.
    pub fn fuse(&mut self, results: impl Iterator<Item = Slot>) {
        if self.kernels.len() < 2 {
            return;
        }
        let mut last_use = vec![0; self.slots.len()];
        for (index, kernel) in self.kernels.iter().enumerate() {
            for operand in kernel.inputs().into_iter().chain(kernel.outputs()) {
                last_use[operand.slot.0] = index;
            }
        }
        results.for_each(|slot| last_use[slot.0] = usize::MAX);

        let mut steps = Vec::new();
        for (index, mut kernel) in std::mem::take(&mut self.kernels).into_iter().enumerate() {
            let is_private = |slot: Slot| last_use[slot.0] <= index;
            while let Some(place) = self.feeder(&kernel, is_private) {
                kernel = join(self.kernels.remove(place), kernel);
                steps.remove(place);
            }
            self.kernels.push(kernel);
            steps.push(self.blame(index));
        }
        self.steps = steps;
    }

    /// The place of a kernel so far that may be joined to `next`: the last, or a product that the
    /// ones after it can do without.
    fn feeder(&self, next: &Kernel, is_private: impl Fn(Slot) -> bool + Copy) -> Option<usize> {
        let mut recent = self.kernels.iter().enumerate().rev().take(1 + MOST_PASSED);
        let found = recent.find(|&(place, kernel)| {
            let passed = &self.kernels[place + 1..];
            let may_wait = matches!(kernel, Kernel::Matmul(_) | Kernel::Fused(_));
            (passed.is_empty() || may_wait)
                && self.may_join(kernel, next, is_private)
                && passed.iter().all(|other| are_independent(kernel, other))
        });
        found.map(|(place, _)| place)
    }

    fn may_join(&self, first: &Kernel, second: &Kernel, is_private: impl Fn(Slot) -> bool) -> bool {
        let (link, product, map) = match first {
            Kernel::Map(map) => (&map.output, None, Some(&**map)),
            Kernel::Matmul(matmul) => (&matmul.output, Some(&**matmul), None),
            Kernel::Fused(fused) if fused.sort.is_none() => {
                (&fused.outputs[0], Some(&fused.matmul), fused.map.as_ref())
            }
            _ => return false,
        };
        if !is_private(link.slot) {
            return false;
        }
        let is_whole = |x: &Operand| {
            x.dtype == link.dtype
                && x.layout.is_contiguous()
                && x.layout.offset() == 0
                && x.dtype.bytes_for(x.count()) == self.slots[link.slot.0].own_bytes()
        };
        let has_f32_sums = product.is_none_or(|product| {
            product.output.dtype == DType::F32
                && product.a.dtype.is_float()
                && product.a.dtype != DType::F64
        });
        let suits = match (second, map, product) {
            (Kernel::Map(next), Some(map), _) => may_nest(map, next),
            (Kernel::Map(next), None, _) => {
                next.compute == Compute::F32 && next.expr.len() <= MOST_NODES
            }
            (Kernel::Sort(sort), _, Some(_)) => may_sift(link, sort),
            _ => false,
        };
        if !(suits && has_f32_sums && is_whole(link)) {
            return false;
        }
        let (earlier, later, outputs) = (first.inputs(), second.inputs(), second.outputs());
        let mut readers = later.iter().filter(|x| x.slot == link.slot).peekable();
        let overwrites = |output: &&Operand| {
            output.slot == link.slot || earlier.iter().any(|input| input.slot == output.slot)
        };
        self.device_of(link.slot) == Device::Cpu
            && readers.peek().is_some()
            && readers.all(|x| is_whole(x))
            && !outputs.iter().any(overwrites)
    }
}

/// Whether neither touches a slot that the other writes.
fn are_independent(first: &Kernel, second: &Kernel) -> bool {
    [(first, second), (second, first)]
        .iter()
        .all(|(one, other)| {
            let written = other.outputs();
            let mut touched = one.inputs().into_iter().chain(one.outputs());
            touched.all(|x| written.iter().all(|y| y.slot != x.slot))
        })
}

/// Whether storing the first's result would change nothing but a truth to 1.
fn may_nest(first: &Map, second: &Map) -> bool {
    let dtype = first.output.dtype;
    first.compute == second.compute
        && (dtype == first.compute.dtype() || dtype == DType::Bool)
        && first.output.shape() == second.output.shape()
        && first.expr.len() + second.expr.len() < MOST_NODES
}

fn may_sift(link: &Operand, sort: &Sort) -> bool {
    let len = sort.input.size_from_end(0);
    sort.input.slot == link.slot
        && link.dtype == DType::F32
        && u32::try_from(len).is_ok()
        && (1..=MOST_KEPT.min(len / LEAST_SIFTING)).contains(&sort.kept())
}

/// For kernels that may be joined.
fn join(first: Kernel, second: Kernel) -> Kernel {
    let (mut inputs, link): (SmallVec<_>, _) = match &first {
        Kernel::Map(_) => (SmallVec::new(), None),
        _ => (
            first.inputs().into_iter().cloned().collect(),
            Some(first.outputs()[0].slot),
        ),
    };
    let mut outputs = SmallVec::new();
    if let Some(link) = link {
        inputs.extend(
            second
                .inputs()
                .into_iter()
                .filter(|x| x.slot != link)
                .cloned(),
        );
        outputs.extend(second.outputs().into_iter().cloned());
    }
    let (matmul, map) = match first {
        Kernel::Map(map) => (None, Some(*map)),
        Kernel::Matmul(matmul) => (Some(*matmul), None),
        Kernel::Fused(fused) => (Some(fused.matmul), fused.map),
        _ => unreachable!("nothing else feeds another kernel"),
    };
    let (map, sort) = match (map, second) {
        (Some(map), Kernel::Map(next)) => (Some(nest(map, *next)), None),
        (None, Kernel::Map(next)) => (Some(*next), None),
        (map, Kernel::Sort(sort)) => (map, Some(*sort)),
        _ => unreachable!("nothing else is fed by another kernel"),
    };
    match (matmul, map) {
        (Some(matmul), map) => Fused {
            matmul,
            map,
            sort,
            inputs,
            outputs,
        }
        .into(),
        (None, map) => map.expect("only a product feeds a sort").into(),
    }
}

/// The second map, with the first in place of its result.
fn nest(first: Map, second: Map) -> Map {
    let (mut expr, mut inputs): (Expr, _) = (first.expr, first.inputs);
    if first.output.dtype == DType::Bool {
        let value = expr.len() - 1;
        expr.push(Node::Constant(Scalar::Int(0)));
        expr.push(Node::Binary(BinaryFn::NotEqual, value, value + 1));
    }
    let (result, mut places) = (expr.len() - 1, SmallVec::<[usize; MOST_NODES]>::new());
    for &node in &second.expr {
        let moved = match node {
            Node::Input(nth) if second.inputs[nth].slot == first.output.slot => {
                places.push(result);
                continue;
            }
            Node::Input(nth) => {
                inputs.push(second.inputs[nth].clone());
                Node::Input(inputs.len() - 1)
            }
            Node::Constant(_) | Node::Position => node,
            Node::Unary(function, x) => Node::Unary(function, places[x]),
            Node::Binary(function, a, b) => Node::Binary(function, places[a], places[b]),
            Node::Select(test, a, b) => Node::Select(places[test], places[a], places[b]),
        };
        places.push(expr.len());
        expr.push(moved);
    }
    // The second may only pass an input on.
    expr.truncate(places[places.len() - 1] + 1);
    Map {
        expr,
        inputs,
        ..second
    }
}
