"""all-MiniLM-L6-v2, the example's stored program, against ONNX Runtime."""

from collections.abc import Iterator

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tenside.v1 import service_pb2

from bench.peer import Peer, Work, start_peer
from bench.report import print_section, with_version
from bench.subject import Subject, inline, start_subject
from bench.turns import Settings, compare
from examples import embed_sentences

ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
SHAPES = [(1, 32), (32, 128)]

METHOD = f"""
Tenside is timed from the Rust client through a Unix socket: token ids go in, and pooled unit
vectors come back. ONNX Runtime is timed in its own process on {ONNX_MODEL}, and stops before the
pooling.
"""


def onnx_work(ids: NDArray[np.int64], expected: NDArray[np.float32], threads: int) -> Work:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, "onnx/model.onnx"), options)
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    pooled = session.run(None, inputs)[0].mean(axis=1)
    if not np.all(np.sum(pooled * expected, axis=1) > 0.9999 * np.linalg.norm(pooled, axis=1)):
        raise RuntimeError("ONNX Runtime and Tenside gave other embeddings")
    return lambda: session.run(None, inputs)


def rows(settings: Settings, subject: Subject, peer: Peer) -> Iterator[list[str]]:
    file = hf_hub_download(embed_sentences.MODEL, "model.safetensors")
    weights = subject.session.upload_file(file, prefix="shared/minilm/")
    program = subject.session.program(
        lambda ids, mask: embed_sentences.embed(weights, ids, mask), name="shared/embed"
    )
    for shape in SHAPES:
        ids, mask = np.random.default_rng(0).integers(1000, 30_000, shape), np.ones(shape, bool)
        inputs = {"ids": inline(ids), "mask": inline(mask)}
        turn = subject.prepare(service_pb2.RunRequest(program=program.name, inputs=inputs))
        in_onnx = peer.prepare(onnx_work, ids, program(ids, mask), settings.threads)
        ours, theirs = compare({"Tenside": turn, "ONNX": in_onnx}, settings.rounds).values()
        label = "\N{MULTIPLICATION SIGN}".join(map(str, shape))
        ratio = settings.score(f"MiniLM, {label} tokens: ONNX Runtime", theirs / ours, 1.0)
        yield [label, f"{ours * 1e3:.1f}", f"{theirs * 1e3:.1f}", ratio]


def run(settings: Settings) -> None:
    head = ["tokens", "Tenside", with_version("ONNX Runtime", "onnxruntime"), "theirs / ours"]
    with start_subject(settings) as subject, start_peer() as peer:
        print_section("all-MiniLM-L6-v2, ms", METHOD, head, rows(settings, subject, peer))
