"""Embeds sentences with all-MiniLM-L6-v2, run wholly on the server as one stored program.

    python examples/embed_sentences.py "A cat sat." "A kitten rested." "Stocks fell."

Needs a running server, huggingface_hub, safetensors and tokenizers.
"""

import argparse
from collections.abc import Mapping, Sequence

import numpy as np
import tenside as ts
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS, HEADS, WIDTH = 6, 12, 384

Ids = NDArray[np.int64]


def embed(weights: Mapping[str, ts.Tensor], ids: ts.Tensor, mask: ts.Tensor) -> ts.Tensor:
    """Unit vectors for `[batch, length]` token ids, of which those with a true mask count."""

    def linear(x: ts.Tensor, name: str) -> ts.Tensor:
        return ts.nn.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(x: ts.Tensor, name: str) -> ts.Tensor:
        weight, bias = weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"]
        return ts.nn.layer_norm(x, [WIDTH], weight, bias, eps=1e-12)

    x = ts.nn.embedding(ids, weights["embeddings.word_embeddings.weight"])
    x += ts.nn.embedding(ts.arange(ids.shape[1]), weights["embeddings.position_embeddings.weight"])
    x = norm(x + weights["embeddings.token_type_embeddings.weight"][0], "embeddings")
    seen = mask[:, None, None, :]
    for layer in (f"encoder.layer.{n}" for n in range(LAYERS)):
        q, k, v = (
            linear(x, f"{layer}.attention.self.{part}") for part in ("query", "key", "value")
        )
        attended = ts.nn.attention(q, k, v, mask=seen, heads=HEADS)
        x = norm(
            linear(attended, f"{layer}.attention.output.dense") + x, f"{layer}.attention.output"
        )
        hidden = ts.nn.gelu(linear(x, f"{layer}.intermediate.dense"))
        x = norm(linear(hidden, f"{layer}.output.dense") + x, f"{layer}.output")
    return pool(x, mask)


def pool(x: ts.Tensor, mask: ts.Tensor) -> ts.Tensor:
    """The unit vector along the mean of the tokens that count, which is also along their sum."""
    return ts.nn.normalize(ts.sum(ts.where(mask[..., None], x, 0), axis=1), dim=-1)


def store(session: ts.Session) -> ts.Program:
    weights = session.upload_file(hf_hub_download(MODEL, "model.safetensors"), prefix="minilm/")
    return session.program(lambda ids, mask: embed(weights, ids, mask), name="minilm/embed")


def tokenize(sentences: Sequence[str]) -> tuple[Ids, NDArray[np.bool_]]:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)
    encodings = tokenizer.encode_batch(list(sentences))
    ids = np.array([each.ids for each in encodings], np.int64)
    return ids, np.array([each.attention_mask for each in encodings], np.bool_)


def main() -> None:
    parser = argparse.ArgumentParser(description="Shows how alike each sentence is to the first.")
    parser.add_argument("sentences", nargs="+")
    parser.add_argument("--server")
    parser.add_argument("--device")
    arguments = parser.parse_args()
    with ts.connect(arguments.server) as client, client.session(device=arguments.device) as session:
        vectors = store(session)(*tokenize(arguments.sentences))
    for sentence, cosine in zip(arguments.sentences, vectors @ vectors[0], strict=True):
        print(f"{cosine:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
