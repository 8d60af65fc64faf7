"""Ops that make a tensor from attributes."""

import dataclasses
import math

import numpy as np
from conformance.dtypes import (
    FLOATS,
    MOVABLE,
    NUMBERS,
    PLAIN,
    convert,
    extremes,
    is_float,
    name_of,
    wide,
)
from conformance.expectations import Bits, Close, Exact, check_each, check_type
from conformance.table import bad_attribute, bad_data, bad_dtype, bad_shape, cases_of, past_limit
from wire import NUMPY_DTYPES, strings


def create(dtype=None, shape=(), like=None, data=None, **elements):
    if like is not None:
        dtype, shape = dtype or name_of(like), like.shape
    given = elements.get("string_values", elements.get("bytes_values"))
    if given is not None or dtype == "string":
        items = strings(given or [])
        return Bits(items.reshape(shape if shape or items.size == 1 else -1))
    if data is not None:
        return Bits(np.frombuffer(data, NUMPY_DTYPES[dtype]).reshape(shape))
    given = convert(next(iter(elements.values()), []), dtype)
    return Exact(given.reshape(shape) if given.ndim else np.full(shape, given))


def string_cases(draw):
    for shape in [(3, 5), (), (1,), (67,), (2, 0)]:
        yield dict(dtype="string", shape=shape, bytes_values=draw(*shape).ravel().tolist())
    for texts in [["één\0"], ["", "b", "%1"]]:
        yield dict(string_values=texts)
    yield dict(dtype="string")
    yield dict(like=draw(2), dtype="f32", fill=0.0)
    yield bad_dtype(dtype="string", shape=(1,), int_fill=0)
    yield bad_data(shape=(2, 3), string_values=["a"] * 5)
    yield bad_data(dtype="string", shape=(2,))
    yield bad_data(string_values=["a"], bytes_values=[b"b"])
    for numbers in [dict(data=bytes(8)), dict(values=[1]), dict(int_values=[1])]:
        yield bad_data(dtype="string", shape=(1,), **numbers)
    yield bad_data(dtype="u8", string_values=["a"])


@cases_of("create", create, MOVABLE)
def create_cases(draw):
    dtype = draw.dtype
    if dtype == "string":
        yield from string_cases(draw)
        return
    for shape in [(3, 5), (), (67,)]:
        yield dict(dtype=dtype, shape=shape, data=draw.bits(*shape).tobytes())
        yield dict(dtype=dtype, shape=shape, fill=1.0)
        yield dict(dtype=dtype, shape=shape, int_fill=1)
    whole = wide(draw.small(6)).astype(int).tolist()
    yield dict(dtype=dtype, shape=(2, 3), values=whole)
    yield dict(dtype=dtype, shape=(2, 3), int_values=whole)
    yield dict(dtype=dtype, shape=(2, 0))
    yield dict(dtype=dtype, shape=(2, 0), fill=1.0)
    yield dict(like=draw(3, 4), fill=1.0)
    yield dict(like=draw.mask(2, 3), dtype=dtype, values=whole)
    if draw.bulk:
        yield dict(dtype=dtype, shape=(263 * draw.bulk, 269), fill=3.0)
    if draw.is_float:
        awkward = [0.3, -0.0, 1e-6, 1 + 2**-11 + 2**-40, 1 + 2**-8 + 2**-40, 1e300, -np.inf, np.nan]
        yield dict(dtype=dtype, shape=(8,), values=awkward)
        for value in awkward:
            yield dict(dtype=dtype, shape=(3,), fill=value)
        yield dict(dtype=dtype, shape=(3,), int_fill=2**60 + 2**36 + 1)
    else:
        least, greatest = extremes(dtype)
        yield dict(dtype=dtype, shape=(2,), int_values=[least, min(greatest, 2**63 - 1)])
        yield dict(dtype=dtype, shape=(2,), int_fill=min(greatest, 2**63 - 1))
        if dtype != "bool":
            for value in [0.5, np.nan, np.inf, float(greatest + 1)]:
                yield bad_data(dtype=dtype, shape=(1,), values=[value])
                yield bad_data(dtype=dtype, shape=(1,), fill=value)
            if dtype != "i64":
                yield bad_data(dtype=dtype, shape=(1,), int_values=[least - 1])
    yield bad_data(dtype=dtype, shape=(2, 3), values=[1] * 5)
    yield bad_data(dtype=dtype, shape=(2, 3), data=draw(7).tobytes())
    yield bad_data(dtype=dtype, shape=(2, 3))
    yield bad_data(dtype=dtype, shape=(1,), values=[1], int_values=[1])
    yield bad_shape(dtype=dtype, shape=(2, -3), fill=1.0)
    yield past_limit(dtype=dtype, shape=(1,) * 17, fill=1.0)
    yield bad_dtype(shape=(2,), fill=1.0)


