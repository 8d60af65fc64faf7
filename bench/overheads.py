"""What the server costs apart from its kernels, and how that grows."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import tenside as ts
from tenside.v1 import service_pb2 as pb

from bench.calls import operands, request
from bench.report import print_section
from bench.subject import Subject, inline, memory_bytes, open_stub, start_server, start_subject
from bench.turns import Settings, Turn, compare

STEPS = 1000
IDLE_SECONDS = 2

METHOD = f"""
A step's time is that of a whole call from Rust to a stored program of {STEPS} ops on 4 by 4
tensors, over {STEPS}. Every other op is a matmul or a softmax. The server is ready once a new
process has answered a first call. It is then left alone for {IDLE_SECONDS} s.
"""

SHAPES = 8

SHAPES_METHOD = f"""
Calls from Rust to a stored program of small ops, whose input has from 1 to {SHAPES} rows. The first
figure is the mean over those shapes when each is repeated, and the second when they take turns. The
target for the ratio is 1.1 at most.
"""

GROWTH_METHOD = """
A call from Rust, at two sizes. The first two rows bind one name, on a server that holds that many
names or sessions, so their ratio should be 1. In the others the work grows, so it may be 10.
"""


def steps_turn(subject: Subject, steps: int) -> Turn:
    def tiny_ops(x: ts.Tensor) -> ts.Tensor:
        y = x
        for _ in range(steps // 4):
            y = ts.nn.softmax(((y + x) @ x) * 2, dim=-1)
        return y

    program = subject.session.program(tiny_ops, name="shared/tiny")
    x = inline(np.eye(4, dtype=np.float32))
    return subject.prepare(pb.RunRequest(program=program.name, inputs={"x": x}))


def binding_turn(subject: Subject) -> Turn:
    binding = request(*operands())
    binding.keep["y"] = "shared/y"
    return subject.prepare(binding)


def names_turn(subject: Subject, names: int) -> Turn:
    stub = open_stub(subject.address)
    for first in range(0, names, 1000):
        keep = {str(nth): f"shared/{nth}" for nth in range(first, first + 1000)}
        stub.Run(pb.RunRequest(inputs=dict.fromkeys(keep, inline(np.zeros(1))), keep=keep))
    return binding_turn(subject)


def sessions_turn(subject: Subject, sessions: int) -> Turn:
    stub = open_stub(subject.address)
    for _ in range(sessions):
        stub.CreateSession(pb.CreateSessionRequest(ttl={"seconds": 600}))
    return binding_turn(subject)


def bytes_turn(subject: Subject, size: int) -> Turn:
    x = inline(np.zeros(size, np.uint8))
    return subject.prepare(pb.RunRequest(inputs={"x": x}, keep={"x": "shared/x"}))


# Each with its smaller size.
GROWING: dict[str, tuple[Callable[[Subject, int], Turn], int]] = {
    "names": (names_turn, 5000),
    "sessions": (sessions_turn, 500),
    "steps": (steps_turn, 400),
    "bytes of input": (bytes_turn, 1_000_000),
}


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


@contextlib.contextmanager
def answering(settings: Settings) -> Iterator[tuple[int, float]]:
    """A new server's process id, and the seconds until its first answer."""
    start = time.perf_counter()
    with start_server(settings) as (server, address):
        open_stub(address).Run(request(*operands()))
        yield server.pid, time.perf_counter() - start


def seconds_to_answer(settings: Settings) -> float:
    with answering(settings) as (_, seconds):
        return seconds


def fixed_rows(settings: Settings) -> Iterator[list[str]]:
    with start_subject(settings) as subject:
        [call] = compare({"steps": steps_turn(subject, STEPS)}, settings.rounds).values()
    yield ["a step, \N{MICRO SIGN}s", f"{call / STEPS * 1e6:.2f}", "2"]
    ready = statistics.median(seconds_to_answer(settings) for _ in range(settings.rounds))
    yield ["until ready, ms", f"{ready * 1e3:.1f}", "50"]
    with answering(settings) as (pid, _):
        time.sleep(0.1)
        before = cpu_seconds(pid)
        time.sleep(IDLE_SECONDS)
        yield ["resident when idle, MiB", f"{memory_bytes(pid, 'VmRSS') / 2**20:.1f}", "20"]
        yield ["CPU time when idle, ms", f"{(cpu_seconds(pid) - before) * 1e3:.2f}", "0"]


def growth_rows(settings: Settings) -> Iterator[list[str]]:
    start = functools.partial(start_subject, settings)
    for name, (turn, size) in GROWING.items():
        with start() as first, start() as second:
            turns = {"small": turn(first, size), "large": turn(second, 10 * size)}
            small, large = compare(turns, settings.rounds).values()
        times = (f"{seconds * 1e6:.0f}" for seconds in (small, large))
        yield [f"{size:,} {name}", *times, f"{large / small:.1f}"]


def shapes_row(subject: Subject, steps: int, rounds: int) -> list[str]:
    def layers(x: ts.Tensor, w: ts.Tensor) -> ts.Tensor:
        for _ in range(steps // 4):
            x = ts.nn.softmax((x @ w + x) * 2, dim=-1)
        return x

    program = subject.session.program(layers, name="shared/layers")
    w = inline(np.eye(4, dtype=np.float32))
    inputs = [{"x": inline(np.ones((1 + nth, 4), np.float32)), "w": w} for nth in range(SHAPES)]
    requests = [pb.RunRequest(program=program.name, inputs=each) for each in inputs]
    # Each shape's turn is next to one of all shapes, so that a drift in speed falls on both alike.
    turns = {}
    for nth, each in enumerate(requests):
        turns[f"steady {nth}"] = subject.prepare(*[each] * SHAPES)
        turns[f"in turn {nth}"] = subject.prepare(*requests)
    times = list(compare(turns, rounds).values())
    steady, in_turn = statistics.mean(times[::2]), statistics.mean(times[1::2])
    cells = (f"{seconds / SHAPES * 1e6:.0f}" for seconds in (steady, in_turn))
    return [str(steps), *cells, f"{in_turn / steady:.2f}"]


def shapes_rows(settings: Settings) -> Iterator[list[str]]:
    with start_subject(settings) as subject:
        for steps in (40, STEPS):
            yield shapes_row(subject, steps, settings.rounds)


def run(settings: Settings) -> None:
    print_section("Overheads", METHOD, ["", "Tenside", "target"], fixed_rows(settings))
    head = ["steps", "one shape", "shapes in turn", "ratio"]
    print_section("Changing shapes, \N{MICRO SIGN}s", SHAPES_METHOD, head, shapes_rows(settings))
    head = ["", "at that size", "at ten times", "ratio"]
    print_section("Growth, \N{MICRO SIGN}s", GROWTH_METHOD, head, growth_rows(settings))
