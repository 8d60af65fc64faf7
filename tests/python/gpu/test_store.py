"""The store and tables on a server that has a GPU."""

import subprocess

import numpy as np
import pytest
from rows import Rows, column, vectors
from serving import BINARY
from wire import step

pytestmark = pytest.mark.ci


def test_a_tensor_comes_back_on_its_device_or_the_start_says_why_not(on_gpu, gpu, tmp_path):
    store = f"--store={tmp_path / 'store'}"
    arrays = {"shared/small": vectors(3, 5), "shared/large": vectors(1001, 333)}
    caller = on_gpu(store)
    for name, array in arrays.items():
        caller.upload(name, array, device=gpu)
    before = caller.call("List")
    caller.server.process.kill()
    caller.server.process.wait()

    command = [BINARY, "serve", "--listen=127.0.0.1:0", store]
    hidden = {"CUDA_VISIBLE_DEVICES": "", "VK_DRIVER_FILES": "/none", "VK_ICD_FILENAMES": "/none"}
    done = subprocess.run(command, env=hidden, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "where that device is" in done.stderr

    caller = on_gpu(store)
    assert caller.call("List") == before
    for name, array in arrays.items():
        assert np.array_equal(caller.download(name), array)


def test_a_run_on_a_gpu_writes_filters_and_searches_a_table(on_lavapipe):
    rows = vectors(50, 8)
    with on_lavapipe().session(device="wgpu:0") as session:
        Rows.create(session, "t", column("vector", "f16", 8))
        upsert = step("table_upsert", [], table="t", columns={"key": "key", "vector": "vector"})
        session.run([upsert], dict(key=np.arange(50), vector=rows))
        search = dict(table="t", column="vector", queries="q", k=1, metric="METRIC_L2", where="low")
        steps = [
            step("table_column", "keys", table="t", column="key"),
            step("less", "low", a="keys", b_int_value=10),
            step("table_search", ["found", "scores"], **search),
        ]
        kept = session.run(steps, dict(q=rows[:10]), keep={"found": "found"}).tensors["found"]
        assert kept.device == "wgpu:0"
        assert session.download("found").ravel().tolist() == list(range(10))
