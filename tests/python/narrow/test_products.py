"""A product with narrow weights is the product with their values, and never expands them whole."""

import numpy as np
import pytest
from conformance.expectations import BOUNDS, FAST_BOUND, Close
from narrow.blocks import BLOCKS, SMALL, decoded, encoded
from wire import NUMPY_DTYPES, step

WEIGHTS = ("f16", "bf16", "f8e4m3fn", "f8e5m2", "f4e2m1fn", *BLOCKS, "i8")
ROWS = (1, 2, 3, 5, 8, 13, 33, 290)
MIB = 1 << 20


def weights_in(caller, dtype, values):
    """The inputs that stand for the values, and what those inputs mean."""
    if dtype == "i8":
        codes, scales = caller.fetch([step("quantize_rows", ["w", "s"], input="x")], {"x": values})
        return {"w": codes, "s": scales}, codes * scales[:, None].astype(float)
    tensor = encoded(caller, values, dtype)
    return {"w": tensor}, decoded(caller, tensor, "f64")


@pytest.mark.parametrize("dtype", WEIGHTS)
@pytest.mark.parametrize("precision", ["PRECISION_FULL", "PRECISION_FAST"])
def test_rows_times_transposed_weights(servers, dtype, precision):
    random, depth = np.random.default_rng(1), 1280 if dtype.endswith("k") else 1280 + 96
    inputs, w = weights_in(servers.first, dtype, random.standard_normal((101, depth), np.float32))
    bias = random.standard_normal(101, np.float32)
    fields = dict(a="x", b="w", bias="bias", transpose_b=True, precision=precision)
    steps = [step("matmul", "y", **fields, b_scales="s" if dtype == "i8" else None)]
    for rows, name in [*((rows, "f32") for rows in ROWS), (9, "f16"), (9, "bf16"), (9, "f64")]:
        x = random.standard_normal((rows, depth)).astype(NUMPY_DTYPES[name])
        wanted, given = x.astype(float) @ w.T + bias, inputs | {"x": x, "bias": bias}
        exact = Close(wanted, name, np.abs(x.astype(float)) @ np.abs(w.T) + np.abs(bias))
        fast = Close(wanted, name, bound=FAST_BOUND)
        answers = [caller.fetch(steps, given)[0] for caller in servers.by_name.values()]
        for got in answers:
            (fast if precision == "PRECISION_FAST" else exact).check(got)
        assert servers.single_threaded.fetch(steps, given)[0].tobytes() == answers[0].tobytes()


@pytest.mark.parametrize("dtype", WEIGHTS[:-1])
@pytest.mark.parametrize("precision", ["PRECISION_FULL", "PRECISION_FAST"])
def test_weights_in_other_views(callers, dtype, precision):
    random, first = np.random.default_rng(2), next(iter(callers))
    inputs, w = weights_in(first, dtype, random.standard_normal((3, 50, 768), np.float32))
    part = [dict(axis=0, step=-2), dict(axis=1, start=3, step=2), dict(axis=2, start=256)]
    sliced = step("slice", "w", input="w", ranges=part)
    bound = FAST_BOUND if precision == "PRECISION_FAST" else BOUNDS["f32"]
    for rows in (1, 7, 70):
        for views, matrix, transposed in [
            ([], w, False),
            ([step("transpose", "w", input="w")], w.mT, False),
            ([sliced], w[::-2, 3::2, 256:], False),
            ([sliced], w[::-2, 3::2, 256:].mT, True),
        ]:
            x = random.standard_normal((rows, matrix.shape[1]), np.float32)
            product = step("matmul", "y", a="x", b="w", transpose_b=transposed, precision=precision)
            for caller in callers:
                [got] = caller.fetch([*views, product], inputs | {"x": x})
                Close(x @ matrix, "f32", bound=bound).check(got)


@pytest.mark.parametrize("dtype", ["bf16", "q4_k", "q8_0"])
def test_fast_rows_of_nan_zero_or_tiny_values_keep_their_own_results(caller, dtype):
    x = np.ones((9, 256), np.float32)
    x[2, 100], x[5], x[6] = np.nan, 0, 2e-37
    steps = [step("matmul", "y", a="x", b="w", transpose_b=True, precision="PRECISION_FAST")]
    [y] = caller.fetch(steps, {"x": x, "w": encoded(caller, np.ones((7, 256), np.float32), dtype)})
    np.testing.assert_allclose(y, np.repeat(x.sum(axis=1, keepdims=True), 7, axis=1), rtol=1e-2)


@pytest.mark.parametrize("dtype", ["f16", "f4e2m1fn", SMALL[0], "q6_k"])
@pytest.mark.parametrize("rows", [1, 64])
def test_the_matrix_is_never_expanded(alone, dtype, rows):
    alone.run(
        [step("create", "w", dtype=dtype, shape=[8192, 4096], fill=1)], keep={"w": "shared/w"}
    )
    before = alone.server.memory("VmHWM")
    steps = [step("matmul", "y", a="x", b="shared/w", transpose_b=True)]
    [y] = alone.fetch(steps, {"x": np.ones((rows, 4096), np.float32)})
    np.testing.assert_allclose(y, 4096, rtol=1e-2)
    assert alone.server.memory("VmHWM") - before < 32 * MIB
