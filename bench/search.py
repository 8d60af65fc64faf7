"""The top 10 of a million vectors, against FAISS, NumPy and PyTorch."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tenside as ts
from numpy.typing import NDArray
from tenside.v1 import service_pb2

from bench.peer import Work, reuse_freed_memory, start_peer
from bench.report import print_section, with_version
from bench.subject import Subject, inline, start_subject
from bench.turns import Settings, Turn, compare

Array = NDArray[np.float32]
# From queries to the rows that score best, in order.
Search = Callable[[Array], Any]

ROWS, WIDTH, BEST = 1_000_000, 384, 10

METHOD = """
Tenside is timed from the Rust client through a Unix socket. Its table is resident, the queries come
with the call, and the scores and rows come back. The libraries are timed in their own processes,
where freed memory is reused, and must find the same rows.
"""

NARROW_METHOD = """
The same search with one query, over Tenside's own narrow tables. `q8_0` has `PRECISION_FAST`. Each
must find at least eight of `f32`'s ten rows.
"""


def table() -> Array:
    return np.random.default_rng(0).standard_normal((ROWS, WIDTH), np.float32)


def queries(count: int) -> Array:
    return np.random.default_rng(1).standard_normal((count, WIDTH), np.float32)


def faiss_search(threads: int) -> Search:
    import faiss

    faiss.omp_set_num_threads(threads)
    index = faiss.IndexFlatIP(WIDTH)
    index.add(table())
    return lambda q: index.search(q, BEST)[1]


def numpy_search(threads: int) -> Search:
    vectors = table()

    def search(q: Array) -> Any:
        scores = q @ vectors.T
        best = np.argpartition(scores, -BEST)[:, -BEST:]
        return np.take_along_axis(best, np.argsort(-np.take_along_axis(scores, best, 1)), 1)

    return search


def torch_search(threads: int) -> Search:
    import torch

    torch.set_num_threads(threads)
    vectors = torch.from_numpy(table())
    return lambda q: (torch.from_numpy(q) @ vectors.T).topk(BEST).indices


LIBRARIES = {
    with_version("FAISS", "faiss-cpu"): faiss_search,
    with_version("NumPy", "numpy"): numpy_search,
    with_version("PyTorch", "torch"): torch_search,
}


@functools.cache
def library_search(name: str, threads: int) -> Search:
    reuse_freed_memory()
    return LIBRARIES[name](threads)


def library_work(name: str, expected: NDArray[np.int64], threads: int) -> Work:
    search, q = library_search(name, threads), queries(len(expected))
    if not np.array_equal(np.sort(np.asarray(search(q))), np.sort(expected)):
        raise RuntimeError(f"{name} and Tenside found other rows")
    return lambda: search(q)


def tenside_turn(subject: Subject, dtype: str, count: int) -> tuple[Turn, NDArray[np.int64]]:
    """Also gives the rows that it finds."""
    vectors, name = subject.session[f"shared/{dtype}"], f"shared/search {dtype}"
    precision: Any = "fast" if dtype == "q8_0" else "full"
    program = subject.session.program(
        lambda q: ts.top_k(ts.matmul(q, vectors.T, precision=precision), BEST), name=name
    )
    request = service_pb2.RunRequest(program=name, inputs={"q": inline(queries(count))})
    return subject.prepare(request), program(queries(count))[1]


def library_rows(settings: Settings, subject: Subject) -> Iterator[list[str]]:
    with contextlib.ExitStack() as stack:
        peers = {name: stack.enter_context(start_peer()) for name in LIBRARIES}
        for count, target in ((1, 1.3), (32, 1.9)):
            turn, found = tenside_turn(subject, "f32", count)
            turns = {"Tenside": turn}
            for name, peer in peers.items():
                turns[name] = peer.prepare(library_work, name, found, settings.threads)
            ours, *theirs = compare(turns, settings.rounds).values()
            times = (f"{time * 1e3:.0f}" for time in (ours, *theirs))
            work = f"search, {count} at once: the best library"
            yield [str(count), *times, settings.score(work, min(theirs) / ours, target)]


def narrow_rows(settings: Settings, subject: Subject) -> Iterator[list[str]]:
    turns, found = {}, {}
    for dtype in ("f32", "f16", "q8_0"):
        subject.session[f"shared/{dtype}"] = subject.session["shared/f32"].astype(dtype)
        turns[dtype], found[dtype] = tenside_turn(subject, dtype, 1)
        if len(np.intersect1d(found[dtype], found["f32"])) < 8:
            raise RuntimeError(f"the search over {dtype} found other rows")
    seconds = compare(turns, settings.rounds)
    yield ["f32", f"{seconds['f32'] * 1e3:.1f}", ""]
    for dtype, target in (("f16", 1.7), ("q8_0", 2.8)):
        work, ratio = f"search over {dtype}: our own f32", seconds["f32"] / seconds[dtype]
        yield [dtype, f"{seconds[dtype] * 1e3:.1f}", settings.score(work, ratio, target)]


def run(settings: Settings) -> None:
    with start_subject(settings) as subject:
        subject.session.upload(table(), name="shared/f32")
        title = f"The top {BEST} of 1M\N{MULTIPLICATION SIGN}{WIDTH} f32, ms"
        head = ["queries", "Tenside", *LIBRARIES, "best / Tenside"]
        print_section(title, METHOD, head, library_rows(settings, subject))
        head = ["table", "ms", "f32 / this"]
        print_section("Narrow tables", NARROW_METHOD, head, narrow_rows(settings, subject))
