"""Translates a Python subscript, as in `x[0, None, ..., 1:]`, into steps."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tenside._errors import InvalidArgument, unsupported
from tenside._graph import Graph
from tenside._placeholders import TracedSize, is_dynamic
from tenside._step_errors import SUBSCRIPT_PREFIX
from tenside._steps import record_multi_output_op, record_op
from tenside._value import V, Value


def record_subscript(graph: Graph[V], x: V, key: object) -> V:
    """Records `x[key]`. It does not need the rank of `x`, so it also works in a trace."""
    items = _key_items(key)
    arrays = [item for item in items if _is_array(item)]
    if len(arrays) > 1 or (arrays and any(_is_integer(item) for item in items)):
        raise unsupported("a subscript that combines an array with another array or an integer")

    by_input_axis = _with_axes([item for item in items if item is not None])
    ranges = [_slice_range(axis, item) for axis, item in by_input_axis]
    x = record_op(graph, "slice", input=x, ranges=ranges)
    integers = {axis: item for axis, item in by_input_axis if _is_integer(item)}
    for axis, index in integers.items():
        x = _record_index(graph, x, axis, index)
    if integers:
        x = record_op(graph, "squeeze", input=x, axes=list(integers))

    by_output_axis = _with_axes([item for item in items if not _is_integer(item)])
    if new_axes := [axis for axis, item in by_output_axis if item is None]:
        x = record_op(graph, "expand_dims", input=x, axes=new_axes)
    for axis, item in by_output_axis:
        if _is_array(item):
            x = record_op(graph, "take", input=x, indices=as_indices(item), axis=axis)
    return x


def _record_index(graph: Graph[V], x: V, axis: int, index: Any) -> V:
    """Narrows an axis to the one element at `index`, and keeps the axis."""
    if isinstance(index, TracedSize):
        taken = record_op(graph, "take", input=x, indices=index, axis=axis)
        return record_op(graph, "expand_dims", input=taken, axes=[axis])
    # A slice would clamp an index that is out of range. A split rejects it, with an error that
    # includes the size of the axis.
    index = operator.index(index)
    skipped = _clamp_to_i64(index if index >= 0 else -1 - index)
    sizes = [skipped, 1, -1] if index >= 0 else [-1, 1, skipped]
    before, x, _ = record_multi_output_op(graph, "split", 3, input=x, axis=axis, sizes=sizes)
    graph.set_name_prefix(before, SUBSCRIPT_PREFIX)
    return x


def slice_update_ranges(key: object) -> list[dict[str, object]]:
    """Converts the key of `slice_update`, which may have only slices and `...`, to ranges."""
    items = _key_items(key)
    if not all(item is Ellipsis or isinstance(item, slice) for item in items):
        raise unsupported("anything but slices and ... in the key of slice_update")
    return [_slice_range(axis, item) for axis, item in _with_axes(items)]


def as_indices(indices: object) -> object:
    """Replaces an empty list, which would otherwise be sent as floats, with an empty i64 array."""
    return np.empty(0, np.int64) if isinstance(indices, list) and not indices else indices


def _key_items(key: object) -> list[Any]:
    items = list(key) if isinstance(key, tuple) else [key]
    if sum(item is Ellipsis for item in items) > 1:
        raise InvalidArgument("a subscript can have only one ellipsis (...)", "INVALID_ATTRIBUTE")
    if any(isinstance(item, bool | np.bool_) for item in items):
        raise unsupported("bool subscripts")
    return items


def _is_array(item: object) -> bool:
    return isinstance(item, Value | list) or hasattr(item, "__dlpack__")


def _is_integer(item: object) -> bool:
    return not (item is None or item is Ellipsis or isinstance(item, slice) or _is_array(item))


def _with_axes(items: list[Any]) -> list[tuple[int, Any]]:
    """Pairs each item with its axis. The items after `...` get negative axes."""
    ellipsis = next((index for index, item in enumerate(items) if item is Ellipsis), len(items))
    return [
        (index if index < ellipsis else index - len(items), item)
        for index, item in enumerate(items)
        if index != ellipsis
    ]


def _slice_range(axis: int, item: Any) -> dict[str, object]:
    """The fields of one range of a `slice` step. Anything but a slice selects the whole axis."""
    if not isinstance(item, slice):
        return {"axis": axis}
    bounds = {"start": item.start, "stop": item.stop, "step": item.step}
    return {"axis": axis} | {name: _clamp_to_i64(bound) for name, bound in bounds.items()}


def _clamp_to_i64(bound: Any) -> object:
    """Python allows bounds of any size. No axis is longer than an i64, so clamping is harmless."""
    if bound is None or is_dynamic(bound):
        return bound
    return max(1 - 2**63, min(operator.index(bound), 2**63 - 1))
