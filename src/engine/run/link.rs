//! Gives the program that a run really runs: with its calls inlined, or unoptimised for inspection.

use std::collections::HashMap;
use std::sync::Arc;

use tenside_core::backend::Cancel;
use tenside_core::error::{Result, ensure, error};
use tenside_core::memory::Reservation;
use tenside_core::tensor::DType;
use tenside_graph::ops::Op;
use tenside_graph::{Graph, Program, passes};
use tenside_onnx::MAX_NODES;

use super::request::{Request, preparation_cost};
use super::resolve::{Callees, Resolved, stored_callees};
use crate::arena::Value;
use crate::engine::Call;
use crate::proto::{RunRequest, TensorData, WireDType};
use crate::stored_program::StoredProgram;

/// Roughly the nanoseconds that copying and optimising take for each byte of a graph.
const COST_PER_BYTE: f64 = 10.0;
/// Roughly what they take of memory for each operand, besides the graph.
const WORKING_BYTES_PER_OPERAND: usize = 64;
/// Roughly what an intermediate takes besides its name, to pass out through a few branches and loops.
const BYTES_PER_INTERMEDIATE: usize = 4096;

fn versions_of(callees: &Callees) -> Vec<u64> {
    let bindings = callees.values().map(Option::as_ref);
    bindings
        .map(|bound| bound.map_or(0, |binding| binding.version))
        .collect()
}

/// How large a program is with a copy of each callee for each call.
#[derive(Clone, Copy, Default)]
struct InlinedSize {
    /// In the callees.
    called_steps: usize,
    /// In the callees that are models.
    called_nodes: usize,
    bytes: usize,
}

/// Measures a program without inlining it. What inlining will refuse counts as nothing.
fn inlined_size<'a>(
    program: &'a Program,
    callees: &'a Callees,
    depth: usize,
    measured: &mut HashMap<&'a str, InlinedSize>,
) -> InlinedSize {
    let graph = program.graph();
    let operands = program.operand_count() + graph.inputs.len() + graph.outputs.len();
    let mut size = InlinedSize {
        bytes: graph.size_bytes() + operands * WORKING_BYTES_PER_OPERAND,
        ..InlinedSize::default()
    };
    for node in graph.nodes() {
        let Op::Call(call) = &node.op else { continue };
        let binding = callees.get(&call.program).and_then(Option::as_ref);
        let Some(Value::Program(callee)) = binding.map(|binding| &binding.value) else {
            continue;
        };
        if !measured.contains_key(&*call.program) && depth < passes::MAX_CALL_DEPTH {
            // A cycle finds this entry.
            measured.insert(&call.program, InlinedSize::default());
            let of_callee = inlined_size(&callee.program, callees, depth + 1, measured);
            measured.insert(&call.program, of_callee);
        }
        let of_callee = measured.get(&*call.program).copied().unwrap_or_default();
        let own_nodes = callee.definition.step_count - callee.written_steps();
        let steps = of_callee
            .called_steps
            .saturating_add(callee.written_steps());
        let nodes = of_callee.called_nodes.saturating_add(own_nodes);
        size.called_steps = size.called_steps.saturating_add(steps);
        size.called_nodes = size.called_nodes.saturating_add(nodes);
        size.bytes = size.bytes.saturating_add(of_callee.bytes);
    }
    size
}

/// A run whose program has no calls, with an argument for each of that program's inputs.
pub(super) struct Linked {
    pub(super) resolved: Box<Resolved>,
    /// Pays for the program, if it was made for this run.
    pub(super) graph_memory: Option<Reservation>,
}

impl Linked {
    fn already_charged(resolved: Box<Resolved>) -> Self {
        Self {
            resolved,
            graph_memory: None,
        }
    }
}

