"""A traced function may call stored programs, and a caller can learn which version answered."""

import gc
import json

import numpy as np
import pytest
import tenside as ts
from client.checks import assert_same, normal, refused


def test_a_call_is_one_step_whose_results_are_packed_as_outside(s, runs):
    one, pair = s.program(lambda x: -x), s.program(lambda a, *, b: (a + b, a))
    named, best = s.program(lambda x: {"z": x, "a": x * 2}), s.program(lambda x: ts.top_k(x, 1))

    def outer(x):
        total, _ = pair(one(x), b=np.float32([1]))
        results = named(x=total)
        assert list(results) == ["z", "a"]
        return best(results["a"]).values

    program, x = s.program(outer), normal(5)
    assert not runs
    assert_same(program(x), (2 * (1 - x)).max(keepdims=True))
    assert len(runs) == 1
    assert [step.op for step in program.time_steps(x)].count("call") == 4


def test_sizes_and_stored_tensors_are_arguments_too(s):
    head, w = s.program(lambda x, n: x[:n]), s.upload([1, 2, 3])
    assert s.program(lambda x: head(w, x.shape[0]))(normal(2)).tolist() == [1, 2]


def test_a_callee_is_looked_up_at_each_run(s):
    inner = s.program(lambda x: x + 1, "inner")
    outer = s.program(lambda x: inner(x) * 10)
    assert outer(1) == 20
    s.program(lambda x: x + 2, "inner")
    assert outer(1) == 30
    s.release("inner")
    with refused(ts.NotFound, "NAME_NOT_FOUND", "inner"):
        outer(1)


def test_a_trace_calls_what_the_name_is_bound_to_now(s):
    inner = s.program(lambda x: x, "inner")
    s.program(lambda a, b: a - b, "inner")
    assert s.program(lambda x: inner(x, 1))(5) == 4


def test_a_callee_with_a_generated_name_lives_as_long_as_its_caller(s):
    def store(name):
        w = s.upload([5])
        inner = s.program(lambda x: x + w)
        return s.program(lambda x: inner(x), name)

    anonymous = store(None)
    store("named")
    gc.collect()
    assert (anonymous([1]).item(), s.get_program("named")([2]).item()) == (6, 7)
    del anonymous
    s.release("named")
    assert [handle.name for handle in s.list() if not handle.name.startswith("shared/")] == []


def test_only_a_shared_callee_may_come_from_another_session(client, s):
    with client.session() as other:
        private, shared = (other.program(lambda x: -x, name) for name in ("f", "shared/negate"))
        assert s.program(lambda x: shared(x))(1) == -1
        with refused(ts.InvalidArgument, "INVALID_NAME", "another session"):
            s.program(lambda x: private(x))
        other.release(shared)


def test_a_program_may_not_call_itself(s):
    first = s.program(lambda x: x, "first")
    second = s.program(lambda x: first(x), "second")
    with refused(ts.InvalidArgument, "INVALID_PROGRAM", "call itself"):
        s.program(lambda x: second(x), "first")


def test_a_callee_checks_its_arguments(s):
    inner = s.program(lambda ids: ids, types={"ids": "i64[n]"})
    with refused(ts.InvalidArgument, "INVALID_PROGRAM", r"takes \(ids\)"):
        s.program(lambda x: inner(x, x))
    with refused(ts.InvalidArgument, "INVALID_DTYPE", 'parameter "ids"'):
        s.program(lambda x: inner(x))(normal(2))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda inner, x: inner(x, keep={0: None}),
        lambda inner, x: inner(x, if_version={"w": 0}),
        lambda inner, x: inner.run(x),
        lambda inner, x: inner.dry_run(x),
    ],
)
def test_what_only_a_run_can_do_is_refused_in_a_trace(s, misuse):
    inner = s.program(lambda x: x)
    with refused(ts.TraceError, "INVALID_PROGRAM"):
        s.program(lambda x: misuse(inner, x))


def test_a_call_is_exported_unless_it_has_a_generated_name(s):
    named, anonymous, w = s.program(lambda x: x, "inner"), s.program(lambda x: x), s.upload([1])
    [step] = json.loads(s.program(lambda y: named(y)).to_json())["steps"]
    assert step["call"] == {"program": "inner", "arguments": {"x": "y"}, "results": ["result"]}
    for function in (lambda x: anonymous(x), lambda: named(w)):
        with refused(ts.InvalidArgument, "INVALID_PROGRAM", "generated name"):
            s.program(function).to_json()


def test_run_says_which_version_answered(s):
    program = s.program(lambda x: x + 1, "f")
    first = program.version
    assert program.run(x=1) == (2, first) and first == s.list("f")[0].version
    second = s.program(lambda x: x + 2, "f").version
    answer = program.run(1, keep={0: None})
    assert (answer.results.item(), answer.version, program.version) == (3, second, second)
    assert first < second


def test_if_version_pins_the_program_itself(s):
    program = s.program(lambda x: x + 1, "f")
    first = program.version
    second = s.program(lambda y: y + 2, "f").version
    with refused(ts.Aborted, "VERSION_MISMATCH"):
        program(1, if_version={"f": first})
    assert program(y=1, if_version={"f": second}) == 3
    with refused(ts.Aborted, "VERSION_MISMATCH"):
        program(1, if_version={"f": first})
