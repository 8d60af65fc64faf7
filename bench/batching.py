"""Many callers with one item each, against one caller with all of the items."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from tenside.v1 import service_pb2, tensor_pb2

from bench.model_files import model_file
from bench.peer import Work, start_peer
from bench.raw_input import FOLDER, optimised_file, sentences
from bench.report import print_section, with_version
from bench.runtimes import onnx_runtime_session
from bench.subject import Subject, inline, open_stub, start_subject
from bench.turns import Settings, Turn, compare

CALLERS = 32
MLP_WIDTHS = [1024, 4096, 4096, 1024]
# The callers' first and last calls overlap less than the others, so a turn needs many.
CROWD_SECONDS = 2.0

METHOD = f"""
{CALLERS} Rust callers share a Unix socket, and each sends one item as soon as it has its last
answer. Against that, one caller sends the same {CALLERS} items in each call. The texts are
WordNet's glosses, and the MLP has seeded f32 layers of {" to ".join(map(str, MLP_WIDTHS))}. ONNX
Runtime is called once for each item, in the better of two ways: one call at a time with all
threads, or a call on each thread. For texts it also gets the better of the exported file and the
optimised one.
"""


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    singles: Sequence[service_pb2.RunRequest]
    """One for each caller."""
    whole: service_pb2.RunRequest
    """Has the items of all callers."""


def crowd_turn(subject: Subject, requests: Sequence[service_pb2.RunRequest]) -> Turn:
    """Gives the seconds in which every caller gets one answer."""
    encoded = ",".join(request.SerializeToString().hex() for request in requests)
    subject.turn("callers", encoded)
    return lambda: len(requests) * subject.turn("callers", encoded, CROWD_SECONDS)


def checked_answers(subject: Subject, case: Case) -> NDArray[np.float32]:
    """Each caller's answer, which must have the same bits alone and in a crowd."""
    stub = open_stub(subject.address)
    alone = [stub.Run(request) for request in case.singles]
    if [future.result() for future in list(map(stub.Run.future, case.singles))] != alone:
        raise RuntimeError("a caller got another answer in a crowd")
    outputs = [output for response in alone for output in response.outputs.values()]
    return np.stack([np.frombuffer(output.data, np.float32) for output in outputs])


def one_at_a_time(works: Sequence[Work], callers: int) -> Work:
    """Has this many threads share the items' calls."""
    if callers == 1:
        return lambda: [work() for work in works]
    pool = ThreadPoolExecutor(callers)
    return lambda: list(pool.map(lambda work: work(), works))


def text_work(model: Path, folder: str, texts: Sequence[str], threads: int, callers: int) -> Work:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.no_padding()
    session = onnx_runtime_session(model, {}, threads)

    def embed(text: str) -> NDArray[Any]:
        ids = np.array([tokenizer.encode(text).ids], np.int64)
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        sums: NDArray[Any] = session.run(["last_hidden_state"], inputs)[0][0].sum(axis=0)
        return np.asarray(sums / np.linalg.norm(sums))

    return one_at_a_time([functools.partial(embed, text) for text in texts], callers)


def mlp_work(model: Path, items: NDArray[np.float32], threads: int, callers: int) -> Work:
    session = onnx_runtime_session(model, {"batch": 1}, threads)

    def infer(item: NDArray[np.float32]) -> Any:
        return session.run(None, {"x": item[None]})[0][0]

    return one_at_a_time([functools.partial(infer, item) for item in items], callers)