impl Call {
    pub(super) async fn link(
        &self,
        mut resolved: Box<Resolved>,
        request: &Request,
    ) -> Result<Linked> {
        let as_written = request.runs_as_written();
        let stored = resolved.stored.as_ref().map(|(stored, _)| stored);
        let to_rebuild = stored.filter(|_| as_written);
        if resolved.callees.is_empty() && to_rebuild.is_none() {
            return Ok(Linked::already_charged(resolved));
        }
        let cached = stored
            .filter(|_| !as_written)
            .and_then(|stored| stored.linked(&versions_of(&resolved.callees)));
        if let Some(program) = cached {
            resolved.replace_program(program);
            return Ok(Linked::already_charged(resolved));
        }
        let size = inlined_size(&resolved.program, &resolved.callees, 0, &mut HashMap::new());
        self.check_called_steps(size.called_steps)?;
        ensure!(
            size.called_nodes <= MAX_NODES,
            LimitExceeded,
            "the models that are called have more than the limit of {MAX_NODES} nodes, counting each call"
        );
        let rebuilt_bytes = to_rebuild.map_or(0, |stored| stored.unoptimised_bytes);
        let intermediates = request.message.intermediates.clone();
        let added_bytes = rebuilt_bytes + intermediates.len() * BYTES_PER_INTERMEDIATE;
        let bytes = size.bytes.saturating_add(added_bytes);
        let memory = self.scope.budget().reserve(bytes as u64)?;
        let link = move |call: &Call, cancel: &Cancel| {
            let program = call.link_afresh(&resolved, as_written, &intermediates, cancel)?;
            for each in program.tables() {
                ensure!(
                    resolved.tables.snapshot.contains_key(&each.name),
                    InvalidRequest,
                    "an intermediate needs the table {:?}, which no result depends on",
                    each.name
                );
            }
            resolved.replace_program(program);
            Ok(Linked {
                resolved,
                graph_memory: Some(memory),
            })
        };
        self.compute_with_call(preparation_cost(bytes as f64 * COST_PER_BYTE), link)
            .await
    }

    /// As [`Self::link`], for a run of a stored program that gives an empty list for each parameter.
    pub(super) async fn link_sample_run(
        &self,
        name: &str,
        stored: &StoredProgram,
    ) -> Result<(Box<Request>, Linked)> {
        let placeholder = TensorData {
            dtype: DType::F32.to_wire().into(),
            shape: vec![0],
            ..TensorData::default()
        };
        let parameters = stored.definition.parameters.iter();
        let message = RunRequest {
            program: name.into(),
            inputs: (parameters.map(|name| (name.clone(), placeholder.clone()))).collect(),
            ..RunRequest::default()
        };
        let request = self.read_request(Box::new(message))?.await?;
        let linked = self.link(self.resolve(&request)?, &request).await?;
        Ok((request, linked))
    }

    fn link_afresh(
        &self,
        resolved: &Resolved,
        as_written: bool,
        intermediates: &[String],
        cancel: &Cancel,
    ) -> Result<Arc<Program>> {
        let Resolved {
            program, callees, ..
        } = resolved;
        let for_one_run = |graph| Arc::new(Program::with_loop_plans(graph, &self.scope.budget()));
        // A model keeps only its optimised graph, since the other would hold weights that no run reads.
        let stored = resolved.stored.as_ref().map(|(stored, _)| stored);
        let Some(stored) = stored.filter(|stored| stored.model.is_none()) else {
            let graph = inline_calls(program.graph(), callees, intermediates, cancel)?;
            return Ok(for_one_run(graph));
        };
        if as_written {
            let mut graph = stored.definition.graph()?;
            passes::remove_unwanted_code(&mut graph, intermediates);
            if !callees.is_empty() || !intermediates.is_empty() {
                graph = inline_calls(&graph, callees, intermediates, cancel)?;
            }
            return Ok(for_one_run(graph));
        }
        let mut graph = inline_calls(program.graph(), callees, &[], cancel)?;
        passes::optimise(&mut graph, &self.engine.devices, &self.scope.budget());
        cancel.check()?;
        let linked = Arc::new(Program::with_plan_cache(graph, stored.owner.clone()));
        let called: Vec<_> = stored_callees(callees).collect();
        stored.keep_linked(versions_of(callees), linked.clone(), &called);
        Ok(linked)
    }
}

fn inline_calls(
    graph: &Graph,
    callees: &Callees,
    intermediates: &[String],
    cancel: &Cancel,
) -> Result<Graph> {
    let mut find_callee = |name: &str| {
        cancel.check()?;
        let binding = callees.get(name).and_then(Option::as_ref);
        let binding = binding.ok_or_else(|| error!(NameNotFound, "{name:?} is not bound"))?;
        Ok(binding.program(name)?.program.graph())
    };
    passes::inline_with_intermediates(graph, &mut find_callee, intermediates)
}

impl Resolved {
    /// The new program has the old one's inputs, and then tensors that the callees name.
    fn replace_program(&mut self, program: Arc<Program>) {
        let graph = program.graph();
        for input in &graph.inputs[self.arguments.len()..] {
            let tensor = self.callee_tensors.remove(graph.name_of(input.value));
            self.arguments
                .push(tensor.expect("every callee's tensors were looked up"));
        }
        self.callee_tensors.clear();
        self.program = program;
    }
}
