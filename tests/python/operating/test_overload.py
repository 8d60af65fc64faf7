"""Past its limits the server sheds work and says when to retry, and nothing stalls it for ever."""

import contextlib
import itertools
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from google.rpc import error_details_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from operating.monitoring import MONITOR, Monitor
from operating.raw import DATA, RST_STREAM, RawConnection, framed, prefix
from operating.tenants import start_run
from service.in_flight import LONG_MATMUL, OpenRunStream, start_long_matmul
from service.observing import KIB, MIB, PATIENCE, detail, eventually, server_bytes, session_bytes
from tenside.v1 import service_pb2
from wire import refused, step

SMALL_TRANSIT = ("--max-message-size=2MiB", "--max-transit-size=4MiB")


@contextlib.contextmanager
def shed(naming):
    with refused("OVERLOADED", "RESOURCE_EXHAUSTED", naming) as caught:
        yield
    assert detail(caught.value, error_details_pb2.RetryInfo).retry_delay.ToMilliseconds() > 0


def check_health(caller):
    health_pb2_grpc.HealthStub(caller.channel).Check(health_pb2.HealthCheckRequest())


def ended(monitor, method, code, reason):
    key = f'calls_total{{code="{code}",method="{method}",reason="{reason}"}}'
    eventually(lambda: monitor.metrics().get(key))


def test_a_connection_past_the_limit_is_closed_and_probes_still_answer(start):
    server = start("--max-connections=2", MONITOR).server
    monitor, (host, port) = Monitor(server), server.address.rsplit(":", 1)
    with RawConnection(server.address), RawConnection(server.address):
        with socket.create_connection((host, int(port)), PATIENCE) as third:
            assert third.recv(1) == b""
        metrics = monitor.metrics()
        assert (metrics["connections"], metrics["refused_connections_total"]) == (2, 1)
    eventually(lambda: monitor.metrics()["connections"] == 0)


def test_open_streams_count_as_calls_and_health_does_not(start):
    caller = start("--max-calls=2")
    streams = [OpenRunStream(caller).send() for _ in range(2)]
    assert all(stream.receive() for stream in streams)
    with shed("limit on calls"):
        caller.call("List")
    check_health(caller)
    streams[0].finish()
    caller.call("List")


def test_a_client_holds_back_streams_past_a_connections_limit(start):
    caller = start("--max-streams=1")
    stream = OpenRunStream(caller).send()
    stream.receive()
    waiting = caller.stub.List.future(service_pb2.ListRequest())
    with pytest.raises(grpc.FutureTimeoutError):
        waiting.result(0.3)
    stream.finish()
    waiting.result(PATIENCE)


def test_a_full_lane_sheds_its_own_kind_and_holds_up_no_other(start):
    caller = start("--max-queue=1", "--threads=2")
    with caller.session() as busy, caller.session() as other:
        running = start_long_matmul(busy)
        with shed("long programs"):
            other.run(LONG_MATMUL, keep={"product": "product"})
        for side in (4, 300, 1500):
            x = step("create", "x", dtype="f32", shape=[side, side], fill=1)
            steps = [x, step("matmul", "y", a="x", b="x"), step("max", "y", input="y")]
            assert other.fetch(steps) == [side]
        check_health(caller)
        assert not running.done()
        running.cancel()


def test_work_that_is_cancelled_as_it_waits_frees_its_memory_and_place_at_once(start):
    caller = start("--max-queue=2", "--threads=1")
    with caller.session() as first, caller.session() as second:
        running = start_long_matmul(first)
        held = session_bytes(first)
        for _ in range(3):
            # Another session's work takes turns with it, and the same session's waits in the queue.
            start_long_matmul(second).cancel()
            eventually(lambda: session_bytes(second) < MIB)
            queued = start_run(first, LONG_MATMUL, keep={"product": "product"}, fetch=[])
            eventually(lambda: session_bytes(first) > held)
            assert queued.cancel()
            eventually(lambda: session_bytes(first) == held)
        assert not running.done()
        running.cancel()


