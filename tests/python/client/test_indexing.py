"""Subscripts mean what they do in NumPy."""

import random

import numpy as np
import pytest
import tenside as ts
from client.checks import assert_same, refused

A = np.arange(120).reshape(2, 3, 4, 5)


def random_key(rng):
    def bound():
        return rng.choice([None, *range(-6, 7)])

    def item():
        step = rng.choice([None, 1, 2, -1, -3])
        return rng.choice([None, rng.randint(-3, 3), slice(bound(), bound(), step)])

    key = [item() for _ in range(rng.randint(0, 6))]
    if rng.random() < 0.5:
        key.insert(rng.randint(0, len(key)), ...)
    return tuple(key)


def test_random_subscripts_agree_with_numpy_or_fail_with_it(s):
    x, rng, failures = s.upload(A), random.Random(0), 0
    for _ in range(300):
        key = random_key(rng)
        try:
            want = A[key]
        except IndexError:
            failures += 1
            with refused(ts.IndexOutOfRange, "INDEX_OUT_OF_RANGE"):
                x[key]
        else:
            assert_same(x[key], want)
    assert 20 < failures < 200


@pytest.mark.parametrize(
    "key",
    [
        np.s_[[1, 0, 1]],
        np.s_[None, :, np.array([[0], [-1]]), 1:],
        np.s_[..., None, [3, 3], ::-1],
        np.s_[:, []],
        np.s_[np.int64(1), -(10**30) : 10**30],
    ],
)
def test_one_array_or_any_integer_indexes(s, key):
    assert_same(s.upload(A)[key], A[key])
    assert_same(s.program(lambda x: x[key])(A), A[key])


def test_a_tensor_indexes(s):
    assert_same(s.upload(A)[:, ts.arange(2, 0, -1)], A[:, [2, 1]])


@pytest.mark.parametrize("key", [np.s_[[0], [1]], np.s_[0, :, [1]], True])
def test_the_rest_of_advanced_indexing_raises(s, key):
    with refused(ts.Unimplemented, "UNSUPPORTED"):
        s.upload(A)[key]


def each_way(s, function):
    """Calls of `function` on A: at once, on a chosen name, and through a stored program."""
    s.program(function, "stored")
    return [
        lambda: function(s.upload(A)),
        lambda: function(s.upload(A, "a")),
        lambda: s.get_program("stored")(A),
    ]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (5, "index 5 is out of range for axis 0, of size 2"),
        (np.s_[1, None, -4], "index -4 is out of range for axis 1, of size 3"),
        (np.s_[:1, ..., 5], "index 5 is out of range for axis 3, of size 5"),
        (10**30, "out of range for axis 0, of size 2"),
        (np.s_[:, [0, 3]], "index 3 is out of range for an axis of 3"),
        (np.s_[0, 0, ..., 0, :, :], "too many indices: 5 for a tensor of rank 4"),
    ],
)
def test_an_index_out_of_range_is_an_index_error(s, key, message):
    for call in each_way(s, lambda x: x[key]):
        with refused(IndexError, "INDEX_OUT_OF_RANGE", message):
            call()


@pytest.mark.parametrize(
    "function", [lambda x: x[x > 1], lambda x: x[np.array([True, False])], lambda x: x[:, [True]]]
)
def test_a_mask_is_not_taken_for_indices(s, function):
    for call in each_way(s, function):
        with refused(ts.InvalidArgument, "INVALID_DTYPE", r"bool mask.*where\(mask"):
            call()


def test_a_row_of_blocks_is_a_view(s):
    blocks = s.upload(np.float32(np.arange(96).reshape(3, 32))).astype("q8_0")
    assert blocks[-2].tobytes() == blocks.tobytes()[34:68]


def test_a_slice_is_a_view(s):
    view = s.upload(A)[1, ::-1, :, ::2]
    assert (view.strides, view.handle.offset) == ((-20, 5, 2), 100)
    assert view.handle.storage_bytes == A.nbytes


def test_iteration_and_conversion_to_numbers(s):
    x = s.upload(np.float32([0, 2.5]))
    assert (len(x), x.ndim, x.size) == (2, 1, 2)
    assert [(bool(item), int(item), float(item)) for item in x] == [(False, 0, 0), (True, 2, 2.5)]
    with refused(ts.InvalidArgument, "INVALID_SHAPE"):
        bool(x)
