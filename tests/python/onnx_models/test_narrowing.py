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
