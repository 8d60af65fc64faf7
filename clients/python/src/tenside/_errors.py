"""The exceptions, and how a gRPC status becomes one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2


class Error(Exception):
    """A refused or failed call.

    `code` is the canonical gRPC code. `reason` is the stable name to match on; it is empty when
    the failure did not come from Tenside, as when the connection broke. `metadata` has the figures
    that go with the reason, and `retry_after` the seconds that an overloaded server asks to wait.
    """

    code = grpc.StatusCode.UNKNOWN
    retry_after: float | None = None

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason
        self.metadata: Mapping[str, str] = {}


class InvalidArgument(Error, ValueError):
    """A bad shape, dtype, attribute, index or file, or a size past a limit."""

    code = grpc.StatusCode.INVALID_ARGUMENT


class NotFound(Error):
    """An unknown name, file or volume, or a session that has ended."""

    code = grpc.StatusCode.NOT_FOUND


class ResourceExhausted(Error):
    """The server is overloaded, or short of memory, names, sessions or disk space."""

    code = grpc.StatusCode.RESOURCE_EXHAUSTED


class Unimplemented(Error, NotImplementedError):
    """A valid request that the device, the server or this client has no form for."""

    code = grpc.StatusCode.UNIMPLEMENTED


class Aborted(Error):
    """A version did not match."""

    code = grpc.StatusCode.ABORTED


class DataLoss(Error):
    """A checksum did not match."""

    code = grpc.StatusCode.DATA_LOSS


class Unavailable(Error):
    """The server cannot be reached, or is shutting down."""

    code = grpc.StatusCode.UNAVAILABLE


class Unauthenticated(Error):
    """The server does not know the caller."""

    code = grpc.StatusCode.UNAUTHENTICATED


class PermissionDenied(Error):
    """The caller may not do this."""

    code = grpc.StatusCode.PERMISSION_DENIED


class FailedPrecondition(Error):
    """The server's operating system refused a file, or a forked child used its parent's objects."""

    code = grpc.StatusCode.FAILED_PRECONDITION


class DeadlineExceeded(Error):
    """The call ran out of time. It may have committed."""

    code = grpc.StatusCode.DEADLINE_EXCEEDED


class Cancelled(Error):
    """The call was cancelled, or its client is closed."""

    code = grpc.StatusCode.CANCELLED


class Internal(Error):
    """A bug, in Tenside or on the way to it."""

    code = grpc.StatusCode.INTERNAL


_BY_CODE = {kind.code: kind for kind in Error.__subclasses__()}


class TraceError(InvalidArgument, TypeError):
    """A traced function asked for something that is known only when the program runs."""

    def __init__(self, message: str, reason: str = "INVALID_PROGRAM") -> None:
        super().__init__(message, reason)


class IndexOutOfRange(InvalidArgument, IndexError):
    """An index points outside its axis, or there are more indices than axes."""

    def __init__(self, message: str, reason: str = "INDEX_OUT_OF_RANGE") -> None:
        super().__init__(message, reason)


# Tracebacks and pickles then have the public names.
for _kind in (Error, *_BY_CODE.values(), TraceError, IndexOutOfRange):
    _kind.__module__ = "tenside"


def unsupported(form: str) -> Unimplemented:
    """The error for a form of the array API or of PyTorch that Tenside lacks."""
    return Unimplemented(f"Tenside does not support {form}", "UNSUPPORTED")


def refuse_if_set(**arguments: object) -> None:
    """Raises for an argument that Tenside accepts only when it is False, None or 0."""
    for name, value in arguments.items():
        if value:
            raise unsupported(f"{name}={value!r}")


def from_status(call: Any) -> Error:
    """The exception for a failed call, given as the `grpc.RpcError` that it raised."""
    trailers = dict(call.trailing_metadata() or ())
    reason = trailers.get("tenside-reason", "")
    kind = IndexOutOfRange if reason == "INDEX_OUT_OF_RANGE" else _BY_CODE.get(call.code(), Error)
    error = kind(call.details() or call.code().name, reason)
    error.code = call.code()
    info, retry = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
    status = status_pb2.Status.FromString(trailers.get("grpc-status-details-bin", b""))
    for detail in status.details:
        if detail.Unpack(info):
            error.metadata = dict(info.metadata)
        elif detail.Unpack(retry):
            error.retry_after = retry.retry_delay.ToTimedelta().total_seconds()
    return error
