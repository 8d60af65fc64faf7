"""`to_dtype`, between every two dtypes whose elements are whole bytes."""

import numpy as np
from conformance.dtypes import ADDRESSABLE, BYTE_FLOATS, convert, float_info, name_of, wide
from conformance.expectations import Exact
from conformance.table import bad_dtype, cases_of
from wire import NUMPY_DTYPES


def to_dtype(input, dtype=None, like=None, saturate=False):
    dtype = dtype or name_of(like)
    if saturate:
        largest = float(float_info(dtype).max)
        input = np.clip(wide(input), -largest, largest)
    return Exact(convert(input, dtype))


def hard_values(draw):
    """Every pattern of a narrow dtype. For a wide one, what lies at and beside a rounding tie or
    an integer's limit."""
    dtype = NUMPY_DTYPES[draw.dtype]
    if draw.dtype == "bool":
        return draw.specials()
    if dtype.itemsize <= 2:
        return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    powers = range(-26, 66) if draw.is_float else range(8 * dtype.itemsize)
    ties = [
        2**power + odd * 2 ** (power - digits)
        for power in powers
        for digits in (3, 4, 8, 11, 24, 53)
        for odd in (-1, 0, 1, 3)
        if draw.is_float or power >= digits
    ]
    if draw.is_float:
        at = np.array([*ties, 464, 61440, 65520, 2**-133, 2**-134, 2**-150, 3 * 2**-150], float)
        at = at.astype(dtype)
        sizes = np.concatenate([np.nextafter(at, 0), at, np.nextafter(at, np.inf)])
    else:
        sizes = np.array([(tie + by) % 2**64 for tie in ties for by in (-1, 0, 1)], np.uint64)
        sizes = sizes.astype(dtype)
    return np.concatenate([sizes, -sizes, draw.specials(), draw.bits(1001)])


@cases_of("to_dtype", to_dtype, ADDRESSABLE)
def to_dtype_cases(draw):
    hard = hard_values(draw)
    for dtype in ADDRESSABLE:
        yield dict(input=draw.sprinkled(5, 19), dtype=dtype)
        yield dict(input=hard, dtype=dtype, layouts=[])
    for dtype in BYTE_FLOATS if draw.is_float else []:
        yield dict(input=hard, dtype=dtype, saturate=True, layouts=[])
    yield dict(input=draw(), dtype="f16")
    yield dict(input=draw(2, 0), dtype="i32")
    yield dict(input=draw(3, 5), like=draw.other("bf16")(2))
    for dtype in ["f16", "f32", "i32"] if draw.bulk else []:
        yield dict(input=draw(263 * draw.bulk, 269), dtype=dtype)
    yield bad_dtype(input=draw(3))
    yield bad_dtype(input=draw(3), dtype=99)
