"""Ops that scale elements by a statistic of their row or channel."""

import numpy as np
from conformance.dtypes import FLOATS, compute_type, float_info, name_of, wide
from conformance.expectations import Close
from conformance.families.reduce import mean, norm_of
from conformance.table import bad_attribute, bad_dtype, bad_shape, cases_of


def log_shares(x, axis):
    shifted = x - np.max(x, axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


def softmax(input, axis=-1):
    return Close(np.exp(log_shares(wide(input), axis)), name_of(input))


def log_softmax(input, axis=-1):
    wanted = log_shares(wide(input), axis)
    # The logarithm of a sum near 1 has that sum's absolute error.
    return Close(wanted, name_of(input), np.maximum(np.abs(wanted), 1))


def row_cases(draw):
    """Rows of every length, along every axis."""
    yield dict(input=draw(5, 67))
    for shape, axis in [((3, 4, 5), 0), ((3, 19, 5), -2), ((3, 1), 1), ((0, 3), 1), ((3, 0), 1)]:
        yield dict(input=draw(*shape), axis=axis)
    yield dict(input=draw.of(np.zeros((2, 19))))
    for value in [np.nan, np.inf, -np.inf]:
        yield dict(input=np.concatenate([draw.with_each(value, 19), draw(2, 19)]))
    if draw.bulk:
        yield dict(input=draw(263 * draw.bulk, 269))
        yield dict(input=draw(2, 35_003 * draw.bulk))
        yield from (dict(input=draw(259, 256)), dict(input=draw(17, 4096)))
    if draw.dtype == "f32":
        yield dict(input=draw(23_003, 3))
        yield dict(input=draw(263, 269), axis=0)
    yield bad_attribute(input=draw(3, 4), axis=2)
    yield bad_attribute(input=draw())


@cases_of("softmax", softmax, FLOATS)
@cases_of("log_softmax", log_softmax, FLOATS)
def softmax_cases(draw):
    yield from row_cases(draw)
    for centre, spread in [(1000, 1), (-1000, 1), (0, 200)]:
        yield dict(input=draw.of(centre + spread * draw.rng.standard_normal((5, 67))))
    yield dict(input=draw.of(np.full((2, 19), -np.inf)))


def affine(input, normalised, weight, bias, scale=None):
    weight, bias = 1 if weight is None else wide(weight), 0 if bias is None else wide(bias)
    scale = np.abs((normalised if scale is None else scale) * weight) + np.abs(bias)
    return Close(normalised * weight + bias, name_of(input), scale)


def layer_norm(input, weight=None, bias=None, axis=-1, eps=1e-5):
    x, axes = wide(input), tuple(range(axis % input.ndim, input.ndim))
    centred = x - mean(x, axes, True)
    variance = mean(centred**2, axes, True)
    # In a row of equal elements, only the mean's rounding error is left to be magnified.
    scale = np.where(variance < 1e-24, x, centred) / np.sqrt(variance + eps)
    return affine(input, centred / np.sqrt(variance + eps), weight, bias, scale)


def rms_norm(input, weight=None, axis=-1, eps=None):
    x, axes = wide(input), tuple(range(axis % input.ndim, input.ndim))
    eps = float(float_info(compute_type(name_of(input))).eps) if eps is None else eps
    return affine(input, x / np.sqrt(mean(x * x, axes, True) + eps), weight, None)


@cases_of("rms_norm", rms_norm, FLOATS)
def rms_norm_cases(draw):
    yield from row_cases(draw)
    for dtype in FLOATS:
        yield dict(input=draw(5, 67), weight=draw.other(dtype)(67), eps=0.25)
    for shape in [(4, 5), (5,), (4, 1), ()]:
        yield dict(input=draw(3, 4, 5), weight=draw(*shape), axis=1)
    for size in [3e-4, 1e-8, 300]:  # Where the default eps shows, and past f16's range if squared.
        yield dict(input=draw.of(size * draw.rng.standard_normal((5, 67))))
    if draw.bulk:
        yield dict(input=draw(263, 269), weight=draw(269))
    yield bad_shape(input=draw(3, 4), weight=draw(3))
    yield bad_shape(input=draw(3, 4), weight=draw(3, 4))
    yield bad_dtype(input=draw(3, 4), weight=draw.other("i32")(4))
    yield bad_attribute(input=draw(3, 4), eps=-1.0)


@cases_of("layer_norm", layer_norm, FLOATS)
def layer_norm_cases(draw):
    yield from rms_norm_cases(draw)
    for dtype in FLOATS:
        yield dict(input=draw(5, 67), weight=draw(67), bias=draw.other(dtype)(67))
    yield dict(input=draw(3, 4, 5), bias=draw(4, 1), axis=-2)
    yield dict(input=draw.of(30 + draw.rng.standard_normal((5, 67))))
    yield bad_shape(input=draw(3, 4), bias=draw(3))


def batch_norm(input, mean, variance, weight=None, bias=None, eps=1e-5):
    mean, variance, weight, bias = (
        None if each is None else wide(each).reshape(len(each), *[1] * (input.ndim - 2))
        for each in (mean, variance, weight, bias)
    )
    x, deviation = wide(input), np.sqrt(variance + eps)
    scale = (np.abs(x) + np.abs(mean)) / deviation
    return affine(input, (x - mean) / deviation, weight, bias, scale)


@cases_of("batch_norm", batch_norm, FLOATS)
def batch_norm_cases(draw):
    def statistics(source, channels):
        return dict(mean=source(channels), variance=source.positive(channels))

    shapes = [(2, 3, 5, 7), (5, 67), (2, 3, 67), (0, 3, 2), (2, 0, 2)]
    for shape in shapes + ([(draw.bulk, 37, 43, 47)] if draw.bulk else []):
        scaling = dict(weight=draw(shape[1]), bias=draw(shape[1]))
        yield dict(statistics(draw, shape[1]), **scaling, input=draw(*shape))
    for other in map(draw.other, FLOATS):
        yield dict(statistics(other, 3), input=draw(2, 3, 19), weight=other(3), eps=0.25)
        yield dict(statistics(draw, 3), input=draw(2, 3, 19), bias=other(3))
    yield dict(input=draw(2, 3, 19), mean=draw(3), variance=draw.of([0, 1e-5, 1]))
    yield bad_shape(**statistics(draw, 4), input=draw(2, 3, 4))
    yield bad_shape(**statistics(draw, 3), input=draw(2, 3), weight=draw(2))
    yield bad_shape(**statistics(draw, 3), input=draw(3))
    yield bad_shape(**statistics(draw, 1), input=draw())
    yield bad_dtype(**statistics(draw.other("i32"), 3), input=draw(2, 3))


def normalize(input, axis=-1, p=2.0, eps=1e-12):
    x = wide(input)
    return Close(x / np.maximum(norm_of(x, axis, True, p), eps), name_of(input))


@cases_of("normalize", normalize, FLOATS)
def normalize_cases(draw):
    yield from row_cases(draw)
    for p in [1.0, 3.0, 0.5, np.inf]:
        yield dict(input=draw(5, 67), p=p)
    yield dict(input=draw(19, 3), eps=1.5)
    yield dict(input=draw.of(np.full(67, 300.0)))
