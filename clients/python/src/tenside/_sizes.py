"""`to_size`, which turns a number that a program computes into a size."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, cast

from tenside._errors import InvalidArgument
from tenside._graph import is_tracing
from tenside._placeholders import TracedSize
from tenside._steps import as_number
from tenside._tensor import Operand, apply_op

_ROUNDINGS: dict[str, Callable[[float], int]] = {
    "floor": math.floor,
    "ceil": math.ceil,
    "nearest": round,
    "truncate": math.trunc,
}


def to_size(
    x: Operand, /, *, rounding: Literal["floor", "ceil", "nearest", "truncate"] | None = None
) -> int:
    """A whole size from a number, a traced size or a tensor with one element.

    Like `x.shape[i]`, the result is a traced size in a trace, and otherwise an int. Without
    `rounding`, a number that is not whole is refused. "nearest" takes ties to the even number.
    """
    if (number := as_number(x)) is not None:
        return _round_number(number, rounding)
    size = apply_op("to_size", input=x, rounding=rounding)
    return cast(int, TracedSize(size, apply_op)) if is_tracing() else int(size)


def _round_number(number: float, rounding: str | None) -> int:
    if rounding is not None and rounding not in _ROUNDINGS:
        raise InvalidArgument(
            f"rounding must be one of {', '.join(_ROUNDINGS)}, not {rounding!r}",
            "INVALID_ATTRIBUTE",
        )
    if not -(2**63) <= number < 2**63:
        raise InvalidArgument("a size must be finite and fit in i64", "INVALID_ATTRIBUTE")
    if rounding is None and number != int(number):
        raise InvalidArgument(
            f"a size must be whole, but it is {number}: pass rounding=", "INVALID_ATTRIBUTE"
        )
    return _ROUNDINGS[rounding or "truncate"](number)
