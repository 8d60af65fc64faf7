"""The gRPC channel to a server. Calls on it send Tenside's headers and raise its exceptions."""

from __future__ import annotations

import dataclasses
import os
import pathlib
import re
import urllib.parse
from typing import Any, NoReturn

import grpc

from tenside._errors import Cancelled, FailedPrecondition, InvalidArgument, from_status
from tenside._fork import keep_alive_in_children
from tenside.v1 import service_pb2_grpc

# The newest API revision whose fields this client sends.
REVISION = 2

SERVICE = "/tenside.v1.TensorService"

_OPTIONS: dict[str, int | str] = {
    # Leave size limits to the server, whose error messages are more helpful than gRPC's.
    "grpc.max_receive_message_length": -1,
    "grpc.max_send_message_length": -1,
    # gRPC would send even loopback calls to $http_proxy.
    "grpc.enable_http_proxy": 0,
    "grpc.use_local_subchannel_pool": 1,
    # gRPC's default back-off grows to two minutes, long enough for a session to expire.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 2000,
    # Read downloads on the calling thread, which saves a thread switch for each chunk.
    "SingleThreadedUnaryStream": 1,
}


class Channel:
    """A gRPC channel and its stub. `upload`, `download` and `load_stream` use serialized bytes."""

    def __init__(
        self, address: str, token: str, credentials: grpc.ChannelCredentials | None
    ) -> None:
        # A token that was read from a file ends in a newline.
        token = token.strip()
        # gRPC would reject such a token too, but its error message would reveal the token.
        if not (token.isascii() and token.isprintable()):
            raise InvalidArgument("a token must be printable ASCII", "INVALID_REQUEST")
        self.headers = [("authorization", f"Bearer {token}")] if token else []
        options = dict(_OPTIONS)
        if address.startswith("unix:"):
            # gRPC's default is the escaped path, which is not a valid HTTP/2 authority.
            options["grpc.default_authority"] = "localhost"
        self.address = address
        # The path of a Unix socket that carries plain text, or else empty.
        self.plain_socket_path = ""
        if credentials is None and address.startswith("unix:"):
            self.plain_socket_path = urllib.parse.unquote(urllib.parse.urlsplit(address).path)
        if credentials is None and not address.startswith("unix:"):
            credentials = _default_credentials(address)
        target = _target(address)
        if credentials is None:
            self.grpc = grpc.insecure_channel(target, list(options.items()))
        else:
            self.grpc = grpc.secure_channel(target, credentials, list(options.items()))
        self.stub = service_pb2_grpc.TensorServiceStub(self.grpc)  # type: ignore[no-untyped-call]
        self.upload: Any = self.grpc.stream_unary(f"{SERVICE}/Upload")
        self.download: Any = self.grpc.unary_stream(f"{SERVICE}/Download")
        self.load_stream: Any = self.grpc.stream_stream(f"{SERVICE}/LoadStream")
        self._process_id = os.getpid()
        keep_alive_in_children(self)

    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that connected."""
        return os.getpid() != self._process_id

    def check_not_inherited(self) -> None:
        """Raises in a forked child. Call it before using the connection or taking a lock."""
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
            "deep-copied: pass the result of numpy() instead, or share the tensor under shared/"
        )


def _target(address: str) -> str:
    """Converts an address to a gRPC target. Rejects a bad port, which gRPC would guess at."""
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
    """Builds TLS credentials by the command line's rules, or returns None for plain text."""
    paths = [os.environ.get(f"TENSIDE_{name}") for name in ("CA_CERT", "CLIENT_KEY", "CLIENT_CERT")]
    if bool(paths[1]) != bool(paths[2]):
        raise InvalidArgument(
            "TENSIDE_CLIENT_CERT and TENSIDE_CLIENT_KEY must be set together", "INVALID_REQUEST"
        )
    if not (any(paths) or address.startswith("https://")):
        return None
    pems = [pathlib.Path(path).read_bytes() if path else None for path in paths]
    return grpc.ssl_channel_credentials(*pems)


@dataclasses.dataclass(frozen=True)
class Caller:
    """Makes calls on a channel with a fixed timeout, in a session if `session_id` is set."""

    channel: Channel
    timeout: float | None
    session_id: str = ""

    def call(self, method: str, request: object, **options: Any) -> Any:
        """Makes a unary call. `options` are passed to gRPC."""
        with translate_errors:
            return getattr(self.channel.stub, method)(request, **(self.options() | options))

    def options(self) -> dict[str, Any]:
        """The gRPC options that every call needs: its headers and its timeout."""
        self.channel.check_not_inherited()
        headers = [("tenside-min-revision", str(REVISION)), *self.channel.headers]
        if self.session_id:
            headers.append(("tenside-session", self.session_id))
        return {"metadata": headers, "timeout": self.timeout}


class _ErrorTranslator:
    """A context manager that converts gRPC's exceptions to Tenside's.

    It is a class because `contextlib.contextmanager` would add microseconds to each call.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, grpc.RpcError):
            raise from_status(error) from None
        # gRPC raises a plain ValueError for a call on a closed channel.
        if isinstance(error, ValueError) and str(error).startswith("Cannot invoke RPC"):
            raise Cancelled("the client is closed") from None


translate_errors = _ErrorTranslator()
