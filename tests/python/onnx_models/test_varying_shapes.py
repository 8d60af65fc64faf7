"""The basic ops on lengths that are not known at import, which ONNX's node cases never have."""

import numpy as np
import pytest
import tenside as ts
from onnx_models.exports import floats
from onnx_models.graphs import model_of, node

pytestmark = pytest.mark.ci

SHAPES = [(2, 6, 4), (1, 2, 8), (5, 4, 2)]
INT64_MAX = np.iinfo(np.int64).max
CONSTANTS = {
    "zero": np.array(0),
    "one": np.array(1),
    "two": np.array(2),
    "seven": np.array(7),
    "first": np.array([0]),
    "second": np.array([1]),
    "last": np.array([-1]),
    "back": np.array([-2]),
    "far_back": np.array([-100]),
    "end": np.array([INT64_MAX]),
    "start": np.array([-INT64_MAX]),
    "keep_and_rest": np.array([0, -1]),
    "ones": np.array([1, 1, 1]),
    "rest_in_middle": np.array([1, -1, 1]),
    "widths": np.array([0, -1, 1, 1, 2, -1]),
    "half": np.array(0.5, np.float32),
}


def steps(text):
    """Each line is like `y = Op a b`, or a pair of such a line and its attributes."""
    nodes = []
    for line in text:
        line, attributes = line if isinstance(line, tuple) else (line, {})
        outputs, call = line.split(" = ")
        op, _, inputs = call.partition(" ")
        nodes.append(node(op, inputs, outputs, **attributes))
    return nodes


SHAPE = ["shape = Shape x", "n = Gather shape one"]
CASES = {
    "reshape keeps a length": ["y = Reshape x keep_and_rest"],
    "a computed 0 keeps a length": [
        *SHAPE,
        "m = Div n seven",
        "v = Unsqueeze m first",
        ("target = Concat v last", {"axis": 0}),
        "y = Reshape x target",
    ],
    "a negative quotient of sizes is truncated": [*SHAPE, "m = Sub one n", "y = Div m two"],
    "a remainder of sizes": [*SHAPE, "m = Sub one n", "y = Mod m seven"],
    "expand as PyTorch writes it": [
        *SHAPE,
        "wanted = Mul shape rest_in_middle",
        "is_rest = Less wanted zero",
        "target = Where is_rest ones wanted",
        "row = ReduceMax x first",
        "y = Expand row target",
    ],
    "a size that goes through floats": [
        *SHAPE,
        ("f = Cast n", {"to": 1}),
        "g = Mul f half",
        ("k = Cast g", {"to": 7}),
        "v = Unsqueeze k first",
        "y = Slice x first v second",
    ],
    "a range of sizes": [*SHAPE, "m = Neg two", "y = Range n zero m"],
    "a slice that goes backwards": ["y = Slice x end start second back"],
    "a slice backwards from before the start": ["y = Slice x far_back start second last"],
    "split into unequal parts": [("a y = Split x", {"axis": 1, "num_outputs": 2})],
    "pad and crop": ["y = Pad x widths half"],
    "tile by sizes": [*SHAPE, "y = Tile x shape"],
    "a product of sizes": [*SHAPE, "y = ReduceProd shape"],
    "the least of none": [
        "none = Slice x first first second",
        "y = ReduceMin none second",
    ],
    "flatten": [("y = Flatten x", {"axis": 2})],
    "the last index": ["y = Gather x last"],
    "the last largest": [("y = ArgMax x", {"axis": 1, "select_last_index": 1})],
    "running sums backwards": [("y = CumSum x one", {"exclusive": 1, "reverse": 1})],
    "a triangle": [*SHAPE, "k = Sub n seven", "y = Trilu x k"],
    "einsum": [("y = Einsum x x", {"equation": "...ij,...kj->...ki"})],
    "gather by coordinates": [
        "mask = Greater x half",
        "found = NonZero mask",
        "places = Transpose found",
        "y = GatherND x places",
    ],
    "scatter by coordinates": [
        "mask = Greater x half",
        "found = NonZero mask",
        "places = Transpose found",
        "picked = GatherND x places",
        ("y = ScatterND x places picked", {"reduction": "mul"}),
    ],
    "the best half": [
        *SHAPE,
        "k = Div n two",
        "v = Unsqueeze k first",
        ("a y = TopK x v", {"axis": 1}),
    ],
}


def model_with(lines):
    inputs, shapes = {"x": floats(*SHAPES[0])}, {"x": ["a", "b", "c"]}
    return model_of(steps(lines), inputs, weights=CONSTANTS, shapes=shapes)


@pytest.mark.parametrize("name", CASES)
def test_a_model_agrees_with_onnx_runtime_at_each_shape(check_against_runtime, name):
    check_against_runtime(model_with(CASES[name]), *({"x": floats(*shape)} for shape in SHAPES))


def test_a_run_fails_where_a_squeeze_of_all_axes_would_change_the_rank(s, path_of):
    model = s.import_model(path_of(model_with(["y = Squeeze x"])), name="model")
    assert model(floats(2, 3, 4))["y"].shape == (2, 3, 4)
    with pytest.raises(ts.InvalidArgument, match="Squeeze"):
        model(floats(2, 1, 4))
