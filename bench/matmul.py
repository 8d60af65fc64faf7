"""`x @ w.T`: f32 against NumPy, PyTorch and ONNX Runtime, and bf16 against PyTorch."""

import contextlib
import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from tenside.v1 import ops_pb2, service_pb2, step_pb2

from bench.peer import Peer, Work, start_peer
from bench.report import cpu_features, print_section, with_version
from bench.subject import Subject, start_subject
from bench.turns import Settings, Turn, compare

Array = NDArray[Any]
# One library's products, each ready to be called. They all write into one result.
Products = list[Callable[[], Any]]

SHAPES = [
    (256, 256, 256),
    (1024, 1024, 1024),
    (2048, 2048, 2048),
    (128, 384, 1536),
    (1, 4096, 4096),
    (8, 4096, 4096),
    (32, 384, 100_000),
]
# Few rows, and sizes that fill no tile.
ODD_SHAPES = [
    (2, 4099, 3001),
    (5, 1023, 9001),
    (17, 3072, 8191),
    (31, 769, 3073),
    (47, 2501, 1001),
    (64, 1537, 4097),
]

# Without one of these, PyTorch's bf16 product is several times slower than its f32 one.
BF16_FEATURES = {"avx512_bf16", "amx_bf16", "bf16"}

METHOD = """
Tenside is timed from the Rust client through a Unix socket, with its operands resident and its
results kept. The libraries are timed in their own processes and write into a reused result,
and ONNX Runtime packs its weights once.
Work under a millisecond is shown twice: a call for each product, and 10 ms of products on distinct
`x` in one call. The mean takes the second.
"""


def numpy_products(xs: Array, w: Array, threads: int) -> Products:
    y = np.empty((xs.shape[1], len(w)), w.dtype)
    return [functools.partial(np.matmul, x, w.T, out=y) for x in xs]


def torch_products(xs: Array, w: Array, threads: int) -> Products:
    import torch

    torch.set_num_threads(threads)
    dtype = getattr(torch, w.dtype.name)
    weights = torch.tensor(w.astype(np.float32), dtype=dtype).T
    y = torch.empty(xs.shape[1], len(w), dtype=dtype)
    operands = (torch.tensor(x.astype(np.float32), dtype=dtype) for x in xs)
    return [functools.partial(torch.mm, x, weights, out=y) for x in operands]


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
    y = np.empty((xs.shape[1], len(w)), np.float32)

    def product(x: Array) -> Callable[[], Any]:
        binding = session.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)

        def run() -> Array:
            session.run_with_iobinding(binding)
            return y

        return run

    return [product(x) for x in xs]


PYTORCH = with_version("PyTorch", "torch")
LIBRARIES = {
    with_version("NumPy", "numpy"): numpy_products,
    PYTORCH: torch_products,
    with_version("ONNX Runtime", "onnxruntime"): onnx_products,
}


@dataclasses.dataclass(frozen=True)
class Contest:
    name: str
    dtype: Any
    libraries: list[str]
    against: str
    shapes: list[tuple[int, int, int]]
    mean_target: float
    lowest_target: float | None


F32 = Contest("f32", np.float32, [*LIBRARIES], "the best library", SHAPES + ODD_SHAPES, 1.05, 0.9)
BF16 = Contest("bf16", ml_dtypes.bfloat16, [PYTORCH], "PyTorch", SHAPES, 0.95, None)


def check(who: str, answers: Iterable[Any], expected: NDArray[np.float64]) -> None:
    for y, wanted in zip(answers, expected, strict=True):
        bound = 1e-5 if y.itemsize == 4 else 4e-3
        array = y.astype(np.float64) if isinstance(y, np.ndarray) else y.double().numpy()
        if not np.linalg.norm(array - wanted) < bound * np.linalg.norm(wanted):
            raise RuntimeError(f"{who} gave a wrong product")


def library_work(
    name: str, xs: Array, w: Array, expected: NDArray[np.float64], threads: int
) -> Work:
    products = LIBRARIES[name](xs, w, threads)
    check(name, (product() for product in products), expected)

    def work() -> None:
        for product in products:
            product()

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
    settings: Settings, peers: dict[str, Peer], dtype: Any, shape: tuple[int, int, int], count: int
) -> dict[str, float]:
    """Each contender's seconds for one product, when it does `count` of them at a time."""
    m, k, n = shape
    random = np.random.default_rng(0)
    xs = random.standard_normal((count, m, k), np.float32).astype(dtype)
    w = random.standard_normal((n, k), np.float32).astype(dtype)
    expected = xs.astype(np.float64) @ w.T.astype(np.float64)
    with start_subject(settings) as subject:
        turns = {"Tenside": tenside_turn(subject, xs, w, expected)}
        for name, peer in peers.items():
            turns[name] = peer.prepare(library_work, name, xs, w, expected, settings.threads)
        return {name: time / count for name, time in compare(turns, settings.rounds).items()}


def ratio(seconds: dict[str, float]) -> float:
    return min(time for name, time in seconds.items() if name in LIBRARIES) / seconds["Tenside"]


def row(shape: tuple[int, int, int], note: str, seconds: dict[str, float]) -> list[str]:
    speeds = (f"{2 * math.prod(shape) / time / 1e9:.0f}" for time in seconds.values())
    return [
        "\N{MULTIPLICATION SIGN}".join(map(str, shape)) + note,
        *speeds,
        f"{ratio(seconds):.2f}",
    ]


def rows(settings: Settings, peers: dict[str, Peer], contest: Contest) -> Iterator[list[str]]:
    ratios = []
    for shape in contest.shapes:
        seconds = measure(settings, peers, contest.dtype, shape, 1)
        if (fastest := min(seconds.values())) < 1e-3:
            yield row(shape, ", a call each", seconds)
            count = math.ceil(10e-3 / fastest)
            seconds = measure(settings, peers, contest.dtype, shape, count)
            yield row(shape, f", {count} in a call", seconds)
        else:
            yield row(shape, "", seconds)
        ratios.append(ratio(seconds))
    work = f"{contest.name} matmul, mean of {len(ratios)} shapes: {contest.against}"
    blanks = [""] * (1 + len(peers))
    mean = settings.score(work, statistics.geometric_mean(ratios), contest.mean_target)
    yield ["geometric mean", *blanks, mean]
    if contest.lowest_target:
        work = f"{contest.name} matmul, lowest ratio: {contest.against}"
        yield ["lowest", *blanks, settings.score(work, min(ratios), contest.lowest_target)]


def run(settings: Settings) -> None:
    sections = [(F32, METHOD)]
    if BF16_FEATURES & cpu_features():
        sections.append((BF16, "The same, with bf16 results."))
    for contest, method in sections:
        with contextlib.ExitStack() as stack:
            peers = {name: stack.enter_context(start_peer()) for name in contest.libraries}
            head = ["m, k, n", "Tenside", *peers, "Tenside / best"]
            title = f"Matmul, {contest.name} `x @ w.T`, GFLOP/s"
            print_section(title, method, head, rows(settings, peers, contest))
