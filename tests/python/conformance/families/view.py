"""Ops that give another look at the same elements."""

import numpy as np
from conformance import layouts
from conformance.dtypes import ADDRESSABLE, MOVABLE
from conformance.expectations import Bits
from conformance.table import (
    bad_attribute,
    bad_dtype,
    bad_program,
    bad_shape,
    cases_of,
    past_limit,
)
from wire import NUMPY_DTYPES


def transpose(input, axes=()):
    return Bits(input.transpose(axes) if axes or input.ndim < 2 else input.mT)


@cases_of("transpose", transpose, MOVABLE)
def transpose_cases(draw):
    yield dict(input=draw.bits(3, 5))
    yield dict(input=draw.bits(2, 3, 5))
    yield dict(input=draw.bits(2, 3, 4, 5), axes=(2, -1, 0, 1))
    yield dict(input=draw.bits(2, 0, 3), axes=(1, 2, 0))
    yield dict(input=draw.bits(5), axes=(0,))
    yield dict(input=draw.bits(*[2, 1] * 8), axes=tuple(range(15, -1, -1)))
    if draw.bulk:
        yield dict(input=draw.bits(263 * draw.bulk, 269))
        yield dict(input=draw.bits(37 * draw.bulk, 41, 43), axes=(1, 2, 0))
    yield bad_shape(input=draw(5))
    yield bad_shape(input=draw())
    for axes in [(0,), (0, 0), (0, -2), (0, 2), (0, 1, 2)]:
        yield bad_attribute(input=draw(3, 5), axes=axes)


def index_of(ranges, rank):
    """A list of Range messages as a NumPy index."""
    index = [slice(None)] * rank
    for part in ranges:
        index[part.get("axis", 0)] = slice(part.get("start"), part.get("stop"), part.get("step"))
    return (*index, ...)


RANGES = [
    [dict(axis=0, start=1, stop=3)],
    [dict(axis=-1, start=-5, step=2), dict(axis=0, stop=-1)],
    [dict(axis=1, step=-1)],
    [dict(axis=1, start=5, stop=0, step=-3)],
    [dict(axis=1, start=100, stop=-100, step=-2)],
    [dict(axis=1, start=-100, stop=100)],
    [dict(axis=1, start=-(2**63), stop=2**63 - 1, step=2**63 - 1)],
    [dict(axis=1, step=-(2**63))],
    [dict(axis=0, start=3, stop=1)],
    [dict(axis=0, start=4)],
    [dict(axis=0, start=-100, step=-1)],
    [],
]
BAD_RANGES = [[dict(axis=0, step=0)], [dict(axis=2)], [dict(axis=1), dict(axis=-1)]]


def slice_(input, ranges=()):
    return Bits(input[index_of(ranges, input.ndim)])


@cases_of("slice", slice_, MOVABLE)
def slice_cases(draw):
    for ranges in RANGES:
        yield dict(input=draw.bits(4, 7), ranges=ranges)
    yield dict(input=draw.bits(0, 3), ranges=[dict(axis=0, step=-1)])
    yield dict(input=draw.bits())
    for ranges in BAD_RANGES:
        yield bad_attribute(input=draw(4, 7), ranges=ranges)


def broadcast_to(input, shape=(), like=None):
    return Bits(np.broadcast_to(input, shape if like is None else like.shape))


@cases_of("broadcast_to", broadcast_to, MOVABLE)
def broadcast_to_cases(draw):
    yield dict(input=draw.bits(3, 1), shape=(2, 3, 67))
    yield dict(input=draw.bits(), shape=(2, 3))
    yield dict(input=draw.bits())
    yield dict(input=draw.bits(1, 3), shape=(0, 3))
    yield dict(input=draw.bits(5), like=draw.mask(4, 5))
    for shape in [(3, 4), (5,), (3, 1), (-1, 5), (0, 5)]:
        yield bad_shape(input=draw(3, 5), shape=shape)
    yield past_limit(input=draw(), shape=(1,) * 17)


