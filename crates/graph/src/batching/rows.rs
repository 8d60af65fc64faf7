//! Checks that each row of a graph's results comes from the same row of its arguments.
//!
//! The graph is lowered for two rows and for three, which settles all arithmetic on sizes. The axis
//! whose length differs is where a value has its rows. Each op must then keep that axis whole, and
//! work only along others. An op that is not listed here is refused.

use foldhash::HashMap;
use smallvec::{SmallVec, smallvec};
use tenside_core::error::{Error, Result, bail, ensure, error};
use tenside_core::kernel::{Kernel, Operand};
use tenside_core::tensor::{DType, Device, Shape};

use super::Resources;
use super::probe::{lower, stand_in};
use crate::graph::{Graph, Node};
use crate::lower::{Argument, Lowerer};
use crate::ops::{Op, Take};
use crate::plan::{Payer, Plan};
use crate::value::{Dim, Value};

const FEW: usize = 2;
const MORE: usize = 3;
/// The most indices that are worked out to see which rows they pick.
const MAX_CHECKED_INDICES: usize = 1 << 22;
/// The most nanoseconds that working them out may take, by the kernels' estimates.
const MAX_CHECK_COST: f64 = 5e6;

/// What a value's elements come from. One that is not listed comes from constants and sizes alone.
#[derive(Clone, Copy)]
enum Source {
    /// Arguments without rows, or all the rows of a call on purpose.
    Call,
    Rows(Rows),
}

/// An axis of `outer * rows * inner` elements, which are numbered in that order.
#[derive(Clone, Copy)]
struct Rows {
    axis: usize,
    outer: usize,
    inner: usize,
}

/// A `take` along the rows, whose indices are still to be checked.
struct Pick<'g> {
    node: &'g Node,
    indices: Value,
    /// Where the indices have their rows.
    of_indices: Rows,
    of_input: Rows,
}

struct Checker<'g> {
    few: Lowerer<'g>,
    more: Lowerer<'g>,
    sources: HashMap<Value, Source>,
    picks: Vec<Pick<'g>>,
}

fn mixes_rows() -> Error {
    error!(Unsupported, "it mixes rows")
}

/// `row_axes` has an entry for each argument.
pub(super) fn check(
    graph: &Graph,
    device: Device,
    arguments: &[Argument],
    row_axes: &[Option<usize>],
    resources: Resources,
) -> Result<()> {
    for node in &graph.nodes {
        axes_worked_along(&node.op).map_err(|error| node.provenance.locate(error))?;
    }
    let lower_with = |rows: usize| {
        let resize = |(argument, axis): (&Argument, &Option<usize>)| match *axis {
            Some(axis) => with_rows(argument, axis, rows),
            None => Ok(argument.clone()),
        };
        let arguments: Vec<_> =
            (arguments.iter().zip(row_axes).map(resize)).collect::<Result<_>>()?;
        lower(graph, device, &arguments, resources)
    };
    let mut checker = Checker {
        few: lower_with(FEW)?,
        more: lower_with(MORE)?,
        sources: HashMap::default(),
        picks: Vec::new(),
    };
    for (input, row_axis) in graph.inputs.iter().zip(row_axes) {
        let rows = |axis| Rows {
            axis,
            outer: 1,
            inner: 1,
        };
        let source = row_axis.map_or(Source::Call, |axis| Source::Rows(rows(axis)));
        checker.sources.insert(input.value, source);
    }
    for node in &graph.nodes {
        let followed = checker.follow(node);
        followed.map_err(|error| node.provenance.locate(error))?;
    }
    checker.check_picks(resources)
}

fn with_rows(argument: &Argument, axis: usize, rows: usize) -> Result<Argument> {
    let (dtype, shape) = match argument {
        Argument::Literal(literal) => (literal.dtype, &literal.shape),
        Argument::Tensor(tensor) => (tensor.dtype, tensor.layout.shape()),
        _ => bail!(InvalidProgram, "an argument is missing"),
    };
    // A single string counts as a list of one.
    let shape = Shape::broadcast(shape, &[1])?;
    ensure!(axis < shape.rank(), InvalidShape, "an argument has no rows");
    Ok(stand_in(dtype, shape.with(axis, rows)?))
}

