//! Runs graphs that have branches and loops.

use std::sync::Arc;

use tenside_core::backend::{Backend, Cancel};
use tenside_core::error::{Reason, Result};
use tenside_core::kernel::{BinaryFn, UnaryFn};
use tenside_core::tensor::DType;

use crate::ops::{self, Closure, Fail, Gathered, If, Loop};
use crate::testing::{TestCpu, fetching_all, floats};
use crate::{
    Allowance, Argument, Dim, Graph, InputKind, MAX_NESTING, Mode, Program, Value, passes,
};

/// A subgraph with `own_inputs` inputs before the captured ones.
fn closure(
    graph: &mut Graph,
    own_inputs: usize,
    captured: &[Value],
    build: impl FnOnce(&mut Graph, &[Value]) -> Vec<Value>,
) -> Closure {
    let mut nested = Graph::default();
    let inputs: Vec<_> = (0..own_inputs + captured.len())
        .map(|_| nested.parameter(""))
        .collect();
    let outputs = build(&mut nested, &inputs);
    Closure {
        graph: graph.add_subgraph(nested.returning(&outputs)).unwrap(),
        captured: captured.to_vec(),
    }
}

fn branch(graph: &mut Graph, condition: Value, then: Closure, otherwise: Closure) -> Vec<Value> {
    let result_count = graph.subgraph(then.graph).outputs.len();
    graph.step_with_results(If {
        condition,
        then,
        otherwise,
        result_count,
    })
}

fn less(graph: &mut Graph, a: Value, b: f64) -> Value {
    graph.step(ops::Compare {
        function: BinaryFn::Less,
        a: a.into(),
        b: b.into(),
        swapped: false,
    })
}

fn concat(graph: &mut Graph, inputs: &[Value]) -> Value {
    graph.step(ops::Join {
        inputs: inputs.to_vec(),
        axis: 0,
        on_new_axis: false,
    })
}

fn number(value: f32) -> Argument {
    floats(&[], [value])
}

/// Takes `n` and the vector `x`. Adds `x` to itself `n` times, and gathers each sum.
fn running_sums() -> Graph {
    let mut graph = Graph::default();
    let [n, x] = ["n", "x"].map(|name| graph.parameter(name));
    let body = closure(&mut graph, 2, &[x], |body, inputs| {
        let sum = body.binary(BinaryFn::Add, inputs[1], inputs[2]);
        vec![sum, sum]
    });
    let if_empty = graph.arange(0);
    let results = graph.step_with_results(Loop {
        max_trips: Some(n),
        condition: None,
        carried: vec![x],
        gathered: vec![Gathered { axis: 0, if_empty }],
        body,
    });
    graph.returning(&results)
}

/// Runs the graph in every way that must give the same, and gives its f32 outputs.
fn run(graph: &Graph, arguments: &[Argument]) -> Result<Vec<Vec<f32>>> {
    let cpu = TestCpu::new();
    let mut optimised = graph.clone();
    passes::optimise(&mut optimised, &cpu, cpu.budget());
    let stored = Arc::new(Program::with_plan_cache(optimised, cpu.budget().clone()));
    let inlined = passes::inline_calls(stored.graph(), &mut |_| unreachable!())?;
    let inlined = Arc::new(Program::with_loop_plans(inlined, cpu.budget()));
    let plain = cpu.run_once(graph.clone(), arguments);
    for program in [stored, inlined] {
        for mode in [Mode::Fast, Mode::Timed, Mode::Fast] {
            let got = cpu.run(&program, arguments, mode);
            assert_eq!(got.as_ref().ok(), plain.as_ref().ok());
        }
    }
    assert_eq!(cpu.budget().used(), 0);
    Ok(plain?.iter().map(|output| output.elements()).collect())
}

