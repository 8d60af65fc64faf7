"""`stop_at`, `intermediates` and `profile` on a GPU, whose numbers the CPU must wait for."""

import numpy as np
import pytest
import tenside as ts
from model_folders import tiny_folders
from wire import encode, refused, step

pytestmark = pytest.mark.ci


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_run_on_a_gpu_stops_at_a_nan_and_has_a_profile(on_lavapipe, dtype):
    caller = on_lavapipe()
    steps = [step("negative", "n", input="x"), step("add", "y", a="n", b="x")]
    call = dict(steps=steps, fetch=["y"], device="wgpu:0")
    finite, infinite = ({"x": encode(dtype([1, last]))} for last in (2, np.inf))
    caller.call("Run", **call, inputs=finite, stop_at="STOP_AT_NAN_OR_INFINITY")
    with refused("INVALID_DATA", naming="step 1 (add)"):
        caller.call("Run", **call, inputs=infinite, stop_at="STOP_AT_NAN_OR_INFINITY")
    kernel = caller.call("Run", **call, inputs=finite, profile=True).kernel_times[-1]
    assert kernel.op == "add" and kernel.duration.ToNanoseconds() > 0


def test_a_value_inside_a_text_models_loop_comes_from_the_gpu(on_lavapipe, tmp_path):
    folder, layer = tiny_folders.encoder(tmp_path), "encoder.layer.1.output.LayerNorm"
    with ts.connect(on_lavapipe().server.address) as client, client.session() as s:
        got = s.import_model(folder, device="wgpu:0").intermediates(layer, ["at six"])[layer]
    assert np.allclose(got[0], tiny_folders.token_vectors(folder, "at six"), atol=1e-4)
