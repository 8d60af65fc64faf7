"""Long work stops, in the middle of a step, as soon as nobody can use its result."""

import grpc
import numpy as np
import pytest
from service.in_flight import LONG_MATMUL, OpenRunStream, start_long_matmul
from service.observing import MIB, PATIENCE, eventually, is_idle, names, server_bytes
from wire import Caller, refused, step


def assert_stops(caller):
    eventually(lambda: server_bytes(caller) < MIB)
    eventually(lambda: is_idle(caller.server))


def test_a_deadline_stops_the_work_and_binds_nothing(alone):
    with alone.session() as session:
        error = start_long_matmul(session, timeout=1.5).exception()
        assert error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        assert_stops(alone)
        assert names(session) == {}


def test_a_caller_that_goes_away_stops_the_work(alone):
    with alone.session() as session:
        start_long_matmul(session).cancel()
        assert_stops(alone)
        assert names(session) == {}


def test_a_cancelled_stream_stops_the_work(alone):
    with alone.session() as session:
        stream = OpenRunStream(session).send(steps=LONG_MATMUL, keep={"product": "product"})
        eventually(lambda: server_bytes(alone) >= 64 * MIB)
        stream.responses.cancel()
        assert_stops(alone)
        assert names(session) == {}


def test_closing_the_session_stops_the_work(alone):
    with alone.session() as session:
        running = start_long_matmul(session)
    with refused("SESSION_CLOSED", "NOT_FOUND"):
        running.result(PATIENCE)
    assert_stops(alone)


@pytest.mark.parametrize("timeout", [None, 600])
def test_the_run_time_limit_stops_the_work(start, timeout):
    caller = start("--threads=2", "--max-run-time=1s")
    with caller.session() as session:
        with refused("RUN_TIME_LIMIT", "DEADLINE_EXCEEDED"):
            start_long_matmul(session, timeout).result(PATIENCE)
        assert_stops(caller)
        assert names(session) == {}


# Each has one line, bag or matrix, which one thread works on for far longer than the limit below.
SERIAL_WORK = {
    "nms": [
        step("random_normal", "boxes", shape=[1 << 20, 4]),
        step("random_normal", "scores", shape=[1 << 20]),
        step("nms", "y", boxes="boxes", scores="scores", iou_threshold=1),
    ],
    "embedding_bag": [
        step("random_normal", "table", shape=[1, 4]),
        step("create", "zero", dtype="i64", int_fill=0),
        step("broadcast_to", "bag", input="zero", shape=[1, 1 << 40]),
        step("embedding_bag", "y", table="table", indices="bag"),
    ],
    "det": [step("eye", "matrix", dtype="f16", rows=5000), step("det", "y", input="matrix")],
}


@pytest.mark.parametrize("op", SERIAL_WORK)
def test_the_run_time_limit_stops_work_that_has_one_tile(start, op):
    caller = start("--threads=2", "--max-run-time=1s")
    with refused("RUN_TIME_LIMIT", "DEADLINE_EXCEEDED"):
        caller.fetch(SERIAL_WORK[op], {})
    assert_stops(caller)


def test_short_calls_are_answered_while_long_work_fills_every_thread(alone):
    x = np.eye(64, dtype=np.float32)
    with alone.session() as session:
        running = start_long_matmul(session)
        [y] = Caller(alone.channel).fetch([step("matmul", "y", a="x", b="x")], {"x": x})
        np.testing.assert_array_equal(y, x)
        assert not running.done()


def test_an_idle_server_uses_no_cpu(alone):
    with alone.session() as session:
        x = np.ones((512, 512), np.float32)
        session.run([step("matmul", "y", a="x", b="x")], {"x": x}, keep={"y": "y"})
        eventually(lambda: all(is_idle(alone.server) for _ in range(2)))
