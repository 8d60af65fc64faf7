"""Callers share the cores, the queue and the memory. That shows in the order in which calls end."""

import grpc
import numpy as np
import pytest
from operating.monitoring import MONITOR, Monitor
from operating.raw import RawConnection, framed
from operating.tenants import calling, matmul, start_run
from service.in_flight import OpenUpload, start_long_matmul
from service.observing import MIB, PATIENCE, eventually, names, server_bytes, session_bytes
from tenside.v1 import service_pb2
from wire import encode, reason_of, refused, step, strings

# The sides of matmuls in each lane.
SHORT, MEDIUM, LONG = 600, 1024, 2560
# A whole test's work, on a machine that is busy with other things.
TIME_FOR_ALL = 12 * PATIENCE


def count_done(calls):
    return sum(call.done() for call in calls)


def in_flight(monitor, count):
    eventually(lambda: monitor.metrics()["calls_in_flight"] == count)


def filling(size):
    """Steps that hold `size` bytes for a while, and whose last gives 1."""
    return [
        step("random_uniform", "x", shape=[size // 4], low=1, high=2),
        step("min", "y", input="x"),
        step("floor", "y", input="y"),
    ]


@pytest.mark.parametrize("differs_in", ["identity", "connection", "session"])
@pytest.mark.parametrize("side", [SHORT, MEDIUM])
def test_a_call_passes_another_callers_queue(start, stack, token_file, differs_in, side):
    server = start("--threads=1", f"--token-file={token_file}").server
    flooder = calling(stack, server, "reader")
    other = {
        "identity": lambda: calling(stack, server, "writer"),
        "connection": lambda: calling(stack, server, "reader"),
        "session": lambda: calling(stack, server, "reader", channel=flooder.channel),
    }[differs_in]()
    flood = [start_run(flooder, matmul(side)) for _ in range(200)]
    eventually(lambda: count_done(flood))
    before = count_done(flood)
    assert other.fetch(matmul(side)) == [side]
    assert count_done(flood) < (before + len(flood)) / 2


def test_long_work_makes_way_for_other_long_work_and_then_goes_on(start, stack):
    server = start("--threads=1").server
    first, second = calling(stack, server), calling(stack, server)
    ones, square, largest = matmul(LONG)
    earlier = start_run(first, [ones, square, *[step("matmul", "y", a="y", b="x")] * 3, largest])
    eventually(lambda: session_bytes(first) > MIB)
    assert second.fetch(matmul(LONG)) == [LONG]
    assert not earlier.done()
    value = np.frombuffer(earlier.result(TIME_FOR_ALL).outputs["y"].data, np.float32)
    np.testing.assert_allclose(value, float(LONG) ** 4, rtol=1e-4)


def test_more_sessions_and_connections_gain_an_identity_nothing(start, stack, token_file):
    server = start("--threads=1", f"--token-file={token_file}").server
    many = [calling(stack, server, "reader") for _ in range(8)]
    one = calling(stack, server, "writer")
    theirs = [start_run(caller, matmul(MEDIUM)) for _ in range(12) for caller in many]
    ours = [start_run(one, matmul(MEDIUM)) for _ in range(12)]
    before = count_done(theirs)
    for call in ours:
        call.result(TIME_FOR_ALL)
    # An equal part for each session would have let all 96 end.
    assert 0 < count_done(theirs) - before < 48


def test_a_run_of_many_stages_keeps_its_place_among_its_sessions_calls(start, stack):
    server = start("--threads=1").server
    caller = calling(stack, server)
    stage = [
        step("create", "x", dtype="f32", dynamic_shape=[{"name": "n"}] * 2, fill=1),
        *matmul(SHORT)[1:],
        step("to_size", "n", input="y"),
    ]
    staged = start_run(caller, stage * 30, inputs={"n": encode(np.int64(SHORT))})
    eventually(lambda: staged.done() or session_bytes(caller))
    later = [start_run(caller, matmul(SHORT)) for _ in range(200)]
    staged.result(TIME_FOR_ALL)
    assert count_done(later) < len(later) / 2


def test_queued_runs_hold_no_working_memory(start, stack):
    server = start("--threads=1", "--memory-limit=256MiB", MONITOR).server
    monitor, busy, other = Monitor(server), calling(stack, server), calling(stack, server)
    calls = [start_long_matmul(busy)] + [start_run(busy, matmul(4096)) for _ in range(40)]
    in_flight(monitor, len(calls))
    assert other.fetch(filling(100 * MIB)) == [1]
    assert server_bytes(other) < 100 * MIB and count_done(calls) == 0


def test_runs_that_fit_only_one_at_a_time_all_end(start, stack):
    server = start("--threads=4", "--memory-limit=64MiB").server
    callers = [calling(stack, server) for _ in range(3)]
    calls = [start_run(caller, filling(40 * MIB)) for caller in callers * 4]
    for call in calls:
        call.result(TIME_FOR_ALL)


def test_stages_that_each_hold_what_the_other_needs_both_end(start, stack):
    """Two first stages fit together, and then neither second stage does."""
    server = start("--threads=2", "--memory-limit=64MiB").server
    count = 6 * MIB
    steps = [
        step("random_uniform", "x", shape=[count], low=1, high=2),
        step("min", "n", input="x"),
        step("floor", "n", input="n"),
        step("multiply", "n", a="n", b_value=count),
        step("to_size", "n", input="n"),
        step("create", "z", dtype="f32", dynamic_shape=[{"name": "n"}], fill=1),
        step("matmul", "y", a="x", b="z"),
    ]
    calls = [start_run(calling(stack, server), steps) for _ in range(4)]
    assert len({call.result(TIME_FOR_ALL).outputs["y"].data for call in calls}) == 1


def test_a_kernel_that_reserves_as_it_runs_waits_for_memory_too(start, stack):
    server = start("--threads=2", "--memory-limit=128MiB").server
    busy, other = calling(stack, server), calling(stack, server)
    running = start_long_matmul(busy)
    inputs = {"text": encode(strings(["a" * MIB])), "i": encode(np.zeros(80, np.int64))}
    steps = [step("take", "y", input="text", indices="i", axis=0)]
    request = service_pb2.RunRequest(steps=steps, inputs=inputs, keep={"y": "y"})
    waiting = other.stub.Run.future(request, metadata=other.metadata)
    with pytest.raises(grpc.FutureTimeoutError):
        waiting.result(1)
    running.cancel()
    assert waiting.result(TIME_FOR_ALL).tensors["y"].shape == [80]


def test_a_run_does_not_wait_for_memory_that_no_running_work_will_free(start, stack):
    caller = calling(stack, start("--memory-limit=128MiB").server)
    upload = OpenUpload(caller, "unfinished", 50 * MIB).send(chunk=b"1")
    eventually(lambda: session_bytes(caller) >= 50 * MIB)
    with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
        start_run(caller, filling(100 * MIB)).result(PATIENCE)
    upload.cancel()


@pytest.mark.parametrize(
    ("flag", "naming"), [("--max-queue=6", "6 long programs"), ("--max-calls=6", "limit on calls")]
)
def test_the_heaviest_caller_is_shed_first(start, stack, flag, naming):
    server = start("--threads=1", flag, MONITOR).server
    monitor, heavy, light = Monitor(server), calling(stack, server), calling(stack, server)
    flood = [start_long_matmul(heavy)] + [start_run(heavy, matmul(LONG)) for _ in range(6)]
    eventually(lambda: count_done(flood) == 1)
    in_flight(monitor, 6)
    assert light.fetch(matmul(LONG)) == [LONG]
    errors = [call.exception() for call in flood if call.done()]
    assert [reason_of(error) for error in errors] == ["OVERLOADED"] * 2
    assert all(naming in error.details() for error in errors) and not flood[0].done()


@pytest.mark.parametrize("side", [4, SHORT])
def test_work_whose_deadline_has_passed_never_starts(start, side):
    caller = start(MONITOR)
    monitor = Monitor(caller.server)
    request = service_pb2.RunRequest(steps=matmul(side), keep={"y": "shared/y"})
    with RawConnection(caller.server.address) as connection:
        for _ in range(20):
            connection.call("Run", framed(request), end=True, headers={"grpc-timeout": "1n"})
        key = 'calls_total{code="DEADLINE_EXCEEDED",method="Run",reason="DEADLINE_PASSED"}'
        eventually(lambda: monitor.metrics().get(key) == 20)
    assert names(caller) == {}
