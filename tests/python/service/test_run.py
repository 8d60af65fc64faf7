"""What Run takes and gives: values, devices, one-step calls, dry runs and the planned peak."""

import numpy as np
import pytest
from service.in_flight import LONG_MATMUL
from service.observing import KIB, MIB, names, session_bytes
from tenside.v1 import step_pb2, tensor_pb2
from wire import dtype_code, raw, refused, step

X = np.arange(6, dtype=np.float32).reshape(2, 3)
SIZE = 4 * MIB


def typed(dtype, shape, **content):
    return tensor_pb2.TensorData(dtype=dtype_code(dtype), shape=shape, **content)


def test_as_values_answers_with_the_form_that_fits_the_dtype(caller):
    inputs = {
        "float": typed("f16", [2], int_values=[1, -2]),
        "integer": typed("i64", [2], int_values=[2**63 - 1, -(2**63)]),
        "whole": typed("u8", [2], values=[0, 255]),
        "bool": raw("bool", [2], [0, 7]),
    }
    outputs = caller.run(inputs=inputs, fetch=list(inputs), as_values=True).outputs
    assert outputs["float"] == typed("f16", [2], values=[1, -2])
    assert outputs["integer"] == inputs["integer"]
    assert outputs["whole"] == typed("u8", [2], int_values=[0, 255])
    assert outputs["bool"] == typed("bool", [2], int_values=[0, 1])


@pytest.mark.parametrize(
    "tensor",
    [
        typed("i32", [1], values=[0.5]),
        typed("i32", [1], values=[float("nan")]),
        typed("i64", [1], values=[2.0**63]),
        typed("u8", [1], int_values=[256]),
        typed("u64", [1], int_values=[-1]),
        typed("f32", [2], values=[1]),
        typed("f32", [2], values=[1, 2, 3]),
        typed("f32", [2], data=bytes(7)),
        typed("f32", [2]),
        typed("f32", [1], values=[1], data=bytes(4)),
    ],
)
def test_contents_that_do_not_fit_are_refused_never_rounded(caller, tensor):
    with refused("INVALID_DATA"):
        caller.run(inputs={"x": tensor}, fetch=["x"])


def test_a_fill_has_an_exact_integer_form(session):
    session.call("Create", name="x", dtype="DTYPE_I64", shape=[2], int_fill=2**53 + 1)
    assert session.download("x").tolist() == [2**53 + 1] * 2
    with refused("INVALID_DATA"):
        session.call("Create", dtype="DTYPE_I64", fill=1.5)


@pytest.mark.parametrize(
    "broken",
    [
        step_pb2.Step(outputs=["y"]),
        step("negative", "y"),
        step("negative", [], input="x"),
        step("negative", ["y", "z"], input="x"),
        step("top_k", "y", input="x", k=1),
    ],
)
def test_a_malformed_step_is_refused(caller, broken):
    with refused("INVALID_PROGRAM", naming="step 0"):
        caller.run([broken], {"x": X})


def test_a_step_cannot_use_a_later_steps_output(caller):
    with refused("NAME_NOT_FOUND", "NOT_FOUND", naming="later"):
        caller.run([step("abs", "y", input="later"), step("abs", "later", input="x")], {"x": X})


def test_tensors_go_to_the_calls_device(session):
    assert session.run(inputs={"x": X}, keep={"x": "x"}, device="cpu").tensors["x"].device == "cpu"
    for call in (
        lambda: session.run(inputs={"x": X}, fetch=["x"], device="abacus:0"),
        lambda: session.call("Create", dtype="DTYPE_F32", fill=1, device="abacus:0"),
        lambda: session.upload("x", X, device="abacus:0"),
        lambda: session.fetch([step("to_device", "y", input="x", device="abacus:0")]),
    ):
        with refused("INVALID_DEVICE", naming="abacus:0"):
            call()


@pytest.mark.parametrize(
    ("method", "fields", "expected"),
    [
        ("View", {"reshape": {"shape": [3, -1]}}, X.reshape(3, 2)),
        ("View", {"slice": {"ranges": [{"axis": -1, "step": -2}]}}, X[:, ::-2]),
        ("View", {"broadcast_to": {"shape": [2, 2, 3]}}, np.stack([X, X])),
        ("View", {"as_strided": {"shape": [2], "strides": [3], "offset": 1}}, X[:, 1]),
        ("Transpose", {}, X.T),
        ("Transpose", {"axes": [0, 1]}, X),
        ("ToDtype", {"dtype": "DTYPE_I8"}, X.astype(np.int8)),
    ],
)
def test_a_one_step_call_binds_its_result(session, method, fields, expected):
    session.upload("x", X)
    handle = session.call(method, input="x", **fields).tensor
    np.testing.assert_array_equal(session.download(handle.name), expected, strict=True)


