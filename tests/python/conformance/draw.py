"""Seeded operands of one dtype."""

import math
import zlib

import numpy as np
from conformance.dtypes import convert, extremes, float_info, is_float
from wire import NUMPY_DTYPES, strings

# How far each dtype's large cases are stretched. They are there to cross tile and thread
# boundaries, so one dtype of each width and compute type is enough.
BULK = {"f32": 4, "bf16": 1, "f64": 1, "i64": 1, "u8": 1}
# Some differ only in their last byte, their length or their trailing NULs.
ODD_STRINGS = [
    "",
    "\0",
    "a",
    "a\0",
    "a\0\0",
    "A",
    "é",
    b"\xff",
    "8 bytes.",
    "8 bytes.!",
    "8 bytes.?",
]


class Draw:
    def __init__(self, dtype, seed):
        self.dtype = dtype
        self.is_float = is_float(dtype)
        self.bulk = BULK.get(dtype, 0)
        self.rng = np.random.default_rng(zlib.crc32(f"{seed} {dtype}".encode()))

    def __call__(self, *shape):
        """Standard-normal floats, or integers of which half are small and half are anything."""
        if self.is_float:
            return self.of(self.rng.standard_normal(shape))
        return np.where(self.mask(*shape), self.small(*shape), self.bits(*shape))

    def of(self, values):
        return convert(values, self.dtype)

    def other(self, dtype):
        return Draw(dtype, self.rng.integers(2**32))

    def mismatched(self, *shape):
        """An operand of the same kind and another dtype."""
        first, second = ("f32", "f64") if self.is_float else ("i32", "i64")
        return self.other(second if self.dtype == first else first)(*shape)

    def mask(self, *shape, share=0.5):
        return np.asarray(self.rng.random(shape) < share)

    def small(self, *shape):
        """A few whole numbers around zero, so that ties and zeros are common."""
        if self.dtype == "string":
            return self.rng.choice(self.specials(), math.prod(shape)).reshape(shape)
        least, greatest = extremes(self.dtype)
        return self.of(self.rng.integers(max(least, -3), min(greatest, 4), shape, endpoint=True))

    def bits(self, *shape):
        """Any bit patterns, with the NaN payloads and subnormals that arithmetic would change."""
        if self.dtype == "bool":
            return self.mask(*shape)
        if self.dtype == "string":
            lengths = self.rng.integers(0, 20, math.prod(shape))
            return strings(list(map(self.rng.bytes, lengths))).reshape(shape)
        dtype = NUMPY_DTYPES[self.dtype]
        return np.frombuffer(self.rng.bytes(math.prod(shape) * dtype.itemsize), dtype).reshape(
            shape
        )

    def positive(self, *shape):
        return self.of(self.rng.uniform(0.25, 4, shape))

    def indices(self, length, *shape, dtype="i64"):
        """Valid indices into an axis of this length, half of them negative if the dtype allows."""
        least, greatest = extremes(dtype)
        low, high = max(least, -length), min(greatest, length - 1)
        return convert(self.rng.integers(low, high, shape, endpoint=True), dtype)

    def specials(self):
        """The values at which arithmetic has a rule of its own."""
        if self.dtype == "string":
            return strings(ODD_STRINGS)
        if self.is_float:
            info = float_info(self.dtype)
            edges = [info.max, info.smallest_normal, info.smallest_subnormal]
            sizes = [0, 0.5, 1, 1.5, 2, 2.5, 3, 20, 100, np.inf, *map(float, edges)]
            return self.of(np.array([*sizes, *(-float(size) for size in sizes), np.nan]))
        least, greatest = extremes(self.dtype)
        near = {least, least + 1, -3, -2, -1, 0, 1, 2, 3, 7, 64, greatest - 1, greatest}
        values = sorted(value for value in near if least <= value <= greatest)
        return np.array(values, NUMPY_DTYPES[self.dtype])

    def sprinkled(self, *shape, share=0.1):
        """Ordinary values with special ones among them."""
        specials = self.rng.choice(self.specials(), shape)
        return np.where(self.mask(*shape, share=share), specials, self(*shape))

    def with_each(self, value, length):
        """A square matrix whose row i holds `value` at column i."""
        return np.where(np.eye(length, dtype=bool), self.of(value), self(length, length))
