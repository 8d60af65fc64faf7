"""Turns arrays in this process into the bytes that travel, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from tenside import _dlpack
from tenside._dtypes import Dtype, DtypeLike, as_dtype, to_numpy, to_wire
from tenside._errors import InvalidArgument

Array: TypeAlias = npt.NDArray[Any]
Bytes: TypeAlias = npt.NDArray[np.uint8]


class Elements(NamedTuple):
    """A tensor by value. `data` is flat, little-endian and row-major, and may be borrowed."""

    dtype: Dtype
    shape: tuple[int, ...]
    data: Bytes

    def fields(self) -> dict[str, Any]:
        """A copy, as the fields that `TensorData` and `Create` have in common."""
        return {"dtype": to_wire(self.dtype), "shape": self.shape, "data": self.data.tobytes()}


def as_array(value: Any, dtype: DtypeLike | None = None) -> Array:
    """An array as it is; Python numbers and lists as `dtype`, or else as bool, i64 or f32."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise InvalidArgument("a masked array would lose its mask: fill it first", "INVALID_DATA")
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if hasattr(value, "__dlpack__"):
        return _dlpack.borrow(value)
    if not isinstance(value, int | float | list | tuple | range):
        return np.asarray(value)
    kind = None if dtype is None else to_numpy(as_dtype(dtype))
    if kind is not None and kind.kind not in "iu":
        return np.asarray(value, kind)
    array = np.asarray(value)
    if dtype is not None:
        return _exactly(value, as_dtype(dtype))
    if array.dtype != np.float64:
        return array
    # NumPy makes floats of integers when only some of them need a u64.
    if (array >= 2.0**63).any() and all(isinstance(x, int) for x in np.asarray(value, object).flat):
        return _exactly(value, Dtype.u64)
    return array.astype(np.float32)


def _exactly(value: object, dtype: Dtype) -> Array:
    """Python numbers as integers. NumPy would drop fractions, and before 2.0 wrap around."""
    numbers, kind = np.asarray(value, object), to_numpy(dtype)
    least, most = np.iinfo(kind).min, np.iinfo(kind).max
    for number in numbers.flat:
        if not (least <= number <= most and number == int(number)):
            raise InvalidArgument(f"{dtype} cannot hold {number!r}", "INVALID_DATA")
    return numbers.astype(kind)


def from_array(array: Array) -> Elements:
    """The array's elements, without a copy if they already lie as they travel."""
    dtype = as_dtype(array.dtype)
    data = bytes_of(np.ascontiguousarray(array, to_numpy(dtype)))
    if dtype is Dtype.f4e2m1fn:
        pairs = np.pad(data, (0, data.size % 2))
        data = (pairs[0::2] & 0xF | pairs[1::2] << 4).astype(np.uint8, copy=False)
    return Elements(dtype, array.shape, data)


def from_data(data: object, dtype: DtypeLike | None, shape: Sequence[int] | None) -> Elements:
    """An array, which must have `dtype` and `shape` if given; or raw bytes, which need both."""
    is_buffer = isinstance(data, bytes | bytearray | memoryview)
    array = np.frombuffer(data, np.uint8) if is_buffer else as_array(data, dtype)  # type: ignore[call-overload]
    if dtype is not None and shape is not None and array.dtype == np.uint8:
        return Elements(as_dtype(dtype), tuple(shape), bytes_of(np.ascontiguousarray(array)))
    if is_buffer:
        raise InvalidArgument("raw bytes need a dtype and a shape", "INVALID_REQUEST")
    elements = from_array(array)
    if dtype is not None and as_dtype(dtype) is not elements.dtype:
        raise InvalidArgument(
            f"the array is {elements.dtype}, not {as_dtype(dtype)}: convert it with astype, "
            "before or after the upload",
            "INVALID_DTYPE",
        )
    if shape is not None and tuple(shape) != elements.shape:
        raise InvalidArgument(
            f"the array's shape is {elements.shape}, not {shape}", "INVALID_SHAPE"
        )
    return elements


def bytes_of(contiguous: Array) -> Bytes:
    """A flat view of an array's memory."""
    return contiguous.reshape(-1).view(np.uint8)


def to_array(dtype: Dtype, shape: Sequence[int], data: Bytes) -> Array:
    """An array over `data`. Only 4-bit floats are copied, as NumPy gives each a byte."""
    if dtype is Dtype.f4e2m1fn:
        data = np.stack([data & 0xF, data >> 4], axis=-1).reshape(-1)[: int(np.prod(shape))]
    return data.view(to_numpy(dtype)).reshape(tuple(shape))
