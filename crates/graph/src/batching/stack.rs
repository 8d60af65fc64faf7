//! Turns the kernels of one call into those of several with the same shapes.
//!
//! A slot that depends on a member's arguments is *stacked*: it has a region for each member, laid out
//! as the lone call's slot is. A kernel then gains an axis that steps from region to region, if that
//! changes no bit. Any other kernel runs *apart*, once for each member, just as it would alone.

use tenside_core::error::{Result, error};
use tenside_core::kernel::{
    Attention, BinaryFn, Compute, Conv, Convert, DynamicQuantize, EmbeddingBag, Gather,
    IntegerConv, Kernel, Map, Matmul, Node, Operand, PackedConv, Pool, Provenance, Reduce,
    Resample, RowNorm, Scalar, Scan, Scatter, Search, Slot, Sort, Window,
};
use tenside_core::tensor::{DType, Device, Layout, Shape};

use crate::kernels::{KernelGraph, Origin};

/// A product whose members have their own scales is shared only if each has at most this many rows.
/// With more, scaling the sums afterwards costs more than reading the weights once saves.
const MAX_RESCALED_ROWS: usize = 4;
/// Up to this depth, no sum of products of codes overflows an `i32`.
const MAX_RESCALED_DEPTH: usize = 1 << 14;

/// What became of a lone call's kernels, by what they cost that call.
#[derive(Default)]
pub(super) struct Report {
    pub(super) total_cost: f64,
    pub(super) apart_cost: f64,
    /// The kernel that costs most, of those that run apart.
    pub(super) dearest_apart: Option<(f64, Provenance)>,
    /// Whether any weights are read once for all members.
    pub(super) shares_weights: bool,
}

pub(super) struct Stacker<'k> {
    graph: &'k mut KernelGraph,
    members: usize,
    /// For each of the lone call's slots that is stacked, the bytes of a region.
    region_bytes: Vec<Option<usize>>,
}

impl<'k> Stacker<'k> {
    /// `arguments` has the slots that each member fills, with their sizes. The kernels are not fused.
    pub(super) fn new(
        graph: &'k mut KernelGraph,
        arguments: &[(Slot, usize)],
        members: usize,
    ) -> Self {
        let mut region_bytes = vec![None; graph.slots.len()];
        for &(slot, bytes) in arguments {
            region_bytes[slot.0] = Some(bytes);
        }
        // A slot may have several writers, of which only a later one reads a stacked slot.
        let mut has_changed = true;
        while std::mem::take(&mut has_changed) {
            for (kernel, _) in &graph.kernels {
                let mut operands = kernel.inputs().into_iter().chain(kernel.outputs());
                if operands.any(|x| region_bytes[x.slot.0].is_some()) {
                    for Slot(slot) in kernel.outputs().iter().map(|x| x.slot) {
                        has_changed |= region_bytes[slot].is_none();
                        region_bytes[slot].get_or_insert(graph.slots[slot].own_bytes());
                    }
                }
            }
        }
        for (origin, bytes) in graph.slots.iter_mut().zip(&region_bytes) {
            if let Some(bytes) = bytes {
                *origin = Origin::Computed(bytes.saturating_mul(members));
            }
        }
        Self {
            graph,
            members,
            region_bytes,
        }
    }

    pub(super) fn is_stacked(&self, x: &Operand) -> bool {
        self.region_bytes[x.slot.0].is_some()
    }

