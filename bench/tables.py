"""A table of a million vectors in a store: writes, searches beside them, and a restart."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tenside as ts
from tenside.v1 import service_pb2, step_pb2, table_pb2

from bench import table_peers
from bench.peer import start_peer
from bench.report import print_section
from bench.search import BEST, ROWS, WIDTH, queries, table, tenside_turn
from bench.subject import Subject, inline, open_stub, start_driver, start_server, start_subject
from bench.turns import Settings, Turn, best_of_three, compare

TEAMS = 1000
LOAD_ROWS = 20_000
WRITERS, WRITES_PER_SECOND = 16, 200
BESIDE_SECONDS = 4.0
SEARCHERS = 32
# The key, the vector and the team.
ROW_BYTES = 8 + 4 * WIDTH + 4

METHOD = f"""
The table is under `shared/`, in a store on the machine's disk, and has {ROWS:,} rows of a key, a
random `f32[{WIDTH}]` and one of {TEAMS} teams. Calls come from the Rust client through a Unix
socket. Each upsert replaces one row, chosen at random. Before the searches beside upserts, a tenth
of the rows are replaced, so that compaction runs as it does in the long run; memory is the highest
that the server's was seen meanwhile. A restart lasts from starting the process until it listens,
and is compared with reading the store's files into new memory on as many threads.
"""


def fill(subject: Subject, name: str, vectors: Any, index: bool = False) -> None:
    columns: Any = {"vector": ("f32", [vectors.shape[1]]), "team": "i32"}
    docs = subject.session.create_table(
        name, key="i64", columns=columns, index={"vector": "bits"} if index else None
    )
    for start in range(0, len(vectors), LOAD_ROWS):
        keys = np.arange(start, min(start + LOAD_ROWS, len(vectors)))
        docs.upsert(key=keys, vector=vectors[keys], team=keys % TEAMS)
    settle(subject, name)


def settle(subject: Subject, name: str) -> None:
    stub = open_stub(subject.address)
    while stub.GetTable(table_pb2.GetTableRequest(name=name)).table.is_optimizing:
        time.sleep(0.05)


def search_request(name: str, q: Any, team: int | None = None, **fields: Any) -> Any:
    steps = []
    if team is not None:
        column = table_pb2.TableColumn(table=name, column="team")
        steps.append(step_pb2.Step(outputs=["team"], table_column=column))
        equal: Any = {"a": "team", "b_int_value": team}
        steps.append(step_pb2.Step(outputs=["passes"], equal=equal))
        fields["where"] = "passes"
    search = table_pb2.TableSearch(table=name, column="vector", queries="q", k=BEST, **fields)
    steps.append(step_pb2.Step(outputs=["keys", "scores"], table_search=search))
    return service_pb2.RunRequest(steps=steps, inputs={"q": inline(q)}, fetch=["keys", "scores"])


def found_keys(subject: Subject, request: Any) -> Any:
    keys = open_stub(subject.address).Run(request).outputs["keys"]
    return np.frombuffer(keys.data, np.int64).reshape(keys.shape)


def upserts(name: str, rows: int, callers: int = 1, per_second: int = 0) -> str:
    """The driver's order for upserts of one random row."""
    columns = {"key": np.zeros(1, np.int64), "vector": queries(1), "team": np.ones(1, np.int32)}
    upsert = table_pb2.TableUpsert(table=name, columns={each: each for each in columns})
    request = service_pb2.RunRequest(
        steps=[step_pb2.Step(table_upsert=upsert)],
        inputs={each: inline(np.asarray(values)) for each, values in columns.items()},
    )
    return f"{rows},{callers},{per_second},{request.SerializeToString().hex()}"


def row(settings: Settings, work: str, other: str, seconds: Any, target: float) -> list[str]:
    ours, theirs = seconds
    ratio = settings.score(f"{work}: {other}", theirs / ours, target)
    return [work, other, f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}", ratio, f"{target:.2f}"]


def search_rows(settings: Settings, subject: Subject) -> Iterator[list[str]]:
    subject.session.upload(table(), name="shared/f32")
    for count in (1, 32):
        plain, wanted = tenside_turn(subject, "f32", count)
        request = search_request("shared/docs", queries(count))
        if not np.array_equal(found_keys(subject, request), wanted):
            raise RuntimeError("the table and the tensor gave other rows")
        seconds = compare({"table": subject.prepare(request), "tensor": plain}, settings.rounds)
        work = f"exact search, {count} at once"
        yield row(settings, work, "a plain tensor", seconds.values(), 0.95)
    subject.session.release("shared/f32")

    narrow = search_request("shared/docs", queries(1), team=7)
    wanted = 7 + TEAMS * np.argsort(-(table()[7::TEAMS] @ queries(1)[0]))[:BEST]
    if not np.array_equal(found_keys(subject, narrow)[0], wanted):
        raise RuntimeError("the filtered search found other rows than NumPy")
    whole = subject.prepare(search_request("shared/docs", queries(1)))
    seconds = compare({"narrow": subject.prepare(narrow), "whole": whole}, settings.rounds)
    yield row(settings, "a filter that passes 0.1%", "no filter", seconds.values(), 10)

    singles = [search_request("shared/docs", q[None]) for q in queries(SEARCHERS)]
    order = ",".join(request.SerializeToString().hex() for request in singles)
    batch = subject.prepare(search_request("shared/docs", queries(SEARCHERS)))
    turns: dict[str, Turn] = {
        "callers": lambda: subject.turn("callers", order, 3.0),
        "batch": lambda: batch() / SEARCHERS,
    }
    work = f"a query from each of {SEARCHERS} callers"
    other = f"one of {SEARCHERS} in one call"
    yield row(settings, work, other, compare(turns, settings.rounds).values(), 0.8)


