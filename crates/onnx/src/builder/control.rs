//! Branches and loops. Their nodes are added like any others, and are then moved to a subgraph, so
//! they can read any outer tensor. A tensor that was made inside must not be used outside.

use tenside_core::error::{Error, Reason, Result, ensure};
use tenside_core::tensor::DType;
use tenside_graph::ops::{self, Closure, Gathered};
use tenside_graph::{Dim, Value};

use super::state::{Builder, MaybeDim};
use super::tensor::{Source, Tensor};
use super::views::known_shape;

/// A dtype, and the lengths that are known outside a subgraph.
type OuterType = (DType, Vec<MaybeDim>);

/// One side of a branch.
pub(crate) enum Arm {
    Runs(Closure, Vec<OuterType>),
    /// Its shapes can never fit, so a run that takes it fails.
    Fails(Error),
}

/// What one trip of a loop gives.
pub(crate) struct Trip {
    /// Whether to make another trip. `None` is always.
    pub(crate) condition: Option<Tensor>,
    pub(crate) carried: Vec<Tensor>,
    /// Each is concatenated with those of the other trips, along its axis.
    pub(crate) pieces: Vec<(Tensor, i64)>,
}

/// Where the builder was when a subgraph began.
struct Start {
    node_count: usize,
    value_count: usize,
}

impl Start {
    fn outer_type(&self, x: &Tensor) -> OuterType {
        let is_outer = |len: &Dim| match len {
            Dim::Fixed(_) => true,
            Dim::Size(size) => size.index() < self.value_count,
        };
        let lens = x.shape().iter().map(|&len| Some(len).filter(is_outer));
        (x.dtype(), lens.collect())
    }
}

impl Arm {
    /// Whether each result has the same rank in both.
    pub(crate) fn has_ranks_of(&self, other: &Self) -> bool {
        let (Self::Runs(_, own), Self::Runs(_, other)) = (self, other) else {
            return true;
        };
        own.iter().zip(other).all(|(a, b)| a.1.len() == b.1.len())
    }
}

/// Forgets each length that the other shape does not have too.
fn keep_shared_lengths(lens: &mut [MaybeDim], other: &[MaybeDim]) {
    for (len, other) in lens.iter_mut().zip(other) {
        *len = len.filter(|len| Some(*len) == *other);
    }
}

