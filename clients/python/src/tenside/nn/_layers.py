"""Activations, norms, linear layers and the sequence ops."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Literal

from tenside._arrays import as_array
from tenside._dtypes import DtypeLike
from tenside._errors import InvalidArgument, reject_if_set, unsupported
from tenside._manipulation import astype, expand_dims, squeeze, unflatten
from tenside._matmul import Precision, matmul
from tenside._placeholders import TracedShape, TracedSize
from tenside._subscripts import as_indices
from tenside._tensor import (
    Operand,
    Tensor,
    apply_multi_output_op,
    apply_op,
    single_rpc,
)


def relu(input: Operand, inplace: bool = False) -> Tensor:
    """`max(input, 0)`."""
    reject_if_set(inplace=inplace)
    return apply_op("relu", input=input)


def leaky_relu(input: Operand, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`input` where it is positive, else `input * negative_slope`."""
    reject_if_set(inplace=inplace)
    return apply_op("leaky_relu", input=input, negative_slope=negative_slope)


def elu(input: Operand, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`input` where it is positive, else `alpha * expm1(input)`."""
    reject_if_set(inplace=inplace)
    return apply_op("elu", input=input, alpha=alpha)


def sigmoid(input: Operand) -> Tensor:
    """`1 / (1 + exp(-input))`."""
    return apply_op("sigmoid", input=input)


def silu(input: Operand, inplace: bool = False) -> Tensor:
    """`input * sigmoid(input)`."""
    reject_if_set(inplace=inplace)
    return apply_op("silu", input=input)


def gelu(input: Operand, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """The Gaussian error linear unit, in its erf or its tanh form."""
    if approximate not in ("none", "tanh"):
        raise unsupported(f"gelu with approximate={approximate!r}")
    return apply_op("gelu", input=input, approximate=approximate == "tanh")


@single_rpc
def softmax(input: Operand, dim: int, *, dtype: DtypeLike | None = None) -> Tensor:
    """`exp(input) / sum(exp(input))` along `dim`, after converting to `dtype` if given."""
    input = input if dtype is None else astype(input, dtype)
    return apply_op("softmax", input=input, axis=operator.index(dim))


@single_rpc
def log_softmax(input: Operand, dim: int, *, dtype: DtypeLike | None = None) -> Tensor:
    """The logarithm of `softmax`."""
    input = input if dtype is None else astype(input, dtype)
    return apply_op("log_softmax", input=input, axis=operator.index(dim))


@single_rpc
def layer_norm(
    input: Operand,
    normalized_shape: Sequence[int],
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises the last axes, which have `normalized_shape`, to mean 0 and variance 1."""
    input, axis = _require_trailing_shape(input, normalized_shape)
    return apply_op("layer_norm", input=input, weight=weight, bias=bias, axis=axis, eps=eps)


@single_rpc
def rms_norm(
    input: Operand,
    normalized_shape: Sequence[int],
    weight: Operand | None = None,
    eps: float | None = None,
) -> Tensor:
    """Normalises the last axes, which have `normalized_shape`, to a mean square of 1."""
    input, axis = _require_trailing_shape(input, normalized_shape)
    return apply_op("rms_norm", input=input, weight=weight, axis=axis, eps=eps)


def _require_trailing_shape(
    input: Operand, shape: Sequence[int | TracedSize] | TracedShape
) -> tuple[Operand, int]:
    """Records a check that the shape of `input` ends in `shape`.

    Returns a view of `input`, whose steps fail if it does not, and the first of the checked axes.
    """
    if isinstance(shape, TracedShape) and shape.tensor._graph is None:
        # This is the shape of a weight with a chosen name, so use its current shape. If the name is
        # later bound to another shape, the run fails.
        shape = tuple(shape.tensor._current_handle().shape)
    sizes = list(shape)
    if not sizes or any(not isinstance(size, TracedSize) and size < 0 for size in sizes):
        raise InvalidArgument(
            "normalized_shape must have at least one size, and no negative size", "INVALID_SHAPE"
        )
    for axis, size in enumerate(sizes, -len(sizes)):
        if not isinstance(size, TracedSize):
            input = unflatten(input, axis, [size])
    return input, -len(sizes)


def batch_norm(
    input: Operand,
    running_mean: Operand,
    running_var: Operand,
    weight: Operand | None = None,
    bias: Operand | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises axis 1 with stored statistics. As in PyTorch, `momentum` only affects training."""
    reject_if_set(training=training)
    statistics = {"mean": running_mean, "variance": running_var}
    return apply_op("batch_norm", input=input, weight=weight, bias=bias, eps=eps, **statistics)


def normalize(input: Operand, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Tensor:
    """`input / max(norm(input), eps)` along `dim`."""
    return apply_op("normalize", input=input, p=p, axis=operator.index(dim), eps=eps)


def linear(
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    weight_scales: Operand | None = None,
    precision: Precision = "full",
) -> Tensor:
    """`input @ weight.T + bias`, for any weights that `matmul` takes.

    If `weight` is a vector, the result is `input @ weight + bias`. In a trace, a weight whose rank
    is not known yet is assumed not to be a vector.
    """
    product = functools.partial(
        matmul, input, weight, bias=bias, b_scales=weight_scales, precision=precision
    )
    if not isinstance(weight, Tensor):
        return product(transpose_b=as_array(weight).ndim != 1)
    if weight._cached_handle is not None:
        return product(transpose_b=weight.ndim != 1)
    try:
        return product(transpose_b=True)
    except InvalidArgument:
        # Looking up the rank of a chosen name costs a call, so a matrix is assumed at first. Retry
        # only if the weight turns out to be a vector.
        if weight._is_traced() or weight.ndim != 1:
            raise
    return product()


def embedding(input: Operand, weight: Operand, *, dtype: DtypeLike | None = None) -> Tensor:
    """The rows of `weight` at the indices in `input`. `dtype` is as for `take`."""
    return apply_op("take", input=weight, indices=input, axis=0, dtype=dtype)


def embedding_bag(
    input: Operand,
    weight: Operand,
    offsets: Operand | None = None,
    *,
    mode: Literal["sum", "mean", "max"] = "mean",
    per_sample_weights: Operand | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The sum, mean or maximum of each bag of `weight`'s rows. An empty bag gives zeros.

    `input` is a matrix of indices with a bag in each row, or a vector that is cut at `offsets`.
    """
    reject_if_set(include_last_offset=include_last_offset)
    return apply_op(
        "embedding_bag",
        table=weight,
        indices=as_indices(input),
        offsets=as_indices(offsets),
        weights=per_sample_weights,
        mode=mode,
        padding_index=padding_idx,
    )


@single_rpc
def scaled_dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's form of `attention`: `is_causal` aligns the first query with the first key.

    Keys and values may have fewer heads than the query even without `enable_gqa`.
    """
    reject_if_set(dropout_p=dropout_p)
    offset = 0 if is_causal else None
    query, key, value = (_with_leading_axis(x) for x in (query, key, value))
    attended = attention(
        query, key, value, mask=attn_mask, causal=is_causal, causal_offset=offset, scale=scale
    )
    return squeeze(attended, 0)


def _with_leading_axis(x: Operand) -> Tensor:
    """Adds a leading axis of size 1: the head axis of a matrix, or an extra batch axis otherwise.

    The slice changes nothing, but fails if `x` has fewer than two axes.
    """
    return expand_dims(apply_op("slice", input=x, ranges=[{"axis": -2}]), 0)


def attention(
    query: Operand,
    key: Operand,
    value: Operand,
    *,
    mask: Operand | None = None,
    heads: int | None = None,
    causal: bool = False,
    causal_offset: int | None = None,
    scale: float | None = None,
) -> Tensor:
    """`softmax(query @ key.mT * scale + mask) @ value`. In a bool `mask`, true means attend.

    Operands are `[..., heads, length, size]`. If `heads`, the number of query heads, is given, they
    are `[..., length, heads * size]` instead. With `causal`, query i attends to the keys up to
    `i + causal_offset`. The default offset aligns the last query with the last key, as decoding
    with a cache needs.
    """
    return apply_op(
        "attention",
        query=query,
        key=key,
        value=value,
        mask=mask,
        heads=heads,
        causal=causal,
        causal_offset=causal_offset,
        scale=scale,
    )


def rope(
    input: Operand,
    positions: Operand,
    *,
    layout: Literal["interleaved", "half_split"],
    base: float | None = None,
    frequencies: Operand | None = None,
) -> Tensor:
    """Rotates pairs of the last axis by `positions`, which broadcast to the other axes.

    Frequency i is `base ** (-2 * i / size)`, or `frequencies[i]`.
    """
    if (base is None) == (frequencies is None):
        raise InvalidArgument("rope needs exactly one of base and frequencies", "INVALID_ATTRIBUTE")
    return apply_op(
        "rope", input=input, positions=positions, layout=layout, base=base, frequencies=frequencies
    )


def lstm_cell(gates: Operand, cell: Operand) -> tuple[Tensor, Tensor]:
    """The next hidden and cell states, from pre-activation gates in the order i, f, g, o."""
    hidden, next_cell = apply_multi_output_op("lstm_cell", 2, gates=gates, cell=cell)
    return hidden, next_cell
