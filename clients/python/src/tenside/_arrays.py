"""Converts local arrays, lists, numbers and strings to what is sent to the server, and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from tenside._dlpack import borrow_array
from tenside._dtypes import STRING_KINDS, Dtype, DtypeLike, as_dtype, to_numpy, to_wire, wire_number
from tenside._errors import InvalidArgument
from tenside._strings import HostStrings, encode_strings, has_strings, string_array
from tenside.v1.tensor_pb2 import TensorData

Array: TypeAlias = npt.NDArray[Any]
Bytes: TypeAlias = npt.NDArray[np.uint8]

# What has no dtype of its own.
_PYTHON_VALUES = (int, float, list, tuple, range, bytearray, memoryview)


class HostNumbers(NamedTuple):
    """A tensor of numbers in this process, ready to send.

    `data` is flat, little-endian and row-major. It may share memory with the user's array.
    """

    dtype: Dtype
    shape: tuple[int, ...]
    data: Bytes

    @property
    def message_bytes(self) -> int:
        """How much of a message's limit it takes."""
        return self.data.size

    def proto_fields(self) -> dict[str, Any]:
        """Copies the contents into the fields that `TensorData` and `Create` have in common."""
        return {"dtype": to_wire(self.dtype), "shape": self.shape, "data": self.data.tobytes()}

    def fill(self, message: TensorData) -> None:
        """Copies the contents into an empty message."""
        message.dtype = wire_number(self.dtype)
        message.shape.extend(self.shape)
        message.data = self.data.tobytes()


HostTensor: TypeAlias = HostNumbers | HostStrings


def as_array(value: Any, dtype: DtypeLike | None = None) -> Array:
    """Converts `value` to a NumPy array. An array keeps its own dtype.

    Python numbers and lists become `dtype`, or by default bool, i64 or f32. Strings, and lists of
    them, become an array of objects.
    """
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise InvalidArgument("a masked array would lose its mask: fill it first", "INVALID_DATA")
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if hasattr(value, "__dlpack__"):
        return borrow_array(value)
    wants_strings = dtype is not None and as_dtype(dtype) is Dtype.string
    if (wants_strings and isinstance(value, _PYTHON_VALUES)) or has_strings(value):
        return string_array(value)
    if isinstance(value, Mapping):
        example = f", as in [{next(iter(value))!r:.80}]" if value else ""
        raise InvalidArgument(
            f"a dict is not a tensor: take one of its values{example}", "INVALID_DTYPE"
        )
    if not isinstance(value, int | float | list | tuple | range):
        return np.asarray(value)
    numpy_dtype = None if dtype is None else to_numpy(as_dtype(dtype))
    if numpy_dtype is not None and numpy_dtype.kind not in "iu":
        return np.asarray(value, numpy_dtype)
    array = np.asarray(value)
    if dtype is not None:
        return _exact_integers(value, as_dtype(dtype))
    if array.dtype != np.float64:
        return array
    # NumPy converts a list of integers to floats if some, but not all, are too large for an i64.
    if (array >= 2.0**63).any() and all(isinstance(x, int) for x in np.asarray(value, object).flat):
        return _exact_integers(value, Dtype.u64)
    return array.astype(np.float32)


def as_operand_of(value: Any, dtype: Dtype) -> Any:
    """Converts a Python number, list or buffer to `dtype`. Anything else has a dtype of its own."""
    is_buffer = isinstance(value, bytearray | memoryview)
    if not isinstance(value, _PYTHON_VALUES) or (is_buffer and dtype is not Dtype.string):
        return value
    return as_array(value, dtype)


def _exact_integers(value: object, dtype: Dtype) -> Array:
    """Converts Python numbers to an integer dtype, and raises if one does not fit exactly.

    NumPy would drop fractions, and before version 2.0 it would wrap around on overflow.
    """
    numbers = np.asarray(value, object)
    numpy_dtype = to_numpy(dtype)
    lowest = np.iinfo(numpy_dtype).min
    highest = np.iinfo(numpy_dtype).max
    for number in numbers.flat:
        if not (lowest <= number <= highest and number == int(number)):
            raise InvalidArgument(f"{dtype} cannot hold {number!r}", "INVALID_DATA")
    return numbers.astype(numpy_dtype)


def encode_array(array: Array) -> HostTensor:
    """Converts an array to the wire layout. It is not copied if it already has that layout."""
    if array.dtype.kind in STRING_KINDS:
        return encode_strings(array)
    dtype = as_dtype(array.dtype)
    data = byte_view(np.ascontiguousarray(array, to_numpy(dtype)))
    if dtype is Dtype.f4e2m1fn:
        pairs = np.pad(data, (0, data.size % 2))
        data = (pairs[0::2] & 0xF | pairs[1::2] << 4).astype(np.uint8, copy=False)
    return HostNumbers(dtype, array.shape, data)


def encode_upload(data: object, dtype: DtypeLike | None, shape: Sequence[int] | None) -> HostTensor:
    """Converts the arguments of `Session.upload` to the wire layout.

    Raw bytes need both `dtype` and `shape`. With neither, `bytes` are one string. An array must
    match whichever of them is given.
    """
    if dtype is None:
        is_string = isinstance(data, bytes) and shape is None
    else:
        is_string = as_dtype(dtype) is Dtype.string
    is_buffer = isinstance(data, bytes | bytearray | memoryview) and not is_string
    array = np.frombuffer(data, np.uint8) if is_buffer else as_array(data, dtype)  # type: ignore[call-overload]
    if dtype is not None and shape is not None and array.dtype == np.uint8 and not is_string:
        return HostNumbers(as_dtype(dtype), tuple(shape), byte_view(np.ascontiguousarray(array)))
    if is_buffer:
        raise InvalidArgument("raw bytes need a dtype and a shape", "INVALID_REQUEST")
    elements = encode_array(array)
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


def byte_view(contiguous: Array) -> Bytes:
    """Returns a flat uint8 view of a contiguous array."""
    return contiguous.reshape(-1).view(np.uint8)


def decode_array(dtype: Dtype, shape: Sequence[int], data: Bytes) -> Array:
    """Views `data` as an array. 4-bit floats are copied, since NumPy stores one in each byte."""
    if dtype is Dtype.f4e2m1fn:
        data = np.stack([data & 0xF, data >> 4], axis=-1).reshape(-1)[: int(np.prod(shape))]
    return data.view(to_numpy(dtype)).reshape(tuple(shape))
