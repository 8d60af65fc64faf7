"""f32 `x @ w.T` against NumPy, PyTorch and ONNX Runtime."""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray
from tenside.v1 import ops_pb2, service_pb2, step_pb2

from bench.peer import Peer, Work, start_peer
from bench.report import print_section, with_version
from bench.subject import Subject, start_subject
from bench.turns import Settings, Turn, compare

Array = NDArray[np.float32]
# One library's products, each ready to be called.
Products = list[Callable[[], ArrayLike]]

SHAPES = [
    (256, 256, 256),
    (1024, 1024, 1024),
    (2048, 2048, 2048),
    (128, 384, 1536),
    (1, 4096, 4096),
    (8, 4096, 4096),
    (32, 384, 100_000),
]

METHOD = """
Tenside is timed from the Rust client through a Unix socket, with its operands resident and its
results kept. The libraries are timed in their own processes, ONNX Runtime holding its weights.
Work under a millisecond is shown twice: a call for each product, and 10 ms of products on distinct
`x` in one call. The mean takes the second.
"""


def numpy_products(xs: Array, w: Array, threads: int) -> Products:
    def product(x: Array) -> Callable[[], ArrayLike]:
        return lambda: x @ w.T

    return [product(x) for x in xs]


def torch_products(xs: Array, w: Array, threads: int) -> Products:
    import torch

    torch.set_num_threads(threads)
    weights = torch.tensor(w)

    def product(x: torch.Tensor) -> Callable[[], ArrayLike]:
        return lambda: x @ weights.T

    return [product(torch.tensor(x)) for x in xs]


def onnx_products(xs: Array, w: Array, threads: int) -> Products:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["y"])],
        "matmul",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, xs.shape[1:])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(w.T, "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def product(x: Array) -> Callable[[], ArrayLike]:
        return lambda: session.run(None, {"x": x})[0]

    return [product(x) for x in xs]


LIBRARIES = {
    with_version("NumPy", "numpy"): numpy_products,
    with_version("PyTorch", "torch"): torch_products,
    with_version("ONNX Runtime", "onnxruntime"): onnx_products,
}


def check(who: str, answers: list[ArrayLike], expected: NDArray[np.float64]) -> None:
    error = np.linalg.norm(np.stack([np.asarray(y) for y in answers]) - expected)
    if not error < 1e-5 * np.linalg.norm(expected):
        raise RuntimeError(f"{who} gave a wrong product")


def library_work(
    name: str, xs: Array, w: Array, expected: NDArray[np.float64], threads: int
) -> Work:
    products = LIBRARIES[name](xs, w, threads)
    check(name, [product() for product in products], expected)

    def work() -> object:
        # Holding every result, as Tenside does, would charge the library for fresh pages.
        for product in products[:-1]:
            product()
        return products[-1]()

    return work


def tenside_turn(subject: Subject, xs: Array, w: Array, expected: NDArray[np.float64]) -> Turn:
    request = service_pb2.RunRequest()
    subject.session.upload(w, name="shared/w")
    for i, x in enumerate(xs):
        subject.session.upload(x, name=f"shared/x{i}")
        matmul = ops_pb2.Matmul(a=f"shared/x{i}", b="shared/w", transpose_b=True)
        request.steps.append(step_pb2.Step(outputs=[f"y{i}"], matmul=matmul))
        request.keep[f"y{i}"] = f"shared/y{i}"
    turn = subject.prepare(request)
    check("Tenside", [subject.session[f"shared/y{i}"].numpy() for i in range(len(xs))], expected)
    return turn


def measure(
    settings: Settings, peers: dict[str, Peer], shape: tuple[int, int, int], count: int
) -> dict[str, float]:
    """Each contender's seconds for one product, when it does `count` of them at a time."""
    m, k, n = shape
    random = np.random.default_rng(0)
    xs = random.standard_normal((count, m, k), np.float32)
    w = random.standard_normal((n, k), np.float32)
    expected = xs.astype(np.float64) @ w.T.astype(np.float64)
    with start_subject(settings) as subject:
        turns = {"Tenside": tenside_turn(subject, xs, w, expected)}
        for name, peer in peers.items():
            turns[name] = peer.prepare(library_work, name, xs, w, expected, settings.threads)
        return {name: time / count for name, time in compare(turns, settings.rounds).items()}


def ratio(seconds: dict[str, float]) -> float:
    return min(seconds[name] for name in LIBRARIES) / seconds["Tenside"]


def row(shape: tuple[int, int, int], note: str, seconds: dict[str, float]) -> list[str]:
    speeds = (f"{2 * math.prod(shape) / time / 1e9:.0f}" for time in seconds.values())
    return [
        "\N{MULTIPLICATION SIGN}".join(map(str, shape)) + note,
        *speeds,
        f"{ratio(seconds):.2f}",
    ]


def rows(settings: Settings, peers: dict[str, Peer]) -> Iterator[list[str]]:
    ratios = []
    for shape in SHAPES:
        seconds = measure(settings, peers, shape, 1)
        if (fastest := min(seconds.values())) < 1e-3:
            yield row(shape, ", a call each", seconds)
            count = math.ceil(10e-3 / fastest)
            seconds = measure(settings, peers, shape, count)
            yield row(shape, f", {count} in a call", seconds)
        else:
            yield row(shape, "", seconds)
        ratios.append(ratio(seconds))
    yield ["geometric mean", *[""] * (1 + len(peers)), f"{statistics.geometric_mean(ratios):.2f}"]


def run(settings: Settings) -> None:
    with contextlib.ExitStack() as stack:
        peers = {name: stack.enter_context(start_peer()) for name in LIBRARIES}
        head = ["m, k, n", "Tenside", *peers, "Tenside / best"]
        print_section("Matmul, f32 `x @ w.T`, GFLOP/s", METHOD, head, rows(settings, peers))
