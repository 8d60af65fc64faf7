"""Ways to lay an array out on the server, so that an op meets the same values as different views.

Each takes a name and an array. It gives the array to send under that name, and the steps that
turn it into the operand. Gaps are filled with values that would show in a result if read.
"""

import numpy as np
from conformance.dtypes import convert, extremes, is_float, name_of
from wire import as_array, step


def _poison(array, shape):
    name = name_of(array)
    if name == "string":
        return np.full(shape, b"poison", object)
    return np.full(shape, convert(np.nan if is_float(name) else extremes(name)[1], name))


def _permuted(name, array, axes):
    if array.ndim < 2:
        return array, []
    return array.transpose(np.argsort(axes)), [step("transpose", name, input=name, axes=axes)]


def contiguous(name, array):
    return array, []


def temporary(name, array):
    """Storage that the program owns and needs no more, which invites work in place."""
    return array, [step("copy", name, input=name)]


def transposed(name, array):
    return _permuted(name, array, [*range(array.ndim - 2), array.ndim - 1, array.ndim - 2])


def rotated(name, array):
    """The first axis is the innermost in memory."""
    return _permuted(name, array, [array.ndim - 1, *range(array.ndim - 1)])


def offset(name, array):
    """Contiguous, but neither at the start of its storage nor aligned for vector loads."""
    stored = _poison(array, array.size + 5)
    stored[3:-2] = array.ravel()
    return stored, [
        step("slice", name, input=name, ranges=[dict(axis=0, start=3, stop=-2)]),
        step("reshape", name, input=name, shape=array.shape),
    ]


def inset(name, array):
    """Rows with gaps between them."""
    if array.ndim == 0:
        return offset(name, array)
    stored = _poison(array, (*array.shape[:-1], array.shape[-1] + 3))
    stored[..., 1:-2] = array
    return stored, [step("slice", name, input=name, ranges=[dict(axis=-1, start=1, stop=-2)])]


def stepped(name, array):
    if array.ndim == 0:
        return offset(name, array)
    stored = _poison(array, (*array.shape[:-1], 2 * array.shape[-1]))
    stored[..., 1::2] = array
    return stored, [step("slice", name, input=name, ranges=[dict(axis=-1, start=1, step=2)])]


def reversed_(name, array):
    ranges = [dict(axis=axis, step=-1) for axis in range(array.ndim)]
    return as_array(np.flip(array)), [step("slice", name, input=name, ranges=ranges)]


def broadcast(name, array):
    """Stride 0 wherever the NumPy array has it; see `repeating`."""
    kept = tuple(slice(1 if stride == 0 else None) for stride in array.strides)
    return array[(*kept, ...)], [step("broadcast_to", name, input=name, shape=array.shape)]


def repeating(array, axis):
    """An array of the same shape that repeats along an axis, as a broadcast view must."""
    if array.ndim == 0 or array.size == 0:
        return array
    return np.broadcast_to(array.take([0], axis), array.shape)


STRIDED = (transposed, offset, reversed_, inset, rotated, stepped)
