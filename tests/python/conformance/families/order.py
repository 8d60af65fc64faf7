"""Sorting and selection."""

import numpy as np
from conformance.dtypes import PLAIN, convert, extremes, name_of, wide
from conformance.expectations import Exact
from conformance.table import bad_attribute, bad_dtype, bad_shape, cases_of


def order_of(input, axis, descending, passes=True):
    """Stable, with NaN as the largest value and the elements that do not pass last."""
    ranks = np.unique(wide(input), return_inverse=True)[1].reshape(input.shape)
    keys = np.where(passes, -ranks if descending else ranks, input.size)
    return np.argsort(keys, axis, kind="stable")


def argsort(input, axis=-1, descending=False):
    return Exact(order_of(input, axis, descending))


def sort(input, axis=-1, descending=False):
    return Exact(np.take_along_axis(input, order_of(input, axis, descending), axis))


def top_k(input, k=0, axis=-1, smallest=False, mask=True):
    passes = np.broadcast_to(mask, input.shape)
    order = order_of(input, axis, not smallest, passes)
    order = order.take(range(min(k, input.shape[axis])), axis)
    found, values = (np.take_along_axis(each, order, axis) for each in (passes, input))
    worst = convert(extremes(name_of(input))[smallest], name_of(input))
    return Exact(np.where(found, values, worst)), Exact(np.where(found, order, -1))


@cases_of("sort", sort, PLAIN)
@cases_of("argsort", argsort, PLAIN)
def sort_cases(draw):
    yield dict(input=draw(3, 67))
    for descending in [False, True]:
        yield dict(input=draw.small(67, 3), axis=0, descending=descending)
        yield dict(input=draw.sprinkled(2, 131, 3, share=0.5), axis=1, descending=descending)
    for shape in [(1,), (3, 0), (0, 3)]:
        yield dict(input=draw(*shape))
    if draw.bulk:
        yield dict(input=draw.sprinkled(35_003 * draw.bulk), descending=draw.dtype != "f64")
        yield dict(input=draw(263, 269), axis=int(draw.dtype != "f32"))
    yield bad_attribute(input=draw(3, 4), axis=2)
    yield bad_attribute(input=draw())


@cases_of("top_k", top_k, PLAIN, outputs=2)
def top_k_cases(draw):
    for k in [5, 0, 1, 67, 2**63 - 1]:
        yield dict(input=draw(3, 67), k=k)
    for smallest in [False, True]:
        options = dict(smallest=smallest)
        yield dict(options, input=draw.small(67, 3), k=20, axis=0)
        yield dict(options, input=draw.sprinkled(2, 131, 3, share=0.5), k=40, axis=-2)
        yield dict(options, input=draw.sprinkled(9, 19, share=0.5), k=9, mask=draw.mask(9, 19))
        yield dict(options, input=draw(4, 67), k=3, mask=draw.mask(67))
        yield dict(options, input=draw(4, 5), k=2, mask=np.array([[True], [False]] * 2))
        for value in extremes(draw.dtype):  # An element that passes may equal the filler.
            yield dict(options, input=draw.of(np.full(9, value)), k=7, mask=draw.mask(9))
    yield dict(input=draw(3, 0), k=2)
    yield dict(input=draw(0, 3), k=2)
    if draw.bulk:
        long = 35_003 * draw.bulk
        yield dict(input=draw(long), k=10)
        yield dict(input=draw.small(2, long), k=1000, smallest=True, mask=draw.mask(long))
        yield dict(input=draw.of(np.arange(long)), k=33)
        yield dict(input=draw(263, 269), k=7, axis=int(draw.dtype != "f32"))
    yield bad_attribute(input=draw(5), k=-1)
    yield bad_attribute(input=draw(), k=1)
    yield bad_dtype(input=draw(5), k=1, mask=draw.other("u8")(5))
    yield bad_shape(input=draw(5), k=1, mask=draw.mask(2, 5))
