"""Each error has a canonical code, a stable reason and a short message that names the cause."""

import numpy as np
import pytest
from service.in_flight import OpenRunStream
from service.observing import KIB, detail
from tenside.v1 import service_pb2
from wire import Caller, refused, step

MISMATCHED = {"x": np.zeros((2, 3), np.float32), "w": np.zeros((4, 5), np.float32)}


def test_an_error_names_the_step_the_op_and_the_operands(caller):
    steps = [step("abs", "x", input="x")] * 3 + [step("matmul", "y", a="x", b="w")]
    with refused("INVALID_SHAPE") as caught:
        caller.fetch(steps, MISMATCHED)
    assert caught.value.details() == (
        "step 3 (matmul): a is f32[2,3] and b is f32[4,5]: inner sizes 3 and 4 differ"
    )


def test_the_reason_is_in_an_error_info_as_well_as_the_trailer(caller):
    with refused("NAME_NOT_FOUND", "NOT_FOUND") as caught:
        caller.call("GetTensor", name="shared/missing")
    info = detail(caught.value)
    assert (info.domain, info.reason) == ("tenside", "NAME_NOT_FOUND")


@pytest.mark.parametrize("letter", ["x", "重", "\n", "%"])
def test_a_message_stays_short_however_long_the_input(caller, letter):
    # A status that outgrew the client's limit on headers would arrive without its reason.
    with refused("INVALID_DEVICE") as caught:
        caller.run(inputs=MISMATCHED, fetch=["x"], device=letter * 100_000)
    assert len(caught.value.details().encode()) < 2 * KIB


def test_a_message_stays_short_however_many_the_operands(caller):
    with refused("INVALID_SHAPE") as caught:
        caller.fetch([step("concat", "y", inputs=["x"] * 5000 + ["w"])], MISMATCHED)
    assert len(caught.value.details().encode()) < 2 * KIB


def test_control_characters_in_a_name_are_escaped(session):
    with refused("NAME_NOT_FOUND", "NOT_FOUND") as caught:
        session.call("GetTensor", name="red\x1b[31m\r\n\0")
    assert caught.value.details().isprintable()


@pytest.mark.parametrize("message", [b"\xff\xff\xff", b"\x0a\x7f\x00", b"\x2a\x02\xc3\x28"])
def test_bytes_that_are_no_request_are_refused(caller, message):
    with refused("INVALID_REQUEST"):
        caller.channel.unary_unary("/tenside.v1.TensorService/Run")(message)


def test_a_dtype_that_the_server_does_not_know_is_refused(session):
    with refused("INVALID_DTYPE"):
        session.call("Create", dtype=9999, fill=1)


def test_integers_without_a_dtype_are_told_one_that_suits_them(session):
    with refused("INVALID_DTYPE", naming="DTYPE_I64 for integers"):
        session.stub.Run(service_pb2.RunRequest(inputs={"x": {"int_values": [2]}}, fetch=["x"]))
    with refused("INVALID_DTYPE", naming="DTYPE_I64 for integers"):
        session.call("Create", int_values=[2])


def needing(caller, revision):
    demanding = Caller(caller.channel)
    demanding.metadata = [("tenside-min-revision", str(revision))]
    return demanding


def test_a_call_that_needs_a_newer_revision_is_refused(caller):
    revision = caller.call("GetServerInfo").api_revision
    assert needing(caller, revision).run() == service_pb2.RunResponse()
    newer = needing(caller, revision + 1)
    for call in (
        newer.run,
        lambda: newer.call("CreateSession"),
        lambda: newer.upload("shared/x", np.float32(1)),
        lambda: newer.download("shared/x"),
        lambda: OpenRunStream(newer).send().receive(),
    ):
        with refused("REVISION_TOO_NEW", "UNIMPLEMENTED"):
            call()


@pytest.mark.parametrize("revision", ["one", "-1", "1.5"])
def test_a_revision_that_is_no_number_is_refused(caller, revision):
    with refused("INVALID_REQUEST", naming="tenside-min-revision"):
        needing(caller, revision).run()
