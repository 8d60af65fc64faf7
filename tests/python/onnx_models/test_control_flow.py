"""If, Loop, Scan and sequences agree with ONNX Runtime, and a loop obeys the server's limits."""

import grpc
import numpy as np
import pytest
import tenside as ts
from onnx_models.graphs import model_of, node
from service.observing import MIB, PATIENCE, eventually, is_idle, server_bytes
from tenside.v1 import service_pb2
from wire import Caller, encode, refused, step

pytestmark = pytest.mark.ci

YES, NO = np.array(True), np.array(False)


def sample(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def ints(*numbers):
    return np.array(numbers, np.int64)


def count(number):
    return np.array(number, np.int64)


def subgraph(nodes, outputs, inputs=""):
    """`outputs` and `inputs` are names with spaces between them."""
    from onnx import helper

    declared = [[*map(helper.make_empty_tensor_value_info, x.split())] for x in (inputs, outputs)]
    return helper.make_graph(nodes, "subgraph", *declared)


def branch(condition, output, then, otherwise):
    """Each side is a list of nodes, whose last output is the result."""
    sides = [subgraph(nodes, nodes[-1].output[0]) for nodes in (then, otherwise)]
    return node("If", condition, output, then_branch=sides[0], else_branch=sides[1])


def loop(inputs, outputs, nodes, body_inputs, body_outputs):
    """The body's first two inputs and its first output are named, as in "i go x" and "go y"."""
    from onnx import TensorProto, helper

    body = subgraph(nodes, body_outputs, body_inputs)
    for declared, dtype in zip(body.input, [TensorProto.INT64, TensorProto.BOOL], strict=False):
        declared.type.CopyFrom(helper.make_tensor_type_proto(dtype, []))
    return node("Loop", inputs, outputs, body=body)


def squeeze_if_single(x, y):
    """As PyTorch exports `x.squeeze(-1)`. It reads the weights `last` and `one`."""
    return [
        node("Shape", x, f"{y}.length", start=-1),
        node("Equal", f"{y}.length one", f"{y}.is_single"),
        branch(
            f"{y}.is_single",
            y,
            [node("Squeeze", f"{x} last", f"{y}.squeezed")],
            [node("Identity", x, f"{y}.same")],
        ),
    ]


SQUEEZE_WEIGHTS = {"last": ints(-1), "one": ints(1)}


def test_branches_read_outer_values_and_sizes(check_against_runtime):
    inner = branch("b", "inner", [node("Neg", "x", "minus")], [node("MatMul", "x w", "product")])
    nodes = [
        node("Shape", "x", "shape"),
        branch("a", "chosen", [inner], [node("Concat", "x x", "twice", axis=0)]),
        branch("b", "ones", [node("Expand", "one shape", "wide")], [node("Exp", "x", "grown")]),
        node("Concat", "chosen ones", axis=0),
    ]
    calls = [
        {"a": a, "b": b, "x": sample(n, 3)} for a in (YES, NO) for b in (YES, NO) for n in (2, 5)
    ]
    weights = {"w": sample(3, 3), "one": np.float32(1)}
    model = model_of(nodes, calls[0], weights=weights, shapes={"x": ["n", 3]})
    check_against_runtime(model, *calls)


def test_a_branch_that_is_never_taken_may_hold_anything(s, path_of):
    nodes = [branch("flag", "y", [node("Neg", "x", "minus")], [node("Unheard", "x", "other")])]
    x = sample(3)
    known = s.import_model(path_of(model_of(nodes, {"x": x}, weights={"flag": YES})))
    np.testing.assert_array_equal(known(x=x)["y"], -x)
    with pytest.raises(ts.Unimplemented, match=r'"Unheard" \(once, at "other"\)$'):
        s.import_model(path_of(model_of(nodes, {"x": x, "flag": YES})))


def test_branches_may_differ_in_rank(check_against_runtime):
    # The first If's rank differs only through the one inside it.
    nodes = [
        branch("flag", "a", squeeze_if_single("x", "inner"), [node("Neg", "x", "minus")]),
        *squeeze_if_single("a", "b"),
        node("Shape", "b", "shape"),
        node("Softmax", "b", "weights"),
        node("Flatten", "weights", axis=1),
    ]
    shapes = [(2, 3, 4), (2, 3, 1), (2, 1, 1)]
    calls = [{"flag": flag, "x": sample(*shape)} for flag in (YES, NO) for shape in shapes]
    model = model_of(nodes, calls[0], ["y", "shape"], SQUEEZE_WEIGHTS, shapes={"x": [2, "m", "n"]})
    check_against_runtime(model, *calls, optimised=False)


def test_a_branch_whose_shapes_cannot_fit_fails_when_it_is_taken(s, path_of):
    nodes = [*squeeze_if_single("x", "matrix"), node("Transpose", "matrix", perm=[1, 0], name="t")]
    x = sample(2, 3, 1)
    model = model_of(nodes, {"x": x}, weights=SQUEEZE_WEIGHTS, shapes={"x": [2, 3, "n"]})
    imported = s.import_model(path_of(model))
    np.testing.assert_array_equal(imported(x=x)["y"], x[..., 0].T)
    with pytest.raises(ts.InvalidArgument, match='"Transpose" node "t"'):
        imported(x=sample(2, 3, 2))


def test_an_output_whose_rank_depends_on_a_branch_is_refused(s, path_of):
    nodes = squeeze_if_single("x", "y")
    model = model_of(nodes, {"x": sample(2)}, weights=SQUEEZE_WEIGHTS, shapes={"x": ["n"]})
    with pytest.raises(ts.Unimplemented, match=r'"If" node "y".* rank') as caught:
        s.import_model(path_of(model))
    assert caught.value.reason == "UNSUPPORTED"


def test_a_long_chain_of_branches_that_differ_in_rank_meets_a_limit(s, path_of):
    nodes = [each for nth in range(200) for each in squeeze_if_single("x", f"s{nth}")]
    model = model_of(
        [*nodes, node("Neg", "x")], {"x": sample(2)}, weights=SQUEEZE_WEIGHTS, shapes={"x": ["n"]}
    )
    with pytest.raises(ts.Error, match="nested past the limit of 64"):
        s.import_model(path_of(model))


@pytest.mark.parametrize("limits", ["n go", "n _", "_ go"])
def test_a_loop_ends_by_its_count_or_its_condition(check_against_runtime, limits):
    body = [
        node("Cast", "i", "number", to=1),
        node("Add", "total number", "shifted"),
        node("Add", "shifted x", "next"),
        node("Less", "i stop", "again"),
    ]
    nodes = [loop(f"{limits} x", "y all", body, "i on total", "again next shifted")]
    calls = [
        {"n": count(n), "stop": count(stop), "go": YES, "x": sample(2, 3)}
        for n, stop in [(1, 5), (4, 9), (9, 3), (600, 700)]
    ]
    check_against_runtime(model_of(nodes, calls[0], ["y", "all"]), *calls)


def test_a_loop_with_no_trips_gives_its_first_values_and_empty_outputs(s, path_of):
    body = [node("Neg", "value", "next")]
    nodes = [loop("n go x", "y all", body, "i on value", "on next next")]
    inputs = {"n": count(0), "go": YES, "x": sample(2, 3)}
    imported = s.import_model(path_of(model_of(nodes, inputs, ["y", "all"])))
    for change in [{}, {"n": count(-1)}, {"n": count(3), "go": NO}]:
        outputs = imported(**inputs | change)
        np.testing.assert_array_equal(outputs["y"], inputs["x"])
        assert outputs["all"].shape == (0, 2, 3)


def test_carried_values_may_grow_and_loops_may_nest(check_against_runtime):
    inner = [node("Concat", "rows x", "longer", axis=0), node("Identity", "on2", "again2")]
    outer = [
        loop("i on before", "after", inner, "j on2 rows", "again2 longer"),
        # It would be a constant if the first trip's shape were taken for granted.
        node("Size", "before", "size"),
        node("Identity", "on", "again"),
    ]
    nodes = [loop("n go x", "y sizes", outer, "i on before", "again after size")]
    calls = [{"n": count(n), "go": YES, "x": sample(1, 3)} for n in (1, 2, 6)]
    check_against_runtime(model_of(nodes, calls[0], ["y", "sizes"]), *calls)


@pytest.mark.parametrize("opset", [11, 21])
def test_a_scan_follows_its_axes_and_directions(check_against_runtime, opset):
    body = [node("Add", "total a", "sum"), node("Mul", "sum b", "next"), node("Neg", "a", "minus")]
    scan = node(
        "Scan",
        "first x z",
        "y sums negated",
        body=subgraph(body, "next sum minus", "total a b"),
        num_scan_inputs=2,
        scan_input_axes=[1, -1],
        scan_input_directions=[0, 1],
        scan_output_axes=[-1, 1],
        scan_output_directions=[1, 0],
    )
    calls = [{"first": sample(2, 3), "x": sample(2, n, 3), "z": sample(3, n)} for n in (4, 1)]
    for shapes, own in [({"x": [2, "n", 3], "z": [3, "m"]}, calls), ({}, calls[1:])]:
        model = model_of([scan], own[0], scan.output, opset=opset, shapes=shapes)
        check_against_runtime(model, *own)


@pytest.mark.parametrize("rows", [3, "n"])
@pytest.mark.parametrize(("axis", "new_axis"), [(0, 0), (-1, 0), (1, 1)])
def test_a_loop_appends_to_a_sequence(check_against_runtime, rows, axis, new_axis):
    """As in PyTorch's export of `repeat_interleave`."""
    from onnx import numpy_helper

    body = [
        node("SequenceAt", "all_repeats i", "repeats"),
        node("SequenceAt", "all_rows i", "row"),
        node("Concat", "repeats ones" if axis == 0 else "ones ones", "times", axis=0),
        node("Tile", "row times", "piece"),
        node("SequenceInsert", "before piece", "after"),
        node("Identity", "on", "again"),
    ]
    nodes = [
        node("Shape", "r", "shape"),
        node("ConstantOfShape", "shape", "lengths", value=numpy_helper.from_array(ints(1))),
        node("SplitToSequence", "r lengths", "all_repeats"),
        node("SplitToSequence", "x", "all_rows"),
        node("SequenceLength", "all_rows", "trips"),
        node("SequenceEmpty", "", "empty"),
        loop("trips go empty", "pieces", body, "i on before", "again after"),
        node("ConcatFromSequence", "pieces", axis=axis, new_axis=new_axis),
        node("SequenceLength", "pieces", "length"),
    ]
    calls = [{"x": sample(3, 2), "r": ints(2, 0, 3)}, {"x": sample(1, 2), "r": ints(4)}]
    shapes = {"x": [rows, 2], "r": [rows]}
    model = model_of(nodes, calls[0], ["y", "length"], {"ones": ints(1), "go": YES}, shapes=shapes)
    check_against_runtime(model, *calls[: 2 if rows == "n" else 1])


@pytest.mark.parametrize("columns", [5, "n"])
@pytest.mark.parametrize(
    ("lengths", "keepdims"), [(None, 0), (None, 1), (count(2), 1), (ints(1, 0, 4), 1)]
)
def test_a_tensor_is_split_to_a_sequence(check_against_runtime, columns, lengths, keepdims):
    weights = {"last": count(-1)} | ({} if lengths is None else {"lengths": lengths})
    split = "x" if lengths is None else "x lengths"
    nodes = [
        node("SplitToSequence", split, "parts", axis=-1, keepdims=keepdims),
        node("SequenceAt", "parts last", "y"),
        node("SequenceAt", "parts at", "picked"),
        node("SequenceLength", "parts", "length"),
        node("ConcatFromSequence", "parts", "joined", axis=keepdims, new_axis=1 - keepdims),
    ]
    calls = [{"x": sample(2, 5), "at": count(at)} for at in (0, 2, -3)]
    outputs = ["y", "picked", "length", "joined"]
    model = model_of(nodes, calls[0], outputs, weights, shapes={"x": [2, columns]})
    check_against_runtime(model, *calls)


def test_a_list_is_edited_and_passes_through_a_branch(check_against_runtime):
    nodes = [
        node("Neg", "x", "minus"),
        node("Exp", "x", "grown"),
        node("SequenceConstruct", "x minus", "two"),
        node("SequenceInsert", "two grown last", "three"),
        node("SequenceAt", "three at", "picked"),
        branch(
            "flag",
            "chosen",
            [node("SequenceErase", "three", "shorter")],
            [node("Identity", "three", "same")],
        ),
        node("ConcatFromSequence", "chosen", axis=0),
    ]
    calls = [{"x": sample(2), "at": count(at), "flag": flag} for at, flag in [(1, YES), (2, NO)]]
    check_against_runtime(model_of(nodes, calls[0], ["y", "picked"], {"last": count(-1)}), *calls)


def test_a_sequence_that_cannot_be_resolved_is_refused_by_name(s, path_of):
    body = [node("SequenceAt", "before i", "read"), node("SequenceInsert", "before read", "after")]
    nodes = [
        node("SequenceConstruct", "x", "first"),
        loop("n _ first", "last", body, "i on before", "on after"),
        node("ConcatFromSequence", "last", axis=0),
    ]
    with pytest.raises(ts.Unimplemented, match=r'"SequenceAt" \(once, at "read"\)'):
        s.import_model(path_of(model_of(nodes, {"x": sample(2), "n": count(2)})))


def test_a_model_with_a_loop_is_called_timed_and_planned(alone, path_of):
    inputs = {"n": count(300), "x": np.ones(2, np.float32)}
    adding = loop("n _ x", "y", [node("Add", "a x", "b")], "i on a", "on b")
    share(alone, path_of(model_of([adding], inputs)))
    calling = [step("call", "y", program="shared/m", arguments={"n": "n", "x": "x"})]
    for fields in [{}, {"time_steps": True}]:
        np.testing.assert_array_equal(alone.fetch(calling, inputs, **fields)[0], [301, 301])
    timed = alone.run(inputs=inputs, program="shared/m", time_steps=True)
    assert any(time.ToNanoseconds() > 0 for time in timed.step_times)
    planned = alone.run(inputs=inputs, program="shared/m", dry_run=True)
    assert (planned.is_partial, planned.unknown_values) == (True, ["y"])


def share(caller, path):
    with ts.connect(caller.server.address) as client, client.session() as session:
        session.import_model(path, name="shared/m")


def start_endless_loop(caller, path_of, timeout=None):
    """Its body is empty."""
    x = sample(2)
    share(caller, path_of(model_of([loop("_ _ x", "y", [], "i on a", "on a")], {"x": x})))
    request = service_pb2.RunRequest(program="shared/m", inputs={"x": encode(x)})
    return caller.stub.Run.future(request, timeout=timeout)


def test_an_endless_loop_stops_at_the_deadline(alone, path_of):
    error = start_endless_loop(alone, path_of, timeout=0.5).exception()
    assert error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    eventually(lambda: is_idle(alone.server))


def test_an_endless_loop_lets_other_calls_through_and_stops_when_cancelled(start, path_of):
    caller = start("--threads=1")
    running = start_endless_loop(caller, path_of)
    eventually(lambda: not is_idle(caller.server))
    [y] = Caller(caller.channel).fetch([step("negative", "y", input="x")], {"x": np.float32(1)})
    assert y == -1
    assert running.cancel()
    eventually(lambda: is_idle(caller.server))


def test_an_endless_loop_stops_at_the_limit_on_time(start, path_of):
    running = start_endless_loop(start("--max-run-time=300ms"), path_of)
    with refused("RUN_TIME_LIMIT", "DEADLINE_EXCEEDED"):
        running.result(PATIENCE)


@pytest.mark.parametrize(
    "growing",
    [
        lambda: loop("_ _ x", "y", [node("Concat", "a a", "b", axis=0)], "i on a", "on b"),
        lambda: loop("_ _ x", "last y", [node("Neg", "a", "b")], "i on a", "on b b"),
    ],
    ids=["carried", "gathered"],
)
def test_a_growing_loop_stops_at_the_memory_limit(start, path_of, growing):
    caller = start("--memory-limit=128MiB")
    x = sample(1 << 12)
    share(caller, path_of(model_of([growing()], {"x": x})))
    with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
        caller.run(inputs={"x": x}, program="shared/m")
    eventually(lambda: server_bytes(caller) < MIB)
    assert caller.server.memory("VmHWM") < (128 + 64) * MIB