def test_the_matmul_call_takes_the_ops_attributes(session):
    session.upload("a", X.T)
    session.upload("b", X)
    session.upload("bias", np.float32([10, 20]))
    fields = {"transpose_a": True, "transpose_b": True, "bias": "bias", "dtype": "DTYPE_F16"}
    session.call("MatMul", name="y", a="a", b="b", **fields)
    expected = (X @ X.T + [10, 20]).astype(np.float16)
    np.testing.assert_array_equal(session.download("y"), expected, strict=True)


def test_a_view_call_needs_a_view(session):
    session.upload("x", X)
    with refused("INVALID_REQUEST"):
        session.call("View", input="x")


def test_a_dry_run_gives_types_and_binds_and_releases_nothing(session):
    session.upload("x", X)
    before, used = names(session), session_bytes(session)
    steps = [step("matmul", "y", a="x", b="x", transpose_b=True), step("transpose", "t", input="x")]
    answer = session.run(steps, fetch=["y"], keep={"t": "t"}, release=["x"], dry_run=True)
    assert answer.outputs["y"] == typed("f32", [2, 2])
    kept = answer.tensors["t"]
    assert (kept.version, kept.shape, kept.strides) == (0, [3, 2], [1, 3])
    assert (names(session), session_bytes(session)) == (before, used)


def test_a_dry_run_checks_but_does_not_run(caller, session):
    assert session.run(LONG_MATMUL, keep={"product": ""}, dry_run=True).peak_bytes >= 64 * MIB
    with refused("INVALID_SHAPE"):
        caller.run([step("matmul", "y", a="x", b="x")], {"x": X}, fetch=["y"], dry_run=True)


def ones(name):
    return step("create", name, dtype="f32", shape=[SIZE // 4], fill=1)


def add(output, a, b):
    return step("add", output, a=a, b=b)


# Each program ends in `y`, and at its best holds so many tensors of SIZE bytes at one time.
PEAKS = {
    "views are free": ([ones("x"), step("reshape", "y", input="x", shape=[2, -1])], 1),
    "resident operands are free": ([add("y", "resident", "resident")], 1),
    "elementwise steps work in place": (
        [ones("y"), *[step("tanh", "y", input="y"), add("y", "resident", "y")] * 10],
        1,
    ),
    "a value that is used later is not overwritten": (
        [ones("x"), step("exp", "e", input="x"), step("sum", "s", input="e"), add("y", "x", "s")],
        2,
    ),
    "what passes between elementwise steps is free": (
        [ones("x"), step("exp", "e", input="x"), add("y", "x", "e")],
        1,
    ),
    "temporaries die at their last use": (
        [ones("y"), *[step("pad", "y", input="y", borders=[{"before": 1}])] * 20],
        2,
    ),
    "values that are alive together add up": (
        [*map(ones, "abc"), step("concat", "y", inputs=list("abc"))],
        6,
    ),
}


@pytest.mark.parametrize(("steps", "tensors"), PEAKS.values(), ids=PEAKS)
def test_the_peak_is_what_the_program_needs_and_enough_to_run_it(alone, steps, tensors):
    alone.upload("shared/resident", np.ones(SIZE // 4, np.float32))
    request = {"steps": steps, "arguments": {"resident": "shared/resident"}, "keep": {"y": "y"}}
    with alone.session() as session:
        peak = session.run(**request, dry_run=True).peak_bytes
    assert tensors * SIZE <= peak < (tensors + 0.25) * SIZE
    with alone.session(memory_limit_bytes=peak + 64 * KIB) as session:
        session.run(**request)
    with (
        alone.session(memory_limit_bytes=peak - 1) as session,
        refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"),
    ):
        session.run(**request)


def test_in_place_steps_spare_what_is_still_wanted(session):
    x = np.linspace(1, 2, 100_000, dtype=np.float32)
    session.upload("named", x)
    steps = [
        step("negative", "fetched", input="named"),
        step("negative", "viewed", input="fetched"),
        step("slice", "reversed", input="viewed", ranges=[{"step": -1}]),
        add("y", "viewed", "reversed"),
    ]
    fetched, y = session.fetch(steps, names=["fetched", "y"])
    np.testing.assert_array_equal(fetched, -x)
    np.testing.assert_array_equal(y, x + x[::-1])
    np.testing.assert_array_equal(session.download("named"), x)
