"""A 16 by 16 matmul whose operands come with the call, so that the call is most of the work."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import numpy as np
from numpy.typing import NDArray
from tenside.v1 import ops_pb2, service_pb2_grpc, step_pb2, tensor_pb2
from tenside.v1 import service_pb2 as pb

from bench.peer import Work, start_peer
from bench.report import print_section, with_version
from bench.subject import Subject, inline, open_stub, start_subject
from bench.turns import Settings, compare

Array = NDArray[np.float32]

METHOD = """
A 16\N{MULTIPLICATION SIGN}16 f32 matmul whose operands and result travel with the call, through a
Unix socket. From Python, one grpcio client calls Tenside and a grpcio server that takes the same
messages to NumPy, and the figure is a call's latency, from arrays to an array. From Rust, 64
callers share a connection, the peer is Tenside's own health check, and the figure is the time
over the number of calls.
"""


def operands() -> Array:
    return np.random.default_rng(0).standard_normal((2, 16, 16), np.float32)


def request(a: Array, b: Array) -> pb.RunRequest:
    step = step_pb2.Step(outputs=["y"], matmul=ops_pb2.Matmul(a="a", b="b"))
    return pb.RunRequest(inputs={"a": inline(a), "b": inline(b)}, steps=[step], fetch=["y"])


def array(data: tensor_pb2.TensorData) -> Array:
    return np.frombuffer(data.data, np.float32).reshape(data.shape)


class NumPyService(service_pb2_grpc.TensorServiceServicer):
    def Run(self, request: pb.RunRequest, context: Any) -> pb.RunResponse:
        product = array(request.inputs["a"]) @ array(request.inputs["b"])
        return pb.RunResponse(outputs={"y": inline(product)})


_servers: list[grpc.Server] = []


def serve_numpy(address: str, threads: int) -> None:
    server = grpc.server(ThreadPoolExecutor(threads))
    service_pb2_grpc.add_TensorServiceServicer_to_server(NumPyService(), server)  # type: ignore[no-untyped-call]
    server.add_insecure_port(address)
    server.start()
    _servers.append(server)


def stop_numpy() -> None:
    _servers.pop().stop(0).wait()


def python_work(address: str) -> Work:
    stub = open_stub(address)
    a, b = operands()

    def work() -> Array:
        return array(stub.Run(request(a, b)).outputs["y"])

    np.testing.assert_allclose(work(), a @ b, atol=1e-5)
    return work


def from_python(settings: Settings, subject: Subject) -> dict[str, float]:
    address = f"unix://{settings.folder}/numpy"
    with start_peer() as server, start_peer() as ours, start_peer() as theirs:
        server.call(serve_numpy, address, settings.threads)
        try:
            turns = {
                "Tenside": ours.prepare(python_work, subject.address),
                f"{with_version('grpcio', 'grpcio')} and NumPy": theirs.prepare(
                    python_work, address
                ),
            }
            return compare(turns, settings.rounds)
        finally:
            server.call(stop_numpy)


def from_rust(settings: Settings, subject: Subject) -> dict[str, float]:
    encoded = request(*operands()).SerializeToString().hex()
    turns = {
        "Tenside": lambda: subject.turn("crowd", encoded),
        "the health check": lambda: subject.turn("health", subject.address),
    }
    return compare(turns, settings.rounds)


def rows(settings: Settings, subject: Subject) -> Iterator[list[str]]:
    for name, measure, target in (("Python", from_python, 1.3), ("Rust", from_rust, 0.6)):
        (_, ours), (peer, theirs) = measure(settings, subject).items()
        ratio = settings.score(f"a small call from {name}: {peer}", theirs / ours, target)
        yield [f"{name}, against {peer}", f"{ours * 1e6:.1f}", f"{theirs * 1e6:.1f}", ratio]


def run(settings: Settings) -> None:
    with start_subject(settings) as subject:
        head = ["from", "Tenside", "peer", "peer / Tenside"]
        print_section("Small calls, \N{MICRO SIGN}s", METHOD, head, rows(settings, subject))
