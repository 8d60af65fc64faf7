"""Weights that the importer packs, and the channels-last tensors that their convolutions give."""

import numpy as np
import pytest
import tenside as ts
from onnx_models.exports import floats
from onnx_models.graphs import model_of, node, single_node

pytestmark = pytest.mark.ci

ANY_PICTURES = ["n", None, "h", "w"]


@pytest.mark.parametrize(
    ("channels", "weight", "attributes"),
    [
        (3, (20, 3, 7, 7), {"strides": [2, 2], "pads": [3, 3, 2, 1]}),
        (3, (16, 3, 4, 4), {"strides": [4, 4]}),
        (24, (40, 24, 1, 1), {"strides": [2, 1]}),
        (48, (35, 48, 3, 3), {"pads": [1] * 4}),
        (12, (34, 6, 3, 2), {"group": 2, "dilations": [2, 3], "pads": [2, 0, 1, 5]}),
        (40, (40, 1, 5, 5), {"group": 40, "strides": [2, 2], "pads": [2] * 4}),
        (16, (32, 1, 3, 3), {"group": 16, "pads": [1] * 4}),
        (4, (4, 1, 3, 3), {"group": 4}),
    ],
)
def test_a_convolution_agrees_with_onnx_runtime(
    check_against_runtime, channels, weight, attributes
):
    calls = [
        {"x": floats(batch, channels, *sides)} for batch, sides in [(1, (9, 30)), (3, (17, 8))]
    ]
    weights = {"w": floats(*weight), "b": floats(weight[0])}
    model = single_node("Conv", calls[0], weights, shapes={"x": ANY_PICTURES}, **attributes)
    check_against_runtime(model, *calls)


@pytest.mark.parametrize("shape", [(40,), (0, 40), (1, 40), (7, 40), (2, 3, 5, 40)])
@pytest.mark.parametrize("columns", [8, 33, 130])
def test_a_product_agrees_with_onnx_runtime(check_against_runtime, shape, columns):
    inputs = {"x": floats(*shape)}
    weights = {"w": floats(40, columns), "b": floats(columns), "scale": floats(columns) + 2}
    nodes = [node("MatMul", "x w", "p"), node("Add", "p b", "q"), node("Mul", "scale q")]
    check_against_runtime(model_of(nodes, inputs, weights=weights), inputs)


@pytest.mark.parametrize("bias", [(), (1, 24), (5, 1), (5, 24)])
def test_a_gemm_takes_any_bias_and_transposed_operands(check_against_runtime, bias):
    inputs = {"x": floats(40, 5)}
    weights = {"w": floats(24, 40), "b": floats(1, *bias)[0]}
    check_against_runtime(single_node("Gemm", inputs, weights, transA=1, transB=1), inputs)


# Each makes the nodes that turn the convolution's result `c` into `y`.
READERS = {
    "Flatten": lambda: [node("Flatten", "c")],
    "Softmax": lambda: [node("Softmax", "c", axis=1)],
    "Add": lambda: [node("Add", "c x")],
    "Where": lambda: [node("Greater", "c x", "m"), node("Where", "m c x")],
    "Transpose": lambda: [node("Transpose", "c", "t", perm=[0, 3, 1, 2]), node("Relu", "t")],
    "ArgMax": lambda: [node("ArgMax", "c", axis=1)],
    "NonZero": lambda: [node("Relu", "c", "r"), node("NonZero", "r")],
    "GatherElements": lambda: [*signs_as_indices(), node("GatherElements", "x i", axis=2)],
    "Gather": lambda: [*signs_as_indices(), node("Gather", "b i")],
    "Trilu": lambda: [node("Trilu", "c")],
    "InstanceNormalization": lambda: [node("InstanceNormalization", "c b b")],
    "DepthToSpace": lambda: [node("DepthToSpace", "c", blocksize=2)],
    "Concat": lambda: [node("Concat", "c x", axis=1)],
    "MatMul": lambda: [node("MatMul", "c x")],
}


def signs_as_indices():
    return [node("Sign", "c", "s"), node("Cast", "s", "i", to=7)]


@pytest.mark.parametrize("reader", READERS)
def test_any_op_can_read_what_a_convolution_gives(check_against_runtime, reader):
    after = READERS[reader]()
    inputs = {"x": floats(2, 16, 5, 5)}
    weights = {"w": floats(16, 16, 1, 1), "b": floats(16)}
    model = model_of([node("Conv", "x w b", "c"), *after], inputs, weights=weights)
    check_against_runtime(model, inputs, optimised=False)


def test_a_models_result_is_contiguous_for_the_program_that_calls_it(s, path_of):
    x, w = floats(1, 3, 4, 5), floats(16, 3, 1, 1)
    model = s.import_model(path_of(single_node("Conv", {"x": x}, {"w": w})), name="model")
    as_bytes = s.program(lambda x: ts.bitcast(model(x)["y"] + 0, "u8"))
    np.testing.assert_array_equal(as_bytes(x).view(np.float32), model(x)["y"])


def test_a_row_gets_the_same_bits_in_any_batch(s, path_of):
    x = floats(70, 700)
    single = single_node("MatMul", {"x": x}, {"w": floats(700, 90)}, shapes={"x": ["n", 700]})
    model = s.import_model(path_of(single), name="model")
    together = model(x)["y"]
    for rows in 1, 2, 17:
        np.testing.assert_array_equal(model(x[:rows])["y"], together[:rows])


def test_subnormal_weights_count_as_zero_and_no_others_do(s, path_of):
    smallest = np.finfo(np.float32).smallest_normal
    w = np.float32([[smallest, -smallest, smallest / 2, -smallest / 2, np.nan, np.inf, 1, 0]])
    x = np.float32([[2**100]])
    model = s.import_model(path_of(single_node("MatMul", {"x": x}, {"w": w})), name="model")
    wanted = [2**-26, -(2**-26), 0, 0, np.nan, np.inf, 2**100, 0]
    np.testing.assert_array_equal(model(x)["y"][0], np.float32(wanted))
