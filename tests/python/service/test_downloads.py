"""A download sends any range of any view, in row-major order, as fast as it is read."""

import hashlib

import numpy as np
import pytest
from service.observing import GIB, MIB, eventually, is_idle, server_bytes
from wire import refused, step

X = np.arange(600 * 700, dtype=np.int32).reshape(600, 700)
VIEWS = {
    "whole": (step("contiguous", "v", input="x"), X),
    "transposed": (step("transpose", "v", input="x"), X.T),
    "offset": (step("slice", "v", input="x", ranges=[{"start": 3}]), X[3:]),
    "stepped backwards": (
        step("slice", "v", input="x", ranges=[{"step": -1}, {"axis": 1, "step": -3}]),
        X[::-1, ::-3],
    ),
    "broadcast": (step("broadcast_to", "v", input="x", shape=[2, 600, 700]), np.stack([X, X])),
    "rank 0": (step("as_strided", "v", input="x", offset=9), X[0, 9]),
    "empty": (step("slice", "v", input="x", ranges=[{"stop": 0}]), X[:0]),
}


@pytest.fixture
def session(session):
    session.upload("x", X)
    return session


def joined(messages):
    return b"".join(message.chunk for message in messages)


@pytest.mark.parametrize(("view", "array"), VIEWS.values(), ids=VIEWS)
def test_any_range_of_any_view_comes_with_its_header_and_checksum(session, view, array):
    handle = session.run([view], keep={"v": "v"}).tensors["v"]
    data = array.tobytes()
    random = np.sort(np.random.default_rng(1).integers(0, len(data) + 1, (6, 2)))
    for start, stop in [(0, None), (len(data) // 3, None), (len(data), None), (0, 0), *random]:
        length = None if stop is None else stop - start
        first, *chunks, last = session.call(
            "Download", name="v", offset=start, length=length, checksum=True
        )
        expected = data[start:stop]
        assert (first.header.tensor, first.header.offset) == (handle, start)
        assert first.header.length == len(expected)
        assert joined(chunks) == expected
        assert last.sha256 == hashlib.sha256(expected).hexdigest()


@pytest.mark.parametrize(
    "fields",
    [
        {"offset": X.nbytes + 1},
        {"length": X.nbytes + 1},
        {"offset": 8, "length": 2**64 - 4},
        {"offset": 1, "as_values": True},
        {"length": 6, "as_values": True},
    ],
    ids=str,
)
def test_a_range_past_the_end_or_through_a_value_is_refused(session, fields):
    with refused("INVALID_REQUEST"):
        next(session.call("Download", name="x", **fields))


def test_as_values_sends_the_form_that_fits_the_dtype(session):
    session.upload("halves", np.float16([0.5, -1, 3]))
    _, *floats = session.call("Download", name="halves", offset=2, as_values=True)
    assert [value for message in floats for value in message.values] == [-1, 3]
    _, *integers = session.call("Download", name="x", as_values=True)
    assert [value for message in integers for value in message.int_values] == X.ravel().tolist()
    assert joined(floats + integers) == b""


@pytest.mark.parametrize("as_values", [False, True])
@pytest.mark.parametrize("dtype", ["DTYPE_I8", "DTYPE_F16"])
def test_no_message_is_much_over_a_chunk(session, dtype, as_values):
    # As a value, -1 takes ten bytes where the element takes one.
    session.call("Create", name="wide", dtype=dtype, shape=[3 * MIB], fill=-1)
    messages = session.call("Download", name="wide", as_values=as_values)
    assert max(message.ByteSize() for message in messages) <= MIB + 16


def test_a_download_is_of_one_version_and_a_resume_can_insist_on_it(session):
    session.call("Create", name="big", dtype="DTYPE_U8", shape=[64 * MIB], fill=1)
    download = session.call("Download", name="big")
    resume = {"name": "big", "offset": 64 * MIB - 1}
    resume["if_version"] = {"big": next(download).header.tensor.version}
    assert joined(session.call("Download", **resume)) == b"\1"
    session.call("Create", name="big", dtype="DTYPE_U8", shape=[64 * MIB], fill=2)
    assert joined(download) == b"\1" * (64 * MIB)
    with refused("VERSION_MISMATCH", "ABORTED"):
        next(session.call("Download", **resume))


def test_a_slow_reader_holds_the_server_back_and_a_cancelled_one_frees_it(alone):
    steps = [
        step("arange", "row", int_stop=1024),
        step("broadcast_to", "huge", input="row", shape=[2 * GIB // 8192, 1024]),
    ]
    alone.run(steps, keep={"huge": "shared/huge"})
    before = alone.server.memory("VmRSS")
    download = alone.call("Download", name="shared/huge")
    assert next(download).header.length == 2 * GIB
    eventually(lambda: is_idle(alone.server))
    assert alone.server.memory("VmHWM") - before < 64 * MIB
    assert next(download).chunk[:8192] == np.arange(1024, dtype="<i8").tobytes()
    alone.call("Release", names=["shared/huge"])
    download.cancel()
    eventually(lambda: server_bytes(alone) == 0)
