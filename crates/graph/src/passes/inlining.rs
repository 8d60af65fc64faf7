//! Replaces each call with the nodes of the program that it calls, and each tokenizer's name with the
//! tokenizer.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use smallvec::smallvec;
use tenside_core::error::{Result, bail, ensure, error};
use tenside_core::kernel::{CallSite, Provenance};
use tenside_core::tensor::DType;

use super::intermediates::{Found, Wanted, add_outputs, note, pass_out};
use crate::graph::{Graph, InputKind, Node, Output};
use crate::ops::{Call, Copy, Create, Elements, Op, TokenizerRef};
use crate::value::Value;

/// How deep calls may be nested.
pub const MAX_CALL_DEPTH: usize = 32;

/// Gives a graph with no calls. It has the inputs of `graph`, and then the resident tensors that
/// only its callees name. `find_callee` is asked for each copy that is made, and may refuse it.
pub fn inline_calls<'a>(
    graph: &'a Graph,
    find_callee: &mut dyn FnMut(&str) -> Result<&'a Graph>,
) -> Result<Graph> {
    inline_with_intermediates(graph, find_callee, &[])
}

/// As [`inline_calls`], with a further output for each of the `wanted` names.
pub fn inline_with_intermediates<'a>(
    graph: &'a Graph,
    find_callee: &mut dyn FnMut(&str) -> Result<&'a Graph>,
    wanted: &[String],
) -> Result<Graph> {
    let (mut flat, found) = flatten(graph, find_callee, &Wanted::new(wanted), None)?;
    add_outputs(&mut flat, wanted, &found)?;
    Ok(flat)
}

/// `site` is the call that a subgraph is copied for.
fn flatten<'a>(
    graph: &'a Graph,
    find_callee: &mut dyn FnMut(&str) -> Result<&'a Graph>,
    wanted: &Wanted<'_>,
    site: Option<&Arc<CallSite>>,
) -> Result<(Graph, Found)> {
    let mut inliner = Inliner {
        find_callee,
        flat: Graph::default(),
        found: Found::new(),
        residents: HashMap::new(),
        sizes: HashSet::new(),
        stack: Vec::new(),
    };
    let mut values = vec![Value(0); graph.value_count()];
    for input in &graph.inputs {
        let name = graph.name_of(input.value);
        values[input.value.index()] = match input.kind {
            InputKind::Resident => inliner.resident(name),
            kind => inliner.flat.add_input(name, kind),
        };
    }
    inliner.copy_nodes(graph, &mut values, wanted, site)?;
    let mut flat = inliner.flat;
    flat.outputs.clone_from(&graph.outputs);
    flat.replace_outputs(&values);
    Ok((flat, inliner.found))
}

struct Inliner<'a, 'c> {
    find_callee: &'c mut dyn FnMut(&str) -> Result<&'a Graph>,
    flat: Graph,
    /// The wanted intermediates, as values of the flat graph.
    found: Found,
    /// The flat graph's resident inputs, by name.
    residents: HashMap<&'a str, Value>,
    /// The flat graph's values that are sizes.
    sizes: HashSet<Value>,
    /// The programs whose nodes are being copied, outermost first.
    stack: Vec<&'a str>,
}

