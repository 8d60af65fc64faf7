"""A call of every public op function, with NumPy's answer.

These check that arguments reach the right fields. The conformance suite checks the kernels.
"""

import itertools
import math

import numpy as np
import tenside as ts
from client.checks import normal
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from tenside import nn
from tiny_files import centred, pixels, png

X, Y, W, B = normal(2, 3, 4), normal(2, 3, 4, seed=1), normal(5, 4), normal(5)
G, H, POSITIVE = normal(4), normal(4, seed=1), np.abs(X) + 0.5
IMAGE, KERNEL = normal(2, 4, 7, 8), normal(6, 2, 3, 2)
N = np.arange(-5, 7, dtype=np.int32).reshape(3, 4)
PICKS = np.array([[3, 0], [1, 1], [-1, 2]])

CASES = {}


def cumulative_sum(x, axis=0, dtype=None, include_initial=False):
    sums = np.cumsum(x, axis, dtype)
    return np.insert(sums, 0, 0, axis) if include_initial else sums


# The client's oldest NumPy does not have the array API's names yet.
OLDER = {}
if np.lib.NumpyVersion(np.__version__) < "2.1.0":
    OLDER = {
        "permute_dims": np.transpose,
        "matrix_transpose": lambda x: x.swapaxes(-1, -2),
        "pow": np.power,
        "clip": lambda x, min=None, max=None: np.clip(x, min, max),
        "var": lambda x, correction=0, **options: np.var(x, ddof=correction, **options),
        "cumulative_sum": cumulative_sum,
        **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2")},
        **{f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
        **{
            f"bitwise_{name}": getattr(np, name) for name in ("invert", "left_shift", "right_shift")
        },
    }


def case(label, function, arrays, want):
    assert label not in CASES
    CASES[label] = (function, arrays, want)


def like_numpy(name, *arrays, label="", **options):
    """A function that NumPy has under the same name, with the same arguments."""
    case(
        f"{name} {label or options or ''}".strip(),
        lambda *tensors: getattr(ts, name)(*tensors, **options),
        arrays,
        (OLDER.get(name) or getattr(np, name))(*arrays, **options),
    )


def f32(array):
    return np.asarray(array, np.float32)


def erf(x):
    return f32(np.vectorize(math.erf)(x))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def attend(q, k, v, seen=True, scale=None):
    scores = q @ k.swapaxes(-1, -2) * (scale or q.shape[-1] ** -0.5)
    return softmax(np.where(seen, scores, -np.inf)) @ v


def windows(x, size, stride, padding, fill=0, dilation=(1, 1)):
    padded = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in padding)], constant_values=fill)
    span = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
    view = sliding_window_view(padded, span, axis=(2, 3))
    return view[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def conv(x, w, stride, padding, dilation, groups):
    parts = zip(np.split(x, groups, axis=1), np.split(w, groups), strict=True)
    return np.concatenate(
        [
            np.einsum("bchwij,ocij->bohw", windows(p, w.shape[2:], stride, padding, 0, dilation), k)
            for p, k in parts
        ],
        axis=1,
    )


def put(x, indices, updates, axis):
    x = x.copy()
    np.put_along_axis(x, indices, updates, axis)
    return x


def rotate(a, b, angles):
    return f32(a * np.cos(angles) - b * np.sin(angles)), f32(
        b * np.cos(angles) + a * np.sin(angles)
    )


# fmt: off
case("asarray of a list", lambda: ts.asarray([[1.5, 2]]), [], f32([[1.5, 2]]))
case("asarray as a dtype", lambda: ts.asarray([1, 2], dtype="u8"), [], np.uint8([1, 2]))
case("from_dlpack", lambda: ts.from_dlpack(X), [], X)
case("asarray of a tensor", lambda x: ts.asarray(x, dtype="f64"), [X], X.astype(np.float64))
case("zeros", lambda: ts.zeros((2, 3), device="cpu"), [], np.zeros((2, 3), np.float32))
case("ones", lambda: ts.ones(3, dtype=np.int16), [], np.ones(3, np.int16))
case("full of a large integer", lambda: ts.full((2,), 2**62 + 1), [], np.full(2, 2**62 + 1))
case("full of a bool", lambda: ts.full((), True), [], np.array(True))
case("full of a float", lambda: ts.full(2, 0.5), [], f32([0.5, 0.5]))
like_numpy("zeros_like", N)
like_numpy("ones_like", N, dtype=np.float16)
like_numpy("full_like", N, fill_value=7)
case("arange", lambda: ts.arange(4), [], np.arange(4))
case("arange of floats", lambda: ts.arange(1, 2, 0.25), [], f32([1, 1.25, 1.5, 1.75]))
case("arange downwards", lambda: ts.arange(5, 0, -2, dtype="i8"), [], np.int8([5, 3, 1]))
case("linspace", lambda: ts.linspace(1, 2, 4, endpoint=False), [], f32([1, 1.25, 1.5, 1.75]))
case("eye", lambda: ts.eye(2, 4, k=1), [], np.eye(2, 4, 1, np.float32))
case("random_uniform", lambda: ts.floor(ts.random_uniform(99, seed=1, low=3, high=4)), [],
     np.full(99, 3, np.float32))
case("random_normal", lambda: ts.round(ts.random_normal((9, 9), seed=1, mean=5, std=0.01)), [],
     np.full((9, 9), 5, np.float32))
case("size_of", lambda x: ts.size_of(x, -2), [X], np.int64(3))
case("to_size", lambda g, n: g[:ts.to_size(n, rounding="ceil")], [G, f32(1.5)], G[:2])

like_numpy("permute_dims", X, axes=(2, 0, 1))
like_numpy("permute_dims", f32(3), axes=())
like_numpy("matrix_transpose", X)
like_numpy("broadcast_to", G, shape=(3, 4))
for axis in (None, 0, (0, -1), ()):
    like_numpy("squeeze", X[:1, :, :1], axis=axis)
for axis in (1, (0, -1), ()):
    like_numpy("expand_dims", X, axis=axis)
case("split into parts", lambda x: ts.split(x, 2, axis=-1), [X], np.split(X, 2, -1))
case("split into sizes", lambda x: ts.split(x, sizes=[1, -1], axis=1), [X], np.split(X, [1], 1))
case("as_strided", lambda n: ts.as_strided(n, (2, 3), (1, 2), 3), [N],
     as_strided(N.ravel()[3:], (2, 3), (4, 8)))
case("bitcast", lambda n: ts.bitcast(n, "u8"), [N], N.view(np.uint8))
case("reshape", lambda x: ts.reshape(x, (-1, 6)), [X], X.reshape(-1, 6))
case("reshape to a copy", lambda x: ts.reshape(x, -1, copy=True), [X], X.ravel())
case("flatten", lambda x: ts.flatten(x, 0, 1), [X], X.reshape(6, 4))
case("unflatten", lambda x: ts.unflatten(x, -1, (2, -1)), [X], X.reshape(2, 3, 2, 2))
case("contiguous", lambda x: ts.contiguous(x.mT), [X], X.swapaxes(1, 2))
case("copy", lambda x: ts.copy(x), [X], X)
case("astype", lambda x: ts.astype(x, np.float16, copy=False), [X], X.astype(np.float16))
case("astype, saturating", lambda x: x.astype("f8e4m3fn", saturate=True).astype("f32"),
     [f32([1e6])], f32([448]))
case("to_device", lambda x: ts.to_device(x, "cpu"), [X], X)
for axis in (1, None):
    case(f"concat {axis}", lambda x, y, axis=axis: ts.concat([x, y], axis=axis), [X, Y],
         np.concatenate([X, Y], axis=axis))
case("stack", lambda x, y: ts.stack((x, y), axis=-1), [X, Y], np.stack((X, Y), -1))
case("tile", lambda n: ts.tile(n, (2, 1, 3)), [N], np.tile(N, (2, 1, 3)))
like_numpy("tril", N, k=1)
like_numpy("triu", N, k=-1)

like_numpy("take", X, PICKS, axis=-1)
like_numpy("take", G, PICKS)
case("take as a dtype", lambda w: ts.take(w, [1], axis=0, dtype="f64"), [W], np.float64(W[[1]]))
like_numpy("take_along_axis", N, PICKS, axis=1)
case("nonzero", lambda n: ts.nonzero(n % 3), [N], np.argwhere(N % 3))
case("scatter", lambda n, i: ts.scatter(n, i, np.int32([[9]]), axis=0),
     [N, np.array([[2, 0, 1, 0]])], put(N, np.array([[2, 0, 1, 0]]), 9, 0))
case("scatter, adding", lambda g: ts.scatter(g, [1, 1], f32([1, 2]), mode="add"), [G],
     G + f32([0, 3, 0, 0]))
case("scatter, keeping the larger", lambda g: ts.scatter(g, [1, 1], f32([9, 8]), mode="max"), [G],
     np.maximum(G, f32([-9, 9, -9, -9])))
case("slice_update", lambda x, g: ts.slice_update(x, np.s_[1:, ..., ::2], g[:2]), [X, G],
     np.concatenate([X[:1], put(X[1:], np.array([[[0, 2]]]), G[:2], -1)]))

for name in ("negative", "abs", "sign", "exp", "expm1", "sin", "cos", "tanh", "floor", "ceil",
             "round"):
    like_numpy(name, X)
for name in ("sqrt", "reciprocal", "log", "log1p"):
    like_numpy(name, POSITIVE)
for name in ("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "atanh"):
    like_numpy(name, np.tanh(X) / 2)
like_numpy("acosh", POSITIVE + 1)
like_numpy("atan2", X, G)
like_numpy("bitwise_invert", N)
for name in ("fmod", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift",
             "bitwise_right_shift"):
    like_numpy(name, N, np.int32([2, 3, 4, 5]))
for name in ("isnan", "isfinite", "logical_not"):
    like_numpy(name, f32([0, 1, np.nan, np.inf]))
case("rsqrt", lambda x: ts.rsqrt(x), [POSITIVE], POSITIVE**-0.5)
case("erf", lambda x: ts.erf(x), [X], erf(X))
for name in ("add", "subtract", "multiply", "divide", "pow", "maximum", "minimum"):
    like_numpy(name, POSITIVE, G)
for name in ("floor_divide", "remainder"):
    like_numpy(name, N, np.int32([2, -3, 4, 5]))
for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "logical_and",
             "logical_or", "logical_xor"):
    like_numpy(name, np.int32([[0], [1], [2]]), np.int32([0, 1]))
like_numpy("where", X > 0, X, G)
case("where, with a scalar", lambda x: ts.where(x > 0, -1, x), [X], np.where(X > 0, -1, X))
like_numpy("clip", X, min=-0.5)
case("clip between tensors", lambda x, g: ts.clip(x, g, g + 1), [X, G], np.clip(X, G, G + 1))

for name in ("sum", "prod", "mean", "var", "max", "min"):
    for options in ({}, {"axis": (0, -1), "keepdims": True}, {"axis": ()}):
        like_numpy(name, X, **options)
like_numpy("sum", N, axis=0, dtype=np.int8)
like_numpy("prod", N, axis=1, dtype=np.float32)
like_numpy("var", X, axis=1, correction=1)
like_numpy("any", N > 3, axis=1)
like_numpy("all", N, axis=0, keepdims=True)
case("vector_norm", lambda x: ts.vector_norm(x, axis=1, ord=1), [X], np.abs(X).sum(1))
like_numpy("argmax", X)
like_numpy("argmin", X, axis=0, keepdims=True)
like_numpy("cumulative_sum", G)
like_numpy("cumulative_sum", N, axis=0, dtype=np.int16, include_initial=True)
case("cumulative_prod", lambda g: ts.cumulative_prod(g), [G], np.cumprod(G))
case("cumulative_prod from 1",
     lambda n: ts.cumulative_prod(n, axis=0, dtype="i16", include_initial=True), [N],
     np.insert(np.cumprod(N, 0, np.int16), 0, 1, 0))
case("top_k", lambda x: ts.top_k(x, 2), [X], (-np.sort(-X)[..., :2], np.argsort(-X)[..., :2]))
case("top_k of the smallest that pass",
     lambda n: ts.top_k(n, 1, axis=0, mode="smallest", mask=n > 0), [N],
     (np.int32([[3, 4, 1, 2]]), np.array([[2, 2, 1, 1]])))
like_numpy("sort", X, axis=1)
case("argsort", lambda x: ts.argsort(x, descending=True), [X], np.argsort(-X))
for index, inverse, counts in itertools.product([False, True], repeat=3):
    like_numpy("unique", PICKS.ravel(), return_index=index, return_inverse=inverse,
               return_counts=counts)
for side in ("left", "right"):
    like_numpy("searchsorted", N[1], N, side=side)
for invert in (False, True):
    like_numpy("isin", N, np.int32([[6, -1], [9, 2]]), invert=invert)
BOXES = f32([[0, 0, 4, 4], [1, 0, 5, 4], [9, 9, 11, 11], [0, 0, 4, 5]])
SCORES = f32([0.6, 0.9, 0.3, 0.7])
case("nms", lambda b, s: ts.nms(b, s, 0.55), [BOXES, SCORES], np.array([1, 3, 2]))
case("nms by class",
     lambda b, s: ts.nms(b, s, 0.4, classes=[1, 0, 0, 0], score_threshold=0.5), [BOXES, SCORES],
     np.array([1, 0]))
case("nms with a limit", lambda b, s: ts.nms(b, s, 1, max_count=2), [BOXES, SCORES],
     np.array([1, 3]))

like_numpy("matmul", X, W.T)
case("det", lambda w: ts.det(w), [W[:4]], np.linalg.det(W[:4]))
case("matmul of transposes",
     lambda x, w, b: ts.matmul(x.mT, w, transpose_a=True, transpose_b=True, bias=b), [X, W, B],
     X @ W.T + B)
case("matmul as a dtype", lambda n: ts.matmul(n, n.T, dtype="f32"), [np.float16(N)], f32(N @ N.T))
SCALES = np.abs(W).max(1) / 127
ROWS = np.int8(np.round(W / SCALES[:, None]))
case("quantize_rows", lambda w: ts.quantize_rows(w), [W], (ROWS, SCALES))
case("linear", lambda x, w, b: nn.linear(x, w, b, weight_scales=SCALES), [X, ROWS, B],
     X @ ROWS.T * SCALES + B)
case("embedding", lambda i, w: nn.embedding(i, w), [PICKS, W], W[PICKS])
case("embedding_bag", lambda i, w: nn.embedding_bag(i, w), [PICKS, W], W[PICKS].mean(1))
case("embedding_bag with offsets",
     lambda w, g: nn.embedding_bag([4, 2, 0, 1], w, [0, 3], mode="sum", per_sample_weights=g,
                                   padding_idx=2),
     [W, G], np.stack([G[0] * W[4] + G[2] * W[0], G[3] * W[1]]))

case("relu", lambda x: nn.relu(x), [X], np.maximum(X, 0))
case("leaky_relu", lambda x: nn.leaky_relu(x, 0.2), [X], np.where(X > 0, X, 0.2 * X))
case("elu", lambda x: nn.elu(x, 2), [X], np.where(X > 0, X, 2 * np.expm1(X)))
case("sigmoid", lambda x: nn.sigmoid(x), [X], sigmoid(X))
case("silu", lambda x: nn.silu(x), [X], X * sigmoid(X))
case("gelu", lambda x: nn.gelu(x), [X], X * (1 + erf(X / 2**0.5)) / 2)
case("gelu by tanh", lambda x: nn.gelu(x, approximate="tanh"), [X],
     X * (1 + np.tanh((2 / math.pi) ** 0.5 * (X + 0.044715 * X**3))) / 2)
case("softmax", lambda x: nn.softmax(x, dim=0), [X], softmax(X, 0))
case("log_softmax", lambda n: nn.log_softmax(n, 1, dtype="f32"), [N], np.log(softmax(f32(N))))
case("layer_norm", lambda x, g, h: nn.layer_norm(x, (3, 4), g, h, eps=0.1), [X, G, H],
     (X - X.mean((1, 2), keepdims=True)) / np.sqrt(X.var((1, 2), keepdims=True) + 0.1) * G + H)
case("rms_norm", lambda x, g: nn.rms_norm(x, x.shape[-1:], g, 0.1), [X, G],
     X / np.sqrt((X * X).mean(-1, keepdims=True) + 0.1) * G)
case("batch_norm", lambda w, g, h: nn.batch_norm(w, g, g * g, h, -h, eps=0.1), [W, G, H],
     (W - G) / np.sqrt(G * G + 0.1) * H - H)
case("normalize", lambda x: nn.normalize(x, p=1), [X], X / np.abs(X).sum(1, keepdims=True))

Q, K, V = normal(2, 3, 4), normal(2, 5, 4), normal(2, 5, 4, seed=1)
case("attention", lambda q, k, v: nn.attention(q, k, v, causal=True, scale=0.3), [Q, K, V],
     attend(Q, K, V, np.tri(3, 5, 2, bool), 0.3))
case("attention with packed heads", lambda q, k, v: nn.attention(q, k, v, heads=2, mask=B > 0),
     [Q, K, V],
     np.concatenate([attend(*(x[..., at:at + 2] for x in (Q, K, V)), B > 0) for at in (0, 2)], -1))
case("scaled_dot_product_attention",
     lambda q, k, v: nn.scaled_dot_product_attention(q, k, v, is_causal=True), [Q, K, V],
     attend(Q, K, V, np.tri(3, 5, 0, bool)))
case("rope", lambda x: nn.rope(x, ts.arange(x.shape[1]), layout="half_split", base=100), [X],
     np.concatenate(rotate(X[..., :2], X[..., 2:], np.outer(range(3), [1, 0.1])), axis=-1))
case("rope by frequencies",
     lambda x, g: nn.rope(x, np.arange(3), layout="interleaved", frequencies=g[:2]), [X, G],
     np.stack(rotate(X[..., ::2], X[..., 1::2], np.outer(range(3), G[:2])), -1).reshape(X.shape))
CELL = sigmoid(X[..., 1:2]) * Y[..., :1] + sigmoid(X[..., :1]) * np.tanh(X[..., 2:3])
case("lstm_cell", lambda x, c: nn.lstm_cell(x, c), [X, Y[..., :1]],
     (sigmoid(X[..., 3:]) * np.tanh(CELL), CELL))

case("conv2d", lambda x, w, b: nn.conv2d(x, w, b, (2, 1), (1, 2), (1, 2), 2),
     [IMAGE, KERNEL, normal(6)],
     conv(IMAGE, KERNEL, (2, 1), (1, 2), (1, 2), 2) + normal(6)[:, None, None])
case("conv1d", lambda x: nn.conv1d(x, KERNEL[:, :, 0], padding="same", groups=2), [IMAGE[:, :, 0]],
     conv(IMAGE[:, :, :1], KERNEL[:, :, :1], (1, 1), (0, 1), (1, 1), 2)[:, :, 0, 1:])
case("max_pool2d", lambda x: nn.max_pool2d(x, (3, 2), 2, (1, 0), (1, 2)), [IMAGE],
     windows(IMAGE, (3, 2), (2, 2), (1, 0), -np.inf, (1, 2)).max((-2, -1)))
case("max_pool1d", lambda x: nn.max_pool1d(x, 3, ceil_mode=True), [X],
     np.stack([X[..., :3].max(-1), X[..., 3]], -1))
case("avg_pool2d", lambda x: nn.avg_pool2d(x, 3, (1, 2), 1), [IMAGE],
     windows(IMAGE, (3, 3), (1, 2), (1, 1)).mean((-2, -1)))
case("avg_pool1d", lambda x: nn.avg_pool1d(x, 2, padding=1, count_include_pad=False), [X],
     np.stack([X[..., 0], X[..., 1:3].mean(-1), X[..., 3]], -1))
case("pad", lambda x: nn.pad(x, (1, 0, 0, 2), value=7), [X],
     np.pad(X, [(0, 0), (0, 2), (1, 0)], constant_values=7))
for ours, theirs in {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}.items():
    case(f"pad {ours}", lambda x, mode=ours: nn.pad(x, (2, 1), mode), [X],
         np.pad(X, [(0, 0), (0, 0), (2, 1)], theirs))
case("interpolate", lambda x: nn.interpolate(x, scale_factor=2), [IMAGE],
     IMAGE.repeat(2, 2).repeat(2, 3))
case("interpolate between corners",
     lambda x: nn.interpolate(x, (2, 2), mode="bilinear", align_corners=True), [IMAGE],
     IMAGE[..., ::6, ::7])

case("less than i64", lambda n, m: ts.less(n, m), [N, np.int64([[0], [2**32], [4]])],
     np.less(N, [[0], [2**32], [4]]))

TEXTS = np.array([["a", "één\0", ""], [b"\xff", "a", "b"]], object)
case("asarray of strings", lambda: ts.asarray(TEXTS.tolist(), dtype=ts.string, device="cpu"), [],
     TEXTS)
case("equal to a string", lambda t: t == "a", [TEXTS], TEXTS == "a")
case("not equal to bytes", lambda t: b"\xff" != t, [TEXTS], TEXTS != b"\xff")  # noqa: SIM300
case("isin strings", lambda t: ts.isin(t, ["b", "", "één"]), [TEXTS],
     np.array([[False, False, True], [False, False, True]]))
case("isin no strings", lambda t: ts.isin(t, []), [TEXTS], np.zeros((2, 3), bool))
case("isin no numbers", lambda n: ts.isin(n, []), [N], np.zeros((3, 4), bool))
case("concat of strings", lambda t: ts.concat([[], t[1], ["c"]]), [TEXTS],
     np.array([b"\xff", "a", "b", "c"], object))
case("take of strings", lambda t: ts.take(t, [2, 1], axis=1), [TEXTS], TEXTS[:, [2, 1]])
TALL, WIDE = pixels(6, 2), pixels(3, 6)
FILES = np.array([png(TALL), png(WIDE)], object)
case("decode_image", lambda: ts.decode_image(png(TALL)), [], TALL)
case("decode_image of a tensor", lambda files: ts.decode_image(files[1]), [FILES], WIDE)
case("decode_images", lambda files: ts.decode_images(files, 6, fit="letterbox", fill=9), [FILES],
     (np.stack([centred(TALL, (6, 6), 9), centred(WIDE, (6, 6), 9)]), np.array([[6, 2], [3, 6]])))
case("decode_images with a crop",
     lambda: ts.decode_images([png(TALL)], (4, 2), fit="crop", resize_to=4, filter="nearest"), [],
     (TALL.repeat(2, 0).repeat(2, 1)[None, 4:8, 1:3], np.array([[6, 2]])))
# fmt: on
