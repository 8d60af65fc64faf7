"""Convolutions and pools with random attributes agree with ONNX Runtime at two sizes."""

import numpy as np
import pytest
from onnx_models.draws import Draws, varying
from onnx_models.graphs import assert_agree, model_of, node, single_node

pytestmark = pytest.mark.ci

SEEDS = range(24)
FEW_SEEDS = range(6)


def window(draw, rank, auto_pads=("SAME_UPPER", "SAME_LOWER", "VALID")):
    sizes = draw.ints(1, 4, rank)
    if draw.pick(True, False, False):
        # With auto_pad, ONNX Runtime has no dilations, and crops where a stride passes the kernel.
        strides = [draw.ints(1, size, 1)[0] for size in sizes]
        return dict(kernel_shape=sizes, strides=strides, auto_pad=draw.pick(*auto_pads))
    return dict(
        kernel_shape=sizes,
        strides=draw.ints(1, 3, rank),
        dilations=draw.ints(1, draw.pick(1, 2), rank),
        pads=[draw.ints(0, size - 1, 1)[0] for size in sizes * 2],
    )


def pool_window(draw, rank):
    attributes = window(draw, rank)
    if "pads" in attributes:
        attributes["ceil_mode"] = draw.pick(0, 1)
    return attributes


def weights(draw, shape, filters):
    return {"w": draw.floats(*shape)} | draw.pick({}, {"b": draw.floats(filters)})


