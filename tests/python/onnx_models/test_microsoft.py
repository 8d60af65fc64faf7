"""The fused ops of com.microsoft, and ONNX's own attention ops, against ONNX Runtime."""

import numpy as np
import pytest
import tenside as ts
from onnx_models.graphs import assert_agree, model_of, node, single_node

pytestmark = pytest.mark.ci

MICROSOFT = {"domain": "com.microsoft"}
HEADS = 4
SIZE = 16
WIDTH = HEADS * SIZE


@pytest.fixture
def floats():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape, np.float32)


@pytest.fixture
def check(check_against_runtime):
    """Checks one node. Each length that differs between the calls is declared as unknown."""

    def check(op, names, calls, weights=None, outputs="y", opset=21, **attributes):
        shapes = {
            name: [
                lens[0] if len(set(lens)) == 1 else None
                for lens in zip(*(call[name].shape for call in calls), strict=True)
            ]
            for name in calls[0]
        }
        only = node(op, names, outputs, **(MICROSOFT | attributes))
        wanted = [name for name in outputs.split() if name != "_"]
        model = model_of([only], calls[0], wanted, weights, opset, shapes)
        check_against_runtime(model, *calls, tolerance=1e-5)

    return check


@pytest.mark.parametrize(
    ("op", "names", "attributes"),
    [
        ("Gelu", "x", {}),
        ("FastGelu", "x", {}),
        ("FastGelu", "x bias", {}),
        ("BiasGelu", "x bias", {}),
        ("QuickGelu", "x", {}),
        ("QuickGelu", "x", {"alpha": 1.0}),
        ("SimplifiedLayerNormalization", "x bias", {"domain": "", "epsilon": 0.1, "stash_type": 1}),
    ],
)
def test_functions_of_a_row(check, floats, op, names, attributes):
    calls = [{"x": floats(n, n + 1, 8)} for n in (1, 3)]
    check(op, names, calls, {"bias": floats(8)}, **attributes)


@pytest.mark.parametrize(
    ("op", "names"),
    [
        ("SkipLayerNormalization", "x skip gamma"),
        ("SkipLayerNormalization", "x skip gamma beta bias"),
        ("SkipSimplifiedLayerNormalization", "x skip gamma"),
        ("SkipSimplifiedLayerNormalization", "x skip gamma bias"),
    ],
)
def test_skip_layer_norm(check, floats, op, names):
    calls = [{"x": floats(2, n, 8), "skip": floats(rows, n, 8)} for n, rows in [(3, 2), (5, 1)]]
    weights = {name: floats(8) for name in ["gamma", "beta", "bias"]}
    check(op, names, calls, weights, "y _ _ sum", epsilon=0.01)


@pytest.mark.parametrize(
    "names",
    [
        "ids _ words places _ gamma beta",
        "ids segments words places kinds gamma beta mask",
        "ids segments words places kinds gamma beta mask positions",
    ],
)
def test_embed_layer_norm(check, floats, names):
    def call(batch, length):
        ids = np.arange(batch * length, dtype=np.int32).reshape(batch, length)
        mask = (np.arange(length) <= np.arange(batch)[:, None]).astype(np.int32)
        return {"ids": ids, "segments": ids % 2, "mask": mask, "positions": ids[:1] + 2}

    weights = {"words": floats(20, 8), "places": floats(9, 8), "kinds": floats(2, 8)}
    weights |= {"gamma": floats(8), "beta": floats(8)}
    check("EmbedLayerNormalization", names, [call(2, 3), call(3, 5)], weights, "y counts sum")


