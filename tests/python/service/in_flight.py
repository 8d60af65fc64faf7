"""Calls that stay open while a test does something else."""

import queue

from service.observing import MIB, PATIENCE, eventually, session_bytes
from tenside.v1 import service_pb2
from wire import dtype_code, step

# One matmul of 8.8 TFLOP, which takes two threads half a minute or more, with a 64 MiB result.
LONG_MATMUL = [
    step("random_normal", "row", shape=[1, 1 << 18]),
    step("broadcast_to", "rows", input="row", shape=[4096, 1 << 18]),
    step("matmul", "product", a="rows", b="rows", transpose_b=True),
]


def start_long_matmul(session, timeout=None, **fields):
    """Gives the call's future once the server has reserved its result."""
    request = service_pb2.RunRequest(steps=LONG_MATMUL, keep={"product": "product"}, **fields)
    future = session.stub.Run.future(request, metadata=session.metadata, timeout=timeout)
    eventually(lambda: future.done() or session_bytes(session) >= 64 * MIB)
    assert not future.done(), future.exception()
    return future


class OpenUpload:
    """An upload of u8 elements whose messages the test sends one by one."""

    def __init__(self, caller, name, size, **header):
        self.requests = queue.SimpleQueue()
        self.future = caller.stub.Upload.future(
            iter(self.requests.get, None), metadata=caller.metadata
        )
        self.send(header=dict(name=name, dtype=dtype_code("u8"), shape=[size], **header))

    def send(self, **part):
        self.requests.put(service_pb2.UploadRequest(**part))
        return self

    def outcome(self):
        """The handle, or the error raised, with the stream left open."""
        return self.future.result(PATIENCE).tensor

    def finish(self):
        self.requests.put(None)
        return self.outcome()

    def cancel(self):
        self.future.cancel()
        self.requests.put(None)


class OpenRunStream:
    """A RunStream whose requests the test sends one by one."""

    def __init__(self, caller):
        self.requests = queue.SimpleQueue()
        self.responses = caller.stub.RunStream(
            iter(self.requests.get, None), metadata=caller.metadata, timeout=3 * PATIENCE
        )

    def send(self, continue_on_error=False, **run):
        self.requests.put(
            service_pb2.RunStreamRequest(run=run, continue_on_error=continue_on_error)
        )
        return self

    def receive(self):
        return next(self.responses)

    def finish(self):
        """The answers not yet received."""
        self.requests.put(None)
        return list(self.responses)
