"""On a signal the server finishes the calls that it has, for no longer than its grace."""

import signal
import socket

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from service.in_flight import OpenRunStream, OpenUpload, start_long_matmul
from service.observing import MIB, PATIENCE, eventually, server_bytes
from wire import Caller, refused

Health = health_pb2.HealthCheckResponse


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_an_idle_server_exits_cleanly_and_removes_its_socket(start, tmp_path, number):
    caller = start("--shutdown-grace=10m", listen=[f"unix://{tmp_path}/s"])
    caller.call("CreateSession")
    caller.server.process.send_signal(number)
    assert caller.server.process.wait(PATIENCE) == 0
    assert list(tmp_path.iterdir()) == []


def test_draining_fails_health_refuses_new_calls_and_finishes_open_ones(start):
    caller = start("--shutdown-grace=10m")
    caller.call("Create", name="shared/x", dtype="DTYPE_U8", shape=[64 * MIB], fill=1)
    download = caller.call("Download", name="shared/x")
    next(download)
    upload = OpenUpload(caller, "shared/y", MIB)
    eventually(lambda: server_bytes(caller) >= 65 * MIB)
    request = health_pb2.HealthCheckRequest()
    health = health_pb2_grpc.HealthStub(caller.channel).Watch(request, timeout=PATIENCE)
    assert next(health).status == Health.SERVING

    caller.server.process.terminate()
    assert next(health).status == Health.NOT_SERVING
    health.cancel()
    with pytest.raises(grpc.RpcError) as caught:
        caller.call("CreateSession")
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE

    assert upload.send(chunk=bytes(MIB)).finish().size_bytes == MIB
    assert sum(len(message.chunk) for message in download) == 64 * MIB
    assert caller.server.process.wait(PATIENCE) == 0


def test_an_idle_stream_is_told_that_the_server_drains(start):
    caller = start("--shutdown-grace=10m")
    stream = OpenRunStream(caller)
    stream.send().receive()
    caller.server.process.terminate()
    with refused("DRAINING", "UNAVAILABLE"):
        stream.receive()
    assert caller.server.process.wait(PATIENCE) == 0


def test_long_work_and_silent_connections_get_no_more_than_the_grace(start):
    caller = start("--threads=2", "--shutdown-grace=1s")
    host, port = caller.server.address.rsplit(":", 1)
    with socket.create_connection((host, int(port))):
        running = start_long_matmul(Caller(caller.channel, caller.call("CreateSession").session.id))
        caller.server.process.terminate()
        assert running.exception(PATIENCE).code() == grpc.StatusCode.UNAVAILABLE
        assert caller.server.process.wait(PATIENCE) == 0
