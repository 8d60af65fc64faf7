"""Products of codes and constant weights, which run on the CPU's integer kernel.

Without its optimiser, ONNX Runtime takes QDQ layers in floats, which never saturate.
Scales are powers of two, so that both sides are exact and must give the same codes, ties included.
"""

import numpy as np
import pytest
from onnx_models.graphs import model_of, node, single_node

pytestmark = pytest.mark.ci

CODES = [np.uint8, np.int8]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def codes(rng, dtype, *shape):
    limits = np.iinfo(dtype)
    return np.asarray(rng.integers(limits.min, limits.max + 1, shape), dtype)


def middle(dtype, shift):
    return np.asarray(128 * (dtype == np.uint8) + shift, dtype)


class Network:
    """Collects the nodes and the weights of a QDQ model."""

    def __init__(self, rng, dtype):
        self.rng, self.dtype = rng, dtype
        self.nodes, self.weights = [], {}

    def add(self, op, inputs, **attributes):
        name = f"value{len(self.nodes)}"
        self.nodes.append(node(op, inputs, name, **attributes))
        return name

    def constant(self, array):
        name = f"weight{len(self.weights)}"
        self.weights[name] = array
        return name

    def rounded(self, x, scale, shift):
        scale, zero = self.constant(np.float32(scale)), self.constant(middle(self.dtype, shift))
        quantised = self.add("QuantizeLinear", f"{x} {scale} {zero}")
        return self.add("DequantizeLinear", f"{quantised} {scale} {zero}")

    def filters(self, shape, axis=0, dtype=np.int8, shifts=0):
        scales = 2 ** self.rng.integers(-11, -8, shape[axis]).astype(np.float32)
        zeros = middle(dtype, self.rng.integers(-shifts, shifts + 1, shape[axis]))
        names = map(self.constant, [codes(self.rng, dtype, *shape), scales, zeros])
        return self.add("DequantizeLinear", " ".join(names), axis=axis)

    def bias(self, *shape):
        return self.constant(self.rng.integers(-16, 16, shape).astype(np.float32) / 16)

    def check(self, check_against_runtime, outputs, declared, *shapes):
        calls = [{"x": self.rng.standard_normal(shape, np.float32)} for shape in shapes]
        model = model_of(self.nodes, calls[0], outputs, self.weights, shapes={"x": declared})
        check_against_runtime(model, *calls, tolerance=0, optimised=False)


