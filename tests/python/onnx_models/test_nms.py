"""Non-maximum suppression keeps the boxes that ONNX Runtime and torchvision keep."""

import numpy as np
import pytest
import tenside as ts
from onnx_models.graphs import single_node

pytestmark = pytest.mark.ci

SHAPES = {"boxes": ["batch", "count", 4], "scores": ["batch", "classes", "count"]}
SETTINGS = {"most": np.array([12]), "iou": np.float32([0.3]), "least": np.float32([0.4])}


def scene(batch, classes, count):
    rng = np.random.default_rng(count)
    boxes = rng.random((batch, count, 4), np.float32)
    return {"boxes": boxes, "scores": rng.random((batch, classes, count), np.float32)}


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("given", range(4))
@pytest.mark.parametrize("is_stored", [False, True])
def test_non_max_suppression(check_against_runtime, centred, given, is_stored):
    settings = dict(list(SETTINGS.items())[:given])
    stored, passed = (settings, {}) if is_stored else ({}, settings)
    calls = [scene(*sizes) | passed for sizes in [(2, 3, 300), (1, 1, 5), (1, 2, 0)]]
    options = dict(shapes=SHAPES, center_point_box=centred)
    check_against_runtime(single_node("NonMaxSuppression", calls[0], stored, **options), *calls)


def test_nms_keeps_what_torchvision_keeps(s):
    import torch
    import torchvision

    [boxes] = scene(1, 1, 3000)["boxes"]
    boxes[:, 2:] = boxes[:, :2] + boxes[:, 2:] / 4
    # torchvision leaves the order of equal scores open, so these all differ.
    scores = np.float32(np.random.default_rng(1).permutation(3000))
    classes = np.arange(3000) % 5
    tensors = [torch.from_numpy(array) for array in (boxes, scores, classes)]
    plain = ts.nms(s.upload(boxes), scores, 0.3)
    assert plain.numpy().tolist() == torchvision.ops.nms(*tensors[:2], 0.3).tolist()
    by_class = ts.nms(s.upload(boxes), scores, 0.3, classes=classes)
    assert by_class.numpy().tolist() == torchvision.ops.batched_nms(*tensors, 0.3).tolist()
