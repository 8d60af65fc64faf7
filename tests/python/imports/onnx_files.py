"""Writes small ONNX files a field at a time, so that these tests need no `onnx` package."""

import pathlib
import struct

import numpy as np

ELEMENT_TYPES = {"float32": 1, "uint8": 2, "int64": 7}


def varint(value):
    value %= 1 << 64
    low_groups = [value >> shift & 0x7F | 0x80 for shift in range(0, value.bit_length() - 7, 7)]
    return bytes([*low_groups, value >> 7 * len(low_groups)])


def field(number, *values):
    """Once for each value: an integer, a float, text, or the bytes of a message."""
    parts = []
    for value in values:
        if isinstance(value, int):
            parts += [varint(number << 3), varint(value)]
        elif isinstance(value, float):
            parts += [varint(number << 3 | 5), struct.pack("<f", value)]
        else:
            data = value.encode() if isinstance(value, str) else value
            parts += [varint(number << 3 | 2), varint(len(data)), data]
    return b"".join(parts)


def tensor(name, array):
    head = field(1, *array.shape) + field(2, ELEMENT_TYPES[array.dtype.name])
    return head + field(8, name) + field(9, array.tobytes())


def external(name, shape, location, offset=0):
    """An f32 tensor whose elements are in another file."""
    place = {"location": location, "offset": offset, "length": 4 * np.prod(shape)}
    entries = [field(1, key) + field(2, str(value)) for key, value in place.items()]
    return field(1, *shape) + field(2, 1) + field(8, name) + field(13, *entries) + field(14, 1)


def value(name, *shape):
    """An f32 input or output. A size is a number or a name."""
    sizes = [field(1 if isinstance(size, int) else 2, size) for size in shape]
    return field(1, name) + field(2, field(1, field(1, 1) + field(2, field(1, *sizes))))


def node(op, inputs, output, name="", **attributes):
    """An attribute is an integer, a float, or the bytes of a graph."""
    numbers = {float: 2, int: 3, bytes: 6}
    given = [field(1, key) + field(numbers[type(x)], x) for key, x in attributes.items()]
    return field(1, *inputs) + field(2, output) + field(3, name) + field(4, op) + field(5, *given)


def graph(nodes, weights=(), inputs=(), outputs=()):
    return field(1, *nodes) + field(5, *weights) + field(11, *inputs) + field(12, *outputs)


def model(*parts, **named_parts):
    return field(1, 8) + field(7, graph(*parts, **named_parts)) + field(8, field(2, 17))


def linear(weight, bias, width):
    """`logits = features @ w + b`, given the messages of `w` and `b`."""
    nodes = [
        node("MatMul", ["features", "w"], "product", "project"),
        node("Add", ["product", "b"], "logits", "shift"),
    ]
    inputs = [value("features", "batch", width)]
    return model(nodes, [weight, bias], inputs, [value("logits", "batch", "classes")])


def filled(number, width=4, classes=3):
    """A linear model whose weights and biases all equal `number`."""
    weight = tensor("w", np.full((width, classes), number, np.float32))
    return linear(weight, tensor("b", np.full(classes, number, np.float32)), width)


def chain(length):
    """Negates `x` this many times, to give `y`."""
    names = ["x", *map(str, range(length - 1)), "y"]
    nodes = [node("Neg", [names[nth]], names[nth + 1]) for nth in range(length)]
    return model(nodes, inputs=[value("x", "n")], outputs=[value("y", "n")])


def write(path: pathlib.Path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents)
    return path
