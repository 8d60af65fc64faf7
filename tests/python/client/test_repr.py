"""A tensor prints as NumPy would print its values, without being downloaded."""

import numpy as np
import pytest
import tenside as ts
from client.checks import normal


def numpys(array):
    return "Tensor(" + np.array2string(array, separator=", ", prefix="Tensor(", suffix=",") + ","


@pytest.mark.parametrize(
    "array",
    [
        np.float32(2.5),
        np.array([True, False]),
        np.uint64([2**64 - 1]),
        np.float64([1e-300, np.nan, -np.inf]),
        normal(3, 4).astype(np.float16),
        normal(1000),
        normal(1001),
        normal(6, 7, 8, 9),
        normal(2, 2000).T,
    ],
    ids=lambda array: f"{array.dtype}{list(array.shape)}",
)
def test_the_values_are_numpys_text(s, array):
    assert repr(s.upload(array)).startswith(numpys(array))


def test_the_rest_says_what_and_where_it_is(s):
    assert repr(s.upload([1, 2])) == "Tensor([1, 2], dtype='i64', device='cpu')"
    assert repr(ts.zeros((0, 3))) == "Tensor([], shape=(0, 3), dtype='f32', device='cpu')"
    text = repr(s.upload(normal(50, 50), "w\x1b[2J"))
    assert text.endswith(r"shape=(50, 50), dtype='f32', device='cpu', name='w\x1b[2J')")


@pytest.mark.parametrize("dtype", ["bf16", "f8e5m2", "f4e2m1fn", "q8_0", "q4_k"])
def test_a_narrow_dtype_shows_its_numbers_when_transposed_too(s, dtype):
    x = s.upload(normal(9, 768)).astype(dtype)
    wide = x.astype("f32").numpy()
    assert repr(x).startswith(numpys(wide)) and repr(x.T).startswith(numpys(wide.T))


def test_numpys_print_options_apply(s):
    with np.printoptions(precision=2, threshold=5, edgeitems=1):
        assert repr(s.upload(normal(4, 4))).startswith(numpys(normal(4, 4)))


def test_a_tensor_too_large_to_download_prints(s):
    row = np.arange(10_000, dtype=np.int32)
    shape = (10**6, 10**6, row.size)
    assert repr(ts.broadcast_to(row, shape)).startswith(numpys(np.broadcast_to(row, shape)))