@contextlib.contextmanager
def trickling(server, sizes):
    """Requests of these sizes arrive a byte at a time, for the length of the block."""
    done = threading.Event()

    def trickle():
        while not done.wait(0.05):
            for stream in range(1, connection.stream + 1, 2):
                connection.send(DATA, 0, stream, b"x")

    with RawConnection(server.address) as connection, ThreadPoolExecutor() as threads:
        for size in sizes:
            connection.call("Run", prefix(size))
        sender = threads.submit(trickle)
        try:
            yield
        finally:
            done.set()
            sender.result()


def test_large_messages_are_shed_by_their_declared_size_and_small_ones_get_past(start):
    caller = start(*SMALL_TRANSIT, MONITOR)
    monitor, large = Monitor(caller.server), np.zeros(64 * KIB, np.uint8)
    caller.upload("shared/x", large)
    with trickling(caller.server, [2 * MIB] * 2):
        eventually(lambda: monitor.metrics()["transit_bytes"] == 4 * MIB)
        for call in [
            lambda: caller.run(inputs={"x": large}),
            lambda: caller.run(fetch=["shared/x"]),
            lambda: list(caller.call("Download", name="shared/x", as_values=True)),
        ]:
            with shed("in flight"):
                call()
        assert caller.fetch([step("max", "y", input="shared/x")]) == [0]
        # Plain chunks go straight between the socket and their tensor, and need no room.
        caller.upload("shared/y", large + 1)
        assert caller.download("shared/y").all()
    eventually(lambda: monitor.metrics()["transit_bytes"] == 0)
    caller.run(inputs={"x": large}, fetch=["x"])


def test_a_request_that_waits_for_its_end_holds_its_room(start):
    server = start(MONITOR).server
    monitor = Monitor(server)
    request = service_pb2.RunRequest(inputs={"x": dict(data=bytes(32 * KIB))})
    with RawConnection(server.address) as connection:
        connection.call("Run", framed(request))
        eventually(lambda: monitor.metrics()["received_bytes_total"] > 32 * KIB)
        eventually(lambda: monitor.metrics()["transit_bytes"] == request.ByteSize())
        connection.send(DATA, 0, connection.stream, prefix(1))
        ended(monitor, "Run", "INVALID_ARGUMENT", "INVALID_REQUEST")
        eventually(lambda: monitor.metrics()["transit_bytes"] == 0)


def test_reflection_has_a_limit_of_its_own_and_does_not_put_off_the_exit(start):
    caller = start("--shutdown-grace=10m", MONITOR)
    monitor = Monitor(caller.server)
    path = {":path": "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"}
    with RawConnection(caller.server.address) as connection:
        for _ in range(200):
            connection.call("", b"", headers=path)
        ended(monitor, "other", "RESOURCE_EXHAUSTED", "OVERLOADED")
        eventually(lambda: monitor.metrics()["calls_in_flight"] == 128)
        check_health(caller)
        caller.call("List")
        caller.server.process.terminate()
        for _ in range(200):
            connection.wait_for_status()
    assert caller.server.process.wait(PATIENCE) == 0


def test_a_program_is_never_stuck_beneath_a_later_one(start):
    caller = start("--threads=4")
    x = step("create", "x", dtype="f32", shape=[1024, 1024], fill=0)
    request = service_pb2.RunRequest(steps=[x, *[step("matmul", "x", a="x", b="x")] * 40])
    with caller.session() as first, caller.session() as second:
        earlier = first.stub.Run.future(request, metadata=first.metadata)
        eventually(lambda: session_bytes(first) > MIB)
        later = start_long_matmul(second)
        earlier.result()
        assert not later.done()


@pytest.mark.parametrize(
    ("method", "body"),
    [("Run", b""), ("Run", prefix(0)), ("Upload", b""), ("RunStream", prefix(0) + prefix(MIB))],
)
def test_a_request_that_stops_coming_is_timed_out(start, method, body):
    server = start("--stall-timeout=500ms", MONITOR).server
    monitor = Monitor(server)
    with RawConnection(server.address) as connection:
        connection.call(method, body)
        connection.wait_for_status()
        ended(monitor, method, "DEADLINE_EXCEEDED", "STALLED")
        eventually(lambda: monitor.metrics()["transit_bytes"] == 0)


