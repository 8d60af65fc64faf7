"""Halves and small floats convert as `ml_dtypes` and NumPy convert them."""

import ml_dtypes
import numpy as np
import pytest
from conformance.expectations import Exact
from narrow.blocks import decoded, encoded
from wire import NUMPY_DTYPES, decode, refused, step

NARROW = ("f16", "bf16", "f8e4m3fn", "f8e5m2", "f4e2m1fn")


def every_value(name):
    dtype = NUMPY_DTYPES[name]
    return np.arange(2 ** ml_dtypes.finfo(dtype).bits).astype(f"u{dtype.itemsize}").view(dtype)


@pytest.mark.parametrize("source", NARROW)
@pytest.mark.parametrize("target", [*NARROW, "f32", "f64"])
def test_every_pattern_converts(callers, source, target):
    values = every_value(source)
    wanted = values.astype(np.float32).astype(NUMPY_DTYPES[target])
    for caller in callers:
        Exact(wanted).check(decode(encoded(caller, values, target)))


def midpoints(name):
    """Between each two neighbours, and between the largest and what would follow it."""
    finite = np.unique(np.abs(every_value(name).astype(np.float64)))
    finite = finite[np.isfinite(finite)]
    finite = np.append(finite, 2 * finite[-1] - finite[-2])
    return finite, (finite[:-1] + finite[1:]) / 2


@pytest.mark.parametrize("target", NARROW)
def test_f32_rounds_to_nearest_even_at_and_beside_every_midpoint(callers, target):
    middle = midpoints(target)[1].astype(np.float32)
    special = np.float32([0, 1e-45, 3.4e38, np.inf, np.nan])
    values = np.concatenate(
        [middle, np.nextafter(middle, 0), np.nextafter(middle, np.inf), special]
    )
    values = np.concatenate([values, -values])
    for caller in callers:
        Exact(values.astype(NUMPY_DTYPES[target])).check(decode(encoded(caller, values, target)))


@pytest.mark.parametrize("target", NARROW)
def test_f64_beside_a_midpoint_rounds_once(callers, target):
    finite, middle = midpoints(target)
    values = np.concatenate([np.nextafter(middle, 0), np.nextafter(middle, np.inf)])
    wanted = np.concatenate([finite[:-1], finite[1:]]).astype(NUMPY_DTYPES[target])
    for caller in callers:
        Exact(wanted).check(decode(encoded(caller, values, target)))


def test_4_bit_floats_lie_two_to_a_byte_with_the_low_half_first(caller):
    packed = encoded(caller, np.float32([0.5, 6, -1, 0]), "f4e2m1fn")
    assert packed.data == bytes([0x71, 0x0A])
    assert decoded(caller, packed).tolist() == [0.5, 6, -1, 0]
    with refused("INVALID_SHAPE"):
        encoded(caller, np.float32([1, 2, 3]), "f4e2m1fn")


@pytest.mark.parametrize(("target", "largest"), [("f8e4m3fn", 448), ("f8e5m2", 57344)])
def test_8_bit_floats_saturate_on_request(caller, target, largest):
    steps = [step("to_dtype", "y", input="x", dtype=target, saturate=True)]
    [y] = caller.fetch(steps, {"x": np.float32([1e6, -np.inf, np.nan, 2])})
    np.testing.assert_array_equal(y.astype(float), [largest, -largest, np.nan, 2])