    pub(super) fn stack_kernels(&mut self) -> Result<Report> {
        let mut report = Report::default();
        for (kernel, provenance) in std::mem::take(&mut self.graph.kernels) {
            let first = self.graph.kernels.len();
            let cost = kernel.cost();
            report.total_cost += cost;
            if !self.is_stacked(kernel.outputs()[0]) {
                self.graph.kernels.push((kernel, provenance));
                continue;
            }
            self.graph.cover(2 * self.members)?;
            if self.emit_widened(&kernel)?.is_some() {
                report.shares_weights |= match &kernel {
                    Kernel::Matmul(product) => !self.is_stacked(&product.b),
                    Kernel::Conv(_) | Kernel::PackedConv(_) | Kernel::IntegerConv(_) => true,
                    _ => false,
                };
            } else if self.emit_apart(&kernel)?.is_some() {
                report.apart_cost += cost;
                if (report.dearest_apart.as_ref()).is_none_or(|&(most, _)| cost > most) {
                    report.dearest_apart = Some((cost, provenance.clone()));
                }
            } else {
                return Err(provenance.locate(error!(Unsupported, "it cannot run in a batch")));
            }
            for (_, own) in &mut self.graph.kernels[first..] {
                own.clone_from(&provenance);
            }
        }
        Ok(report)
    }

    /// The view for all members, with an axis for them before its own. No member's part of it leaves
    /// that member's region.
    pub(super) fn of_all(&self, x: &Operand) -> Option<Operand> {
        let shape = x.shape().splice(0..0, &[self.members]).ok()?;
        let Some(bytes) = self.region_bytes[x.slot.0] else {
            return x.broadcast_to(&shape).ok();
        };
        let size = x.dtype.block_bytes();
        if !x.dtype.is_plain() || x.count() == 0 || !bytes.is_multiple_of(size) {
            return None;
        }
        let step = bytes / size;
        let mut strides = vec![step as i64];
        strides.extend(x.layout.strides().iter().map(|&stride| stride as i64));
        let whole = Layout::contiguous(Shape::new([step.checked_mul(self.members)?]).ok()?);
        let layout = whole.as_strided(shape, &strides, x.layout.offset() as i64);
        Some(x.view(layout.ok()?))
    }

    fn of_member(&self, x: &Operand, member: usize) -> Option<Operand> {
        if !self.is_stacked(x) {
            return Some(x.clone());
        }
        let own = self.of_all(x)?.layout.narrow(0, member, 1);
        Some(x.view(own.remove_axis(0)))
    }

    /// As [`Self::of_all`], with the members as part of this axis. Those before it have length 1.
    fn along(&self, x: &Operand, axis: usize) -> Option<Operand> {
        let all = self.of_all(x)?.layout;
        if axis == 0 && x.shape()[0] == 1 {
            return Some(x.view(all.remove_axis(1)));
        }
        let shape = x.shape().with(axis, x.shape()[axis] * self.members).ok()?;
        Some(x.view(all.reshape(&shape)?))
    }

    fn unless_stacked(&self, x: &Operand) -> Option<Operand> {
        (!self.is_stacked(x)).then(|| x.clone())
    }

    /// Adds one kernel for all members, or else gives `None`.
    fn emit_widened(&mut self, kernel: &Kernel) -> Result<Option<()>> {
        // The others need an output with no gaps, which only a view of a whole region gives.
        let takes_any_view = matches!(kernel, Kernel::Map(_) | Kernel::Convert(_));
        let fills_region =
            |x: &&Operand| self.region_bytes[x.slot.0] == Some(x.dtype.bytes_for(x.count()));
        if !takes_any_view && !kernel.outputs().iter().all(fills_region) {
            return Ok(None);
        }
        if let Some(widened) = self.widened(kernel) {
            self.graph.emit(widened);
            return Ok(Some(()));
        }
        match kernel {
            Kernel::IntegerConv(conv) => self.emit_rescaled(conv),
            _ => Ok(None),
        }
    }

