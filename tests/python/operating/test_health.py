"""gRPC's health protocol, on the main port and on the monitoring port."""

import contextlib
import socket

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from operating.monitoring import MONITOR, Monitor
from service.observing import PATIENCE, eventually
from wire import refused

STATUS = health_pb2.HealthCheckResponse
MAX_WATCHES = 256


@pytest.fixture
def connect():
    """Gives a health stub on a connection of its own."""
    with contextlib.ExitStack() as stack:

        def connect(address):
            channel = grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])
            return health_pb2_grpc.HealthStub(stack.enter_context(channel))

        yield connect


def watch(health, service=""):
    return health.Watch(health_pb2.HealthCheckRequest(service=service), timeout=6 * PATIENCE)


def statuses(replies):
    return [reply.status for reply in replies]


@pytest.mark.parametrize("port", ["main", "monitor"])
def test_a_watch_of_an_unknown_service_says_so_and_stays_open(start, connect, port):
    server = start(MONITOR).server
    health = connect(server.address if port == "main" else Monitor(server).address)
    unknown = watch(health, "no.such.Service")
    assert next(unknown).status == STATUS.SERVICE_UNKNOWN
    known = watch(health, "tenside.v1.TensorService")
    assert next(known).status == STATUS.SERVING
    with refused(None, "NOT_FOUND"):
        health.Check(health_pb2.HealthCheckRequest(service="no.such.Service"))
    assert unknown.is_active()

    server.process.terminate()
    assert statuses(known) == [STATUS.NOT_SERVING]
    assert statuses(unknown) == []
    assert server.process.wait(PATIENCE) == 0


def test_a_watch_outlasts_the_monitoring_ports_other_connections(start, connect):
    server = start(MONITOR).server
    address = Monitor(server).address
    replies = watch(connect(address))
    assert next(replies).status == STATUS.SERVING
    host, port = address.split(":")
    with socket.create_connection((host, int(port)), timeout=3 * PATIENCE) as idle:
        idle.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        while idle.recv(4096):
            pass
    server.process.terminate()
    assert statuses(replies) == [STATUS.NOT_SERVING]


def test_watchers_leave_room_for_probes(start, connect):
    monitor = Monitor(start(MONITOR).server)
    watches = [watch(connect(monitor.address)) for _ in range(MAX_WATCHES)]
    assert statuses(map(next, watches)) == [STATUS.SERVING] * MAX_WATCHES
    late = connect(monitor.address)
    with refused("OVERLOADED", "RESOURCE_EXHAUSTED"):
        next(watch(late))
    assert late.Check(health_pb2.HealthCheckRequest()).status == STATUS.SERVING
    assert monitor.get("/readyz")[0] == 200

    def has_room():
        with contextlib.suppress(grpc.RpcError):
            return next(watch(late)).status == STATUS.SERVING

    watches[0].cancel()
    eventually(has_room)
