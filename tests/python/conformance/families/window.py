"""Convolution and pooling."""

import functools
import itertools

import numpy as np
from conformance.dtypes import FLOATS, NUMBERS, convert, extremes, name_of, wide
from conformance.expectations import Close, Exact
from conformance.table import bad_attribute, bad_dtype, bad_shape, cases_of


class Windows:
    """Where windows fall on the last axes of a tensor."""

    def __init__(self, sizes, kernel, stride=(1,), padding=(0,), dilation=(1,), ceil_mode=False):
        rank = len(sizes)
        kernel, stride, dilation = (np.resize(each, rank) for each in (kernel, stride, dilation))
        before, after = np.resize(padding, (2, rank))
        spare = sizes + before + after - (dilation * (kernel - 1) + 1)
        counts = spare // stride + 1
        if ceil_mode:
            counts += (spare % stride != 0) & (counts * stride < sizes + before)
        self.kernel, self.stride, self.dilation, self.counts = kernel, stride, dilation, counts
        self.padding = list(zip(before, after, strict=True))

    def taps(self, x, padding, overhang):
        """For each place in the window, what every window has there."""
        lead = [(0, 0)] * (x.ndim - len(self.kernel))
        x = np.pad(x, lead + self.padding, constant_values=padding)
        x = np.pad(x, lead + [(0, step) for step in self.stride], constant_values=overhang)
        for place in itertools.product(*map(range, self.kernel)):
            starts = place * self.dilation
            stops = starts + (self.counts - 1) * self.stride + 1
            yield place, x[(..., *map(slice, starts, stops, self.stride))]