/// Runs at most `max_stages` stages. Gives how many of them were planned afresh, and their cost.
fn drive(
    cpu: &TestCpu,
    graph: Graph,
    arguments: &[Argument],
    max_stages: usize,
) -> Result<(usize, f64)> {
    let program = Arc::new(Program::with_loop_plans(graph, cpu.budget()));
    let mut evaluation = fetching_all(&program, arguments, Mode::Fast);
    let mut planned_afresh = 0;
    let mut cost = 0.0;
    for _ in 0..max_stages {
        let stage = evaluation.begin_stage();
        planned_afresh += usize::from(stage.operands_to_lower() > 0);
        let planned;
        (evaluation, planned) = stage.plan(cpu, Allowance::default())?;
        cost += planned.plan.cost();
        let fetch = planned.views_to_fetch();
        let reserved = planned.plan.reserve(cpu.budget())?;
        let results = reserved.execute(&fetch, &Cancel::default())?;
        if evaluation.is_at_last_stage() {
            break;
        }
        evaluation.end_stage(&planned.outputs, &results);
    }
    Ok((planned_afresh, cost))
}

#[test]
fn only_the_chosen_branch_runs() {
    let mut graph = Graph::default();
    let [flag, x] = ["flag", "x"].map(|name| graph.parameter(name));
    let then = closure(&mut graph, 0, &[x], |then, x| {
        vec![concat(then, &[x[0], x[0]])]
    });
    let otherwise = closure(&mut graph, 0, &[], |otherwise, _| {
        otherwise.step_with_results(Fail {
            reason: Reason::InvalidShape,
            message: "no rank fits".into(),
            result_count: 1,
        })
    });
    let twice = branch(&mut graph, flag, then, otherwise)[0];
    let negated = graph.unary(UnaryFn::Negative, twice);
    let graph = graph.returning(&[negated, x]);
    crate::check_known_nodes(&graph, Allowance::default()).unwrap();
    let x = floats(&[1], [3.0]);
    let outputs = run(&graph, &[number(1.0), x.clone()]).unwrap();
    assert_eq!(outputs, [&[-3.0, -3.0][..], &[3.0]]);
    let refusal = run(&graph, &[number(0.0), x.clone()]).unwrap_err();
    assert_eq!(refusal.reason, Reason::InvalidShape);
    assert_eq!(refusal.message, "step 0 (op): no rank fits");
    let refusal = run(&graph, &[floats(&[2], [1.0; 2]), x]).unwrap_err();
    assert!(refusal.message.ends_with("one number, not 2"), "{refusal}");
}

#[test]
fn a_loop_gathers_a_piece_from_each_trip() {
    // The longest has pieces that settle, and pieces that are joined again.
    for trips in [0, 1, 2, 255, 256, 257, 1100] {
        let x: Vec<f32> = (0..40).map(|nth| nth as f32).collect();
        let times = |factor: usize| x.iter().map(move |x| x * factor as f32);
        let arguments = [number(trips as f32), floats(&[40], x.clone())];
        let outputs = run(&running_sums(), &arguments).unwrap();
        assert_eq!(outputs[0], Vec::from_iter(times(trips + 1)));
        assert_eq!(outputs[1], Vec::from_iter((2..trips + 2).flat_map(times)));
    }
}

#[test]
fn a_carried_value_changes_shape_until_the_condition_ends_the_loop() {
    let mut graph = Graph::default();
    let [go, x] = ["go", "x"].map(|name| graph.parameter(name));
    let body = closure(&mut graph, 2, &[], |body, inputs| {
        let input = concat(body, &[inputs[1], inputs[1]]);
        let len = body.step(ops::SizeOf { input, axis: 0 });
        vec![less(body, len, 5.0), input]
    });
    let results = graph.step_with_results(Loop {
        max_trips: None,
        condition: Some(go),
        carried: vec![x],
        gathered: Vec::new(),
        body,
    });
    let graph = graph.returning(&results);
    for (go, len) in [(1.0, 8), (0.0, 1)] {
        let outputs = run(&graph, &[number(go), floats(&[1], [7.0])]).unwrap();
        assert_eq!(outputs, [vec![7.0; len]]);
    }
}

