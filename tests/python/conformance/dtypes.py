"""The groups of dtypes that ops take, and exact conversion between them."""

import ml_dtypes
import numpy as np
from wire import DTYPE_NAMES, NUMPY_DTYPES

UNSIGNED = ("u8", "u16", "u32", "u64")
SIGNED = ("i8", "i16", "i32", "i64")
INTEGERS = UNSIGNED + SIGNED
FLOATS = ("f32", "f16", "bf16", "f64")
NUMBERS = FLOATS + INTEGERS
BITS = (*INTEGERS, "bool")
PLAIN = (*NUMBERS, "bool")
BYTE_FLOATS = ("f8e4m3fn", "f8e5m2")
# Every dtype whose elements are whole bytes, so that any view of it can be made.
ADDRESSABLE = PLAIN + BYTE_FLOATS
STRINGS = ("string",)
# What the ops take that only move elements, and never look at one.
MOVABLE = ADDRESSABLE + STRINGS


def name_of(array):
    return DTYPE_NAMES[array.dtype]


def is_float(name):
    return name in FLOATS or name in BYTE_FLOATS


def compute_type(name):
    return "f64" if name == "f64" else "f32"


def extremes(name):
    """The least and the greatest value of a dtype, as Python numbers."""
    if name == "bool":
        return 0, 1
    if is_float(name):
        return -np.inf, np.inf
    info = np.iinfo(NUMPY_DTYPES[name])
    return info.min, info.max


def wide(array):
    """Floats as f64. Integers and bool stay as they are, since f64 cannot hold them all."""
    return array.astype(np.float64) if is_float(name_of(array)) else array


def convert(values, name):
    """What `to_dtype` gives."""
    values, dtype = wide(np.asarray(values)), NUMPY_DTYPES[name]
    with np.errstate(all="ignore"):
        if name == "bool":
            return np.asarray(values != 0)
        if not is_float(name):
            return _saturated(values, name) if values.dtype.kind == "f" else values.astype(dtype)
        if values.dtype.kind in "iu" and name != "f64":
            values = _odd_f64(values)
        if name not in ("f32", "f64"):
            values = _odd_f32(values.astype(np.float64))
        return np.asarray(values).astype(dtype)


def _saturated(values, name):
    least, greatest = (NUMPY_DTYPES[name].type(bound) for bound in extremes(name))
    over, under = values >= float(int(greatest) + 1), values <= float(least)
    inside = np.where(over | under | np.isnan(values), 0, values).astype(NUMPY_DTYPES[name])
    return np.where(over, greatest, np.where(under, least, inside))


# Rounding to odd keeps a trace of the dropped bits, so that a later rounding to a narrower type
# gives what one rounding would have. NumPy and ml_dtypes round twice on some paths.


def _odd_f64(integers):
    bits = integers.astype(np.uint64)
    size = np.where(integers < 0, -bits, bits)
    odd = (size >> 11 | (size & 0x7FF != 0)) << 11
    return np.where(size < 2**53, size, odd).astype(np.float64) * np.where(integers < 0, -1, 1)


def _odd_f32(values):
    nearest = values.astype(np.float32)
    towards_zero = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(values))
    inexact = (nearest != values) & ~np.isnan(values)
    return np.asarray(towards_zero | inexact, np.uint32).view(np.float32)


def float_info(name):
    return ml_dtypes.finfo(NUMPY_DTYPES[name])
