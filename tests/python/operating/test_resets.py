"""Calls that their client cancels or times out cost the connection's other calls nothing."""

import concurrent.futures
import contextlib
import os
import queue
import signal

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from operating.monitoring import MONITOR, Monitor
from operating.raw import (
    DATA,
    END_HEADERS,
    END_STREAM,
    HEADERS,
    RST_STREAM,
    RawConnection,
    frame,
    header_block,
    prefix,
)
from service.observing import MIB, PATIENCE
from tenside.v1 import service_pb2

CHECK = header_block("/grpc.health.v1.Health/Check")
CANCEL = (8).to_bytes(4, "big")


@contextlib.contextmanager
def paused(server):
    server.process.send_signal(signal.SIGSTOP)
    os.waitpid(server.process.pid, os.WUNTRACED)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def time_out(method, request, count):
    calls = [method.future(request, timeout=0.1) for _ in range(count)]
    assert {call.code() for call in calls} == {grpc.StatusCode.DEADLINE_EXCEEDED}


def reset_calls(connection, count):
    """The frames of calls that are reset as soon as they start."""
    streams = range(connection.stream + 2, connection.stream + 2 + 2 * count, 2)
    connection.stream = streams[-1]
    return b"".join(
        frame(HEADERS, END_HEADERS, stream, CHECK) + frame(RST_STREAM, 0, stream, CANCEL)
        for stream in streams
    )


def check_health(connection):
    connection.stream += 2
    connection.send(HEADERS, END_HEADERS, connection.stream, CHECK)
    connection.send(DATA, END_STREAM, connection.stream, prefix(0))
    assert any(kind == DATA for kind, _ in connection.frames()), "the connection was closed"


@pytest.mark.parametrize(("count", "rounds"), [(21, 1), (255, 5)])
def test_calls_that_time_out_during_a_pause_spare_the_others(alone, count, rounds):
    requests = queue.SimpleQueue()
    replies = alone.stub.RunStream(iter(requests.get, None))
    requests.put(service_pb2.RunStreamRequest())
    next(replies)
    with paused(alone.server):
        for _ in range(rounds):
            time_out(alone.stub.List, service_pb2.ListRequest(), count)
    alone.call("List")
    requests.put(service_pb2.RunStreamRequest())
    requests.put(None)
    assert len(list(replies)) == 1


def test_probes_that_time_out_during_a_pause_spare_a_watch(start):
    server = start(MONITOR).server
    request = health_pb2.HealthCheckRequest()
    with grpc.insecure_channel(Monitor(server).address) as channel:
        health = health_pb2_grpc.HealthStub(channel)
        watch = health.Watch(request, timeout=PATIENCE)
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        with paused(server):
            for _ in range(5):
                time_out(health.Check, request, 7)
        health.Check(request, timeout=PATIENCE)
        server.process.terminate()
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING


@pytest.mark.parametrize("port", ["main", "monitor"])
def test_a_flood_of_resets_takes_no_memory_and_stops_no_other_caller(start, port):
    caller = start(MONITOR)
    monitor = Monitor(caller.server)
    address = caller.server.address if port == "main" else monitor.address
    with RawConnection(address) as flood, concurrent.futures.ThreadPoolExecutor(1) as sender:
        check_health(flood)
        before = caller.server.memory("VmHWM")
        # Held all at once, these calls would take over 30 MiB.
        sending = sender.submit(flood.socket.sendall, reset_calls(flood, 30_000))
        caller.call("List")
        assert monitor.get("/readyz")[0] == 200
        sending.result()
        check_health(flood)
    assert caller.server.memory("VmHWM") - before < 8 * MIB


def test_data_that_comes_after_its_call_has_ended_spares_the_connection(alone):
    """A client that wakes from a long pause sends such data for each of its streams."""
    with RawConnection(alone.server.address) as connection:
        for _ in range(5):
            first = connection.stream + 2
            for _ in range(256):
                check_health(connection)
            for stream in range(first, connection.stream, 2):
                connection.send(DATA, END_STREAM, stream, prefix(0))
        check_health(connection)
