"""The elementwise ops. Operands broadcast, and a scalar operand takes the tensor's dtype."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, overload

import numpy as np

from tenside._placeholders import TracedSize
from tenside._steps import as_number
from tenside._tensor import (
    Operand,
    Tensor,
    apply_op,
    current_graph,
    single_rpc,
)


def negative(x: Operand, /) -> Tensor:
    """`-x`."""
    return apply_op("negative", input=x)


def abs(x: Operand, /) -> Tensor:
    """The absolute value."""
    return apply_op("abs", input=x)


def sign(x: Operand, /) -> Tensor:
    """The sign of `x`: -1, 0 or 1. NaN stays NaN."""
    return apply_op("sign", input=x)


def sqrt(x: Operand, /) -> Tensor:
    """The square root."""
    return apply_op("sqrt", input=x)


def rsqrt(x: Operand, /) -> Tensor:
    """`1 / sqrt(x)`."""
    return apply_op("rsqrt", input=x)


def reciprocal(x: Operand, /) -> Tensor:
    """`1 / x`."""
    return apply_op("reciprocal", input=x)


def exp(x: Operand, /) -> Tensor:
    """e to the power `x`."""
    return apply_op("exp", input=x)


def expm1(x: Operand, /) -> Tensor:
    """`exp(x) - 1`, accurate near 0."""
    return apply_op("expm1", input=x)


def log(x: Operand, /) -> Tensor:
    """The natural logarithm."""
    return apply_op("log", input=x)


def log1p(x: Operand, /) -> Tensor:
    """`log(1 + x)`, accurate near 0."""
    return apply_op("log1p", input=x)


def sin(x: Operand, /) -> Tensor:
    """The sine."""
    return apply_op("sin", input=x)


def cos(x: Operand, /) -> Tensor:
    """The cosine."""
    return apply_op("cos", input=x)


def tan(x: Operand, /) -> Tensor:
    """The tangent."""
    return apply_op("tan", input=x)


def asin(x: Operand, /) -> Tensor:
    """The inverse sine."""
    return apply_op("asin", input=x)


def acos(x: Operand, /) -> Tensor:
    """The inverse cosine."""
    return apply_op("acos", input=x)


def atan(x: Operand, /) -> Tensor:
    """The inverse tangent."""
    return apply_op("atan", input=x)


def sinh(x: Operand, /) -> Tensor:
    """The hyperbolic sine."""
    return apply_op("sinh", input=x)


def cosh(x: Operand, /) -> Tensor:
    """The hyperbolic cosine."""
    return apply_op("cosh", input=x)


def tanh(x: Operand, /) -> Tensor:
    """The hyperbolic tangent."""
    return apply_op("tanh", input=x)


def asinh(x: Operand, /) -> Tensor:
    """The inverse hyperbolic sine."""
    return apply_op("asinh", input=x)


def acosh(x: Operand, /) -> Tensor:
    """The inverse hyperbolic cosine."""
    return apply_op("acosh", input=x)


def atanh(x: Operand, /) -> Tensor:
    """The inverse hyperbolic tangent."""
    return apply_op("atanh", input=x)


def erf(x: Operand, /) -> Tensor:
    """The error function."""
    return apply_op("erf", input=x)


def floor(x: Operand, /) -> Tensor:
    """Rounds down."""
    return apply_op("floor", input=x)


def ceil(x: Operand, /) -> Tensor:
    """Rounds up."""
    return apply_op("ceil", input=x)


def round(x: Operand, /) -> Tensor:
    """Rounds to the nearest whole number, ties to even."""
    return apply_op("round", input=x)


def isnan(x: Operand, /) -> Tensor:
    """Whether `x` is NaN."""
    return apply_op("isnan", input=x)


def isfinite(x: Operand, /) -> Tensor:
    """Whether `x` is neither NaN nor infinite."""
    return apply_op("isfinite", input=x)


def logical_not(x: Operand, /) -> Tensor:
    """Whether `x` is zero."""
    return apply_op("logical_not", input=x)


def bitwise_invert(x: Operand, /) -> Tensor:
    """`~x`, for integers and bools."""
    return apply_op("bitwise_invert", input=x)


def add(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 + x2`."""
    return apply_op("add", a=x1, b=x2)