def write_mlp(path: Path) -> None:
    import onnx
    from onnx import helper, numpy_helper

    random = np.random.default_rng(0)
    nodes, weights, x = [], [], "x"
    for nth, (inputs, outputs) in enumerate(itertools.pairwise(MLP_WIDTHS)):
        matrix = random.standard_normal((inputs, outputs), np.float32) / np.float32(inputs**0.5)
        weights.append(numpy_helper.from_array(matrix, f"w{nth}"))
        weights.append(numpy_helper.from_array(matrix[0], f"b{nth}"))
        nodes.append(helper.make_node("Gemm", [x, f"w{nth}", f"b{nth}"], [f"sums{nth}"]))
        x = f"x{nth}"
        nodes.append(helper.make_node("Relu", [f"sums{nth}"], [x]))
    given, result = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", width])
        for name, width in [("x", MLP_WIDTHS[0]), (x, MLP_WIDTHS[-1])]
    )
    graph = helper.make_graph(nodes, "mlp", [given], [result], weights)
    opsets = [helper.make_opsetid("", 21)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)


def row(
    settings: Settings, subject: Subject, case: Case, peers: Sequence[Callable[[int, int], Work]]
) -> list[str]:
    """Each of `peers` sets ONNX Runtime up, given its threads for a call and its callers."""
    turns = {"crowd": crowd_turn(subject, case.singles), "whole": subject.prepare(case.whole)}
    answers = checked_answers(subject, case)
    ways = sorted({(settings.threads, 1), (1, settings.threads)})
    with contextlib.ExitStack() as stack:
        for nth, (setup, way) in enumerate(itertools.product(peers, ways)):
            peer = stack.enter_context(start_peer())
            turns[f"peer {nth}"] = peer.prepare(setup, *way)
            if not np.allclose(np.asarray(peer.result()), answers, atol=1e-4):
                raise RuntimeError("the peer gave other answers")
        crowd, whole, *of_peers = compare(turns, settings.rounds).values()
    theirs = min(of_peers)
    return [
        case.name,
        *(f"{CALLERS / seconds:.0f}" for seconds in (crowd, whole, theirs)),
        settings.score(f"{case.name}, {CALLERS} callers against one", whole / crowd, 0.8),
        settings.score(f"{case.name}, {CALLERS} callers: ONNX Runtime", theirs / crowd, 1.5),
    ]


def text_row(settings: Settings, subject: Subject) -> list[str]:
    folder = snapshot_download(FOLDER, allow_patterns=["*.json", "model.safetensors"])
    program = subject.session.import_model(folder, name="shared/embed").name
    texts = sentences()[:CALLERS]

    def request(own: Sequence[str]) -> service_pb2.RunRequest:
        inputs = {"texts": tensor_pb2.TensorData(string_values=own)}
        return service_pb2.RunRequest(program=program, inputs=inputs)

    with start_peer() as exporter:
        files = [model_file("minilm"), exporter.call(optimised_file, settings.folder)]
    case = Case("MiniLM", [request([text]) for text in texts], request(texts))
    peers = [functools.partial(text_work, file, folder, texts) for file in files]
    return row(settings, subject, case, peers)


def mlp_row(settings: Settings, subject: Subject) -> list[str]:
    path = settings.folder / "mlp.onnx"
    write_mlp(path)
    program = subject.session.import_model(path, name="shared/mlp").name
    items = np.random.default_rng(1).standard_normal((CALLERS, MLP_WIDTHS[0]), np.float32)

    def request(own: NDArray[np.float32]) -> service_pb2.RunRequest:
        return service_pb2.RunRequest(program=program, inputs={"x": inline(own)})

    case = Case("a wide MLP", [request(item[None]) for item in items], request(items))
    return row(settings, subject, case, [functools.partial(mlp_work, path, items)])


def rows(settings: Settings, subject: Subject) -> Iterator[list[str]]:
    yield text_row(settings, subject)
    yield mlp_row(settings, subject)


def run(settings: Settings) -> None:
    peer = with_version("ONNX Runtime", "onnxruntime")
    head = ["model", f"{CALLERS} callers", "one caller", peer]
    head += [f"{CALLERS} callers / one", f"{CALLERS} callers / ONNX Runtime"]
    with start_subject(settings) as subject:
        print_section("Batching, items a second", METHOD, head, rows(settings, subject))
