"""Programs at the edge of what a shape can say, each with its right answer."""

import numpy as np
import pytest
from properties.outcomes import HANG_SECONDS
from serving import serve
from tenside.v1 import service_pb2
from wire import connect, decode, encode, refused, step

MOST = 2**59


@pytest.fixture(scope="module")
def on_broadcast():
    """Runs a step on `x`, a broadcast 1. Many threads multiply scratch space."""
    flags = ["--threads=8", "--max-run-time=10s"]
    with serve(*flags) as server, connect(server.address) as caller, caller.session() as session:

        def run(shape, last, dtype=np.float64, **fields):
            steps = [step("broadcast_to", "x", input="one", shape=shape), last]
            inputs = {"one": encode(np.ones((), dtype))}
            request = service_pb2.RunRequest(steps=steps, inputs=inputs, **fields)
            return session.stub.Run(request, metadata=session.metadata, timeout=HANG_SECONDS)

        yield run


TALL_WINDOWS = dict(kernel_size=[8, 1], stride=[1, 2**31 - 1], padding=[7, 0])


@pytest.mark.parametrize(
    "last",
    [
        step("sort", "y", input="x"),
        step("argsort", "y", input="x"),
        step("top_k", ["y", "i"], input="x", k=MOST),
        step("max_pool2d", "y", input="x", **TALL_WINDOWS),
        step("avg_pool2d", "y", input="x", **TALL_WINDOWS),
    ],
    ids=lambda last: last.WhichOneof("op"),
)
def test_scratch_space_past_64_bits_is_refused_and_does_not_wrap(on_broadcast, last):
    assert on_broadcast([1, MOST], last, keep={"y": "y"}, dry_run=True).peak_bytes == 2**64 - 1
    with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
        on_broadcast([1, MOST], last, keep={"y": "y"})


@pytest.mark.parametrize(
    ("op", "fields", "value"),
    [
        ("max_pool2d", {}, np.float32(-np.inf)),
        ("max_pool2d", {}, np.int16(-(2**15))),
        ("max_pool2d", {}, np.uint64(0)),
        ("avg_pool2d", {}, np.float16(0)),
        ("avg_pool2d", dict(exclude_padding=True), np.float64(np.nan)),
    ],
)
@pytest.mark.parametrize("empty_axis", [0, 1])
def test_pooling_an_empty_image_takes_no_time_however_long_it_is(
    on_broadcast, op, fields, value, empty_axis
):
    def pair(empty, long):
        return [long, empty] if empty_axis else [empty, long]

    window = dict(kernel_size=pair(2, 2**31 - 1), padding=pair(1, 0))
    last = step(op, "y", input="x", **window, **fields)
    reply = on_broadcast(pair(0, 1000 * (2**31 - 1)), last, value.dtype, fetch=["y"])
    wanted = np.full(pair(1, 1000), value)
    np.testing.assert_array_equal(decode(reply.outputs["y"]), wanted, strict=True)
