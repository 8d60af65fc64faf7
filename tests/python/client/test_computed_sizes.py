"""Traced sizes, and tensors with one element, work wherever an op takes a size."""

import math

import numpy as np
import pytest
import tenside as ts
from client.checks import assert_same, normal, refused

# Each takes an f32[4, 6] and a size from 1 to 3.
USES = {
    "zeros": lambda x, n: ts.zeros(n),
    "full": lambda x, n: ts.full((2, n), 7, dtype=x.dtype),
    "eye": lambda x, n: ts.eye(n, n + 1),
    "linspace": lambda x, n: ts.linspace(0, 1, n),
    "random_uniform": lambda x, n: ts.random_uniform((n, 2), seed=1),
    "random_normal": lambda x, n: ts.random_normal(n, seed=1),
    "arange": lambda x, n: ts.arange(n),
    "arange between sizes": lambda x, n: ts.arange(n * n // 2, 9 - n, 2),
    "arange of floats": lambda x, n: ts.arange(0.25, n, 0.5),
    "arange of a traced dtype": lambda x, n: ts.arange(n, 2 * n, dtype=x.dtype),
    "reshape": lambda x, n: ts.reshape(x, (n, -1)),
    "broadcast_to": lambda x, n: ts.broadcast_to(x, (n, 4, 6)),
    "unflatten": lambda x, n: ts.unflatten(x, 1, (n, 6 // n)),
    "as_strided": lambda x, n: ts.as_strided(x, (n, 2), (5, 1)),
    "tile": lambda x, n: ts.tile(x, (n, 2)),
    "split": lambda x, n: ts.split(x, sizes=[n, -1])[1],
    "slice": lambda x, n: x[:n, -n:],
    "slice with a step": lambda x, n: x[n::-n, None, 1::n],
    "slice_update": lambda x, n: ts.slice_update(x, np.s_[:n], x[-n:]),
    "top_k": lambda x, n: ts.top_k(x, n).indices,
    "pad": lambda x, n: ts.nn.pad(x, (n, 1, 0, n - 1)),
    "interpolate": lambda x, n: ts.nn.interpolate(x[None, None], n),
    "interpolate to a pair": lambda x, n: ts.nn.interpolate(x, (n, 2 * n)),
}


@pytest.mark.parametrize("label", USES)
def test_a_size_or_a_tensor_gives_what_the_number_gives(s, label):
    use, x = USES[label], s.upload(normal(4, 6))
    of_axis = s.program(lambda x, axis: use(x, axis.shape[0]))
    of_tensor = s.program(use)
    for n in (1, 2, 3):
        want = use(x, n).numpy()
        assert_same(of_axis(x, np.empty(n)), want)
        assert_same(of_tensor(x, np.int32([n])), want)
        assert_same(use(x, s.upload(n)), want)
    assert not of_axis.dry_run(x, np.empty(2)).is_partial


@pytest.mark.parametrize(
    "size",
    [
        lambda n: round(n / 2),
        lambda n: math.floor(-n / 3),
        lambda n: math.ceil(n / 3),
        lambda n: math.trunc(-n / 3),
        lambda n: round(n**0.5 * 3),
        lambda n: abs(4 - n) % 3,
        lambda n: ts.minimum(n, 4),
        lambda n: ts.maximum(np.int64(4), n) // 2,
        lambda n: round(ts.minimum(9 / n, ts.maximum(n, 2.5)) * 2),
        lambda n: ts.to_size(n / 2, rounding="nearest"),
        lambda n: ts.to_size(n * 2.0),
    ],
)
def test_rounding_and_extremes_are_pythons_and_need_no_second_stage(s, size):
    program = s.program(lambda x: (size(x.shape[0]), ts.zeros(size(x.shape[0]) + 9)))
    for n in (1, 3, 5, 7, 12):
        want = size(n)
        assert type(want) is int
        assert_same(program(np.empty(n)), [np.int64(want), np.zeros(want + 9, np.float32)])
    assert not program.dry_run(np.empty(3)).is_partial


def test_the_extreme_of_two_numbers_is_a_number():
    assert [ts.minimum(2, 3), ts.maximum(2, 3), ts.minimum(2, 2.5)] == [2, 3, 2.0]
    assert math.isnan(ts.minimum(1, math.nan)) and math.isnan(ts.maximum(math.nan, 1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[: x.shape[0] - 1],
        lambda x: x[x.shape[0] - 1],
        lambda x: x[-x.shape[0], None, ..., x.shape[-1] // 2],
        lambda x: ts.reshape(x, (x.shape[0], -1)),
        lambda x: ts.zeros(x.shape[0]),
        lambda x: ts.top_k(x, x.shape[0]).values,
        lambda x: ts.arange(x.shape[0] // 2),
        lambda x: ts.arange(x.shape[0], x.shape[1]),
        lambda x: ts.asarray(x.shape[0]),
        lambda x: ts.stack(x.shape[-2:]),
    ],
)
def test_a_tensors_own_sizes_give_the_eager_answer(s, function):
    program = s.program(function)
    for array in (normal(3, 4), normal(2, 7, 1)):
        assert_same(program(array), function(s.upload(array)).numpy())


def test_a_size_may_be_a_result(s):
    assert_same(s.program(lambda x: x.shape[0])(normal(3)), np.int64(3))
    assert_same(s.program(lambda x: x.shape[0] / 2)(normal(3)), np.float64(1.5))


def test_a_size_as_an_index_is_checked(s):
    with refused(ts.IndexOutOfRange, "INDEX_OUT_OF_RANGE"):
        s.program(lambda x: x[x.shape[0]])(normal(3))


@pytest.mark.parametrize(
    ("misuse", "advice"),
    [
        (int, r"math\.trunc\(n\)"),
        (float, r"n \*\* 0\.5"),
        (math.sqrt, r"n \*\* 0\.5"),
        (bool, r"ts\.where"),
        (lambda n: min(n, 3), r"ts\.minimum"),
        (lambda n: max(n, n + 1), r"ts\.maximum"),
        (lambda n: round(n, 1), r"round\(n\)"),
        (range, r"ts\.arange\(n\)"),
        (lambda n: ts.asarray([n, n]), r"ts\.stack"),
        (lambda n: ts.arange(0, 9, n), "step must be a constant"),
        (lambda n: int(ts.asarray(n)), r"ts\.to_size"),
        (lambda n: math.floor(ts.asarray(n)), r"ts\.to_size"),
    ],
)
def test_what_python_cannot_do_with_a_size_says_what_to_use(s, misuse, advice):
    with refused(ts.TraceError, "INVALID_PROGRAM", advice):
        s.program(lambda x: misuse(x.shape[0]))


def test_the_number_of_parts_of_a_split_is_a_constant(s):
    with refused(ts.Unimplemented, "UNSUPPORTED", "sizes="):
        s.program(lambda x: ts.split(x, x.shape[0]))


def test_a_size_must_be_one_whole_number(s):
    half = s.program(lambda x: x[: x.shape[0] / 2])
    assert half(normal(4)).shape == (2,)
    with refused(ts.InvalidArgument, "INVALID_ATTRIBUTE", "must be whole"):
        half(normal(5))
    with refused(ts.InvalidArgument, "INVALID_SHAPE", "one number"):
        ts.zeros(s.upload([2, 3]))


@pytest.mark.parametrize(
    ("rounding", "want"), [("floor", -3), ("ceil", -2), ("nearest", -2), ("truncate", -2)]
)
def test_to_size_rounds_a_number_or_a_tensor(s, rounding, want):
    sizes = [ts.to_size(x, rounding=rounding) for x in (-2.5, s.upload([-2.5]), np.array(-2.5))]
    assert sizes == [want] * 3 and all(type(size) is int for size in sizes)
    program = s.program(lambda x: ts.arange(ts.to_size(x, rounding=rounding) // 2, 0))
    assert_same(program(-2.5), np.arange(want // 2, 0))


@pytest.mark.parametrize(("x", "rounding"), [(2.5, None), (math.nan, "floor"), (2.0, "down")])
def test_to_size_refuses_a_number_as_it_refuses_a_tensor(s, x, rounding):
    for operand in (x, s.upload(x)):
        with refused(ts.InvalidArgument, "INVALID_ATTRIBUTE"):
            ts.to_size(operand, rounding=rounding)


def test_the_shapes_of_nonzero_and_unique_work_as_sizes(s):
    def function(x):
        kept = x[ts.nonzero(x > 0)[:, 0]]
        values, counts = ts.unique(kept, return_counts=True)
        return kept[: kept.shape[0] // 2], ts.arange(values.shape[0]) * counts

    program = s.program(function)
    for x in (np.int64([3, -1, 3, 0, 2, 5, 5, 5]), np.int64([-1]), np.int64([])):
        kept = x[x > 0]
        counts = np.unique(kept, return_counts=True)[1]
        want = [kept[: len(kept) // 2], np.arange(len(counts)) * counts]
        assert_same([program(x), function(s.upload(x))], [want, want])


def test_a_dry_run_says_which_results_it_cannot_describe(s):
    plan = s.program(lambda x: {"found": ts.nonzero(x), "twice": x * 2}).dry_run(normal(3))
    assert (plan.is_partial, plan.unknown_values) == (True, ["found"])
    assert {name: list(handle.shape) for name, handle in plan.tensors.items()} == {"twice": [3]}


def test_unique_keeps_only_the_results_that_were_asked_for(s):
    results = ts.unique(np.int64([2, 2]), return_counts=True)
    assert {handle.name for handle in s.list("%")} == {result.name for result in results}
