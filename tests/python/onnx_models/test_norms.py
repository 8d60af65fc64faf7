"""Normalisations agree with ONNX Runtime at two sizes."""

import numpy as np
import pytest
from onnx_models.draws import Draws, varying
from onnx_models.graphs import single_node

pytestmark = pytest.mark.ci


@pytest.mark.parametrize("training_mode", [0, 1])
@pytest.mark.parametrize("rank", [1, 3])
def test_batch_norm(check_against_runtime, rank, training_mode):
    draw = Draws(rank)
    calls = draw.images(3, rank)
    stored = {name: draw.floats(3) for name in ["scale", "bias", "mean"]}
    stored["variance"] = draw.floats(3) ** 2
    outputs = ("y", "new_mean", "new_variance") if training_mode else ("y",)
    attributes = dict(epsilon=0.1, momentum=0.7, training_mode=training_mode)
    shapes = varying(3, rank)
    model = single_node("BatchNormalization", calls[0], stored, outputs, 15, shapes, **attributes)
    check_against_runtime(model, *calls)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    "op, attributes",
    [
        ("InstanceNormalization", {}),
        *(("GroupNormalization", {"num_groups": n}) for n in (1, 2, 6)),
    ],
)
def test_instance_and_group_norm(check_against_runtime, op, attributes, rank):
    draw = Draws(rank)
    calls = draw.images(6, rank)
    stored = {"scale": draw.floats(6), "bias": draw.floats(6)}
    model = single_node(op, calls[0], stored, shapes=varying(6, rank), epsilon=0.1, **attributes)
    check_against_runtime(model, *calls)


@pytest.mark.parametrize("op", ["LayerNormalization", "RMSNormalization"])
@pytest.mark.parametrize(
    "axis, shape", [(-1, [5]), (1, [3, 5]), (-2, [5]), (2, [1, 1, 5]), (-1, [1, 3, 5])]
)
def test_norms_of_rows(check_against_runtime, op, axis, shape):
    draw = Draws(0)
    calls = [{"x": draw.floats(batch, 3, 5) + 2} for batch in (1, 4)]
    stored = {"scale": draw.floats(*shape)}
    outputs = ("y",)
    if op == "LayerNormalization":
        stored["bias"] = draw.floats(*shape)
        outputs = ("y", "mean", "inverse")
    model = single_node(op, calls[0], stored, outputs, 23, {"x": ["batch", 3, 5]}, axis=axis)
    check_against_runtime(model, *calls)


@pytest.mark.parametrize(
    "op, attributes",
    [
        ("LpNormalization", dict(p=1, axis=1)),
        ("LpNormalization", {}),
        ("MeanVarianceNormalization", {}),
        ("MeanVarianceNormalization", dict(axes=[1, 2])),
        ("LRN", dict(size=3, alpha=0.5, beta=0.6, bias=2.0)),
        ("LRN", dict(size=7)),
    ],
)
def test_norms_without_weights(check_against_runtime, op, attributes):
    calls = Draws(0).images(5, 2)
    # ONNX Runtime divides by a variance of zero, where ONNX adds an epsilon.
    if op != "MeanVarianceNormalization":
        calls.append({"x": np.zeros((1, 5, 2, 2), np.float32)})
    check_against_runtime(single_node(op, calls[0], shapes=varying(5, 2), **attributes), *calls)
