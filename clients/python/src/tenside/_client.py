"""`connect` and `Client`: a connection to one server."""

from __future__ import annotations

import concurrent.futures
import datetime
import os

import grpc

from tenside._connection import Caller, Channel
from tenside._namespace import Namespace
from tenside._session import Session
from tenside._sessionless import SessionlessCore
from tenside.v1 import service_pb2 as pb


def connect(
    address: str | None = None,
    *,
    token: str | None = None,
    credentials: grpc.ChannelCredentials | None = None,
    timeout: float | None = None,
    wait: float | None = None,
    read_your_writes: bool = False,
) -> Client:
    """Connects to "host:port", "unix:///path" or, with TLS, "https://host:port".

    `address` defaults to $TENSIDE_SERVER, or else 127.0.0.1:50051. `token` is sent with every call.
    It defaults to $TENSIDE_TOKEN, and "" sends none. `credentials`, for example from
    `grpc.ssl_channel_credentials`, turn TLS on with your own certificates. They default to the
    files named by $TENSIDE_CA_CERT, $TENSIDE_CLIENT_CERT and $TENSIDE_CLIENT_KEY.

    `timeout` is each call's deadline in seconds. `wait` is how many seconds to wait for a server
    that is starting, or, in a call without a session, restarting. Without it, an unreachable server
    raises `Unavailable` immediately.

    With `read_your_writes`, any replica of a store answers only once it has every commit that this
    client has made or seen.

    A forked child must connect for itself. Closing or dropping what it inherited does nothing, and
    a call through it raises `FailedPrecondition` with the reason `INHERITED_BY_FORK`. gRPC supports
    a fork only while no other thread is in a call.
    """
    return open_client(address, token, credentials, timeout, wait, read_your_writes, None)


def open_client(
    address: str | None,
    token: str | None,
    credentials: grpc.ChannelCredentials | None,
    timeout: float | None,
    wait: float | None,
    read_your_writes: bool,
    workers: concurrent.futures.Executor | None,
) -> Client:
    """As `connect`. An asyncio client passes its threads as `workers`."""
    address = address or os.environ.get("TENSIDE_SERVER") or "127.0.0.1:50051"
    token = os.environ.get("TENSIDE_TOKEN", "") if token is None else token
    channel = Channel(address, token, credentials, wait, read_your_writes, workers)
    caller = Caller(channel, timeout, wait)
    options = {"wait_for_ready": True, "timeout": wait} if wait else {}
    try:
        info = caller.call("GetServerInfo", pb.GetServerInfoRequest(skip_devices=True), **options)
    except BaseException:
        channel.close()
        raise
    return Client(caller, info.limits)


class Client(Namespace):
    """A connection to a server, from `connect`. Threads may share it.

    Its own programs and tables lie under `shared/`. They need no session, so they outlive a restart
    of the server.

    With `wait`, a call that fails on the way is sent again if it writes nothing, if the server
    refused it with `DRAINING`, or if its `if_version` has a version other than 0 for each name that
    it changes. A call that streams a file is never sent again. A write that was repeated and then
    fails raises the first `Unavailable`. `timeout` applies to each attempt, and each write first
    checks that the server is there, which costs a round trip.

    Data that fits no message goes through a temporary session. Filters and a column's `numpy()`
    work too, but other ops on columns need an enclosing `with client.session()`.
    """

    _core: SessionlessCore

    def __init__(self, caller: Caller, limits: pb.Limits) -> None:
        super().__init__(SessionlessCore(caller, limits))

    def info(self) -> pb.GetServerInfoResponse:
        """The server's version, devices, limits, volumes and memory in use."""
        info: pb.GetServerInfoResponse = self._core.call("GetServerInfo", pb.GetServerInfoRequest())
        return info

    def session(
        self,
        *,
        device: str | None = None,
        ttl: float | datetime.timedelta | None = None,
        memory_limit: int | None = None,
    ) -> Session:
        """Opens a session. Arguments that are None take the server's defaults.

        `ttl` is how long, in seconds, the server keeps the session once this process stops renewing
        it. `memory_limit` is in bytes.
        """
        request = pb.CreateSessionRequest(device=device, memory_limit_bytes=memory_limit)
        if ttl is not None:
            lease = ttl if isinstance(ttl, datetime.timedelta) else datetime.timedelta(seconds=ttl)
            request.ttl.FromTimedelta(lease)
        return Session(self._core.open_session(request))

    def attach_shard(self, shard: str) -> None:
        """Has the server hold the names under `shared/shards/SHARD/` of its replicated store.

        It returns once the server has every write to them that was acknowledged before the call.
        """
        self._core.call("AttachShard", pb.AttachShardRequest(shard=shard))

    def detach_shard(self, shard: str) -> None:
        """Frees a shard's memory on the server. The store keeps it."""
        self._core.call("DetachShard", pb.DetachShardRequest(shard=shard))

    def close(self) -> None:
        """Closes its sessions, then the connection. In a forked child it does nothing."""
        self._core.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tenside.Client of {self._core.caller.channel.address}>"
