"""Draws tensors for programs: empty, huge, narrow, and oddly laid out."""

import math

import numpy as np
from tenside.v1 import tensor_pb2
from tiny_files import VOCABULARY, pixels, png
from wire import NUMPY_DTYPES, dtype_name, raw, step

DTYPES = [dtype_name(code) for code in tensor_pb2.Dtype.values() if code]
FLOATS = ["f16", "bf16", "f32", "f32", "f64"]
INTEGERS = [name for name in DTYPES if name[0] in "iu"]
NARROW = [name for name in DTYPES if name not in [*FLOATS, *INTEGERS, "bool", "string"]]

# A shape's sizes multiply to at most 2⁵⁹.
MAX_BITS = 59
# A tensor with more elements than this is a broadcast of a smaller one.
MAX_STORED = 1 << 14

TEXTS = [b"", b"the ferry leaves", "één 山 [SEP]".encode(), b"a\0", b"a b c " * 99]
PICTURES = [png(pixels(*size)) for size in [(1, 1), (2, 7), (33, 5)]]
DAMAGED = [b"\xff", PICTURES[1][:-30], png(pixels(1, 1), (9000, 9000)), b"\xff\xd8\xff\xe0"]


def draw_dtype(rng):
    kinds = [FLOATS, INTEGERS, NARROW, ["bool"], ["string"]]
    return rng.choice(rng.choices(kinds, [12, 4, 2, 1, 1])[0])


def draw_size(rng):
    sizes = [[0], [1], [2, 3, 4], [5, 8, 17, 32, 33], [64, 256, 513]]
    return rng.choice(rng.choices(sizes, [1, 4, 10, 4, 1])[0])


def draw_shape(rng, rank=None):
    rank = rank or rng.choices([0, 1, 2, 3, 4, 5, 16], [1, 4, 7, 7, 6, 1, 1])[0]
    shape = [draw_size(rng) if axis < 5 else 1 for axis in range(rank)]
    if rank and rng.random() < 0.2:
        if rng.random() < 0.5:
            shape = [min(size, rng.choice([1, 2])) for size in shape]
        for axis in rng.sample(range(rank), min(rank, rng.choice([1, 1, 2]))):
            shape[axis] = 1
            room = max(2**MAX_BITS // math.prod(size or 1 for size in shape), 1)
            shape[axis] = min(room, rng.choice([room, room // 2 + 1, 2**31, 2**32 + 1, 2**40]))
        if rng.random() < 0.25:
            shape[rng.randrange(rank)] = 0
    return shape


def related_shape(rng, shape, field=None):
    """One that an op may want beside `shape`. Most often it is one that the field is known for."""
    if not shape:
        return []
    axis, size = rng.randrange(len(shape)), draw_size(rng)
    window = [rng.choice([1, min(whole, 2), min(whole, 3), whole]) for whole in shape[2:]]
    forms = {
        "same": shape,
        "suffix": shape[axis:],
        "vector": [shape[axis]],
        "resized": [*shape[:axis], rng.choice([1, size]), *shape[axis + 1 :]],
        "positions": shape[axis:-1],
        "cell": [*shape[:-1], shape[-1] // 4],
        "b": rng.choice([shape, [*shape[:-2], shape[-1], size], [size, shape[-1]]]),
        "key": [*shape[:-2], size, shape[-1]],
        "scores": shape[:1],
        "classes": shape[:1],
        "offsets": [1],
        "mask": [*shape[:-1], 1],
        "weight": rng.choice([[size, *shape[1:2], *window]] * 2 + [shape[-1:]]),
    }
    usual = forms.get(field, shape)
    return list(usual if rng.random() < 0.7 else rng.choice(list(forms.values())))


def draw_operand(rng, request, dtype, shape, op=""):
    """Adds the input or the steps that make such a tensor to a RunRequest, and gives its name."""
    name = f"x{len(request.inputs)}_{len(request.steps)}"
    stored, views = list(shape), []
    while math.prod(stored) > MAX_STORED:
        stored[stored.index(max(stored))] = 1
    if stored and rng.random() < 0.1:
        stored[rng.randrange(len(stored))] = 1
    if stored != shape:
        views.append(step("broadcast_to", name, input=name, shape=shape))
    while stored and rng.random() < 0.3:
        stored, view = rng.choice([transposed, sliced, overlapping])(rng, name, stored)
        views.append(view)

    count = math.prod(stored)
    if dtype == "string":
        usual = PICTURES if op.startswith("decode_") else TEXTS
        choices = usual if rng.random() < 0.8 else TEXTS + PICTURES + DAMAGED
        # Large tensors are taken from a few strings, so that the request stays small.
        request.inputs[name].bytes_values.extend(rng.choices(choices, k=2))
        request.steps.append(step("random_uniform", "picks", shape=stored, high=2))
        request.steps.append(step("to_dtype", "picks", input="picks", dtype="u8"))
        request.steps.append(step("take", name, input=name, indices="picks"))
    elif op == "detokenize" and rng.random() < 0.8:
        request.steps.append(step("random_uniform", name, shape=stored, high=len(VOCABULARY)))
        request.steps.append(step("to_dtype", name, input=name, dtype=dtype))
    elif dtype in NUMPY_DTYPES and count <= 32 and rng.random() < 0.3:
        size = count // 2 if dtype == "f4e2m1fn" else count * np.dtype(NUMPY_DTYPES[dtype]).itemsize
        request.inputs[name].CopyFrom(raw(dtype, stored, rng.randbytes(size)))
    else:
        spread = rng.choices([0.4, 2, 1e38], [6, 6, 1])[0]
        request.steps.append(step("random_normal", name, shape=stored, std=spread))
        request.steps.append(step("to_dtype", name, input=name, dtype=dtype))
    request.steps.extend(reversed(views))
    return name


# Each of these gives a shape to store, and the view that turns it into `shape`.


def transposed(rng, name, shape):
    axes = rng.sample(range(len(shape)), len(shape))
    stored = [shape[axes.index(axis)] for axis in range(len(shape))]
    return stored, step("transpose", name, input=name, axes=axes)


def sliced(rng, name, shape):
    axis, by = rng.randrange(len(shape)), rng.choice([-2, -1, 1, 2])
    start = rng.randrange(2) if by > 0 else None
    stored = [*shape[:axis], min(shape[axis] * abs(by) + (start or 0), 2**62), *shape[axis + 1 :]]
    return stored, step("slice", name, input=name, ranges=[dict(axis=axis, start=start, step=by)])


def overlapping(rng, name, shape):
    # An axis of one may have any stride.
    choices = [[2**63 - 1, -(2**63), 0] if size == 1 else [0, 1, 2] for size in shape]
    strides = [rng.choice(some) for some in choices]
    span = 1 if 0 in shape else 1 + sum(2 * (size - 1) for size in shape)
    return [span], step("as_strided", name, input=name, shape=shape, strides=strides)
