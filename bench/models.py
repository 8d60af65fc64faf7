"""Imported ONNX files, against ONNX Runtime and OpenVINO: their speed and their peak memory."""

import dataclasses
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tenside.v1 import service_pb2

from bench import runtimes
from bench.model_files import model_file, pages, pictures, tokens
from bench.peer import start_peer
from bench.report import print_section, with_version
from bench.runtimes import Call
from bench.subject import Subject, inline, memory_bytes, start_subject
from bench.turns import Settings, Turn, best_of_three, compare

BY = "\N{MULTIPLICATION SIGN}"
PEAK_SECONDS = 0.03
LENGTHS = range(5, 101)

F32_METHOD = """
Each runs the same ONNX file. Tenside is timed from the Rust client through a Unix socket: the
inputs go with the call, and the whole result comes back. The runtimes are timed in their own
processes, held to f32, with all their optimisations, shapes fixed beforehand, and no copy of an
input or a result. The FMA peak is that of a loop on registers, which takes turns with them.
Tenside's share of it counts the products and convolutions as the file writes them.
"""

INT8_METHOD = """
The same, on MiniLM with dynamic quantisation and on ResNet-50 in QDQ form, with int8 weights for
each channel and uint8 activations. The peak is still that of f32.
"""

LENGTHS_METHOD = f"""
The same, for one sentence of each length from {LENGTHS[0]} to {LENGTHS[-1]} tokens, in a shuffled
order, so nobody is told the shapes. A figure is the mean for a call.
"""

MEMORY_METHOD = """
Each row above starts a new server and a new process for ONNX Runtime. A figure is that process's
peak resident memory, from opening the model through repeated calls, less what was resident before.
ONNX Runtime's inputs are already resident then, and Tenside's count.
"""


@dataclasses.dataclass(frozen=True)
class Case:
    label: str
    file: str
    calls: Sequence[Call]
    tolerance: float = 1e-4
    """For the distance between two contenders' results, as a share of a result's spread."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    label: str
    seconds: dict[str, float]
    """For a call. Tenside comes first."""
    multiply_adds: float
    """In a call."""
    peak_rate: float
    """In multiply-adds a second."""
    our_bytes: int
    their_bytes: int

    @property
    def ratio(self) -> float:
        ours, *theirs = self.seconds.values()
        return min(theirs) / ours


def classifier(label: str, file: str, batch: int) -> Iterator[Case]:
    for count in (1, batch):
        yield Case(f"{label}, batch {count}", file, [{"pixels": pictures(count)}])


def encoder(label: str, file: str, *shapes: tuple[int, int]) -> Iterator[Case]:
    for batch, length in shapes:
        yield Case(f"{label}, {batch}{BY}{length} tokens", file, [tokens(batch, length)])


def f32_cases() -> Iterator[Case]:
    yield from classifier("ResNet-18", "resnet18", 8)
    yield from classifier("ResNet-50", "resnet50", 8)
    yield from classifier("MobileNetV2", "mobilenet_v2", 8)
    yield from classifier("MobileNetV3-Large", "mobilenet_v3", 8)
    yield from classifier("ConvNeXt-T", "convnext", 4)
    yield from classifier("ViT-B/16", "vit", 4)
    for batch in (1, 4):
        call = {"x": pages(batch, 480)}
        yield Case(f"OCR detector, {batch}{BY}480{BY}480", "ocr_detector", [call])
    yield from encoder("MiniLM", "minilm", (1, 128), (16, 64))
    yield from encoder("BERT-base", "bert", (1, 128), (8, 64))


def int8_cases() -> Iterator[Case]:
    for case in (
        *encoder("int8 MiniLM", "minilm_int8", (1, 128), (16, 64)),
        *classifier("QDQ ResNet-50", "resnet50_qdq", 8),
    ):
        # A value that rounds to the next code moves many more in the layers after it. On
        # MiniLM, the two runtimes differ from each other by 0.14, and from the f32 model by 0.2.
        yield dataclasses.replace(case, tolerance=0.3)


def lengths_case() -> Case:
    lengths = np.random.default_rng(0).permutation(LENGTHS)
    return Case("MiniLM, a new length each call", "minilm", [tokens(1, n) for n in lengths])


def check(who: str, case: Case, results: Any, expected: list[NDArray[np.float32]]) -> None:
    for result, wanted in zip(results, expected, strict=True):
        distance = np.linalg.norm(result - wanted) / np.linalg.norm(wanted - wanted.mean())
        if result.shape != wanted.shape or not distance < case.tolerance:
            raise RuntimeError(f"{who} and Tenside differ by {distance:.2g} on {case.label}")


def tenside_turn(
    subject: Subject, path: Path, calls: Sequence[Call]
) -> tuple[Turn, list[NDArray[np.float32]]]:
    """Also gives each call's result."""
    model: Any = subject.session.import_model(path, name="shared/model")
    requests = [
        service_pb2.RunRequest(
            program=model.name,
            inputs={name: inline(array) for name, array in call.items()},
            max_fetch_bytes=32 << 20,
        )
        for call in calls
    ]
    turn = subject.prepare(*requests)
    return turn, [result for call in calls for result in model(**call).values()]