/// Some axes of an operand.
#[derive(Clone, Copy)]
enum Axes {
    One(i64),
    /// This one, and all after it.
    From(i64),
}

const ALL: Axes = Axes::From(0);

impl Axes {
    fn include(self, axis: usize, rank: usize) -> bool {
        let from_start = |own: i64| if own < 0 { own + rank as i64 } else { own };
        match self {
            Self::One(own) => from_start(own) == axis as i64,
            Self::From(own) => from_start(own) <= axis as i64,
        }
    }
}

/// The axes along which an op combines or moves elements, where that would not show in the shape of
/// its result. Refuses an op that is not known to keep rows apart.
fn axes_worked_along(op: &Op) -> Result<SmallVec<[(Value, Axes); 2]>> {
    use Axes::{From, One};
    Ok(match op {
        Op::Constant(_)
        | Op::Create(_)
        | Op::Arange(_)
        | Op::Linspace(_)
        | Op::Eye(_)
        | Op::RandomUniform(_)
        | Op::RandomNormal(_)
        | Op::SizeOf(_)
        | Op::ToSize(_)
        | Op::CheckSignature(_)
        | Op::Transpose(_)
        | Op::BroadcastTo(_)
        | Op::Squeeze(_)
        | Op::ExpandDims(_)
        | Op::Split(_)
        | Op::Bitcast(_)
        | Op::Reshape(_)
        | Op::Flatten(_)
        | Op::Unflatten(_)
        | Op::Copy(_)
        | Op::ToDtype(_)
        | Op::ToDevice(_)
        | Op::Join(_)
        | Op::Pad(_)
        | Op::Tile(_)
        | Op::Unary(_)
        | Op::BitwiseInvert(_)
        | Op::Classify(_)
        | Op::Relu(_)
        | Op::Rectifier(_)
        | Op::Arithmetic(_)
        | Op::Compare(_)
        | Op::Where(_)
        | Op::Clip(_)
        | Op::Reduce(_)
        | Op::BatchNorm(_)
        | Op::PackedMatmul(_)
        | Op::PackedConv(_)
        | Op::IntegerProduct(_)
        | Op::DynamicQuantize(_)
        | Op::Quantize(_)
        | Op::Dequantize(_) => SmallVec::new(),
        Op::Slice(op) => {
            let skips = |step| !matches!(step, None | Some(Dim::Fixed(1)));
            let strided = op.ranges.iter().filter(|range| skips(range.step));
            strided.map(|range| (op.input, One(range.axis))).collect()
        }
        Op::SliceUpdate(op) => (op.ranges.iter())
            .map(|range| (op.input, One(range.axis)))
            .collect(),
        Op::Triangle(op) => smallvec![(op.input, From(-2))],
        Op::Take(op) => smallvec![(op.input, One(op.axis))],
        Op::TakeAlongAxis(op) => smallvec![(op.input, One(op.axis))],
        Op::Scatter(op) => [op.input, op.indices, op.updates]
            .map(|x| (x, One(op.axis)))
            .into_iter()
            .collect(),
        Op::EmbeddingBag(op) if op.offsets.is_none() => smallvec![(op.table, ALL)],
        Op::SearchSorted(op) => smallvec![(op.sorted, ALL)],
        Op::IsIn(op) => smallvec![(op.members, ALL)],
        Op::CumulativeSum(op) => smallvec![(op.input, One(op.axis))],
        Op::CumulativeProd(op) => smallvec![(op.input, One(op.axis))],
        Op::TopK(op) => smallvec![(op.input, One(op.axis))],
        Op::Sort(op) => smallvec![(op.input, One(op.axis))],
        Op::Softmax(op) => smallvec![(op.input, One(op.axis))],
        Op::Normalize(op) => smallvec![(op.input, One(op.axis))],
        Op::LayerNorm(op) => smallvec![(op.input, From(op.axis))],
        Op::RmsNorm(op) => smallvec![(op.input, From(op.axis))],
        Op::Matmul(op) => smallvec![
            (op.a, One(if op.transpose_a { -2 } else { -1 })),
            (op.b, One(if op.transpose_b { -1 } else { -2 })),
        ],
        Op::Attention(op) if op.segments.is_none() => {
            smallvec![(op.key, From(-2)), (op.value, From(-2))]
        }
        Op::Rope(op) => smallvec![(op.input, One(-1))],
        Op::Conv(op) => smallvec![(op.input, From(-1 - op.rank as i64)), (op.weight, ALL)],
        Op::Pool(op) => smallvec![(op.input, From(-(op.rank as i64)))],
        Op::Resize(op) => smallvec![(op.input, From(-2))],
        Op::ReadNumber(_) => bail!(Unsupported, "what it does depends on a tensor's elements"),
        _ => bail!(Unsupported, "it is not known to keep rows apart"),
    })
}