@pytest.mark.parametrize("seed", SEEDS)
def test_conv(check_against_runtime, seed):
    draw, rank = Draws(seed), 1 + seed % 3
    attributes = window(draw, rank) | {"group": draw.pick(1, 2, 4)}
    stored = weights(draw, [8, 4 // attributes["group"], *attributes["kernel_shape"]], 8)
    calls = draw.images(4, rank)
    model = single_node("Conv", calls[0], stored, shapes=varying(4, rank), **attributes)
    check_against_runtime(model, *calls)


@pytest.mark.parametrize("seed", SEEDS)
def test_conv_transpose(check_against_runtime, seed):
    draw, rank = Draws(seed), 1 + seed % 3
    attributes = window(draw, rank) | {"group": draw.pick(1, 2, 4)}
    attributes["output_padding"] = [draw.ints(0, by - 1, 1)[0] for by in attributes["strides"]]
    stored = weights(draw, [4, 3, *attributes["kernel_shape"]], 3 * attributes["group"])
    calls = draw.images(4, rank, 4, 7)
    model = single_node("ConvTranspose", calls[0], stored, shapes=varying(4, rank), **attributes)
    check_against_runtime(model, *calls)


@pytest.mark.parametrize("auto_pad", ["NOTSET", "SAME_UPPER", "SAME_LOWER"])
def test_conv_transpose_to_a_stated_shape(check_against_runtime, auto_pad):
    draw = Draws(0)
    calls = [{"x": draw.floats(1, 2, 5, 4)}, {"x": draw.floats(2, 2, 4, 5)}]
    model = single_node(
        "ConvTranspose",
        calls[0],
        {"w": draw.floats(2, 3, 4, 3), "b": draw.floats(3)},
        shapes=varying(2, 2),
        strides=[2, 2],
        output_shape=[9, 9],
        auto_pad=auto_pad,
    )
    check_against_runtime(model, *calls)


@pytest.mark.parametrize("seed", FEW_SEEDS)
def test_deform_conv(check_against_runtime, seed):
    draw = Draws(seed)
    groups, offset_groups = draw.pick(1, 2), draw.pick(1, 2)

    def call(batch, height, width):
        out = [(height + 1 - 3) // 2 + 1, width + 2 - 3 + 1]
        return {
            "x": draw.floats(batch, 4, height, width),
            "offset": 3 * draw.floats(batch, offset_groups * 12, *out),
            "mask": draw.floats(batch, offset_groups * 6, *out),
        }

    calls = [call(1, 6, 7), call(2, 9, 4)]
    attributes = dict(strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 2], group=groups)
    only = node("DeformConv", "x w offset b mask", offset_group=offset_groups, **attributes)
    stored = {"w": draw.floats(6, 4 // groups, 3, 2), "b": draw.floats(6)}
    shapes = {name: ["batch", x.shape[1], None, None] for name, x in calls[0].items()}
    check_against_runtime(model_of([only], calls[0], weights=stored, shapes=shapes), *calls)


@pytest.mark.parametrize("seed", FEW_SEEDS)
def test_col2im_adds_each_tap_to_its_place(s, path_of, seed):
    """ONNX Runtime gets padding wrong with three axes, so this follows the definition."""
    draw, rank = Draws(seed), 2 + seed % 2
    sizes, strides, dilations = (np.array(draw.ints(1, 3, rank)) for _ in range(3))
    pads = np.array(draw.ints(0, 2, 2 * rank))
    attributes = dict(strides=strides.tolist(), dilations=dilations.tolist(), pads=pads.tolist())
    inputs = {"x": draw.floats(1, 1, 1), "lens": sizes}
    model = single_node("Col2Im", inputs, {"sizes": sizes}, shapes={"x": [None] * 3}, **attributes)
    imported = s.import_model(path_of(model), name="model")
    for batch in (1, 2):
        lens = np.array(draw.ints(7, 10, rank))
        padded = np.zeros([batch, 2, *(lens + pads[:rank] + pads[rank:])], np.float32)
        counts = (padded.shape[2:] - dilations * (sizes - 1) - 1) // strides + 1
        blocks = draw.floats(batch, 2, *sizes, *counts)
        for tap in np.ndindex(*sizes):
            places = map(slice, tap * dilations, tap * dilations + counts * strides, strides)
            padded[(..., *places)] += blocks[(slice(None), slice(None), *tap)]
        wanted = padded[(..., *map(slice, pads[:rank], pads[:rank] + lens))]
        got = imported(x=blocks.reshape(batch, -1, counts.prod()), lens=lens)
        assert_agree(got, {"y": wanted})


@pytest.mark.parametrize("seed", SEEDS)
def test_max_pool_and_the_first_of_its_equal_elements(check_against_runtime, seed):
    draw, rank = Draws(seed), 1 + seed % 3
    dtype = draw.pick(np.float32, np.int8)
    calls = [{"x": (call["x"] - 2).round().astype(dtype)} for call in draw.images(2, rank)]
    attributes = pool_window(draw, rank) | {"storage_order": draw.pick(0, 1)}
    outputs = ("y", "indices")
    model = single_node("MaxPool", calls[0], None, outputs, shapes=varying(2, rank), **attributes)
    check_against_runtime(model, *calls, tolerance=0)


@pytest.mark.parametrize("seed", SEEDS)
def test_average_pool(check_against_runtime, seed):
    draw, rank = Draws(seed), 1 + seed % 3
    attributes = pool_window(draw, rank) | {"count_include_pad": draw.pick(0, 1)}
    if attributes["count_include_pad"] and attributes.get("ceil_mode"):
        del attributes["dilations"]
    calls = draw.images(2, rank)
    model = single_node("AveragePool", calls[0], shapes=varying(2, rank), **attributes)
    check_against_runtime(model, *calls)


@pytest.mark.parametrize("seed", SEEDS)
def test_lp_pool(check_against_runtime, seed):
    draw, rank = Draws(seed), 1 + seed % 3
    attributes = pool_window(draw, rank) | {"p": draw.pick(1, 2, 3)}
    calls = draw.images(2, rank)
    model = single_node("LpPool", calls[0], shapes=varying(2, rank), **attributes)
    check_against_runtime(model, *calls)


@pytest.mark.parametrize("op", ["GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool"])
@pytest.mark.parametrize("rank", [1, 3])
def test_global_pools(check_against_runtime, op, rank):
    calls = Draws(rank).images(3, rank)
    check_against_runtime(single_node(op, calls[0], shapes=varying(3, rank)), *calls)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_max_unpool_puts_maxima_back(check_against_runtime, rank):
    draw = Draws(rank)
    calls = [{"x": draw.floats(batch, 2, *[side] * rank)} for batch, side in [(1, 6), (2, 8)]]
    attributes = dict(kernel_shape=[2] * rank, strides=[2] * rank)
    nodes = [
        node("MaxPool", "x", "pooled indices", **attributes),
        node("MaxUnpool", "pooled indices", **attributes),
    ]
    check_against_runtime(model_of(nodes, calls[0], shapes=varying(2, rank)), *calls, tolerance=0)
