"""Programs that call stored programs."""

import concurrent.futures

import numpy as np
import pytest
from service.observing import MIB, session_bytes
from wire import refused, step

X = np.float32([1, 2])


def call(program, outputs="y", **fields):
    return step("call", outputs, program=program, **({"arguments": {"x": "x"}} | fields))


def store(caller, name, *steps, results=("y",)):
    caller.call("RegisterProgram", name=name, parameters=["x"], steps=steps, results=results)


def answer(caller, program):
    return caller.fetch([], {"x": X}, ["y"], program=program)[0].tolist()


def test_each_run_calls_the_callee_and_reads_its_tensors_as_they_are_then(session):
    store(session, "outer", call("inner", "half"), step("add", "y", a="half", b="x"))
    with refused("NAME_NOT_FOUND", "NOT_FOUND", naming='step 0 (call): "inner" is not bound'):
        answer(session, "outer")
    store(session, "inner", step("multiply", "y", a="x", b="w"))
    for weight in (2, 3):
        session.upload("w", np.float32(weight))
        assert answer(session, "outer") == (X * weight + X).tolist()
    store(session, "inner", step("negative", "y", input="x"))
    assert answer(session, "outer") == [0, 0]
    session.upload("inner", X)
    with refused("WRONG_KIND", naming='"inner" is a tensor'):
        answer(session, "outer")


def test_a_callee_sees_none_of_its_callers_values(session):
    store(session, "inner", step("multiply", "y", a="x", b="w"))
    session.upload("w", np.float32(10))
    [y] = session.fetch([call("inner")], {"x": X, "w": np.float32(-1)})
    assert y.tolist() == [10, 20]


def test_results_are_taken_in_order_or_by_name(session):
    steps = [step("negative", "a", input="x"), step("add", "b", a="x", b="x")]
    store(session, "two", *steps, results=["b", "a"])
    both = session.fetch([call("two", ["first", "second"])], {"x": X})
    assert [each.tolist() for each in both] == [[2, 4], [-1, -2]]
    assert session.fetch([call("two", results=["a"])], {"x": X})[0].tolist() == [-1, -2]
    for wrong, naming in [
        (call("two"), "has 2 results"),
        (call("two", results=["c"]), 'no result "c"'),
        (call("two", results=["a"], arguments={}), 'the parameter "x"'),
        (call("two", results=["a"], arguments={"x": "x", "z": "x"}), 'no parameter "z"'),
    ]:
        with refused("INVALID_PROGRAM", naming=naming):
            session.fetch([wrong], {"x": X})


def test_an_error_in_a_callee_gives_the_path_to_its_step(session):
    store(session, "inner", step("exp", "t", input="x"), step("transpose", "y", input="t"))
    store(session, "outer", call("inner"))
    with refused("INVALID_SHAPE", naming='step 0 (call): in "inner": step 1 (transpose): input is'):
        answer(session, "outer")


def test_a_cycle_is_refused_when_it_would_close(session):
    with refused("INVALID_PROGRAM", naming='"a" would call itself'):
        store(session, "a", call("a"))
    store(session, "a", call("b"))
    store(session, "b", call("c"))
    with refused("INVALID_PROGRAM", naming='"c" would call itself'):
        store(session, "c", call("a"))


def test_a_shared_program_calls_only_shared_ones(session):
    with refused("INVALID_PROGRAM", naming='not "inner"'):
        store(session, "shared/calls-private", call("inner"))


def test_calls_that_double_at_each_level_are_refused_and_hold_nothing(session):
    store(session, "0", step("exp", "y", input="x"))
    for level in range(1, 30):
        below = str(level - 1)
        store(session, str(level), call(below, "x"), call(below))
    held = session_bytes(session)
    with refused("LIMIT_EXCEEDED", naming="counting each call"):
        answer(session, "29")
    assert session_bytes(session) == held


def test_a_size_gives_what_a_tensor_of_it_gives(session):
    store(session, "inverse", step("pow", "y", a="x", b_int_value=-1))
    [direct] = session.fetch([], {"x": np.int64(2)}, ["y"], program="inverse")
    [called] = session.fetch([step("size_of", "x", input="x"), call("inverse")], {"x": X})
    np.testing.assert_array_equal(called, direct, strict=True)


def test_a_call_that_no_result_needs_must_find_its_callee_since_that_may_write(session):
    store(session, "outer", call("inner", "unused"), step("negative", "y", input="x"))
    with refused("NAME_NOT_FOUND", "NOT_FOUND", naming='"inner" is not bound'):
        answer(session, "outer")
    store(session, "inner", step("abs", "y", input="x"))
    assert answer(session, "outer") == [-1, -2]
    assert len(session.run(inputs={"x": X}, program="outer", time_steps=True).step_times) == 2


def test_what_a_caller_keeps_alive_of_a_released_callee_is_charged_and_gives_way(alone):
    unused = step("create", "unused", dtype="u8", shape=[3 * MIB], data=bytes(3 * MIB))
    with alone.session(memory_limit_bytes=16 * MIB) as session:
        store(session, "inner", unused, step("create", "y", dtype="u8", data=b"\7"))
        store(session, "outer", call("inner"))
        assert answer(session, "outer") == 7
        session.call("Release", names=["inner"])
        assert session_bytes(session) > 3 * MIB
        session.call("Create", name="large", dtype="DTYPE_U8", shape=[15 * MIB], fill=0)


def test_copies_of_a_wide_callee_are_refused_before_they_are_made(alone):
    with alone.session(memory_limit_bytes=64 * MIB) as session:
        store(session, "wide", step("concat", "y", inputs=["x"] * 15_000))
        store(session, "outer", *[call("wide", "x")] * 1800, results=["x"])
        with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED") as caught:
            session.run(inputs={"x": X}, program="outer")
        assert int(caught.value.details().split()[0]) > 1024 * MIB


def test_a_call_has_one_time_and_may_have_stages(session):
    store(session, "inner", step("nonzero", "y", input="x"))
    store(session, "outer", step("subtract", "x", a="x", b_value=1), call("inner"))
    assert answer(session, "outer") == [[1]]
    times = session.run(inputs={"x": X}, program="outer", time_steps=True).step_times
    assert [time.ToNanoseconds() > 0 for time in times] == [True, True]


@pytest.mark.parametrize("is_stored", [False, True])
def test_an_update_through_a_callee_is_not_lost(session, is_stored):
    session.upload("total", np.zeros(1 << 16, np.float32))
    store(session, "inner", step("add", "y", a="total", b="x"))
    store(session, "outer", call("inner"))
    how = {"program": "outer"} if is_stored else {"steps": [call("inner")]}

    def add_one(_):
        session.run(inputs={"x": np.float32(1)}, keep={"y": "total"}, **how)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(add_one, range(60)))
    assert (session.download("total") == 60).all()
