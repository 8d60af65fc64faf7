"""What the client's tests assert with."""

import contextlib
import time

import numpy as np
import pytest
import tenside as ts


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_same(got, want):
    """Equal in dtype and shape, and in value: within f32 rounding for f32, else exactly."""
    if isinstance(want, tuple | list):
        for one, other in zip(got, want, strict=True):
            assert_same(one, other)
        return
    got, want = got.numpy() if isinstance(got, ts.Tensor) else got, np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype == np.float32:
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)
    elif want.dtype == object:
        assert got.tolist() == want.tolist()
    else:
        assert got.tobytes() == want.tobytes()


@contextlib.contextmanager
def refused(kind, reason, match=None):
    with pytest.raises(kind, match=match) as caught:
        yield caught
    assert caught.value.reason == reason


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.02)
