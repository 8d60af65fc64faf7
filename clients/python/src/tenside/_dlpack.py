"""Converts between DLPack capsules and NumPy arrays, even for dtypes that NumPy's DLPack rejects.

The structures mirror dlpack.h, version 1. An unconsumed capsule calls its tensor's deleter when it
is garbage-collected. A consumer renames the capsule, and must then call the deleter itself.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
import numpy.typing as npt

from tenside._dtypes import Dtype, to_numpy
from tenside._errors import InvalidArgument

# DLPack's device type and device index for the CPU.
CPU_DEVICE = (1, 0)
# The device types whose memory the CPU can read: kDLCPU, kDLCUDAHost and kDLROCMHost.
_HOST_DEVICE_TYPES = (1, 3, 11)
_VERSION = (1, 0)
_FLAG_IS_COPIED = 1 << 1

# DLPack's type code and bit width for each dtype.
_DLPACK_TYPES = {
    **{Dtype[f"i{bits}"]: (0, bits) for bits in (8, 16, 32, 64)},
    **{Dtype[f"u{bits}"]: (1, bits) for bits in (8, 16, 32, 64)},
    **{Dtype[f"f{bits}"]: (2, bits) for bits in (16, 32, 64)},
    Dtype.bf16: (4, 16),
    Dtype.bool: (6, 8),
    Dtype.f8e4m3fn: (10, 8),
    Dtype.f8e5m2: (12, 8),
}
_DTYPES = {dlpack_type: dtype for dtype, dlpack_type in _DLPACK_TYPES.items()}

# PYFUNCTYPE holds the GIL while it calls the deleter, as NumPy and PyTorch do.
_Deleter = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)


class _DLTensor(ctypes.Structure):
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


class _DLManagedTensor(ctypes.Structure):
    _fields_ = (("tensor", _DLTensor), ("context", ctypes.c_void_p), ("deleter", _Deleter))
    # A capsule keeps a pointer to its name, so these must stay alive.
    name, used_name = b"dltensor", b"used_dltensor"


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", _Deleter),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )
    name, used_name = b"dltensor_versioned", b"used_dltensor_versioned"


def _capsule_function(name: str, result: Any) -> Any:
    """Binds a C API function privately, since the process shares `ctypes.pythonapi`'s bindings."""
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))


_capsule_is_valid = _capsule_function("PyCapsule_IsValid", ctypes.c_int)
_capsule_get_pointer = _capsule_function("PyCapsule_GetPointer", ctypes.c_void_p)
_capsule_set_name = _capsule_function("PyCapsule_SetName", ctypes.c_int)


class _BorrowedMemory:
    """The `base` of arrays that view a producer's memory. Calls the deleter once they are gone."""

    def __init__(
        self, managed: _DLManagedTensor | _DLManagedTensorVersioned, interface: dict[str, Any]
    ) -> None:
        self._deleter = managed.deleter
        self._address = ctypes.addressof(managed)
        self.__array_interface__ = interface

    def __del__(self) -> None:
        if self._deleter:
            self._deleter(self._address)


def borrow_array(producer: Any) -> npt.NDArray[Any]:
    """Returns a read-only view of the memory of an object that has `__dlpack__`."""
    if hasattr(producer, "resolve_neg"):
        # PyTorch can negate a tensor lazily, and its capsule would have the values unnegated.
        producer = producer.resolve_neg()
    capsule = _request_capsule(producer, _VERSION)
    managed = _managed_tensor(capsule)
    tensor = managed.tensor
    if tensor.device_type not in _HOST_DEVICE_TYPES:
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
    numpy_dtype = to_numpy(dtype)
    itemsize = numpy_dtype.itemsize
    axes = range(tensor.ndim)
    shape = tuple(tensor.shape[axis] for axis in axes)
    if 0 in shape:
        return np.empty(shape, numpy_dtype)
    if not tensor.data:
        raise InvalidArgument("the array's DLPack data pointer is null", "INVALID_DATA")
    strides = tuple(tensor.strides[a] * itemsize for a in axes) if tensor.strides else None
    interface = {
        "version": 3,
        "data": (tensor.data + tensor.byte_offset, True),
        "typestr": np.dtype(f"u{itemsize}").str,
        "shape": shape,
        "strides": strides,
    }
    _capsule_set_name(capsule, managed.used_name)
    return np.asarray(_BorrowedMemory(managed, interface)).view(numpy_dtype)


def check_exportable(dtype: Dtype) -> None:
    """Raises `BufferError`, as the protocol requires, if DLPack cannot describe `dtype`."""
    if dtype is Dtype.string:
        raise BufferError("DLPack has no type for strings: use numpy()")
    if dtype not in _DLPACK_TYPES:
        raise BufferError(f"{dtype} cannot be exported with DLPack: use astype or tobytes")


def to_capsule(array: npt.NDArray[Any], dtype: Dtype, max_version: tuple[int, int] | None) -> Any:
    """Returns a capsule that takes ownership of `array`, which nothing else may use.

    NumPy exports the array as unsigned integers of the same width, and this function then corrects
    the capsule's type. That keeps NumPy's deleter, which is written in C and so is safe to call on
    any thread and while an exception is being raised.
    """
    capsule = _request_capsule(array.view(f"u{array.itemsize}"), max_version)
    managed = _managed_tensor(capsule)
    managed.tensor.code, managed.tensor.bits = _DLPACK_TYPES[dtype]
    if isinstance(managed, _DLManagedTensorVersioned):
        managed.flags |= _FLAG_IS_COPIED
    return capsule


def _request_capsule(producer: Any, max_version: tuple[int, int] | None) -> Any:
    try:
        return producer.__dlpack__(max_version=max_version)
    except TypeError:
        # The producer does not support versioned capsules. NumPy before 2.1 is one example.
        return producer.__dlpack__()


def _managed_tensor(capsule: object) -> _DLManagedTensor | _DLManagedTensorVersioned:
    if _capsule_is_valid(capsule, _DLManagedTensor.name):
        return _DLManagedTensor.from_address(_capsule_get_pointer(capsule, _DLManagedTensor.name))
    if not _capsule_is_valid(capsule, _DLManagedTensorVersioned.name):
        raise InvalidArgument("__dlpack__ did not return an unused DLPack capsule", "INVALID_DATA")
    managed = _DLManagedTensorVersioned.from_address(
        _capsule_get_pointer(capsule, _DLManagedTensorVersioned.name)
    )
    if managed.major != _VERSION[0]:
        raise InvalidArgument(
            f"the capsule has DLPack version {managed.major}, but only 1 is supported",
            "INVALID_DATA",
        )
    return managed
