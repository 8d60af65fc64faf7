//! Gives the program that a run really runs: with its calls inlined, or unoptimised for timing.

use std::sync::Arc;

use tenside_core::error::{Result, error};
use tenside_core::memory::Reservation;
use tenside_graph::{Graph, Program, passes};

use super::request::preparation_cost;
use super::resolve::{Callees, Resolved};
use crate::arena::Value;
use crate::engine::Call;

/// Roughly the nanoseconds that copying and optimising take for each operand.
const COST_PER_OPERAND: f64 = 1000.0;
/// The least that inlining is taken to cost, which is enough to hand it to another thread.
const MIN_INLINING_COST: f64 = 1e5;

/// Pays for a graph that was made for one run.
pub(super) type GraphMemory = Vec<Reservation>;

fn versions_of(callees: &Callees) -> Vec<u64> {
    let bindings = callees.values().map(Option::as_ref);
    bindings
        .map(|bound| bound.map_or(0, |binding| binding.version))
        .collect()
}

impl Call {
    /// Leaves `resolved` with a program that has no calls, and an argument for each of its inputs.
    pub(super) async fn link(
        &self,
        mut resolved: Resolved,
        is_timed: bool,
    ) -> Result<(Resolved, GraphMemory)> {
        let is_rebuilt = is_timed && resolved.stored.is_some();
        if resolved.callees.is_empty() && !is_rebuilt {
            return Ok((resolved, GraphMemory::new()));
        }
        let stored = resolved.stored.as_ref().filter(|_| !is_timed);
        let cached = stored.and_then(|(stored, _)| stored.linked(&versions_of(&resolved.callees)));
        if let Some(program) = cached {
            resolved.replace_program(program);
            return Ok((resolved, GraphMemory::new()));
        }
        // How often each callee is copied is not known yet, so a program with calls is never
        // linked on a thread that moves messages.
        let cost = match resolved.callees.is_empty() {
            true => preparation_cost(resolved.operand_count() as f64 * COST_PER_OPERAND),
            false => MIN_INLINING_COST.max(resolved.operand_count() as f64 * COST_PER_OPERAND),
        };
        let call = self.clone();
        let link = move |_: &_| {
            let mut memory = GraphMemory::new();
            let program = call.link_afresh(&resolved, is_timed, &mut memory)?;
            resolved.replace_program(program);
            Ok((resolved, memory))
        };
        self.compute(cost, link).await
    }

    fn link_afresh(
        &self,
        resolved: &Resolved,
        is_timed: bool,
        memory: &mut GraphMemory,
    ) -> Result<Arc<Program>> {
        let Resolved {
            program, callees, ..
        } = resolved;
        let budget = self.scope.budget();
        let Some((stored, _)) = &resolved.stored else {
            let graph = self.inline_calls(program.graph(), callees, memory)?;
            return Ok(Arc::new(Program::new(graph)));
        };
        if is_timed {
            memory.push(budget.reserve(stored.unoptimised_bytes as u64)?);
            let mut graph = stored.definition.graph()?;
            if !callees.is_empty() {
                graph = self.inline_calls(&graph, callees, memory)?;
            }
            return Ok(Arc::new(Program::new(graph)));
        }
        let mut graph = self.inline_calls(program.graph(), callees, memory)?;
        passes::optimise(&mut graph, &self.engine.devices, &budget);
        let linked = Arc::new(Program::with_plan_cache(graph, stored.owner.clone()));
        stored.keep_linked(versions_of(callees), linked.clone());
        Ok(linked)
    }

    fn inline_calls(
        &self,
        graph: &Graph,
        callees: &Callees,
        memory: &mut GraphMemory,
    ) -> Result<Graph> {
        let budget = self.scope.budget();
        memory.push(budget.reserve(graph.size_bytes() as u64)?);
        let mut step_count = 0;
        passes::inline_calls(graph, &mut |name| {
            let binding = callees.get(name).and_then(Option::as_ref);
            let binding = binding.ok_or_else(|| error!(NameNotFound, "{name:?} is not bound"))?;
            let callee = binding.program(name)?;
            step_count += callee.definition.step_count;
            self.check_called_steps(step_count)?;
            let graph = callee.program.graph();
            memory.push(budget.reserve(graph.size_bytes() as u64)?);
            Ok(graph)
        })
    }
}

impl Resolved {
    /// In the program and in one copy of each callee.
    fn operand_count(&self) -> usize {
        let of_callees = self
            .callees
            .values()
            .flatten()
            .map(|binding| match &binding.value {
                Value::Program(callee) => callee.program.operand_count(),
                Value::Tensor(_) => 0,
            });
        self.program.operand_count() + of_callees.sum::<usize>()
    }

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
