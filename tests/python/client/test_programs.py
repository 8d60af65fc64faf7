"""Tracing functions into stored programs, and calling them."""

import gc
import json
import math
import subprocess
import time

import numpy as np
import pytest
import tenside as ts
from client.checks import assert_same, normal, refused
from serving import BINARY, serve


def test_one_program_serves_any_shape_and_dtype_in_one_call(s, runs):
    centre = s.program(lambda x: x - ts.mean(x, axis=-1, keepdims=True))
    for array in (normal(3), normal(2, 5, 7), np.float64([[1, 3]])):
        assert_same(centre(array), array - array.mean(-1, keepdims=True))
    assert len(runs) == 3


def test_results_come_packed_and_named_as_the_function_returned_them(s):
    a = normal(4)
    one, pair = s.program(lambda x: (x,)), s.program(lambda x: (-x, x))
    named, best = s.program(lambda x: {"z": x, "a": -x}), s.program(lambda x: ts.top_k(x, 1))
    assert_same([one(a), pair(a), best(a).indices], [(a,), (-a, a), a.argmax(keepdims=True)])
    assert list(named(a)) == ["z", "a"] and named(a)["a"].flags.writeable
    assert [p.results for p in (pair, named)] == [("result0", "result1"), ("z", "a")]
    assert repr(best).endswith(": (x) -> (values, indices)>")


def test_a_result_may_be_a_parameter_a_constant_a_stored_tensor_or_a_repeat(s):
    w = s.upload([1], "w")
    program = s.program(lambda x: (x, np.int8([2]), w, (y := x + 1), y))
    assert [array.tolist() for array in program([3])] == [[3], [2], [1], [4], [4]]


def test_parameters_and_results_hide_no_tensor_of_the_same_name(s):
    s["a"], s["b"], s["x"] = [1], [2], [4]
    program = s.program(lambda x: {"a": s["b"] + x, "b": s["a"], "x": s["x"] + s["a"]})
    assert {name: value.item() for name, value in program(x=[8]).items()} == {
        "a": 10,
        "b": 1,
        "x": 5,
    }


def test_arguments_are_arrays_or_tensors_by_position_or_name(s):
    program = s.program(lambda a, b, offset=1, *, scale: (a - b + offset) * scale)
    assert program.parameters == ("a", "b", "scale")
    assert_same(program(s.upload(normal(2)), scale=0.5, b=normal(2)), np.float32([0.5, 0.5]))
    for args, kwargs in [((1, 2), {}), ((1, 2, 3, 4), {}), ((1, 2, 3), {"a": 1})]:
        with refused(ts.InvalidArgument, "INVALID_PROGRAM", r"takes \(a, b, scale\)"):
            program(*args, **kwargs)


def test_kept_results_stay_on_the_server(s):
    s["cache"] = np.zeros(0, np.int64)

    def step(new):
        positions = ts.arange(s["cache"].shape[0], s["cache"].shape[0] + new.shape[0])
        return positions, ts.concat([s["cache"], new])

    program = s.program(step)
    positions, cache = program([7, 8], keep={"result1": "cache"})
    assert (positions.tolist(), cache.name) == ([0, 1], "cache")
    positions, _ = program([9], keep={0: None, -1: "cache"})
    assert isinstance(positions, ts.Tensor)
    assert_same([positions, cache], [np.array([2]), np.array([7, 8, 9])])
    with refused(ts.InvalidArgument, "INVALID_PROGRAM", "keep names 'cache'"):
        program([1], keep={"cache": "cache"})


def test_constants_are_embedded_once_as_they_were_when_used(s):
    constant = np.float32([1])

    def function(x):
        x = x + constant + constant
        constant[0] = 10
        return x + constant

    program = s.program(function)
    constant[0] = 100
    assert program([0.0]).item() == 12
    assert sum("create" in step for step in json.loads(program.to_json())["steps"]) == 2


def test_captured_tensors_live_as_long_as_the_program(s):
    def store(name):
        w = s.upload([5])
        return s.program(lambda x: x + w, name)

    anonymous = store(None)
    store("named")
    gc.collect()
    assert (anonymous([1]).item(), s.get_program("named")([2]).item()) == (6, 7)
    del anonymous
    s.release("named")
    assert [handle.name for handle in s.list() if not handle.name.startswith("shared/")] == []


