import contextlib
import time

import grpc
import pytest
import tenside as ts
from batching import networks
from commands import Commands
from gpu.conftest import driver, on_lavapipe  # noqa: F401
from operating.monitoring import MONITOR, Monitor
from tenside.v1 import service_pb2
from wire import encode, reason_of


def outcome(future):
    """The response, or all that the caller is told of its failure."""
    try:
        return future.result()
    except grpc.RpcError as error:
        return reason_of(error), error.details(), dict(error.trailing_metadata())


class Served:
    """A server of the test's own, with a session of the Python client to set it up."""

    def __init__(self, caller, s, folder):
        self.caller = caller
        self.s = s
        self.folder = folder
        self.monitor = Monitor(caller.server)

    def import_model(self, contents, name="shared/m", **options):
        path = self.folder / "model.onnx"
        path.write_bytes(contents)
        return self.s.import_model(path, name=name, **options)

    def verdict(self, name="shared/m"):
        """What `tenside show` says."""
        lines = Commands(self.caller, self.caller.server.address).text("show", name).splitlines()
        [line] = [line for line in lines if line.startswith("batches ")]
        return line.removeprefix("batches").strip()

    def batched_calls(self):
        return self.monitor.metrics()["batch_size_sum"]

    def send(self, inputs, program="shared/m", caller=None, timeout=60, **fields):
        caller = caller or self.caller
        inputs = {name: encode(array) for name, array in inputs.items()}
        request = service_pb2.RunRequest(program=program, inputs=inputs, **fields)
        return caller.stub.Run.future(request, metadata=caller.metadata, timeout=timeout)

    def together(self, calls):
        """Each call is the arguments of `send`."""
        return [outcome(future) for future in [self.send(**call) for call in calls]]

    def until_batched(self, count):
        """Yields until this many more calls have been in batches."""
        wanted, deadline = self.batched_calls() + count, time.monotonic() + 60
        while self.batched_calls() < wanted:
            assert time.monotonic() < deadline, "the calls were not batched"
            yield

    def assert_as_alone(self, calls, batches=True):
        """Gives the outcomes, which must be the same one at a time and all at once."""
        before = self.batched_calls()
        alone = [outcome(self.send(**call)) for call in calls]
        assert self.batched_calls() == before
        for _ in self.until_batched(2 * len(calls)) if batches else range(5):
            assert self.together(calls) == alone
        assert batches or self.batched_calls() == before
        return alone


@pytest.fixture
def serving(start, tmp_path):
    with contextlib.ExitStack() as stack:

        def serving(*flags, start=start):
            caller = start(MONITOR, "--threads=2", *flags)
            client = stack.enter_context(ts.connect(caller.server.address, timeout=120))
            return Served(caller, stack.enter_context(client.session()), tmp_path)

        yield serving


@pytest.fixture
def served(serving):
    return serving()


@pytest.fixture
def mlp(served):
    return served.import_model(networks.mlp())
