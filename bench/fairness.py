"""Small calls beside a long matmul or a flood, and how soon stopped work frees its memory."""

import contextlib
import multiprocessing
import queue
import statistics
import time
from collections.abc import Callable, Iterator
from multiprocessing.synchronize import Event
from typing import Any

import grpc
import numpy as np
from grpc_health.v1 import health_pb2, health_pb2_grpc  # type: ignore[import-untyped]
from tenside.v1 import service_pb2 as pb
from tenside.v1 import service_pb2_grpc, tensor_pb2

from bench.long_kernels import KERNELS, MATMUL, LongKernel, normal, step
from bench.report import print_section
from bench.subject import start_server
from bench.turns import Settings

CALLS_IN_A_TURN = 300
PAUSE_SECONDS = 0.002
# Each round stops a kernel at another moment of this span, to meet its different phases.
EARLIEST_STOP, LATEST_STOP = 0.05, 0.35
# 0.13 GFLOP, which is about a millisecond.
SIDE = 400
FLOOD_CALLS = 200
# The sides of a flood's matmuls. The first two are in the `short` lane.
FLOOD_SIDES = [256, 640, 1536, 4096]
# A search of this table takes a millisecond or two.
TABLE_SHAPE = (20_000, 384)

LATENCY_METHOD = f"""
Calls come from Python through a Unix socket, one at a time and {PAUSE_SECONDS * 1e3:.0f} ms apart,
and each answer is checked. Turns of {CALLS_IN_A_TURN} calls alternate between an idle server and
one whose threads all run a matmul of 8.8 TFLOP for another session. Percentiles are over all turns.
The target for p99 beside the matmul is 20 ms.
"""

FLOOD_METHOD = f"""
Another process keeps {FLOOD_CALLS} square matmuls in flight, on its own connection and session. The
small calls are timed as above, and a refusal of one stops the benchmark. The target for p99 beside
the flood is 3 times the p99 alone, plus 10 ms.
"""

STOP_METHOD = f"""
One step that would run for a second or more is stopped after {EARLIEST_STOP * 1e3:.0f} to
{LATEST_STOP * 1e3:.0f} ms. The time runs from the client's cancel, or from its deadline, until
`GetSession`, asked every millisecond, shows the step's memory free. The first turn is on a
new server, whose pages are untouched. The target is 100 ms.
"""


class Session:
    """Calls through the bare stub, whose futures can be cancelled."""

    def __init__(self, channel: grpc.Channel) -> None:
        self.channel = channel
        self.stub = service_pb2_grpc.TensorServiceStub(channel)  # type: ignore[no-untyped-call]
        opened = self.stub.CreateSession(pb.CreateSessionRequest()).session
        self.headers = [("tenside-session", opened.id)]

    def run(self, request: pb.RunRequest) -> Any:
        return self.stub.Run(request, metadata=self.headers)

    def used_bytes(self) -> int:
        answer = self.stub.GetSession(pb.GetSessionRequest(), metadata=self.headers)
        return int(answer.session.memory_used_bytes)

    def prepare(self, kernel: LongKernel) -> None:
        keep = {name: name for operand in kernel.operands for name in operand.outputs}
        self.run(pb.RunRequest(steps=kernel.operands, keep=keep))

    def start(self, kernel: LongKernel, timeout: float | None = None) -> Any:
        request = pb.RunRequest(steps=[kernel.step], keep=dict.fromkeys(kernel.step.outputs, ""))
        return self.stub.Run.future(request, metadata=self.headers, timeout=timeout)

    def wait_until(self, condition: Callable[[int], bool]) -> None:
        """Polls the bytes in use."""
        deadline = time.monotonic() + 60
        while not condition(self.used_bytes()):
            if time.monotonic() > deadline:
                raise RuntimeError("the session's memory did not change within a minute")
            time.sleep(0.001)