def test_chosen_names_are_looked_up_at_each_run(s):
    program = s.program(lambda x: x @ s["w"].T / s["w"].shape[0])
    with refused(ts.NotFound, "NAME_NOT_FOUND"):
        program(normal(3))
    for w in (normal(2, 3), normal(5, 3)):
        s["w"] = w
        assert_same(program(normal(3)), normal(3) @ w.T / len(w))


def test_another_client_calls_a_shared_program_and_follows_its_name(server, s):
    s.program(lambda a, b: (a + b, a - b), "shared/follow")
    with ts.connect(server.address) as client, client.session() as other:
        program = other.get_program("shared/follow")
        assert [value.item() for value in program(5, b=3)] == [8, 2]
        s.program(lambda b, a: b * 10 + a, "shared/follow")
        assert program(5, 3).item() == 53
        with refused(ts.Aborted, "VERSION_MISMATCH"):
            program(5, 3, if_version={"shared/follow-not": 1})
        s.release("shared/follow")
        with refused(ts.NotFound, "NAME_NOT_FOUND"):
            program(5, 3)


def test_a_result_above_the_default_fetch_limit_comes_in_one_call(s, runs):
    assert_same(s.program(lambda n: ts.arange(1 << 20) + n)(1), np.arange(1 << 20) + 1)
    assert len(runs) == 1


def test_a_dry_run_describes_the_results(s):
    program = s.program(lambda x: ts.exp(x @ x.T))
    plan = program.dry_run(normal(100, 2))
    assert list(plan.tensors["result"].shape) == [100, 100] and plan.peak_bytes >= 40_000


@pytest.mark.parametrize(
    "bounds",
    [
        lambda n, m: (n,),
        lambda n, m: (n, n + m),
        lambda n, m: (n + m,),
        lambda n, m: (1, n),
        lambda n, m: (m + 2,),
        lambda n, m: (-n, 2 * n + 1, 3),
        lambda n, m: (n - 1, -1, -1),
        lambda n, m: (n + m, m, -2),
        lambda n, m: (n, n + 2),
        lambda n, m: (n - 4,),
    ],
)
def test_traced_sizes_work_in_arange(s, bounds):
    program = s.program(lambda a, b: ts.arange(*bounds(a.shape[1], b.shape[-1])))
    for n, m in [(5, 3), (1, 4), (0, 0)]:
        assert_same(program(normal(2, n), normal(m)), np.arange(*bounds(n, m)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x.shape[0],
        lambda x: x.shape[0] - x,
        lambda x: x * x.shape[-1] ** -0.5,
        lambda x: x * x.shape[-1] ** -1,
        lambda x: x + (x.shape[0] * x.shape[1] + 1) // 2 % 5,
        lambda x: x + 1 / (x.shape[0] / x.shape[1]),
        lambda x: x ** (0 - -x.shape[0]),
        lambda x: x * 4 < x.shape[1],
        lambda x: x.shape[1] >= x * 4,
        lambda x: np.float32([1]) * x.shape[0] + x,
    ],
)
def test_traced_sizes_work_in_arithmetic(s, function):
    program = s.program(function)
    for array in (normal(3, 4), normal(2, 7)):
        assert_same(program(array), function(array))


def test_a_fraction_of_a_size_is_refused_by_an_integer_tensor(s):
    with refused(ts.InvalidArgument, "INVALID_ATTRIBUTE", r"cannot hold 1\.5"):
        s.program(lambda x: x * (x.shape[0] / 2))(np.arange(3))


def test_a_whole_traced_shape_or_dtype_shapes_a_result(s):
    def function(x, y):
        return (
            ts.reshape(y, x.shape).astype(x.dtype),
            ts.broadcast_to(y[0], x.shape),
            ts.ones(x.shape),
            ts.full(2, 3, dtype=x.dtype),
            ts.arange(x.shape[0], dtype=x.dtype),
            ts.arange(0, 1, 0.5, dtype=x.dtype),
        )

    x, y = np.zeros((2, 3), np.float16), np.arange(6)
    want = [np.float16(y.reshape(2, 3)), np.zeros((2, 3), np.int64), np.ones((2, 3), np.float32)]
    assert_same(s.program(function)(x, y), [*want, *np.float16([[3, 3], [0, 1], [0, 0.5]])])