impl<'a> Inliner<'a, '_> {
    fn resident(&mut self, name: &'a str) -> Value {
        let add = || self.flat.add_input(name, InputKind::Resident);
        *self.residents.entry(name).or_insert_with(add)
    }

    /// `values` has the flat graph's value for each input of `graph`, and gets those of its nodes.
    fn copy_nodes(
        &mut self,
        graph: &'a Graph,
        values: &mut [Value],
        wanted: &Wanted<'_>,
        site: Option<&Arc<CallSite>>,
    ) -> Result<()> {
        let mut in_callees = wanted.in_callees(graph);
        for (index, node) in graph.nodes.iter().enumerate() {
            let provenance = Provenance {
                call: site.cloned(),
                ..node.provenance.clone()
            };
            let results = match &node.op {
                Op::Call(call) => {
                    let wanted = in_callees.remove(&index).unwrap_or_default();
                    self.inline(call, values, &wanted, provenance)?.into()
                }
                // The flat graph is cut into stages afresh.
                Op::ReadNumber(read) => smallvec![values[read.input.index()]],
                op => {
                    let mut op = op.clone();
                    op.replace_operands(|value| values[value.index()]);
                    if let Some(tokenizer) = op.tokenizer_mut() {
                        self.load(tokenizer)
                            .map_err(|error| provenance.locate(error))?;
                    }
                    let mut found_inside = Vec::new();
                    for closure in op.closures_mut() {
                        let nested = graph.subgraph(closure.graph);
                        let (copy, found) = flatten(nested, self.find_callee, wanted, site)?;
                        found_inside.push(found);
                        closure.graph = self.flat.add_subgraph(copy)?;
                    }
                    let names = node.results.iter().map(|&value| graph.name_of(value));
                    let mut copy = Node {
                        op,
                        results: names.map(|name| self.flat.new_value(name)).collect(),
                        provenance,
                        location: node.location,
                    };
                    let results = copy.results.clone();
                    if copy.op.gives_sizes(|value| self.sizes.contains(&value)) {
                        self.sizes.extend(&results);
                    }
                    pass_out(&mut self.flat, &mut copy, &found_inside, &mut self.found)?;
                    self.flat.nodes.push(copy);
                    results
                }
            };
            for (own, flat) in node.results.iter().zip(results) {
                values[own.index()] = flat;
            }
        }
        for (place, value) in wanted.find(graph) {
            note(&mut self.found, place, value.map(|own| values[own.index()]));
        }
        Ok(())
    }

    fn load(&mut self, tokenizer: &mut TokenizerRef) -> Result<()> {
        if let TokenizerRef::Named(name) = tokenizer {
            let loaded = (self.find_callee)(name)?.tokenizer();
            let missing = || error!(WrongKind, "{name:?} is a program that has no tokenizer");
            *tokenizer = TokenizerRef::Loaded(loaded.ok_or_else(missing)?.clone());
        }
        Ok(())
    }

    /// Gives the call's results, as values of the flat graph.
    fn inline(
        &mut self,
        call: &'a Call,
        callers_values: &[Value],
        wanted: &Wanted<'_>,
        caller: Provenance,
    ) -> Result<Vec<Value>> {
        let mut prepare = || {
            let callee = self.admit(&call.program)?;
            let values = self.bind_inputs(callee, call, callers_values, &caller)?;
            Ok((callee, values, taken_results(callee, call)?))
        };
        let (callee, mut values, results) = prepare().map_err(|error| caller.locate(error))?;
        let program = call.program.clone();
        self.stack.push(&call.program);
        let site = Arc::new(CallSite { caller, program });
        self.copy_nodes(callee, &mut values, wanted, Some(&site))?;
        self.stack.pop();
        Ok(results.iter().map(|value| values[value.index()]).collect())
    }

    /// Finds a callee, unless calling it would make a cycle or pass a limit.
    fn admit(&mut self, name: &str) -> Result<&'a Graph> {
        ensure!(
            !self.stack.contains(&name),
            InvalidProgram,
            "{name:?} would call itself"
        );
        ensure!(
            self.stack.len() < MAX_CALL_DEPTH,
            LimitExceeded,
            "calls are nested past the limit of {MAX_CALL_DEPTH}"
        );
        (self.find_callee)(name)
    }

    /// A table from the callee's values to the flat graph's, with its inputs filled in.
    fn bind_inputs(
        &mut self,
        callee: &'a Graph,
        call: &Call,
        callers_values: &[Value],
        caller: &Provenance,
    ) -> Result<Vec<Value>> {
        let mut arguments: HashMap<&str, Value> = (call.arguments.iter())
            .map(|argument| (&*argument.parameter, callers_values[argument.value.index()]))
            .collect();
        // Arithmetic on a size follows other rules, so the callee gets a tensor, as it would in a
        // run of its own.
        for argument in &call.arguments {
            let input = callers_values[argument.value.index()];
            if self.sizes.contains(&input) {
                let as_tensor = Copy {
                    input,
                    unless_contiguous: true,
                };
                arguments.insert(
                    &argument.parameter,
                    self.flat.add_unnamed(as_tensor, caller)?,
                );
            }
        }
        let program = &call.program;
        let mut values = vec![Value(0); callee.value_count()];
        for input in &callee.inputs {
            let name = callee.name_of(input.value);
            values[input.value.index()] = match input.kind {
                InputKind::Resident => self.resident(name),
                InputKind::Optional => match arguments.remove(name) {
                    Some(argument) => argument,
                    None => self.flat.add_unnamed(empty_string(), caller)?,
                },
                InputKind::Parameter => arguments.remove(name).ok_or_else(|| {
                    error!(
                        InvalidProgram,
                        "the parameter {name:?} of {program:?} is not in `arguments`"
                    )
                })?,
            };
        }
        if let Some(name) = arguments.keys().min() {
            bail!(InvalidProgram, "{program:?} has no parameter {name:?}");
        }
        Ok(values)
    }
}

fn empty_string() -> Create {
    Create {
        dtype: Some(DType::String),
        shape: Vec::new(),
        like: None,
        elements: Some(Elements::empty_string()),
        fill: None,
    }
}

