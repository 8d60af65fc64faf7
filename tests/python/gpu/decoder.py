"""The decoder of examples/generate_text.py, with seeded weights of any size."""

import dataclasses
import importlib
import math
import sys
from unittest import mock

import numpy as np
import tenside as ts

# Its decoder needs neither of these packages.
with mock.patch.dict(sys.modules, huggingface_hub=mock.Mock(), tokenizers=mock.Mock()):
    generate_text = importlib.import_module("examples.generate_text")


@dataclasses.dataclass(frozen=True)
class Sizes:
    layers: int
    heads: int
    key_heads: int
    head_size: int
    hidden: int
    vocabulary: int


SMOLLM2 = Sizes(layers=30, heads=9, key_heads=3, head_size=64, hidden=1536, vocabulary=49152)
TINY = Sizes(layers=3, heads=4, key_heads=2, head_size=8, hidden=40, vocabulary=50)


def shapes(sizes):
    width, keys = sizes.heads * sizes.head_size, sizes.key_heads * sizes.head_size
    of_layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (sizes.hidden, width),
        "mlp.up_proj": (sizes.hidden, width),
        "mlp.down_proj": (width, sizes.hidden),
    }
    yield from {"embed_tokens": (sizes.vocabulary, width), "norm": (width,)}.items()
    for layer in range(sizes.layers):
        yield from ((f"layers.{layer}.{name}", shape) for name, shape in of_layer.items())


class Decoder(generate_text.Decoder):
    """Its caches start with `past` rows in use. Unless it is `seeded`, every number is 1."""

    traced = staticmethod(generate_text.step)

    def __init__(self, session, sizes, past, seeded=True):
        random = np.random.default_rng(0)

        def tensor(shape):
            if not seeded:
                return ts.ones(shape, session=session)
            scale = shape[-1] ** -0.5 if len(shape) == 2 else 1
            return session.upload(random.standard_normal(shape, np.float32) * scale)

        self.weights = {f"model.{name}.weight": tensor(shape) for name, shape in shapes(sizes)}
        with mock.patch.multiple(
            generate_text,
            LAYERS=sizes.layers,
            HEADS=sizes.heads,
            HEAD_SIZE=sizes.head_size,
            CACHES=generate_text.CACHES[: 2 * sizes.layers],
            step=self.traced,
        ):
            super().__init__(session, self.weights)
        width = sizes.key_heads * sizes.head_size
        session.bind({name: tensor((past, width)) for name in self.caches})
        self.length = self.capacity = past


class GrowingDecoder(Decoder):
    """Its caches have no spare rows, so each run has new shapes and needs a new plan."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.capacity = math.inf

    @staticmethod
    def traced(weights, caches, tokens, positions):
        results = {}

        def attend(n, q, k, v):
            keys, values = generate_text.CACHES[2 * n : 2 * n + 2]
            results[keys] = k = ts.concat([caches[keys], k])
            results[values] = v = ts.concat([caches[values], v])
            return ts.nn.attention(q, k, v, heads=generate_text.HEADS, causal=True)

        return {"choices": generate_text.choose(weights, tokens, positions, attend), **results}
