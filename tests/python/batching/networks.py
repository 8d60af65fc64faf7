"""Small ONNX models that are large enough to batch."""

import numpy as np
from imports import onnx_files
from imports.onnx_files import field, node, tensor, value

WIDTH = 512
WORDS = 50


def floats(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def rows(seed, count=1):
    """Each caller's elements have another size, so a shared scale would show."""
    return floats(seed, count, WIDTH) * np.float32(1 + seed % 5)


def _dense(nth, x, y):
    weights = [tensor(f"w{nth}", floats(nth, WIDTH, WIDTH) / np.float32(20))]
    return [node("MatMul", [x, f"w{nth}"], y, f"layer {nth}")], weights


def _codes(nth):
    codes = np.random.default_rng(nth).integers(0, 256, (WIDTH, WIDTH), np.uint8)
    return [
        tensor(f"w{nth}", codes),
        tensor(f"w_scale{nth}", np.float32(0.001)),
        tensor(f"w_zero{nth}", np.uint8(120)),
    ]


def _dynamic(nth, x, y):
    """As ONNX Runtime's `quantize_dynamic` writes a layer."""
    codes, scale, zero = (f"{name}{nth}" for name in ("codes", "scale", "zero"))
    nodes = [
        field(1, x) + field(2, codes, scale, zero) + field(4, "DynamicQuantizeLinear"),
        node("Mul", [scale, f"w_scale{nth}"], f"scales{nth}"),
        node("MatMulInteger", [codes, f"w{nth}", zero, f"w_zero{nth}"], f"sums{nth}"),
        node("Cast", [f"sums{nth}"], f"floats{nth}", to=1),
        node("Mul", [f"floats{nth}", f"scales{nth}"], y),
    ]
    return nodes, _codes(nth)


def _static(nth, x, y):
    step = [f"scale{nth}", f"zero{nth}"]
    of_weights = [f"w{nth}", f"w_scale{nth}", f"w_zero{nth}"]
    nodes = [
        node("QuantizeLinear", [x, *step], f"codes{nth}"),
        node("QLinearMatMul", [f"codes{nth}", *step, *of_weights, *step], f"result{nth}"),
        node("DequantizeLinear", [f"result{nth}", *step], y),
    ]
    return nodes, [*_codes(nth), tensor(step[0], np.float32(0.1)), tensor(step[1], np.uint8(128))]


LAYERS = {"f32": _dense, "dynamic": _dynamic, "static": _static}


def mlp(kind="f32", *, last=None, batch="batch", depth=4):
    """Takes `x` and gives `y`. `last` is a node from `hidden` to `y`."""
    nodes, weights, x = [], [], "x"
    for nth in range(depth):
        own_nodes, own_weights = LAYERS[kind](nth, x, f"sum{nth}")
        x = "hidden" if nth == depth - 1 else f"x{nth}"
        nodes += [*own_nodes, node("Tanh", [f"sum{nth}"], x)]
        weights += own_weights
    nodes.append(last or node("Identity", ["hidden"], "y"))
    return onnx_files.model(nodes, weights, [value("x", batch, WIDTH)], [value("y")])
