"""Reductions and sorting. Unless an op says otherwise, `axis=None` means all axes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, overload

from tenside._dtypes import DtypeLike
from tenside._errors import InvalidArgument, unsupported
from tenside._manipulation import astype, expand_dims, is_empty_axes, require_rank
from tenside._tensor import (
    Operand,
    Size,
    Tensor,
    apply_multi_output_op,
    apply_op,
    single_rpc,
)

Axes: TypeAlias = "int | Sequence[int] | None"


@single_rpc
def _reduce(
    op: str, x: Operand, axis: Axes, keepdims: bool, dtype: DtypeLike | None = None, **rest: float
) -> Tensor:
    if is_empty_axes(axis):
        # The server cannot reduce over no axes, so reduce over a new axis of size 1 instead.
        x = expand_dims(x, -1)
        axis = -1
        keepdims = False
    if dtype is None:
        return apply_op(op, input=x, axes=axis, keepdims=keepdims, **rest)
    return astype(apply_op(op, input=astype(x, dtype), axes=axis, keepdims=keepdims, **rest), dtype)


def sum(
    x: Operand, /, *, axis: Axes = None, dtype: DtypeLike | None = None, keepdims: bool = False
) -> Tensor:
    """The sum, after converting to `dtype` if given. Otherwise bools and integers give 64 bits."""
    return _reduce("sum", x, axis, keepdims, dtype)


def prod(
    x: Operand, /, *, axis: Axes = None, dtype: DtypeLike | None = None, keepdims: bool = False
) -> Tensor:
    """The product. Its dtype follows the same rules as for `sum`."""
    return _reduce("prod", x, axis, keepdims, dtype)


def mean(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean, for floats."""
    return _reduce("mean", x, axis, keepdims)


def var(
    x: Operand, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    """The variance: the sum of squared deviations from the mean, divided by `n - correction`."""
    return _reduce("var", x, axis, keepdims, correction=correction)


def max(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest element, or NaN if any element is NaN."""
    return _reduce("max", x, axis, keepdims)


def min(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest element, or NaN if any element is NaN."""
    return _reduce("min", x, axis, keepdims)


def any(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether any element is non-zero."""
    return _reduce("any", x, axis, keepdims)


def all(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether every element is non-zero."""
    return _reduce("all", x, axis, keepdims)


def vector_norm(
    x: Operand, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """The norm of order `ord`, as the array API's `linalg.vector_norm`."""
    return _reduce("vector_norm", x, axis, keepdims, p=ord)


def argmax(x: Operand, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first largest element, or of the first NaN."""
    return apply_op("argmax", input=x, axis=axis, keepdims=keepdims)


def argmin(x: Operand, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first smallest element, or of the first NaN."""
    return apply_op("argmin", input=x, axis=axis, keepdims=keepdims)


@single_rpc
def _accumulate(
    op: str, x: Operand, axis: int | None, dtype: DtypeLike | None, initial: int | None
) -> Tensor:
    """Applies a cumulative op. If `initial` is given, it goes before the results."""
    if axis is None:
        x = require_rank(x, 1)
        axis = 0
    totals = apply_op(op, input=x if dtype is None else astype(x, dtype), axis=axis)
    if initial is not None:
        totals = apply_op("pad", input=totals, borders=[{"axis": axis, "before": 1}], fill=initial)
    return totals if dtype is None else astype(totals, dtype)


def cumulative_sum(
    x: Operand,
    /,
    *,
    axis: int | None = None,
    dtype: DtypeLike | None = None,
    include_initial: bool = False,
) -> Tensor:
    """Running sums, which start with 0 if `include_initial`. Only a vector may omit `axis`."""
    return _accumulate("cumulative_sum", x, axis, dtype, 0 if include_initial else None)


def cumulative_prod(
    x: Operand,
    /,
    *,
    axis: int | None = None,
    dtype: DtypeLike | None = None,
    include_initial: bool = False,
) -> Tensor:
    """Running products, which start with 1 if `include_initial`. Only a vector may omit `axis`."""
    return _accumulate("cumulative_prod", x, axis, dtype, 1 if include_initial else None)


class TopK(NamedTuple):
    """The result of `top_k`."""

    values: Tensor
    indices: Tensor


def top_k(
    x: Operand,
    k: Size,
    /,
    *,
    axis: int = -1,
    mode: Literal["largest", "smallest"] = "largest",
    mask: Operand | None = None,
) -> TopK:
    """The `k` largest or smallest elements along `axis`, most extreme first, and their indices.

    If the axis has fewer than `k` elements, all are returned. Only elements where the bool `mask`
    is true are considered. If there are too few of those, the remaining indices are -1.
    """
    if mode not in ("largest", "smallest"):
        raise InvalidArgument(
            f"mode must be largest or smallest, not {mode!r}", "INVALID_ATTRIBUTE"
        )
    axis = operator.index(axis)
    smallest = mode == "smallest"
    return TopK(
        *apply_multi_output_op("top_k", 2, input=x, k=k, axis=axis, smallest=smallest, mask=mask)
    )


def sort(x: Operand, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """Sorts along `axis`, with NaN as the largest value. It is stable even with `stable=False`."""
    return apply_op("sort", input=x, axis=operator.index(axis), descending=descending)


def argsort(
    x: Operand, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    """The indices that would sort `x` along `axis`, in the same order as `sort`."""
    return apply_op("argsort", input=x, axis=operator.index(axis), descending=descending)


@overload
def unique(x: Operand, /) -> Tensor: ...
@overload
def unique(
    x: Operand,
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: None = None,
) -> Any: ...
@single_rpc
def unique(
    x: Operand,
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """The distinct elements in rising order, as `numpy.unique` gives them. NaNs count as one.

    With any of the flags the result is a tuple, which goes on with the flat index of each value's
    first occurrence, each element's position among the values, and each value's count.
    """
    if axis is not None:
        raise unsupported("unique with an axis")
    flags = (True, return_index, return_inverse, return_counts)
    wanted = [index for index, flag in enumerate(flags) if flag]
    outputs = apply_multi_output_op("unique", wanted[-1] + 1, input=x)
    return tuple(outputs[index] for index in wanted) if len(wanted) > 1 else outputs[0]