def test_a_norm_takes_the_shape_of_a_named_weight(s):
    w = s.upload(np.float32([2, 2]), "w")
    program = s.program(lambda x: ts.nn.layer_norm(x, w.shape, w, eps=0))
    assert_same(program(np.float32([1, 3])), np.float32([-2, 2]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x else -x,
        lambda x: x.numpy(),
        lambda x: x + x.ndim,
        lambda x: x + len(x),
        lambda x: x + len(x.shape),
        lambda x: [-row for row in x],
        lambda x: x if x.shape[0] == 1 else -x,
        lambda x: x if x.shape[0] > 1 else -x,
        lambda x: x if x.shape == (1,) else -x,
        lambda x: x if x.dtype == "f32" else -x,
        lambda x: x / math.sqrt(x.shape[0]),
        lambda x: ts.reshape(x, (*x.shape[:-1], 2)),
        lambda x: ts.full(1, x.shape[0]),
        lambda x: ts.bitcast(x, x.dtype),
        lambda x: ts.nn.attention(x, x, x, scale=1 / x.shape[0]),
        lambda x: None,
        lambda x: (x, (x, x)),
        lambda *xs: xs[0],
    ],
)
def test_what_only_a_run_can_know_raises_while_tracing(s, function):
    with refused(ts.TraceError, "INVALID_PROGRAM"):
        s.program(function)
    assert (s.upload([1]) + 1).item() == 2


def test_a_traced_tensor_is_of_no_use_outside_its_trace(s):
    leaked = []
    program = s.program(lambda x: leaked.append(x) or x)
    for use in (
        lambda: leaked[0] + 1,
        lambda: program(leaked[0]),
        lambda: s.program(lambda y: y + leaked[0]),
        lambda: s.program(lambda y: program(leaked[0])),
    ):
        with refused(ts.TraceError, "INVALID_PROGRAM"):
            use()


def test_an_exported_program_preloads_a_server(s, tmp_path):
    docs = normal(20, 4)
    np.save(tmp_path / "docs.npy", docs)
    search = s.program(lambda q: ts.top_k(q @ s["shared/docs"].T + np.float32([1]), 3))
    preload = {
        "loads": [{"volume": "models", "path": "docs.npy", "prefix": "shared/"}],
        "programs": [json.loads(search.to_json(name="shared/search"))],
    }
    (tmp_path / "preload.json").write_text(json.dumps(preload))
    flags = [f"--volume=models={tmp_path}", f"--preload={tmp_path / 'preload.json'}"]
    with serve(*flags) as server, ts.connect(server.address) as client, client.session() as fresh:
        scores, ids = fresh.get_program("shared/search")(docs[0])
    want = np.argsort(-(docs @ docs[0]))[:3]
    assert_same([scores, ids], [(docs @ docs[0])[want] + 1, want])


def test_the_command_line_runs_an_exported_program(server, s, tmp_path):
    (tmp_path / "program.json").write_text(s.program(lambda: ts.arange(3) + 41_000).to_json())
    command = [BINARY, "run", tmp_path / "program.json", "--server", server.address]
    assert "41002" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_a_program_that_reads_a_generated_name_is_not_exported(s):
    w = s.upload([1])
    with refused(ts.InvalidArgument, "INVALID_PROGRAM", "generated name"):
        s.program(lambda x: ts.concat([x, w])).to_json()


def test_time_steps_gives_each_steps_own_time_and_keeps_nothing(s):
    program = s.program(lambda x, y: ts.exp(x @ x.mT)[0, :1] + y)
    began = time.monotonic()
    times = program.time_steps(normal(1100, 1100) / 100, y=s.upload(normal(1)))
    elapsed = time.monotonic() - began
    stored = json.loads(program.to_json())["steps"]
    assert all(each.op in step for each, step in zip(times, stored, strict=True))
    assert [list(each.outputs) for each in times] == [step["outputs"] for step in stored]
    seconds = {each.op: each.seconds for each in times}
    assert seconds["transpose"] == 0 < sum(seconds.values()) < elapsed
    assert [handle.name for handle in s.list("%")] == [program.name]


def test_time_steps_follows_a_name_to_its_new_program(s):
    program = s.program(lambda x: x + 1, "timed")
    s.program(lambda a, b: ts.sum(a * b), "timed")
    assert [each.op for each in program.time_steps(normal(2), normal(2))] == ["multiply", "sum"]
