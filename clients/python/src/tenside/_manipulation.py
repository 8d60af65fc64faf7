"""The ops that view, rearrange, join or convert tensors."""

from __future__ import annotations

from collections.abc import Sequence

from tenside._dtypes import DtypeLike
from tenside._errors import InvalidArgument, unsupported
from tenside._placeholders import is_dynamic
from tenside._tensor import (
    Operand,
    Size,
    Tensor,
    apply_multi_output_op,
    apply_op,
    single_rpc,
)


def is_empty_axes(axes: object) -> bool:
    """Whether `axes` is `()`. To users that means no axes, but to the server the op's default."""
    return isinstance(axes, Sequence) and not axes


def require_rank(x: Operand, rank: int) -> Tensor:
    """Returns an identical view of `x`, whose step fails unless `x` has this rank."""
    return permute_dims(x, range(rank))


def permute_dims(x: Operand, /, axes: Sequence[int]) -> Tensor:
    """A view whose axis i is axis `axes[i]` of `x`."""
    axes = tuple(axes)
    return apply_op("transpose", input=x, axes=axes) if axes else broadcast_to(x, ())


def matrix_transpose(x: Operand, /) -> Tensor:
    """A view with the last two axes swapped."""
    return apply_op("transpose", input=x)


def broadcast_to(x: Operand, /, shape: Sequence[Size]) -> Tensor:
    """A view of `x` with `shape`, in which axes of size 1 are repeated."""
    return apply_op("broadcast_to", input=x, shape=shape)


def squeeze(x: Operand, /, axis: int | Sequence[int] | None = None) -> Tensor:
    """A view without the given axes, which must have size 1. By default, drops all such axes."""
    return (
        apply_op("slice", input=x)
        if is_empty_axes(axis)
        else apply_op("squeeze", input=x, axes=axis)
    )


def expand_dims(x: Operand, /, axis: int | Sequence[int] = 0) -> Tensor:
    """A view with new axes of size 1, at these places in the result."""
    return (
        apply_op("slice", input=x)
        if is_empty_axes(axis)
        else apply_op("expand_dims", input=x, axes=axis)
    )


def split(
    x: Operand, parts: int | None = None, /, *, sizes: Sequence[Size] | None = None, axis: int = 0
) -> tuple[Tensor, ...]:
    """Splits an axis into `parts` equal views, or into views of `sizes`, of which one may be -1."""
    if isinstance(parts, Sequence):
        # NumPy would read the list as split points, and PyTorch as sizes.
        raise unsupported("a list as the parts of split: pass sizes=")
    if is_dynamic(parts):
        raise unsupported("a traced size or a tensor as the number of parts of split: pass sizes=")
    count = parts if sizes is None else len(sizes)
    if count is None or count < 1 or (parts is not None and sizes is not None):
        raise InvalidArgument(
            "split needs either parts (at least 1) or a non-empty sizes, but not both",
            "INVALID_ATTRIBUTE",
        )
    return apply_multi_output_op("split", count, input=x, axis=axis, sizes=sizes)


def as_strided(
    x: Operand, /, shape: Sequence[Size], strides: Sequence[int], offset: int = 0
) -> Tensor:
    """A view within the memory that `x` spans. `strides` and `offset` count elements, not bytes."""
    return apply_op("as_strided", input=x, shape=shape, strides=strides, offset=offset)


def bitcast(x: Operand, dtype: DtypeLike, /) -> Tensor:
    """A view of the same bytes as `dtype`. The last axis changes size to fit."""
    return apply_op("bitcast", input=x, dtype=dtype)


@single_rpc
def reshape(x: Operand, /, shape: Size | Sequence[Size], *, copy: bool | None = None) -> Tensor:
    """The same elements in `shape`, in which one size may be -1. It is a view if possible."""
    if copy is False:
        raise unsupported("reshape with copy=False")
    return apply_op("reshape", input=apply_op("copy", input=x) if copy else x, shape=shape)


def flatten(x: Operand, /, start_axis: int = 0, end_axis: int = -1) -> Tensor:
    """Merges the axes from `start_axis` to `end_axis`, both included."""
    return apply_op("flatten", input=x, start_axis=start_axis, end_axis=end_axis)


def unflatten(x: Operand, /, axis: int, sizes: Sequence[Size]) -> Tensor:
    """Splits an axis into axes of these `sizes`, of which one may be -1."""
    return apply_op("unflatten", input=x, axis=axis, sizes=sizes)


def contiguous(x: Operand, /) -> Tensor:
    """Returns `x` if it is row-major with no gaps, and otherwise a copy that is."""
    return apply_op("contiguous", input=x)


def copy(x: Operand, /) -> Tensor:
    """A contiguous copy, which does not keep the storage of `x` alive."""
    return apply_op("copy", input=x)


@single_rpc
def astype(
    x: Operand,
    dtype: DtypeLike,
    /,
    *,
    copy: bool = True,
    device: str | None = None,
    saturate: bool = False,
) -> Tensor:
    """Converts the elements. With `saturate`, an 8-bit float result stays finite.

    `copy` has no effect: tensors are immutable, so a view and a copy behave the same.
    """
    result = apply_op("to_dtype", input=x, dtype=dtype, saturate=saturate)
    return result if device is None else to_device(result, device)


def to_device(x: Operand, device: str, /) -> Tensor:
    """The same elements on `device`."""
    return apply_op("to_device", input=x, device=device)


@single_rpc
def concat(arrays: Sequence[Operand], /, *, axis: int | None = 0) -> Tensor:
    """Joins tensors along an existing axis. With `axis=None`, flattens them first."""
    if axis is None:
        arrays = [reshape(x, -1) for x in arrays]
    return apply_op("concat", inputs=arrays, axis=axis)


def stack(arrays: Sequence[Operand], /, *, axis: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    return apply_op("stack", inputs=arrays, axis=axis)


def tile(x: Operand, repetitions: Sequence[Size], /) -> Tensor:
    """Repeats `x` along its last axes. `repetitions` has the count for each of them."""
    return apply_op("tile", input=x, repetitions=repetitions)


def tril(x: Operand, /, *, k: int = 0) -> Tensor:
    """Zeroes the elements above diagonal `k` of the last two axes."""
    return apply_op("tril", input=x, diagonal=k)


def triu(x: Operand, /, *, k: int = 0) -> Tensor:
    """Zeroes the elements below diagonal `k` of the last two axes."""
    return apply_op("triu", input=x, diagonal=k)
