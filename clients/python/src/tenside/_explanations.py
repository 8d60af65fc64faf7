"""Restates a step's failure in terms of the Python that wrote the step.

Where the op does not tell what a step is for, a label starts its first output's name. So this
works for a program that another process traced.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from tenside._errors import Error, IndexOutOfRange, InvalidArgument
from tenside.v1.step_pb2 import Step

SUBSCRIPT = "subscript"


def explained(error: Error, steps: Callable[[], Sequence[Step]]) -> Error:
    """A clearer error than `error`, or else itself. `steps` gives those that were run, or none."""
    message = str(error)
    found = re.search(r"step (\d+) \((slice|split|take|matmul)\): ", message)
    if not (found and isinstance(error, InvalidArgument)):
        return error
    at = int(found[1])
    clearer = next((_restated(step, message) for step in steps()[at : at + 1]), None)
    return clearer or error


def _restated(step: Step, message: str) -> Error | None:
    label = next(iter(step.outputs), "").partition(":")[0]
    described = re.findall(r"(\w+) is (\w+)\[([\d,]*)\]", message)
    dtypes = {field: dtype for field, dtype, _ in described}
    shapes = {field: [int(n) for n in sizes.split(",") if n] for field, _, sizes in described}
    shape = shapes.get("input")

    if step.HasField("slice") and shape is not None and len(step.slice.ranges) > len(shape):
        count = len(step.slice.ranges)
        return IndexOutOfRange(f"too many indices: {count} for a tensor of rank {len(shape)}")
    if step.HasField("split") and label == SUBSCRIPT and shape:
        before, _, after = step.split.sizes
        index, axis = before if after == -1 else -1 - after, step.split.axis % len(shape)
        if not -shape[axis] <= index < shape[axis]:
            return IndexOutOfRange(
                f"index {index} is out of range for axis {axis}, of size {shape[axis]}"
            )
    if step.HasField("take") and dtypes.get("indices") == "bool":
        return InvalidArgument(
            "a bool mask cannot index, as the result's shape would depend on its values: use "
            "where(mask, x, fill), top_k(x, k, mask=mask) or an array of integers",
            "INVALID_DTYPE",
        )
    if step.matmul.transpose_b and len(shapes.get("b", ())) == 1:
        return InvalidArgument(
            "a vector has no transpose: for such a weight write input @ weight, in place of "
            "transpose_b or a traced linear",
            "INVALID_SHAPE",
        )
    return None
