"""Importing ONNX files: the program that results, and how long the import takes."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from tenside.v1 import service_pb2

from bench.model_files import MINILM, model_file
from bench.peer import Peer, start_peer
from bench.report import print_section, with_version
from bench.subject import Subject, inline, open_stub, start_subject
from bench.turns import Settings, compare, wait_until_asleep
from examples import embed_sentences

TOKEN_SHAPES = [(1, 16), (1, 128), (16, 64)]
# How many layers a file has, and their width.
FILES = [(30, 2048), (1_000, 8), (10_000, 8)]

MINILM_METHOD = f"""
{MINILM} is imported and called by a program that pools its result as the example does. Both
programs are timed from the Rust client through a Unix socket.
"""

OPENING_METHOD = """
Each file is a chain of layers, each a MatMul, an Add and a Relu, and is in the page cache. Tenside
imports it from a volume. ONNX Runtime makes a session with its default optimisations.
"""


def minilm_rows(settings: Settings, subject: Subject) -> Iterator[list[str]]:
    session = subject.session
    file = hf_hub_download(embed_sentences.MODEL, "model.safetensors")
    weights = session.upload_file(file, prefix="shared/minilm/")
    model = session.import_model(model_file("minilm"), name="shared/onnx")
    programs = {
        "written": session.program(
            lambda ids, mask: embed_sentences.embed(weights, ids, mask != 0), name="shared/written"
        ),
        "imported": session.program(
            lambda ids, mask: embed_sentences.pool(
                model(ids, mask, ids * 0)["last_hidden_state"], mask != 0
            ),
            name="shared/imported",
        ),
    }
    for shape in TOKEN_SHAPES:
        ids = np.random.default_rng(0).integers(1000, 30_000, shape)
        mask = np.ones_like(ids)
        inputs = {"ids": inline(ids), "mask": inline(mask)}
        turns = {
            label: subject.prepare(service_pb2.RunRequest(program=program.name, inputs=inputs))
            for label, program in programs.items()
        }
        first, second = (program(ids, mask) for program in programs.values())
        if not np.allclose(first, second, atol=1e-5):
            raise RuntimeError("the two programs gave other embeddings")
        written, imported = compare(turns, settings.rounds).values()
        label = "\N{MULTIPLICATION SIGN}".join(map(str, shape))
        yield [label, f"{imported * 1e3:.2f}", f"{written * 1e3:.2f}", f"{written / imported:.2f}"]


def write_chain(path: Path, layers: int, width: int) -> None:
    random = np.random.default_rng(0)
    nodes, weights = [], []
    for nth in range(layers):
        for name, shape in (f"w{nth}", (width, width)), (f"b{nth}", (width,)):
            weights.append(numpy_helper.from_array(random.random(shape, np.float32), name))
        nodes += [
            helper.make_node("MatMul", [f"x{nth}", f"w{nth}"], [f"product{nth}"]),
            helper.make_node("Add", [f"product{nth}", f"b{nth}"], [f"sum{nth}"]),
            helper.make_node("Relu", [f"sum{nth}"], [f"x{nth + 1}"]),
        ]
    first, last = (
        helper.make_tensor_value_info(f"x{nth}", onnx.TensorProto.FLOAT, ["batch", width])
        for nth in (0, layers)
    )
    graph = helper.make_graph(nodes, "chain", [first], [last], weights)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


def seconds_to_open(path: Path, threads: int) -> float:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    start = time.perf_counter()
    session = onnxruntime.InferenceSession(path, options)
    seconds = time.perf_counter() - start
    del session  # Freeing it is not part of the work.
    return seconds


def opening_rows(settings: Settings, subject: Subject, peer: Peer) -> Iterator[list[str]]:
    stub = open_stub(subject.address)
    path = settings.folder / "chain.onnx"

    def seconds_to_import() -> float:
        start = time.perf_counter()
        stub.Import(service_pb2.ImportRequest(volume="files", path=path.name, name="shared/chain"))
        seconds = time.perf_counter() - start
        stub.Release(service_pb2.ReleaseRequest(names=["shared/chain"]))
        wait_until_asleep(subject.server.pid)
        return seconds

    for layers, width in FILES:
        write_chain(path, layers, width)
        turns = {
            "Tenside": seconds_to_import,
            "ONNX": lambda: peer.call(seconds_to_open, path, settings.threads),
        }
        ours, theirs = compare(turns, settings.rounds).values()
        label = f"{3 * layers:,} nodes, {path.stat().st_size / 1e6:.1f} MB"
        yield [label, f"{ours * 1e3:.0f}", f"{theirs * 1e3:.0f}", f"{theirs / ours:.2f}"]


def run(settings: Settings) -> None:
    with start_subject(settings, f"--volume=files={settings.folder}") as subject:
        head = ["tokens", "imported", "written by hand", "written / imported"]
        print_section("Imported MiniLM, ms", MINILM_METHOD, head, minilm_rows(settings, subject))
        with start_peer() as peer:
            head = ["file", "Tenside", with_version("ONNX Runtime", "onnxruntime"), "theirs / ours"]
            rows = opening_rows(settings, subject, peer)
            print_section("Importing, ms", OPENING_METHOD, head, rows)
