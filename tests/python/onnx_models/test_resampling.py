"""Resizing, sampling and region pooling with random attributes agree with ONNX Runtime."""

import numpy as np
import pytest
from onnx_models.draws import Draws, varying
from onnx_models.graphs import model_of, node, single_node

pytestmark = pytest.mark.ci

SEEDS = range(40)
FEW_SEEDS = range(12)

TRANSFORMATIONS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]


def method(draw):
    mode = draw.pick("nearest", "linear", "cubic")
    attributes = dict(mode=mode, coordinate_transformation_mode=draw.pick(*TRANSFORMATIONS))
    if mode == "nearest":
        rounding = draw.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
        return attributes | {"nearest_mode": rounding}
    attributes["antialias"] = draw.pick(0, 0, 1)
    if mode == "cubic" or attributes["antialias"]:
        attributes["exclude_outside"] = draw.pick(0, 1)
    return attributes | {"cubic_coeff_a": draw.pick(-0.75, -0.5)}


def resize(draw, inputs, settings, calls, **attributes):
    """A model and its calls, with the settings either stored or given in each call."""
    only = node("Resize", inputs, **attributes)
    if draw.pick(True, True, False):
        return model_of([only], calls[0], weights=settings, shapes=varying(2, 2)), *calls
    calls = [call | settings for call in calls]
    return model_of([only], calls[0], shapes=varying(2, 2)), *calls


@pytest.mark.parametrize("seed", SEEDS)
def test_resize_by_scales(check_against_runtime, seed):
    draw = Draws(seed)
    factors = draw.pick([2, 3, 4], [0.25, 0.5, 1.5, 2], [0.3, 0.7, 1.25, 2.6])
    scales = np.array([1, 1, draw.pick(*factors), draw.pick(*factors)], np.float32)
    calls = draw.images(2, 2, 5, 12)
    check_against_runtime(*resize(draw, "x _ scales", {"scales": scales}, calls, **method(draw)))


@pytest.mark.parametrize("seed", SEEDS)
def test_resize_to_sizes(check_against_runtime, seed):
    draw = Draws(seed)
    attributes = method(draw) | {"axes": draw.pick([2, 3], [3, 2])}
    attributes["keep_aspect_ratio_policy"] = draw.pick("stretch", "not_larger", "not_smaller")
    # With sides that are powers of two, ONNX Runtime's f32 scales are exact.
    calls = [{"x": draw.floats(1, 2, 4, 8)}, {"x": draw.floats(2, 2, 16, 8)}]
    sizes = np.array([draw.pick(1, 3, 6, 11, 21) for _ in range(2)])
    check_against_runtime(*resize(draw, "x _ _ sizes", {"sizes": sizes}, calls, **attributes))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("transformation", ["asymmetric", "pytorch_half_pixel", "align_corners"])
def test_resize_to_the_shape_of_another_input(check_against_runtime, mode, transformation):
    draw = Draws(0)
    calls = [
        {"x": draw.floats(1, 2, 4, 8), "like": draw.floats(1, 2, 7, 19)},
        {"x": draw.floats(3, 2, 8, 4), "like": draw.floats(3, 2, 1, 9)},
    ]
    attributes = dict(mode=mode, coordinate_transformation_mode=transformation)
    nodes = [
        node("Shape", "like", "sizes"),
        node("Resize", "x _ _ sizes", nearest_mode="floor", **attributes),
    ]
    shapes = {"x": [None] * 4, "like": [None] * 4}
    check_against_runtime(model_of(nodes, calls[0], shapes=shapes), *calls)


@pytest.mark.parametrize("seed", FEW_SEEDS)
def test_crop_and_resize(check_against_runtime, seed):
    draw = Draws(seed)
    settings = {
        "roi": draw.random.uniform(-0.3, 1.3, 4).astype(np.float32),
        "sizes": np.array(draw.ints(1, 7, 2)),
    }
    attributes = dict(
        mode=draw.pick("nearest", "linear", "cubic"),
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=7.0,
        axes=[2, 3],
    )
    check_against_runtime(*resize(draw, "x roi _ sizes", settings, draw.images(2, 2), **attributes))


