"""Work that waits on memory, against PyTorch and against a plain copy."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tenside as ts
from numpy.typing import NDArray
from tenside.v1 import service_pb2

from bench.peer import Peer, Work, reuse_freed_memory, start_peer
from bench.report import print_section, with_version
from bench.subject import Subject, start_subject
from bench.turns import Settings, Turn, compare

SIDE = 4096

METHOD = """
Tenside is timed from the Rust client through a Unix socket, with its operands resident and its
result kept. PyTorch is timed in its own process, and writes into a reused result; its layer norm
gets freed memory again from `malloc`. The copy is Tenside's own, of `x` as it lies.
"""

# Tenside's form, and PyTorch's, which is given the module and a result to fill too.
OPS: dict[str, tuple[Callable[[Any, Any], Any], Callable[[Any, Any, Any, Any], Any]]] = {
    "add": (lambda x, y: x + y, lambda torch, x, y, out: torch.add(x, y, out=out)),
    "to f16": (lambda x, y: x.astype("f16"), lambda _, x, y, out: out.copy_(x)),
    "to bf16": (lambda x, y: x.astype("bf16"), lambda _, x, y, out: out.copy_(x)),
    "transposed copy": (lambda x, y: ts.contiguous(x.T), lambda _, x, y, out: out.copy_(x.T)),
    "softmax": (
        lambda x, y: ts.nn.softmax(x, dim=-1),
        lambda torch, x, y, out: torch.softmax(x, -1, out=out),
    ),
    # Given `out`, PyTorch would compute a new result and then copy it.
    "layer norm": (
        lambda x, y: ts.nn.layer_norm(x, [SIDE]),
        lambda torch, x, y, out: torch.layer_norm(x, [SIDE]),
    ),
    "GELU": (
        lambda x, y: ts.nn.gelu(x),
        lambda torch, x, y, out: torch.ops.aten.gelu.out(x, out=out),
    ),
}


def operands() -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal((2, SIDE, SIDE), np.float32)


def torch_work(name: str, expected: NDArray[Any], threads: int) -> Work:
    import torch

    torch.set_num_threads(threads)
    x, y = (torch.tensor(operand) for operand in operands())
    out = torch.empty_like(x, dtype=getattr(torch, expected.dtype.name))
    work = functools.partial(OPS[name][1], torch, x, y, out)
    np.testing.assert_allclose(work().float(), expected.astype(np.float32), rtol=1e-4, atol=1e-5)
    return work


def tenside_turn(subject: Subject, name: str, function: Callable[[Any, Any], Any]) -> Turn:
    subject.session.program(function, name=f"shared/{name}")
    return subject.prepare(
        service_pb2.RunRequest(
            program=f"shared/{name}",
            arguments={"x": "shared/x", "y": "shared/y"},
            keep={"result": f"shared/{name} result"},
        )
    )


def rows(settings: Settings, subject: Subject, peer: Peer) -> Iterator[list[str]]:
    for name, operand in zip("xy", operands(), strict=True):
        subject.session.upload(operand, name=f"shared/{name}")
    copy = tenside_turn(subject, "copy", lambda x, y: ts.copy(x))
    for name, (function, _) in OPS.items():
        turn = tenside_turn(subject, "op", function)
        answer = subject.session["shared/op result"].numpy()
        in_torch = peer.prepare(torch_work, name, answer, settings.threads)
        turns = {"Tenside": turn, "PyTorch": in_torch, "copy": copy}
        ours, theirs, plain = compare(turns, settings.rounds).values()
        times = (f"{time * 1e3:.1f}" for time in (ours, theirs, plain))
        ratio = settings.score(f"{name}: PyTorch", theirs / ours, 1.0)
        yield [name, *times, ratio, f"{plain / ours:.2f}"]


def run(settings: Settings) -> None:
    head = ["", "Tenside", with_version("PyTorch", "torch"), "copy"]
    head += ["PyTorch / Tenside", "copy / Tenside"]
    title = f"Elementwise and row ops on {SIDE}\N{MULTIPLICATION SIGN}{SIDE} f32, ms"
    with start_subject(settings) as subject, start_peer() as peer:
        peer.call(reuse_freed_memory)
        print_section(title, METHOD, head, rows(settings, subject, peer))