impl<'g> Checker<'g> {
    /// For two rows.
    fn shape(&self, value: Value) -> Result<&Shape> {
        Ok(operand(&self.few, value)?.shape())
    }

    /// The one axis whose length is a multiple of the rows, and that multiple.
    fn growing_axis(&self, value: Value) -> Result<(usize, usize)> {
        let few = self.shape(value)?;
        let more = operand(&self.more, value)?.shape();
        let lens = few.iter().zip(more.iter()).enumerate();
        let mut differing = lens.filter(|(_, (few, more))| few != more);
        match (differing.next(), differing.next()) {
            (Some((axis, (&len, &longer))), None)
                if few.rank() == more.rank() && len * MORE == longer * FEW =>
            {
                Ok((axis, len / FEW))
            }
            _ => Err(mixes_rows()),
        }
    }

    fn rows_of(&self, value: Value) -> Option<Rows> {
        match self.sources.get(&value)? {
            Source::Rows(rows) => Some(*rows),
            Source::Call => None,
        }
    }

    /// Works out where the node's results have their rows.
    fn follow(&mut self, node: &'g Node) -> Result<()> {
        if matches!(node.op, Op::SizeOf(_) | Op::CheckSignature(_)) {
            return Ok(());
        }
        let mut reads_call = false;
        let mut with_rows = SmallVec::<[(Value, Rows); 4]>::new();
        node.op
            .for_each_operand(|field, value| match self.sources.get(&value) {
                _ if field == "like" => {}
                Some(Source::Call) => reads_call = true,
                Some(&Source::Rows(rows)) => with_rows.push((value, rows)),
                None => {}
            });
        let Some(&(first, rows)) = with_rows.first() else {
            let results = node.results.iter().filter(|_| reads_call);
            (self.sources).extend(results.map(|&value| (value, Source::Call)));
            return Ok(());
        };
        for (value, axes) in axes_worked_along(&node.op)? {
            let rank = self.shape(value)?.rank();
            // A vector has no axis -2, and a product sums over its only one.
            let is_vector = rank == 1 && matches!(node.op, Op::Matmul(_));
            if (self.rows_of(value)).is_some_and(|own| is_vector || axes.include(own.axis, rank)) {
                return match &node.op {
                    Op::Take(take) => self.follow_pick(node, take, rows),
                    _ => Err(mixes_rows()),
                };
            }
        }
        let is_alike = |own: &Rows| (own.outer, own.inner) == (rows.outer, rows.inner);
        if !with_rows.iter().all(|(_, own)| is_alike(own)) {
            return Err(mixes_rows());
        }
        for (nth, &result) in node.results.iter().enumerate() {
            let source = match &node.op {
                // One scale serves a call's rows, and each member gets its own.
                Op::DynamicQuantize(_) if nth > 0 => Source::Call,
                Op::Reshape(_) | Op::Flatten(_) | Op::Unflatten(_) => {
                    Source::Rows(self.after_reshape(first, rows, result)?)
                }
                _ => match self.growing_axis(result)? {
                    (axis, each) if each == rows.outer * rows.inner => {
                        Source::Rows(Rows { axis, ..rows })
                    }
                    _ => return Err(mixes_rows()),
                },
            };
            self.sources.insert(result, source);
        }
        Ok(())
    }

