"""Small calls beside another session's long matmul, and how soon stopped work frees its memory."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc
import numpy as np
from grpc_health.v1 import health_pb2, health_pb2_grpc  # type: ignore[import-untyped]
from tenside.v1 import service_pb2 as pb
from tenside.v1 import service_pb2_grpc, tensor_pb2

from bench.long_kernels import KERNELS, MATMUL, LongKernel, step
from bench.report import print_section
from bench.subject import start_server
from bench.turns import Settings

CALLS_IN_A_TURN = 300
PAUSE_SECONDS = 0.002
# Each round stops a kernel at another moment of this span, to meet its different phases.
EARLIEST_STOP, LATEST_STOP = 0.05, 0.35
# 0.13 GFLOP, which is about a millisecond.
SIDE = 400

LATENCY_METHOD = f"""
Calls come from Python through a Unix socket, one at a time and {PAUSE_SECONDS * 1e3:.0f} ms apart,
and each answer is checked. Turns of {CALLS_IN_A_TURN} calls alternate between an idle server and
one whose threads all run a matmul of 8.8 TFLOP for another session. Percentiles are over all turns.
The target for p99 beside the matmul is 20 ms.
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
        "From a cancel or a deadline to free memory, ms",
        STOP_METHOD,
        ["kernel", "cancel, median", "cancel, most", "deadline, median", "deadline, most"],
        (stop_row(settings, name) for name in KERNELS),
    )
