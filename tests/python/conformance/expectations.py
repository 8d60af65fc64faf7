"""What a reference can demand of a result. Each `check` raises an AssertionError."""

import dataclasses

import numpy as np
from conformance.dtypes import compute_type, convert, float_info, is_float, name_of, wide
from wire import as_array

# The most that ‖error‖ / ‖scale‖ may be.
BOUNDS = {"f16": 1e-3, "bf16": 8e-3, "f32": 1e-5, "f64": 1e-12}
FAST_BOUND = 2e-2
# One wrong element would vanish in the norm of a large result, so none may stray further than
# this many times the bound.
STRAY = 8


def check_type(got, dtype, shape):
    found, wanted = (name_of(got), list(got.shape)), (dtype, list(shape))
    assert found == wanted, f"got {found} in place of {wanted}"


def check_each(right, got, wanted, complaint):
    if not np.all(right):
        at = tuple(map(int, np.argwhere(~np.asarray(right))[0]))
        raise AssertionError(
            f"{complaint}: {np.size(right) - np.count_nonzero(right)} of {np.size(right)} "
            f"elements, first at {at}: got {wide(got)[at]}, wanted {wide(wanted)[at]}"
        )


@dataclasses.dataclass
class Bits:
    """These very bytes."""

    wanted: np.ndarray

    def check(self, got):
        wanted = as_array(self.wanted)
        check_type(got, name_of(wanted), wanted.shape)
        if name_of(wanted) == "string":
            return check_each(got == wanted, got, wanted, "other strings")
        unsigned = f"u{got.itemsize}"
        check_each(got.view(unsigned) == wanted.view(unsigned), got, wanted, "other bits")


@dataclasses.dataclass
class Exact:
    """These values. One NaN is as good as another."""

    wanted: np.ndarray
    signed_zeros: bool = True

    def check(self, got):
        wanted = np.asarray(self.wanted)
        if not is_float(name_of(wanted)):
            return Bits(wanted).check(got)
        check_type(got, name_of(wanted), wanted.shape)
        got, wanted = wide(got), wide(wanted)
        same = got == wanted
        if self.signed_zeros:
            same &= np.signbit(got) == np.signbit(wanted)
        check_each(same | (np.isnan(got) & np.isnan(wanted)), got, wanted, "other values")


@dataclasses.dataclass
class Close:
    """An f64 result, computed in the compute type and rounded once to `dtype`."""

    wanted: np.ndarray
    dtype: str
    # What errors are measured against; the result's own size by default.
    scale: np.ndarray | None = None
    # The relative error allowed before the last rounding, where it is not the compute type's.
    bound: float | None = None
    # Holds every element to the bound, against its own scale.
    elementwise: bool = False
    signed_zeros: bool = False
    # Elements for which the contract leaves the answer open.
    unspecified: np.ndarray | bool = False

    def check(self, got):
        wanted = np.asarray(self.wanted, np.float64)
        check_type(got, self.dtype, wanted.shape)
        got, rounded = wide(got), wide(convert(wanted, self.dtype))
        got = np.where(self.unspecified, rounded, got)

        finite = np.isfinite(rounded)
        alike = (got == rounded) | (np.isnan(got) & np.isnan(rounded))
        check_each(np.where(finite, np.isfinite(got), alike), got, rounded, "NaN or infinity")
        if self.signed_zeros:
            same_sign = np.signbit(got) == np.signbit(wanted)
            check_each(same_sign | (wanted != 0), got, wanted, "the other zero")

        scale = np.abs(wanted if self.scale is None else self.scale)
        scale = np.where(finite & np.isfinite(scale), scale, 0)
        error = np.where(finite, np.maximum(np.abs(got - wanted) - self._underflow(), 0), 0)
        bound = self.bound or BOUNDS[compute_type(self.dtype)]
        if not self.elementwise:
            total, allowed = np.linalg.norm(error), max(bound, BOUNDS[self.dtype])
            norm = np.linalg.norm(scale)
            assert total <= allowed * norm, f"a relative error of {total / norm:.3g} in the norm"
            scale = STRAY * np.maximum(scale, norm / np.sqrt(max(scale.size, 1)))
        rounding = float(float_info(self.dtype).eps) / 2 * np.where(finite, np.abs(wanted), 0)
        check_each(error <= rounding + bound * scale, got, wanted, "too far off")

    def _underflow(self):
        """An error that is excused, since a factor of the result may have underflowed."""
        flushed = 1024 * float(float_info(compute_type(self.dtype)).smallest_normal)
        return max(flushed, float(float_info(self.dtype).smallest_subnormal) / 2)