impl Builder<'_> {
    /// Drops the nodes that `build` adds and does not enclose, and forgets what it learns about
    /// sizes. It ends the present step, and begins it again.
    fn nested<T>(&self, build: impl FnOnce(&Start) -> Result<T>) -> Result<T> {
        let mut state = self.state();
        // A subgraph takes all the names that there are.
        let outer_names = std::mem::take(&mut state.graph.value_names);
        let start = Start {
            node_count: state.graph.nodes().len(),
            value_count: state.graph.value_count(),
        };
        let provenance = state.provenance.clone();
        let computed_count = state.computed_sizes.count();
        let length_count = state.lengths.count();
        drop(state);
        let built = build(&start);
        self.begin_step(provenance);
        let mut state = self.state();
        state.graph.take_nodes_from(start.node_count);
        state.graph.value_names = outer_names;
        state.computed_sizes.keep_first(computed_count);
        state.lengths.keep_first(length_count);
        built
    }

    fn placed(&self, x: &Tensor) -> Result<Value> {
        self.place(self.value(x)?)
    }

    /// The value of a condition or a count. A size needs no kernels to store it first.
    fn deciding_value(&self, x: &Tensor) -> Result<Value> {
        match x.source() {
            Source::Sizes(sizes) if let [Dim::Size(only)] = sizes[..] => Ok(only),
            _ => self.value(x),
        }
    }

    fn enclose<'t>(
        &self,
        start: &Start,
        inputs: &[Value],
        outputs: impl IntoIterator<Item = &'t Tensor>,
    ) -> Result<Closure> {
        let outputs = outputs.into_iter().map(|x| self.placed(x));
        let outputs: Vec<_> = outputs.collect::<Result<_>>()?;
        let mut state = self.state();
        state.graph.enclose(start.node_count, inputs, &outputs)
    }

    /// One side of a [`Self::branch`], with the results that `build` gives.
    pub(crate) fn arm(&self, build: impl FnOnce() -> Result<Vec<Tensor>>) -> Result<Arm> {
        use Reason::{IndexOutOfRange, InvalidAttribute, InvalidShape};
        let arm = self.nested(|start| {
            let results = build()?;
            let types = results.iter().map(|x| start.outer_type(x)).collect();
            Ok(Arm::Runs(self.enclose(start, &[], &results)?, types))
        });
        arm.or_else(|error| match error.reason {
            InvalidShape | InvalidAttribute | IndexOutOfRange => Ok(Arm::Fails(error)),
            _ => Err(error),
        })
    }

    /// The results of `then` if the condition's one element is true, or else those of `otherwise`.
    pub(crate) fn branch(
        &self,
        condition: &Tensor,
        then: Arm,
        otherwise: Arm,
    ) -> Result<Vec<Tensor>> {
        let types = match (&then, &otherwise) {
            (Arm::Fails(error), Arm::Fails(_)) => return Err(error.clone()),
            (Arm::Runs(_, types), Arm::Fails(_)) | (Arm::Fails(_), Arm::Runs(_, types)) => {
                types.clone()
            }
            (Arm::Runs(_, first), Arm::Runs(_, second)) => {
                let kind = |(dtype, lens): &OuterType| (*dtype, lens.len());
                ensure!(
                    first.iter().map(kind).eq(second.iter().map(kind)),
                    InvalidDtype,
                    "the results of its branches must have the same element types and ranks"
                );
                let mut shared = first.clone();
                for ((_, lens), (_, other)) in shared.iter_mut().zip(second) {
                    keep_shared_lengths(lens, other);
                }
                shared
            }
        };
        let op = ops::If {
            then: self.closure_of(then, types.len())?,
            otherwise: self.closure_of(otherwise, types.len())?,
            condition: self.deciding_value(condition)?,
            result_count: types.len(),
        };
        self.emit_all(op, types)
    }

    fn closure_of(&self, arm: Arm, result_count: usize) -> Result<Closure> {
        let error = match arm {
            Arm::Runs(closure, _) => return Ok(closure),
            Arm::Fails(error) => error,
        };
        let fail = ops::Fail {
            reason: error.reason,
            message: error.message.into(),
            result_count,
        };
        self.nested(|start| {
            let types = vec![(DType::Bool, Vec::new()); result_count];
            self.enclose(start, &[], &self.emit_all(fail, types)?)
        })
    }

    /// A loop that ends after `max_trips`, or once its condition is false. Gives the last carried
    /// values, and then the joined pieces.
    ///
    /// `body` gets the trip's number and the carried values. It is first told that those keep their
    /// lengths, and is called again for as long as that turns out to be wrong.
    pub(crate) fn repeat(
        &self,
        max_trips: Option<&Tensor>,
        mut condition: Option<Tensor>,
        initial: &[Tensor],
        mut body: impl FnMut(&Tensor, &[Tensor]) -> Result<Trip>,
    ) -> Result<Vec<Tensor>> {
        let type_of = |x: &Tensor| (x.dtype(), known_shape(x.shape()));
        let mut types: Vec<_> = initial.iter().map(type_of).collect();
        let always = self.scalar(DType::Bool, 1)?;
        let is_true = |x: &Tensor| Ok(self.known_scalar(x)?.is_some_and(|x| x.to_f64() != 0.0));
        let (body, pieces) = loop {
            let built = self.nested(|start| {
                let mut inputs = Vec::new();
                let mut input = |(dtype, lens)| {
                    let value = self.state().graph.new_value("");
                    inputs.push(value);
                    self.describe(value, dtype, lens)
                };
                let number = input((DType::I64, Vec::new()))?;
                let carried: Vec<_> = types.iter().cloned().map(input).collect::<Result<_>>()?;
                let trip = body(&number, &carried)?;
                if loosen(&mut types, &carried, &trip.carried)? {
                    return Ok(None);
                }
                let first = condition.take().unwrap_or_else(|| always.clone());
                let next = trip.condition.as_ref().unwrap_or(&always);
                condition = (!is_true(&first)? || !is_true(next)?).then_some(first);
                let outputs = (condition.iter().map(|_| next))
                    .chain(&trip.carried)
                    .chain(trip.pieces.iter().map(|(piece, _)| piece));
                let describe =
                    |(x, axis): &(Tensor, i64)| Ok((start.outer_type(x), x.axis(*axis)?));
                let pieces: Vec<_> = trip.pieces.iter().map(describe).collect::<Result<_>>()?;
                Ok(Some((self.enclose(start, &inputs, outputs)?, pieces)))
            })?;
            if let Some(built) = built {
                break built;
            }
        };
        let trip_count = match (max_trips, &condition) {
            (Some(limit), None) => self
                .known_sizes(limit)?
                .and_then(|all| all.first().copied()),
            _ => None,
        };
        let mut gathered = Vec::new();
        for ((dtype, mut lens), axis) in pieces {
            let mut no_lens: Vec<_> = lens.iter().map(|len| len.unwrap_or(0.into())).collect();
            no_lens[axis] = 0.into();
            gathered.push(Gathered {
                axis: axis as i64,
                if_empty: self.value(&self.full(dtype, &no_lens, 0)?)?,
            });
            lens[axis] = match trip_count.filter(|_| lens[axis] == Some(1.into())) {
                Some(count) => Some(self.size_max(count, 0)?),
                None => None,
            };
            types.push((dtype, lens));
        }
        let op = ops::Loop {
            max_trips: max_trips.map(|x| self.deciding_value(x)).transpose()?,
            condition: condition.map(|x| self.deciding_value(&x)).transpose()?,
            carried: (initial.iter().map(|x| self.value(x))).collect::<Result<_>>()?,
            gathered,
            body,
        };
        self.emit_all(op, types)
    }

    /// Goes through the first axis of the `inputs`, which has the length `len`. `step` gets the state
    /// and a row of each input, and gives the next state followed by a row of each output. The
    /// results are the last state, and then the outputs.
    pub(crate) fn scan(
        &self,
        len: Dim,
        inputs: &[Tensor],
        initial: &[Tensor],
        mut step: impl FnMut(&[Tensor], &[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let mut body = |number: &Tensor, state: &[Tensor]| {
            let rows = inputs.iter().map(|x| self.take(x, number, 0));
            let mut carried = step(state, &rows.collect::<Result<Vec<_>>>()?)?;
            let rows = carried.split_off(state.len().min(carried.len()));
            let piece = |row| Ok((self.unsqueeze(row, &[0])?, 0));
            Ok(Trip {
                condition: None,
                carried,
                pieces: rows.iter().map(piece).collect::<Result<_>>()?,
            })
        };
        if len != Dim::Fixed(1) {
            return self.repeat(Some(&self.size_scalar(len)?), None, initial, body);
        }
        let only = body(&self.scalar(DType::I64, 0)?, initial)?;
        let outputs = only.pieces.into_iter().map(|(piece, _)| piece);
        Ok(only.carried.into_iter().chain(outputs).collect())
    }
}

/// Forgets the lengths that a trip changes. Gives whether there were any.
fn loosen(types: &mut [OuterType], before: &[Tensor], after: &[Tensor]) -> Result<bool> {
    ensure!(
        before.len() == after.len(),
        InvalidFile,
        "its body must give each carried value"
    );
    let mut has_changed = false;
    for ((_, lens), (before, after)) in types.iter_mut().zip(before.iter().zip(after)) {
        ensure!(
            before.dtype() == after.dtype(),
            InvalidDtype,
            "a trip turns {before} into {after}"
        );
        ensure!(
            before.rank() == after.rank(),
            Unsupported,
            "a carried value must keep its rank, but a trip turns {before} into {after}"
        );
        let assumed = lens.clone();
        keep_shared_lengths(lens, &known_shape(after.shape()));
        has_changed |= *lens != assumed;
    }
    Ok(has_changed)
}
