"""Tenside as a contender: a server on a Unix socket, timed from the Rust client in driver.rs."""

import contextlib
import dataclasses
import json
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
import tenside as ts
from numpy.typing import NDArray
from tenside.v1 import service_pb2, service_pb2_grpc, tensor_pb2

from bench.turns import TURN_SECONDS, Settings, Turn, wait_until_asleep


@dataclasses.dataclass(frozen=True)
class Subject:
    server: subprocess.Popen[str]
    address: str
    driver: subprocess.Popen[str]
    session: ts.Session
    """For what is not timed: placing operands under `shared/`, and checking answers."""

    def driver_times(self, work: str, operand: str, seconds: float) -> list[float]:
        """The times of one of the driver's kinds of work, done once if `seconds` is 0."""
        order = json.dumps({"work": {work: operand}, "seconds": seconds})
        print(order, file=self.driver.stdin, flush=True)
        times: list[float] = json.loads(_next_line(self.driver))
        return times

    def turn(self, work: str, operand: str, seconds: float = TURN_SECONDS) -> float:
        """The median of those times, once the server has come to rest."""
        times = self.driver_times(work, operand, seconds)
        wait_until_asleep(self.server.pid)
        return statistics.median(times)

    def prepare(self, *requests: service_pb2.RunRequest) -> Turn:
        """Times the requests together, sent one after another.

        Runs them a few times first, so that an answer checked next is from the path timed.
        """
        encoded = ",".join(request.SerializeToString().hex() for request in requests)
        self.turn("run", encoded)
        return lambda: self.turn("run", encoded)

    def private_bytes(self) -> int:
        """The server's resident memory that no file backs."""
        return memory_bytes(self.server.pid, "RssAnon")


def memory_bytes(pid: int, field: str) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.partition(f"{field}:")[2].split()[0])


def open_stub(address: str) -> service_pb2_grpc.TensorServiceStub:
    channel = grpc.insecure_channel(address)
    return service_pb2_grpc.TensorServiceStub(channel)  # type: ignore[no-untyped-call]


def inline(array: NDArray[Any]) -> tensor_pb2.TensorData:
    kind = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
    return tensor_pb2.TensorData(dtype=f"DTYPE_{kind}", shape=array.shape, data=array.tobytes())


@contextlib.contextmanager
def start_server(settings: Settings, *flags: str) -> Iterator[tuple[subprocess.Popen[str], str]]:
    """Gives the process and its address. It has no store unless the flags give one."""
    if not any(flag.startswith("--store") for flag in flags):
        flags += ("--store=memory",)
    address = f"unix://{tempfile.mkdtemp(dir=settings.folder)}/socket"
    flags = (f"--listen={address}", f"--threads={settings.threads}", "--log-level=warn", *flags)
    with _start(settings.build / "tenside", "serve", *flags) as server:
        _next_line(server)
        yield server, address


@contextlib.contextmanager
def start_subject(settings: Settings, *flags: str) -> Iterator[Subject]:
    with (
        start_server(settings, *flags) as (server, address),
        _start(settings.build / "examples/bench-driver", address) as driver,
        ts.connect(address) as client,
        client.session() as session,
    ):
        yield Subject(server, address, driver, session)


@contextlib.contextmanager
def start_driver(settings: Settings, subject: Subject) -> Iterator[Subject]:
    """The same server, from a second client."""
    with _start(settings.build / "examples/bench-driver", subject.address) as driver:
        yield dataclasses.replace(subject, driver=driver)


@contextlib.contextmanager
def _start(*command: Path | str) -> Iterator[subprocess.Popen[str]]:
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def _next_line(process: subprocess.Popen[str]) -> str:
    assert process.stdout is not None
    if line := process.stdout.readline():
        return str(line)
    raise RuntimeError(f"{process.args!r} stopped with status {process.wait()}")
