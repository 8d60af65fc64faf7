"""DLPack capsules, to and from NumPy arrays, for the dtypes that NumPy's own functions refuse too.

The structures are those of dlpack.h, version 1. A capsule that nobody has consumed calls its
tensor's deleter when it is dropped. A consumer renames the capsule, and makes that call itself.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
import numpy.typing as npt

from tenside._dtypes import Dtype, to_numpy
from tenside._errors import InvalidArgument

# A device type and its index.
CPU = (1, 0)
# The CPU's, and what CUDA and ROCm have pinned there.
_HOST_MEMORY = (1, 3, 11)
_VERSION = (1, 0)
_IS_COPIED = 1 << 1

# A dtype's code and bits.
_TYPES = {
    **{Dtype[f"i{bits}"]: (0, bits) for bits in (8, 16, 32, 64)},
    **{Dtype[f"u{bits}"]: (1, bits) for bits in (8, 16, 32, 64)},
    **{Dtype[f"f{bits}"]: (2, bits) for bits in (16, 32, 64)},
    Dtype.bf16: (4, 16),
    Dtype.bool: (6, 8),
    Dtype.f8e4m3fn: (10, 8),
    Dtype.f8e5m2: (12, 8),
}
_DTYPES = {kind: dtype for dtype, kind in _TYPES.items()}

# It is called with the interpreter's lock held, as NumPy and PyTorch call it.
_Deleter = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Plain(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("context", ctypes.c_void_p), ("deleter", _Deleter))
    # A capsule keeps a pointer to its name, so these must stay alive.
    name, used_name = b"dltensor", b"used_dltensor"


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", _Deleter),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )
    name, used_name = b"dltensor_versioned", b"used_dltensor_versioned"


def _capsule_function(name: str, result: Any) -> Any:
    """A binding of our own, since the whole process shares those of `ctypes.pythonapi`."""
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))


_is_named = _capsule_function("PyCapsule_IsValid", ctypes.c_int)
_pointer = _capsule_function("PyCapsule_GetPointer", ctypes.c_void_p)
_rename = _capsule_function("PyCapsule_SetName", ctypes.c_int)


class _Loan:
    """A producer's memory, as the base of the arrays over it. It goes back when they have gone."""

    def __init__(self, managed: _Plain | _Versioned, interface: dict[str, Any]) -> None:
        self._deleter, self._address = managed.deleter, ctypes.addressof(managed)
        self.__array_interface__ = interface

    def __del__(self) -> None:
        if self._deleter:
            self._deleter(self._address)


def borrow(producer: Any) -> npt.NDArray[Any]:
    """A read-only array over the memory of an object with `__dlpack__`."""
    if hasattr(producer, "resolve_neg"):
        # PyTorch leaves a pending negation out of its capsule.
        producer = producer.resolve_neg()
    capsule = _capsule_of(producer, _VERSION)
    managed = _contents(capsule)
    tensor = managed.tensor
    if tensor.device_type not in _HOST_MEMORY:
        raise InvalidArgument(
            f"the array is on a device of DLPack type {tensor.device_type}: move it to the CPU",
            "INVALID_DEVICE",
        )
    dtype = _DTYPES.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise InvalidArgument(
            f"there is no dtype for DLPack's type {tensor.code} with {tensor.bits} bits and "
            f"{tensor.lanes} lanes: convert the array, or upload its raw bytes",
            "INVALID_DTYPE",
        )
    kind, axes = to_numpy(dtype), range(tensor.ndim)
    shape = tuple(tensor.shape[axis] for axis in axes)
    if 0 in shape:
        return np.empty(shape, kind)
    if not tensor.data:
        raise InvalidArgument("the array has no memory behind it", "INVALID_DATA")
    strides = tuple(tensor.strides[a] * kind.itemsize for a in axes) if tensor.strides else None
    interface = {
        "version": 3,
        "data": (tensor.data + tensor.byte_offset, True),
        "typestr": np.dtype(f"u{kind.itemsize}").str,
        "shape": shape,
        "strides": strides,
    }
    _rename(capsule, managed.used_name)
    return np.asarray(_Loan(managed, interface)).view(kind)


def require_type(dtype: Dtype) -> None:
    """Raises, as the protocol asks, for a dtype that a capsule cannot describe."""
    if dtype not in _TYPES:
        raise BufferError(f"{dtype} does not go through DLPack: use astype, or tobytes")


def export(array: npt.NDArray[Any], dtype: Dtype, max_version: tuple[int, int] | None) -> Any:
    """A capsule that takes over a fresh copy.

    NumPy makes it for unsigned integers of the same width, and it is relabelled here. So the
    deleter is NumPy's, in C, and is safe on any thread and during an exception.
    """
    capsule = _capsule_of(array.view(f"u{array.itemsize}"), max_version)
    managed = _contents(capsule)
    managed.tensor.code, managed.tensor.bits = _TYPES[dtype]
    if isinstance(managed, _Versioned):
        managed.flags |= _IS_COPIED
    return capsule


def _capsule_of(producer: Any, max_version: tuple[int, int] | None) -> Any:
    try:
        return producer.__dlpack__(max_version=max_version)
    except TypeError:
        # It is older than versioned capsules, as NumPy is before 2.1.
        return producer.__dlpack__()


def _contents(capsule: object) -> _Plain | _Versioned:
    if _is_named(capsule, _Plain.name):
        return _Plain.from_address(_pointer(capsule, _Plain.name))
    if not _is_named(capsule, _Versioned.name):
        raise InvalidArgument("__dlpack__ did not give an unused DLPack capsule", "INVALID_DATA")
    managed = _Versioned.from_address(_pointer(capsule, _Versioned.name))
    if managed.major != _VERSION[0]:
        raise InvalidArgument(f"the capsule is of DLPack {managed.major}, not 1", "INVALID_DATA")
    return managed
