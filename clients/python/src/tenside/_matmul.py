"""Matrix multiplication, i8 quantization of its weights, and determinants."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

from tenside._dtypes import DtypeLike
from tenside._tensor import (
    Operand,
    Tensor,
    apply_multi_output_op,
    apply_op,
)

Precision: TypeAlias = Literal["full", "fast"]


def matmul(
    x1: Operand,
    x2: Operand,
    /,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    bias: Operand | None = None,
    b_scales: Operand | None = None,
    dtype: DtypeLike | None = None,
    precision: Precision = "full",
) -> Tensor:
    """`x1 @ x2 + bias`. The result has `dtype`, which defaults to the dtype of `x1`.

    `x2` may be of any float, small-float or block dtype, or of i8 with `b_scales`, one for each
    column of the result. `precision="fast"` lets the server round `x1` where that is faster.
    """
    return apply_op(
        "matmul",
        a=x1,
        b=x2,
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        bias=bias,
        b_scales=b_scales,
        dtype=dtype,
        precision=precision,
    )


class QuantizedRows(NamedTuple):
    """The result of `quantize_rows`."""

    weights: Tensor
    scales: Tensor


def quantize_rows(x: Operand, /) -> QuantizedRows:
    """Rounds weights to i8, with an f32 scale for each index of the first axis."""
    return QuantizedRows(*apply_multi_output_op("quantize_rows", 2, input=x))


def det(x: Operand, /) -> Tensor:
    """The determinant of each matrix in the last two axes."""
    return apply_op("det", input=x)
