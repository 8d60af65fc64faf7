//! `If`, `Loop`, `Scan` and `FlexAttention`, whose subgraphs are translated in a scope of their own.
//!
//! - If an `If`'s condition is known at import, only that branch is translated, so the other may hold
//!   anything.
//! - If its branches give different ranks, the nodes that follow are translated once for each branch, and
//!   count again towards the limit on nodes. The model's outputs must still have one rank.
//! - If a branch's shapes can never fit, the model imports, and a run that takes that branch fails.
//! - A tensor that a loop carries may change its lengths between trips, but not its rank. A body may
//!   only append to a sequence, which can afterwards be concatenated or counted.

use tenside_core::error::{Error, Result, bail, ensure, error};
use tenside_core::tensor::DType;

use super::{Rest, Translator, tensors_of};
use crate::builder::{Arm, Builder, Tensor, Trip};
use crate::model::{self, Attribute, Graph, ValueInfo, ValueType};
use crate::node::{Node, tensor_of, unsupported_setting};
use crate::ops::flex_attention;
use crate::passes::recognise_nested_layers;
use crate::translate::scope::{Bound, Scope};
use crate::translate::sequence::Sequence;

pub(super) const OPS: [&str; 3] = ["If", "Loop", "Scan"];

/// The figure that marks an error of [`branches_differ`].
const BRANCHES: &str = "differing_branches";

fn branches_differ() -> Error {
    let message = "a sequence, or a tensor's rank, must not depend on which branch of an If runs";
    error!(Unsupported, "{message}").with_figure(BRANCHES, 2)
}

/// Whether an `If` has results that cannot be joined. It may help to translate the nodes that
/// follow it once for each branch.
pub(super) fn is_from_branches_that_differ(error: &Error) -> bool {
    error.figures.contains_key(BRANCHES)
}

/// In a loop's body, the nodes that follow cannot help.
fn final_error(mut error: Error) -> Error {
    error.figures.remove(BRANCHES);
    error
}

fn subgraph<'m>(
    scope: &Scope<'m, '_>,
    node: &'m model::Node,
    view: &Node,
    name: &str,
) -> Result<&'m Graph> {
    view.attribute(name);
    match scope
        .attributes_of(node)
        .iter()
        .find(|(own, _)| *own == name)
    {
        Some((_, Attribute::Graph(graph))) => Ok(graph),
        _ => bail!(InvalidFile, "the attribute {name:?} must be a graph"),
    }
}

/// Notes when a subgraph's result depends on a node that was refused, which ends its translation.
#[derive(Default)]
struct Refusal {
    has_happened: bool,
}

impl Refusal {
    fn check(&mut self, results: &[Bound]) -> Result<()> {
        self.has_happened |= results.iter().any(|x| matches!(x, Bound::Refused));
        ensure!(!self.has_happened, Unsupported, "a subgraph was refused");
        Ok(())
    }
}

fn tensors(results: Vec<Bound>) -> Result<Vec<Tensor>> {
    let all = tensors_of(results)?.and_then(|all| all.into_iter().collect());
    all.ok_or_else(|| error!(InvalidFile, "an output of its subgraph is left out"))
}

/// A scalar, in the rank that a body declares for it.
fn as_declared(b: &Builder, scalar: &Tensor, input: Option<&ValueInfo>) -> Result<Bound> {
    let shape = match input.map(|input| &input.value_type) {
        Some(ValueType::Tensor {
            shape: Some(shape), ..
        }) if shape.len() == 1 => &[1.into()][..],
        _ => &[],
    };
    b.reshape(scalar, shape).map(Bound::Tensor)
}

/// A list attribute with an entry for each of some inputs or outputs. The default is 0 for each.
fn per_tensor(view: &Node, name: &str, count: usize) -> Result<Vec<i64>> {
    let given = view.ints(name)?.map_or(vec![0; count], <[_]>::to_vec);
    ensure!(
        given.len() == count,
        InvalidFile,
        "{name} must have {count} entries"
    );
    Ok(given)
}

/// Reverses the first axis if `direction` is 1.
fn in_direction(b: &Builder, x: Tensor, direction: i64) -> Result<Tensor> {
    match direction {
        0 => Ok(x),
        1 => b.flip(&x, 0),
        other => Err(unsupported_setting("direction", other)),
    }
}

