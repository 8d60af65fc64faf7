"""Decodes greedily with SmolLM2-135M-Instruct. A step is one stored program, and the key-value
cache stays in the session.

The server plans a program once for each set of shapes. So the cache has spare rows, which a mask
hides, and it changes its shape only when those run out.

    python examples/generate_text.py "Why is the sky blue?" --dtype q8_0

Needs a running server, huggingface_hub, safetensors and tokenizers.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import tenside as ts
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, HEADS, KEY_HEADS, HEAD_SIZE = 30, 9, 3, 64
CACHES = [f"cache/{layer}/{kind}" for layer in range(LAYERS) for kind in ("keys", "values")]
# The caches grow by this many rows at a time.
CACHE_STEP = 256
END_OF_TURN = 2

Tensors = Mapping[str, ts.Tensor]


def choose(
    weights: Tensors,
    tokens: ts.Tensor,
    positions: ts.Tensor,
    attend: Callable[[int, ts.Tensor, ts.Tensor, ts.Tensor], ts.Tensor],
) -> ts.Tensor:
    """The likeliest token after each of `tokens`. `attend` takes a layer's number, and its new
    queries, keys and values."""
    by_head = positions[:, None]

    def linear(x: ts.Tensor, name: str) -> ts.Tensor:
        return ts.nn.linear(x, weights[f"model.{name}.weight"])

    def norm(x: ts.Tensor, name: str) -> ts.Tensor:
        return ts.nn.rms_norm(x, [HEADS * HEAD_SIZE], weights[f"model.{name}.weight"], eps=1e-5)

    def rotate(x: ts.Tensor) -> ts.Tensor:
        heads = ts.unflatten(x, -1, (-1, HEAD_SIZE))
        return ts.flatten(ts.nn.rope(heads, by_head, layout="half_split", base=100_000), 1)

    x = ts.nn.embedding(tokens, weights["model.embed_tokens.weight"])
    for n in range(LAYERS):
        layer = f"layers.{n}"
        y = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(y, f"{layer}.self_attn.{part}_proj") for part in "qkv")
        x += linear(attend(n, rotate(q), rotate(k), v), f"{layer}.self_attn.o_proj")
        y = norm(x, f"{layer}.post_attention_layernorm")
        y = ts.nn.silu(linear(y, f"{layer}.mlp.gate_proj")) * linear(y, f"{layer}.mlp.up_proj")
        x += linear(y, f"{layer}.mlp.down_proj")
    return ts.argmax(linear(norm(x, "norm"), "embed_tokens"), axis=-1)


def step(weights: Tensors, caches: Tensors, tokens: ts.Tensor, positions: ts.Tensor) -> Tensors:
    """The choices, and the caches with the new rows at their ends and as many spare rows fewer at
    their starts."""
    ages = ts.arange(caches[CACHES[0]].shape[0] - 1, -1, -1)
    is_used = ages <= positions[-1]
    count = tokens.shape[0]
    results = {}

    def attend(n: int, q: ts.Tensor, k: ts.Tensor, v: ts.Tensor) -> ts.Tensor:
        keys, values = CACHES[2 * n : 2 * n + 2]
        results[keys] = k = ts.concat([caches[keys][count:], k])
        results[values] = v = ts.concat([caches[values][count:], v])
        return ts.nn.attention(q, k, v, mask=is_used, heads=HEADS, causal=True)

    return {"choices": choose(weights, tokens, positions, attend), **results}


def load_weights(session: ts.Session, dtype: str = "f32") -> Tensors:
    """The matrices get `dtype`."""
    stored = session.upload_file(hf_hub_download(MODEL, "model.safetensors"), prefix="smollm/")
    converted = {key: w.astype(dtype if w.ndim > 1 else "f32") for key, w in stored.items()}
    return session.swap("smollm/", converted)


class Decoder:
    """One conversation in a session. The last `length` rows of each cache are in use."""

    def __init__(self, session: ts.Session, weights: Tensors) -> None:
        self.length = self.capacity = 0
        empty = session.upload(np.zeros((0, KEY_HEADS * HEAD_SIZE), np.float32))
        self.caches = caches = session.bind(dict.fromkeys(CACHES, empty))
        self.step = session.program(
            lambda tokens, positions: step(weights, caches, tokens, positions), name="step"
        )
        self.grow = session.program(
            lambda: {name: ts.nn.pad(x, [0, 0, CACHE_STEP, 0]) for name, x in caches.items()},
            name="grow",
        )

    def feed(self, tokens: Sequence[int]) -> list[int]:
        keep = {name: name for name in self.caches}
        end = self.length + len(tokens)
        while self.capacity < end:
            self.grow(keep=keep)
            self.capacity += CACHE_STEP
        results = self.step(np.array(tokens, np.int64), np.arange(self.length, end), keep=keep)
        self.length = end
        return [int(choice) for choice in results["choices"]]

    def continue_from(self, tokens: Sequence[int]) -> Iterator[int]:
        while True:
            tokens = self.feed(tokens)[-1:]
            yield tokens[0]


def load_tokenizer() -> Tokenizer:
    return Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))


def prompt_for(question: str) -> str:
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def main() -> None:
    parser = argparse.ArgumentParser(description="Answers a question.")
    parser.add_argument("question")
    parser.add_argument("--dtype", default="f32", help="for the matrices, such as q8_0")
    parser.add_argument("--tokens", type=int, default=128, help="the most to generate")
    parser.add_argument("--server")
    parser.add_argument("--device")
    arguments = parser.parse_args()
    tokenizer = load_tokenizer()
    prompt = tokenizer.encode(prompt_for(arguments.question)).ids
    with ts.connect(arguments.server) as client, client.session(device=arguments.device) as session:
        decoder = Decoder(session, load_weights(session, arguments.dtype))
        tokens = itertools.islice(decoder.continue_from(prompt), arguments.tokens)
        print(
            tokenizer.decode(list(itertools.takewhile(lambda token: token != END_OF_TURN, tokens)))
        )


if __name__ == "__main__":
    main()
