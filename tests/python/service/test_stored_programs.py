"""A stored program takes parameters, and looks its free names up at each run."""

import numpy as np
import pytest
from service.observing import names
from wire import decode, refused, step

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def register(caller, name="scale", weight="w"):
    steps = [step("multiply", "y", a="x", b=weight), step("sum", "total", input="y")]
    fields = {"name": name, "parameters": ["x"], "steps": steps, "results": ["y", "total"]}
    return caller.call("RegisterProgram", **fields).program, steps


def scaled(caller, x, program="scale"):
    return caller.fetch([], {"x": x}, ["y"], program=program)[0]


@pytest.fixture
def session(session):
    register(session)
    session.upload("w", np.float32(2))
    return session


def test_get_program_gives_back_what_was_stored(session):
    handle, steps = register(session, name="")
    assert (handle.parameters, handle.results, handle.step_count) == (["x"], ["y", "total"], 2)
    stored = session.call("GetProgram", name=handle.name)
    assert (stored.program, list(stored.steps)) == (handle, steps)


def test_all_results_are_fetched_unless_the_call_chooses(session):
    outputs = session.run(inputs={"x": X}, program="scale").outputs
    assert set(outputs) == {"y", "total"}
    assert decode(outputs["total"]) == 30
    answer = session.run(inputs={"x": X}, program="scale", keep={"y": "kept"})
    assert not answer.outputs
    np.testing.assert_array_equal(session.download("kept"), 2 * X)


@pytest.mark.parametrize("shape", [(), (5,), (0, 3), (2, 3, 4)])
def test_shapes_may_differ_each_run(session, shape):
    for x in (X, np.ones(shape, np.float32), X):
        np.testing.assert_array_equal(scaled(session, x), 2 * x, strict=True)


def test_arguments_pass_names_as_parameters(session):
    session.upload("resident", X)
    [y] = session.fetch([], names=["y"], program="scale", arguments={"x": "resident"})
    np.testing.assert_array_equal(y, 2 * X)


def test_free_names_are_looked_up_at_each_run(session):
    np.testing.assert_array_equal(scaled(session, X), 2 * X)
    session.upload("w", np.float32([1, 0, -1]))
    np.testing.assert_array_equal(scaled(session, X), X * [1, 0, -1])
    session.call("Release", names=["w"])
    with refused("NAME_NOT_FOUND", "NOT_FOUND"):
        scaled(session, X)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"inputs": {"x": X, "extra": X}},
        {"inputs": {"x": X, "w": X}},
        {"inputs": {"x": X}, "arguments": {"x": "w"}},
    ],
    ids=["missing", "unknown", "a free name", "twice"],
)
def test_parameters_must_match(session, fields):
    with refused("INVALID_PROGRAM"):
        session.run(program="scale", **fields)


def test_a_call_has_steps_or_a_program_but_not_both(session):
    with refused("INVALID_REQUEST"):
        session.run([step("abs", "z", input="x")], {"x": X}, program="scale")


def test_only_results_are_in_sight_after_a_program(session):
    steps = [step("abs", "inner", input="x"), step("negative", "y", input="inner")]
    session.call("RegisterProgram", name="p", parameters=["x"], steps=steps, results=["y"])
    with refused("NAME_NOT_FOUND", "NOT_FOUND", naming="inner"):
        session.run(inputs={"x": X}, program="p", fetch=["inner"])


@pytest.mark.parametrize(
    "fields",
    [
        {"parameters": ["x"]},
        {"parameters": ["x", "x"], "results": ["x"]},
        {"parameters": ["x"], "steps": [{"outputs": ["y"]}], "results": ["y"]},
    ],
    ids=["no results", "a parameter twice", "no op"],
)
def test_a_malformed_program_is_not_stored(session, fields):
    with refused("INVALID_PROGRAM"):
        session.call("RegisterProgram", name="broken", **fields)
    assert names(session, "broken") == {}


def test_programs_and_tensors_share_names_but_not_roles(session):
    for call in (
        lambda: session.call("GetTensor", name="scale"),
        lambda: session.download("scale"),
        lambda: session.fetch([step("abs", "y", input="scale")]),
        lambda: session.call("GetProgram", name="w"),
        lambda: session.run(program="w"),
    ):
        with refused("WRONG_KIND"):
            call()
    session.upload("scale", X)
    np.testing.assert_array_equal(session.download("scale"), X)


def test_a_shared_program_runs_for_everyone(alone):
    with alone.session() as author:
        register(author, "shared/scale", weight="shared/w")
        author.upload("shared/w", np.float32(3))
    np.testing.assert_array_equal(scaled(alone, X, "shared/scale"), 3 * X)
    with alone.session() as session:
        session.upload("mine", X)
        [y] = session.fetch([], names=["y"], program="shared/scale", arguments={"x": "mine"})
    np.testing.assert_array_equal(y, 3 * X)


def test_a_shared_program_may_name_only_shared(alone):
    with alone.session() as session:
        session.upload("private", X)
        with refused("INVALID_PROGRAM", naming="private"):
            register(session, "shared/scale", weight="private")
    assert names(alone) == {}