@pytest.mark.parametrize("dtype", CODES)
def test_residual_blocks(check_against_runtime, rng, dtype):
    net = Network(rng, dtype)

    def conv(x, shape, **attributes):
        return net.add("Conv", f"{x} {net.filters(shape)} {net.bias(shape[0])}", **attributes)

    x = net.rounded("x", 1 / 32, 5)
    stem = net.rounded(net.add("Relu", conv(x, (20, 3, 5, 5), pads=[2] * 4)), 1 / 32, -99)
    pooled = net.add("MaxPool", stem, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    pooled = net.rounded(pooled, 1 / 32, -99)
    inner = net.rounded(conv(pooled, (20, 20, 3, 3), pads=[1] * 4), 1 / 16, 7)
    first = net.rounded(net.add("Relu", net.add("Add", f"{pooled} {inner}")), 1 / 8, -3)
    limits = " ".join(net.constant(np.float32(limit)) for limit in (-1.3, 6))
    wide = conv(first, (70, 20, 3, 3), strides=[2, 2], pads=[1] * 4)
    wide = net.rounded(net.add("Clip", f"{wide} {limits}"), 1 / 16, -20)
    shortcut = net.rounded(conv(first, (70, 20, 1, 1), strides=[2, 2]), 1 / 32, 0)
    second = net.rounded(net.add("Add", f"{wide} {shortcut}"), 1 / 16, 1)
    shapes = [(2, 3, 13, 9), (1, 3, 20, 31)]
    net.check(check_against_runtime, [first, second], ["n", 3, "h", "w"], *shapes)


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize("weight_dtype", CODES)
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((17, 6, 2, 3), {"dilations": [2, 2], "pads": [0, 3, 2, 1]}),
        ((5, 6, 4), {"strides": [3], "pads": [2, 1]}),
        ((6, 3, 3, 3), {"group": 2}),
        ((4, 6, 3, 3), {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
    ],
)
def test_convolutions(check_against_runtime, rng, dtype, weight_dtype, shape, attributes):
    """The last two run in floats."""
    net = Network(rng, dtype)
    weights = net.filters(shape, dtype=weight_dtype, shifts=9)
    y = net.add("Conv", f"{net.rounded('x', 1 / 32, -11)} {weights}", **attributes)
    sides = len(shape) - 2
    shapes = [(n, 6, *[6 + n] * sides) for n in (1, 2)]
    net.check(check_against_runtime, [y], ["n", 6, *"hw"[:sides]], *shapes)


@pytest.mark.parametrize("dtype", CODES)
def test_matrix_products(check_against_runtime, rng, dtype):
    net = Network(rng, dtype)
    x = net.rounded("x", 1 / 32, 9)
    rows = net.filters((21, 37), shifts=5)
    by_row = net.filters((37, 21), axis=0)
    outputs = [
        net.add("MatMul", f"{x} {net.filters((37, 70), axis=1)}"),
        net.add("MatMul", f"{x} {net.add('Transpose', rows)}"),
        net.rounded(net.add("Gemm", f"{x} {rows} {net.bias(21)}", transB=1), 1 / 64, 2),
        net.add("Gemm", f"{x} {rows} {net.bias(1, 21)}", transB=1, alpha=0.5, beta=2.0),
        # These two need the weights as floats.
        net.add("MatMul", f"{x} {by_row}"),
        net.add("Transpose", rows),
    ]
    net.check(check_against_runtime, outputs, ["n", 37], (1, 37), (21, 37), (130, 37))


def test_a_result_that_is_read_twice_keeps_its_own_rounding(check_against_runtime, rng):
    net = Network(rng, np.uint8)
    x = net.rounded("x", 1 / 32, 0)
    sums = net.add("MatMul", f"{x} {net.filters((16, 16), axis=1)}")
    shared = net.rounded(net.add("MatMul", f"{x} {net.filters((16, 16), axis=1)}"), 1 / 64, 3)
    total = net.rounded(net.add("Add", f"{shared} {x}"), 1 / 16, 0)
    outputs = [sums, net.rounded(sums, 1 / 16, 1), shared, total]
    net.check(check_against_runtime, outputs, ["n", 16], (9, 16))


@pytest.mark.parametrize("dtype", CODES)
def test_joins_of_codes_with_the_same_and_other_scales(check_against_runtime, rng, dtype):
    net = Network(rng, dtype)
    x = net.rounded("x", 1 / 32, 4)
    convolved = net.rounded(net.add("Conv", f"{x} {net.filters((20, 6, 1, 1))}"), 1 / 64, -9)
    parts = [convolved, x, "x", net.bias(2, 1, 5, 7)]
    y = net.rounded(net.add("Concat", " ".join(parts), axis=1), 1 / 32, 4)
    net.check(check_against_runtime, [y], [2, 6, 5, 7], (2, 6, 5, 7))


@pytest.mark.parametrize("depth", [3, 4096, 40000])
@pytest.mark.parametrize("largest", [64, 128])
def test_the_largest_codes_do_not_saturate(s, path_of, depth, largest):
    x = np.full((7, depth), 255, np.uint8)
    w = np.tile(np.array([-largest, min(largest, 127)], np.int8), (depth, 8))
    model = single_node("MatMulInteger", {"x": x}, {"w": w})
    got = s.import_model(path_of(model), name="model")(x=x)["y"]
    np.testing.assert_array_equal(got, x.astype(np.int32) @ w.astype(np.int32), strict=True)