@cases_of("squeeze", lambda input, axes=None: Bits(input.squeeze(axes)), MOVABLE)
def squeeze_cases(draw):
    yield dict(input=draw.bits(1, 3, 1, 5))
    yield dict(input=draw.bits(1, 3, 1, 5, 1), axes=(-1, 0))
    yield dict(input=draw.bits(1, 0))
    yield dict(input=draw.bits(1, 1))
    yield dict(input=draw.bits())
    yield bad_shape(input=draw(1, 3), axes=(1,))
    yield bad_attribute(input=draw(1, 3), axes=(0, -2))
    yield bad_attribute(input=draw(1, 3), axes=(2,))


@cases_of("expand_dims", lambda input, axes=(): Bits(np.expand_dims(input, axes)), MOVABLE)
def expand_dims_cases(draw):
    for axes in [(0,), (-1,), (3, 1), (-4, 2), ()]:
        yield dict(input=draw.bits(3, 5), axes=axes)
    yield dict(input=draw.bits(), axes=(0, 1))
    yield dict(input=draw.bits(0), axes=(1,))
    yield bad_attribute(input=draw(3, 5), axes=(3,))
    yield bad_attribute(input=draw(3, 5), axes=(0, -4))
    yield past_limit(input=draw(3, 5), axes=tuple(range(15)))


def split(input, axis=0, sizes=(), outputs=2):
    length = input.shape[axis]
    sizes = [length - sum(sizes) - 1 if size == -1 else size for size in sizes]
    return tuple(map(Bits, np.split(input, np.cumsum(sizes)[:-1] if sizes else outputs, axis)))


@cases_of("split", split, MOVABLE, outputs=2)
def split_cases(draw):
    yield dict(input=draw.bits(4, 9))
    yield dict(input=draw.bits(4, 9), axis=-1, outputs=3)
    yield dict(input=draw.bits(4, 9), axis=1, sizes=(2, 0, 7), outputs=3)
    yield dict(input=draw.bits(4, 9), axis=1, sizes=(2, -1, 3), outputs=3)
    yield dict(input=draw.bits(4, 9), outputs=1)
    yield dict(input=draw.bits(0, 3))
    for sizes in [(), (4, 4), (10, -1), (-1, -1), (-2, 11)]:
        yield bad_shape(input=draw(4, 9), axis=1, sizes=sizes)
    yield bad_program(input=draw(4, 9), sizes=(1, 1, 2))
    yield bad_attribute(input=draw())


def as_strided(input, shape=(), strides=(), offset=0):
    places = sum((i * s for i, s in zip(np.indices(shape), strides, strict=True)), offset)
    return Bits(input.ravel()[places])


@cases_of("as_strided", as_strided, ADDRESSABLE)
def as_strided_cases(draw):
    # The result depends on the input's strides, so it is the same in contiguous layouts only.
    x = dict(input=draw.bits(4, 6), layouts=[layouts.offset])
    yield dict(x, shape=(22, 3), strides=(1, 1))
    yield dict(x, shape=(4,), strides=(7,), offset=2)
    yield dict(x, shape=(3, 2), strides=(-6, -1), offset=13)
    yield dict(x, shape=(5, 2), strides=(0, 23))
    yield dict(x, shape=(0, 2), strides=(100, 1))
    yield dict(x, offset=23)
    yield bad_shape(**x, shape=(4,), strides=(7,), offset=3)
    yield bad_shape(**x, shape=(2,), strides=(-1,))
    yield bad_shape(**x, offset=-1)
    yield bad_shape(**x, shape=(5,), strides=(2**62,))
    yield bad_shape(**x, shape=(2, 2), strides=(1,))
    yield bad_shape(input=draw(0), shape=(1,), strides=(1,))


def bitcast(input, dtype):
    return Bits(np.array(input, order="C").view(NUMPY_DTYPES[dtype]))