@pytest.mark.parametrize(
    "mode, scales",
    [
        ("linear", [1, 1, 2, 0.5, 1.5]),
        ("linear", [1, 2, 3, 1]),
        ("linear", [2, 0.5]),
        ("nearest", [1, 1, 3]),
        ("nearest", [2, 1, 2, 1, 0.5]),
        ("nearest", [3]),
    ],
)
def test_resize_on_other_axes(check_against_runtime, mode, scales):
    draw, rank = Draws(0), len(scales)
    calls = [{"x": draw.floats(*draw.ints(3, 6, rank))} for _ in range(2)]
    only = node("Resize", "x _ scales", mode=mode)
    stored = {"scales": np.array(scales, np.float32)}
    model = model_of([only], calls[0], weights=stored, shapes={"x": [None] * rank})
    check_against_runtime(model, *calls)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    "op, opset, scales",
    [("Upsample", 9, [2, 3]), ("Upsample", 9, [1.5, 2]), ("Resize", 10, [0.6, 2.5])],
)
def test_resizing_before_opset_11(check_against_runtime, mode, op, opset, scales):
    calls = Draws(0).images(2, 2)
    stored = {"scales": np.array([1, 1, *scales], np.float32)}
    model = single_node(op, calls[0], stored, opset=opset, shapes=varying(2, 2), mode=mode)
    check_against_runtime(model, *calls)


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    "mode, rank", [("nearest", 2), ("linear", 2), ("cubic", 2), ("nearest", 3), ("linear", 3)]
)
def test_grid_sample(check_against_runtime, mode, rank, padding_mode, align_corners):
    draw = Draws(rank)
    calls = [
        call | {"grid": 1.5 * draw.floats(len(call["x"]), *draw.ints(3, 6, rank), rank)}
        for call in draw.images(2, rank, 2, 6)
    ]
    shapes = varying(2, rank) | {"grid": [None] * (rank + 1) + [rank]}
    attributes = dict(mode=mode, padding_mode=padding_mode, align_corners=align_corners)
    check_against_runtime(single_node("GridSample", calls[0], shapes=shapes, **attributes), *calls)


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("rank", [2, 3])
def test_affine_grid(check_against_runtime, rank, align_corners):
    draw = Draws(rank)
    calls = [
        {"theta": draw.floats(n, rank, rank + 1), "size": np.array([n, 3, *draw.ints(2, 6, rank)])}
        for n in (1, 2)
    ]
    shapes = {"theta": ["batch", rank, rank + 1]}
    model = single_node("AffineGrid", calls[0], shapes=shapes, align_corners=align_corners)
    check_against_runtime(model, *calls)


def boxes(draw, count):
    """Some are tiny, and some reach outside the image."""
    corners = draw.random.uniform(-4, 16, (count, 2))
    sides = draw.random.uniform(0, 4, (count, 2)) ** 2
    return np.concatenate([corners, corners + sides], 1).astype(np.float32)


@pytest.mark.parametrize("seed", FEW_SEEDS)
def test_roi_align(check_against_runtime, seed):
    draw = Draws(seed)
    calls = [
        call | {"rois": boxes(draw, n), "images": np.array(draw.ints(0, len(call["x"]) - 1, n))}
        for call, n in zip(draw.images(3, 2), (4, 9), strict=True)
    ]
    model = single_node(
        "RoiAlign",
        calls[0],
        shapes=varying(3, 2) | {"rois": ["count", 4], "images": ["count"]},
        mode=draw.pick("avg", "max"),
        coordinate_transformation_mode=draw.pick("half_pixel", "output_half_pixel"),
        output_height=draw.pick(1, 3),
        output_width=draw.pick(2, 4),
        sampling_ratio=draw.pick(0, 0, 2),
        spatial_scale=draw.pick(1.0, 0.5),
    )
    no_regions = {name: x if name == "x" else x[:0] for name, x in calls[1].items()}
    check_against_runtime(model, *calls, no_regions)


@pytest.mark.parametrize("scale", [1.0, 0.5])
def test_max_roi_pool(check_against_runtime, scale):
    draw = Draws(0)
    calls = draw.images(3, 2)
    for call, count in zip(calls, (4, 19), strict=True):
        images = draw.ints(0, len(call["x"]) - 1, count)
        call["rois"] = np.column_stack([images, boxes(draw, count).round()]).astype(np.float32)
    shapes = varying(3, 2) | {"rois": ["count", 5]}
    attributes = dict(pooled_shape=[2, 3], spatial_scale=scale)
    model = single_node("MaxRoiPool", calls[0], shapes=shapes, **attributes)
    check_against_runtime(model, *calls, tolerance=0)
