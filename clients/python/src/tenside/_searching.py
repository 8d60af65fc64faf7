"""The ops that look for values among others, and non-maximum suppression."""

from __future__ import annotations

from typing import Literal

from tenside._errors import InvalidArgument, unsupported
from tenside._tensor import Operand, Tensor, apply_op, single_rpc


def searchsorted(
    x1: Operand,
    x2: Operand,
    /,
    *,
    side: Literal["left", "right"] = "left",
    sorter: Operand | None = None,
) -> Tensor:
    """For each element of `x2`, the index at which it would go in the sorted vector `x1`.

    `side` says whether it goes before or after the elements that equal it. NaN sorts last.
    """
    if side not in ("left", "right"):
        raise InvalidArgument(f"side must be left or right, not {side!r}", "INVALID_ATTRIBUTE")
    if sorter is not None:
        raise unsupported("searchsorted with a sorter")
    return apply_op("searchsorted", sorted=x1, values=x2, right=side == "right")


@single_rpc
def isin(x1: Operand, x2: Operand, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` equals an element of `x2`, or with `invert` equals none."""
    found = apply_op("isin", input=x1, members=x2)
    return apply_op("logical_not", input=found) if invert else found


def nms(
    boxes: Operand,
    scores: Operand,
    iou_threshold: float,
    *,
    score_threshold: float | None = None,
    max_count: int | None = None,
    classes: Operand | None = None,
) -> Tensor:
    """Non-maximum suppression: the indices of the boxes that are kept, by falling score.

    Each row of `boxes` is `x1, y1, x2, y2`. A box is dropped if its intersection over union with a
    kept one is above `iou_threshold`, or if its score is not above `score_threshold`. With
    `classes`, an integer for each box, a box suppresses only those of its own class.
    """
    return apply_op(
        "nms",
        boxes=boxes,
        scores=scores,
        iou_threshold=iou_threshold,
        score_threshold=score_threshold,
        max_count=max_count,
        classes=classes,
    )
