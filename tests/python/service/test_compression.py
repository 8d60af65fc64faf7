"""A channel may compress its requests with gzip. The limits apply to what they inflate to."""

import gzip
import struct

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from operating.monitoring import MONITOR, Monitor
from operating.raw import RawConnection
from service.in_flight import OpenRunStream
from service.observing import MIB, eventually
from tenside.v1 import service_pb2
from wire import Caller, encode, refused, step


def compressing(server, compression=grpc.Compression.Gzip):
    return grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)], compression)


def test_every_kind_of_call_works_on_a_gzip_channel(server):
    x = np.arange(MIB, dtype=np.int32) % 1000
    with compressing(server) as channel, Caller(channel).session() as session:
        assert session.fetch([step("sum", "y", input="x")], {"x": x}) == [x.sum()]
        assert session.fetch([step("sum", "y", input="x")], {"x": x[:1000] * 0 + 1}) == [1000]
        session.upload("x", x)
        assert np.array_equal(session.download("x"), x)
        stream = OpenRunStream(session).send(inputs={"x": encode(x[:100_000])}, fetch=["x"])
        assert stream.receive().run.outputs["x"].data == x[:100_000].tobytes()
        stream.finish()
        with pytest.raises(grpc.RpcError) as caught:
            request = health_pb2.HealthCheckRequest(service="a" * 1000)
            health_pb2_grpc.HealthStub(channel).Check(request)
        assert caught.value.code() == grpc.StatusCode.NOT_FOUND


@pytest.mark.parametrize(
    ("flag", "reason", "code"),
    [
        ("--max-message-size=32MiB", "LIMIT_EXCEEDED", "INVALID_ARGUMENT"),
        ("--memory-limit=8MiB", "MEMORY_LIMIT", "RESOURCE_EXHAUSTED"),
    ],
)
def test_a_message_is_not_inflated_past_a_limit(start, flag, reason, code):
    server = start(flag).server
    before = server.memory("VmHWM")
    with compressing(server) as channel, refused(reason, code):
        Caller(channel).run(inputs={"x": np.zeros(60 * MIB, np.uint8)})
    assert server.memory("VmHWM") - before < 16 * MIB


def test_another_compression_is_refused_by_name(server):
    with (
        compressing(server, grpc.Compression.Deflate) as channel,
        refused("UNSUPPORTED", "UNIMPLEMENTED", naming="deflate"),
    ):
        Caller(channel).run(inputs={"x": np.zeros(MIB, np.uint8)})


def damaged_messages():
    request = service_pb2.RunRequest(inputs={"x": encode(np.zeros(MIB, np.uint8))})
    whole = gzip.compress(request.SerializeToString())
    return {
        "empty": b"",
        "not gzip": b"plain bytes, with no header",
        "cut short": whole[:-30] + whole[-8:],
        "understated": whole[:-4] + struct.pack("<I", 100),
        "overstated": whole[:-4] + struct.pack("<I", 2 * MIB),
        "wrong checksum": whole[:-8] + bytes(4) + whole[-4:],
        "two members": whole + whole,
    }


@pytest.mark.parametrize("damage", damaged_messages())
def test_damaged_gzip_is_the_callers_fault(start, damage):
    server = start(MONITOR).server
    monitor = Monitor(server)
    message = damaged_messages()[damage]
    with RawConnection(server.address) as connection:
        body = struct.pack(">BI", 1, len(message)) + message
        connection.call("Run", body, end=True, headers={"grpc-encoding": "gzip"})
        connection.wait_for_status()
    key = 'calls_total{code="INVALID_ARGUMENT",method="Run",reason="INVALID_REQUEST"}'
    eventually(lambda: monitor.metrics().get(key))
