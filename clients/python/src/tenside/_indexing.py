"""Subscripts, and the ops that pick or replace elements by index."""

from __future__ import annotations

import operator
from typing import Any, Literal

import numpy as np

from tenside._dtypes import DtypeLike
from tenside._errors import InvalidArgument, unsupported
from tenside._graph import current, one_call
from tenside._manipulation import of_rank
from tenside._step_errors import SUBSCRIPT_LABEL
from tenside._steps import apply, apply_many
from tenside._tensor import Operand, Tensor


@one_call
def index(x: Tensor, key: object) -> Tensor:
    """`x[key]`, without knowing the rank of `x`."""
    items = _items(key)
    arrays = [item for item in items if _is_array(item)]
    if len(arrays) > 1 or (arrays and any(_is_integer(item) for item in items)):
        raise unsupported("an array in a subscript beside another array or an integer")

    taken = _axes([item for item in items if item is not None])
    x = apply("slice", input=x, ranges=[_range(axis, item) for axis, item in taken])
    dropped = {axis: operator.index(item) for axis, item in taken if _is_integer(item)}
    for axis, at in dropped.items():
        # Unlike a slice, a split refuses an index out of range, and tells the axis's size.
        sizes = [_clamped(at), 1, -1] if at >= 0 else [-1, 1, _clamped(-1 - at)]
        before, x, _ = apply_many("split", 3, input=x, axis=axis, sizes=sizes)
        current().label(before, SUBSCRIPT_LABEL)
    if dropped:
        x = apply("squeeze", input=x, axes=list(dropped))

    left = _axes([item for item in items if not _is_integer(item)])
    if added := [axis for axis, item in left if item is None]:
        x = apply("expand_dims", input=x, axes=added)
    for axis, item in left:
        if _is_array(item):
            x = take(x, item, axis=axis)
    return x


@one_call
def take(
    x: Operand, indices: Operand, /, *, axis: int | None = None, dtype: DtypeLike | None = None
) -> Tensor:
    """Replaces `axis` by the shape of `indices`. Only a vector needs no `axis`.

    `dtype` is the result's: by default that of `x`, or f32 for small floats and blocks.
    """
    if axis is None:
        x = of_rank(x, 1)
    if isinstance(indices, list) and not indices:
        indices = np.empty(0, np.int64)
    return apply("take", input=x, indices=indices, axis=axis, dtype=dtype)


def take_along_axis(x: Operand, indices: Operand, /, *, axis: int = -1) -> Tensor:
    """Picks elements along `axis` by `indices`, which has the rank of `x`."""
    return apply("take_along_axis", input=x, indices=indices, axis=operator.index(axis))


def scatter(
    x: Operand,
    indices: Operand,
    updates: Operand,
    /,
    *,
    axis: int = -1,
    mode: Literal["set", "add"] = "set",
) -> Tensor:
    """`x` with `updates` set or added where `numpy.put_along_axis` would put them."""
    axis = operator.index(axis)
    return apply("scatter", input=x, indices=indices, updates=updates, axis=axis, mode=mode)


def slice_update(x: Operand, key: object, update: Operand, /) -> Tensor:
    """`x` with `x[key]` replaced by `update`. `key` has slices and `...`, as in `np.s_[:, 2:4]`."""
    items = _items(key)
    if not all(item is Ellipsis or isinstance(item, slice) for item in items):
        raise unsupported("anything but slices and ... in the key of slice_update")
    ranges = [_range(axis, item) for axis, item in _axes(items)]
    return apply("slice_update", input=x, update=update, ranges=ranges)


def _items(key: object) -> list[Any]:
    items = list(key) if isinstance(key, tuple) else [key]
    if sum(item is Ellipsis for item in items) > 1:
        raise InvalidArgument("a subscript has at most one ...", "INVALID_ATTRIBUTE")
    if any(isinstance(item, bool | np.bool_) for item in items):
        raise unsupported("bool subscripts")
    return items


def _is_array(item: object) -> bool:
    return isinstance(item, Tensor | list) or hasattr(item, "__dlpack__")


def _is_integer(item: object) -> bool:
    return not (item is None or item is Ellipsis or isinstance(item, slice) or _is_array(item))


def _axes(items: list[Any]) -> list[tuple[int, Any]]:
    """Each item's axis: counted from the start before `...`, and from the end after it."""
    gap = next((at for at, item in enumerate(items) if item is Ellipsis), len(items))
    return [
        (at if at < gap else at - len(items), item) for at, item in enumerate(items) if at != gap
    ]


def _range(axis: int, item: Any) -> dict[str, int | None]:
    if not isinstance(item, slice):
        return {"axis": axis}
    bounds = {"start": item.start, "stop": item.stop, "step": item.step}
    return {"axis": axis} | {name: _clamped(bound) for name, bound in bounds.items()}


def _clamped(bound: int | None) -> int | None:
    """Python allows bounds of any size, and all of those past an i64 mean the same."""
    return None if bound is None else max(1 - 2**63, min(operator.index(bound), 2**63 - 1))