@contextlib.contextmanager
def open_session(address: str) -> Iterator[Session]:
    """On a connection of its own."""
    options = [("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(address, options) as channel:
        session = Session(channel)
        yield session
        session.stub.CloseSession(pb.CloseSessionRequest(), metadata=session.headers)


def small_calls(session: Session) -> dict[str, Callable[[], bool]]:
    """Each makes its call, and says whether the answer was right."""
    x = np.random.default_rng(0).integers(-2, 3, (SIDE, SIDE)).astype(np.float32)

    def data(array: Any) -> tensor_pb2.TensorData:
        return tensor_pb2.TensorData(dtype="DTYPE_F32", shape=array.shape, data=array.tobytes())

    def gives(request: pb.RunRequest, wanted: Any) -> Callable[[], bool]:
        answer = data(wanted)
        return lambda: bool(session.run(request).outputs["y"] == answer)

    session.run(pb.RunRequest(inputs={"x": data(x)}, keep={"x": "x"}))
    square, corner = step("matmul", "y", a="x", b="x"), x[:8, :8]
    table = np.random.default_rng(1).integers(-8, 9, TABLE_SHAPE).astype(np.float32)
    session.run(pb.RunRequest(inputs={"table": data(table)}, keep={"table": "table"}))
    search = [
        step("matmul", "y", a="query", b="table", transpose_b=True),
        step("top_k", "y rows", input="y", k=10),
    ]
    last_row = step("slice", "y", input="y", ranges=[{"start": -1}])
    health = health_pb2_grpc.HealthStub(session.channel)
    serving = health_pb2.HealthCheckResponse(status="SERVING")
    return {
        "matmul of 8 by 8, inline": gives(
            pb.RunRequest(inputs={"x": data(corner)}, steps=[square], fetch=["y"]), corner @ corner
        ),
        f"matmul of {SIDE} by {SIDE}, resident": gives(
            pb.RunRequest(steps=[square, last_row], fetch=["y"]), x[-1:] @ x
        ),
        f"top 10 of {TABLE_SHAPE[0]:,} vectors": gives(
            pb.RunRequest(inputs={"query": data(table[:1])}, steps=search, fetch=["y"]),
            np.sort(table[:1] @ table.T)[:, :-11:-1],
        ),
        "health check": lambda: bool(health.Check(health_pb2.HealthCheckRequest()) == serving),
    }


def time_calls(call: Callable[[], bool]) -> list[float]:
    times = []
    for _ in range(CALLS_IN_A_TURN):
        time.sleep(PAUSE_SECONDS)
        began = time.perf_counter()
        is_right = call()
        times.append(time.perf_counter() - began)
        if not is_right:
            raise RuntimeError("the server gave a wrong answer")
    return times


@contextlib.contextmanager
def running_matmul(session: Session) -> Iterator[None]:
    idle = session.used_bytes()
    call = session.start(MATMUL)
    session.wait_until(lambda used: used > idle)
    yield
    if not call.cancel():
        raise RuntimeError(f"the long matmul ended before the turn did: {call.code()}")
    session.wait_until(lambda used: used <= idle)


def latency_rows(address: str, rounds: int) -> Iterator[list[str]]:
    with open_session(address) as session, open_session(address) as other:
        other.prepare(MATMUL)
        for name, call in small_calls(session).items():
            alone, beside = [], []
            for _ in range(rounds):
                alone += time_calls(call)
                with running_matmul(other):
                    beside += time_calls(call)
            figures = [*np.percentile(alone, [50, 99]), *np.percentile(beside, [50, 99, 100])]
            yield [name, *(f"{seconds * 1e3:.2f}" for seconds in figures)]


def flood(address: str, side: int, is_full: Event, should_stop: Event) -> None:
    """Replaces each call as it ends. In its own process, it leaves the timed calls the GIL."""
    with open_session(address) as session:
        kernel = LongKernel(normal("x", side, side), step("matmul", "y", a="x", b="x"))
        session.prepare(kernel)
        steps = [kernel.step, step("max", "y", input="y")]
        request = pb.RunRequest(steps=steps, fetch=["y"])
        ended: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def send() -> None:
            session.stub.Run.future(request, metadata=session.headers).add_done_callback(ended.put)

        idle = session.used_bytes()
        for _ in range(FLOOD_CALLS):
            send()
        session.wait_until(lambda used: used > idle or not ended.empty())
        is_full.set()
        while not should_stop.is_set():
            with contextlib.suppress(queue.Empty):
                ended.get(timeout=0.05).result()
                send()


@contextlib.contextmanager
def flooding(address: str, side: int) -> Iterator[None]:
    context = multiprocessing.get_context("spawn")
    is_full, should_stop = context.Event(), context.Event()
    process = context.Process(target=flood, args=(address, side, is_full, should_stop), daemon=True)
    process.start()
    try:
        if not is_full.wait(60):
            raise RuntimeError("the flood did not start within a minute")
        yield
    finally:
        should_stop.set()
        process.join()
    if process.exitcode != 0:
        raise RuntimeError("the flood failed")


def flood_rows(address: str, rounds: int) -> Iterator[list[str]]:
    with open_session(address) as session:
        calls = small_calls(session)
        del calls["health check"]
        for side in FLOOD_SIDES:
            alone: dict[str, list[float]] = {name: [] for name in calls}
            beside: dict[str, list[float]] = {name: [] for name in calls}
            for _ in range(rounds):
                for name, call in calls.items():
                    alone[name] += time_calls(call)
                with flooding(address, side):
                    for name, call in calls.items():
                        beside[name] += time_calls(call)
            for name in calls:
                figures = [*np.percentile(alone[name], [50, 99])]
                target = 3 * figures[-1] + 0.01
                figures += [*np.percentile(beside[name], [50, 99]), target]
                yield [name, str(side), *(f"{seconds * 1e3:.2f}" for seconds in figures)]


def time_to_free(session: Session, kernel: LongKernel, after: float, by_deadline: bool) -> float:
    idle = session.used_bytes()
    stop = time.perf_counter() + after
    call = session.start(kernel, after if by_deadline else None)
    session.wait_until(lambda used: used > idle or call.done())
    time.sleep(max(0, stop - time.perf_counter()))
    if not by_deadline:
        stop = time.perf_counter()
        call.cancel()
    session.wait_until(lambda used: used <= idle or (call.done() and call.code().name == "OK"))
    seconds = time.perf_counter() - stop
    if call.code().name not in ("CANCELLED", "DEADLINE_EXCEEDED"):
        raise RuntimeError(f"{kernel.step} was not stopped: {call.code().name} {call.details()}")
    return seconds


def stop_row(settings: Settings, name: str) -> list[str]:
    kernel, figures = KERNELS[name], []
    moments = np.linspace(LATEST_STOP, EARLIEST_STOP, settings.rounds).tolist()
    for by_deadline in (False, True):
        with start_server(settings) as (_, address), open_session(address) as session:
            session.prepare(kernel)
            times = [time_to_free(session, kernel, at, by_deadline) for at in moments]
        figures += [statistics.median(times), max(times)]
    return [name, *(f"{seconds * 1e3:.1f}" for seconds in figures)]


def run(settings: Settings) -> None:
    with start_server(settings) as (_, address):
        print_section(
            "Small calls beside a long matmul, ms",
            LATENCY_METHOD,
            ["call", "alone, p50", "alone, p99", "beside, p50", "beside, p99", "beside, most"],
            latency_rows(address, settings.rounds),
        )
        print_section(
            "Small calls beside a flood of matmuls, ms",
            FLOOD_METHOD,
            ["call", "side", "alone, p50", "alone, p99", "beside, p50", "beside, p99", "target"],
            flood_rows(address, settings.rounds),
        )
    print_section(
        "From a cancel or a deadline to free memory, ms",
        STOP_METHOD,
        ["kernel", "cancel, median", "cancel, most", "deadline, median", "deadline, most"],
        (stop_row(settings, name) for name in KERNELS),
    )
