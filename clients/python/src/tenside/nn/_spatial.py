"""Convolution, pooling, padding and resizing."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from tenside._arrays import as_array
from tenside._errors import InvalidArgument, reject_if_set, unsupported
from tenside._manipulation import require_rank
from tenside._steps import as_size_list
from tenside._tensor import (
    Operand,
    Size,
    Tensor,
    apply_op,
    single_rpc,
)

Ints: TypeAlias = "int | Sequence[int]"
Padding: TypeAlias = "Ints | Literal['valid', 'same']"

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_NEAREST_MODES = {"nearest": "nearest", "nearest-exact": "nearest_exact"}


def conv1d(
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    weight_scales: Operand | None = None,
) -> Tensor:
    """Cross-correlation over the last axis. Weights of dtype i8 need `weight_scales`."""
    return _conv(1, input, weight, bias, stride, padding, dilation, groups, weight_scales)


def conv2d(
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    weight_scales: Operand | None = None,
) -> Tensor:
    """Cross-correlation over the last two axes. Weights of dtype i8 need `weight_scales`."""
    return _conv(2, input, weight, bias, stride, padding, dilation, groups, weight_scales)


def _conv(
    rank: int,
    input: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Ints,
    padding: Padding,
    dilation: Ints,
    groups: int,
    weight_scales: Operand | None,
) -> Tensor:
    if isinstance(padding, str):
        if padding not in ("valid", "same"):
            raise unsupported(f"padding={padding!r}")
        padding = 0 if padding == "valid" else _same_padding(rank, weight, stride, dilation)
    return apply_op(
        f"conv{rank}d",
        input=input,
        weight=weight,
        bias=bias,
        weight_scales=weight_scales,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
    )


def _same_padding(rank: int, weight: Operand, stride: Ints, dilation: Ints) -> list[int]:
    """The padding before each axis, then after each. An odd total puts the extra element after."""
    if np.any(np.not_equal(stride, 1)):
        raise unsupported("padding='same' with a stride")
    shape = (weight if isinstance(weight, Tensor) else as_array(weight)).shape
    totals = np.multiply([operator.index(size) - 1 for size in shape[-rank:]], dilation)
    return [*(totals // 2), *(totals - totals // 2)]


def max_pool1d(
    input: Operand,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """The largest element of each window over the last axis."""
    reject_if_set(return_indices=return_indices)
    window = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
    return apply_op("max_pool1d", input=input, dilation=dilation, ceil_mode=ceil_mode, **window)


def max_pool2d(
    input: Operand,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """The largest element of each window over the last two axes."""
    reject_if_set(return_indices=return_indices)
    window = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
    return apply_op("max_pool2d", input=input, dilation=dilation, ceil_mode=ceil_mode, **window)


def avg_pool1d(
    input: Operand,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window over the last axis."""
    window = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
    exclude = not count_include_pad
    return apply_op(
        "avg_pool1d", input=input, ceil_mode=ceil_mode, exclude_padding=exclude, **window
    )


def avg_pool2d(
    input: Operand,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window over the last two axes."""
    reject_if_set(divisor_override=divisor_override)
    window = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
    exclude = not count_include_pad
    return apply_op(
        "avg_pool2d", input=input, ceil_mode=ceil_mode, exclude_padding=exclude, **window
    )


def pad(
    input: Operand,
    pad: Sequence[Size],
    mode: Literal["constant", "reflect", "replicate", "circular"] = "constant",
    value: float | None = None,
) -> Tensor:
    """Pads `input`. `pad` has the sizes before and after each axis, starting from the last axis."""
    if mode not in _PAD_MODES or (value and mode != "constant"):
        raise unsupported(f"pad with mode={mode!r} and value={value!r}")
    if len(pad) % 2:
        raise InvalidArgument("pad takes two sizes for each axis", "INVALID_ATTRIBUTE")
    borders = [
        {"axis": -1 - at, "before": pad[2 * at], "after": pad[2 * at + 1]}
        for at in range(len(pad) // 2)
    ]
    fill = value if mode == "constant" else None
    return apply_op("pad", input=input, borders=borders, mode=_PAD_MODES[mode], fill=fill)


@single_rpc
def interpolate(
    input: Operand,
    size: Size | Sequence[Size] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: Literal["nearest", "nearest-exact", "bilinear", "bicubic"] = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resamples the last two axes to `size`, or by `scale_factor`."""
    reject_if_set(recompute_scale_factor=recompute_scale_factor)
    if mode in _NEAREST_MODES:
        reject_if_set(align_corners=align_corners, antialias=antialias)
        target = scale_factor if size is None else size
        if target is None or len(as_size_list(target)) == 1:
            # With one number, PyTorch resizes one axis at rank 3 and three axes at rank 5. Tenside
            # always resizes two, so only rank 4 gives the same result.
            input = require_rank(input, 4)
    elif mode not in ("bilinear", "bicubic"):
        raise unsupported(f"interpolate with mode={mode!r}")
    return apply_op(
        "resize",
        input=input,
        size=size,
        scale_factor=scale_factor,
        mode=_NEAREST_MODES.get(mode, mode),
        align_corners=align_corners,
        antialias=antialias,
    )
