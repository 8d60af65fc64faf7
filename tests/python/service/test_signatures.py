"""What a program declares: its parameters' types, and its steps' labels."""

import numpy as np
import pytest
from wire import dtype_code, refused, step


def tensor_type(dtype, *shape):
    axes = [{"name": axis} if isinstance(axis, str) else {"value": axis} for axis in shape]
    return {"dtype": dtype_code(dtype), "shape": axes}


TYPES = {"ids": tensor_type("i64", "batch", None), "mask": tensor_type("f32", "batch", 2)}
STEPS = [step("create", "y", dtype="f32", dynamic_shape=[{"name": "batch"}, {"value": 2}], fill=1)]
FITTING = {"ids": np.zeros((3, 5), np.int64), "mask": np.zeros((3, 2), np.float32)}


@pytest.fixture(params=["stored", "steps", "called"])
def how(request, session):
    """The fields of a run of the typed program."""
    fields = dict(parameters=list(TYPES), parameter_types=TYPES, steps=STEPS, results=["y"])
    session.call("RegisterProgram", name="p", **fields)
    call = step("call", "y", program="p", arguments={name: name for name in TYPES})
    return {
        "stored": dict(steps=[], program="p"),
        "steps": dict(steps=STEPS, parameter_types=TYPES),
        "called": dict(steps=[call]),
    }[request.param]


def test_a_named_size_is_a_size_in_the_steps(session, how):
    [y] = session.fetch(inputs=FITTING, names=["y"], **how)
    np.testing.assert_array_equal(y, np.ones((3, 2), np.float32), strict=True)


@pytest.mark.parametrize(
    ("name", "value", "reason", "naming"),
    [
        ("ids", np.zeros((3, 5), np.int32), "INVALID_DTYPE", "takes i64[batch,?], not i32[3,5]"),
        ("ids", np.zeros(3, np.int64), "INVALID_SHAPE", "takes i64[batch,?], not i64[3]"),
        ("mask", np.zeros((3, 4), np.float32), "INVALID_SHAPE", "takes f32[batch,2], not"),
        ("mask", np.zeros((4, 2), np.float32), "INVALID_SHAPE", 'batch is 3 in "ids"'),
    ],
)
def test_a_call_that_does_not_fit_names_the_parameter(session, how, name, value, reason, naming):
    session.fetch(inputs=FITTING, names=["y"], **how)
    with refused(reason, naming=naming) as caught:
        session.run(inputs=FITTING | {name: value}, keep={"y": "kept"}, **how)
    assert f'the parameter "{name}"' in caught.value.details()
    assert not session.call("List").tensors


def test_a_program_comes_back_with_its_types_and_labels(session):
    steps = [step("exp", "y", input="ids")]
    steps[0].label = "model.py:7"
    fields = dict(parameters=list(TYPES), parameter_types=TYPES, steps=steps, results=["y"])
    handle = session.call("RegisterProgram", name="p", **fields).program
    assert handle.parameter_types["mask"].shape[0].name == "batch"
    stored = session.call("GetProgram", name="p")
    assert (stored.program, list(stored.steps)) == (handle, steps)
    with refused("INVALID_DTYPE", naming='step 0 (exp) at "model.py:7": input is i64[3,5]'):
        session.run(inputs=FITTING, program="p")


def test_a_label_has_a_limit(session):
    long = step("exp", "y", input="x")
    long.label = "x" * 1025
    with refused("LIMIT_EXCEEDED", naming="label of step 0"):
        session.run([long], {"x": np.float32(1)})


def test_a_response_says_which_version_of_the_program_answered(session):
    for fill in (1, 2):
        steps = [step("create", "y", dtype="f32", fill=fill)]
        handle = session.call("RegisterProgram", name="p", steps=steps, results=["y"]).program
        assert session.run(program="p").program_version == handle.version
        assert session.run(program="p", dry_run=True).program_version == handle.version
    assert session.run(steps, fetch=["y"]).program_version == 0


def test_blocks_may_be_declared_along_either_axis(session):
    fields = dict(parameters=["w"], parameter_types={"w": tensor_type("q8_0", 64, 5)})
    steps = [step("to_dtype", "y", input="w", dtype="f32")]
    session.call("RegisterProgram", name="p", steps=steps, results=["y"], **fields)
    session.call("Create", name="w", dtype="DTYPE_Q8_0", shape=[5, 64], fill=0)
    session.call("Transpose", name="w", input="w")
    assert session.run(program="p", arguments={"w": "w"}).outputs["y"].shape == [64, 5]


def ones(name, size):
    return step("create", name, dtype="f32", shape=[size], fill=1)


NEVER_RUNS = {
    "missing operand": ([step("matmul", "y", a="x")], {}, "INVALID_PROGRAM", "operand is missing"),
    "too few outputs": ([step("top_k", "y", input="x", k=1)], {}, "INVALID_PROGRAM", "2 results"),
    "no mode": ([step("resize", "y", input="x", size=[2])], {}, "INVALID_ATTRIBUTE", "`mode`"),
    "zero step": (
        [step("slice", "y", input="x", ranges=[{"step": 0}])],
        {},
        "INVALID_ATTRIBUTE",
        "step must not be 0",
    ),
    "an axis twice": (
        [step("transpose", "y", input="x", axes=[0, 0])],
        {},
        "INVALID_ATTRIBUTE",
        "given twice",
    ),
    "two open sizes": (
        [step("reshape", "y", input="x", shape=[-1, -1])],
        {},
        "INVALID_SHAPE",
        "-1",
    ),
    "fixed and dynamic": (
        [step("reshape", "y", input="x", shape=[1], dynamic_shape=[{"value": 1}])],
        {},
        "INVALID_ATTRIBUTE",
        "not both",
    ),
    "constants that clash": (
        [ones("a", 2), ones("b", 3), step("add", "y", a="a", b="b")],
        {},
        "INVALID_SHAPE",
        "step 2 (add)",
    ),
    "a type that no step takes": (
        [step("exp", "y", input="x")],
        {"x": tensor_type("i64", 4)},
        "INVALID_DTYPE",
        "step 0 (exp)",
    ),
    "a type for no parameter": ([], {"z": tensor_type("f32")}, "INVALID_PROGRAM", '"z"'),
    "a size named as a parameter": ([], {"x": tensor_type("f32", "x")}, "INVALID_PROGRAM", "both"),
    "a negative length": ([], {"x": tensor_type("f32", -1)}, "INVALID_SHAPE", 'type of "x"'),
}


@pytest.mark.parametrize("case", NEVER_RUNS)
def test_a_program_that_could_never_run_is_not_stored(session, case):
    steps, types, reason, naming = NEVER_RUNS[case]
    fields = dict(parameters=["x"], parameter_types=types, steps=steps, results=["y"])
    with refused(reason, naming=naming):
        session.call("RegisterProgram", name="p", **fields)
    assert not session.call("List").programs
