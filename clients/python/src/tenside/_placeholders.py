"""Placeholders for a traced tensor's shape, sizes and dtype, which are known only at run time."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Protocol

import numpy as np

from tenside._errors import TraceError
from tenside._value import Value

# How traced values print.
TRACED_TENSOR_TEXT = "<tenside.Tensor, traced>"
TRACED_SIZE_TEXT = "<traced size>"


class ApplyOp(Protocol):
    """Records one op and returns its output. Arithmetic on sizes is recorded through this."""

    def __call__(self, op: str, /, **arguments: object) -> Value: ...


class TracedDtype:
    """A traced `x.dtype`. It can be passed to `astype` and to creation functions like `zeros`."""

    def __init__(self, tensor: Value) -> None:
        self.tensor = tensor

    def _raise_trace_error(self, *_: object) -> NoReturn:
        raise TraceError(
            "a traced dtype is known only at run time: it can only be passed to astype and to "
            "creation functions such as zeros"
        )

    __eq__ = __ne__ = __str__ = _raise_trace_error
    # NumPy reads this attribute when it is given an object as a dtype.
    dtype = property(_raise_trace_error)


class TracedShape:
    """A traced `x.shape`. It can be passed whole as a shape, or indexed to get a `TracedSize`."""

    def __init__(self, tensor: Value, apply_op: ApplyOp) -> None:
        self.tensor = tensor
        self._apply_op = apply_op

    def __getitem__(self, key: int | slice) -> TracedSize | tuple[TracedSize, ...]:
        if not isinstance(key, slice):
            return self._size(operator.index(key))
        start = key.start or 0
        stop = key.stop or 0
        # The rank is unknown, so both bounds must count from the same end of the shape.
        if key.step is not None or not ((start < 0 and stop <= 0) or (start >= 0 and stop > 0)):
            self._raise_trace_error()
        return tuple(self._size(axis) for axis in range(start, 0 if key.stop is None else stop))

    def _size(self, axis: int) -> TracedSize:
        return TracedSize(self._apply_op("size_of", input=self.tensor, axis=axis), self._apply_op)

    def _raise_trace_error(self, *_: object) -> NoReturn:
        raise TraceError(
            "the rank of a traced tensor is known only at run time: index its shape, as in "
            "x.shape[-1], declare a parameter's type, or read the shape of a named tensor before "
            "tracing"
        )

    __iter__ = __len__ = __eq__ = __ne__ = __add__ = __radd__ = __array__ = _raise_trace_error


def _arithmetic_method(op: str, reflected: bool = False) -> Callable[[TracedSize, object], Any]:
    """Builds an operator of `TracedSize`. With an array or a tensor, it returns a tensor."""

    def method(self: TracedSize, other: object) -> Any:
        if isinstance(other, np.generic):
            other = other.item()
        if isinstance(other, TracedSize | int | float):
            return self.combine(op, other, self) if reflected else self.combine(op, self, other)
        a, b = (other, self) if reflected else (self, other)
        return self._apply_op(op, a=a, b=b)

    return method


def _rounding_method(rounding: str) -> Callable[[TracedSize], TracedSize]:
    """Builds a method of `TracedSize` such as `__floor__`."""

    def method(self: TracedSize) -> TracedSize:
        whole = self._apply_op("to_size", input=self.value, rounding=rounding)
        return TracedSize(whole, self._apply_op)

    return method


def _refusing_method(advice: str) -> Callable[..., NoReturn]:
    """Builds a method of `TracedSize` that would need the number while tracing."""

    def method(*_: object, **__: object) -> NoReturn:
        raise TraceError(f"a traced size is known only at run time, so {advice}")

    return method


class TracedSize:
    """A traced `x.shape[i]`, or the result of arithmetic on one. It acts like a Python number.

    `value` is the scalar that holds the size at run time.
    """

    __array_ufunc__ = None

    def __init__(self, value: Value, apply_op: ApplyOp) -> None:
        self.value = value
        self._apply_op = apply_op

    __add__ = _arithmetic_method("add")
    __radd__ = _arithmetic_method("add", reflected=True)
    __sub__ = _arithmetic_method("subtract")
    __rsub__ = _arithmetic_method("subtract", reflected=True)
    __mul__ = _arithmetic_method("multiply")
    __rmul__ = _arithmetic_method("multiply", reflected=True)
    __truediv__ = _arithmetic_method("divide")
    __rtruediv__ = _arithmetic_method("divide", reflected=True)
    __floordiv__ = _arithmetic_method("floor_divide")
    __rfloordiv__ = _arithmetic_method("floor_divide", reflected=True)
    __mod__ = _arithmetic_method("remainder")
    __rmod__ = _arithmetic_method("remainder", reflected=True)
    __pow__ = _arithmetic_method("pow")
    __rpow__ = _arithmetic_method("pow", reflected=True)
    __and__ = _arithmetic_method("bitwise_and")
    __rand__ = _arithmetic_method("bitwise_and", reflected=True)
    __or__ = _arithmetic_method("bitwise_or")
    __ror__ = _arithmetic_method("bitwise_or", reflected=True)
    __xor__ = _arithmetic_method("bitwise_xor")
    __rxor__ = _arithmetic_method("bitwise_xor", reflected=True)
    __lshift__ = _arithmetic_method("bitwise_left_shift")
    __rlshift__ = _arithmetic_method("bitwise_left_shift", reflected=True)
    __rshift__ = _arithmetic_method("bitwise_right_shift")
    __rrshift__ = _arithmetic_method("bitwise_right_shift", reflected=True)
    __floor__ = _rounding_method("floor")
    __ceil__ = _rounding_method("ceil")
    __trunc__ = _rounding_method("truncate")
    _round_to_nearest = _rounding_method("nearest")

    def __round__(self, ndigits: int | None = None) -> TracedSize:
        if ndigits is not None:
            raise TraceError("a traced size is rounded only to a whole number: use round(n)")
        return self._round_to_nearest()

    def __neg__(self) -> TracedSize:
        return self.combine("multiply", self, -1)

    def __invert__(self) -> TracedSize:
        return self.combine("bitwise_xor", self, -1)

    def __pos__(self) -> TracedSize:
        return self

    def __abs__(self) -> TracedSize:
        return self.combine("maximum", self, -self)

    def combine(self, op: str, left: TracedSize | float, right: TracedSize | float) -> TracedSize:
        """Records `op` on two sizes or numbers, one of which is `self`."""
        is_division = op in ("divide", "floor_divide", "remainder")
        if is_division and not isinstance(right, TracedSize) and right == 0:
            raise ZeroDivisionError("division by zero")
        return TracedSize(self._apply_op(op, a=left, b=right), self._apply_op)

    def __repr__(self) -> str:
        return TRACED_SIZE_TEXT

    def _compare(self, other: object) -> Any:
        # With NotImplemented, Python falls back to the tensor's own comparison.
        return NotImplemented if isinstance(other, Value) else self._refuse_comparison()

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _compare
    _refuse_comparison = _refusing_method(
        "Python cannot compare it: use ts.minimum and ts.maximum in place of min and max, and "
        "ts.where(ts.less(n, m), a, b) in place of if"
    )
    __bool__ = _refusing_method("Python cannot branch on it: use ts.where(ts.greater(n, 0), a, b)")
    __int__ = _refusing_method(
        "int() cannot convert it: use math.trunc(n), math.floor(n), math.ceil(n) or round(n)"
    )
    __float__ = _refusing_method(
        "float() and most math functions cannot take it: use arithmetic, such as n ** 0.5 for a "
        "square root"
    )
    __index__ = __iter__ = _refusing_method(
        "it cannot be used where a constant is needed, as in range(), an axis or a stride: use "
        "ts.arange(n) for a range, and read the size of a named tensor before tracing"
    )
    __array__ = _refusing_method(
        "it cannot be part of an array or a constant: use ts.asarray(n), ts.stack([n, m]) or "
        "ts.broadcast_to(n, shape)"
    )


def is_dynamic(size: object) -> bool:
    """Whether a size is a traced size or a tensor, whose number only the server knows."""
    return isinstance(size, TracedSize | Value)


def refuse_formatted_placeholders(constants: Iterable[bytes]) -> None:
    """Refuses a string such as f"query: {text}", which would be the same in every run.

    Formatting itself is allowed, so that `print` works in a traced function.
    """
    placeholders = [text.lower().encode() for text in (TRACED_TENSOR_TEXT, TRACED_SIZE_TEXT)]
    if any(each in text for text in map(bytes.lower, constants) for each in placeholders):
        raise TraceError(
            "a traced value is known only when the program runs, so Python cannot format it into a "
            "string: build the string before the call, or use the model's prompt_name for a prefix"
        )