    fn widened(&self, kernel: &Kernel) -> Option<Kernel> {
        let weights = |x: &Operand| self.unless_stacked(x);
        let with_axis = || with_operands(kernel, &|x| self.of_all(x), &weights);
        let along = |axis| with_operands(kernel, &|x| self.along(x, axis), &weights);
        let may_change_bits = self.graph.device_of(kernel.outputs()[0].slot) != Device::Cpu;
        match kernel {
            Kernel::Map(map) if map.expr.contains(&Node::Position) => None,
            // Each element, or each line, is computed from its own operands in one way.
            Kernel::Map(_)
            | Kernel::Convert(_)
            | Kernel::Scatter(_)
            | Kernel::Sort(_)
            | Kernel::Gather(_)
            | Kernel::RowNorm(_) => with_axis(),
            Kernel::Attention(attention) if attention.segments.is_none() => {
                // The CPU takes another path if all of a mask's matrices have equal rows.
                let is_inspected = |mask: &Operand| {
                    let queries = mask.rank() - 2;
                    mask.shape()[queries] > 1 && mask.layout.strides()[queries] != 0
                };
                let mask = attention.mask.as_ref().filter(|mask| self.is_stacked(mask));
                (may_change_bits || !mask.is_some_and(is_inspected)).then(with_axis)?
            }
            Kernel::PackedConv(conv) => {
                let is_product = conv.input.shape()[..2] == [1, 1] && is_pointwise(&conv.windows);
                is_product.then(|| along(2)).flatten().or_else(|| along(0))
            }
            Kernel::IntegerConv(_) => along(0).filter(|all| {
                let mut operands = all.inputs().into_iter().chain(all.outputs());
                operands.all(|x| x.layout.is_contiguous())
            }),
            Kernel::Pool(_) | Kernel::Resample(_) if kernel.outputs()[0].rank() == 4 => along(0),
            // On the CPU, the number of rows has a say in the order of these kernels' sums.
            Kernel::Matmul(_) | Kernel::Reduce(_) | Kernel::Scan(_) if may_change_bits => {
                with_axis()
            }
            Kernel::Conv(_) if may_change_bits => along(0),
            _ => None,
        }
    }

    /// For a product of codes to which `DynamicQuantize` gave each member its own zero point and
    /// scales. The sums are exact, so they can be taken together and then corrected for each member.
    fn emit_rescaled(&mut self, conv: &IntegerConv) -> Result<Option<()>> {
        let filters = conv.output.size_from_end(0);
        let suits = conv.output.dtype == DType::F32
            && conv.offsets.is_none()
            && is_pointwise(&conv.windows)
            && conv.depth() <= MAX_RESCALED_DEPTH
            && conv.output.count() / filters <= MAX_RESCALED_ROWS
            && !self.is_stacked(&conv.weight)
            && !self.is_stacked(&conv.weight_sums)
            && !conv.weight_zero_points.iter().any(|x| self.is_stacked(x));
        let spread =
            |x: &Option<Operand>| self.of_all(&x.as_ref()?.broadcast_to(conv.output.shape()).ok()?);
        let operands = || {
            let bias = match conv.bias {
                Some(_) => Some(spread(&conv.bias)?),
                None => None,
            };
            let views = [
                (self.along(&conv.input, 0)).filter(|x| x.layout.is_contiguous())?,
                spread(&conv.zero_point)?,
                spread(&conv.scales)?,
                self.of_all(&conv.output)?,
            ];
            Some((views, bias))
        };
        let Some(([input, zero_point, scales, output], bias)) = suits.then(operands).flatten()
        else {
            return Ok(None);
        };
        let shape = output.shape().clone();
        let sums = self.graph.output(DType::I32, shape.clone())?;
        let as_images = conv.output.shape().with(0, input.shape()[0])?;
        self.graph.emit(IntegerConv {
            input,
            zero_point: None,
            weight: conv.weight.clone(),
            weight_sums: conv.weight_sums.clone(),
            weight_zero_points: conv.weight_zero_points.clone(),
            offsets: None,
            scales: None,
            bias: None,
            residual: None,
            output: sums.view(Layout::contiguous(as_images)),
            epilogue: None,
            ..*conv
        });

        // sums - zero_point * (weight_sums - depth * weight_zero_points), which is exact in f64.
        let mut inputs = vec![sums, zero_point, conv.weight_sums.broadcast_to(&shape)?];
        let mut expr = vec![Node::Input(0), Node::Input(1), Node::Input(2)];
        if let Some(own) = &conv.weight_zero_points {
            inputs.push(own.broadcast_to(&shape)?);
            expr.extend([
                Node::Input(3),
                Node::Constant(Scalar::Float(conv.depth() as f64)),
                Node::Binary(BinaryFn::Multiply, 3, 4),
                Node::Binary(BinaryFn::Subtract, 2, 5),
            ]);
        }
        let last = expr.len() - 1;
        expr.extend([
            Node::Binary(BinaryFn::Multiply, 1, last),
            Node::Binary(BinaryFn::Subtract, 0, last + 1),
        ]);
        let corrected = self.graph.output(DType::F32, shape)?;
        self.graph.emit(Map {
            expr: expr.into(),
            compute: Compute::F64,
            inputs: inputs.into(),
            output: corrected.clone(),
        });

        // Without a bias the kernel adds 0, which makes a negative zero positive.
        let addend = (bias.as_ref()).map_or(Node::Constant(Scalar::Float(0.0)), |_| Node::Input(2));
        let expr = [
            Node::Input(0),
            Node::Input(1),
            Node::Binary(BinaryFn::Multiply, 0, 1),
            addend,
            Node::Binary(BinaryFn::Add, 2, 3),
        ];
        self.graph.emit(Map {
            expr: expr.into_iter().collect(),
            compute: Compute::F32,
            inputs: [corrected, scales].into_iter().chain(bias).collect(),
            output,
        });
        Ok(Some(()))
    }