#[test]
fn sizes_pass_into_nested_subgraphs_and_come_out_as_tensors() {
    let count_to = |graph: &mut Graph, len| {
        graph.step(ops::Arange {
            dtype: DType::F32,
            start: 0.0.into(),
            step: tenside_core::kernel::Scalar::Int(1),
            stop: None,
            length: Some(Dim::Size(len)),
        })
    };
    let mut graph = Graph::default();
    let input = graph.parameter("x");
    let len = graph.step(ops::SizeOf { input, axis: 0 });
    // Trip 0 counts to `len`, and each later one to its own number.
    let body = closure(&mut graph, 1, &[len], |body, inputs| {
        let then = closure(body, 0, &inputs[1..], |_, len| len.to_vec());
        let otherwise = closure(body, 0, &inputs[..1], |_, trip| trip.to_vec());
        let is_first = less(body, inputs[0], 1.0);
        let chosen = branch(body, is_first, then, otherwise)[0];
        let chosen = body.whole_size(chosen, &body.next_step()).unwrap();
        vec![count_to(body, chosen), count_to(body, inputs[1])]
    });
    let gathered = Gathered {
        axis: 0,
        if_empty: input,
    };
    let results = graph.step_with_results(Loop {
        max_trips: Some(len),
        condition: None,
        carried: Vec::new(),
        gathered: vec![gathered; 2],
        body,
    });
    let outputs = run(&graph.returning(&results), &[floats(&[3], [0.0; 3])]).unwrap();
    assert_eq!(outputs[0], [0.0, 1.0, 2.0, 0.0, 0.0, 1.0]);
    assert_eq!(outputs[1], [0.0, 1.0, 2.0].repeat(3));
}

#[test]
fn trips_share_a_plan_and_cost_the_same_however_many_there_are() {
    let [few, many] = [2_000.0, 20_000.0].map(|trips| {
        let arguments = [number(trips), floats(&[64], [1.0; 64])];
        drive(&TestCpu::new(), running_sums(), &arguments, usize::MAX).unwrap()
    });
    // A join is planned for each 256 trips.
    assert!(many.0 < 90, "{many:?}");
    assert!(many.1 < 10.5 * few.1, "{few:?} and {many:?}");
}

#[test]
fn an_endless_loop_comes_back_after_each_trip_and_what_it_gathers_is_charged() {
    let mut graph = Graph::default();
    let body = closure(&mut graph, 1, &[], |_, _| Vec::new());
    graph.step_with_results(Loop {
        max_trips: None,
        condition: None,
        carried: Vec::new(),
        gathered: Vec::new(),
        body,
    });
    let cpu = TestCpu::new();
    drive(&cpu, graph, &[], 1000).unwrap();

    let len = 1 << 16;
    let arguments = [number(f32::INFINITY), floats(&[len], vec![1.0; len])];
    let refusal = drive(&cpu, running_sums(), &arguments, 1000).unwrap_err();
    assert_eq!(refusal.reason, Reason::MemoryLimit);
    assert_eq!(cpu.budget().used(), 0);
}

#[test]
fn a_dry_run_leaves_out_what_depends_on_a_loop() {
    let mut graph = running_sums();
    let known = graph.arange(3);
    let outputs = [graph.outputs[0].value, known];
    let program = Arc::new(Program::new(graph.returning(&outputs)));
    let dry_run = fetching_all(&program, &[number(2.0), number(1.0)], Mode::Fast)
        .dry_run(&TestCpu::new(), Allowance::default())
        .unwrap();
    let is_known: Vec<_> = dry_run.wanted.iter().map(|(_, x)| x.is_some()).collect();
    assert_eq!(is_known, [false, true]);
    assert!(dry_run.is_partial);
}