def subtract(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 - x2`."""
    return apply_op("subtract", a=x1, b=x2)


def multiply(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 * x2`."""
    return apply_op("multiply", a=x1, b=x2)


def divide(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 / x2`, for floats."""
    return apply_op("divide", a=x1, b=x2)


def floor_divide(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 / x2`, rounded down."""
    return apply_op("floor_divide", a=x1, b=x2)


def remainder(x1: Operand, x2: Operand, /) -> Tensor:
    """The remainder of `floor_divide`. It has the sign of `x2`."""
    return apply_op("remainder", a=x1, b=x2)


def fmod(x1: Operand, x2: Operand, /) -> Tensor:
    """The remainder of a division that rounds toward zero. It has the sign of `x1`."""
    return apply_op("fmod", a=x1, b=x2)


def atan2(x1: Operand, x2: Operand, /) -> Tensor:
    """The angle of the point (`x2`, `x1`), for floats."""
    return apply_op("atan2", a=x1, b=x2)


def pow(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1` to the power `x2`."""
    return apply_op("pow", a=x1, b=x2)


@overload
def maximum(x1: int, x2: int, /) -> int: ...
@overload
def maximum(x1: float, x2: float, /) -> float: ...
@overload
def maximum(x1: Operand, x2: Operand, /) -> Tensor: ...
def maximum(x1: Operand, x2: Operand, /) -> Any:
    """The larger of `x1` and `x2`, or NaN if either is NaN. Two sizes give a size."""
    return _extreme("maximum", max, x1, x2)


@overload
def minimum(x1: int, x2: int, /) -> int: ...
@overload
def minimum(x1: float, x2: float, /) -> float: ...
@overload
def minimum(x1: Operand, x2: Operand, /) -> Tensor: ...
def minimum(x1: Operand, x2: Operand, /) -> Any:
    """The smaller of `x1` and `x2`, or NaN if either is NaN. Two sizes give a size."""
    return _extreme("minimum", min, x1, x2)


def _extreme(op: str, choose: Callable[[float, float], float], x1: Any, x2: Any) -> Any:
    """Applies `maximum` or `minimum`, so that code on sizes is the same in and out of a trace."""
    a, b = (x if isinstance(x, TracedSize) else as_number(x) for x in (x1, x2))
    if a is None or b is None:
        return apply_op(op, a=x1, b=x2)
    if isinstance(a, TracedSize):
        return a.combine(op, a, b)
    if isinstance(b, TracedSize):
        return b.combine(op, a, b)
    if isinstance(a, int) and isinstance(b, int):
        return choose(a, b)
    return math.nan if math.isnan(a) or math.isnan(b) else float(choose(a, b))


def equal(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 == x2`."""
    return apply_op("equal", a=x1, b=x2)


def not_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 != x2`."""
    return apply_op("not_equal", a=x1, b=x2)


def less(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 < x2`."""
    return apply_op("less", a=x1, b=x2)


def less_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 <= x2`."""
    return apply_op("less_equal", a=x1, b=x2)


def greater(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 > x2`."""
    return apply_op("greater", a=x1, b=x2)


def greater_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 >= x2`."""
    return apply_op("greater_equal", a=x1, b=x2)


def logical_and(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether both are non-zero."""
    return apply_op("logical_and", a=x1, b=x2)


def logical_or(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether either is non-zero."""
    return apply_op("logical_or", a=x1, b=x2)


def logical_xor(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether exactly one is non-zero."""
    return apply_op("logical_xor", a=x1, b=x2)


def bitwise_and(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 & x2`, for integers and bools."""
    return apply_op("bitwise_and", a=x1, b=x2)


def bitwise_or(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 | x2`, for integers and bools."""
    return apply_op("bitwise_or", a=x1, b=x2)


def bitwise_xor(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 ^ x2`, for integers and bools."""
    return apply_op("bitwise_xor", a=x1, b=x2)


def bitwise_left_shift(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 << x2`, for integers. A count that is negative or past the width gives 0."""
    return apply_op("bitwise_left_shift", a=x1, b=x2)


def bitwise_right_shift(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 >> x2`, for integers. A count that is negative or past the width gives 0 or -1."""
    return apply_op("bitwise_right_shift", a=x1, b=x2)


@single_rpc
def where(condition: Operand, x1: Operand, x2: Operand, /) -> Tensor:
    """`x1` where the bool `condition` is true, and `x2` elsewhere."""
    if isinstance(x1, bool | np.bool_) and isinstance(x2, bool | np.bool_):
        # With two scalars the server would return numbers. To get bool, replace the first scalar
        # with a bool tensor that equals it wherever the condition is true.
        condition = current_graph().as_value(condition)
        x1 = condition if x1 else logical_not(condition)
    return apply_op("where", condition=condition, a=x1, b=x2)


def clip(x: Operand, /, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """`minimum(maximum(x, min), max)`, leaving out a bound that is None."""
    return apply_op("clip", input=x, min=min, max=max)
