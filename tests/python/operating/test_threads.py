"""A thread or a driver that fails to start costs one call, and the next call tries again."""

import contextlib
import os
import resource
import shutil

import numpy as np
import pytest
from google.rpc import error_details_pb2
from gpu import lavapipe
from service.observing import MIB, PATIENCE, detail
from tenside.v1 import service_pb2
from wire import refused, step

STACK_BYTES = 512 * MIB


@pytest.fixture
def caller(start, tmp_path):
    np.save(tmp_path / "x.npy", np.ones(3))
    variables = os.environ | lavapipe.HIDDEN | {"RUST_MIN_STACK": str(STACK_BYTES)}
    # Opening a store would leave an idle thread, which a load could then use.
    return start("--threads=2", "--store=memory", f"--volume=files={tmp_path}", env=variables)


@contextlib.contextmanager
def no_new_threads(server):
    """Leaves address space for the heap but not for a stack. RLIMIT_NPROC would not bind root."""
    limits = resource.prlimit(server.process.pid, resource.RLIMIT_AS)
    room = server.memory("VmSize") + STACK_BYTES // 2
    resource.prlimit(server.process.pid, resource.RLIMIT_AS, (room, limits[1]))
    yield
    resource.prlimit(server.process.pid, resource.RLIMIT_AS, limits)


def multiply(caller):
    [product] = caller.fetch([step("matmul", "y", a="x", b="x")], {"x": np.ones((128, 128))})
    assert np.all(product == 128)


def load(caller):
    caller.call("Load", volume="files", path="x.npy", prefix="shared/")
    assert np.array_equal(caller.download("shared/x"), np.ones(3))


@pytest.mark.parametrize("work", [multiply, load])
def test_a_call_that_gets_no_thread_can_be_retried(caller, work):
    with no_new_threads(caller.server):
        for _ in range(2):
            with refused("OVERLOADED", "RESOURCE_EXHAUSTED", naming="cannot start") as caught:
                work(caller)
            assert detail(caught.value, error_details_pb2.RetryInfo).HasField("retry_delay")
    work(caller)


@pytest.mark.parametrize("idle_threads", [0, 1])
def test_a_device_is_looked_for_without_a_new_thread(caller, idle_threads):
    """The search may wait for a driver, so the server's other calls move to another thread."""
    if idle_threads:
        caller.call("GetServerInfo")
    request = service_pb2.CreateSessionRequest(device="wgpu:0")
    with no_new_threads(caller.server):
        for _ in range(20):
            with refused("INVALID_DEVICE"):
                caller.stub.CreateSession(request, timeout=PATIENCE)
    multiply(caller)


@pytest.mark.ci
def test_a_driver_that_failed_to_load_is_looked_for_again(start, tmp_path):
    variables = lavapipe.environment()
    manifest = tmp_path / "driver.json"
    caller = start(env=os.environ | variables | {"VK_DRIVER_FILES": str(manifest)})

    def has_adapter():
        return "wgpu:0" in [device.name for device in caller.call("GetServerInfo").devices]

    assert not has_adapter()
    shutil.copy(variables["VK_DRIVER_FILES"], manifest)
    assert has_adapter()
