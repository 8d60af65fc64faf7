"""Tensors far larger than a message go both ways."""

import hashlib

import grpc
import numpy as np
import pytest
from service.observing import GIB, MIB
from tenside.v1 import service_pb2
from wire import Caller


def round_trip(caller, size):
    """Streams `size` bytes up and down, holding one chunk at a time. Gives both SHA-256s."""
    sent, received = hashlib.sha256(), hashlib.sha256()
    noise = np.random.default_rng(0).integers(0, 2**64, MIB // 8, np.uint64)

    def requests():
        header = {
            "name": "x",
            "dtype": "DTYPE_F32",
            "shape": [size // MIB, MIB // 4],
            "checksum": True,
        }
        yield service_pb2.UploadRequest(header=header)
        for index in range(size // MIB):
            chunk = (noise + np.uint64(index)).tobytes()
            sent.update(chunk)
            yield service_pb2.UploadRequest(chunk=chunk)
        yield service_pb2.UploadRequest(sha256=sent.hexdigest())

    with caller.session() as session:
        assert session.stub.Upload(requests(), metadata=session.metadata).tensor.size_bytes == size
        for message in session.call("Download", name="x"):
            received.update(message.chunk)
    return sent.hexdigest(), received.hexdigest()


def test_a_stock_client_with_default_options_moves_100_mib_both_ways(server):
    with grpc.insecure_channel(server.address) as channel:
        sent, received = round_trip(Caller(channel), 100 * MIB)
    assert received == sent


@pytest.mark.verify
def test_5_gib_go_up_and_come_back_in_little_more_memory_than_they_take(start):
    caller = start("--memory-limit=6GiB")
    sent, received = round_trip(caller, 5 * GIB)
    assert received == sent
    assert 5 * GIB < caller.server.memory("VmHWM") < 5.25 * GIB