#[test]
fn passes_reach_into_subgraphs_and_drop_what_is_passed_in_vain() {
    let mut graph = Graph::default();
    let [flag, x] = ["flag", "x"].map(|name| graph.parameter(name));
    let grown = graph.unary(UnaryFn::Exp, x);
    let add_branch = |graph: &mut Graph| {
        let then = closure(graph, 0, &[grown, x], |then, inputs| {
            let counted = then.arange(2);
            let constant = then.binary(BinaryFn::Add, counted, 1.0);
            let [a, b] = [(); 2].map(|()| then.binary(BinaryFn::Add, inputs[1], constant));
            vec![inputs[0], then.binary(BinaryFn::Add, a, b)]
        });
        let otherwise = closure(graph, 0, &[grown, x], |_, inputs| inputs.to_vec());
        branch(graph, flag, then, otherwise)[1]
    };
    add_branch(&mut graph);
    let used = add_branch(&mut graph);
    let mut graph = graph.returning(&[used]);
    let size_before = graph.size_bytes();
    let cpu = TestCpu::new();
    passes::optimise(&mut graph, &cpu, cpu.budget());
    assert!(graph.size_bytes() < size_before / 2);
    insta::assert_snapshot!(graph, @r#"
    %0 = parameter "flag"
    %1 = parameter "x"
    %6 = If(condition=%0, then=(graph=#0, captured=[%1]), otherwise=(graph=#1, captured=[%1]), result_count=1)
      #0:
        %1 = parameter
        %3 = Create(dtype=f32, shape=[2], elements=0x0000803f00000040)
        %4 = Arithmetic(function=Add, a=%1, b=%3)
        %5 = Arithmetic(function=Add, a=%1, b=%3)  # equals %4
        %6 = Arithmetic(function=Add, a=%4, b=%5)
        result "y1" = %6
      #1:
        %1 = parameter
        result "y1" = %1
    result "y0" = %6
    "#);
}

#[test]
fn an_error_in_a_callees_loop_names_the_call() {
    let mut callee = Graph::default();
    let n = callee.parameter("n");
    let body = closure(&mut callee, 2, &[], |body, x| vec![body.matmul(x[1], x[1])]);
    let results = callee.step_with_results(Loop {
        max_trips: Some(n),
        condition: None,
        carried: vec![n],
        gathered: Vec::new(),
        body,
    });
    let callee = Program::new(callee.returning(&results));
    let mut graph = Graph::default();
    let value = graph.parameter("x");
    let parameter = "n".into();
    let result = graph.step(ops::Call {
        program: "model".into(),
        arguments: vec![ops::CallArgument { parameter, value }],
        results: Vec::new(),
        result_count: 1,
    });
    let graph = graph.returning(&[result]);
    let flat = passes::inline_calls(&graph, &mut |_| Ok(callee.graph())).unwrap();
    assert_eq!(run(&flat, &[number(0.0)]).unwrap(), [[0.0]]);
    let refusal = run(&flat, &[number(1.0)]).unwrap_err();
    let place = r#"step 0 (op): in "model": step 0 (op): "#;
    assert!(refusal.message.starts_with(place), "{refusal}");
}

#[test]
fn a_subgraph_that_does_not_fit_is_refused() {
    let mut graph = Graph::default();
    let body = closure(&mut graph, 0, &[], |_, _| Vec::new());
    let no_trip_input = Loop {
        max_trips: None,
        condition: None,
        carried: Vec::new(),
        gathered: Vec::new(),
        body,
    };
    let provenance = graph.next_step();
    assert!(graph.add(no_trip_input, &[""; 0], &provenance).is_err());

    let mut naming = Graph::default();
    naming.add_input("weights", InputKind::Resident);
    assert!(graph.add_subgraph(naming).is_err());

    let nest = |inner| {
        let mut outer = Graph::default();
        outer.add_subgraph(inner).map(|_| outer)
    };
    let deepest = (0..MAX_NESTING).try_fold(Graph::default(), |inner, _| nest(inner));
    let refusal = nest(deepest.unwrap()).err().unwrap();
    assert_eq!(refusal.reason, Reason::LimitExceeded);
}

#[test]
fn enclosed_nodes_capture_what_they_read_from_outside() {
    let mut graph = Graph::default();
    let [n, x] = ["n", "x"].map(|name| graph.parameter(name));
    let [trip, total] = [(); 2].map(|()| graph.new_value(""));
    let is_first = less(&mut graph, trip, 1.0);
    let negated = graph.unary(UnaryFn::Negative, x);
    let then = graph.enclose(1, &[], &[negated]).unwrap();
    let otherwise = graph.enclose(1, &[], &[total]).unwrap();
    let chosen = branch(&mut graph, is_first, then, otherwise)[0];
    let sum = graph.binary(BinaryFn::Add, chosen, 1.0);
    let body = graph.enclose(0, &[trip, total], &[sum]).unwrap();
    assert_eq!(body.captured, [x]);
    let results = graph.step_with_results(Loop {
        max_trips: Some(n),
        condition: None,
        carried: vec![x],
        gathered: Vec::new(),
        body,
    });
    let outputs = run(&graph.returning(&results), &[number(3.0), number(10.0)]);
    assert_eq!(outputs.unwrap(), [[-7.0]]);
}
