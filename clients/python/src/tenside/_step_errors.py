"""Rewrites the server's error about a step in terms of the Python code that produced the step.

For example, `x[5]` is sent as a `split` step, but its failure should read as an index error. Where
the op alone does not show a step's purpose, the name of its first output starts with a prefix. The
name is stored with the program, so this also works for a program that another process traced.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from tenside._errors import Error, IndexOutOfRange, InvalidArgument
from tenside.v1.step_pb2 import Step

SUBSCRIPT_PREFIX = "subscript"

# How the server says where an error is, as in `step 1 (call) at "a.py:3": in "shared/f": `. After
# a call, the place in the callee follows.
_PLACE = re.compile(
    r'step (?P<index>\d+) \((?P<op>\w+)\)(?: at "(?P<label>(?:[^"\\]|\\.)*)")?: '
    r'(?:in "(?P<callee>(?:[^"\\]|\\.)*)": )?'
)


def clarify_step_error(error: Error, steps: Callable[[str | None], Sequence[Step]]) -> Error:
    """Returns a clearer version of `error` if there is one, and otherwise `error` itself.

    `steps(None)` returns the steps that were run, and `steps(name)` those of a program that they
    called. It returns an empty list if they are no longer available.
    """
    message = str(error)
    places = _places_in(message)
    if not (places and isinstance(error, InvalidArgument)):
        return error
    *calls, place = places
    if place["op"] not in ("slice", "split", "take", "matmul"):
        return error
    index = int(place["index"])
    found = steps(calls[-1]["callee"] if calls else None)[index : index + 1]
    if not (found and found[0].WhichOneof("op") == place["op"]):
        return error
    clearer = _clearer_error(found[0], message[place.end() :])
    if clearer is None:
        return error
    if labels := [each["label"] for each in reversed(places) if each["label"]]:
        return type(clearer)(f"{clearer} (at {', called from '.join(labels)})", clearer.reason)
    return clearer


def _places_in(message: str) -> list[re.Match[str]]:
    """The calls that led to the failed step, outermost first, and then that step."""
    places = []
    place = _PLACE.search(message)
    while place:
        places.append(place)
        place = _PLACE.match(message, place.end()) if place["callee"] else None
    return places


def _clearer_error(step: Step, message: str) -> Error | None:
    prefix = next(iter(step.outputs), "").partition(":")[0]
    # The server's message describes each operand in the form "input is f32[2,3]".
    operands = re.findall(r"(\w+) is (\w+)\[([\d,]*)\]", message)
    dtypes = {field: dtype for field, dtype, _ in operands}
    shapes = {field: [int(n) for n in sizes.split(",") if n] for field, _, sizes in operands}
    shape = shapes.get("input")

    if step.HasField("slice") and shape is not None and len(step.slice.ranges) > len(shape):
        count = len(step.slice.ranges)
        return IndexOutOfRange(f"too many indices: {count} for a tensor of rank {len(shape)}")
    if step.HasField("split") and prefix == SUBSCRIPT_PREFIX and shape:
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
            "a bool mask cannot be an index: use x[nonzero(mask)[:, 0]] if the mask is a vector, "
            "where(mask, x, fill) or top_k(x, k, mask=mask)",
            "INVALID_DTYPE",
        )
    if step.matmul.transpose_b and len(shapes.get("b", ())) == 1:
        return InvalidArgument(
            "the weight is a vector, which cannot be transposed: write input @ weight instead of "
            "using transpose_b, or linear in a traced function",
            "INVALID_SHAPE",
        )
    return None
