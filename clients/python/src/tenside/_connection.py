"""The channel to a server, and calls over it with Tenside's headers and errors."""

from __future__ import annotations

import dataclasses
import os
import pathlib
import re
from typing import Any, NoReturn

import grpc

from tenside import _fork
from tenside._errors import Cancelled, FailedPrecondition, InvalidArgument, from_status
from tenside.v1 import service_pb2_grpc

# The newest API revision whose fields this client sends.
REVISION = 2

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
    """A gRPC channel and its methods. The three streams carry messages as bytes."""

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
        if credentials is None and not address.startswith("unix:"):
            credentials = _default_credentials(address)
        target = _target(address)
        if credentials is None:
            self.grpc = grpc.insecure_channel(target, list(options.items()))
        else:
            self.grpc = grpc.secure_channel(target, credentials, list(options.items()))
        self.stub = service_pb2_grpc.TensorServiceStub(self.grpc)  # type: ignore[no-untyped-call]
        self.upload: Any = self.grpc.stream_unary(f"{_SERVICE}/Upload")
        self.download: Any = self.grpc.unary_stream(f"{_SERVICE}/Download")
        self.load_stream: Any = self.grpc.stream_stream(f"{_SERVICE}/LoadStream")
        self._process_id = os.getpid()
        _fork.keep_alive_in_children(self)

    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that connected."""
        return os.getpid() != self._process_id

    def check_not_inherited(self) -> None:
        """Comes before any call or lock, since both are the parent's in a forked child."""
        if self.is_inherited():
            raise FailedPrecondition(
                f"this client, session, tensor or program belongs to process {self._process_id}, "
                "and a forked child cannot use it: call tenside.connect() in the child, and share "
                "tensors under shared/",
                "INHERITED_BY_FORK",
            )

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a client, session, tensor or program holds a connection, and cannot be pickled or "
            "deep-copied: pass on a tensor's numpy(), or a shared/ name for another client to use"
        )


def _target(address: str) -> str:
    """gRPC's form of an address. It would guess at a port that is missing or out of range."""
    if address.startswith("unix:"):
        return address
    target = address.removeprefix("https://").removeprefix("http://")
    if address.startswith("https://") and not re.search(r":[^\]]*$", target):
        target += ":443"
    port = re.fullmatch(r".+:([0-9]{1,5})", target)
    if not port or int(port[1]) > 65535:
        raise InvalidArgument(f"{address!r} is not HOST:PORT or unix://PATH", "INVALID_REQUEST")
    return target


def _default_credentials(address: str) -> grpc.ChannelCredentials | None:
    """TLS where the command line would use it, so that one environment serves both."""
    paths = [os.environ.get(f"TENSIDE_{name}") for name in ("CA_CERT", "CLIENT_KEY", "CLIENT_CERT")]
    if bool(paths[1]) != bool(paths[2]):
        raise InvalidArgument(
            "TENSIDE_CLIENT_CERT and TENSIDE_CLIENT_KEY go together", "INVALID_REQUEST"
        )
    if not (any(paths) or address.startswith("https://")):
        return None
    pems = [pathlib.Path(path).read_bytes() if path else None for path in paths]
    return grpc.ssl_channel_credentials(*pems)


@dataclasses.dataclass(frozen=True)
class Caller:
    """Makes calls for one session, or for none."""

    channel: Channel
    timeout: float | None
    session_id: str = ""

    def call(self, method: str, request: object, **options: Any) -> Any:
        """Makes a unary call. `options` are gRPC's."""
        with translated:
            return getattr(self.channel.stub, method)(request, **(self.options() | options))

    def options(self) -> dict[str, Any]:
        """The headers and deadline of every call."""
        self.channel.check_not_inherited()
        headers = [("tenside-min-revision", str(REVISION)), *self.channel.headers]
        if self.session_id:
            headers.append(("tenside-session", self.session_id))
        return {"metadata": headers, "timeout": self.timeout}


class _Translation:
    """Raises gRPC's errors as Tenside's. A generator would cost each call microseconds more."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, grpc.RpcError):
            raise from_status(error) from None
        # gRPC has no type of its own for a call on a closed channel.
        if isinstance(error, ValueError) and str(error).startswith("Cannot invoke RPC"):
            raise Cancelled("the client is closed") from None


translated = _Translation()
