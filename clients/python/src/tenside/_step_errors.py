"""Rewrites the server's error about a step in terms of the Python code that produced the step.

For example, `x[5]` is sent as a `split` step, but its failure should read as an index error. Where
the op alone does not show a step's purpose, the name of its first output starts with a label. The
label is stored with the program, so this also works for a program that another process traced.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from tenside._errors import Error, IndexOutOfRange, InvalidArgument
from tenside.v1.step_pb2 import Step

SUBSCRIPT_LABEL = "subscript"


def clarify_step_error(error: Error, steps: Callable[[], Sequence[Step]]) -> Error:
    """Returns a clearer version of `error` if there is one, and otherwise `error` itself.

    `steps` returns the steps that were run, or an empty list if they are no longer available.
    """
    message = str(error)
    found = re.search(r"step (\d+) \((slice|split|take|matmul)\): ", message)
    if not (found and isinstance(error, InvalidArgument)):
        return error
    index = int(found[1])
    clearer = next((_clearer_error(step, message) for step in steps()[index : index + 1]), None)
    return clearer or error


def _clearer_error(step: Step, message: str) -> Error | None:
    label = next(iter(step.outputs), "").partition(":")[0]
    # The server's message describes each operand in the form "input is f32[2,3]".
    operands = re.findall(r"(\w+) is (\w+)\[([\d,]*)\]", message)
    dtypes = {field: dtype for field, dtype, _ in operands}
    shapes = {field: [int(n) for n in sizes.split(",") if n] for field, _, sizes in operands}
    shape = shapes.get("input")

    if step.HasField("slice") and shape is not None and len(step.slice.ranges) > len(shape):
        count = len(step.slice.ranges)
        return IndexOutOfRange(f"too many indices: {count} for a tensor of rank {len(shape)}")
    if step.HasField("split") and label == SUBSCRIPT_LABEL and shape:
        # The sizes are [index, 1, -1], or [-1, 1, -1 - index] for a negative index.
        before, _, after = step.split.sizes
        index = before if after == -1 else -1 - after
        axis = step.split.axis % len(shape)
        if not -shape[axis] <= index < shape[axis]:
            return IndexOutOfRange(
                f"index {index} is out of range for axis {axis}, of size {shape[axis]}"
            )
    if step.HasField("take") and dtypes.get("indices") == "bool":
        return InvalidArgument(
            "a bool mask cannot be an index, because the result's shape would depend on its "
            "values: use where(mask, x, fill), top_k(x, k, mask=mask) or an array of integers",
            "INVALID_DTYPE",
        )
    if step.matmul.transpose_b and len(shapes.get("b", ())) == 1:
        return InvalidArgument(
            "the weight is a vector, which cannot be transposed: write input @ weight instead of "
            "using transpose_b, or linear in a traced function",
            "INVALID_SHAPE",
        )
    return None
