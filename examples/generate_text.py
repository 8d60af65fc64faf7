"""Decodes greedily with SmolLM2-135M-Instruct. A step is one stored program, and the key-value
cache stays in the session.

    python examples/generate_text.py "Why is the sky blue?" --dtype q8_0

Needs a running server, huggingface_hub, safetensors and tokenizers.
"""

import argparse
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tenside as ts
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, HEADS, KEY_HEADS, HEAD_SIZE = 30, 9, 3, 64
CACHES = [f"cache/{layer}/{kind}" for layer in range(LAYERS) for kind in ("keys", "values")]
END_OF_TURN = 2


def step(
    weights: Mapping[str, ts.Tensor], caches: Mapping[str, ts.Tensor], tokens: ts.Tensor
) -> dict[str, ts.Tensor]:
    """The likeliest token after each of `tokens`, and the caches with those added."""
    past = caches[CACHES[0]].shape[0]
    positions = ts.arange(past, past + tokens.shape[0])[:, None]

    def linear(x: ts.Tensor, name: str) -> ts.Tensor:
        return ts.nn.linear(x, weights[f"model.{name}.weight"])

    def norm(x: ts.Tensor, name: str) -> ts.Tensor:
        return ts.nn.rms_norm(x, [HEADS * HEAD_SIZE], weights[f"model.{name}.weight"], eps=1e-5)

    def rotate(x: ts.Tensor) -> ts.Tensor:
        heads = ts.unflatten(x, -1, (-1, HEAD_SIZE))
        return ts.flatten(ts.nn.rope(heads, positions, layout="half_split", base=100_000), 1)

    results = {}
    x = ts.nn.embedding(tokens, weights["model.embed_tokens.weight"])
    for n in range(LAYERS):
        layer, (keys, values) = f"layers.{n}", CACHES[2 * n : 2 * n + 2]
        y = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(y, f"{layer}.self_attn.{part}_proj") for part in "qkv")
        results[keys] = ts.concat([caches[keys], rotate(k)])
        results[values] = ts.concat([caches[values], v])
        y = ts.nn.attention(rotate(q), results[keys], results[values], heads=HEADS, causal=True)
        x += linear(y, f"{layer}.self_attn.o_proj")
        y = norm(x, f"{layer}.post_attention_layernorm")
        y = ts.nn.silu(linear(y, f"{layer}.mlp.gate_proj")) * linear(y, f"{layer}.mlp.up_proj")
        x += linear(y, f"{layer}.mlp.down_proj")
    return {"choices": ts.argmax(linear(norm(x, "norm"), "embed_tokens"), axis=-1), **results}


class Decoder:
    """One conversation in a session, with its matrices in `dtype`."""

    def __init__(self, session: ts.Session, dtype: str = "f32") -> None:
        stored = session.upload_file(hf_hub_download(MODEL, "model.safetensors"), prefix="smollm/")
        converted = {key: w.astype(dtype if w.ndim > 1 else "f32") for key, w in stored.items()}
        weights = session.swap("smollm/", converted)
        empty = session.upload(np.zeros((0, KEY_HEADS * HEAD_SIZE), np.float32))
        session.bind(dict.fromkeys(CACHES, empty))
        caches = {name: session[name] for name in CACHES}
        self.program = session.program(lambda tokens: step(weights, caches, tokens), name="step")

    def feed(self, tokens: Sequence[int]) -> list[int]:
        results = self.program(np.array(tokens, np.int64), keep={name: name for name in CACHES})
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
        tokens = itertools.islice(
            Decoder(session, arguments.dtype).continue_from(prompt), arguments.tokens
        )
        print(
            tokenizer.decode(list(itertools.takewhile(lambda token: token != END_OF_TURN, tokens)))
        )


if __name__ == "__main__":
    main()
