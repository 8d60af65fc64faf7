"""Whole networks agree with NumPy. On a GPU they are fused, grouped and replayed, as no op is."""

import numpy as np
import pytest
import tenside as ts
from gpu.decoder import TINY, Decoder, GrowingDecoder, generate_text
from imports import onnx_files as onnx

WIDTH, LAYERS = 32, 4


@pytest.fixture
def s(servers):
    with ts.connect(servers.first.address) as client, client.session() as session:
        yield session


def softmax(x):
    shares = np.exp(x - x.max(-1, keepdims=True))
    return shares / shares.sum(-1, keepdims=True)


def reranker(weights):
    """An encoder of one head, whose last layer gives each token one score."""
    nodes, x = [], "tokens"

    def apply(op, *inputs):
        nodes.append(onnx.node(op, inputs, f"value{len(nodes)}"))
        return f"value{len(nodes) - 1}"

    for n in range(LAYERS):
        q, k, v = (apply("MatMul", x, f"{part}{n}") for part in "qkv")
        shares = apply("Softmax", apply("MatMul", q, apply("Transpose", k)))
        x = apply("Add", x, apply("MatMul", shares, v))
        hidden = apply("Tanh", apply("Add", apply("MatMul", x, f"up{n}"), f"bias{n}"))
        x = apply("Add", x, apply("MatMul", hidden, f"down{n}"))
        x = apply("LayerNormalization", x, f"gain{n}")
    product = apply("MatMul", x, "head")
    nodes.append(onnx.node("Add", [product, "offset"], "scores"))
    tensors = [onnx.tensor(name, array) for name, array in weights.items()]
    ends = [onnx.value("tokens", "length", WIDTH)], [onnx.value("scores", "length", 1)]
    return onnx.model(nodes, tensors, *ends)


def rerank(w, x):
    for n in range(LAYERS):
        q, k, v = (x @ w[f"{part}{n}"] for part in "qkv")
        x = x + softmax(q @ k.T) @ v
        x = x + np.tanh(x @ w[f"up{n}"] + w[f"bias{n}"]) @ w[f"down{n}"]
        centred = x - x.mean(-1, keepdims=True)
        x = centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * w[f"gain{n}"]
    return x @ w["head"] + w["offset"]


def test_an_imported_reranker(s, device, tmp_path):
    random = np.random.default_rng(0)
    shapes = {"head": (WIDTH, 1), "offset": (1,)}
    for n in range(LAYERS):
        shapes |= {f"{name}{n}": (WIDTH, WIDTH) for name in ("q", "k", "v", "up", "down")}
        shapes |= {f"{name}{n}": (WIDTH,) for name in ("bias", "gain")}
    weights = {
        name: random.standard_normal(shape, np.float32) / (8 if len(shape) == 2 else 1)
        for name, shape in shapes.items()
    }
    (tmp_path / "model.onnx").write_bytes(reranker(weights))
    model = s.import_model(tmp_path / "model.onnx", "reranker")
    for length in (12, 12, 20):
        tokens = random.standard_normal((length, WIDTH), np.float32)
        scores = model(tokens, keep={"scores": None})["scores"]
        assert scores.device == device
        np.testing.assert_allclose(scores.numpy(), rerank(weights, np.float64(tokens)), atol=1e-4)


def decode(w, caches, token):
    """Gives the next token, and adds a row to each cache."""
    half = TINY.head_size // 2
    turn = np.exp(1j * len(caches[0]) * 100_000 ** (-np.arange(half) / half))

    def norm(x, name):
        return x / np.sqrt(np.mean(x * x) + 1e-5) * w[name]

    def rotate(x):
        heads = x.reshape(-1, TINY.head_size)
        pairs = (heads[:, :half] + 1j * heads[:, half:]) * turn
        return np.hstack([pairs.real, pairs.imag])

    x = w["embed_tokens"][token]
    for n in range(TINY.layers):
        y = norm(x, f"layers.{n}.input_layernorm")
        q, k, v = (w[f"layers.{n}.self_attn.{part}_proj"] @ y for part in "qkv")
        for nth, row in enumerate([rotate(k).ravel(), v], 2 * n):
            caches[nth] = np.vstack([caches[nth], row])
        keys, values = (
            cache.reshape(len(cache), -1, TINY.head_size).repeat(TINY.heads // TINY.key_heads, 1)
            for cache in caches[2 * n : 2 * n + 2]
        )
        shares = softmax(np.einsum("hd,thd->ht", rotate(q), keys) / TINY.head_size**0.5)
        x = x + w[f"layers.{n}.self_attn.o_proj"] @ np.einsum("ht,thd->hd", shares, values).ravel()
        y = norm(x, f"layers.{n}.post_attention_layernorm")
        gate, up = (w[f"layers.{n}.mlp.{part}_proj"] @ y for part in ("gate", "up"))
        x = x + w[f"layers.{n}.mlp.down_proj"] @ (gate / (1 + np.exp(-gate)) * up)
    return np.argmax(w["embed_tokens"] @ norm(x, "norm"))


def check_decoder(decoder, feeds):
    """Each of `feeds` is the tokens of one run."""
    weights = {
        name.removeprefix("model.").removesuffix(".weight"): np.float64(tensor.numpy())
        for name, tensor in decoder.weights.items()
    }

    def used_rows():
        return [np.float64(cache.numpy())[-decoder.length :] for cache in decoder.caches.values()]

    caches = used_rows()
    for tokens in feeds:
        assert decoder.feed(tokens) == [decode(weights, caches, token) for token in tokens]
    for got, wanted in zip(used_rows(), caches, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_a_decoder_whose_cache_grows_with_each_token(s):
    check_decoder(GrowingDecoder(s, TINY, past=9), [[token] for token in range(0, 48, 8)])


def test_a_decoder_whose_cache_grows_in_steps(s, monkeypatch):
    monkeypatch.setattr(generate_text, "CACHE_STEP", 7)
    decoder = Decoder(s, TINY, past=9)
    check_decoder(decoder, [*([token] for token in range(8)), range(20, 35), [9]])
    assert (decoder.length, decoder.capacity) == (33, 37)


def test_a_long_run_of_copies_that_overlap_in_some_places(s):
    def shuffle(x):
        for nth in range(12):
            left, right = x[:, :3], x[:, 3:]
            x = ts.concat([right + nth, left * 2], axis=1)
            x = ts.nn.pad(x[1:], [0, 0, 0, 1], value=nth)
        return x

    program = s.program(shuffle)
    for start in range(3):
        x = np.arange(start, start + 20 * 8, dtype=np.float32).reshape(20, 8)
        wanted = x
        for nth in range(12):
            wanted = np.hstack([wanted[:, 3:] + nth, wanted[:, :3] * 2])
            wanted = np.pad(wanted[1:], [(0, 1), (0, 0)], constant_values=nth)
        np.testing.assert_array_equal(program(x), wanted)
