"""Networks that PyTorch's two exporters write, with all their arithmetic on the batch's size."""

import pytest
from onnx_models.exports import export, tokens

pytestmark = pytest.mark.verify


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
@pytest.mark.parametrize("name", ["bert", "t5_encoder", "mobilenet_v3"])
def test_an_exported_network_batches_with_the_same_bits(served, tmp_path, name, exporter):
    path = tmp_path / "exported.onnx"
    inputs = export(name, exporter, path)[0]
    if "input_ids" in inputs:
        # With a shorter text, a call of so small a network is too quick to batch.
        inputs = tokens(4, 64)
    served.s.import_model(path, name="shared/m")
    assert served.verdict() == "yes"
    count = len(next(iter(inputs.values())))
    singles = [{key: x[row : row + 1] for key, x in inputs.items()} for row in range(count)]
    served.assert_as_alone([{"inputs": own} for own in singles * 8])
