"""`dtype` stores a model's large weights narrow, and changes its answer only by their rounding."""

import numpy as np
import pytest
from onnx_models.exports import floats
from onnx_models.graphs import assert_agree, model_of, node

pytestmark = pytest.mark.ci

WEIGHTS = {"table": floats(1024, 256), "matrix": floats(256, 512), "bias": floats(512)}


# Each tolerance is the dtype's largest relative rounding error, once for each of the two weights.
@pytest.mark.parametrize(
    ("dtype", "bytes_per_weight", "tolerance"),
    [("f16", 2, 2 * 2**-11), ("bf16", 2, 2 * 2**-8), ("q8_0", 34 / 32, 2 / 254)],
)
def test_a_table_and_a_matrix_are_narrowed(s, path_of, dtype, bytes_per_weight, tolerance):
    ids = np.arange(0, 1024, 7)
    nodes = [node("Gather", "table ids", "rows"), node("Gemm", "rows matrix bias")]
    path = path_of(model_of(nodes, {"ids": ids}, weights=WEIGHTS))
    model = s.import_model(path, name="model", dtype=dtype)

    weight_bytes = (WEIGHTS["table"].size + WEIGHTS["matrix"].size) * bytes_per_weight
    assert weight_bytes < s.info().memory_used_bytes < weight_bytes + 64 * 1024
    wanted = WEIGHTS["table"][ids] @ WEIGHTS["matrix"] + WEIGHTS["bias"]
    assert_agree(model(ids), {"y": wanted}, tolerance)


@pytest.mark.parametrize("factor", [1e-6, 1e5])
@pytest.mark.parametrize("op", ["MatMul", "Conv"])
def test_a_scale_is_not_folded_into_weights_that_will_be_narrowed(s, path_of, op, factor):
    x, w = floats(3, 64), floats(64, 64)
    pixel = (1, 1) if op == "Conv" else ()
    inputs = {"x": x.reshape(3, 64, *pixel)}
    weights = {
        "w": w.T.reshape(64, 64, 1, 1) if op == "Conv" else w,
        "scale": np.full((64, *pixel), factor, np.float32),
    }
    path = path_of(
        model_of([node(op, "x w", "p"), node("Mul", "p scale")], inputs, weights=weights)
    )
    model = s.import_model(path, name="model", dtype="f16")
    wanted = (x @ w * np.float32(factor)).reshape(3, 64, *pixel)
    assert_agree(model(**inputs), {"y": wanted}, 2**-11)
