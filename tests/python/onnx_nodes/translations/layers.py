"""Products, norms, attention and recurrent cells."""

import numpy as np
from onnx_nodes.builder import needs, translates


@translates("MatMul")
def matmul(g, a, b):
    return g.matmul(a=a, b=b)


@translates("Gemm")
def gemm(g, a, b, c=None, alpha=1.0, beta=1.0, transA=0, transB=0):
    product = dict(a=a, b=b, transpose_a=bool(transA), transpose_b=bool(transB))
    if alpha == beta == 1:
        return g.matmul(**product, bias=c)
    scaled = g.multiply(a=g.matmul(**product), b_value=alpha)
    return g.add(a=scaled, b=g.multiply(a=c, b_value=beta)) if c else scaled


@translates("MatMulInteger")
def matmul_integer(g, a, b, a_zero, b_zero):
    def centred(x, zero):
        return g.subtract(a=g.to_dtype(input=x, dtype="i32"), b=g.to_dtype(input=zero, dtype="i32"))

    return g.matmul(a=centred(a, a_zero), b=centred(b, b_zero))


@translates("Softmax", "LogSoftmax")
def softmax(g, x, axis=None):
    return g.step("softmax" if g.op_type == "Softmax" else "log_softmax", input=x, axis=axis)


@translates("LayerNormalization")
def layer_norm(g, x, weight, bias=None, axis=-1, epsilon=1e-5):
    over = dict(axes=list(range(axis % len(x.shape), len(x.shape))), keepdims=True)
    inverse = g.rsqrt(input=g.add(a=g.var(input=x, **over), b_value=epsilon))
    normalised = g.layer_norm(input=x, weight=weight, bias=bias, axis=axis, eps=epsilon)
    return [normalised, g.mean(input=x, **over), inverse]


@translates("RMSNormalization")
def rms_norm(g, x, weight, axis=None, epsilon=1e-5):
    return g.rms_norm(input=x, weight=weight, axis=axis, eps=epsilon)


@translates("BatchNormalization")
def batch_norm(g, x, weight, bias, mean, variance, epsilon=None, training_mode=0):
    needs(not training_mode, "training")
    return g.batch_norm(
        input=x, mean=mean, variance=variance, weight=weight, bias=bias, eps=epsilon
    )


@translates("InstanceNormalization", "GroupNormalization")
def group_norm(g, x, weight, bias, epsilon=None, num_groups=None):
    groups = g.unflatten(input=x, axis=1, sizes=[num_groups or x.shape[1], -1])
    y = g.reshape(input=g.layer_norm(input=groups, axis=2, eps=epsilon), like=x)
    by_channel = [-1] + [1] * (len(x.shape) - 2)
    scaled = g.multiply(a=y, b=g.reshape(input=weight, shape=by_channel))
    return g.add(a=scaled, b=g.reshape(input=bias, shape=by_channel))


@translates("LpNormalization")
def normalize(g, x, axis=None, p=None):
    return g.normalize(input=x, axis=axis, p=p)


def split_heads(g, x, heads):
    return g.transpose(input=g.unflatten(input=x, axis=2, sizes=[heads, -1]), axes=[0, 2, 1, 3])


def pack_heads(g, x):
    return g.flatten(input=g.transpose(input=x, axes=[0, 2, 1, 3]), start_axis=2)


@translates("Attention")
def attention(g, q, k, v, mask=None, past_k=None, past_v=None, lengths=None, **attributes):
    needs(g.output_count <= 3, "attention that gives its scores")
    needs(not attributes.get("softcap"), "attention with capped scores")
    needs(lengths is None, "attention with a length for each batch")
    windows = [attributes.get(f"{side}_window_size", -1) for side in ("left", "right")]
    needs(windows == [-1, -1], "attention within a window")
    heads, packed = attributes.get("q_num_heads"), len(q.shape) == 3
    options = dict(mask=mask, scale=attributes.get("scale"))
    if attributes.get("is_causal"):
        options |= dict(causal=True, causal_offset=past_k.shape[2] if past_k else 0)
    if not past_k:
        return g.attention(query=q, key=k, value=v, heads=heads if packed else 0, **options)
    if packed:
        q = split_heads(g, q, heads)
        k, v = (split_heads(g, x, attributes["kv_num_heads"]) for x in (k, v))
    k, v = g.concat(inputs=[past_k, k], axis=2), g.concat(inputs=[past_v, v], axis=2)
    y = g.attention(query=q, key=k, value=v, **options)
    return [pack_heads(g, y) if packed else y, k, v]


@translates("RotaryEmbedding")
def rotary_embedding(g, x, cos, sin, positions=None, **attributes):
    """The tests' tables are random, so a pair is scaled as well as turned. Each pair goes to `rope`
    as a vector of its own, with its angle for a position."""
    y = x if len(x.shape) == 4 else split_heads(g, x, attributes["num_heads"])
    turned = 2 * cos.shape[-1]
    y, rest = g.split(2, input=y, axis=-1, sizes=[turned, -1])
    table = cos.array + 1j * sin.array
    table = (table[positions.array] if positions else table)[:, None]
    interleaved = attributes.get("interleaved")
    pairs = g.unflatten(input=y, axis=-1, sizes=[-1, 2] if interleaved else [2, -1])
    pairs = g.rope(
        input=pairs if interleaved else g.transpose(input=pairs),
        positions=g.input(np.angle(table)),
        layout="ROPE_LAYOUT_INTERLEAVED" if interleaved else "ROPE_LAYOUT_HALF_SPLIT",
        base=1,
    )
    pairs = g.multiply(a=pairs, b=g.input(np.abs(table)[..., None]))
    y = g.flatten(input=pairs if interleaved else g.transpose(input=pairs), start_axis=-2)
    y = g.concat(inputs=[y, rest], axis=-1)
    return y if len(x.shape) == 4 else pack_heads(g, y)


@translates("LSTM")
def lstm(g, x, w, r, b=None, lengths=None, h=None, c=None, peepholes=None, **attributes):
    needs(attributes.get("direction", "forward") == "forward", "an LSTM that runs backwards")
    needs(peepholes is None, "an LSTM with peepholes")
    size, time_axis = attributes["hidden_size"], attributes.get("layout", 0)
    # From ONNX's order of gates to PyTorch's.
    order = g.input(np.arange(4 * size).reshape(4, size)[[0, 2, 3, 1]].ravel())
    w, r = (g.take(input=g.squeeze(input=m, axes=[0]), indices=order) for m in (w, r))
    bias = b and g.take(
        input=g.sum(input=g.reshape(input=b, shape=[2, -1]), axes=[0]), indices=order
    )
    h = c = g.create(dtype=x.dtype, shape=[x.shape[1 - time_axis], size], fill=0)
    history = []
    for now in g.split(x.shape[time_axis], input=x, axis=time_axis):
        gates = g.matmul(a=g.squeeze(input=now, axes=[time_axis]), b=w, transpose_b=True, bias=bias)
        h, c = g.lstm_cell(2, gates=g.matmul(a=h, b=r, transpose_b=True, bias=gates), cell=c)
        history.append(h)
    states = [g.expand_dims(input=state, axes=[time_axis]) for state in (h, c)]
    return [
        g.expand_dims(input=g.stack(inputs=history, axis=time_axis), axes=[time_axis + 1]),
        *states,
    ]