def arange(dtype="i64", length=None, **fields):
    start, stop, step = (
        fields.get(name, fields.get(f"int_{name}", default))
        for name, default in [("start", 0), ("stop", None), ("step", 1)]
    )
    if length is not None:
        count = length["input"].shape[length.get("axis", 0)]
    elif is_float(dtype):
        count = max(math.ceil((stop - start) / step), 0)
    else:
        count = len(range(int(start), int(stop), int(step)))
    if is_float(dtype):
        steps = np.arange(count) * float(step)
        return Close(start + steps, dtype, abs(start) + np.abs(steps), elementwise=True)
    return Exact(np.array([int(start) + i * int(step) for i in range(count)], NUMPY_DTYPES[dtype]))


@cases_of("arange", arange, NUMBERS)
def arange_cases(draw):
    dtype = draw.dtype
    yield dict(dtype=dtype, int_stop=67)
    yield dict(int_stop=5)
    yield dict(dtype=dtype, int_start=3, int_stop=100, int_step=7)
    yield dict(dtype=dtype, start=2.0, stop=9.0, step=3.0)
    yield dict(dtype=dtype, int_start=9, int_stop=0, int_step=-2)
    yield dict(dtype=dtype, int_start=5, int_stop=5)
    yield dict(dtype=dtype, int_start=5, int_stop=2)
    yield dict(dtype=dtype, length=dict(input=draw(3, 5), axis=-1), int_start=2, int_step=3)
    yield dict(dtype=dtype, length=dict(input=draw(0, 5)))
    if draw.is_float:
        yield dict(dtype=dtype, start=-1.0, stop=1.0, step=0.3)
        yield dict(dtype=dtype, start=1.0, stop=-0.01, step=-0.125)
        yield dict(dtype=dtype, stop=3000.05, step=0.1)  # Repeated adding would drift.
        yield bad_attribute(dtype=dtype, stop=np.nan)
    else:
        greatest = min(extremes(dtype)[1], 2**63 - 1)
        yield dict(dtype=dtype, int_start=greatest - 5, int_stop=greatest, int_step=2)
        yield bad_attribute(dtype=dtype, stop=3.0, step=0.5)
    if dtype == "i64":
        yield dict(int_start=-(2**63), int_stop=2**63 - 1, int_step=2**62 + 1)
    if dtype in ("f32", "i32", "i64"):
        yield dict(dtype=dtype, int_start=-7, int_stop=300_001, int_step=2)
    yield bad_attribute(dtype=dtype, int_stop=3, int_step=0)
    yield bad_attribute(dtype=dtype, int_start=3)
    yield bad_attribute(dtype=dtype, length=dict(input=draw()))


def linspace(dtype="f32", start=0.0, stop=0.0, count=0, exclude_stop=False):
    values = np.linspace(start, stop, count, endpoint=not exclude_stop)
    return Close(values, dtype, np.full(count, max(abs(start), abs(stop))), elementwise=True)


