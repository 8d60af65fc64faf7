"""Quantised ops, and what ONNX Runtime's quantiser writes, against ONNX Runtime.

Without VNNI, its products of u8 and i8 saturate unless the weights have only seven bits. So signed
weights here have seven, except where the reference is NumPy.
"""

import numpy as np
import pytest
from onnx_models.graphs import model_of, node, runtime_answer, runtime_session, single_node

pytestmark = pytest.mark.ci

MICROSOFT = {"domain": "com.microsoft"}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def codes(rng, dtype, *shape):
    low, high = (0, 256) if dtype == np.uint8 else (-64, 64)
    return np.asarray(rng.integers(low, high, shape), dtype)


def floats(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def scales(rng, *shape):
    return np.asarray(rng.uniform(0.01, 0.03, shape), np.float32)


def four_bit(array):
    import ml_dtypes

    return array.astype(ml_dtypes.uint4 if array.dtype == np.uint8 else ml_dtypes.int4)


@pytest.fixture
def check_codes(s, path_of):
    """ONNX Runtime rounds its floats in another order, which can move a code that is near a tie."""

    def check(model, inputs):
        path = path_of(model)
        got = np.asarray(s.import_model(path, name="model")(**inputs)["y"])
        wanted = runtime_answer(runtime_session(path), inputs)["y"]
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        assert len(np.unique(wanted)) > 4
        distances = np.abs(got.astype(int) - wanted)
        assert distances.max() <= 1
        assert distances.mean() <= 0.01

    return check


@pytest.mark.parametrize("depth", [512, 513, 5000, 40000, "depth"])
@pytest.mark.parametrize(("dtype", "zero_point"), [(np.int8, 0), (np.int8, 127), (np.uint8, 255)])
def test_sums_of_the_largest_codes_are_exact(s, path_of, rng, depth, dtype, zero_point):
    length = 3000 if depth == "depth" else depth
    x = rng.integers(250, 256, (3, length), np.uint8)
    w = (np.iinfo(dtype).min + rng.integers(0, 4, (length, 5))).astype(dtype)
    wanted = (x.astype(np.int64) @ (w.astype(np.int64) - zero_point)).astype(np.int32)
    zero_points = {"x_zero": np.uint8(0), "w_zero": dtype(zero_point)}

    inputs = {"x": x, "w": w}
    shapes = {"x": ["rows", depth], "w": [depth, 5]}
    model = single_node("MatMulInteger", inputs, zero_points, shapes=shapes)
    got = s.import_model(path_of(model), name="model")(**inputs)["y"]
    np.testing.assert_array_equal(got, wanted, strict=True)

    inputs = {"x": x[:, :, None], "w": w.T[:, :, None].copy()}
    shapes = {"x": ["rows", depth, 1], "w": [5, depth, 1]}
    model = single_node("ConvInteger", inputs, zero_points, shapes=shapes)
    got = s.import_model(path_of(model), name="model")(**inputs)["y"]
    np.testing.assert_array_equal(got, wanted[:, :, None], strict=True)


@pytest.mark.parametrize(
    ("left", "right", "left_zero", "right_zero"),
    [
        ((4, 7), (7, 4), (4,), (4,)),
        ((2, 4, 7), (2, 7, 3), (2, 4, 1), (2, 1, 3)),
        ((7,), (7, 3), (1,), (3,)),
        ((2, 4, 7), (7,), (), (1,)),
        ((0, 7), (7, 3), (), ()),
    ],
)
def test_zero_points_by_row_and_column(s, path_of, rng, left, right, left_zero, right_zero):
    x, x_zero = codes(rng, np.int8, *left), codes(rng, np.int8, *left_zero)
    w, w_zero = codes(rng, np.uint8, *right), codes(rng, np.uint8, *right_zero)
    model = single_node("MatMulInteger", {"x": x}, {"w": w, "x_zero": x_zero, "w_zero": w_zero})
    got = s.import_model(path_of(model), name="model")(x=x)["y"]
    of_rows = x_zero[:, None] if x_zero.ndim == 1 and x.ndim > 1 else x_zero
    wanted = (x.astype(np.int32) - of_rows) @ (w.astype(np.int32) - w_zero)
    np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize(
    ("weight", "attributes"),
    [
        ((4, 150, 3, 3), {"pads": [1, 2, 0, 1], "strides": [2, 1]}),
        ((6, 70, 3, 3), {"group": 2, "auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ((8, 1, 3, 3), {"group": 8, "pads": [1, 1, 1, 1]}),
        ((4, 100, 11), {"dilations": [2], "pads": [10, 10]}),
        ((2, 30, 3, 3, 3), {"pads": [1] * 6}),
    ],
)
def test_integer_convolutions(check_against_runtime, check_codes, rng, weight, attributes):
    channels = weight[1] * attributes.get("group", 1)
    sides = len(weight) - 2
    calls = [{"x": codes(rng, np.uint8, n, channels, *[4 + n] * sides)} for n in (2, 3)]
    attributes = {"shapes": {"x": ["n", channels, *"dhw"[:sides]]}, **attributes}
    w = codes(rng, np.uint8, *weight)
    weights = {"w": w, "x_zero": np.uint8(120), "w_zero": np.uint8(131)}
    check_against_runtime(single_node("ConvInteger", calls[0], weights, **attributes), *calls)

    weights = {
        "x_scale": scales(rng),
        "x_zero": np.uint8(120),
        "w": w,
        "w_scale": scales(rng, len(w)),
        "w_zero": np.full(len(w), 131, np.uint8),
        "y_scale": np.float32(0.05 * w[0].size ** 0.5),
        "y_zero": np.uint8(128),
        "bias": rng.integers(-5000, 5000, len(w), np.int32),
    }
    check_codes(single_node("QLinearConv", calls[0], weights, **attributes), calls[1])


def test_dynamic_quantisation(check_against_runtime, rng):
    calls = [{"x": floats(rng, n, 33) + shift} for n, shift in [(5, 0), (2, 9), (3, -9), (0, 0)]]
    outputs = ["y", "scale", "zero_point"]
    model = single_node("DynamicQuantizeLinear", calls[0], outputs=outputs, shapes={"x": ["n", 33]})
    check_against_runtime(model, *calls, tolerance=0)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(("axis", "scale_shape"), [(0, (2, 40)), (1, (20, 3))])
def test_four_bit_blocks_with_a_partial_one(check_against_runtime, rng, dtype, axis, scale_shape):
    blocks = {"axis": axis, "block_size": 16}
    nodes = [
        node("QuantizeLinear", "x scale zero", "q", **blocks),
        node("DequantizeLinear", "q scale zero", "y", **blocks),
        node("DequantizeLinear", "w scale zero", "z", **blocks),
    ]
    weights = {
        "scale": scales(rng, *scale_shape) * 10,
        "zero": four_bit(rng.integers(0, 8, scale_shape).astype(dtype)),
        "w": four_bit(rng.integers(0, 16, (20, 40)).astype(dtype)),
    }
    inputs = {"x": floats(rng, 20, 40)}
    check_against_runtime(model_of(nodes, inputs, "yz", weights), inputs, tolerance=0)


def quantisation(name, dtype, scale, zero_point=None):
    zero_point = {np.uint8: 121, np.int8: -5}[dtype] if zero_point is None else zero_point
    return {f"{name}_scale": np.float32(scale), f"{name}_zero": dtype(zero_point)}


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    ("op", "y_scale", "attributes"),
    [
        ("QLinearSigmoid", 0.0071, {}),
        ("QLinearLeakyRelu", 0.0171, {"alpha": 0.2}),
        ("QLinearSoftmax", 1 / 256, {"axis": 1, "opset": 13}),
        ("QLinearSoftmax", 1 / 256, {"axis": 2, "opset": 12}),
        ("QLinearAveragePool", 0.0171, {"kernel_shape": [3, 3], "pads": [1] * 4}),
        ("QLinearAveragePool", 0.0171, {"kernel_shape": [2, 3], "channels_last": 1}),
        ("QLinearGlobalAveragePool", 0.0071, {}),
        ("QLinearGlobalAveragePool", 0.0071, {"channels_last": 1}),
    ],
)
def test_qlinear_functions(check_codes, rng, dtype, op, y_scale, attributes):
    inputs = {"x": codes(rng, dtype, 4, 8, 5, 6)}
    lowest = np.iinfo(dtype).min if op == "QLinearSoftmax" else None
    weights = quantisation("x", dtype, 0.0313) | quantisation("y", dtype, y_scale, lowest)
    only = node(op, " ".join(["x", *weights]), **attributes, **MICROSOFT)
    check_codes(model_of([only], inputs, weights=weights), inputs)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    ("op", "order", "attributes"),
    [
        ("QLinearAdd", "{a} {b} {y}", {}),
        ("QLinearMul", "{a} {b} {y}", {}),
        ("QLinearConcat", "{y} {a} {b}", {"axis": -2}),
        ("QLinearWhere", "condition {a} {b} {y}", {}),
    ],
)
def test_qlinear_pairs(check_codes, rng, dtype, op, order, attributes):
    inputs = {"a": codes(rng, dtype, 3, 9, 20), "b": codes(rng, dtype, 3, 1, 20)}
    weights = {"condition": rng.random((9, 1)) < 0.5}
    for name, scale in [("a", 0.0313), ("b", 0.0171), ("y", 0.0437)]:
        weights |= quantisation(name, dtype, scale)
    names = order.format(a="a a_scale a_zero", b="b b_scale b_zero", y="y_scale y_zero")
    only = node(op, names, **attributes, **MICROSOFT)
    check_codes(model_of([only], inputs, weights=weights), inputs)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("each", [(), (12,)], ids=["per tensor", "per column"])
def test_products_with_float_results(check_against_runtime, check_codes, rng, dtype, each):
    inputs = {"x": floats(rng, 2, 5, 600), "q": codes(rng, np.uint8, 9, 600)}
    weights = {
        **quantisation("q", np.uint8, 0.02),
        **quantisation("y", np.uint8, 0.5),
        "w": codes(rng, dtype, 600, 12),
        "w_scale": scales(rng, *each),
        "w_zero": np.full(each, 3 if dtype == np.int8 else 125, dtype),
        "bias": floats(rng, 12),
        "c": rng.integers(-5000, 5000, 12, np.int32),
    }
    weights["rows"] = weights["w"].T.copy()
    gemm = "q q_scale q_zero rows w_scale w_zero c"
    nodes = [
        node("DynamicQuantizeMatMul", "x w w_scale w_zero bias", "d", **MICROSOFT),
        node("MatMulIntegerToFloat", "q w q_scale w_scale q_zero w_zero bias", "m", **MICROSOFT),
        node("QGemm", gemm, "g", transB=1, alpha=0.5, **MICROSOFT),
    ]
    check_against_runtime(model_of(nodes, inputs, "dmg", weights), inputs, tolerance=1e-6)
    quantised = node("QGemm", f"{gemm} y_scale y_zero", transB=1, **MICROSOFT)
    check_codes(model_of([quantised], inputs, weights=weights), inputs)


def pack(array, bits):
    """Packs the last axis into bytes, low bits first."""
    count = 8 // bits
    padded = np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % count)])
    return sum(padded[..., nth::count] << nth * bits for nth in range(count)).astype(np.uint8)