@cases_of("bitcast", bitcast, ADDRESSABLE)
def bitcast_cases(draw):
    width = NUMPY_DTYPES[draw.dtype].itemsize
    for dtype in ["u8", "f8e5m2", "i16", "bf16", "f32", "u32", "f64", "i64"]:
        if NUMPY_DTYPES[dtype].itemsize == width:
            yield dict(input=draw.bits(3, 8), dtype=dtype)
            yield dict(input=draw.bits(), dtype=dtype)
        else:
            narrower = NUMPY_DTYPES[dtype].itemsize < width
            views = [layouts.offset, layouts.inset] if narrower else []
            yield dict(input=draw.bits(3, 8), dtype=dtype, layouts=views)
            yield dict(input=draw.bits(0, 8), dtype=dtype, layouts=[])
            yield bad_shape(input=draw(3, 8), dtype=dtype, layouts=[layouts.transposed])
            yield bad_shape(input=draw(), dtype=dtype)
    if width < 8:
        yield bad_shape(input=draw(4, 3), dtype="i64")
    yield bad_dtype(input=draw(3))


def reshape(input, shape=(), like=None):
    return Bits(input.reshape(shape if like is None else like.shape))


@cases_of("reshape", reshape, MOVABLE)
def reshape_cases(draw):
    for shape in [(24, 5), (-1,), (4, 2, 3, 5), (4, 30), (5, -1, 3), (1, 4, 1, 6, 5, 1)]:
        yield dict(input=draw.bits(4, 6, 5), shape=shape)
    yield dict(input=draw.bits(4, 6), like=draw.mask(3, 8))
    yield dict(input=draw.bits(1, 1))
    yield dict(input=draw.bits(), shape=(1, -1))
    yield dict(input=draw.bits(3, 0), shape=(0, 7))
    yield dict(input=draw.bits(3, 0), shape=(5, -1))
    for shape in [(5, 5), (5, -1), (-1, -1), (-2, -12), (), (2**62, 4, 6)]:
        yield bad_shape(input=draw(4, 6), shape=shape)
    yield bad_shape(input=draw(3, 0), shape=(0, -1))


def flatten(input, start_axis=0, end_axis=-1):
    shape = input.shape or (1,)
    start, end = start_axis % len(shape), end_axis % len(shape) + 1
    return Bits(input.reshape(*shape[:start], np.prod(shape[start:end]), *shape[end:]))


@cases_of("flatten", flatten, MOVABLE)
def flatten_cases(draw):
    yield dict(input=draw.bits(2, 3, 4, 5))
    yield dict(input=draw.bits(2, 3, 4, 5), start_axis=1)
    yield dict(input=draw.bits(2, 3, 4, 5), start_axis=-3, end_axis=2)
    yield dict(input=draw.bits(2, 3), end_axis=0)
    yield dict(input=draw.bits(2, 0, 3), start_axis=1)
    yield dict(input=draw.bits())
    yield bad_attribute(input=draw(2, 3, 4), start_axis=2, end_axis=1)
    yield bad_attribute(input=draw(2, 3, 4), end_axis=3)


def unflatten(input, axis=0, sizes=()):
    axis %= input.ndim
    sizes = np.empty(input.shape[axis]).reshape(sizes).shape
    return Bits(input.reshape(*input.shape[:axis], *sizes, *input.shape[axis + 1 :]))


@cases_of("unflatten", unflatten, MOVABLE)
def unflatten_cases(draw):
    yield dict(input=draw.bits(6, 5), sizes=(2, 3))
    yield dict(input=draw.bits(5, 12), axis=-1, sizes=(2, -1, 3))
    yield dict(input=draw.bits(0, 12), axis=1, sizes=(-1, 4))
    yield bad_shape(input=draw(6, 5), sizes=(4, -1))
    yield bad_shape(input=draw(6, 5), sizes=(2, 2))
    yield bad_attribute(input=draw(), sizes=(1,))
