"""Stand-ins for the shape, the sizes and the dtype of a tensor that is known only at run time."""

from __future__ import annotations

import collections
import dataclasses
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

import tenside as ts
from tenside._errors import TraceError

if TYPE_CHECKING:
    from tenside._tensor import Tensor

# A sum of whole multiples of axes' lengths, and of 1 under the key None. `arange` needs a size in
# this form, since the server takes a length from an axis and never from a tensor's value.
Terms: TypeAlias = "dict[Axis | None, int]"


@dataclasses.dataclass(frozen=True)
class Axis:
    """One axis of a value. Two `Tensor` objects for one name have the same axes."""

    tensor: Tensor = dataclasses.field(compare=False)
    identity: str | int
    index: int


class TracedDtype:
    """A traced `x.dtype`. It works as the dtype of `astype` and of the functions that create."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def _refuse(self, *_: object) -> NoReturn:
        raise TraceError("a traced dtype works only in astype and the functions that create")

    __eq__ = __ne__ = __str__ = _refuse
    # NumPy looks here when it is given an object as a dtype.
    dtype = property(_refuse)


class TracedShape:
    """A traced `x.shape`. It works whole as the shape of a result, and indexed it gives a Size."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __getitem__(self, key: int | slice) -> Size | tuple[Size, ...]:
        if not isinstance(key, slice):
            return self._size(operator.index(key))
        start, stop = key.start or 0, key.stop or 0
        # Without the rank, only bounds that count from the same end say which axes are meant.
        if key.step is not None or not ((start < 0 and stop <= 0) or (start >= 0 and stop > 0)):
            self._refuse()
        return tuple(self._size(axis) for axis in range(start, 0 if key.stop is None else stop))

    def _size(self, axis: int) -> Size:
        term = Axis(self.tensor, self.tensor._name or id(self.tensor), axis)
        return Size(ts.size_of(self.tensor, axis), {term: 1})

    def _refuse(self, *_: object) -> NoReturn:
        raise TraceError(
            "the rank of a traced tensor is known only at run time: index its shape, as in "
            "x.shape[-1], or read the shape of a named tensor before tracing"
        )

    __iter__ = __len__ = __eq__ = __ne__ = __add__ = __radd__ = __array__ = _refuse


def _arithmetic(op: str, reflected: bool = False) -> Callable[[Size, object], Any]:
    def method(self: Size, other: object) -> Any:
        if isinstance(other, np.generic):
            other = other.item()
        if isinstance(other, Size | int | float):
            return _combine(op, other, self) if reflected else _combine(op, self, other)
        return getattr(ts, op)(other, self) if reflected else getattr(ts, op)(self, other)

    return method


class Size:
    """A traced `x.shape[i]`, or arithmetic on one. It stands where a Python number would."""

    __array_ufunc__ = None

    def __init__(self, value: Tensor, terms: Terms | None) -> None:
        self.value = value
        self.terms = terms

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", True)
    __sub__, __rsub__ = _arithmetic("subtract"), _arithmetic("subtract", True)
    __mul__, __rmul__ = _arithmetic("multiply"), _arithmetic("multiply", True)
    __truediv__, __rtruediv__ = _arithmetic("divide"), _arithmetic("divide", True)
    __floordiv__, __rfloordiv__ = _arithmetic("floor_divide"), _arithmetic("floor_divide", True)
    __mod__, __rmod__ = _arithmetic("remainder"), _arithmetic("remainder", True)
    __pow__, __rpow__ = _arithmetic("pow"), _arithmetic("pow", True)

    def __neg__(self) -> Size:
        return _combine("multiply", self, -1)

    def __pos__(self) -> Size:
        return self

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TraceError(
            "a traced size is known only at run time, so it works in arange and in arithmetic "
            "alone: use -1, flatten, unflatten or a whole x.shape for shapes, n ** 0.5 for a root, "
            "or read the size of a named tensor before tracing"
        )

    def _compare(self, other: object) -> Any:
        return NotImplemented if isinstance(other, ts.Tensor) else self._refuse()

    __bool__ = __int__ = __index__ = __float__ = __iter__ = __array__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _compare


def _combine(op: str, left: Size | float, right: Size | float) -> Size:
    if op in ("divide", "floor_divide", "remainder") and not isinstance(right, Size) and right == 0:
        raise ZeroDivisionError("division by zero")
    terms = _combined_terms(op, terms_of(left), terms_of(right))
    return Size(getattr(ts, op)(left, right), terms)


def terms_of(size: Size | float) -> Terms | None:
    """A size or a whole number as a sum, if it is one."""
    if isinstance(size, Size):
        return size.terms
    return {None: size} if isinstance(size, int) else None


def _combined_terms(op: str, left: Terms | None, right: Terms | None) -> Terms | None:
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
