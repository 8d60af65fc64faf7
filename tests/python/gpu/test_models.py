"""A model runs on the device that it was imported to. These run on lavapipe."""

import numpy as np
import pytest
import tenside as ts
from imports.onnx_files import filled, write

pytestmark = pytest.mark.ci

ONES = np.ones((2, 4), np.float32)


@pytest.mark.parametrize(("default", "device"), [("cpu", "wgpu:0"), ("wgpu:0", "cpu")])
def test_a_model_and_its_callers_run_on_its_device(on_lavapipe, tmp_path, default, device):
    address = on_lavapipe().server.address
    with ts.connect(address) as client, client.session(device=default) as s:
        model = s.import_model(write(tmp_path / "m.onnx", filled(2)), "m", device=device)
        assert s.list()[0].model.device == device
        assert s.info().device_memory_used_bytes["wgpu:0"] == (60 if device == "wgpu:0" else 0)
        kept = model(ONES, keep={"logits": None})["logits"]
        assert (kept.device, kept.numpy().tolist()) == (device, [[10] * 3] * 2)

        caller = s.program(lambda x: model(x)["logits"] + ts.ones(3))
        assert caller(ONES).tolist() == [[11] * 3] * 2
        with pytest.raises(ts.InvalidArgument, match="move one with to_device"):
            model(s.upload(ONES))
