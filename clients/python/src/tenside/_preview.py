"""A tensor's `repr`: NumPy's layout, from only the elements that it shows."""

from __future__ import annotations

import contextlib
import itertools
import math
from typing import Any

import numpy as np

from tenside._connection import Caller
from tenside._dtypes import Dtype, from_wire, to_numpy, to_wire
from tenside._elements import Array
from tenside._errors import Error
from tenside.v1 import service_pb2 as pb
from tenside.v1.step_pb2 import Step
from tenside.v1.tensor_pb2 import TensorHandle

_OPENING = "Tensor("
# A debugger must not hang on a busy server.
_SECONDS = 5.0
_MOST_ELEMENTS = 100_000
# Every block's length divides this.
_WHOLE_BLOCKS = 256


def describe(caller: Caller, name: str, known: TensorHandle | None) -> str:
    """Never raises: what the server cannot give is left out. `known` spares looking `name` up."""
    try:
        request = pb.GetTensorRequest(name=name)
        handle = known or caller.call("GetTensor", request, timeout=_SECONDS).tensor
        dtype, shape = from_wire(handle.dtype), tuple(handle.shape)
    except Error:
        return f"<tenside.Tensor {name!r}, out of reach>"
    values = "..."
    with contextlib.suppress(Error):
        values = _values(caller, handle, dtype)
    facts = [f"shape={shape}"] if "..." in values or 0 in shape else []
    facts += [f"dtype={dtype!r}", f"device={handle.device!r}"]
    if known is None:
        facts.append(f"name={name!r}")
    start, end = f"{_OPENING}{values},", f"{', '.join(facts)})"
    fits = len(start.rpartition("\n")[2]) + len(end) < np.get_printoptions()["linewidth"]
    return start + (" " if fits else "\n" + " " * len(_OPENING)) + end


def _values(caller: Caller, handle: TensorHandle, dtype: Dtype) -> str:
    options, shape = np.get_printoptions(), tuple(handle.shape)
    if 0 in shape:
        return "[]"
    edge = max(1, options["edgeitems"])
    is_large = math.prod(shape) > options["threshold"]
    # An axis that is cut keeps one element between its ends, for NumPy to replace with dots.
    shown = tuple(min(size, 2 * edge + 1) if is_large else size for size in shape)
    if math.prod(shown) > _MOST_ELEMENTS:
        return "..."
    return np.array2string(
        _corners(caller, handle, dtype, shown),
        separator=", ",
        prefix=_OPENING,
        suffix=",",
        threshold=0 if is_large else None,
        edgeitems=edge,
    )


def _corners(caller: Caller, handle: TensorHandle, dtype: Dtype, shown: tuple[int, ...]) -> Array:
    """An array of shape `shown` with the two ends of each axis, fetched in one call."""
    is_packed = dtype is Dtype.f4e2m1fn or dtype.name.startswith("q")
    printed = Dtype.f32 if is_packed or dtype.name.startswith(("bf", "f8")) else dtype
    ends = [
        [slice(None)] if kept == size else [slice(kept // 2), slice(-(kept // 2), None)]
        for kept, size in zip(shown, handle.shape, strict=True)
    ]
    corners = {f"corner{at}": key for at, key in enumerate(itertools.product(*ends))}
    request = pb.RunRequest(
        arguments={"x": handle.name}, if_version={handle.name: handle.version}, fetch=list(corners)
    )
    # Blocks lie along the axis of stride 1, and are decoded whole before they are cut.
    units = [_WHOLE_BLOCKS if is_packed and stride == 1 else 1 for stride in handle.strides]
    for corner, key in corners.items():
        ops: list[dict[str, Any]] = [
            {"slice": {"input": "x", "ranges": _ranges(key, units)}},
            {"to_dtype": {"input": corner, "dtype": to_wire(printed)}},
            {"slice": {"input": corner, "ranges": _ranges(key, [1] * len(key))}},
        ]
        request.steps.extend(Step(outputs=[corner], **op) for op in ops)
    outputs = caller.call("Run", request, timeout=_SECONDS).outputs
    array = np.zeros(shown, to_numpy(printed))
    for corner, key in corners.items():
        array[key] = np.frombuffer(outputs[corner].data, array.dtype).reshape(outputs[corner].shape)
    return array


def _ranges(key: tuple[slice, ...], units: list[int]) -> list[dict[str, int | None]]:
    """The ranges of `key`, each lengthened to a multiple of its unit."""
    return [
        {
            "axis": axis,
            "start": part.start and part.start - part.start % unit,
            "stop": part.stop and part.stop + -part.stop % unit,
        }
        for axis, (part, unit) in enumerate(zip(key, units, strict=True))
    ]
