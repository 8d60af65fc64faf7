"""f32 rows against narrow weights, beside ggml."""

import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tenside.v1 import ops_pb2, service_pb2, step_pb2

from bench.peer import Peer, Work, start_peer
from bench.report import print_section
from bench.subject import Subject, start_subject
from bench.turns import Settings, Turn, compare

Array = NDArray[np.float32]

LINES, DEPTH = 14336, 4096
DTYPES = ["f16", "q8_0", "q4_0", "q4_k", "q6_k"]
# For each number of rows.
TARGETS = {1: 0.9, 64: 1.5}

METHOD = """
Tenside has `PRECISION_FAST`, and is timed from the Rust client through a Unix socket, with its
operands resident and its result kept. ggml is compiled for this CPU and timed in its own process,
on its plain CPU path, with the same bytes for weights.
"""


def activations(rows: int) -> Array:
    return np.random.default_rng(1).standard_normal((rows, DEPTH), np.float32)


class GgmlProduct:
    def __init__(self, dtype: str, weights: bytes, x: Array, threads: int) -> None:
        import ggml

        self._ggml = ggml
        self._arena = np.empty(len(weights) + (32 << 20), np.uint8)
        context = ggml.ggml_init(ggml.ggml_init_params(self._arena.size, self._arena.ctypes.data))

        def matrix(dtype: str, lines: int, data: bytes) -> Any:
            kind = getattr(ggml, f"GGML_TYPE_{dtype.upper()}")
            tensor = ggml.ggml_new_tensor_2d(context, kind, DEPTH, lines)
            ctypes.memmove(ggml.ggml_get_data(tensor), data, len(data))
            return tensor

        operands = matrix(dtype, LINES, weights), matrix("f32", len(x), x.tobytes())
        product = ggml.ggml_mul_mat(context, *operands)
        self.result = np.ctypeslib.as_array(ggml.ggml_get_data_f32(product), (len(x), LINES))
        self._graph = ggml.ggml_new_graph(context)
        ggml.ggml_build_forward_expand(self._graph, product)
        pool = ggml.ggml_threadpool_new(ctypes.byref(ggml.ggml_threadpool_params_default(threads)))
        self._plan = ggml.ggml_graph_plan(self._graph, threads, pool)
        self._plan.work_data = (ctypes.c_uint8 * self._plan.work_size)()

    def __call__(self) -> None:
        self._ggml.ggml_graph_compute(self._graph, ctypes.byref(self._plan))


def ggml_work(dtype: str, weights: bytes, expected: Array, threads: int) -> Work:
    product = GgmlProduct(dtype, weights, activations(len(expected)), threads)
    product()
    if not np.linalg.norm(product.result - expected) < 2e-2 * np.linalg.norm(expected):
        raise RuntimeError(f"ggml and Tenside gave other products in {dtype}")
    return product


def tenside_turn(subject: Subject, rows: int) -> Turn:
    subject.session.upload(activations(rows), name="shared/x")
    matmul = ops_pb2.Matmul(
        a="shared/x", b="shared/w", transpose_b=True, precision=ops_pb2.PRECISION_FAST
    )
    step = step_pb2.Step(outputs=["y"], matmul=matmul)
    return subject.prepare(service_pb2.RunRequest(steps=[step], keep={"y": "shared/y"}))


def table(settings: Settings, subject: Subject, peer: Peer) -> Iterator[list[str]]:
    session, random = subject.session, np.random.default_rng(0)
    values = session.upload(random.standard_normal((LINES, DEPTH), np.float32))
    for dtype in DTYPES:
        session["shared/w"] = values.astype(dtype)
        weights = session["shared/w"].tobytes()
        for rows, target in TARGETS.items():
            turn = tenside_turn(subject, rows)
            answer = session["shared/y"].numpy()
            in_ggml = peer.prepare(ggml_work, dtype, weights, answer, settings.threads)
            ours, theirs = compare({"Tenside": turn, "ggml": in_ggml}, settings.rounds).values()
            ratio = settings.score(f"{dtype} weights, {rows} at once: ggml", theirs / ours, target)
            yield [dtype, str(rows), f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}", ratio]


def run(settings: Settings) -> None:
    import ggml

    title = f"f32 rows against {LINES}\N{MULTIPLICATION SIGN}{DEPTH} narrow weights, ms"
    head = ["weights", "rows", "Tenside", f"ggml-python {ggml.__version__}", "ggml / Tenside"]
    with start_subject(settings) as subject, start_peer() as peer:
        print_section(title, METHOD, head, table(settings, subject, peer))
