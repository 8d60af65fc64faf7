"""RunStream runs requests in order, one answer each."""

import time

import grpc
import numpy as np
from service.in_flight import OpenRunStream
from service.observing import MIB, eventually, is_idle, names, server_bytes
from wire import decode, encode, refused, step

ONE = {"x": encode(np.int64(1))}


def test_pipelined_requests_run_in_order_and_see_earlier_commits(session):
    stream = OpenRunStream(session).send(inputs=ONE, keep={"x": "n"})
    for turn in range(200):
        # Slow and quick requests alternate, so that a quick one could overtake.
        padding = step("create", "padding", dtype="f32", shape=[MIB * (turn % 2)], fill=1)
        steps = [padding, step("add", "n", a="n", b_int_value=1)]
        stream.send(steps=steps, fetch=["n"], keep={"n": "n", "padding": "padding"})
    _, *answers = stream.finish()
    assert [decode(answer.run.outputs["n"]) for answer in answers] == list(range(2, 202))


def test_each_answer_comes_without_waiting_for_the_next_request(caller):
    stream = OpenRunStream(caller)
    for _ in range(3):
        assert stream.send(inputs=ONE, fetch=["x"]).receive().run.outputs["x"] == ONE["x"]
    assert stream.finish() == []


def test_a_failed_request_ends_the_stream_and_later_ones_do_not_run(session):
    stream = OpenRunStream(session).send(inputs=ONE, keep={"x": "x/before"})
    stream.send(fetch=["missing"]).send(inputs=ONE, keep={"x": "x/after"})
    assert stream.receive().run.tensors["x"].name == "x/before"
    with refused("NAME_NOT_FOUND", "NOT_FOUND", naming="missing"):
        stream.receive()
    time.sleep(0.1)
    assert list(names(session, "x/")) == ["x/before"]


def test_a_request_that_asked_to_go_on_answers_with_its_status(session):
    stream = OpenRunStream(session).send(continue_on_error=True, if_version={"x": 5})
    failed, succeeded = stream.send(inputs=ONE, fetch=["x"]).finish()
    with refused("VERSION_MISMATCH", "ABORTED") as caught:
        session.run(if_version={"x": 5})
    assert failed.error.code == grpc.StatusCode.ABORTED.value[0]
    assert (failed.error.reason, failed.error.message) == (
        "VERSION_MISMATCH",
        caught.value.details(),
    )
    assert failed.error.metadata["version"] == "0"
    assert succeeded.run.outputs["x"] == ONE["x"]


def test_answers_that_nobody_reads_hold_the_stream_back(alone):
    before = alone.server.memory("VmRSS")
    stream = OpenRunStream(alone)
    for _ in range(500):
        stream.send(steps=[step("create", "x", dtype="u8", shape=[MIB], fill=1)], fetch=["x"])
    stream.receive()
    eventually(lambda: is_idle(alone.server))
    assert alone.server.memory("VmHWM") - before < 100 * MIB
    assert server_bytes(alone) < 100 * MIB
    assert all(len(stream.receive().run.outputs["x"].data) == MIB for _ in range(499))
    assert stream.finish() == []
