"""The steps that make a traced size act as a Python number, whatever dtype a run brings.

The server applies a scalar in the compute type, and refuses one that an integer dtype cannot hold.
A traced size is a tensor to the server, so the program has to do both for itself.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tenside as ts
from tenside._explanations import SIZE_FITS
from tenside._graph import current
from tenside._tensor import Tensor
from tenside._traced import Size, TracedDtype

# An integer dtype makes 0 of this and bool 1. A half makes 0.5, and f32 and f64 keep it.
_PROBE = 0.5 + 2**-13

# The ops whose result is an operand, which may as well be rounded first.
_CHOOSING = ("where", "clip", "maximum", "minimum")


def anchor_on(x: Tensor) -> Tensor:
    """An i64 of rank 0 on the device of `x`. What is made from it is on that device too."""
    return ts.size_of(ts.expand_dims(x, 0), 0)


def checked(value: Tensor, fault: Tensor, label: str) -> Tensor:
    """`value`, in a run where the i64 `fault` is 0. Any other fails, at a step with this label."""
    table = ts.ones_like(ts.expand_dims(anchor_on(fault)), dtype="bool")
    passed = ts.take(table, fault, axis=0)
    current().label(passed, label)
    return ts.where(passed, value, value)


def fitted(values: Tensor, dtype: Any, distinct: Tensor | None = None) -> Tensor:
    """i64 or f64 `values` as `dtype`. The run fails if that is an integer too narrow for them.

    `distinct` has the same numbers as `values`, and spares a look at every element.
    """
    distinct = values if distinct is None else distinct
    wanted, probe = ts.astype(distinct, "f64"), _round_trip(_probe(distinct), dtype)
    fits = ts.logical_or(_round_trip(distinct, dtype) == wanted, probe % 1 != 0)
    # The server names the index at fault, so that is made of the number's bits.
    fault = ts.where(fits, 0, ts.bitcast(wanted, "i64"))
    return ts.astype(checked(values, fault, SIZE_FITS), dtype)


def apply_with_sizes(op: str, arguments: Mapping[str, Any]) -> Tensor:
    """Records an elementwise op whose operands are sizes, numbers and tensors."""
    sizes = {name: x for name, x in arguments.items() if isinstance(x, Size)}
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    anchor = anchor_on(next(iter(tensors.values()), next(iter(sizes.values())).home))
    values = {name: size.evaluate(anchor) for name, size in sizes.items()}

    def record(operands: Mapping[str, Tensor]) -> Tensor:
        return ts._steps.apply(op, **{**arguments, **operands})

    def in_f32(operands: Mapping[str, Tensor]) -> Tensor:
        return record({name: ts.astype(x, "f32") for name, x in operands.items()})

    peer = next((x for name, x in tensors.items() if name != "condition"), None)
    if peer is None:
        floats = any(isinstance(x, float) for x in arguments.values())
        whole = not floats and all(size.whole for size in sizes.values())
        return record(values) if whole else in_f32(values)

    dtype = TracedDtype(peer)
    result = record({name: fitted(value, dtype) for name, value in values.items()})
    if op in _CHOOSING:
        return result
    # No op widens halves alone, so the run computes both ways and chooses.
    widened = ts.astype(in_f32(tensors | values), result.dtype)
    return ts.where(_round_trip(_probe(anchor), dtype) == 0.5, widened, result)


def _probe(beside: Tensor) -> Tensor:
    return ts.full_like(anchor_on(beside), _PROBE, dtype="f64")


def _round_trip(x: Tensor, dtype: Any) -> Tensor:
    return ts.astype(ts.astype(x, dtype), "f64")
