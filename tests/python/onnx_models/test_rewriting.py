"""Models on which a shortcut that the importer takes could change the answer."""

import numpy as np
import pytest
import tenside as ts
from onnx_models.exports import floats
from onnx_models.graphs import model_of, node, single_node

pytestmark = pytest.mark.ci

SWAP_HEADS = [0, 2, 1, 3]
ATTENTION = ["MatMul", "q k", "s"], ["Softmax", "s", "p"], ["MatMul", "p v", "o"]


def test_a_convolution_keeps_its_weights_if_a_branch_counts_its_results(check_against_runtime):
    def branch(*nodes):
        return model_of(nodes, {}, nodes[-2].output[:] + nodes[-1].output[:]).graph

    then = branch(
        node("Conv", "x w", "convolved"),
        node("NonZero", "convolved", "places"),
        node("Mul", "convolved scale", "scaled"),
        node("Shape", "places", "counted"),
    )
    otherwise = branch(node("Neg", "x", "negated"), node("Shape", "x", "rest", start=2))
    inputs = {"x": floats(1, 2, 3, 3), "c": np.array(True)}
    weights = {"w": floats(2, 2, 1, 1), "scale": floats(2, 1, 1)}
    chosen = node("If", "c", "y z", then_branch=then, else_branch=otherwise)
    check_against_runtime(model_of([chosen], inputs, ["y", "z"], weights), inputs)


def test_joined_heads_use_no_size_that_only_a_later_node_computes(check_against_runtime):
    nodes = [
        node("Transpose", "a", "q", perm=SWAP_HEADS),
        node("Transpose", "b", "k", perm=[0, 2, 3, 1]),
        node("Transpose", "b", "v", perm=SWAP_HEADS),
        *(node(*step) for step in ATTENTION),
        node("Transpose", "o", "y", perm=SWAP_HEADS),
        node("Shape", "b", "last", start=2),
        node("ReduceProd", "last", "z"),
    ]
    inputs = {"a": floats(1, 3, 2, 4), "b": floats(1, 5, 2, 4)}
    shapes = {"b": [1, 5, "heads", 4]}
    check_against_runtime(model_of(nodes, inputs, ["y", "z"], shapes=shapes), inputs)


def test_attention_broadcasts_heads_whose_number_varies(check_against_runtime):
    calls = [
        {"q": floats(q, 3, 4), "k": floats(k, 4, 5), "v": floats(v, 5, 4)}
        for q, k, v in [(2, 2, 2), (1, 2, 2), (2, 1, 2), (2, 2, 1), (1, 1, 2)]
    ]
    shapes = {name: [name, *x.shape[1:]] for name, x in calls[0].items()}
    nodes = [node(*step) for step in ATTENTION]
    check_against_runtime(model_of(nodes, calls[0], ["o"], shapes=shapes), *calls)


def test_squeeze_checks_its_rank_even_if_only_its_shape_is_used(check_against_runtime):
    inputs = {"x": floats(2, 1, 3)}
    nodes = [node("Squeeze", "x", "squeezed"), node("Shape", "squeezed")]
    model = check_against_runtime(model_of(nodes, inputs, shapes={"x": ["n", 1, 3]}), inputs)
    with pytest.raises(ts.InvalidArgument, match="Squeeze"):
        model(x=floats(1, 1, 3))


def test_pad_cannot_remove_more_than_there_is(s, path_of):
    model = single_node("Pad", {"x": floats(3)}, {"pads": np.array([-2, -2])})
    with pytest.raises(ts.InvalidArgument, match="negative length"):
        s.import_model(path_of(model))


def test_sizes_that_broadcast_to_too_many_elements_are_refused(s, path_of):
    from onnx.numpy_helper import from_array

    nodes = [
        node("Shape", "x", "sizes"),
        node("ConstantOfShape", "tall", "numbers", value=from_array(np.array([1]))),
        node("ConstantOfShape", "wide", "flags", value=from_array(np.array([True]))),
        node("Where", "flags numbers sizes"),
    ]
    weights = {"tall": np.array([2**40, 1, 0]), "wide": np.array([1, 2**40, 0])}
    model = model_of(nodes, {"x": floats(2)}, weights=weights, shapes={"x": ["n"]})
    with pytest.raises(ts.InvalidArgument, match="too many elements"):
        s.import_model(path_of(model))
