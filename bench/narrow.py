"""f32 rows against narrow weights, beside ggml."""

import ctypes
import itertools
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
TARGETS = {1: 1.0, 64: 1.3}

METHOD = """
Tenside has `PRECISION_FAST`, and is timed from the Rust client through a Unix socket, with its
operands resident and its result kept. ggml is compiled for this CPU as llama.cpp compiles it, and
timed in its own processes with the same bytes for weights: as they are, and repacked where it has
such a kernel for this CPU.
"""


def activations(rows: int) -> Array:
    return np.random.default_rng(1).standard_normal((rows, DEPTH), np.float32)


def repacked_weights(kind: int) -> Any:
    """Empty weights in a buffer that rearranges them as they are set, or None if ggml has no such
    kernel for this type on this CPU."""
    import ggml

    registry = ggml.ggml_backend_cpu_reg()
    device = ggml.ggml_backend_reg_dev_get(registry, 0)
    address = ggml.ggml_backend_reg_get_proc_address(registry, b"ggml_backend_dev_get_extra_bufts")
    list_types = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)(address)
    for buffer_type in itertools.takewhile(bool, list_types(device)):
        context = ggml.ggml_init(ggml.ggml_init_params(1 << 20, None, True))
        weights = ggml.ggml_new_tensor_2d(context, kind, DEPTH, LINES)
        buffer = ggml.ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type)
        x = ggml.ggml_new_tensor_2d(context, ggml.GGML_TYPE_F32, DEPTH, 1)
        if ggml.ggml_backend_dev_supports_op(device, ggml.ggml_mul_mat(context, weights, x)):
            return weights
        ggml.ggml_backend_buffer_free(buffer)
    return None


def ggml_type(dtype: str) -> int:
    import ggml

    return int(getattr(ggml, f"GGML_TYPE_{dtype.upper()}"))


def can_repack(dtype: str) -> bool:
    return repacked_weights(ggml_type(dtype)) is not None


class GgmlProduct:
    def __init__(self, dtype: str, weights: bytes, repack: bool, x: Array, threads: int) -> None:
        import ggml

        self._ggml = ggml
        self._arena = np.empty(len(weights) + (32 << 20), np.uint8)
        context = ggml.ggml_init(ggml.ggml_init_params(self._arena.size, self._arena.ctypes.data))

        def matrix(dtype: str, lines: int, data: bytes) -> Any:
            tensor = ggml.ggml_new_tensor_2d(context, ggml_type(dtype), DEPTH, lines)
            ctypes.memmove(ggml.ggml_get_data(tensor), data, len(data))
            return tensor

        if repack:
            w = repacked_weights(ggml_type(dtype))
            ggml.ggml_backend_tensor_set(w, weights, 0, len(weights))
        else:
            w = matrix(dtype, LINES, weights)
        product = ggml.ggml_mul_mat(context, w, matrix("f32", len(x), x.tobytes()))
        self.result = np.ctypeslib.as_array(ggml.ggml_get_data_f32(product), (len(x), LINES))
        self._graph = ggml.ggml_new_graph(context)
        ggml.ggml_build_forward_expand(self._graph, product)
        pool = ggml.ggml_threadpool_new(ctypes.byref(ggml.ggml_threadpool_params_default(threads)))
        self._plan = ggml.ggml_graph_plan(self._graph, threads, pool)
        self._plan.work_data = (ctypes.c_uint8 * self._plan.work_size)()

    def __call__(self) -> None:
        self._ggml.ggml_graph_compute(self._graph, ctypes.byref(self._plan))


def ggml_work(dtype: str, weights: bytes, repack: bool, expected: Array, threads: int) -> Work:
    product = GgmlProduct(dtype, weights, repack, activations(len(expected)), threads)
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


def table(settings: Settings, subject: Subject, plain: Peer, repacked: Peer) -> Iterator[list[str]]:
    session, random = subject.session, np.random.default_rng(0)
    values = session.upload(random.standard_normal((LINES, DEPTH), np.float32))
    for dtype in DTYPES:
        session["shared/w"] = values.astype(dtype)
        weights = session["shared/w"].tobytes()
        peers = {"plain": plain}
        if repacked.call(can_repack, dtype):
            peers["repacked"] = repacked
        for rows, target in TARGETS.items():
            turns = {"Tenside": tenside_turn(subject, rows)}
            answer = session["shared/y"].numpy()
            for name, peer in peers.items():
                repack = peer is repacked
                turns[name] = peer.prepare(
                    ggml_work, dtype, weights, repack, answer, settings.threads
                )
            ours, *theirs = compare(turns, settings.rounds).values()
            times = [f"{time * 1e3:.2f}" for time in (ours, *theirs)] + [""] * (2 - len(theirs))
            work = f"{dtype} weights, {rows} at once: ggml"
            yield [dtype, str(rows), *times, settings.score(work, min(theirs) / ours, target)]


def run(settings: Settings) -> None:
    import ggml

    title = f"f32 rows against {LINES}\N{MULTIPLICATION SIGN}{DEPTH} narrow weights, ms"
    head = ["weights", "rows", "Tenside", f"ggml-python {ggml.__version__}", "repacked"]
    head += ["best / Tenside"]
    with start_subject(settings) as subject, start_peer() as plain, start_peer() as repacked:
        print_section(title, METHOD, head, table(settings, subject, plain, repacked))