@pytest.mark.parametrize(
    ("left", "right", "attributes"),
    [
        ((2, 3, 4), (4, 5), {"alpha": 0.25}),
        ((2, 4, 3), (2, 5, 4), {"transA": 1, "transB": 1}),
        ((3, 2, 6, 4), (5, 2, 6, 4), {"transBatchA": 1, "transBatchB": 1, "transB": 1}),
        ((4,), (5, 4), {"transA": 1, "transB": 1}),
    ],
)
def test_fused_matmul(check, floats, left, right, attributes):
    check("FusedMatMul", "a b", [{"a": floats(*left), "b": floats(*right)}], **attributes)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Relu", []),
        ("Tanh", []),
        ("Sigmoid", []),
        ("LeakyRelu", [0.3]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
def test_fused_activations(check, floats, activation, parameters):
    named = dict(zip(["activation_alpha", "activation_beta"], parameters, strict=False))
    calls = [{"x": floats(n, 6)} for n in (1, 4)]
    weights = {"w": floats(5, 6), "bias": floats(5)}
    check("FusedGemm", "x w bias", calls, weights, transB=1, activation=activation, **named)

    listed = {"activation_params": parameters} if parameters else {}
    calls = [{"x": floats(2, 3, n, 6), "z": floats(2, 5, n, 6)} for n in (3, 4)]
    weights["w"] = floats(5, 3, 3, 3) / 3
    check("FusedConv", "x w bias z", calls, weights, pads=[1] * 4, activation=activation, **listed)


def padding_mask(kind, batch, queries, keys):
    ends = keys - np.arange(batch, dtype=np.int32) % 2
    if kind == "ends":
        return ends
    if kind == "ends and starts":
        return np.concatenate([ends, np.arange(batch, dtype=np.int32) % 2])
    by_key = (np.arange(keys) < ends[:, None]).astype(np.int32)
    return by_key if kind == "by key" else np.triu(np.repeat(by_key[:, None], queries, 1), -1)


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("mask", [None, "ends", "ends and starts", "by key", "by query and key"])
def test_attention_with_a_cache(check, floats, mask, unidirectional):
    def call(batch, length, past):
        return {
            "x": floats(batch, length, 12),
            "mask": padding_mask(mask or "ends", batch, length, past + length),
            "past": floats(2, batch, HEADS, past, SIZE),
        }

    weights = {"w": floats(12, 3 * WIDTH) / 3, "bias": floats(3 * WIDTH)}
    names = f"x w bias {'mask' if mask else '_'} past"
    calls = [call(2, 4, 3), call(3, 1, 5)]
    settings = {"num_heads": HEADS, "unidirectional": unidirectional}
    check("Attention", names, calls, weights, "y present", **settings)


def test_attention_with_a_bias_and_narrower_values(check, floats):
    def call(batch, length):
        mask = padding_mask("by key", batch, length, length)
        return {"x": floats(batch, length, 12), "mask": mask, "extra": floats(1, 2, length, length)}

    weights = {"w": floats(12, 20), "bias": floats(20)}
    settings = {"num_heads": 2, "qkv_hidden_sizes": [8, 8, 4], "scale": 0.1}
    calls = [call(2, 4), call(3, 5)]
    check("Attention", "x w bias mask _ extra", calls, weights, mask_filter_value=-2.0, **settings)


def test_quantised_attention(check, floats):
    def call(batch, length):
        x = np.clip(floats(batch, length, 12) * 40 + 128, 0, 255).astype(np.uint8)
        return {"x": x, "mask": padding_mask("ends", batch, length, length)}

    weights = {
        "w": np.clip(floats(12, 3 * WIDTH) * 20, -64, 63).astype(np.int8),
        "bias": floats(3 * WIDTH),
        "x_scale": np.float32(0.02),
        "w_scale": np.abs(floats(3 * WIDTH)) / 60,
        "x_zero": np.uint8(125),
        "w_zero": np.zeros(3 * WIDTH, np.int8),
    }
    names = "x w bias x_scale w_scale mask x_zero w_zero"
    check("QAttention", names, [call(2, 4), call(3, 5)], weights, num_heads=HEADS)


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize(
    ("names", "outputs", "mask"),
    [
        ("q k v", "y", "ends"),
        ("q k v bias mask", "y", "ends"),
        ("q k v bias mask extra", "y", "by key"),
        ("q k v bias mask _ past_k past_v", "y present_k present_v", "by key"),
        ("q past_k past_v bias", "y", "ends"),
    ],
)
def test_multi_head_attention(check, floats, names, outputs, mask, unidirectional):
    def call(batch, queries, keys, past):
        total = keys + past * ("present" in outputs)
        return {
            "q": floats(batch, queries, WIDTH),
            **{name: floats(batch, keys, WIDTH) for name in "kv"},
            **{f"past_{name}": floats(batch, HEADS, past, SIZE) for name in "kv"},
            "mask": padding_mask(mask, batch, queries, total),
            "extra": floats(batch, 1, queries, total),
        }

    calls = [call(2, 4, 4, 3), call(3, 1, 1 if "present" in outputs else 3, 5), call(2, 3, 5, 4)]
    settings = {"num_heads": HEADS, "unidirectional": unidirectional}
    check("MultiHeadAttention", names, calls, {"bias": floats(3 * WIDTH)}, outputs, **settings)


def waves(pairs):
    angles = np.arange(32, dtype=np.float32)[:, None] / np.arange(1, pairs + 1, dtype=np.float32)
    return {"cos": np.cos(angles), "sin": np.sin(angles)}


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(("width", "has_one_position"), [(0, False), (0, True), (8, False)])
def test_rotary_embedding(check, floats, interleaved, is_packed, width, has_one_position):
    def call(batch, length):
        shape = (batch, length, WIDTH) if is_packed else (batch, HEADS, length, SIZE)
        each = np.arange(batch * length).reshape(batch, length) * 7 % 32
        return {"x": floats(*shape), "positions": np.array([length]) if has_one_position else each}

    settings = {"interleaved": interleaved}
    if width:
        settings |= {"rotary_embedding_dim": width, "num_heads": HEADS}
    calls = [call(2, 3), call(1, 5)]
    check("RotaryEmbedding", "x positions cos sin", calls, waves((width or SIZE) // 2), **settings)


@pytest.mark.parametrize(
    ("operands", "extras", "attributes"),
    [
        ("q k v", "", {}),
        ("q k v", "cos sin", {"do_rotary": 1, "scale": 0.1}),
        ("q k v", "cos sin positions", {"do_rotary": 1}),
        ("qkv _ _", "cos sin", {"do_rotary": 1, "rotary_interleaved": 1}),
        ("q k v", "", {"local_window_size": 3}),
        ("q k v", "", {"softcap": 1.5}),
        ("q k v", "", {"causal": 0}),
        ("q k v", "_ _ _ extra", {}),
    ],
)
def test_group_query_attention(check, floats, operands, extras, attributes):
    def call(length, capacity, totals):
        batch = len(totals)
        new = {"q": floats(batch, length, WIDTH)}
        new |= {name: floats(batch, length, 2 * SIZE) for name in "kv"}
        # ONNX Runtime gives zeros for the unused part of the cache.
        is_used = np.arange(capacity)[:, None] < np.reshape(totals, (-1, 1, 1, 1)) - length
        return new | {
            "qkv": np.concatenate(list(new.values()), -1),
            **{f"past_{name}": floats(batch, 2, capacity, SIZE) * is_used for name in "kv"},
            "last": np.array(totals, np.int32) - 1,
            "total": np.array(max(totals), np.int32),
            "positions": np.arange(batch * length).reshape(batch, length) + 2,
            "extra": floats(1, HEADS, length, max(totals)),
        }

    # Prompts, a step for rows of different lengths, a second prompt, and a roomy cache.
    calls = [call(5, 0, [5, 5]), call(1, 6, [7, 4, 2]), call(3, 4, [7]), call(1, 12, [6, 3])]
    names = f"{operands} past_k past_v last total {extras}"
    settings = {"num_heads": HEADS, "kv_num_heads": 2, **attributes}
    check("GroupQueryAttention", names, calls, waves(8), "y present_k present_v", **settings)


@pytest.mark.parametrize("attributes", [{}, {"is_causal": 1}, {"is_causal": 1, "softcap": 2.0}])
def test_onnx_attention_with_unknown_lengths(check, floats, attributes):
    def call(batch, length, past):
        return {
            "q": floats(batch, length, WIDTH),
            **{name: floats(batch, length, 2 * SIZE) for name in "kv"},
            **{f"past_{name}": floats(batch, 2, past, SIZE) for name in "kv"},
            "mask": floats(length, past + length),
        }

    settings = {"domain": "", "q_num_heads": HEADS, "kv_num_heads": 2, **attributes}
    calls = [call(2, 4, 0), call(3, 2, 5)]
    names = "q k v mask past_k past_v"
    check("Attention", names, calls, None, "y present_k present_v", 24, **settings)


def test_grouped_matmul_with_unknown_lengths(s, path_of, floats):
    w, bias = floats(5, 6, 7), floats(5, 7)
    for groups in [5, "groups"]:
        shapes = {"x": ["rows", 6], "w": [groups, 6, 7], "choices": ["rows", "selections"]}
        for rows, selections in [(9, 2), (1, 3), (0, 1)]:
            x = floats(rows, 6)
            choices = np.argsort(floats(rows, 5))[:, :selections]
            inputs = {"x": x, "w": w, "choices": choices}
            model = single_node("GroupedMatMul", inputs, {"bias": bias}, opset=29, shapes=shapes)
            wanted = np.einsum("mk,mskn->msn", x, w[choices]) + bias[choices]
            assert_agree(
                s.import_model(path_of(model), name="model")(**inputs), {"y": wanted}, 1e-6
            )


def test_log_cum_sum_exp_with_an_unknown_length(s, path_of, floats):
    inputs = {"x": floats(3, 1)}
    model = single_node("LogCumSumExp", inputs, opset=29, shapes={"x": [3, "length"]}, axis=1)
    imported = s.import_model(path_of(model), name="model")
    for length in [0, 1, 2, 7, 1000]:
        x = np.sort(floats(3, length)) * np.float32([[1], [1000], [-1000]])
        wanted = np.logaddexp.accumulate(x.astype(float), axis=1)
        np.testing.assert_allclose(imported(x=x)["y"], wanted, 1e-6, 1e-6)


@pytest.mark.parametrize(
    ("op", "names", "outputs", "attributes", "cause"),
    [
        ("Attention", "x w", "y", {"num_heads": 2, "do_rotary": 1}, "do_rotary = 1"),
        ("MultiHeadAttention", "x x x", "y _ _ qk", {"num_heads": 2}, "output 3"),
        ("MultiHeadAttention", "x x x _ _ _ _ _ w", "y", {"num_heads": 2}, "input 8"),
        ("SkipLayerNormalization", "x x w", "y mean", {}, "mean"),
        ("FusedGemm", "w w", "y", {"activation": "Mish", "transB": 1}, "Mish"),
    ],
)
def test_what_is_not_implemented_is_refused(
    s, path_of, floats, op, names, outputs, attributes, cause
):
    only = node(op, names, outputs, **attributes, **MICROSOFT)
    model = model_of([only], {"x": floats(1, 3, 4)}, weights={"w": floats(4, 12)})
    with pytest.raises(ts.Unimplemented, match=f"com.microsoft.{op}.*{cause}"):
        s.import_model(path_of(model), name="model")


def test_the_domain_needs_no_opset(check_against_runtime, floats):
    inputs = {"x": floats(2, 3)}
    model = model_of([node("Gelu", "x", **MICROSOFT)], inputs)
    del model.opset_import[1:]
    check_against_runtime(model, inputs)
