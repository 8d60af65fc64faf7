"""Placeholders for a traced tensor's shape, sizes and dtype, which are known only at run time."""

from __future__ import annotations

import collections
import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NoReturn, Protocol, TypeAlias

import numpy as np

from tenside._errors import TraceError
from tenside._value import Value

# A size as a linear expression: the integer coefficient of each axis length, with the constant term
# under the key None. `arange` needs this form, because the server can take a result's length from
# an axis but never from a tensor's value.
LinearTerms: TypeAlias = "dict[Axis | None, int]"


class ApplyOp(Protocol):
    """Records one op and returns its output. Arithmetic on sizes is recorded through this."""

    def __call__(self, op: str, /, **arguments: object) -> Value: ...


@dataclasses.dataclass(frozen=True)
class Axis:
    """One axis of a tensor. Axes of two `Tensor` objects with the same name compare equal."""

    tensor: Value = dataclasses.field(compare=False)
    # The tensor's name, or the `id` of a symbolic value.
    tensor_key: str | int
    index: int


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
        term = Axis(self.tensor, self.tensor._name or id(self.tensor), axis)
        value = self._apply_op("size_of", input=self.tensor, axis=axis)
        return TracedSize(value, {term: 1}, self._apply_op)

    def _raise_trace_error(self, *_: object) -> NoReturn:
        raise TraceError(
            "the rank of a traced tensor is known only at run time: index its shape, as in "
            "x.shape[-1], or read the shape of a named tensor before tracing"
        )

    __iter__ = __len__ = __eq__ = __ne__ = __add__ = __radd__ = __array__ = _raise_trace_error


def _arithmetic_method(op: str, reflected: bool = False) -> Callable[[TracedSize, object], Any]:
    """Builds an operator of `TracedSize`. With an array or a tensor, it returns a tensor."""

    def method(self: TracedSize, other: object) -> Any:
        if isinstance(other, np.generic):
            other = other.item()
        if isinstance(other, TracedSize | int | float):
            return self._combine(op, other, self) if reflected else self._combine(op, self, other)
        a, b = (other, self) if reflected else (self, other)
        return self._apply_op(op, a=a, b=b)

    return method


class TracedSize:
    """A traced `x.shape[i]`, or the result of arithmetic on one. It acts like a Python number.

    `value` is the scalar that holds the size at run time. `terms` is the size as a linear
    expression, or None if it is not linear.
    """

    __array_ufunc__ = None

    def __init__(self, value: Value, terms: LinearTerms | None, apply_op: ApplyOp) -> None:
        self.value = value
        self.terms = terms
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

    def __neg__(self) -> TracedSize:
        return self._combine("multiply", self, -1)

    def __pos__(self) -> TracedSize:
        return self

    def _combine(self, op: str, left: TracedSize | float, right: TracedSize | float) -> TracedSize:
        """Records `op` on two sizes or numbers, one of which is `self`."""
        is_division = op in ("divide", "floor_divide", "remainder")
        if is_division and not isinstance(right, TracedSize) and right == 0:
            raise ZeroDivisionError("division by zero")
        terms = _combined_terms(op, linear_terms(left), linear_terms(right))
        return TracedSize(self._apply_op(op, a=left, b=right), terms, self._apply_op)

    def _raise_trace_error(self, *_: object, **__: object) -> NoReturn:
        raise TraceError(
            "a traced size is known only at run time, so it works only in arithmetic and in "
            "arange. To build a shape, use -1, flatten, unflatten or a whole x.shape. For a square "
            "root, use n ** 0.5. For a named tensor, read its size before tracing"
        )

    def _compare(self, other: object) -> Any:
        # With NotImplemented, Python falls back to the tensor's own comparison.
        return NotImplemented if isinstance(other, Value) else self._raise_trace_error()

    __bool__ = __int__ = __index__ = __float__ = __iter__ = __array__ = _raise_trace_error
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _compare


def linear_terms(size: TracedSize | float) -> LinearTerms | None:
    """Returns a size or an integer as a linear expression, or None if it is not one."""
    if isinstance(size, TracedSize):
        return size.terms
    return {None: size} if isinstance(size, int) else None


def _combined_terms(
    op: str, left: LinearTerms | None, right: LinearTerms | None
) -> LinearTerms | None:
    """Applies `op` to two linear expressions. Returns None if the result is not linear."""
    if left is None or right is None:
        return None
    if op == "multiply":
        for terms, factor in ((left, right), (right, left)):
            if set(factor) <= {None}:
                return {axis: count * factor.get(None, 0) for axis, count in terms.items()}
    if op not in ("add", "subtract"):
        return None
    total = collections.Counter(left)
    (total.update if op == "add" else total.subtract)(right)
    return dict(total)