impl<'m> Translator<'m, '_> {
    fn translate_subgraph(
        &mut self,
        graph: &'m Graph,
        inputs: Vec<Bound>,
        outer: &Scope<'m, '_>,
        rest: Option<Rest<'m, '_>>,
    ) -> Result<Vec<Bound>> {
        let initializers = graph.initializers.iter().map(|(name, constant)| {
            let bound = tensor_of(constant).map_or_else(Bound::Unreadable, Bound::Tensor);
            (name.as_str(), bound)
        });
        let mut scope = outer.child(initializers);
        let (given, others) = graph.inputs.split_at(inputs.len().min(graph.inputs.len()));
        ensure!(
            given.len() == inputs.len()
                && others.iter().all(|x| scope.names.contains_key(&*x.name)),
            InvalidFile,
            "its subgraph must have {} inputs",
            inputs.len()
        );
        (scope.names).extend(given.iter().map(|input| &*input.name).zip(inputs));
        let outputs: Vec<_> = graph.outputs.iter().map(|output| &*output.name).collect();
        self.translate_nodes(&graph.nodes, &outputs, scope, rest)
    }

    /// As [`Self::translate_subgraph`], for nodes that the passes will not find in the outer graph.
    fn translate_nested(
        &mut self,
        graph: &'m Graph,
        inputs: Vec<Bound>,
        outer: &Scope<'m, '_>,
        rest: Option<Rest<'m, '_>>,
    ) -> Result<Vec<Bound>> {
        let first_node = self.builder.state().graph.nodes().len();
        let first_name = self.builder.state().graph.value_names.len();
        let mut results = self.translate_subgraph(graph, inputs, outer, rest)?;
        let tensors = results.iter_mut().map(|result| match result {
            Bound::Tensor(tensor) => Some(tensor),
            _ => None,
        });
        if let Some(outputs) = tensors.collect() {
            recognise_nested_layers(self.builder, first_node, first_name, outputs)?;
        }
        Ok(results)
    }

    /// With a `rest`, the branches are joined after that. This and the next two give `None` if a
    /// subgraph was refused.
    pub(super) fn translate_if(
        &mut self,
        node: &'m model::Node,
        view: &Node,
        scope: &Scope<'m, '_>,
        rest: Option<Rest<'m, '_>>,
    ) -> Result<Option<Vec<Bound>>> {
        let b = self.builder;
        let condition = view.input(0)?;
        let then = subgraph(scope, node, view, "then_branch")?;
        let otherwise = subgraph(scope, node, view, "else_branch")?;
        view.check_all_read()?;
        ensure!(
            [then.outputs.len(), otherwise.outputs.len()] == [node.outputs.len(); 2],
            InvalidFile,
            "its branches must have as many outputs as it has"
        );
        if let Some(known) = b.known_scalar(condition)? {
            let taken = if known.to_f64() != 0.0 {
                then
            } else {
                otherwise
            };
            return self
                .translate_subgraph(taken, Vec::new(), scope, rest)
                .map(Some);
        }
        let mut arm = |graph| -> Result<Option<Arm>> {
            let mut refusal = Refusal::default();
            let arm = b.arm(|| {
                let results = self.translate_nested(graph, Vec::new(), scope, rest)?;
                refusal.check(&results)?;
                match results.iter().any(|x| matches!(x, Bound::Sequence(_))) {
                    true => Err(branches_differ()),
                    false => tensors(results),
                }
            });
            (!refusal.has_happened).then_some(arm).transpose()
        };
        let (Some(then), Some(otherwise)) = (arm(then)?, arm(otherwise)?) else {
            return Ok(None);
        };
        if !then.has_ranks_of(&otherwise) {
            return Err(branches_differ());
        }
        let results = b.branch(condition, then, otherwise)?;
        Ok(Some(results.into_iter().map(Bound::Tensor).collect()))
    }

    /// `view` has the first two inputs, and `initial` the others. The body's condition counts even if
    /// the node has none, as it does in ONNX Runtime and in ONNX's reference.
    pub(super) fn translate_loop(
        &mut self,
        node: &'m model::Node,
        view: &Node,
        initial: Vec<Bound>,
        scope: &Scope<'m, '_>,
    ) -> Result<Option<Vec<Bound>>> {
        let b = self.builder;
        let graph = subgraph(scope, node, view, "body")?;
        let [max_trips, condition] = [0, 1].map(|index| view.optional(index));
        view.check_all_read()?;
        ensure!(
            graph.outputs.len() > initial.len().max(node.outputs.len()),
            InvalidFile,
            "its body has too few outputs"
        );
        let is_tensor = |x: &&Bound| !matches!(x, Bound::Sequence(_));
        let initial_tensors = tensors(initial.iter().filter(is_tensor).cloned().collect())?;
        let mut refusal = Refusal::default();
        // For each carried sequence, how many pieces are gathered.
        let mut piece_counts = Vec::new();
        let results = b.repeat(
            max_trips,
            condition.cloned(),
            &initial_tensors,
            |number, carried| {
                let mut carried = carried.iter().cloned().map(Bound::Tensor);
                let before = initial.iter().filter_map(|x| match x {
                    Bound::Sequence(_) => Some(Bound::Sequence(Sequence::before_trip())),
                    _ => carried.next(),
                });
                let before: Vec<_> = before.collect();
                let mut inputs = vec![
                    as_declared(b, number, graph.inputs.first())?,
                    as_declared(b, &b.scalar(DType::Bool, 1)?, graph.inputs.get(1))?,
                ];
                inputs.extend(before.iter().cloned());
                let mut outputs = self.translate_nested(graph, inputs, scope, None)?;
                refusal.check(&outputs)?;
                let rows = tensors(outputs.split_off(1 + before.len()))?;
                let after = outputs.split_off(1);
                let mut trip = Trip {
                    condition: tensors(outputs)?.pop(),
                    carried: Vec::new(),
                    pieces: Vec::new(),
                };
                piece_counts.clear();
                for (before, after) in before.iter().zip(after) {
                    match (before, after) {
                        (Bound::Sequence(before), Bound::Sequence(after)) => {
                            let pieces = after.pieces_since(b, before)?;
                            piece_counts.push(pieces.len());
                            trip.pieces.extend(pieces);
                        }
                        (Bound::Sequence(_), _) => {
                            bail!(InvalidFile, "a trip must give a sequence")
                        }
                        (_, after) => trip.carried.extend(tensors(vec![after])?),
                    }
                }
                for row in &rows {
                    trip.pieces.push((b.unsqueeze(row, &[0])?, 0));
                }
                Ok(trip)
            },
        );
        if refusal.has_happened {
            return Ok(None);
        }
        let mut results = results.map_err(final_error)?;
        let mut gathered = results.split_off(initial_tensors.len()).into_iter();
        let mut last_tensors = results.into_iter().map(Bound::Tensor);
        let mut piece_counts = piece_counts.into_iter();
        let mut outputs = Vec::new();
        for carried in &initial {
            let Bound::Sequence(sequence) = carried else {
                outputs.extend(last_tensors.next());
                continue;
            };
            let own = gathered.by_ref().take(piece_counts.next().unwrap_or(0));
            outputs.push(Bound::Sequence(
                sequence.after_loop(b, &own.collect::<Vec<_>>())?,
            ));
        }
        outputs.extend(gathered.map(Bound::Tensor));
        Ok(Some(outputs))
    }

    pub(super) fn translate_scan(
        &mut self,
        node: &'m model::Node,
        view: &Node,
        scope: &Scope<'m, '_>,
    ) -> Result<Option<Vec<Bound>>> {
        let b = self.builder;
        ensure!(
            view.opset >= 9,
            Unsupported,
            "its form before opset 9 is not supported"
        );
        let graph = subgraph(scope, node, view, "body")?;
        let all = view.inputs()?;
        let input_count = usize::try_from(view.required("num_scan_inputs", Node::int)?).ok();
        let Some(input_count) = input_count.filter(|count| (1..=all.len()).contains(count)) else {
            bail!(
                InvalidFile,
                "num_scan_inputs must be from 1 to the number of inputs"
            )
        };
        let (initial, given) = all.split_at(all.len() - input_count);
        ensure!(
            graph.outputs.len() >= initial.len().max(node.outputs.len()),
            InvalidFile,
            "its body has too few outputs"
        );
        let output_count = graph.outputs.len() - initial.len();
        let input_axes = per_tensor(view, "scan_input_axes", input_count)?;
        let input_directions = per_tensor(view, "scan_input_directions", input_count)?;
        let output_axes = per_tensor(view, "scan_output_axes", output_count)?;
        let output_directions = per_tensor(view, "scan_output_directions", output_count)?;
        view.check_all_read()?;

        let len = given[0].dim(input_axes[0])?;
        let mut inputs = Vec::new();
        for ((x, axis), direction) in given.iter().zip(input_axes).zip(input_directions) {
            let x = b.move_axis(x, axis, 0)?;
            // Reshaping checks that each has the same length.
            let x = b.reshape(&x, &[&[len], &x.shape()[1..]].concat())?;
            inputs.push(in_direction(b, x, direction)?);
        }
        let mut refusal = Refusal::default();
        let results = b.scan(len, &inputs, initial, |state, rows| {
            let inputs = state.iter().chain(rows).cloned().map(Bound::Tensor);
            let outputs = self.translate_nested(graph, inputs.collect(), scope, None)?;
            refusal.check(&outputs)?;
            tensors(outputs)
        });
        if refusal.has_happened {
            return Ok(None);
        }
        let mut results = results.map_err(final_error)?;
        let outputs = results.split_off(initial.len()).into_iter();
        for ((x, axis), direction) in outputs.zip(output_axes).zip(output_directions) {
            results.push(b.move_axis(&in_direction(b, x, direction)?, 0, axis)?);
        }
        Ok(Some(results.into_iter().map(Bound::Tensor).collect()))
    }

    pub(super) fn translate_flex_attention(
        &mut self,
        node: &'m model::Node,
        view: &Node,
        scope: &Scope<'m, '_>,
    ) -> Result<Option<Vec<Bound>>> {
        let mut refusal = Refusal::default();
        let result = flex_attention(self.builder, view, |name, x| {
            let graph = subgraph(scope, node, view, name)?;
            let outputs = self.translate_subgraph(graph, vec![Bound::Tensor(x)], scope, None)?;
            refusal.check(&outputs)?;
            self.begin_step(node, "FlexAttention");
            match &tensors(outputs)?[..] {
                [only] => Ok(only.clone()),
                _ => bail!(InvalidFile, "{name} must have one output"),
            }
        });
        if refusal.has_happened {
            return Ok(None);
        }
        let result = result.map_err(final_error)?;
        view.check_all_read()?;
        Ok(Some(vec![Bound::Tensor(result)]))
    }
}
