"""The ops that select or replace elements by index."""

from __future__ import annotations

import operator
from typing import Literal

from tenside._dtypes import DtypeLike
from tenside._errors import reject_if_set
from tenside._manipulation import require_rank
from tenside._subscripts import as_indices, slice_update_ranges
from tenside._tensor import (
    Operand,
    Tensor,
    apply_op,
    single_rpc,
)


@single_rpc
def take(
    x: Operand, indices: Operand, /, *, axis: int | None = None, dtype: DtypeLike | None = None
) -> Tensor:
    """Gathers the entries at `indices` along `axis`, which may be omitted only for a vector.

    In the result's shape, the shape of `indices` replaces `axis`. The result has `dtype`, which
    defaults to the dtype of `x`, or to f32 for small floats and block types.
    """
    if axis is None:
        x = require_rank(x, 1)
    return apply_op("take", input=x, indices=as_indices(indices), axis=axis, dtype=dtype)


def take_along_axis(x: Operand, indices: Operand, /, *, axis: int = -1) -> Tensor:
    """Picks elements along `axis` by `indices`, which has the rank of `x`."""
    return apply_op("take_along_axis", input=x, indices=indices, axis=operator.index(axis))


def nonzero(x: Operand, /, *, as_tuple: bool = False) -> Tensor:
    """The indices of the non-zero elements, as `torch.nonzero` gives them: i64[count, rank]."""
    reject_if_set(as_tuple=as_tuple)
    return apply_op("nonzero", input=x)


def scatter(
    x: Operand,
    indices: Operand,
    updates: Operand,
    /,
    *,
    axis: int = -1,
    mode: Literal["set", "add", "multiply", "max", "min"] = "set",
) -> Tensor:
    """`x` with `updates` applied by `mode`, where `numpy.put_along_axis` would put them."""
    axis = operator.index(axis)
    return apply_op("scatter", input=x, indices=indices, updates=updates, axis=axis, mode=mode)


def slice_update(x: Operand, key: object, update: Operand, /) -> Tensor:
    """`x` with `x[key]` replaced by `update`. `key` has slices and `...`, as in `np.s_[:, 2:4]`."""
    return apply_op("slice_update", input=x, update=update, ranges=slice_update_ranges(key))
