"""Ops that create, view, move or index."""

import math

import numpy as np
from onnx_nodes.builder import name_of, needs, translates
from onnx_nodes.translations.elementwise import dtype_of


@translates("Constant")
def constant(g, value):
    return g.create(dtype=name_of(value.dtype), shape=value.shape, data=value.tobytes())


@translates("ConstantOfShape")
def constant_of_shape(g, shape, value):
    return g.create(dtype=name_of(value.dtype), shape=shape.tolist(), fill=value.item())


@translates("Range")
def arange(g, start, stop, step):
    return g.arange(dtype=start.dtype, start=start.tolist(), stop=stop.tolist(), step=step.tolist())


@translates("EyeLike")
def eye_like(g, x, dtype=None, k=0):
    dtype = dtype_of(dtype) if dtype else x.dtype
    return g.eye(dtype=dtype, rows=x.shape[0], columns=x.shape[1], diagonal=k)


@translates("Shape")
def shape(g, x, start=0, end=None):
    sizes = g.stack(inputs=[g.size_of(input=x, axis=axis) for axis in range(len(x.shape))])
    return g.slice(input=sizes, ranges=[dict(start=start, stop=end)])


@translates("Size")
def size(g, x):
    return g.size_of(input=g.flatten(input=x))


@translates("Transpose")
def transpose(g, x, perm=None):
    return g.transpose(input=x, axes=perm or list(reversed(range(len(x.shape)))))


@translates("Reshape")
def reshape(g, x, shape, allowzero=0):
    sizes = [n if n or allowzero else x.shape[i] for i, n in enumerate(shape.tolist())]
    return g.reshape(input=x, shape=sizes)


@translates("Flatten")
def flatten(g, x, axis=1):
    return g.reshape(input=x, shape=[math.prod(x.shape[:axis]), -1])


@translates("Squeeze")
def squeeze(g, x, axes=None):
    return g.squeeze(input=x, axes=axes and axes.tolist())


@translates("Unsqueeze")
def unsqueeze(g, x, axes):
    return g.expand_dims(input=x, axes=axes.tolist())


@translates("Expand")
def expand(g, x, shape):
    return g.broadcast_to(input=x, shape=np.broadcast_shapes(x.shape, shape.tolist()))


@translates("Slice")
def slice_(g, x, starts, ends, axes=None, steps=None):
    axes = axes.tolist() if axes else range(starts.shape[0])
    steps = steps.tolist() if steps else [1] * len(axes)
    rows = zip(axes, starts.tolist(), ends.tolist(), steps, strict=True)
    return g.slice(input=x, ranges=[dict(axis=a, start=b, stop=e, step=s) for a, b, e, s in rows])


@translates("Split")
def split(g, x, sizes=None, axis=0, num_outputs=None):
    count, length = g.output_count, x.shape[axis]
    uneven = [-(-length // count)] * (count - 1) + [-1] if length % count else []
    return g.split(count, input=x, axis=axis, sizes=sizes.tolist() if sizes else uneven)


@translates("Concat")
def concat(g, *inputs, axis):
    return g.concat(inputs=inputs, axis=axis)


@translates("Tile")
def tile(g, x, repeats):
    return g.tile(input=x, repetitions=repeats.tolist())


@translates("Trilu")
def triangle(g, x, k=None, upper=1):
    return g.step("triu" if upper else "tril", input=x, diagonal=k and k.tolist())


@translates("Pad")
def pad(g, x, pads, fill=None, axes=None, mode="constant"):
    axes = axes.tolist() if axes else range(len(x.shape))
    rows = zip(axes, *pads.array.reshape(2, -1).tolist(), strict=True)
    needs(pads.array.min() >= 0, "negative padding")
    borders = [dict(axis=axis, before=before, after=after) for axis, before, after in rows]
    return g.pad(
        input=x, borders=borders, mode=f"PAD_MODE_{mode.upper()}", fill=fill and fill.tolist()
    )


@translates("DepthToSpace")
def depth_to_space(g, x, blocksize, mode="DCR"):
    (n, _, h, w), b = x.shape, blocksize
    sizes, axes = (
        ([b, b, -1], [0, 3, 4, 1, 5, 2]) if mode == "DCR" else ([-1, b, b], [0, 1, 4, 2, 5, 3])
    )
    blocks = g.transpose(input=g.unflatten(input=x, axis=1, sizes=sizes), axes=axes)
    return g.reshape(input=blocks, shape=[n, -1, h * b, w * b])


@translates("Gather")
def gather(g, x, indices, axis=0):
    return g.take(input=x, indices=indices, axis=axis)


def check_spans(x, indices, axis):
    others = [i for i in range(len(x.shape)) if i != axis % len(x.shape)]
    needs(all(x.shape[i] == indices.shape[i] for i in others), "indices that span part of the data")


@translates("GatherElements")
def gather_elements(g, x, indices, axis=0):
    check_spans(x, indices, axis)
    return g.take_along_axis(input=x, indices=indices, axis=axis)


@translates("ScatterElements", "Scatter")
def scatter(g, x, indices, updates, axis=0, reduction="none"):
    needs(reduction in ("none", "add"), "a scatter that multiplies or takes an extreme")
    check_spans(x, indices, axis)
    mode = "SCATTER_MODE_ADD" if reduction == "add" else "SCATTER_MODE_SET"
    return g.scatter(input=x, indices=indices, updates=updates, axis=axis, mode=mode)