/// The callee's values that the call takes.
fn taken_results(callee: &Graph, call: &Call) -> Result<Vec<Value>> {
    let program = &call.program;
    if call.results.is_empty() && call.result_count > 0 {
        ensure!(
            callee.outputs.len() == call.result_count,
            InvalidProgram,
            "{program:?} has {} results, but the step names {} outputs",
            callee.outputs.len(),
            call.result_count
        );
        return Ok(callee.outputs.iter().map(|output| output.value).collect());
    }
    let by_name: HashMap<&str, Value> = (callee.outputs.iter())
        .map(|Output { name, value }| (name.as_str(), *value))
        .collect();
    let find = |name: &Arc<str>| {
        let found = by_name.get(&**name).copied();
        found.ok_or_else(|| error!(InvalidProgram, "{program:?} has no result {name:?}"))
    };
    call.results.iter().map(find).collect()
}

#[cfg(test)]
mod tests {
    use tenside_core::error::Reason;
    use tenside_core::kernel::BinaryFn;

    use super::*;
    use crate::ops::CallArgument;

    fn call(graph: &mut Graph, program: &str, parameter: &str, value: Value) -> Value {
        graph.step(Call {
            program: program.into(),
            arguments: vec![CallArgument {
                parameter: parameter.into(),
                value,
            }],
            results: Vec::new(),
            result_count: 1,
        })
    }

    /// Has the parameter `x`, and calls another program on it.
    fn caller_of(program: &str, parameter: &str) -> Graph {
        let mut graph = Graph::default();
        let x = graph.parameter("x");
        let result = call(&mut graph, program, parameter, x);
        graph.returning(&[result])
    }

    /// Multiplies its parameter `v` by the resident tensor `x`.
    fn scale() -> Graph {
        let mut graph = Graph::default();
        let v = graph.parameter("v");
        let x = graph.add_input("x", InputKind::Resident);
        let scaled = graph.binary(BinaryFn::Multiply, v, x);
        graph.returning(&[scaled])
    }

    #[test]
    fn a_name_inside_a_callee_is_passed_out_of_its_last_call_alone() {
        let mut body = Graph::default();
        let x = body.parameter("x");
        let body = body.returning(&[x]);
        let mut graph = caller_of("inner", "x");
        for _ in 0..9 {
            let last = graph.nodes.last().unwrap().results[0];
            call(&mut graph, "inner", "x", last);
        }
        let names = ["inner::x".into(), "3::x".into(), "other::x".into()];
        let mut calls = Vec::from_iter(Wanted::new(&names).in_callees(&graph));
        calls.sort_by_key(|&(index, _)| index);
        let places = |wanted: &Wanted<'_>| Vec::from_iter(wanted.find(&body).into_keys());
        let calls = Vec::from_iter(calls.iter().map(|(index, wanted)| (*index, places(wanted))));
        assert_eq!(calls, [(3, vec![1]), (9, vec![0])]);
    }

    #[test]
    fn a_callees_resident_tensor_is_one_input_and_no_parameter_hides_it() {
        let mut graph = caller_of("scale", "v");
        let once = graph.outputs[0].value;
        let twice = call(&mut graph, "scale", "v", once);
        let graph = graph.returning(&[twice]);
        let callee = scale();
        let flat = inline_calls(&graph, &mut |_| Ok(&callee)).unwrap();
        insta::assert_snapshot!(flat, @r#"
    %0 = parameter "x"
    %1 = resident "x"
    %2 = Arithmetic(function=Multiply, a=%0, b=%1)
    %3 = Arithmetic(function=Multiply, a=%2, b=%1)
    result "y0" = %3
    "#);
        assert_eq!(flat.nodes[1].provenance.outermost_step(), Some(1));
    }

    #[test]
    fn a_cycle_is_refused_with_its_path() {
        let [calls_a, calls_b] = ["a", "b"].map(|name| caller_of(name, "x"));
        let mut find = |name: &str| Ok(if name == "a" { &calls_b } else { &calls_a });
        let refusal = inline_calls(&calls_a, &mut find).err().unwrap();
        assert_eq!(
            refusal.message,
            r#"step 0 (op): in "a": step 0 (op): in "b": step 0 (op): "a" would call itself"#
        );
    }

    #[test]
    fn deep_nesting_is_refused() {
        let chain: Vec<_> = (1..100)
            .map(|next| caller_of(&next.to_string(), "x"))
            .collect();
        let mut find = |name: &str| Ok(&chain[name.parse::<usize>().unwrap()]);
        let refusal = inline_calls(&chain[0], &mut find).err().unwrap();
        assert_eq!(refusal.reason, Reason::LimitExceeded);
    }

    #[test]
    fn a_missing_argument_is_named() {
        let callee = scale();
        let refusal = inline_calls(&caller_of("scale", "w"), &mut |_| Ok(&callee))
            .err()
            .unwrap();
        assert!(
            refusal.message.contains(r#"the parameter "v" of "scale""#),
            "{refusal}"
        );
    }
}
