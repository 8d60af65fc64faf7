"""An idle stream holds nothing, and one that has stalled or broken gives way to live work."""

import contextlib
import time

import grpc
import numpy as np
import pytest
from google.rpc import error_details_pb2
from operating.monitoring import MONITOR, Monitor
from operating.raw import RawConnection, framed, prefix
from service.in_flight import OpenRunStream, OpenUpload
from service.observing import KIB, MIB, PATIENCE, detail, eventually, is_idle, server_bytes
from tenside.v1 import service_pb2
from wire import Caller, encode, reason_of, refused, step

# This leaves the default room for messages in flight, 128 MiB.
LIMIT = "--memory-limit=1GiB"
ONE_MIB = np.ones(MIB, np.uint8)


def echo(caller):
    assert caller.run(inputs={"x": ONE_MIB}, fetch=["x"]).outputs["x"].data == ONE_MIB.tobytes()


def test_idle_streams_hold_nothing(start):
    caller = start(LIMIT, MONITOR)
    monitor = Monitor(caller.server)
    x = encode(np.ones(3 * MIB, np.uint8))
    streams = [OpenRunStream(caller) for _ in range(30)]
    for stream in streams:
        assert stream.send(inputs={"x": x}, fetch=["x"]).receive().run.outputs["x"] == x
    echo(caller)
    eventually(lambda: monitor.metrics()["transit_bytes"] == 0)
    eventually(lambda: caller.server.memory("RssAnon") < 32 * MIB)
    for stream in streams:
        assert stream.finish() == []


def test_stalled_downloads_hold_nothing(start):
    caller = start(LIMIT, MONITOR)
    monitor = Monitor(caller.server)
    caller.call("Create", name="shared/x", dtype="DTYPE_U8", shape=[64 * MIB], fill=1)
    downloads = [caller.call("Download", name="shared/x") for _ in range(40)]
    assert all(next(download).header.length == 64 * MIB for download in downloads)
    echo(caller)
    eventually(lambda: monitor.metrics()["transit_bytes"] == 0)
    assert sum(len(message.chunk) for message in downloads[0]) == 64 * MIB
    for download in downloads:
        download.cancel()


def stall_requests(connection):
    for _ in range(8):
        connection.call("Run", prefix(MIB) + bytes(KIB))


def stall_replies(connection, count=8):
    for _ in range(count):
        connection.call("Run", framed(service_pb2.RunRequest(fetch=["shared/x"])), end=True)


def stall_converted_downloads(connection):
    request = service_pb2.DownloadRequest(name="shared/doubles", as_values=True)
    for _ in range(8):
        connection.call("Download", framed(request), end=True)


def stall_the_socket(connection):
    """The first replies fill the socket's buffers, and the later ones stay on the server."""
    connection.open_windows()
    for _ in range(30):
        stall_replies(connection, count=1)
        time.sleep(0.02)


@pytest.mark.parametrize(
    "stall", [stall_requests, stall_replies, stall_converted_downloads, stall_the_socket]
)
def test_what_has_stalled_gives_its_room_to_others(start, stall):
    caller = start("--max-message-size=4MiB", "--max-transit-size=8MiB", MONITOR)
    monitor = Monitor(caller.server)
    caller.call("Create", name="shared/x", dtype="DTYPE_U8", shape=[MIB - KIB], fill=1)
    caller.call("Create", name="shared/doubles", dtype="DTYPE_F64", shape=[MIB], fill=1)
    with RawConnection(caller.server.address) as connection:
        stall(connection)
        eventually(lambda: monitor.metrics()["transit_bytes"] > 6.5 * MIB)
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                return echo(caller)
            except grpc.RpcError as error:
                assert reason_of(error) == "OVERLOADED" and time.monotonic() < deadline
                time.sleep(0.2)


def test_small_requests_that_are_pipelined_are_held_back_and_not_shed(start):
    caller = start("--max-message-size=4MiB", "--max-transit-size=8MiB")
    x = encode(np.ones(12_000, np.uint8))
    request = service_pb2.RunStreamRequest(run={"inputs": {"x": x}, "fetch": ["x"]})
    options = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]
    options.append(("grpc.enable_http_proxy", 0))
    with contextlib.ExitStack() as stack:
        streams = []
        for _ in range(20):
            channel = stack.enter_context(grpc.insecure_channel(caller.server.address, options))
            streams.append(Caller(channel).stub.RunStream(iter([request] * 200)))
        eventually(lambda: is_idle(caller.server))
        assert [sum(1 for _ in stream) for stream in streams] == [200] * 20


def test_a_stalled_download_of_a_released_tensor_gives_way_to_its_successor(start):
    caller = start("--memory-limit=100MiB")
    weights = dict(name="shared/w", dtype="DTYPE_U8", shape=[64 * MIB], fill=1)
    caller.call("Create", **weights)
    stalled = caller.call("Download", name="shared/w")
    assert next(stalled).HasField("header")
    caller.call("Release", names=["shared/w"])

    def has_room():
        try:
            return caller.call("Create", **weights)
        except grpc.RpcError as error:
            assert detail(error, error_details_pb2.RetryInfo).retry_delay.seconds > 0

    eventually(has_room)
    with refused("OVERLOADED", "RESOURCE_EXHAUSTED", naming="released"):
        list(stalled)


def half_sent_upload(caller, name, size):
    upload = OpenUpload(caller, name, size, upload_id=name).send(chunk=bytes(MIB))

    def has_begun():
        try:
            return caller.call("GetUpload", upload_id=name).offset == MIB
        except grpc.RpcError:
            return False

    eventually(has_begun)
    return upload


def break_off(upload, server):
    monitor = Monitor(server)
    upload.cancel()
    eventually(lambda: monitor.metrics()["calls_in_flight"] == 0)


@pytest.mark.parametrize("name", ["shared/x", "x"])
@pytest.mark.parametrize("work", ["upload", "run"])
def test_a_broken_upload_gives_way_to_live_work(start, name, work):
    caller = start("--memory-limit=64MiB", MONITOR)
    with caller.session() as killed, caller.session() as session:
        break_off(half_sent_upload(killed, name, 40 * MIB), caller.server)
        if work == "upload":
            session.upload(name, np.ones(40 * MIB, np.uint8))
        else:
            steps = [step("create", "x", dtype="u8", shape=[40 * MIB], fill=1)]
            session.run(steps, keep={"x": name})
        with refused("UPLOAD_NOT_FOUND", "NOT_FOUND"):
            killed.call("GetUpload", upload_id=name)
        assert server_bytes(caller) < 41 * MIB


def test_a_broken_upload_is_kept_while_its_memory_would_help_nobody(start):
    caller = start("--memory-limit=64MiB", MONITOR)
    break_off(half_sent_upload(caller, "shared/x", 2 * MIB), caller.server)
    caller.upload("shared/fits", np.ones(40 * MIB, np.uint8))
    with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
        caller.upload("shared/never fits", np.ones(40 * MIB, np.uint8))
    resumed = OpenUpload(caller, "shared/x", 2 * MIB, upload_id="shared/x", offset=MIB)
    resumed.send(chunk=ONE_MIB.tobytes()).finish()
    assert caller.download("shared/x").sum() == MIB


def test_an_upload_with_a_stream_does_not_give_way(start):
    caller = start("--memory-limit=64MiB")
    upload = half_sent_upload(caller, "shared/x", 40 * MIB)
    with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
        caller.upload("shared/y", np.ones(40 * MIB, np.uint8))
    assert upload.send(chunk=bytes(39 * MIB)).finish().size_bytes == 40 * MIB
