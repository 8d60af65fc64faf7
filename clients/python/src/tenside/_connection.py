"""The channel to a server, and calls over it with Tenside's headers and errors."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import grpc

from tenside._errors import InvalidArgument, from_status
from tenside.v1 import service_pb2_grpc

# The newest API revision whose fields this client sends.
REVISION = 1

_SERVICE = "/tenside.v1.TensorService"

_OPTIONS: dict[str, int | str] = {
    # The server holds the limits, and its refusals say more than gRPC's.
    "grpc.max_receive_message_length": -1,
    "grpc.max_send_message_length": -1,
    # gRPC would send even loopback calls to $http_proxy.
    "grpc.enable_http_proxy": 0,
    "grpc.use_local_subchannel_pool": 1,
    # gRPC's own back-off grows to two minutes, which can outlast a lease.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 2000,
    # Reads a download on the caller's thread, sparing each chunk a hand-over.
    "SingleThreadedUnaryStream": 1,
}


class Channel:
    """A gRPC channel and its methods. The two streams carry messages as bytes."""

    def __init__(
        self, address: str, token: str, credentials: grpc.ChannelCredentials | None
    ) -> None:
        # A token that was read from a file ends in a newline.
        token = token.strip()
        # gRPC would refuse these too, in a message that quotes the token.
        if not (token.isascii() and token.isprintable()):
            raise InvalidArgument("a token must be printable ASCII", "INVALID_REQUEST")
        self.headers = [("authorization", f"Bearer {token}")] if token else []
        options = dict(_OPTIONS)
        if address.startswith("unix:"):
            # gRPC's default is the escaped path, which is not a valid HTTP/2 authority.
            options["grpc.default_authority"] = "localhost"
        self.address = address
        if credentials is None:
            self.grpc = grpc.insecure_channel(address, list(options.items()))
        else:
            self.grpc = grpc.secure_channel(address, credentials, list(options.items()))
        self.stub = service_pb2_grpc.TensorServiceStub(self.grpc)  # type: ignore[no-untyped-call]
        self.upload: Any = self.grpc.stream_unary(f"{_SERVICE}/Upload")
        self.download: Any = self.grpc.unary_stream(f"{_SERVICE}/Download")


@dataclasses.dataclass(frozen=True)
class Caller:
    """Makes calls for one session, or for none."""

    channel: Channel
    timeout: float | None
    session_id: str = ""

    def call(self, method: str, request: object, **options: Any) -> Any:
        """Makes a unary call. `options` are gRPC's."""
        with translated():
            return getattr(self.channel.stub, method)(request, **(self.options() | options))

    def options(self) -> dict[str, Any]:
        """The headers and deadline of every call."""
        headers = [("tenside-min-revision", str(REVISION)), *self.channel.headers]
        if self.session_id:
            headers.append(("tenside-session", self.session_id))
        return {"metadata": headers, "timeout": self.timeout}


@contextlib.contextmanager
def translated() -> Iterator[None]:
    """Raises gRPC's errors as Tenside's."""
    try:
        yield
    except grpc.RpcError as error:
        raise from_status(error) from None
