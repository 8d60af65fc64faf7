"""Sends Run requests: attaches their inputs, and chooses the device that they run on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from tenside._arrays import HostTensor, as_array, encode_array
from tenside._dtypes import Dtype
from tenside._errors import InvalidArgument
from tenside._session_core import SessionCore
from tenside._value import Value
from tenside.v1 import service_pb2 as pb
from tenside.v1.tensor_pb2 import TensorData

# A tensor that is already on the server, or data to send with the request.
RunInput: TypeAlias = Value | HostTensor


def as_run_input(operand: object) -> RunInput:
    """Returns a tensor unchanged, and converts an array, a list, a number or a string."""
    return operand if isinstance(operand, Value) else encode_array(as_array(operand))


def run(
    session: SessionCore, request: pb.RunRequest, inputs: Mapping[str, RunInput]
) -> pb.RunResponse:
    """Adds `inputs` to `request` and sends it. Arrays that do not fit in it are uploaded first."""
    # The channel accepts a response of any size, so ask for the most that the server allows. The
    # limit counts the handles of kept results as well as fetched data.
    request.max_fetch_bytes = session.limits.max_message_bytes
    inline_bytes_left = session.limits.max_message_bytes // 2
    uploaded: list[Value] = []
    try:
        for name, value in inputs.items():
            if isinstance(value, Value):
                request.arguments[name] = value._name_in(session)
            elif value.message_bytes <= inline_bytes_left:
                request.inputs[name].MergeFrom(TensorData(**value.proto_fields()))
                inline_bytes_left -= value.message_bytes
            else:
                device = "cpu" if value.dtype is Dtype.string else request.device
                handle = session.upload(value, pb.UploadHeader(device=device))
                uploaded.append(Value._from_handle(session, handle))
                request.arguments[name] = handle.name
        return session.lease.run(request)
    finally:
        # Otherwise a traceback that refers to this frame would keep the uploads on the server.
        uploaded.clear()


def run_on_device_of(
    tensors: Sequence[Value],
    session: SessionCore,
    request: pb.RunRequest,
    inputs: Mapping[str, RunInput],
) -> pb.RunResponse:
    """Like `run`, but on the device of `tensors`, unless the request names a device itself.

    Looking up the device of a chosen name costs a call. So this first tries the device where the
    tensor was last seen, and looks it up only if that fails.
    """
    if request.device or not tensors:
        return run(session, request, inputs)
    # Prefer a tensor with a generated name, since its device is known for certain.
    reference = min(tensors, key=lambda tensor: tensor._cached_handle is None)
    guessed_device = reference._last_device
    try:
        return run(session, _with_device(request, guessed_device), inputs)
    except InvalidArgument as error:
        if error.reason != "DEVICE_MISMATCH":
            raise
        device = reference._current_handle().device
        if device == guessed_device:
            raise
    return run(session, _with_device(request, device), inputs)


def _with_device(request: pb.RunRequest, device: str) -> pb.RunRequest:
    copy = pb.RunRequest(device=device)
    copy.MergeFrom(request)
    return copy
