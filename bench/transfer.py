"""1 GiB up and down a Unix socket, against Arrow Flight."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tenside as ts
from pyarrow import flight

from bench.peer import Work, start_peer
from bench.report import print_section, with_version
from bench.subject import start_subject
from bench.turns import Settings, Turn, best_of_three, compare

SIZE = 1 << 30
# Flight's speed depends on the size of its batches, so it gets a choice.
BATCH_MIB = [1, 8]
TARGETS = {"upload": {"Rust": 1.8, "Python": 1.3}, "download": {"Rust": 1.8, "Python": 1.0}}

METHOD = """
Each client sends an f32 array from its memory to a server in another process, where it replaces the
last one, and receives it into fresh memory. Tenside's clients end with one contiguous array;
Flight's is pyarrow's, and ends with a table of batches. A turn is the best of three in a row.
"""


class TableServer(flight.FlightServerBase):  # type: ignore[misc]
    """Holds the last table that it was sent."""

    def do_put(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
        self.table = reader.read_all()

    def do_get(self, context: Any, ticket: Any) -> Any:
        return flight.RecordBatchStream(self.table)


_servers: list[TableServer] = []


def serve_flight(location: str) -> None:
    _servers.append(TableServer(location))


def stop_flight() -> None:
    _servers.pop().shutdown()


def flight_work(direction: str, location: str, path: Path, batch_mib: int) -> Work:
    table = pa.table({"x": np.fromfile(path, np.float32)})
    client = flight.connect(location)

    def upload() -> None:
        writer, _ = client.do_put(flight.FlightDescriptor.for_path("x"), table.schema)
        with writer:
            writer.write_table(table, max_chunksize=(batch_mib << 20) // 4)

    def download() -> Any:
        return client.do_get(flight.Ticket(b"x")).read_all()

    upload()
    if not download().equals(table):
        raise RuntimeError("Flight gave other bytes back")
    return upload if direction == "upload" else download


@contextlib.contextmanager
def flight_turn(direction: str, path: Path, batch_mib: int) -> Iterator[Turn]:
    location = f"grpc+unix://{path.parent}/flight-{direction}-{batch_mib}"
    with start_peer() as server:
        server.call(serve_flight, location)
        try:
            with start_peer() as client:
                yield client.prepare(flight_work, direction, location, path, batch_mib)
        finally:
            server.call(stop_flight)


def python_work(direction: str, address: str, path: Path) -> Work:
    session, array = ts.connect(address).session(), np.fromfile(path, np.float32)
    tensor = session.upload(array, name="shared/array")
    if not np.array_equal(tensor.numpy(), array):
        raise RuntimeError("Tenside gave other bytes back")
    if direction == "upload":
        return lambda: session.upload(array, name="shared/array")
    return tensor.numpy


def rows(settings: Settings, direction: str, path: Path) -> Iterator[list[str]]:
    with contextlib.ExitStack() as stack:
        subject = stack.enter_context(start_subject(settings))
        # The driver compares what it downloads with the file.
        subject.turn("upload", str(path), seconds=0)
        subject.turn("download", str(path), seconds=0)
        python = stack.enter_context(start_peer())
        turns: dict[str, Turn] = {
            "Rust": functools.partial(subject.turn, direction, str(path)),
            "Python": python.prepare(python_work, direction, subject.address, path),
        }
        for batch_mib in BATCH_MIB:
            turns[str(batch_mib)] = stack.enter_context(flight_turn(direction, path, batch_mib))
        turns = {name: best_of_three(turn) for name, turn in turns.items()}
        speeds = {name: SIZE / time / 1e9 for name, time in compare(turns, settings.rounds).items()}
    theirs = [speeds[str(batch_mib)] for batch_mib in BATCH_MIB]
    for client, target in TARGETS[direction].items():
        work, ours = f"{direction} from {client}", speeds[client]
        ratio = settings.score(f"1 GiB {work}: Arrow Flight", ours / max(theirs), target)
        yield [work, *(f"{figure:.2f}" for figure in (ours, *theirs)), ratio]


def run(settings: Settings) -> None:
    path = settings.folder / "array"
    np.random.default_rng(0).random(SIZE // 4, np.float32).tofile(path)
    peers = [f"{with_version('Flight', 'pyarrow')}, {size} MiB batches" for size in BATCH_MIB]
    both = (row for way in TARGETS for row in rows(settings, way, path))
    print_section("1 GiB transfers, GB/s", METHOD, ["", "Tenside", *peers, "Tenside / best"], both)
