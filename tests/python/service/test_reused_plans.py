"""A stored program's last plan is used again, and nothing but speed shows it."""

import concurrent.futures
import random

import numpy as np
import pytest
from service.observing import MIB, server_bytes, session_bytes
from wire import encode, refused, step

STEPS = [
    step("multiply", "scaled", a="x", b="w"),
    step("add", "y", a="scaled", b="x"),
    step("transpose", "turned", input="x"),
]


def register(caller, name="p"):
    fields = dict(parameters=["x"], steps=STEPS, results=["y", "turned"])
    caller.call("RegisterProgram", name=name, **fields)


@pytest.fixture
def session(session):
    register(session)
    session.upload("w", np.float32(2))
    return session


def spelled_out(array, field):
    tensor = encode(array)
    tensor.ClearField("data")
    getattr(tensor, field).extend(int(value) for value in array.flat)
    return tensor


def test_runs_that_differ_in_one_thing_each_give_what_the_steps_give(session):
    draw, values = random.Random(0), np.random.default_rng(0)
    choices = {
        "dtype": ["f4", "i4", "f8"],
        "shape": [(2, 2), (4, 1), (3, 2)],
        "form": ["data", "values", "int_values", "argument", "transposed", "offset"],
        "weight": [(), (1, 1), (2, 1, 1)],
        "fetch": [["y"], ["turned"], ["y", "turned"], ["y", "w"], ["x"]],
        "keep": [{}, {"y": "kept"}, {"turned": "kept"}],
        "as_values": [False, True],
    }
    case = {name: options[0] for name, options in choices.items()}
    for name in draw.choices(list(choices), k=400):
        case[name] = draw.choice(choices[name])
        x, w = (values.integers(9, size=case[k]).astype(case["dtype"]) for k in ("shape", "weight"))
        session.upload("w", w)
        given = {"arguments": {"x": "resident"}}
        match case["form"]:
            case "data":
                given = {"inputs": {"x": x}}
            case "values" | "int_values" as field:
                given = {"inputs": {"x": spelled_out(x, field)}}
            case "argument":
                session.upload("resident", x)
            case "transposed":
                session.upload("resident", x.T)
                session.call("Transpose", name="resident", input="resident")
            case "offset":
                session.upload("resident", np.concatenate([x + 1, x]))
                half = step("slice", "half", input="resident", ranges=[dict(start=len(x))])
                session.run([half], keep={"half": "resident"})
        fields = given | {name: case[name] for name in ("fetch", "keep", "as_values")}
        answers = []
        for how in ({"program": "p"}, {"steps": STEPS}):
            outputs = session.run(**how, **fields).outputs
            kept = session.download("kept").tobytes() if case["keep"] else None
            answers.append((dict(outputs), kept))
        assert answers[0] == answers[1], case


def test_a_run_like_the_last_is_still_checked(session):
    integers = np.ones((2, 2), np.int8)
    session.upload("w", np.int8(2))
    x = spelled_out(integers, "int_values")
    session.run(inputs={"x": x}, program="p")
    with refused("FETCH_TOO_LARGE"):
        session.run(inputs={"x": x}, program="p", max_fetch_bytes=1)
    assert len(session.run(inputs={"x": x}, program="p", time_steps=True).step_times) == len(STEPS)
    assert not session.run(inputs={"x": x}, program="p", dry_run=True).outputs["y"].data
    x.int_values[0] = 1000
    with refused("INVALID_DATA", naming="cannot hold 1000"):
        session.run(inputs={"x": x}, program="p")


def test_the_plan_keeps_no_tensor_alive(session):
    before = session_bytes(session)
    session.upload("resident", np.ones((MIB, 1), np.float32))
    session.run(program="p", arguments={"x": "resident"}, keep={"y": "kept"})
    session.call("Release", names=["resident", "kept"])
    assert session_bytes(session) == before


def test_whoever_has_the_name_pays_for_a_result(alone):
    with alone.session() as session:
        register(session)
        session.upload("w", np.float32(2))
        x = np.ones((MIB, 1), np.float32)
        for name, paid in [("kept", 4), ("shared/kept", 0), ("kept", 4)]:
            session.run(inputs={"x": x}, program="p", keep={"y": name})
            assert (session_bytes(session) // MIB, server_bytes(alone) // MIB) == (paid, 4)
            session.call("Release", names=[name])


def test_callers_at_once_each_get_their_own_answer(session):
    def call(nth):
        x = np.full((1 + nth // 4 % 2, 2), nth, np.float32)
        [y] = session.fetch([], {"x": x}, ["y"], program="p")
        np.testing.assert_array_equal(y, 3 * x, strict=True)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(call, range(400)))