    /// Adds the kernel for each member, or else gives `None`. It writes to new slots, which are then
    /// copied to the member's regions, since some kernels take their output to start its slot.
    fn emit_apart(&mut self, kernel: &Kernel) -> Result<Option<()>> {
        let outputs = kernel.outputs();
        let is_written = |x: &&Operand| outputs.iter().any(|output| output.slot == x.slot);
        if matches!(kernel, Kernel::Scatter(_)) || kernel.inputs().iter().any(is_written) {
            return Ok(None);
        }
        for member in 0..self.members {
            let mut own_outputs = Vec::new();
            for &output in &outputs {
                let bytes = Shape::new(self.region_bytes[output.slot.0])?;
                let device = self.graph.device_of(output.slot);
                let slot = self
                    .graph
                    .on(device, |on| on.output(DType::U8, bytes))?
                    .slot;
                own_outputs.push(Operand {
                    slot,
                    ..output.clone()
                });
            }
            let own = |x: &Operand| match outputs.iter().position(|y| y.slot == x.slot) {
                Some(nth) => Some(own_outputs[nth].clone()),
                None => self.of_member(x, member),
            };
            let Some(alone) = with_operands(kernel, &own, &own) else {
                return Ok(None);
            };
            self.graph.emit(alone);
            for (own, output) in own_outputs.iter().zip(&outputs) {
                let Some(region) = self.of_member(output, member) else {
                    return Ok(None);
                };
                self.graph.assign(&region, own)?;
            }
        }
        Ok(Some(()))
    }
}

fn is_pointwise(windows: &[Window; 2]) -> bool {
    (windows.iter()).all(|x| (x.size, x.stride, x.before, x.after) == (1, 1, 0, 0))
}

type Change<'a> = &'a dyn Fn(&Operand) -> Option<Operand>;