def measure(settings: Settings, case: Case) -> Outcome:
    calls, threads = case.calls, settings.threads
    with start_peer() as scratch:
        path = scratch.call(model_file, case.file)
        multiply_adds = scratch.call(runtimes.count_multiply_adds, path, calls)
        sizes = scratch.call(runtimes.symbolic_sizes, path, calls[0]) if len(calls) == 1 else {}
    with start_peer() as fresh:
        theirs = fresh.call(runtimes.onnx_runtime_peak_bytes, path, calls, sizes, threads)

    with start_subject(settings) as subject, start_peer() as onnx, start_peer() as openvino:
        idle_bytes = memory_bytes(subject.server.pid, "VmRSS")
        turn, expected = tenside_turn(subject, path, calls)
        turns = {
            "Tenside": turn,
            "ONNX Runtime": onnx.prepare(runtimes.onnx_runtime_work, path, calls, sizes, threads),
            "OpenVINO": openvino.prepare(runtimes.openvino_work, path, calls, threads),
            "peak": best_of_three(lambda: subject.turn("fma", str(threads), PEAK_SECONDS)),
        }
        check("ONNX Runtime", case, onnx.result(), expected)
        check("OpenVINO", case, openvino.result(), expected)
        seconds = compare(turns, settings.rounds)
        ours = memory_bytes(subject.server.pid, "VmHWM") - idle_bytes

    peak_rate = 1 / seconds.pop("peak")
    seconds = {name: time / len(calls) for name, time in seconds.items()}
    return Outcome(case.label, seconds, multiply_adds / len(calls), peak_rate, ours, theirs)


def speed_rows(
    settings: Settings, cases: Iterable[Case], target: float, outcomes: list[Outcome]
) -> Iterator[list[str]]:
    """Also appends each case's outcome to `outcomes`."""
    for case in cases:
        outcome = measure(settings, case)
        outcomes.append(outcome)
        yield [
            case.label,
            *(f"{time * 1e3:.1f}" for time in outcome.seconds.values()),
            settings.score(f"{case.label}: the better runtime", outcome.ratio, target),
            f"{2 * outcome.peak_rate / 1e9:.0f}",
            f"{outcome.multiply_adds / outcome.seconds['Tenside'] / outcome.peak_rate:.0%}",
        ]


def f32_rows(settings: Settings, outcomes: list[Outcome]) -> Iterator[list[str]]:
    yield from speed_rows(settings, f32_cases(), 0.95, outcomes)
    mean = statistics.geometric_mean(outcome.ratio for outcome in outcomes)
    cell = settings.score("f32 models, mean: the better runtime", mean, 1.15)
    yield ["geometric mean", "", "", "", cell, "", ""]


def memory_rows(settings: Settings, outcomes: Sequence[Outcome]) -> Iterator[list[str]]:
    ratios = [outcome.their_bytes / outcome.our_bytes for outcome in outcomes]
    for outcome, ratio in zip(outcomes, ratios, strict=True):
        sizes = (f"{size / 2**20:.0f}" for size in (outcome.our_bytes, outcome.their_bytes))
        yield [outcome.label, *sizes, f"{ratio:.2f}"]
    cell = settings.score("a model's peak memory, lowest ratio: ONNX Runtime", min(ratios), 1.0)
    yield ["lowest", "", "", cell]


def run(settings: Settings) -> None:
    onnx = with_version("ONNX Runtime", "onnxruntime")
    head = ["", "Tenside", onnx, with_version("OpenVINO", "openvino"), "best / Tenside"]
    head += ["FMA peak, GFLOP/s", "Tenside's share"]
    outcomes: list[Outcome] = []
    print_section("f32 models, ms", F32_METHOD, head, f32_rows(settings, outcomes))
    rows = speed_rows(settings, int8_cases(), 1.1, outcomes)
    print_section("int8 models, ms", INT8_METHOD, head, rows)
    rows = speed_rows(settings, [lengths_case()], 1.1, outcomes)
    print_section("A model with changing shapes, ms", LENGTHS_METHOD, head, rows)
    head = ["", "Tenside", onnx, "theirs / ours"]
    print_section(
        "Peak memory of models, MiB", MEMORY_METHOD, head, memory_rows(settings, outcomes)
    )
