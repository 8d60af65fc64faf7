"""Networks that PyTorch's two exporters write, and a forest from scikit-learn."""

import numpy as np
import pytest
from onnx_models.exports import NETWORKS, export
from onnx_models.graphs import assert_agree, runtime_session

pytestmark = pytest.mark.verify


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_agrees_with_onnx_runtime_at_several_shapes(
    check_against_runtime, tmp_path, name, exporter
):
    path = tmp_path / "model.onnx"
    check_against_runtime(path, *export(name, exporter, path))


def test_a_random_forest_agrees_with_onnx_runtime(s, path_of):
    from skl2onnx import to_onnx
    from sklearn.datasets import make_classification
    from sklearn.ensemble import RandomForestClassifier

    x, y = make_classification(1000, n_informative=8, n_classes=4, random_state=0)
    x = x.astype(np.float32)
    forest = RandomForestClassifier(50, random_state=0).fit(x[:600], y[:600])
    path = path_of(to_onnx(forest, x[:1]))
    model, peer = s.import_model(path, name="forest"), runtime_session(path)
    for rows in x[600:601], x[600:]:
        labels, maps = peer.run(None, {"X": rows})
        chances = np.array([list(row.values()) for row in maps], np.float32)
        assert_agree(model(X=rows), {"output_label": labels, "output_probability": chances})