@pytest.mark.parametrize(
    ("bits", "depth", "block", "scale_dtype", "zero_points"),
    [
        (4, 128, 32, np.float16, None),
        (4, 160, 64, np.float16, None),
        (4, 96, 32, np.float16, "packed"),
        (8, 128, 64, np.float16, None),
        (2, 128, 32, np.float16, None),
        (8, 96, 32, np.float16, "packed"),
        (4, 100, 16, np.float32, "packed"),
        (4, 96, 32, np.float32, "floats"),
        (4, 128, 32, np.float32, None),
    ],
)
def test_matmul_n_bits(check_against_runtime, rng, bits, depth, block, scale_dtype, zero_points):
    """The first five fit `q4_0` or `q8_0`, and the others are dequantised."""
    blocks = -(-depth // block)
    weights = {
        "w": pack(rng.integers(0, 2**bits, (10, blocks, block)), bits),
        "scales": scales(rng, 10 * blocks).astype(scale_dtype).astype(np.float32),
        "bias": floats(rng, 10),
    }
    if zero_points == "packed":
        weights["zero"] = pack(rng.integers(0, 2**bits, (10, blocks)), bits)
    elif zero_points == "floats":
        weights["zero"] = floats(rng, 10, blocks) + 8
    names = f"x w scales {'zero' if zero_points else '_'} _ bias"
    only = node("MatMulNBits", names, K=depth, N=10, bits=bits, block_size=block, **MICROSOFT)
    calls = [{"x": floats(rng, 2, rows, depth)} for rows in (1, 9)]
    model = model_of([only], calls[0], weights=weights, shapes={"x": [2, "rows", depth]})
    check_against_runtime(model, *calls, tolerance=1e-5)


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("storage", [np.uint8, np.int8, 4, 8])
def test_gather_block_quantized(check_against_runtime, rng, storage, has_zero_points):
    bits = 8 if storage == 8 else 4

    def stored(*shape):
        numbers = rng.integers(0, 2**bits, shape)
        return pack(numbers, bits) if storage == bits else four_bit(numbers.astype(storage))

    weights = {"table": stored(7, 48), "scales": scales(rng, 7, 3), "zero": stored(7, 3)}
    names = "table ids scales" + " zero" * has_zero_points
    only = node("GatherBlockQuantized", names, bits=bits, block_size=16, **MICROSOFT)
    calls = [{"ids": np.array([[0, 6, -1], [3, 3, -7]])}, {"ids": np.array([[7, 2, -8]])}]
    model = model_of([only], calls[0], weights=weights, shapes={"ids": ["n", 3]})
    check_against_runtime(model, *calls, tolerance=1e-6)


def small_network(rng, inputs):
    nodes = [
        node("Conv", "x w1 b1", "c1", pads=[1] * 4),
        node("LeakyRelu", "c1", "r1"),
        node("Conv", "r1 w2", "c2", pads=[1] * 4, group=8),
        node("Sigmoid", "c2", "gate"),
        node("Mul", "r1 gate", "gated"),
        node("Add", "gated r1", "sum"),
        node("Concat", "sum c2", "both", axis=1),
        node("MaxPool", "both", "largest", kernel_shape=[2, 2]),
        node("AveragePool", "largest", "mean", kernel_shape=[3, 3]),
        node("GlobalAveragePool", "mean", "pooled"),
        node("Flatten", "pooled", "flat"),
        node("Gemm", "flat w3 b3", "hidden", transB=1),
        node("MatMul", "hidden w4", "logits"),
        node("Softmax", "logits"),
    ]
    shapes = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (8, 1, 3, 3), "w3": (12, 16), "b3": (12,)}
    weights = {name: floats(rng, *shape) / 3 for name, shape in (shapes | {"w4": (12, 9)}).items()}
    return model_of(nodes, inputs, ["y", "logits"], weights, 19, {"x": ["n", 3, "h", "w"]})


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_what_the_quantiser_writes(check_against_runtime, tmp_path, rng, form, per_channel):
    import onnx
    from onnxruntime import quantization

    calls = [{"x": floats(rng, 4, 3, 8, 8)}, {"x": floats(rng, 3, 3, 6, 11)}]
    source, path = tmp_path / "float.onnx", tmp_path / "quantised.onnx"
    onnx.save(small_network(rng, calls[0]), source)
    options = {"per_channel": per_channel, "reduce_range": True}
    if form == "dynamic":
        weight_type = quantization.QuantType.QUInt8
        quantization.quantize_dynamic(source, path, weight_type=weight_type, **options)
    else:

        class Samples(quantization.CalibrationDataReader):
            remaining = iter(calls)

            def get_next(self):
                return next(self.remaining, None)

        options["quant_format"] = quantization.QuantFormat[form]
        options["activation_type"] = quantization.QuantType.QUInt8
        quantization.quantize_static(source, path, Samples(), **options)
    mark = {"dynamic": "ConvInteger", "QDQ": "DequantizeLinear", "QOperator": "QLinearAdd"}[form]
    assert mark in {own.op_type for own in onnx.load(path).graph.node}
    # Pooling averages away the few codes that rounding moves, so the results have the same codes.
    check_against_runtime(path, *calls, optimised=False)