def conv(rank, input, weight, bias=None, weight_scales=None, groups=1, **geometry):
    x, w = wide(input), weight.astype(float)
    x = x if x.ndim == rank + 2 else x[None]
    if weight_scales is not None:
        w = w * wide(weight_scales).reshape(-1, *[1] * (rank + 1))
    bias = 0 if bias is None else wide(bias).reshape(-1, *[1] * rank)
    windows = Windows(x.shape[2:], w.shape[2:], **geometry)
    batch, channels, places = len(x), w.shape[1], windows.counts.prod()

    def correlate(x, w):
        total = sum(
            w[(..., *place)].reshape(groups, len(w) // groups, channels)
            @ tap.reshape(batch, groups, channels, places)
            for place, tap in windows.taps(x, 0, 0)
        )
        return total.reshape(*input.shape[: -rank - 1], len(w), *windows.counts)

    scale = correlate(np.abs(x), np.abs(w)) + np.abs(bias)
    return Close(correlate(x, w) + bias, name_of(input), scale)


def geometries(rank):
    """Lists of one entry, of one for each axis and, for padding, of two for each axis."""
    yield dict(stride=(2,))
    yield dict(stride=(1,), padding=(1,))
    yield dict(stride=(1, 3)[-rank:], padding=(0, 1)[-rank:], dilation=(1, 2)[-rank:])
    yield dict(stride=(2, 1)[:rank], padding=(1, 0, 0, 2)[:: 3 - rank], dilation=(2,))
    yield dict(stride=(5,), padding=(0, 1, 1, 0)[: 2 * rank])


def bad_geometries(rank):
    yield from (dict(stride=(0,)), dict(dilation=(0,)), dict(padding=(-1,)))
    yield from (dict(stride=(1,) * (rank + 1)), dict(padding=(1,) * 3))


def conv_cases(rank, draw):
    sizes, kernel, ones = (9, 19)[-rank:], (2, 3)[-rank:], (1,) * rank

    def operands(channels=3, filters=5, groups=1, kernel=kernel, batch=(2,), sizes=sizes):
        weight = draw(filters, channels // groups, *kernel)
        return dict(input=draw(*batch, channels, *sizes), weight=weight, groups=groups)

    yield dict(input=draw(2, 3, *sizes), weight=draw(5, 3, *kernel))
    for geometry in geometries(rank):
        yield dict(operands(), **geometry, bias=draw(5))
        yield dict(operands(4, 4, groups=4), **geometry)
    yield dict(operands(6, 9, groups=3), bias=draw(9))
    yield dict(operands(3, 6, groups=3), bias=draw(6))
    yield operands(19, 35, kernel=ones)
    yield dict(operands(kernel=ones), padding=(2,), stride=(2,), bias=draw(5))
    yield operands(kernel=sizes)
    yield from (operands(batch=()), operands(batch=(0,)), operands(filters=0))
    yield dict(operands(channels=0), bias=draw(5))
    for other in map(draw.other, FLOATS):
        yield dict(input=draw(2, 3, *sizes), weight=other(5, 3, *kernel), bias=other(5))
    for groups in [1, 2, 4]:
        weight = draw.other("i8").bits(4, 4 // groups, *kernel)
        scaled = dict(weight=weight, weight_scales=draw.other("f32")(4), bias=draw(4))
        yield dict(scaled, input=draw(2, 4, *sizes), groups=groups)
    poisoned = operands()
    poisoned["input"].flat[[0, 77]] = np.nan, np.inf
    yield dict(poisoned, padding=(1,))
    if draw.bulk:
        large, three = (2021,) if rank == 1 else (43, 47), (3,) * rank
        yield dict(operands(19, 35, 1, three, (2,), large), padding=(1,), bias=draw(35))
        yield dict(operands(37, 37, 37, three, (1,), large), padding=(1,))
    if draw.dtype == "f32":
        yield dict(operands(3, 17, 1, (7,) * rank, (5,), large), stride=(2,), padding=(3,))
        yield operands(67, 35, 1, ones, (1,), large)
        yield dict(operands(300, 70, 1, three, (1,), (7,) * rank), padding=(1,))

    good = operands()
    yield bad_shape(**dict(good, weight=draw(5, 2, *kernel)))
    yield bad_shape(**dict(good, weight=draw(5, 3, *kernel, 1)))
    yield bad_shape(**dict(good, input=draw()))
    yield bad_shape(**good, bias=draw(4))
    yield bad_shape(**good, dilation=(10,))
    yield bad_shape(**operands(4, 5, groups=2))
    yield bad_dtype(**dict(good, weight=draw.other("i8")(5, 3, *kernel)))
    yield bad_dtype(**good, weight_scales=draw(5))
    for geometry in [*bad_geometries(rank), dict(groups=0)]:
        yield bad_attribute(**dict(good, **geometry))


def max_pool(rank, input, kernel_size, stride=None, **geometry):
    windows = Windows(input.shape[-rank:], kernel_size, stride or kernel_size, **geometry)
    least = extremes(name_of(input))[0]
    taps = [tap for _, tap in windows.taps(wide(input), least, least)]
    return Exact(convert(np.max(taps, axis=0), name_of(input)), signed_zeros=False)


def avg_pool(rank, input, kernel_size, stride=None, exclude_padding=False, **geometry):
    windows = Windows(input.shape[-rank:], kernel_size, stride or kernel_size, **geometry)

    def total(x, padding=0):
        return sum(tap for _, tap in windows.taps(x, padding, 0))

    x, count = wide(input), total(np.ones(input.shape[-rank:]), not exclude_padding)
    return Close(total(x) / count, name_of(input), total(np.abs(x)) / count)


def pool_cases(rank, choices, draw):
    sizes = (10, 19)[-rank:]
    yield dict(input=draw(2, 3, *sizes), kernel_size=(2,))
    for geometry, choice in itertools.product(geometries(rank), choices):
        yield dict(geometry, **choice, input=draw(2, *sizes), kernel_size=(2, 3)[-rank:])
    for choice in choices:  # A last window would start in the end padding.
        yield dict(choice, input=draw(2, *[5] * rank), kernel_size=(2,), padding=(1,))
    for choice in choices:
        larger = dict(choice, input=draw(2, *[3] * rank), kernel_size=(4,), stride=(2,))
        yield larger if choice.get("ceil_mode") else bad_shape(**larger)
        yield bad_shape(**dict(larger, kernel_size=(5,)))
    yield dict(input=draw(*sizes), kernel_size=sizes)
    yield dict(input=draw(*sizes), kernel_size=(1,))
    yield dict(input=draw(0, *sizes), kernel_size=(2,))
    for value in [np.nan, -np.inf] if draw.is_float else extremes(draw.dtype)[:1]:
        yield dict(input=draw.with_each(value, 19), kernel_size=(3,), stride=(2,))
        yield dict(input=draw.of(np.full(sizes, value)), kernel_size=(3,), padding=(1,))
    if draw.bulk:
        large = draw(3 * draw.bulk, *((23_003,) if rank == 1 else (149, 151)))
        yield dict(input=large, kernel_size=(3,), stride=(2,), padding=(1,))
        yield dict(input=draw(1433, *((49,) if rank == 1 else (7, 7))), kernel_size=(7,))
    yield bad_shape(input=draw(*sizes), kernel_size=(20,))
    yield bad_shape(input=draw(), kernel_size=(1,))
    yield bad_attribute(input=draw(*sizes))
    for geometry in [*bad_geometries(rank), dict(kernel_size=(0,)), dict(padding=(2,))]:
        yield bad_attribute(**{"input": draw(*sizes), "kernel_size": (2,), **geometry})


MAX_CHOICES = [{}, dict(ceil_mode=True)]
AVG_CHOICES = MAX_CHOICES + [dict(choice, exclude_padding=True) for choice in MAX_CHOICES]
for rank in (1, 2):
    for name, reference, dtypes, cases in [
        ("conv", conv, FLOATS, functools.partial(conv_cases, rank)),
        ("max_pool", max_pool, NUMBERS, functools.partial(pool_cases, rank, MAX_CHOICES)),
        ("avg_pool", avg_pool, FLOATS, functools.partial(pool_cases, rank, AVG_CHOICES)),
    ]:
        cases_of(f"{name}{rank}d", functools.partial(reference, rank), dtypes)(cases)
