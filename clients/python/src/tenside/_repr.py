"""Formats a tensor's `repr` as NumPy would, fetching only the elements that are shown."""

from __future__ import annotations

import contextlib
import itertools
import math
from typing import Any

import numpy as np

from tenside._arrays import Array
from tenside._connection import Caller
from tenside._dtypes import Dtype, from_wire, to_numpy, to_wire
from tenside._errors import Error
from tenside._strings import decode_strings
from tenside.v1 import service_pb2 as pb
from tenside.v1.step_pb2 import Step
from tenside.v1.tensor_pb2 import TensorHandle

_PREFIX = "Tensor("
# A debugger must not hang on a busy server.
_TIMEOUT_SECONDS = 5.0
# If NumPy's print options would show more elements than this, none are fetched.
_MAX_ELEMENTS = 100_000
# A multiple of the block length of every quantized dtype.
_BLOCK_ALIGNMENT = 256
# A longer string, such as a picture's file, is cut short.
_MAX_STRING_LENGTH = 60


def format_tensor(caller: Caller, name: str, cached_handle: TensorHandle | None) -> str:
    """Formats the tensor `name`, which is looked up unless `cached_handle` is given.

    A failed call does not raise. Whatever could not be fetched is left out.
    """
    try:
        request = pb.GetTensorRequest(name=name)
        handle = cached_handle or caller.call("GetTensor", request, timeout=_TIMEOUT_SECONDS).tensor
        dtype = from_wire(handle.dtype)
        shape = tuple(handle.shape)
    except Error:
        return f"<tenside.Tensor {name!r}, out of reach>"
    values = "..."
    with contextlib.suppress(Error):
        values = _format_values(caller, handle, dtype)
    attributes = [f"shape={shape}"] if "..." in values or 0 in shape else []
    attributes += [f"dtype={dtype!r}", f"device={handle.device!r}"]
    if cached_handle is None:
        attributes.append(f"name={name!r}")
    start = f"{_PREFIX}{values},"
    end = f"{', '.join(attributes)})"
    fits = len(start.rpartition("\n")[2]) + len(end) < np.get_printoptions()["linewidth"]
    return start + (" " if fits else "\n" + " " * len(_PREFIX)) + end


def _format_values(caller: Caller, handle: TensorHandle, dtype: Dtype) -> str:
    options = np.get_printoptions()
    shape = tuple(handle.shape)
    if 0 in shape:
        return "[]"
    edge = max(1, options["edgeitems"])
    is_large = math.prod(shape) > options["threshold"]
    # A shortened axis keeps one dummy element between its ends, which NumPy prints as "...".
    shown = tuple(min(size, 2 * edge + 1) if is_large else size for size in shape)
    if math.prod(shown) > _MAX_ELEMENTS:
        return "..."
    return np.array2string(
        _fetch_corners(caller, handle, dtype, shown),
        separator=", ",
        prefix=_PREFIX,
        suffix=",",
        threshold=0 if is_large else None,
        edgeitems=edge,
        formatter={"object": _format_string} if dtype is Dtype.string else None,
    )


def _format_string(item: Any) -> str:
    return repr(item[:_MAX_STRING_LENGTH]) + ("..." if len(item) > _MAX_STRING_LENGTH else "")


def _fetch_corners(
    caller: Caller, handle: TensorHandle, dtype: Dtype, shown: tuple[int, ...]
) -> Array:
    """Fetches both ends of each axis, in one call, into an array of shape `shown`."""
    is_packed = dtype is Dtype.f4e2m1fn or dtype.name.startswith("q")
    printed_dtype = Dtype.f32 if is_packed or dtype.name.startswith(("bf", "f8")) else dtype
    ends = [
        [slice(None)] if kept == size else [slice(kept // 2), slice(-(kept // 2), None)]
        for kept, size in zip(shown, handle.shape, strict=True)
    ]
    corners = {f"corner{index}": key for index, key in enumerate(itertools.product(*ends))}
    request = pb.RunRequest(
        arguments={"x": handle.name}, if_version={handle.name: handle.version}, fetch=list(corners)
    )
    # Blocks run along the axis of stride 1 and cannot be split. So each corner is sliced at block
    # boundaries, decoded, and then sliced again to its exact size.
    alignments = [_BLOCK_ALIGNMENT if is_packed and stride == 1 else 1 for stride in handle.strides]
    for corner, key in corners.items():
        ops: list[dict[str, Any]] = [
            {"slice": {"input": "x", "ranges": _aligned_ranges(key, alignments)}},
            {"to_dtype": {"input": corner, "dtype": to_wire(printed_dtype)}},
            {"slice": {"input": corner, "ranges": _aligned_ranges(key, [1] * len(key))}},
        ]
        needed = ops[:1] if dtype is Dtype.string else ops
        request.steps.extend(Step(outputs=[corner], **op) for op in needed)
    outputs = caller.call("Run", request, timeout=_TIMEOUT_SECONDS).outputs
    array = np.zeros(shown, to_numpy(printed_dtype))
    for corner, key in corners.items():
        output = outputs[corner]
        if dtype is Dtype.string:
            array[key or ...] = decode_strings(output.shape, output.bytes_values)
        else:
            array[key] = np.frombuffer(output.data, array.dtype).reshape(output.shape)
    return array


def _aligned_ranges(key: tuple[slice, ...], alignments: list[int]) -> list[dict[str, int | None]]:
    """Converts `key` to slice ranges, each widened to a multiple of its axis's alignment."""
    return [
        {
            "axis": axis,
            "start": part.start and part.start - part.start % alignment,
            "stop": part.stop and part.stop + -part.stop % alignment,
        }
        for axis, (part, alignment) in enumerate(zip(key, alignments, strict=True))
    ]
