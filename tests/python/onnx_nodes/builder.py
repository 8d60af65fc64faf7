"""Builds the program for one ONNX node, and holds the table of translations."""

import dataclasses
import functools

import numpy as np
import wire

TRANSLATIONS = {}


class Unmapped(Exception):
    """The node has a form that no Tenside op has."""


def needs(condition, otherwise):
    if not condition:
        raise Unmapped(otherwise)


def translates(*op_types):
    """Registers f(builder, *inputs, **attributes), which gives an output or a list of them."""

    def register(function):
        TRANSLATIONS.update(dict.fromkeys(op_types, function))
        return function

    return register


@dataclasses.dataclass
class Value:
    name: str
    # Known for the node's inputs, some of which are attributes to Tenside.
    array: np.ndarray | None = None

    @property
    def shape(self):
        return self.array.shape

    @property
    def dtype(self):
        return wire.DTYPE_NAMES[self.array.dtype]

    @property
    def is_integer(self):
        return self.array.dtype.kind in "iu"

    def tolist(self):
        return self.array.tolist()


def name_of(dtype):
    needs(np.dtype(dtype) in wire.DTYPE_NAMES, "a dtype that Tenside lacks")
    return wire.DTYPE_NAMES[np.dtype(dtype)]


class Builder:
    """`builder.add(a=x, b_value=1)` adds that step, and gives its output."""

    def __init__(self, layout, op_type, output_count):
        self.layout, self.op_type, self.output_count = layout, op_type, output_count
        self.inputs, self.steps = {}, []

    def input(self, array):
        array, name = np.asarray(array), f"input {len(self.inputs)}"
        if name_of(array.dtype) == "f4e2m1fn":
            needs(array.shape[-1] % 2 == 0, "4-bit floats in rows of odd length")
            self.inputs[name] = array
        else:
            self.inputs[name], steps = self.layout(name, array)
            self.steps += steps
        return Value(name, array)

    def step(self, op, outputs=None, **fields):
        def plain(value):
            if isinstance(value, list | tuple):
                return [plain(each) for each in value]
            return value.name if isinstance(value, Value) else value

        names = [f"step {len(self.steps)}.{i}" for i in range(outputs or 1)]
        self.steps.append(wire.step(op, names, **{key: plain(v) for key, v in fields.items()}))
        return [Value(name) for name in names] if outputs else Value(names[0])

    def __getattr__(self, op):
        return functools.partial(self.step, op)