def test_an_idle_stream_and_long_work_are_not_stalled(start):
    caller = start("--stall-timeout=500ms", "--threads=1")
    stream = OpenRunStream(caller).send()
    stream.receive()
    with caller.session() as session:
        running = start_long_matmul(session)
        with pytest.raises(grpc.FutureTimeoutError):
            running.result(2)
    assert stream.send().receive()


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("Download", service_pb2.DownloadRequest(name="shared/x")),
        ("Run", service_pb2.RunRequest(fetch=["shared/x"], max_fetch_bytes=16 * MIB)),
    ],
)
def test_a_reply_that_nobody_reads_costs_its_stream_and_is_freed(start, method, message):
    caller = start("--stall-timeout=1s", MONITOR)
    monitor = Monitor(caller.server)
    caller.call("Create", name="shared/x", dtype="DTYPE_U8", shape=[16 * MIB], fill=1)
    with RawConnection(caller.server.address) as connection:
        connection.call(method, framed(message), end=True)
        assert any(kind == DATA for kind, _ in connection.frames())
        caller.call("Release", names=["shared/x"])
        assert any(kind == RST_STREAM for kind, _ in itertools.islice(connection.frames(), 100))
        eventually(lambda: monitor.metrics()["transit_bytes"] == server_bytes(caller) == 0)


def test_a_connection_that_reads_nothing_is_closed_and_its_replies_are_freed(start):
    caller = start("--stall-timeout=1s", MONITOR)
    monitor = Monitor(caller.server)
    caller.call("Create", name="shared/x", dtype="DTYPE_U8", shape=[MIB], fill=1)
    with RawConnection(caller.server.address) as connection:
        connection.open_windows()
        for _ in range(40):
            connection.call("Run", framed(service_pb2.RunRequest(fetch=["shared/x"])), end=True)
        eventually(lambda: monitor.metrics()["transit_bytes"] >= 10 * MIB)
        eventually(lambda: monitor.metrics()["transit_bytes"] == 0)


@pytest.mark.parametrize("uses_tls", [False, True])
def test_a_connection_that_says_nothing_is_closed(start, ca, uses_tls):
    server = start("--stall-timeout=300ms", *ca.issue().server_flags() * uses_tls).server
    host, port = server.address.rsplit(":", 1)
    with socket.create_connection((host, int(port)), PATIENCE) as silent:
        while silent.recv(100):
            pass


@pytest.mark.parametrize("method", ["Run", "RunStream"])
def test_the_server_keeps_a_deadline_that_its_caller_does_not(start, method):
    caller = start(MONITOR)
    monitor = Monitor(caller.server)
    request = service_pb2.RunRequest(steps=LONG_MATMUL, keep={"product": "shared/p"})
    message = request if method == "Run" else service_pb2.RunStreamRequest(run=request)
    with RawConnection(caller.server.address) as connection:
        connection.call(method, framed(message), end=True, headers={"grpc-timeout": "200m"})
        ended(monitor, method, "DEADLINE_EXCEEDED", "DEADLINE_PASSED")
        eventually(lambda: server_bytes(caller) == 0)


@pytest.mark.parametrize("body", [b"", prefix(9) + b"x", b"\7" + prefix(0)[1:]])
def test_a_badly_framed_request_is_the_callers_fault(start, body):
    server = start(MONITOR).server
    with RawConnection(server.address) as connection:
        connection.call("Run", body, end=True)
        ended(Monitor(server), "Run", "INVALID_ARGUMENT", "INVALID_REQUEST")


def test_a_message_far_larger_than_the_memory_limit_counts_against_it(start):
    caller = start("--memory-limit=8MiB")
    before = caller.server.memory("VmHWM")
    with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
        caller.run(inputs={"x": np.zeros(60 * MIB, np.uint8)})
    assert caller.server.memory("VmHWM") - before < 24 * MIB