    /// In row-major order, as much must lie outside the rows as did before.
    fn after_reshape(&self, input: Value, rows: Rows, result: Value) -> Result<Rows> {
        let (axis, each) = self.growing_axis(result)?;
        let outside = self.shape(input)?[..rows.axis].iter().product::<usize>() * rows.outer;
        let before: usize = self.shape(result)?[..axis].iter().product();
        match outside.checked_div(before) {
            Some(outer @ 1..) if outer * before == outside && each.is_multiple_of(outer) => {
                let inner = each / outer;
                Ok(Rows { axis, outer, inner })
            }
            _ => Err(mixes_rows()),
        }
    }

    /// Exporters write `x[arange(rows), ..]` as a `take` from the flattened rows.
    fn follow_pick(&mut self, node: &'g Node, take: &Take, of_input: Rows) -> Result<()> {
        if self.sources.contains_key(&take.indices) {
            bail!(Unsupported, "its indices could pick from any row");
        }
        let leading = |(axis, inner)| Rows {
            axis,
            outer: 1,
            inner,
        };
        self.picks.push(Pick {
            node,
            indices: take.indices,
            of_indices: leading(self.growing_axis(take.indices)?),
            of_input,
        });
        let rows = leading(self.growing_axis(node.results[0])?);
        self.sources.insert(node.results[0], Source::Rows(rows));
        Ok(())
    }

    /// Computes the picks' indices for three rows. Each must lie in the row that it is for.
    fn check_picks(mut self, resources: Resources) -> Result<()> {
        if self.picks.is_empty() {
            return Ok(());
        }
        let mut all_indices = Vec::new();
        let mut count = 0;
        for pick in &self.picks {
            let indices = operand(&self.more, pick.indices)?.clone();
            count += indices.count();
            if count > MAX_CHECKED_INDICES {
                let too_many = error!(Unsupported, "it has too many indices to check");
                return Err(pick.node.provenance.locate(too_many));
            }
            let kernels = &mut self.more.kernels;
            let device = kernels.device_of(indices.slot);
            all_indices.push(kernels.on(device, |on| on.copy_as(&indices, DType::I64))?);
        }
        let mut kernels = self.more.kernels;
        keep_only_needed(&mut kernels.kernels, kernels.slots.len(), &all_indices);
        let kept = all_indices.iter().map(|x| (x.slot, Payer::Caller));
        let plan = Plan::new(resources.backends, kernels, kept)?;
        if plan.cost() > MAX_CHECK_COST {
            let too_long = error!(Unsupported, "its indices take too long to check");
            return Err(self.picks[0].node.provenance.locate(too_long));
        }
        let results = (plan.reserve(resources.budget)?).execute(&all_indices, resources.cancel)?;
        for ((pick, indices), bytes) in self.picks.iter().zip(&all_indices).zip(&results.fetched) {
            let Rows { outer, inner, .. } = pick.of_input;
            let after: usize = indices.shape()[pick.of_indices.axis + 1..].iter().product();
            let run = after * pick.of_indices.inner;
            let is_own = |(place, &index): (usize, &[u8; 8])| {
                let index = i64::from_le_bytes(index).rem_euclid((outer * MORE * inner) as i64);
                index as usize / inner % MORE == place / run % MORE
            };
            if !bytes.as_chunks().0.iter().enumerate().all(is_own) {
                return Err(pick.node.provenance.locate(mixes_rows()));
            }
        }
        Ok(())
    }
}

fn operand<'l>(lowerer: &'l Lowerer, value: Value) -> Result<&'l Operand> {
    let lowered = lowerer.get(value).map(|lowered| &lowered.operand);
    lowered.ok_or_else(|| error!(NameNotFound, "a name is not bound"))
}

/// Drops the kernels that the results do not depend on, and so all that read a stand-in.
fn keep_only_needed<T>(kernels: &mut Vec<(Kernel, T)>, slot_count: usize, results: &[Operand]) {
    let mut is_needed = vec![false; slot_count];
    results.iter().for_each(|x| is_needed[x.slot.0] = true);
    kernels.reverse();
    kernels.retain(|(kernel, _)| {
        let is_live = kernel.outputs().iter().any(|x| is_needed[x.slot.0]);
        for input in kernel.inputs() {
            is_needed[input.slot.0] |= is_live;
        }
        is_live
    });
    kernels.reverse();
}