/// A copy of a kernel with other views. `data` changes the operands that have the kernel's leading
/// axes, and `weights` the rest. Gives `None` if either does, or if the kernel is not listed here.
fn with_operands(kernel: &Kernel, data: Change, weights: Change) -> Option<Kernel> {
    let optional = |change: Change, x: &Option<Operand>| match x {
        Some(x) => change(x).map(Some),
        None => Some(None),
    };
    if kernel.epilogue().is_some() {
        return None;
    }
    macro_rules! copy {
        ($name:ident, $from:ident, $($field:ident: $value:expr),+) => {{
            #[allow(clippy::needless_update)]
            let copy = $name { $($field: $value,)+ ..**$from };
            copy.into()
        }};
    }
    Some(match kernel {
        Kernel::Map(k) => copy!(Map, k,
            expr: k.expr.clone(),
            inputs: k.inputs.iter().map(data).collect::<Option<_>>()?,
            output: data(&k.output)?),
        Kernel::Convert(k) => copy!(Convert, k, input: data(&k.input)?, output: data(&k.output)?),
        Kernel::Reduce(k) => copy!(Reduce, k, input: data(&k.input)?, output: data(&k.output)?),
        Kernel::Scan(k) => copy!(Scan, k, input: data(&k.input)?, output: data(&k.output)?),
        Kernel::Pool(k) => copy!(Pool, k, input: data(&k.input)?, output: data(&k.output)?),
        Kernel::Resample(k) => copy!(Resample, k, input: data(&k.input)?, output: data(&k.output)?),
        Kernel::Gather(k) => copy!(Gather, k,
            table: data(&k.table)?,
            indices: data(&k.indices)?,
            output: data(&k.output)?),
        Kernel::Scatter(k) => copy!(Scatter, k,
            updates: data(&k.updates)?,
            indices: data(&k.indices)?,
            target: data(&k.target)?),
        Kernel::Sort(k) => copy!(Sort, k,
            input: data(&k.input)?,
            mask: optional(data, &k.mask)?,
            values: optional(data, &k.values)?,
            indices: optional(data, &k.indices)?),
        Kernel::Search(k) => copy!(Search, k,
            sorted: weights(&k.sorted)?,
            values: data(&k.values)?,
            output: data(&k.output)?),
        Kernel::EmbeddingBag(k) => copy!(EmbeddingBag, k,
            table: weights(&k.table)?,
            indices: data(&k.indices)?,
            offsets: data(&k.offsets)?,
            weights: optional(data, &k.weights)?,
            output: data(&k.output)?),
        Kernel::Matmul(k) => copy!(Matmul, k,
            a: data(&k.a)?,
            b: data(&k.b)?,
            scales: optional(data, &k.scales)?,
            bias: optional(data, &k.bias)?,
            output: data(&k.output)?,
            epilogue: None),
        Kernel::RowNorm(k) => copy!(RowNorm, k,
            input: data(&k.input)?,
            weight: optional(weights, &k.weight)?,
            bias: optional(weights, &k.bias)?,
            output: data(&k.output)?),
        Kernel::Attention(k) => copy!(Attention, k,
            query: data(&k.query)?,
            key: data(&k.key)?,
            value: data(&k.value)?,
            mask: optional(data, &k.mask)?,
            segments: optional(weights, &k.segments)?,
            output: data(&k.output)?),
        Kernel::Conv(k) => copy!(Conv, k,
            input: data(&k.input)?,
            weight: weights(&k.weight)?,
            scales: optional(weights, &k.scales)?,
            bias: optional(weights, &k.bias)?,
            output: data(&k.output)?,
            epilogue: None),
        Kernel::PackedConv(k) => copy!(PackedConv, k,
            input: data(&k.input)?,
            weight: weights(&k.weight)?,
            bias: optional(weights, &k.bias)?,
            output: data(&k.output)?,
            epilogue: None),
        Kernel::IntegerConv(k) => copy!(IntegerConv, k,
            input: data(&k.input)?,
            zero_point: optional(weights, &k.zero_point)?,
            weight: weights(&k.weight)?,
            weight_sums: weights(&k.weight_sums)?,
            weight_zero_points: optional(weights, &k.weight_zero_points)?,
            offsets: optional(weights, &k.offsets)?,
            scales: optional(weights, &k.scales)?,
            bias: optional(weights, &k.bias)?,
            residual: optional(data, &k.residual)?,
            output: data(&k.output)?,
            epilogue: None),
        Kernel::DynamicQuantize(k) => copy!(DynamicQuantize, k,
            input: data(&k.input)?,
            codes: data(&k.codes)?,
            scale: data(&k.scale)?,
            zero_point: data(&k.zero_point)?),
        _ => return None,
    })
}