def upsert_rows(settings: Settings, subject: Subject) -> Iterator[list[str]]:
    fill(subject, "shared/few", queries(1000))
    turns: dict[str, Turn] = {
        "large": lambda: subject.turn("upsert", upserts("shared/docs", ROWS), 0.5),
        "small": lambda: subject.turn("upsert", upserts("shared/few", 1000), 0.5),
    }
    seconds = compare(turns, settings.rounds)
    yield row(settings, "a one-row upsert", "on 1,000 rows", seconds.values(), 1 / 1.5)

    order = upserts("shared/docs", ROWS, WRITERS)
    for name, setup in table_peers.WRITERS.items():
        with start_peer() as peer:
            theirs = peer.prepare(setup, settings.folder, WRITERS)
            turns = {
                "Tenside": lambda: subject.turn("upsert", order, 1.0),
                name: lambda: theirs() / WRITERS,  # noqa: B023
            }
            work = f"an upsert from each of {WRITERS} callers"
            yield row(settings, work, name, compare(turns, settings.rounds).values(), 1)


def beside_rows(settings: Settings, subject: Subject) -> Iterator[list[str]]:
    docs, random = subject.session.get_table("shared/docs"), np.random.default_rng(2)
    for keys in np.array_split(random.choice(ROWS, ROWS // 10, replace=False), 50):
        docs.upsert(key=keys, vector=queries(len(keys)), team=keys % TEAMS)
    settle(subject, "shared/docs")
    # What the peers left unsynced could reach the disk during the turns, and stall commits.
    os.sync()
    # The pool gives back the buffers of those large messages.
    time.sleep(6)

    search = search_request("shared/docs", queries(1)).SerializeToString().hex()
    order = upserts("shared/docs", ROWS, 4, WRITES_PER_SECOND)
    sizes: list[int] = []

    def alone() -> float:
        return subject.driver_times("callers", search, BESIDE_SECONDS)[0]

    with start_driver(settings, subject) as writer, ThreadPoolExecutor(2) as pool:

        def beside() -> float:
            writing = pool.submit(writer.driver_times, "upsert", order, BESIDE_SECONDS)
            searching = pool.submit(alone)
            while not writing.done():
                sizes.append(subject.private_bytes())
                time.sleep(0.05)
            if writing.result()[0] * WRITES_PER_SECOND > 1.05:
                raise RuntimeError("the upserts fell behind")
            return searching.result()

        seconds = compare({"beside": beside, "alone": alone}, settings.rounds)
    work = f"search beside {WRITES_PER_SECOND} upserts a second"
    yield row(settings, work, "alone", seconds.values(), 0.85)
    live = ROWS * ROW_BYTES
    ratio = settings.score("memory beside upserts: the live rows", live / max(sizes), 1 / 1.3)
    figures = [f"{size / 2**20:.0f} MiB" for size in (max(sizes), live)]
    yield ["memory meanwhile", "the live rows", *figures, ratio, f"{1 / 1.3:.2f}"]


def read_files(store: Path, threads: int) -> float:
    def read(path: Path) -> Any:
        contents = np.empty(path.stat().st_size, np.uint8)
        with path.open("rb", buffering=0) as file:
            file.readinto(contents.data)
        return contents

    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        held = list(pool.map(read, store.iterdir()))
        seconds = time.perf_counter() - start
    del held
    return seconds


def from_the_disk(store: Path, turn: Turn) -> Turn:
    """Drops the store's files from the page cache before the turn."""

    def cold_turn() -> float:
        for path in store.iterdir():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return turn()

    return cold_turn


def restart_rows(settings: Settings, store: Path) -> Iterator[list[str]]:
    def restart() -> float:
        start = time.perf_counter()
        with start_server(settings, f"--store={store}") as (_, address):
            seconds = time.perf_counter() - start
            with ts.connect(address) as client, client.session() as session:
                if len(session.get_table("shared/docs")) != ROWS:
                    raise RuntimeError("the table lost rows")
        return seconds

    turns: dict[str, Turn] = {
        "restart": restart,
        "read": lambda: read_files(store, settings.threads),
    }
    seconds = compare({name: best_of_three(turn) for name, turn in turns.items()}, settings.rounds)
    yield row(settings, "a restart", "reading its files from the cache", seconds.values(), 1 / 1.5)
    cold = {name: best_of_three(from_the_disk(store, turn)) for name, turn in turns.items()}
    seconds = compare(cold, settings.rounds)
    yield row(settings, "a cold restart", "reading them from the disk", seconds.values(), 1 / 1.5)


def rows(settings: Settings) -> Iterator[list[str]]:
    store = settings.folder / "store"
    with start_subject(settings, f"--store={store}") as subject:
        fill(subject, "shared/docs", table())
        yield from search_rows(settings, subject)
        yield from upsert_rows(settings, subject)
        yield from beside_rows(settings, subject)
    yield from restart_rows(settings, store)


def run(settings: Settings) -> None:
    head = ["work", "against", "ms", "that, ms", "that / this", "target"]
    print_section("Tables", METHOD + table_peers.METHOD, head, rows(settings))