@cases_of("linspace", linspace, FLOATS)
def linspace_cases(draw):
    for count in [67, 0, 1, 2, 70_001 * draw.bulk]:
        yield dict(dtype=draw.dtype, start=-2.0, stop=5.5, count=count)
        yield dict(dtype=draw.dtype, start=3.0, stop=0.1, count=count, exclude_stop=True)
    yield dict(stop=1.0, count=5)
    yield bad_shape(dtype=draw.dtype, stop=1.0, count=-1)


def eye(dtype="f32", rows=0, columns=None, diagonal=0):
    row, column = np.indices((rows, rows if columns is None else columns))
    return Exact(convert(column - row == diagonal, dtype))


@cases_of("eye", eye, PLAIN)
def eye_cases(draw):
    for diagonal in [0, 2, -1, 7, -5, 2**63 - 1, -(2**63)]:
        yield dict(dtype=draw.dtype, rows=5, columns=7, diagonal=diagonal)
    yield dict(rows=3)
    yield dict(dtype=draw.dtype, rows=0)
    yield dict(dtype=draw.dtype, rows=3, columns=0)
    if draw.bulk:
        yield dict(dtype=draw.dtype, rows=263 * draw.bulk, columns=269, diagonal=-3)
    yield bad_shape(dtype=draw.dtype, rows=-1)


@dataclasses.dataclass
class Between:
    """Values from `low` up to but not at `high`. test_random.py looks at their distribution."""

    wanted: np.ndarray
    low: float
    high: float

    def check(self, got):
        check_type(got, name_of(self.wanted), self.wanted.shape)
        inside = (wide(got) >= self.low) & (wide(got) < self.high)
        check_each(inside, got, self.wanted, f"outside [{self.low}, {self.high})")


def random_uniform(dtype="f32", shape=(), seed=0, low=0.0, high=1.0):
    return Between(convert(np.full(shape, low), dtype), low, high)


@cases_of("random_uniform", random_uniform, FLOATS)
def random_uniform_cases(draw):
    for shape in [(3, 67), (), (2, 0), (263 * max(draw.bulk, 1), 269)]:
        yield dict(dtype=draw.dtype, shape=shape, seed=2**64 - 1)
        yield dict(dtype=draw.dtype, shape=shape, low=-3.0, high=-2.5)
    yield dict(shape=(5,))
    yield bad_attribute(dtype=draw.dtype, shape=(5,), low=2.0, high=1.0)
    yield bad_attribute(dtype=draw.dtype, shape=(5,), high=np.inf)
    yield bad_shape(dtype=draw.dtype, shape=(-1,))


def random_normal(dtype="f32", shape=(), seed=0, mean=0.0, std=1.0):
    high = np.nextafter(mean + 7 * std, np.inf)
    return Between(convert(np.full(shape, mean), dtype), mean - 7 * std, high)


@cases_of("random_normal", random_normal, FLOATS)
def random_normal_cases(draw):
    for shape in [(3, 67), (), (2, 0), (263 * max(draw.bulk, 1), 269)]:
        yield dict(dtype=draw.dtype, shape=shape, seed=2**64 - 1)
        yield dict(dtype=draw.dtype, shape=shape, mean=40.0, std=0.5)
    yield dict(shape=(5,), mean=2.0, std=0.0)
    yield bad_attribute(dtype=draw.dtype, shape=(5,), std=-1.0)
    yield bad_shape(dtype=draw.dtype, shape=(-1,))


@cases_of("size_of", lambda input, axis=0: Exact(np.int64(input.shape[axis])), MOVABLE)
def size_of_cases(draw):
    yield dict(input=draw(3, 5))
    yield dict(input=draw(3, 5), axis=-1)
    yield dict(input=draw(3, 0), axis=1)
    yield bad_attribute(input=draw(3, 5), axis=2)
    yield bad_attribute(input=draw())
