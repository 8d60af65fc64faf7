"""Ops whose results, or whose results' shapes, later steps cannot know before they have run."""

import math

import numpy as np
from conformance.dtypes import PLAIN, extremes, wide
from conformance.expectations import Exact
from conformance.table import bad_attribute, bad_program, bad_shape, cases_of

ROUNDINGS = {
    "ROUNDING_FLOOR": math.floor,
    "ROUNDING_CEIL": math.ceil,
    "ROUNDING_NEAREST": round,
    "ROUNDING_TRUNCATE": math.trunc,
}


def to_size(input, rounding=None):
    return Exact(np.int64(ROUNDINGS.get(rounding, int)(wide(input).item())))


@cases_of("to_size", to_size, PLAIN)
def to_size_cases(draw):
    for shape in [(), (1,), (1, 1, 1)]:
        yield dict(input=draw.small(*shape))
    if draw.is_float:
        yield dict(input=draw.of(-0.0))
        for rounding in ROUNDINGS:
            for value in [2.5, 3.5, -2.5, -0.25, 6.75]:
                yield dict(input=draw.of(value), rounding=rounding)
        yield bad_attribute(input=draw.of(2.5))
        for value in [np.nan, np.inf, -np.inf, 2.0**63]:
            yield bad_attribute(input=draw.of(value))
            yield bad_attribute(input=draw.of(value), rounding="ROUNDING_FLOOR")
    else:
        least, greatest = extremes(draw.dtype)
        for value in [least, 2**53 if draw.dtype == "u64" else greatest]:
            yield dict(input=draw.of(value), rounding="ROUNDING_CEIL")
    if draw.dtype == "u64":
        yield bad_attribute(input=np.uint64(2**63))
    for shape in [(2,), (0,), (1, 0)]:
        yield bad_shape(input=draw.small(*shape))
    yield bad_attribute(input=draw.small(), rounding=9)


@cases_of("nonzero", lambda input: Exact(np.argwhere(wide(input) != 0)), PLAIN)
def nonzero_cases(draw):
    for shape in [(67,), (5, 7), (3, 1, 4, 5), (3, 0), (0,)]:
        yield dict(input=draw.small(*shape))
    yield dict(input=draw.specials())
    for shape in [(), (3, 5)]:
        for value in [0, 1, *([-0.0, np.nan] if draw.is_float else [])]:
            yield dict(input=draw.of(np.full(shape, value)))
    if draw.bulk:
        yield dict(input=draw.small(263 * draw.bulk, 269))
        yield dict(input=draw.of(draw.mask(70_001, share=0.001)))


def unique(input, outputs=4):
    _, first, inverse, counts = np.unique(wide(input), True, True, True)
    # Of values that are equal but differ in their bits, such as the two zeros, the first is kept.
    results = (input.ravel()[first], first, inverse.reshape(input.shape), counts)
    return tuple(map(Exact, results[:outputs]))


@cases_of("unique", unique, PLAIN, outputs=4)
def unique_cases(draw):
    for shape in [(67,), (5, 7), (3, 1, 4), (), (1,), (3, 0), (0,)]:
        yield dict(input=draw.small(*shape))
    for outputs in [1, 2, 3]:
        yield dict(input=draw(3, 19), outputs=outputs)
    yield dict(input=draw.sprinkled(2, 131, share=0.7))
    yield dict(input=draw.of(np.ones((3, 5))))
    if draw.is_float:
        for values in [[0.0, -0.0, 1], [-0.0, 0.0, -1], [np.nan] * 3, [np.nan, np.inf, -np.nan]]:
            yield dict(input=draw.of(values))
    if draw.bulk:
        yield dict(input=draw.sprinkled(35_003 * draw.bulk))
        yield dict(input=draw.small(263, 269))
    for outputs in [0, 5]:
        yield bad_program(input=draw(3), outputs=outputs)
