"""Resampling of the last two axes."""

import math
from fractions import Fraction

import numpy as np
from conformance.dtypes import PLAIN, name_of, wide
from conformance.expectations import Bits, Close
from conformance.table import bad_attribute, bad_dtype, bad_shape, cases_of

NEAREST = {"RESIZE_MODE_NEAREST": 0, "RESIZE_MODE_NEAREST_EXACT": Fraction(1, 2)}
INTERPOLATING = ("RESIZE_MODE_BILINEAR", "RESIZE_MODE_BICUBIC")
# In PyTorch, these leave an axis as it is if its factor keeps its size.
LEAVING_ALONE = ("RESIZE_MODE_NEAREST", "RESIZE_MODE_BILINEAR")


def cubic(distance, a):
    near = (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def weights_of(old, new, step, mode, align_corners, antialias):
    """The [new, old] matrix that resamples one axis."""
    if align_corners:
        centres = np.arange(new) * ((old - 1) / max(new - 1, 1))
    else:
        centres = (np.arange(new) + 0.5) * step - 0.5
    # An antialiasing filter is cut off at the edges. Otherwise the edge elements repeat.
    places = np.arange(old) if antialias else np.arange(-3, old + 3)
    distance = np.abs(places - centres[:, None]) / (max(step, 1) if antialias else 1)
    if mode == "RESIZE_MODE_BILINEAR":
        weights = np.maximum(1 - distance, 0)
    else:
        weights = cubic(distance, -0.5 if antialias else -0.75)
    weights = weights @ (np.clip(places, 0, old - 1)[:, None] == np.arange(old))
    return weights / weights.sum(axis=1, keepdims=True)


def resize(input, mode, size=(), scale_factor=(), align_corners=False, antialias=False):
    axes = []
    for axis, old in zip((0, -1), input.shape[-2:], strict=True):
        factor = Fraction(size[axis], old) if size else Fraction(str(scale_factor[axis]))
        new = math.floor(old * factor)
        is_left_alone = new == old and (antialias or mode in LEAVING_ALONE)
        axes.append((old, new, 1 if is_left_alone else 1 / factor))
    if mode in NEAREST:
        rows, columns = (
            [min(math.floor((i + NEAREST[mode]) * step), old - 1) for i in range(new)]
            for old, new, step in axes
        )
        return Bits(input[..., rows, :][..., columns])
    down, across = (
        weights_of(old, new, float(step), mode, align_corners, antialias) for old, new, step in axes
    )
    x = wide(input)
    return Close(down @ x @ across.T, name_of(input), np.abs(down) @ np.abs(x) @ np.abs(across.T))


TARGETS = [
    dict(size=(13, 35)),
    dict(size=(3, 4)),
    dict(size=(7, 30)),
    dict(size=(1,)),
    dict(scale_factor=(2.0,)),
    dict(scale_factor=(0.625, 1.75)),
    dict(scale_factor=(1.125, 1.0625)),
]


@cases_of("resize", resize, PLAIN)
def resize_cases(draw):
    methods = [dict(mode=mode) for mode in NEAREST]
    for mode in INTERPOLATING:
        if draw.is_float:
            options = [{}, dict(align_corners=True), dict(antialias=True)]
            methods += [dict(option, mode=mode) for option in options]
    for method in methods:
        values = draw.bits if method["mode"] in NEAREST else draw
        for target in TARGETS:
            yield dict(method, **target, input=values(2, 7, 11))
        yield dict(method, input=values(1, 1), size=(3, 2))
        yield dict(method, input=values(2, 2, 301), size=(299, 3))
        yield dict(method, input=values(2, 301, 1), size=(2, 299))
        yield dict(method, input=values(0, 3, 7, 11), size=(5,))
        if draw.dtype in ("f32", "u8"):
            yield dict(method, input=values(3, 211, 307), size=(97, 101))
            yield dict(method, input=values(3, 37, 41), size=(211, 307))
    for mode in [] if draw.is_float else INTERPOLATING:
        yield bad_dtype(input=draw(4, 4), size=(2,), mode=mode)
    nearest = dict(input=draw(4, 4), mode="RESIZE_MODE_NEAREST")
    yield bad_attribute(input=draw(4, 4), size=(2,))
    yield bad_attribute(**nearest)
    yield bad_attribute(**nearest, size=(2,), scale_factor=(2.0,))
    yield bad_attribute(**nearest, size=(2, 2, 2))
    yield bad_attribute(**nearest, size=(2,), align_corners=True)
    yield bad_attribute(**nearest, size=(2,), antialias=True)
    for factor in [0.0, -1.0, np.nan]:
        yield bad_attribute(**nearest, scale_factor=(factor,))
    for shape in [(), (4,), (0, 4)]:
        yield bad_shape(**dict(nearest, input=draw(*shape)), size=(2,))
